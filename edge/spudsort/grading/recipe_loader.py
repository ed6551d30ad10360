"""Load a recipe file, and validate its defect names, its bank names and the consistency of its rules."""

import difflib
from collections.abc import Collection, Iterator
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, create_model

from spudsort.config.base import CaseInsensitive, StrictModel
from spudsort.config.yaml_loader import MAX_REPORTED_ERRORS, ConfigErrors, KeyPath, YamlDocument
from spudsort.errors import InputError
from spudsort.grading.builtin_recipes import BUILTIN_RECIPES_DIRECTORY, locate_recipe
from spudsort.grading.recipe import DEFAULT_SENSITIVITY, MAX_SENSITIVITY, Recipe, Rule, SizeLimits
from spudsort.labels import DAMAGED, GREENING, SKIN_DEFECTS, WASTE

DEFAULT_RULE_KEY = "others"
SIZE_KEYS = ("mesh_mm", "width_mm", "length_mm", "weight_g")

BankName = Annotated[str, CaseInsensitive]
Percent = Annotated[float, BeforeValidator(lambda text: text.rstrip("% ") if isinstance(text, str) else text)]
SizeLimit = Annotated[float, Field(gt=0, le=10_000)]


class _RuleConfig(StrictModel):
    sensitivity: Percent = Field(default=DEFAULT_SENSITIVITY, ge=0, le=MAX_SENSITIVITY)
    tolerated_pct: Percent = Field(default=0, ge=0, lt=100)
    serious_only: bool = False
    bank: BankName = WASTE

    def to_rule(self) -> Rule:
        return Rule(
            sensitivity=self.sensitivity,
            tolerated_fraction=self.tolerated_pct / 100,
            serious_only=self.serious_only,
            bank=self.bank,
        )


class _SizeLimitsConfig(StrictModel):
    mesh_mm: SizeLimit | None = None
    length_mm: SizeLimit | None = None
    width_mm: SizeLimit | None = None
    weight_g: SizeLimit | None = None
    bank: BankName = WASTE

    @property
    def sizes(self) -> dict[str, float]:
        return {key: limit for key in SIZE_KEYS if (limit := getattr(self, key)) is not None}


class _UninspectedConfig(StrictModel):
    bank: BankName


class _RecipeConfig(StrictModel):
    """A recipe file without its `defects` section, whose keys depend on the model."""

    format: int = Field(default=1, ge=1, le=1)
    undersize: _SizeLimitsConfig = _SizeLimitsConfig()
    oversize: _SizeLimitsConfig = _SizeLimitsConfig()
    uninspected: _UninspectedConfig | None = None


def load_recipe(path: Path | None, defects: Collection[str], banks: Collection[str] | None) -> Recipe:
    """Load the recipe at `path`, which may be a built-in recipe's name. None selects the default recipe.

    The recipe may name only `defects` and `banks`. If `banks` is None or empty, any bank name is accepted.
    """
    path = locate_recipe(path or BUILTIN_RECIPES_DIRECTORY / "default.yaml")
    if not path.exists():
        builtin_names = ", ".join(sorted(file.stem for file in BUILTIN_RECIPES_DIRECTORY.glob("*.yaml")))
        raise InputError(f"{path}: there is no such recipe. Give a file, or one of: {builtin_names}.")
    defects_by_key = {"_".join(name.lower().split()): name for name in (*defects, DEFAULT_RULE_KEY)}
    fields: dict[str, Any] = dict.fromkeys(defects_by_key, (_RuleConfig | None, None))
    defects_schema = create_model("Defects", __base__=StrictModel, **fields)
    recipe_schema = create_model("Recipe", __base__=_RecipeConfig, defects=(defects_schema, defects_schema()))
    document = YamlDocument(path)
    config = document.validate_schema(recipe_schema)
    rule_configs: dict[str, _RuleConfig] = {key: rule for key, rule in dict(config)["defects"] if rule is not None}
    rule_configs.setdefault(DEFAULT_RULE_KEY, _RuleConfig())

    errors = [
        *_find_contradictions(config, rule_configs),
        *(_find_unknown_banks(config, rule_configs, banks) if banks else ()),
    ]
    if errors:
        raise InputError("\n".join(document.format_error(*error) for error in errors[:MAX_REPORTED_ERRORS]))
    rules = {defects_by_key[key]: rule_config.to_rule() for key, rule_config in rule_configs.items()}
    default_rule = rules.pop(DEFAULT_RULE_KEY)
    return Recipe(
        name=path.stem,
        rules=rules,
        default_rule=default_rule,
        undersize=SizeLimits(config.undersize.sizes, config.undersize.bank),
        oversize=SizeLimits(config.oversize.sizes, config.oversize.bank),
        uninspected_bank=config.uninspected.bank if config.uninspected else None,
    )


def _find_contradictions(config: _RecipeConfig, rules: dict[str, _RuleConfig]) -> ConfigErrors:
    for defect, rule in rules.items():
        key_path = ("defects", defect)
        if rule.tolerated_pct and defect not in SKIN_DEFECTS:
            remedy = f"Set sensitivity instead, or set tolerated_pct for one of: {', '.join(SKIN_DEFECTS)}."
            yield (*key_path, "tolerated_pct"), f"cannot be used, as no skin area is measured for {defect}. {remedy}"
        if rule.serious_only and defect not in (DAMAGED, GREENING):
            yield (*key_path, "serious_only"), f"is only for {DAMAGED} and {GREENING}. Remove it."
        if rule.serious_only and rule.tolerated_pct:
            yield (*key_path, "serious_only"), "and tolerated_pct both set an area limit. Remove one."
        if rule.sensitivity == 0 and (unused_keys := sorted(rule.model_fields_set - {"sensitivity"})):
            yield (*key_path, unused_keys[0]), "has no effect, as a sensitivity of 0 never rejects. Change one of them."
    minimums = config.undersize.sizes
    maximums = config.oversize.sizes
    # For every tuber, mesh_mm <= width_mm <= length_mm.
    for min_key, max_key in (*zip(SIZE_KEYS, SIZE_KEYS, strict=True), *combinations(SIZE_KEYS[:3], 2)):
        if minimums.get(min_key, 0) >= maximums.get(max_key, float("inf")):
            yield (
                ("undersize", min_key),
                f"is {minimums[min_key]:g} and oversize.{max_key} is {maximums[max_key]:g}, so every tuber would be "
                "rejected. Set undersize to the minimum size, and oversize to the maximum.",
            )
    for section, limits in (("undersize", config.undersize), ("oversize", config.oversize)):
        if limits.model_fields_set and not limits.sizes:
            yield (section,), f"has no limit. Set one of: {', '.join(SIZE_KEYS)}."


def _find_unknown_banks(config: _RecipeConfig, rules: dict[str, _RuleConfig], banks: Collection[str]) -> ConfigErrors:
    for key_path, bank in _iter_used_banks(config, rules):
        if bank not in banks:
            suggestion = difflib.get_close_matches(bank, banks, 1, cutoff=0)[0]
            yield (
                (*key_path, "bank"),
                f"is {bank[:40]!r}, but no ejector in the site file has that bank. Did you mean {suggestion}?",
            )


def _iter_used_banks(config: _RecipeConfig, rules: dict[str, _RuleConfig]) -> Iterator[tuple[KeyPath, str]]:
    yield from ((("defects", defect), rule.bank) for defect, rule in rules.items() if rule.sensitivity)
    for section, limits in (("undersize", config.undersize), ("oversize", config.oversize)):
        if limits.sizes:
            yield (section,), limits.bank
    if config.uninspected:
        yield ("uninspected",), config.uninspected.bank
