"""Value types shared by the recorder and the reports."""

from dataclasses import dataclass
from typing import NamedTuple

from spudsort.grading.recipe import Verdict

SIZE_BAND_MM = 5


@dataclass(frozen=True, slots=True)
class Lot:
    key: str  # unique, unlike `name`
    name: str
    grower: str = ""
    variety: str = ""


class GradingConfig(NamedTuple):
    """The recipe, model and frame source that a tuber was graded with."""

    recipe: str
    recipe_text: str
    sensitivity_overrides: tuple[tuple[str, float], ...]  # (defect, sensitivity) pairs that the operator has set
    model: str
    source: str  # camera, video or emulator


class TotalsKey(NamedTuple):
    """The grouping key of a lot's `totals` rows, which let a report avoid reading the `tubers` table."""

    grade: str
    reason: str  # the main reject reason, or empty
    band_mm: int
    bank: str  # empty if the verdict names no bank
    fate: str  # the value of a `Fate`


@dataclass(frozen=True, slots=True)
class HandCount:
    """A manually graded sample from one outlet. `good_count` counts the tubers that belong in the crop."""

    good_count: int
    bad_count: int


def get_size_band_mm(mesh_mm: float) -> int:
    """Return the lower bound of the size band that contains `mesh_mm`."""
    return int(mesh_mm // SIZE_BAND_MM) * SIZE_BAND_MM


def get_main_reason(verdict: Verdict) -> str:
    """Return the first reject reason of `verdict`, or an empty string if it has none."""
    return next(iter(verdict.reasons), "")
