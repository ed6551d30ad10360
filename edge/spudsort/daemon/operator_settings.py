"""The operator's stored settings, and the pure rules that derive the active model and recipe from them.

Only explicit changes are stored: the default profile, the variety table and the history of both. Starting or ending a
lot changes none of the three, so one variety's model cannot reach another's lots through a rollback.
"""

import difflib
import re
import unicodedata
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from spudsort.errors import InputError
from spudsort.grading.recipe import MAX_SENSITIVITY
from spudsort.records.value_types import Lot

MAX_HISTORY_LENGTH = 10  # for the default, and for each variety
MAX_VARIETY_COUNT = 100
MIN_NAME_SIMILARITY = 0.8

Sensitivity = Annotated[float, Field(ge=0, le=MAX_SENSITIVITY, allow_inf_nan=False)]
ModelName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None


class FrozenModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class GradingProfile(FrozenModel):
    """A model and a recipe, by name. None selects the site file's."""

    model: ModelName = None
    recipe: str | None = None


class ModelHistoryEntry(FrozenModel):
    """One explicit change, which a rollback undoes."""

    variety: str | None  # None for a change of the default model
    previous: GradingProfile | None  # None if `variety` had no profile; for the default, only the model is restored


class OperatorSettings(FrozenModel):
    """Immutable: each `copy_` method returns a new object. The field names are the keys of `choices.json`."""

    format: Literal[2] = 2
    paused: bool = False
    lot: Lot | None = None
    sensitivities: dict[str, dict[str, Sensitivity]] = {}  # overrides, by recipe and defect
    dead_pins: frozenset[int] = frozenset()
    default: GradingProfile = GradingProfile()
    varieties: dict[str, GradingProfile] = {}
    lot_override: GradingProfile | None = None  # the operator's override, cleared when the open lot ends
    history: tuple[ModelHistoryEntry, ...] = ()  # oldest first

    @property
    def lot_variety(self) -> str | None:
        """The key in `varieties` that the open lot matches."""
        return self.find_variety(self.lot.variety) if self.lot else None

    @property
    def active_profile(self) -> GradingProfile:
        return self.lot_override or self._configured_profile

    @property
    def _configured_profile(self) -> GradingProfile:
        variety = self.lot_variety
        return self.default if variety is None else self.varieties[variety]

    def copy_with(self, **changes: object) -> "OperatorSettings":
        return self.model_copy(update=changes)

    def find_variety(self, name: str) -> str | None:
        """Return the key in `varieties` that equals `name` apart from case, accents, spaces and punctuation."""
        if (key := normalize_variety_name(name)) in self.varieties:
            return key
        match_key = _build_match_key(name)
        return next((key for key in self.varieties if match_key and _build_match_key(key) == match_key), None)

    def find_similar_variety(self) -> str | None:
        """If the open lot matches no variety, return the variety whose name the lot probably misspells."""
        if self.lot is None or self.lot_variety is not None:
            return None
        keys = {_build_match_key(key): key for key in self.varieties}
        matches = difflib.get_close_matches(_build_match_key(self.lot.variety), keys, 1, MIN_NAME_SIMILARITY)
        return keys[matches[0]] if matches else None

    def copy_with_lot(self, lot: Lot | None) -> "OperatorSettings":
        return self.copy_with(lot=lot, lot_override=None)

    def copy_with_lot_profile(self, profile: GradingProfile) -> "OperatorSettings":
        """Sort the rest of the open lot with `profile`. Has no effect while no lot is open."""
        is_override = self.lot is not None and profile != self._configured_profile
        return self.copy_with(lot_override=profile if is_override else None)

    def copy_with_active_profile(self, profile: GradingProfile) -> "OperatorSettings":
        """Activate `profile` without a history entry: as the default if that is active, or else for the open lot."""
        if self.lot_variety is None and self.lot_override is None:
            return self.copy_with(default=profile)
        return self.copy_with_lot_profile(profile)

    def copy_with_recipe(self, recipe: str) -> "OperatorSettings":
        """Activate `recipe`. It also becomes the default, unless the open lot's variety has a profile."""
        default = GradingProfile(model=self.default.model, recipe=recipe) if self.lot_variety is None else self.default
        profile = GradingProfile(model=self.active_profile.model, recipe=recipe)
        return self.copy_with(default=default).copy_with_lot_profile(profile)

    def copy_with_default_model(self, model: str | None) -> "OperatorSettings":
        """Make `model` the default. It also sorts the rest of the open lot, whatever its variety."""
        updated_settings = self.copy_with(default=GradingProfile(model=model, recipe=self.default.recipe))
        if model != self.default.model:
            updated_settings = updated_settings.copy_with_history_entry(
                ModelHistoryEntry(variety=None, previous=self.default)
            )
        return updated_settings.copy_with_lot_profile(GradingProfile(model=model, recipe=self.active_profile.recipe))

    def copy_with_variety_profile(self, name: str, profile: GradingProfile | None) -> "OperatorSettings":
        """Set the profile of the variety `name`, or delete it if `profile` is None."""
        variety = self.find_variety(name) or normalize_variety_name(name)
        previous_profile = self.varieties.get(variety)
        if not variety or not (profile or previous_profile):
            raise InputError(f"There is no variety called {name!r}. See: spudsort models list")
        updated_settings = self._replace_variety_profile(variety, profile)
        if variety in (self.lot_variety, updated_settings.lot_variety):
            updated_settings = updated_settings.copy_with(lot_override=None)
        if profile == previous_profile:
            return updated_settings
        return updated_settings.copy_with_history_entry(ModelHistoryEntry(variety=variety, previous=previous_profile))

    def copy_with_history_entry(self, entry: ModelHistoryEntry) -> "OperatorSettings":
        history = [*self.history, entry]
        for expired_entry in [other for other in history if other.variety == entry.variety][:-MAX_HISTORY_LENGTH]:
            history.remove(expired_entry)
        return self.copy_with(history=tuple(history))

    def find_rollback_index(self, variety: str | None = None) -> int | None:
        """Return the index in `history` of the change that a rollback undoes, or None if there is none.

        That is the last change to `variety`, if given. Otherwise it is the last change to the profile whose model
        sorts the open lot, or failing that the last change of all.
        """
        entries = {index: entry for index, entry in enumerate(self.history) if self._is_reversible(entry)}
        if variety is not None:
            key = self.find_variety(variety) or normalize_variety_name(variety)
            return max((index for index, entry in entries.items() if entry.variety == key), default=None)
        lot_indices = [index for index, entry in entries.items() if self._selects_lot_model(entry)]
        return max(lot_indices or entries, default=None)

    def copy_with_rollback(self, variety: str | None = None) -> "OperatorSettings":
        """Undo the change that `find_rollback_index` selects. The open lot's recipe does not change."""
        if (index := self.find_rollback_index(variety)) is None:
            scope = "" if variety is None else f" for {variety!r}"
            raise InputError(f"No other model has been in use{scope}, so there is nothing to roll back.")
        entry = self.history[index]
        if entry.variety is None:
            updated_settings = self.copy_with(
                default=self.default.model_copy(update={"model": self.get_rollback_model(entry)})
            )
        else:
            updated_settings = self._replace_variety_profile(entry.variety, entry.previous)
        updated_settings = updated_settings.copy_with(history=self.history[:index] + self.history[index + 1 :])
        retains_model = self.lot_override is not None and not self._selects_lot_model(entry)
        retains_model &= updated_settings.lot_variety == self.lot_variety
        model = self.active_profile.model if retains_model else updated_settings._configured_profile.model
        return updated_settings.copy_with_lot_profile(GradingProfile(model=model, recipe=self.active_profile.recipe))

    def get_rollback_model(self, entry: ModelHistoryEntry) -> str | None:
        return (entry.previous or self.default).model

    def copy_without_model(self, model: str) -> "OperatorSettings":
        """Drop `model` from the history. Raises `InputError` if a profile selects it."""
        varieties = [name for name, profile in self.varieties.items() if profile.model == model]
        if varieties or model in (self.default.model, self.active_profile.model):
            reason = f"lots of {varieties[0]} load it" if varieties else "it is selected"
            raise InputError(f"The model {model} cannot be removed, as {reason}. Select another model first.")
        history = tuple(entry for entry in self.history if not entry.previous or entry.previous.model != model)
        return self.copy_with(history=history)

    def _replace_variety_profile(self, variety: str, profile: GradingProfile | None) -> "OperatorSettings":
        other_profiles = {name: other for name, other in self.varieties.items() if name != variety}
        if profile and len(other_profiles) >= MAX_VARIETY_COUNT:
            raise InputError(
                f"{MAX_VARIETY_COUNT} varieties have a model, which is the limit. Remove a variety's profile first."
            )
        return self.copy_with(varieties=other_profiles | ({variety: profile} if profile else {}))

    def _is_reversible(self, entry: ModelHistoryEntry) -> bool:
        """False if undoing `entry` would change nothing, as after the removal of the model that it selected."""
        if entry.variety is None:
            return self.get_rollback_model(entry) != self.default.model
        return entry.previous != self.varieties.get(entry.variety)

    def _selects_lot_model(self, entry: ModelHistoryEntry) -> bool:
        uses_configured_model = self.active_profile.model == self._configured_profile.model
        return self.lot is not None and entry.variety == (self.lot_variety if uses_configured_model else None)


def normalize_variety_name(name: str) -> str:
    """Return the key under which a new variety is stored."""
    return " ".join(name.casefold().split())


def _build_match_key(name: str) -> str:
    """Only the Combining Diacritical Marks block is stripped, since other scripts write vowels as combining marks."""
    characters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", name.casefold()))
    return "".join(character for character in characters if unicodedata.category(character)[0] not in "PZC")
