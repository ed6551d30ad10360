"""Buffer a frame and its track overlays for the live view, on the sorting thread, while a client requests them."""

import math
from dataclasses import dataclass

from spudsort.arrays import Image
from spudsort.sorting.sorter import Sorter, TrackOverlay
from spudsort.vision.detection_region import DetectionRegion

VIEWER_TIMEOUT_S = 1.5  # after each request
PREVIEW_INTERVAL_S = 0.09
HIGH_LOAD_PREVIEW_INTERVAL_S = 0.3
HIGH_LOAD_THRESHOLD = 0.7
MAX_PREVIEW_AGE_S = 1.0


@dataclass(frozen=True, slots=True, eq=False)
class PreviewFrame:
    image: Image
    overlays: list[TrackOverlay]
    at_s: float
    detection_region: DetectionRegion  # of the model that was active


class PreviewBuffer:
    def __init__(self, sorter: Sorter) -> None:
        self._sorter = sorter
        self._requested_at_s = -math.inf
        self._latest_preview: PreviewFrame | None = None

    def submit_frame(self, image: Image, now_s: float, load: float, *, ran_detection: bool) -> None:
        """Buffer `image` if a preview is due.

        At a high `load` the interval is longer, and frames with `ran_detection` are preferred, since every tuber in
        them has a contour.
        """
        if load <= HIGH_LOAD_THRESHOLD:
            interval_s = PREVIEW_INTERVAL_S
        else:
            interval_s = HIGH_LOAD_PREVIEW_INTERVAL_S if ran_detection else 2 * HIGH_LOAD_PREVIEW_INTERVAL_S
        if now_s - self._requested_at_s > VIEWER_TIMEOUT_S:
            self._latest_preview = None
        elif not self._latest_preview or now_s - self._latest_preview.at_s >= interval_s:
            self._latest_preview = PreviewFrame(
                image=image, overlays=self._sorter.get_overlays(), at_s=now_s, detection_region=self._sorter.region
            )

    def request_preview(self, now_s: float) -> PreviewFrame | None:
        """Return the latest preview, or None if it is missing or stale, as on the first request."""
        self._requested_at_s = now_s
        preview = self._latest_preview
        return preview if preview and now_s - preview.at_s < MAX_PREVIEW_AGE_S else None
