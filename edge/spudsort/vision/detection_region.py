"""Rectify the detector's input, and convert its detections to observations in belt millimetres."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.config.site import Site
from spudsort.geometry.camera_model import CameraModel
from spudsort.geometry.rectifier import Rectifier
from spudsort.geometry.visible_range import TYPICAL_WIDTH_MM, VisibleRange
from spudsort.inference.boxes import compute_areas, compute_intersection_areas
from spudsort.inference.yolo_decoder import Detections
from spudsort.vision.flat_field import FlatFieldCorrection

SIDE_MARGIN_MM = 10
UNIT_GAIN = 64  # gains are stored as fixed-point bytes, which multiply much faster than floats
END_MARGIN_MM = 4  # a box within this distance of either end of the region may be truncated
MIN_TUBER_LENGTH_MM = 17  # longer than soil crumbs, and shorter than the smallest seed tuber
TYPICAL_ELONGATION = 1.25
INNER_BOX_FRACTION = 0.75  # the boxes of touching tubers overlap at their corners, but rarely within this fraction


@dataclass(frozen=True, slots=True)
class Observation:
    """One detection of a fully visible tuber."""

    x_mm: float
    y_mm: float
    along_mm: float  # the box size in x
    across_mm: float  # the box size in y
    length_mm: float
    width_mm: float
    score: float
    probabilities: Array
    overlap_fraction: float  # of the inner box, with the inner boxes of other tubers
    height_mm: float = 0  # of the tuber's contour above the belt


class DetectionRegion:
    """The area of belt that is the detector's input, rectified at the height of a typical tuber's contour.

    The rectified image covers `visible_range` at `px_per_mm`. Its width and height are multiples of `stride_px`.
    """

    def __init__(
        self, camera: CameraModel, site: Site, visible_range: VisibleRange, px_per_mm: float, stride_px: int
    ) -> None:
        self._camera = camera
        self._belt_config = site.belt
        row_count = math.ceil((site.belt.width_mm + 2 * SIDE_MARGIN_MM) * px_per_mm / stride_px) * stride_px
        max_length_mm = visible_range.end_mm - visible_range.start_mm + END_MARGIN_MM
        column_count = max(int(max_length_mm * px_per_mm / stride_px), 1) * stride_px
        self.start_mm = visible_range.start_mm
        self.end_mm = visible_range.start_mm + column_count / px_per_mm
        corner_mm = (self.start_mm, (site.belt.width_mm - row_count / px_per_mm) / 2)
        z_mm = site.belt.compute_centre_height_mm(TYPICAL_WIDTH_MM)
        self.rectifier = Rectifier(camera, corner_mm, (row_count, column_count), px_per_mm, z_mm)
        grid_px = np.dstack(np.meshgrid(range(0, column_count, 8), range(0, row_count, 8))) + 4
        gains = FlatFieldCorrection(site).compute_gains(camera.project_points(corner_mm + grid_px / px_per_mm, z_mm))
        self._gains = (
            None
            if gains is None
            else cv2.convertScaleAbs(cv2.resize(gains, (column_count, row_count)), alpha=UNIT_GAIN)
        )

    def rectify_frame(self, frame: Image) -> Image:
        """Return the detector's input for `frame`, with the flat-field correction applied."""
        image = self.rectifier(frame)
        return image if self._gains is None else cv2.multiply(image, self._gains, scale=1 / UNIT_GAIN)

    def contains_box(self, x_mm: float, along_mm: float) -> bool:
        """Whether a box of length `along_mm`, centred at `x_mm`, is at least `END_MARGIN_MM` inside both ends."""
        return self.start_mm + END_MARGIN_MM < x_mm - along_mm / 2 and x_mm + along_mm / 2 < self.end_mm - END_MARGIN_MM

    def to_observations(self, detections: Detections) -> list[Observation]:
        """Correct `detections` for parallax. Boxes that are truncated, too small or off the belt are dropped."""
        boxes_mm = self.rectifier.to_mm(detections.boxes)
        centres_mm = (boxes_mm[:, :2] + boxes_mm[:, 2:]) / 2
        sizes_mm = boxes_mm[:, 2:] - boxes_mm[:, :2]
        inner_half_sizes_mm = INNER_BOX_FRACTION / 2 * sizes_mm
        inner_boxes_mm = np.hstack([centres_mm - inner_half_sizes_mm, centres_mm + inner_half_sizes_mm])
        intersection_areas_mm2 = compute_intersection_areas(inner_boxes_mm, inner_boxes_mm).sum(axis=1)
        overlap_fractions = intersection_areas_mm2 / compute_areas(inner_boxes_mm) - 1

        widths_mm = _estimate_ellipse_axes_mm(sizes_mm)[:, 1]
        heights_mm = np.array([self._belt_config.compute_centre_height_mm(width_mm) for width_mm in widths_mm])
        heights_mm = np.minimum(heights_mm, self._camera.position_mm[2] / 2)
        min_corners_mm, max_corners_mm = (
            self._camera.change_height(corners_mm, self.rectifier.z_mm, heights_mm)
            for corners_mm in np.hsplit(boxes_mm, 2)
        )
        corrected_centres_mm = (min_corners_mm + max_corners_mm) / 2
        corrected_sizes_mm = max_corners_mm - min_corners_mm
        axes_mm = _estimate_ellipse_axes_mm(corrected_sizes_mm)
        measurements_mm = np.hstack([corrected_centres_mm, corrected_sizes_mm, axes_mm, heights_mm[:, None]]).tolist()
        return [
            Observation(
                x_mm=x_mm,
                y_mm=y_mm,
                along_mm=along_mm,
                across_mm=across_mm,
                length_mm=length_mm,
                width_mm=width_mm,
                score=float(detections.scores[i]),
                probabilities=detections.probabilities[i],
                overlap_fraction=float(overlap_fractions[i]),
                height_mm=height_mm,
            )
            for i, (x_mm, y_mm, along_mm, across_mm, length_mm, width_mm, height_mm) in enumerate(measurements_mm)
            if self.contains_box(centres_mm[i, 0], sizes_mm[i, 0])
            and 0 < y_mm < self._belt_config.width_mm
            and length_mm > MIN_TUBER_LENGTH_MM
        ]


def _estimate_ellipse_axes_mm(sizes_mm: Array) -> Array:
    """Return the length and width of the ellipse in each box of `sizes_mm` (N × 2).

    The diagonal of an ellipse's box is invariant under rotation. The box gives the elongation only for an axis-aligned
    ellipse, so at least `TYPICAL_ELONGATION` is assumed.
    """
    elongations = np.maximum(sizes_mm.max(axis=1) / sizes_mm.min(axis=1), TYPICAL_ELONGATION)
    widths_mm = np.linalg.norm(sizes_mm, axis=1) / np.hypot(1, elongations)
    return np.c_[elongations * widths_mm, widths_mm]
