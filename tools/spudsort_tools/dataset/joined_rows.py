"""Distinguish a YOLO polygon from several rows whose line ends are missing, which can have as many values."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort_tools.dataset.annotations import parse_number

BOX_VALUE_COUNTS = (4, 5)  # the fifth value is a detector's confidence
FIXED_DECIMAL_COUNTS = range(3, 7)  # outside this range, variable-length formats match by coincidence
MIN_CONVEXITY = 0.98
BORDER_TOLERANCE = 0.05  # as a fraction of the image size


def has_joined_rows(fields: Sequence[str]) -> bool:
    """Return whether `fields`, a class and its values, are two or more rows. Raises `ValueError` for a non-number."""
    values = np.array([parse_number(field) for field in fields[1:]])
    if len(values) < 2 * min(BOX_VALUE_COUNTS) or len(values) % 2:
        return False
    if _has_appended_class_digits(fields[1:]):
        return True
    if _is_convex(values.reshape(-1, 2)):
        return False
    return _has_class_separators(fields[1:], values) or any(
        _is_box_sequence(values, count) for count in BOX_VALUE_COUNTS
    )


def _has_appended_class_digits(fields: Sequence[str]) -> bool:
    """With a fixed number of decimals, a row's last value is longer by the next row's class: `0.250000` + `1`."""
    decimals = [field.replace(",", ".").partition(".")[2] for field in fields]
    decimal_count = len(decimals[-1])
    if decimal_count not in FIXED_DECIMAL_COUNTS or not all(
        digits.isdigit() and len(digits) >= decimal_count for digits in decimals
    ):
        return False
    row_ends = [index + 1 for index, digits in enumerate(decimals) if len(digits) > decimal_count]
    has_padding = any(digits.endswith("0") for digits in decimals)
    # A format with fixed significant digits also writes longer values, but only below 0.1, and never pads them.
    is_fixed_format = has_padding or any(not decimals[end - 1].startswith("0") for end in row_ends)
    return is_fixed_format and _are_row_lengths([end - start for start, end in pairwise([0, *row_ends, len(fields)])])


def _has_class_separators(fields: Sequence[str], values: Array) -> bool:
    """Where line ends became spaces, each later row's class is an integer between rows of a valid length."""
    is_integer = values == values.round()
    for value_count in BOX_VALUE_COUNTS:
        has_row_length = len(values) % (value_count + 1) == value_count
        if has_row_length and is_integer[value_count :: value_count + 1].all() and not is_integer.all():
            return True
    class_indices = [index for index, field in enumerate(fields) if field.isdigit()]
    return _are_row_lengths([end - start - 1 for start, end in pairwise([-1, *class_indices, len(values)])])


def _are_row_lengths(value_counts: Sequence[int]) -> bool:
    are_boxes_or_polygons = all(count >= min(BOX_VALUE_COUNTS) and count % 2 == 0 for count in value_counts)
    return len(value_counts) > 1 and (are_boxes_or_polygons or set(value_counts) == {max(BOX_VALUE_COUNTS)})


def _is_box_sequence(values: Array, value_count: int) -> bool:
    """Read as a polygon, boxes alternate between centres and sizes. A real contour does not."""
    if len(values) % value_count:
        return False
    boxes = values.reshape(-1, value_count)
    centres = boxes[:, :2]
    sizes = boxes[:, 2:4]
    if (abs(centres - 0.5) + sizes / 2 > 0.5 + BORDER_TOLERANCE).any():
        return False
    vertices = values.reshape(-1, 2)
    return _compute_mean_step(sizes) < _compute_mean_step(vertices)


def _compute_mean_step(points: Array) -> float:
    return float(np.linalg.norm(points - np.roll(points, 1, axis=0), axis=1).mean())


def _is_convex(vertices: Array) -> bool:
    contour = vertices.astype(np.float32)
    hull = cv2.convexHull(contour)
    fills_hull = cv2.contourArea(contour) > MIN_CONVEXITY * cv2.contourArea(hull)
    # A path that winds twice can also have the hull's area, but not its perimeter.
    return fills_hull and cv2.arcLength(hull, closed=True) > MIN_CONVEXITY * cv2.arcLength(contour, closed=True)
