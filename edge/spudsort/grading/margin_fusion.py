"""Fuse the inspections of one tuber so that its false-reject rate does not grow with their number.

A margin is a log-odds minus that of the reject threshold, so a positive margin rejects. The maximum over inspections
would add a false-reject opportunity with each inspection, and the mean would miss a defect that is visible only once.
So both the mean and the peak margin are tested, and each threshold rises with the inspection count towards a limit.
`benchmarks/false_rejects.py` calibrates the limits on photos of real tubers.
"""

from dataclasses import dataclass

import numpy as np

from spudsort.arrays import Array

SATURATED_MARGIN = 5.0  # approximately the maximum output of the int8 networks


@dataclass(frozen=True, slots=True)
class FusionLimits:
    """With `n` inspections, each threshold is its limit times `1 - 1 / n`."""

    mean: float
    peak: float  # less than SATURATED_MARGIN, so that a distinct defect rejects at any inspection count


INSPECTOR_LIMITS = FusionLimits(mean=0.7, peak=3.6)
DETECTOR_LIMITS = FusionLimits(mean=0.7, peak=4.8)


def fuse_margins(
    mean_margin: Array | float, peak_margin: Array | float, inspection_count: int, limits: FusionLimits
) -> Array:
    """Fuse the mean and the peak margin of `inspection_count` inspections. For a count of 1, return `mean_margin`."""
    if inspection_count == 1:
        return np.asarray(mean_margin)
    fraction = 1 - 1 / inspection_count
    peak_threshold = fraction * limits.peak
    # Rescaled so that a saturated margin is unchanged, and so still rejects at a low sensitivity.
    rescaled_peak = (peak_margin - peak_threshold) / (1 - peak_threshold / SATURATED_MARGIN)
    return np.maximum(mean_margin - fraction * limits.mean, np.minimum(rescaled_peak, peak_margin))


def compute_peak_scores(inspector_margins: Array, defect_log_odds: Array) -> Array:
    """Score each inspection (row) and defect (column) for the peak test.

    Soil, eyes and glare raise the inspector's margin but spread it over several defects. A distinct defect also has
    high `defect_log_odds`. The detector is excluded, as its individual observations are noisier.
    """
    return (inspector_margins + defect_log_odds) / 2
