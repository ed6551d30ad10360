"""The measurements that a tuber is graded on. They are plain values, so that any recipe can regrade stored tubers."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Evidence:
    observation_count: int  # by the detector
    inspection_count: int  # by the inspector
    overlap_fraction: float  # with other tubers, as a mean over the observations
    length_mm: float  # the sizes and the weight are 0 if the scale is unknown, as in a photo
    width_mm: float
    mesh_mm: float
    weight_g: float
    solidity: float  # the contour's area divided by that of its convex hull; 0 with no contour
    probabilities: dict[str, float]  # of each defect, with the model's threshold at 0.5; empty if not inspected
    area_fractions: dict[str, float]  # of the visible skin, for each defect with a measurable area
    serious_defects: tuple[str, ...]  # those whose area fraction is over the model's `serious_above`
