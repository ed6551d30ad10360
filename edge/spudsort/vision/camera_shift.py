"""Detect a shifted camera by template matching of landmarks on the machine's fixed structure."""

import base64
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.config.site import LANDMARK_GRID_SIZE, Landmark

# One sample is about 1.3 mm.
SEARCH_RADIUS_SAMPLES = 12
SHIFT_TOLERANCE_SAMPLES = 1  # allows for vibration
MIN_CORRELATION = 0.7
# Dirt occludes landmarks one at a time and does not shift them, so lost landmarks have the higher threshold.
MIN_SHIFTED_LANDMARK_COUNT = 3
MIN_LOST_FRACTION = 0.75
CHECK_INTERVAL_S = 0.25
DEBOUNCE_CHECK_COUNT = 8


def sample_grey_patch(
    frame: Image, left_px: int, top_px: int, step_px: int, column_count: int, row_count: int
) -> Array:
    """Return a greyscale patch of `frame` in which each sample is the mean of `step_px` × `step_px` pixels."""
    region = frame[top_px : top_px + row_count * step_px, left_px : left_px + column_count * step_px]
    return cv2.resize(cv2.cvtColor(region, cv2.COLOR_BGR2GRAY), (column_count, row_count), interpolation=cv2.INTER_AREA)


def extract_landmark(frame: Image, left_px: int, top_px: int, step_px: int) -> Landmark:
    patch = sample_grey_patch(frame, left_px, top_px, step_px, LANDMARK_GRID_SIZE, LANDMARK_GRID_SIZE)
    return Landmark(px=(left_px, top_px), step_px=step_px, grey=base64.b64encode(patch.tobytes()).decode())


def is_camera_shifted(frame: Image, landmarks: Sequence[Landmark]) -> bool:
    counts = Counter(_match_landmark(frame, landmark) for landmark in landmarks)
    min_lost_count = max(MIN_LOST_FRACTION * len(landmarks), 1)
    return counts["shifted"] >= MIN_SHIFTED_LANDMARK_COUNT or counts["shifted"] + counts["lost"] >= min_lost_count


def _match_landmark(frame: Image, landmark: Landmark) -> Literal["unchanged", "shifted", "lost"]:
    corner_px = np.array(landmark.px)
    step_px = landmark.step_px
    # The search margins on each axis, in samples, clipped to the frame.
    margin_before = np.minimum(corner_px // step_px, SEARCH_RADIUS_SAMPLES)
    margin_after = np.minimum((frame.shape[1::-1] - corner_px) // step_px - LANDMARK_GRID_SIZE, SEARCH_RADIUS_SAMPLES)
    if margin_after.min() < 0:
        return "lost"
    left_px, top_px = corner_px - margin_before * step_px
    column_count, row_count = margin_before + LANDMARK_GRID_SIZE + margin_after
    search_patch = sample_grey_patch(frame, left_px, top_px, step_px, column_count, row_count)
    template = np.frombuffer(base64.b64decode(landmark.grey), np.uint8).reshape(LANDMARK_GRID_SIZE, LANDMARK_GRID_SIZE)
    correlations = cv2.matchTemplate(search_patch, template, cv2.TM_CCOEFF_NORMED)
    x0, y0 = np.maximum(margin_before - SHIFT_TOLERANCE_SAMPLES, 0)
    x1, y1 = margin_before + SHIFT_TOLERANCE_SAMPLES + 1
    max_correlation = correlations.max()
    unshifted_correlation = correlations[y0:y1, x0:x1].max()
    if max_correlation < MIN_CORRELATION:
        return "lost"
    # A straight rail matches equally well along its length, so only a much higher correlation counts as a shift.
    return "shifted" if 1 - unshifted_correlation > 2 * (1 - max_correlation) + 0.04 else "unchanged"


class CameraShiftMonitor:
    """`is_shifted` is debounced over `DEBOUNCE_CHECK_COUNT` checks (2 s), so a passing hand or vibration is ignored."""

    def __init__(self, landmarks: Sequence[Landmark]) -> None:
        self.is_shifted = False
        self._landmarks = landmarks
        self._checked_at_s = float("-inf")
        self._mismatch_count = 0  # consecutive checks whose result differs from `is_shifted`

    def check_frame(self, frame: Image, at_s: float) -> None:
        if at_s - self._checked_at_s >= CHECK_INTERVAL_S:
            self._checked_at_s = at_s
            is_mismatch = is_camera_shifted(frame, self._landmarks) != self.is_shifted
            self._mismatch_count = self._mismatch_count + 1 if is_mismatch else 0
            if self._mismatch_count >= DEBOUNCE_CHECK_COUNT:
                self.is_shifted = not self.is_shifted
                self._mismatch_count = 0
