"""Describe the rules that a recipe applies, with its defaults resolved."""

from collections.abc import Iterable

from spudsort.grading.recipe import Recipe, Rule
from spudsort.labels import OVERSIZE, UNDERSIZE, UNINSPECTED


def describe_recipe(recipe: Recipe, defects: Iterable[str]) -> dict[str, str]:
    """Return the rule of `recipe` as text for each of `defects`, each size limit, and uninspected tubers."""
    descriptions = {defect: _describe_rule(recipe.rules.get(defect, recipe.default_rule)) for defect in defects}
    for name, limits, relation in ((UNDERSIZE, recipe.undersize, "below"), (OVERSIZE, recipe.oversize, "above")):
        conditions = " or ".join(f"{size_key} {relation} {limit:g}" for size_key, limit in limits.sizes.items())
        descriptions[name] = f"{conditions}, to bank {limits.bank}" if conditions else "no limit"
    descriptions[UNINSPECTED] = f"to bank {recipe.uninspected_bank}" if recipe.uninspected_bank else "kept"
    return descriptions


def _describe_rule(rule: Rule) -> str:
    if not rule.sensitivity:
        return "never rejected"
    clauses = [f"sensitivity {rule.sensitivity:g}"]
    if rule.tolerated_fraction:
        clauses.append(f"{100 * rule.tolerated_fraction:g}% of the skin tolerated")
    if rule.serious_only:
        clauses.append("serious only")
    return ", ".join([*clauses, f"to bank {rule.bank}"])
