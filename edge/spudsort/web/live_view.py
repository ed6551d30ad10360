"""Render a top-down view of the belt, moving from left to right, so that its lanes align with the valves."""

import base64
import threading
import time
from typing import Any

import numpy as np

from spudsort.daemon.preview_buffer import PreviewBuffer, PreviewFrame
from spudsort.geometry.rectifier import Rectifier
from spudsort.geometry.visible_range import TYPICAL_WIDTH_MM
from spudsort.grading.recipe import Verdict
from spudsort.media.images import encode_jpeg
from spudsort.records.value_types import get_main_reason
from spudsort.sorting.sorter import Sorter
from spudsort.vision.detection_region import DetectionRegion

MAX_IMAGE_SIZE_PX = 640


class LiveViewRenderer:
    """Renders frames from `preview_buffer` on demand. Each frame is encoded once and cached for all clients."""

    def __init__(self, sorter: Sorter, preview_buffer: PreviewBuffer) -> None:
        self._camera = sorter.camera
        self._belt = sorter.site.belt
        self._preview_buffer = preview_buffer
        self._region = sorter.region
        self._rectifier = self._build_rectifier(sorter.region)
        self._render_lock = threading.Lock()
        self._cached_frame: tuple[float, dict[str, Any]] | None = None  # (frame time, response)

    @property
    def size_px(self) -> tuple[int, int]:
        """The image's width and height, which follow the active model's detection region."""
        height_px, width_px = self._rectifier.shape
        return width_px, height_px

    def _build_rectifier(self, region: DetectionRegion) -> Rectifier:
        length_mm = region.end_mm - region.start_mm
        px_per_mm = MAX_IMAGE_SIZE_PX / max(length_mm, self._belt.width_mm)
        shape = round(self._belt.width_mm * px_per_mm), round(length_mm * px_per_mm)
        height_mm = self._belt.compute_centre_height_mm(TYPICAL_WIDTH_MM)
        return Rectifier(self._camera, (region.start_mm, 0), shape, px_per_mm, height_mm)

    def get_latest_frame(self) -> dict[str, Any]:
        """Return the latest frame as a JPEG data URL, with the contour and label of each tuber."""
        with self._render_lock:
            if (preview := self._preview_buffer.request_preview(time.monotonic())) is None:
                return {"picture": None, "tubers": []}
            if self._cached_frame is None or self._cached_frame[0] != preview.at_s:
                self._cached_frame = preview.at_s, self._render_frame(preview)
            return self._cached_frame[1]

    def _render_frame(self, preview: PreviewFrame) -> dict[str, Any]:
        if preview.detection_region is not self._region:
            self._region = preview.detection_region
            self._rectifier = self._build_rectifier(preview.detection_region)
        rectifier = self._rectifier
        camera_contours = [overlay.contour_px for overlay in preview.overlays]
        points_mm = self._camera.to_plane(np.vstack([np.zeros((0, 2)), *camera_contours]), rectifier.z_mm)
        points_px = np.nan_to_num((points_mm - rectifier.corner_mm) * rectifier.px_per_mm).round().astype(int)
        view_contours = np.split(points_px, np.cumsum([len(contour) for contour in camera_contours], dtype=int))[:-1]
        jpeg = encode_jpeg(rectifier(preview.image))
        return {
            "picture": f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}",
            "tubers": [
                {"outline": contour.ravel().tolist(), **_build_label(overlay.verdict)}
                for contour, overlay in zip(view_contours, preview.overlays, strict=True)
            ],
        }


def _build_label(verdict: Verdict | None) -> dict[str, Any]:
    """Return the overlay's grade and reject flag. `verdict` and the grade are None until the tuber is inspected."""
    return {
        "grade": verdict and (get_main_reason(verdict) or verdict.grade),
        "reject": bool(verdict and verdict.reject),
    }
