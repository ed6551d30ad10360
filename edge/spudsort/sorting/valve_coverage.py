"""Measure how much of the belt's width a bank loses to valves that are marked dead."""

from collections.abc import Collection

import numpy as np

from spudsort.config.site import Site
from spudsort.geometry.visible_range import TYPICAL_WIDTH_MM
from spudsort.grading.recipe import Recipe
from spudsort.sorting.shot_planner import can_eject

POSITION_COUNT = 64  # sampled across the belt


def get_used_banks(recipe: Recipe, defects: Collection[str]) -> set[str]:
    """Return the banks to which `recipe` can send a tuber, for a model that reports `defects`."""
    rules = (recipe.rules.get(defect, recipe.default_rule) for defect in defects)
    banks = {rule.bank for rule in rules if rule.sensitivity}
    banks |= {limits.bank for limits in (recipe.undersize, recipe.oversize) if limits.sizes}
    return banks | ({recipe.uninspected_bank} if recipe.uninspected_bank else set())


def compute_lost_coverage(site: Site, bank: str, dead_pins: Collection[int]) -> float:
    """Return the fraction of the width that `bank` covers where it cannot eject a typical tuber without `dead_pins`."""
    ejectors = [ejector for ejector in site.ejectors if ejector.bank == bank]
    working_ejectors = [ejector for ejector in ejectors if ejector.pin not in dead_pins]
    if len(working_ejectors) == len(ejectors):
        return 0
    positions_mm = (np.arange(POSITION_COUNT) + 0.5) * site.belt.width_mm / POSITION_COUNT
    covered_mm = [y_mm for y_mm in positions_mm.tolist() if can_eject(ejectors, y_mm, TYPICAL_WIDTH_MM)]
    if not covered_mm:
        return 0 if working_ejectors else 1
    return sum(not can_eject(working_ejectors, y_mm, TYPICAL_WIDTH_MM) for y_mm in covered_mm) / len(covered_mm)
