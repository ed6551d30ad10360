"""Inspect the skin of a long tuber separately from its shape.

A long tuber fills little of a square crop, and the inspector then reports its shape and misses skin defects. A second
crop, stretched across the tuber to a typical aspect ratio, gives separate probabilities for the skin defects.
"""

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.inference.inspector import SINGLE_DEFECT_LOG_ODDS, InspectorOutput, compute_defect_log_odds
from spudsort.inference.inspector_spec import InspectorSpec
from spudsort.labels import MALFORMATIONS
from spudsort.vision.crop import UNIT_SQUARE, normalize_crop_points

MIN_ELONGATION = 1.8  # length over width
STRETCHED_ELONGATION = 1.3


def plan_skin_crop(output: InspectorOutput, spec: InspectorSpec) -> Array | None:
    """Return the corners of the second crop, in the units of `UNIT_SQUARE`, or None if `output` needs none."""
    is_malformation = np.isin(spec.defects, MALFORMATIONS)
    if not (compute_defect_log_odds(output.probabilities)[is_malformation] > SINGLE_DEFECT_LOG_ODDS).any():
        return None
    centre_px, (length_px, width_px), angle_deg = cv2.minAreaRect(output.contour_px.astype(np.float32))
    if length_px < width_px:
        length_px, width_px = width_px, length_px
        angle_deg += 90
    if length_px < MIN_ELONGATION * width_px:
        return None
    rotation = cv2.getRotationMatrix2D((0, 0), angle_deg, 1)[:, :2]
    corners_px = centre_px + (spec.margin * UNIT_SQUARE * (length_px, STRETCHED_ELONGATION * width_px)) @ rotation
    return normalize_crop_points(corners_px, spec.side_px)
