"""Measure belt travel by correlating the belt surface with an earlier frame. Works when no tuber is visible.

Dirt on the lens and glare are fixed in the image, so they correlate at zero shift, exactly as a stopped belt would.
The key frame is therefore chosen some distance behind the belt, even when the belt has stopped, and only a match at a
non-zero shift is attributed to the belt.
"""

from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.geometry.camera_model import CameraModel
from spudsort.geometry.rectifier import Rectifier

PX_PER_MM = 0.4
MAX_SHIFT_FRACTION = 0.7  # of the region's length
NOISE_CONTRAST = 0.3  # grey levels; fainter detail is not amplified
MASK_MARGIN_MM = 10
MASK_ROW_STEP = 8
MIN_WEIGHT = 0.25  # never zero: ribs that advance one pitch per frame also appear fixed
WEIGHT_UPDATE_RATE = 0.15  # per key frame
MIN_VISIBLE_FRACTION = 0.08
KEY_FRAME_COUNT = 3
KEY_FRAME_SPACING_MM = 20
MIN_KEY_DISTANCE_MM = 14
KEY_FRAME_TIMEOUT_S = 1.0
ZERO_SHIFT_MM = 5  # half the width of the correlation peak of a pattern that is fixed in the image
MIN_CORRELATION = 0.12  # unrelated frames give about 0.03
NOISE_CORRELATION = 9  # divided by the square root of the overlap in pixels
MIN_PEAK_RATIO = 0.5  # a peak of this height, relative to the highest, could be the true match


@dataclass(frozen=True, slots=True)
class SurfaceMatch:
    """One travel since the previous frame that would explain the current frame."""

    travel_mm: float
    correlation: float
    is_zero_shift: bool  # the match may be with dirt or glare, and not with the belt


@dataclass(frozen=True, slots=True, eq=False)
class _KeyFrame:
    spectrum: Array
    mask_spectrum: Array
    position_mm: float


