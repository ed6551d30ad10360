"""Draw verdicts, labels and ejectors on an image."""

from collections.abc import Sequence

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.config.site import Ejector
from spudsort.geometry.camera_model import CameraModel
from spudsort.grading.recipe import Verdict
from spudsort.labels import NORMAL, UNINSPECTED

KEPT_BGR = (110, 205, 90)
REJECTED_BGR = (60, 60, 235)
UNINSPECTED_BGR = (40, 170, 240)
OPEN_VALVE_BGR = (60, 225, 255)
UNGRADED_BGR = (200, 200, 200)
FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_label(
    image: Image, text: str, corner_px: tuple[int, int], bgr: Sequence[int], font_scale: float = 0.5
) -> None:
    """Draw white `text` on a `bgr` rectangle with its lower left at `corner_px`, shifted to stay inside `image`."""
    (width_px, height_px), baseline_px = cv2.getTextSize(text, FONT, font_scale, 1)
    x = max(min(corner_px[0], image.shape[1] - width_px - 8), 0)
    y = max(corner_px[1], height_px + baseline_px + 4)
    cv2.rectangle(image, (x, y - height_px - baseline_px - 4), (x + width_px + 8, y), bgr, -1)
    cv2.putText(image, text, (x + 4, y - baseline_px - 1), FONT, font_scale, (255, 255, 255), 1, cv2.LINE_AA)


def get_verdict_colour(verdict: Verdict | None) -> tuple[int, int, int]:
    if verdict is None:
        return UNGRADED_BGR
    if verdict.reject:
        return REJECTED_BGR
    return UNINSPECTED_BGR if verdict.grade == UNINSPECTED else KEPT_BGR


def draw_contour(image: Image, points_px: Array, verdict: Verdict | None) -> None:
    """Draw the polygon `points_px` in the colour of `verdict`, with a label unless the grade is normal."""
    display_scale = max(image.shape) / 1280
    points = points_px.round().astype(np.int32)
    bgr = get_verdict_colour(verdict)
    is_rejected = bool(verdict and verdict.reject)
    cv2.polylines(image, [points], True, bgr, max(round((1 + is_rejected) * display_scale), 1), cv2.LINE_AA)
    if verdict and verdict.grade != NORMAL:
        text = ", ".join(verdict.reasons[:2]).replace("_", " ") or verdict.grade
        draw_label(image, text, tuple(points.min(axis=0).tolist()), bgr, max(0.5 * display_scale, 0.35))


def get_box_corners(x0: float, y0: float, x1: float, y1: float) -> Array:
    return np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])


def draw_ejector(image: Image, camera: CameraModel, ejector: Ejector, *, is_open: bool) -> None:
    box_mm = get_box_corners(ejector.x_mm - 6, ejector.y_mm[0] + 2, ejector.x_mm + 6, ejector.y_mm[1] - 2)
    box_px = camera.project_points(box_mm, 0).round().astype(np.int32)
    cv2.fillPoly(image, [box_px], OPEN_VALVE_BGR if is_open else (150, 150, 150), cv2.LINE_AA)
