"""Find the tubers that are only partly visible in a photo: those cut by its border, and those in piles.

The networks misclassify a neighbour as a protrusion or a crack, and a straight cut or a deep shadow as rot.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.inference.boxes import compute_intersection_areas

CONTOUR_POINT_COUNT = 64
CONTACT_TOLERANCE = 0.015  # of a tuber's size: the gap within which its contour touches a neighbour
BORDER_TOLERANCE = 0.03  # the same for the border, at which the inspector rounds a cut contour
MAX_BORDER_CHORD = 0.45  # of the tuber's extent along the border. A whole tuber that touches it gives about 0.35
MAX_CONTACT_FRACTION = 0.17  # of a contour. A neighbour that only touches covers under 0.1
MIN_FILL_FRACTION = 0.8  # of the photo's width and height, for a tuber that was framed tightly


def find_occluded_tubers(contours: Sequence[Array], size_px: Sequence[int]) -> list[bool]:
    """Return for each of `contours` whether it is cut or piled. `size_px` is the photo's width and height."""
    resampled_contours = [_resample_contour(contour) for contour in contours]
    pile_flags = _find_piled_tubers(resampled_contours)
    return [
        bool(is_piled) or _is_cut(points, size_px)
        for points, is_piled in zip(resampled_contours, pile_flags, strict=True)
    ]


def is_filling_photo(contour: Array, size_px: Sequence[int]) -> bool:
    return bool((np.ptp(contour, axis=0) >= MIN_FILL_FRACTION * np.array(size_px)).all())


def inscribe_ellipse(box: Sequence[float]) -> Array:
    """Return the contour of the ellipse that fills `box`, which is x0, y0, x1, y1."""
    top_left, bottom_right = np.reshape(box, (2, 2))
    angles = np.linspace(0, 2 * np.pi, CONTOUR_POINT_COUNT, endpoint=False)
    return (top_left + bottom_right) / 2 + (bottom_right - top_left) / 2 * np.c_[np.cos(angles), np.sin(angles)]


def _resample_contour(contour: Array) -> Array:
    """Return `CONTOUR_POINT_COUNT` evenly spaced points of the closed `contour`."""
    closed_contour = np.vstack([contour, contour[:1]])
    distances = np.r_[0, np.linalg.norm(np.diff(closed_contour, axis=0), axis=1).cumsum()]
    targets = np.linspace(0, distances[-1], CONTOUR_POINT_COUNT, endpoint=False)
    return np.column_stack([np.interp(targets, distances, values) for values in closed_contour.T]).astype(np.float32)


def _is_cut(points: Array, size_px: Sequence[int]) -> bool:
    if is_filling_photo(points, size_px):
        return False
    extent_px = np.ptp(points, axis=0)
    for axis in (0, 1):
        tolerance_px = BORDER_TOLERANCE * extent_px[axis]
        for gaps_px in (points[:, axis], size_px[axis] - 1 - points[:, axis]):
            chord = points[gaps_px < tolerance_px, 1 - axis]
            if len(chord) and np.ptp(chord) > MAX_BORDER_CHORD * extent_px[1 - axis]:
                return True
    return False


def _find_piled_tubers(contours: Sequence[Array]) -> Array:
    """A tuber is piled if much of its contour is in contact with others, or if it touches such a tuber."""
    boxes = np.reshape([(*points.min(axis=0), *points.max(axis=0)) for points in contours], (-1, 4))
    tolerances_px = CONTACT_TOLERANCE * (boxes[:, 2:] - boxes[:, :2]).mean(axis=1)
    padded_boxes = boxes + np.outer(tolerances_px, (-1, -1, 1, 1))
    is_in_contact = np.zeros((len(contours), CONTOUR_POINT_COUNT), bool)
    is_touching = np.eye(len(contours), dtype=bool)
    for index, neighbour_index in np.argwhere((compute_intersection_areas(padded_boxes, boxes) > 0) & ~is_touching):
        depths_px = [cv2.pointPolygonTest(contours[neighbour_index], point, True) for point in contours[index].tolist()]
        contacts = np.array(depths_px) > -tolerances_px[index]
        is_in_contact[index] |= contacts
        is_touching[index, neighbour_index] = contacts.any()
    is_enclosed = is_in_contact.mean(axis=1) > MAX_CONTACT_FRACTION
    return (is_touching | is_touching.T) @ is_enclosed
