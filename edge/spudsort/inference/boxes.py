"""Areas and overlaps of boxes. Each box is a row of x0, y0, x1, y1."""

import numpy as np

from spudsort.arrays import Array


def compute_areas(boxes: Array) -> Array:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def compute_intersection_areas(first: Array, second: Array) -> Array:
    """Return the intersection area of each box in `first` (rows) with each box in `second` (columns)."""
    widths = np.minimum(first[:, None, 2], second[:, 2]) - np.maximum(first[:, None, 0], second[:, 0])
    heights = np.minimum(first[:, None, 3], second[:, 3]) - np.maximum(first[:, None, 1], second[:, 1])
    return np.maximum(widths, 0) * np.maximum(heights, 0)


def compute_iou(first: Array, second: Array) -> Array:
    """Return the intersection over union of each box in `first` (rows) with each box in `second` (columns)."""
    intersections = compute_intersection_areas(first, second)
    return intersections / np.maximum(compute_areas(first)[:, None] + compute_areas(second) - intersections, 1e-9)
