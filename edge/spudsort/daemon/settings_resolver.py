"""Resolve the names in the operator's settings to a loaded model and a parsed recipe."""

from dataclasses import dataclass, replace
from pathlib import Path

from spudsort.daemon.model_registry import ModelRegistry
from spudsort.daemon.model_validation import check_inference_speed
from spudsort.daemon.operator_settings import OperatorSettings
from spudsort.errors import InputError
from spudsort.files import read_text
from spudsort.grading.builtin_recipes import BUILTIN_RECIPES_DIRECTORY
from spudsort.grading.recipe import Recipe
from spudsort.grading.recipe_loader import load_recipe
from spudsort.records.value_types import GradingConfig
from spudsort.sorting.sorter import PreparedModel, Sorter
from spudsort.state_directory import list_user_recipes

MAX_RECIPE_BYTES = 1_000_000


@dataclass(frozen=True, slots=True)
class ActiveSettings:
    """Everything that the sorting thread applies between two frames, as one immutable value."""

    operator_settings: OperatorSettings
    base_recipe: Recipe  # as read from its file
    recipe: Recipe  # with the operator's sensitivities
    grading_config: GradingConfig
    prepared_model: PreparedModel

    def copy_with_operator_settings(self, operator_settings: OperatorSettings) -> "ActiveSettings":
        """Return a copy with `operator_settings`, whose sensitivities are applied to `base_recipe`."""
        sensitivities = operator_settings.sensitivities.get(self.grading_config.recipe, {})
        overrides = tuple(
            (name, sensitivities[name]) for name in self.prepared_model.model.defects if name in sensitivities
        )
        recipe = self.base_recipe
        for defect, value in overrides:
            recipe = recipe.copy_with_sensitivity(defect, value)
        return replace(
            self,
            operator_settings=operator_settings,
            recipe=recipe,
            grading_config=self.grading_config._replace(sensitivity_overrides=overrides),
        )

    def copy_with_sensitivity(self, defect: str, value: float) -> "ActiveSettings":
        if defect not in (defects := self.prepared_model.model.defects):
            raise InputError(f"The model has no such defect: {defect!r}. Use one of: {', '.join(defects)}.")
        recipe_name = self.grading_config.recipe
        overrides = self.operator_settings.sensitivities.get(recipe_name, {}) | {defect: value}
        if value == self.base_recipe.get_sensitivity(defect):
            del overrides[defect]
        sensitivities = self.operator_settings.sensitivities | {recipe_name: overrides}
        return self.copy_with_operator_settings(self.operator_settings.copy_with(sensitivities=sensitivities))


class SettingsResolver:
    """Holds no mutable state, so any thread may call it. Raises `InputError` for an unusable model or recipe."""

    def __init__(
        self, state_directory: Path, sorter: Sorter, *, source: str, thread_count: int = 1, is_pinned: bool = False
    ) -> None:
        """`source` labels the records. If `is_pinned`, the model of `sorter` is used whatever the settings select."""
        self.registry = ModelRegistry(state_directory, thread_count)
        self.is_pinned = is_pinned
        self.site_model = sorter.prepared_model
        self.valve_pins = frozenset(ejector.pin for ejector in sorter.site.ejectors)
        self._state_directory = state_directory
        self._sorter = sorter
        self._source = source
        self._site_recipe_path = sorter.site.recipe or BUILTIN_RECIPES_DIRECTORY / "default.yaml"

    def list_recipes(self) -> dict[str, Path]:
        """Return the recipe files by name. Precedence: the state directory, the site, the built-in recipes."""
        paths = [
            *sorted(BUILTIN_RECIPES_DIRECTORY.glob("*.yaml")),
            self._site_recipe_path,
            *list_user_recipes(self._state_directory),
        ]
        return {path.stem.lower(): path for path in paths}

    def load_model(self, name: str | None) -> PreparedModel:
        """Load and self-test the model `name`, which takes seconds."""
        if name is None or self.is_pinned:
            return self.site_model
        return self._sorter.prepare_model(self.registry.load_model(name))

    def load_replacement_model(self, name: str | None, current_settings: ActiveSettings) -> PreparedModel:
        """Like `load_model`, but reuse the model of `current`, and reject new networks that are too slow."""
        if name == current_settings.operator_settings.active_profile.model:
            return current_settings.prepared_model
        prepared_model = self.load_model(name)
        if prepared_model.model.network_specs not in (
            current_settings.prepared_model.model.network_specs,
            self.site_model.model.network_specs,
        ):
            check_inference_speed(prepared_model, self._sorter.site.belt)
        return prepared_model

    def load_recipe(self, name: str | None, prepared_model: PreparedModel) -> Recipe:
        return load_recipe(self._find_recipe(name), prepared_model.model.defects, self._sorter.banks)

    def resolve_settings(self, operator_settings: OperatorSettings, prepared_model: PreparedModel) -> ActiveSettings:
        """Read the active recipe of `operator_settings` from its file, and validate it against `prepared_model`."""
        name = operator_settings.active_profile.recipe
        recipe = self.load_recipe(name, prepared_model)
        recipe_text = read_text(self._find_recipe(name), MAX_RECIPE_BYTES)
        grading_config = GradingConfig(
            recipe=name or self._site_recipe_path.stem.lower(),
            recipe_text=recipe_text,
            sensitivity_overrides=(),
            model=prepared_model.model.name,
            source=self._source,
        )
        settings = ActiveSettings(
            operator_settings=operator_settings,
            base_recipe=recipe,
            recipe=recipe,
            grading_config=grading_config,
            prepared_model=prepared_model,
        )
        return settings.copy_with_operator_settings(operator_settings)

    def _find_recipe(self, name: str | None) -> Path:
        if name is None:
            return self._site_recipe_path
        if name not in (recipes := self.list_recipes()):
            raise InputError(f"There is no recipe called {name}. Use one of: {', '.join(recipes)}.")
        return recipes[name]