class VisualOdometer:
    """Call `find_matches` and then `commit_travel` for each frame. A periodic surface gives one match per pitch."""

    def __init__(self, camera: CameraModel, start_mm: float, end_mm: float, width_mm: float) -> None:
        row_count = int(0.9 * width_mm * PX_PER_MM)
        column_count = int((end_mm - start_mm) * PX_PER_MM)
        max_shift_px = int(MAX_SHIFT_FRACTION * column_count)
        self._rectifier = Rectifier(camera, (start_mm, 0.05 * width_mm), (row_count, column_count), PX_PER_MM, 0)
        self._shifts_px = np.arange(-max_shift_px, max_shift_px + 1)
        self._padded_rows = np.zeros((row_count, cv2.getOptimalDFTSize(column_count + max_shift_px)), np.float32)
        self._key_frames: deque[_KeyFrame] = deque(maxlen=KEY_FRAME_COUNT)  # newest first
        self._spectra: tuple[Array, Array] | None = None  # of the frame that has not been committed yet
        self._detail: Array | None = None  # of the latest frame
        self._key_detail: Array | None = None  # of the latest key frame
        self._fixed_correlation = np.zeros((row_count, column_count), np.float32)
        self._weights = np.ones_like(self._fixed_correlation)
        self._position_mm = 0.0
        self._unmatched_s = 0.0

    def find_matches(
        self, frame: Image, masked_boxes_mm: Array, expected_mm: float, tolerance_mm: float
    ) -> list[SurfaceMatch]:
        """Return every travel since the previous frame that the surface supports.

        `masked_boxes_mm` cover the tubers, which are nearer the lens and so appear faster than the belt. `expected_mm`
        selects the key frame. If it has no match within `tolerance_mm`, an older key frame is tried, which finds a belt
        that has stopped abruptly.
        """
        self._spectra = spectra = self._compute_spectra(frame, masked_boxes_mm)
        expected_position_mm = self._position_mm + expected_mm
        key_frames = sorted(
            self._key_frames,
            key=lambda key_frame: abs(expected_position_mm - key_frame.position_mm) < MIN_KEY_DISTANCE_MM,
        )
        best_matches: list[SurfaceMatch] = []
        for key_frame in key_frames[:2]:
            matches = self._match_key_frame(*spectra, key_frame)
            belt_travels_mm = [match.travel_mm for match in matches if not match.is_zero_shift]
            if any(abs(travel_mm - expected_mm) <= tolerance_mm for travel_mm in belt_travels_mm):
                return matches
            if all(match.is_zero_shift for match in best_matches) and (belt_travels_mm or not best_matches):
                best_matches = matches
        return best_matches

    def commit_travel(self, travel_mm: float, interval_s: float, *, is_matched: bool) -> None:
        """Record the travel that was accepted for the last frame. `is_matched` is true if a match supplied it."""
        self._position_mm += travel_mm
        self._unmatched_s = 0 if is_matched else self._unmatched_s + interval_s
        if self._unmatched_s > KEY_FRAME_TIMEOUT_S:
            self._key_frames.clear()
            self._unmatched_s = 0
        if self._spectra is not None and (
            not self._key_frames or abs(self._position_mm - self._key_frames[0].position_mm) >= KEY_FRAME_SPACING_MM
        ):
            self._key_frames.appendleft(_KeyFrame(*self._spectra, self._position_mm))
            self._update_weights()
        self._spectra = None

    def clear_key_frames(self) -> None:
        """Discard the key frames, because the travel since they were taken is wrong or unknown."""
        self._key_frames.clear()

    def _update_weights(self) -> None:
        """Reduce the weight of the pixels that are unchanged in successive key frames, although the belt has moved."""
        if self._detail is not None and self._key_detail is not None and len(self._key_frames) > 1:
            cv2.accumulateWeighted(self._detail * self._key_detail, self._fixed_correlation, WEIGHT_UPDATE_RATE)
            self._weights = np.clip(1 - 1.5 * cv2.blur(self._fixed_correlation, (7, 7)), MIN_WEIGHT, 1)
        self._key_detail = self._detail

    def _compute_spectra(self, frame: Image, masked_boxes_mm: Array) -> tuple[Array, Array]:
        """Return the row spectra of the visible belt at unit contrast, and those of its mask."""
        grey = self._rectifier(cv2.extractChannel(frame, 1)).astype(np.float32)  # green: half the cost of true grey
        # Only detail along the belt is informative: streaks and rails are identical at every position.
        detail = cv2.blur(grey, (3, 1)) - cv2.blur(grey, (9, 1))
        # Equalized contrast keeps glare and bright edges from outweighing the rest of the belt.
        detail /= cv2.blur(np.abs(detail), (9, 9)) + NOISE_CONTRAST
        self._detail = detail
        mask = self._weights.copy()
        padded_boxes_mm = masked_boxes_mm + MASK_MARGIN_MM * np.array([-1, -1, 1, 1])
        for x0, y0, x1, y1 in self._rectifier.to_px(padded_boxes_mm).clip(0, 10_000).astype(int).tolist():
            mask[y0:y1, x0:x1] = 0
        if cv2.countNonZero(mask) < MIN_VISIBLE_FRACTION * mask.size:
            mask = self._weights
        mask = mask / mask.max()
        detail = detail * mask
        column_count = detail.shape[1]
        self._padded_rows[:, :column_count] = detail / (cv2.norm(detail) / cv2.norm(mask) + 0.02)
        spectrum = cv2.dft(self._padded_rows, flags=cv2.DFT_ROWS)
        mask_rows = self._padded_rows[::MASK_ROW_STEP].copy()
        mask_rows[:, :column_count] = mask[::MASK_ROW_STEP]
        return spectrum, cv2.dft(mask_rows, flags=cv2.DFT_ROWS)

    def _correlate_rows(self, spectrum: Array, key_spectrum: Array) -> Array:
        product = cv2.mulSpectrums(spectrum, key_spectrum, cv2.DFT_ROWS, conjB=True).sum(axis=0, keepdims=True)
        return cv2.idft(product, flags=cv2.DFT_ROWS | cv2.DFT_SCALE | cv2.DFT_REAL_OUTPUT)[0, self._shifts_px]

    def _match_key_frame(self, spectrum: Array, mask_spectrum: Array, key_frame: _KeyFrame) -> list[SurfaceMatch]:
        overlap_px = np.maximum(MASK_ROW_STEP * self._correlate_rows(mask_spectrum, key_frame.mask_spectrum), 1000)
        correlation = self._correlate_rows(spectrum, key_frame.spectrum) / overlap_px
        threshold = np.maximum(MIN_CORRELATION, NOISE_CORRELATION / np.sqrt(overlap_px))
        interior = correlation[1:-1]
        peak_indices = 1 + np.flatnonzero(
            (interior > threshold[1:-1]) & (interior >= correlation[:-2]) & (interior > correlation[2:])
        )
        if not len(peak_indices):
            return []
        heights = correlation[peak_indices]
        # A Gaussian through three points locates the peak. A parabola would bias it towards a whole pixel.
        left_log_ratio, right_log_ratio = (
            np.log(np.maximum(correlation[peak_indices + step] / heights, 0.05)) for step in (-1, 1)
        )
        subpixel_offsets_px = (left_log_ratio - right_log_ratio) / (2 * (left_log_ratio + right_log_ratio))
        shifts_mm = (self._shifts_px[peak_indices] + subpixel_offsets_px) / PX_PER_MM
        is_zero_shift = np.abs(shifts_mm) < ZERO_SHIFT_MM

        # The side lobes of a fixed pattern are symmetric about zero shift. A peak with no mirror image is motion.
        mirrored_heights = np.maximum.reduce([correlation[::-1][peak_indices + step] for step in (-1, 0, 1)])
        is_motion = (heights - mirrored_heights > threshold[peak_indices]) & (heights > 2 * mirrored_heights)
        is_belt = ~is_zero_shift & (is_motion | (heights >= MIN_PEAK_RATIO * heights.max()))
        is_belt &= heights >= MIN_PEAK_RATIO * heights[is_belt].max(initial=0)

        key_distance_mm = float(self._position_mm - key_frame.position_mm)
        is_reported = is_belt | (is_zero_shift & (abs(key_distance_mm) < ZERO_SHIFT_MM))
        return [
            SurfaceMatch(float(shifts_mm[index]) - key_distance_mm, float(heights[index]), bool(is_zero_shift[index]))
            for index in np.flatnonzero(is_reported)
        ]
