"""Every change that can select another model or recipe: lots, the default, the variety table and rollback."""

import threading
import uuid
from collections.abc import Callable

from spudsort.daemon.model_registry import SITE_MODEL_NAME
from spudsort.daemon.operator_settings import GradingProfile, OperatorSettings
from spudsort.daemon.settings_resolver import ActiveSettings, SettingsResolver
from spudsort.daemon.settings_store import SettingsStore
from spudsort.errors import InputError
from spudsort.records.value_types import Lot

Transform = Callable[[OperatorSettings], OperatorSettings]


class ModelSwitcher:
    """Models load under this object's lock and not the store's, so other settings can change meanwhile.

    A rejected change raises `InputError`, and leaves the settings as they were.
    """

    def __init__(self, store: SettingsStore, resolver: SettingsResolver) -> None:
        self.registry = resolver.registry
        self._store = store
        self._resolver = resolver
        self._switch_lock = threading.RLock()

    def start_lot(self, name: str, grower: str, variety: str) -> None:
        def open_lot(operator_settings: OperatorSettings) -> OperatorSettings:
            if operator_settings.lot:
                raise InputError(f"The lot {operator_settings.lot.name} is still open. End it first.")
            return operator_settings.copy_with_lot(Lot(key=uuid.uuid4().hex, name=name, grower=grower, variety=variety))

        self._switch_profile(open_lot, "Lot started")

    def end_lot(self, key: str) -> None:
        def close_lot(operator_settings: OperatorSettings) -> OperatorSettings:
            if operator_settings.lot is None or operator_settings.lot.key != key:
                raise InputError("That lot has been ended already.")
            return operator_settings.copy_with_lot(None)

        self._switch_profile(close_lot, None)

    def select_recipe(self, name: str) -> None:
        """Activate the recipe `name`, and reload its file. See `OperatorSettings.copy_with_recipe`."""
        with self._switch_lock:
            scope = "" if self._store.settings.operator_settings.lot_variety is None else " for this lot"
            event = f"Recipe {name} chosen{scope}"
            self._switch_profile(
                lambda operator_settings: operator_settings.copy_with_recipe(name), event, reload_recipe=True
            )

    def use_model(self, name: str) -> None:
        """Make `name` the default model, and activate it."""
        self._require_unpinned()
        with self._switch_lock:
            model = self.registry.resolve_model_name(name)
            default_profile = GradingProfile(model=model, recipe=self._store.settings.operator_settings.default.recipe)
            event = f"Model {model or SITE_MODEL_NAME} chosen"
            self._switch_profile(
                lambda operator_settings: operator_settings.copy_with_default_model(model),
                event,
                profile_to_validate=default_profile,
            )

    def roll_back(self, variety: str | None = None) -> None:
        """Undo one change. See `OperatorSettings.find_rollback_index`."""
        self._require_unpinned()
        self._switch_profile(
            lambda operator_settings: operator_settings.copy_with_rollback(variety), "Model rolled back"
        )

    def remove_model(self, name: str) -> None:
        with self._switch_lock:
            if (model := self.registry.resolve_model_name(name)) is None:
                raise InputError("The site's model is named in site.yaml, and cannot be removed here.")
            self._store.settings.operator_settings.copy_without_model(model)  # raises if the model is in use
            self.registry.remove_model(model)  # may also raise, so the history changes last
            self._switch_profile(lambda operator_settings: operator_settings.copy_without_model(model), None)

    def set_variety_profile(self, variety: str, model: str | None, recipe: str | None) -> None:
        """None for `model` or `recipe` selects the active value. An open lot of `variety` switches at once."""
        with self._switch_lock:
            active_profile = self._store.settings.operator_settings.active_profile
            profile = GradingProfile(
                model=active_profile.model if model is None else self.registry.resolve_model_name(model),
                recipe=active_profile.recipe if recipe is None else recipe.lower(),
            )
            event = f"Model and recipe set for {variety}"
            self._switch_profile(
                lambda operator_settings: operator_settings.copy_with_variety_profile(variety, profile),
                event,
                profile_to_validate=profile,
            )

    def use_taught_model(self, name: str, variety: str) -> None:
        """Select `name` for the lots of `variety`, or as the default if `variety` is empty."""
        self._require_unpinned()
        if variety:
            self.set_variety_profile(variety, name, None)
        else:
            self.use_model(name)

    def remove_variety_profile(self, variety: str) -> None:
        event = f"Model and recipe removed for {variety}"
        self._switch_profile(
            lambda operator_settings: operator_settings.copy_with_variety_profile(variety, None), event
        )

    def _require_unpinned(self) -> None:
        if self._resolver.is_pinned:
            raise InputError(
                "This sorter was started with --models, which pins its model. Restart it without --models."
            )

    def _switch_profile(
        self,
        transform: Transform,
        event: str | None,
        *,
        profile_to_validate: GradingProfile | None = None,
        reload_recipe: bool = False,
    ) -> None:
        """Apply `transform`, and activate the resulting profile.

        `profile_to_validate` is a profile that later lots will load. `event` is the text to record, if any.
        """
        with self._switch_lock:
            old_settings = self._store.settings
            old_profile = old_settings.operator_settings.active_profile
            new_profile = transform(old_settings.operator_settings).active_profile
            prepared_model = self._resolver.load_replacement_model(new_profile.model, old_settings)
            if profile_to_validate is not None:
                is_loaded = profile_to_validate.model == new_profile.model
                validated_model = (
                    prepared_model
                    if is_loaded
                    else self._resolver.load_replacement_model(profile_to_validate.model, old_settings)
                )
                self._resolver.load_recipe(profile_to_validate.recipe, validated_model)

            def build_settings(current_settings: ActiveSettings) -> ActiveSettings:
                if new_profile.model != old_profile.model:
                    self._store.pause_flag.require_unlocked()
                # Applied again, since the pause or a valve may have changed while the model loaded.
                operator_settings = transform(current_settings.operator_settings)
                if new_profile == old_profile and not reload_recipe:
                    return current_settings.copy_with_operator_settings(operator_settings)
                return self._resolver.resolve_settings(operator_settings, prepared_model)

            self._store.update_settings(build_settings, event)
