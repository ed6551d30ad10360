"""Measure a tuber's contour, and estimate the tuber's mesh size and weight."""

import math

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.config.site import THICKNESS_PER_WIDTH

GRAMS_PER_MM3 = 0.000517  # of length × width²; fitted to 339 tubers of 3DPotatoTwin (Wang, Blok and others, 2025)
_CALIPER_ANGLES = np.linspace(0, np.pi, 60, endpoint=False)
_CALIPER_DIRECTIONS = np.array([np.cos(_CALIPER_ANGLES), np.sin(_CALIPER_ANGLES)], np.float32)


def measure_contour(contour: Array) -> tuple[float, float, float]:
    """Return the max and min caliper diameters of `contour`, and its solidity (area over convex hull area)."""
    convex_hull = cv2.convexHull(contour.astype(np.float32))
    diameters = np.ptp(convex_hull[:, 0] @ _CALIPER_DIRECTIONS, axis=0)
    solidity = cv2.contourArea(contour.astype(np.float32)) / cv2.contourArea(convex_hull)
    return float(diameters.max()), float(diameters.min()), solidity


def correct_oblique_contour(contour_mm: Array, ray_slope: Array, thickness_mm: float) -> Array:
    """Remove from `contour_mm` the elongation that an oblique camera ray gives to a solid of `thickness_mm`.

    `ray_slope` is the ray's displacement in x and y per unit of height.
    """
    slope_magnitude = math.hypot(*ray_slope)
    direction = ray_slope / slope_magnitude if slope_magnitude else np.array([1.0, 0.0])
    projections_mm = contour_mm @ direction
    side_fraction = min(thickness_mm * slope_magnitude / float(np.ptp(projections_mm)), 0.8)
    return contour_mm - np.outer(projections_mm * (1 - math.sqrt(1 - side_fraction**2)), direction)


def estimate_mesh_mm(width_mm: float) -> float:
    """Return the smallest square mesh that passes a tuber lengthwise, with `width_mm` along the mesh's diagonal."""
    return width_mm * math.sqrt((1 + THICKNESS_PER_WIDTH**2) / 2)


def estimate_weight_g(length_mm: float, width_mm: float) -> float:
    return GRAMS_PER_MM3 * length_mm * width_mm**2
