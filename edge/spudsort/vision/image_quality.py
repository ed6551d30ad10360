"""Detect dark, repeated and obstructed frames, which are unusable for sorting."""

import math
from collections import deque

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.geometry.camera_model import CameraModel
from spudsort.geometry.rectifier import Rectifier

MIN_BRIGHTNESS_LEVEL = 14  # for the 99th percentile of the belt's grey levels; a well-lit black belt gives about 35
TILES_PER_SIDE = 4
PATCHES_PER_TILE_SIDE = 5
PATCH_SIZE_PX = 12
BLURRED_DETAIL_FRACTION = 0.4  # of a tile's baseline detail
MIN_OBSTRUCTED_TILE_COUNT = 4
MIN_COVERED_TILE_COUNT = 12
CHECK_SPACING_MM = 100
# The belt travel over which each tile's detail is averaged.
RECENT_WINDOW_MM = 800
BASELINE_WINDOW_MM = 100_000
MIN_BASELINE_DETAIL = 0.25  # grey levels; less is noise, which a codec or a camera's noise filter may remove
MIN_BASELINE_SAMPLES = 8
MAX_LOAD_FRACTION = 0.3  # of the region, covered by tracked boxes; at a higher load, some tiles show no bare belt
LOAD_HOLD_MM = 500  # tubers that are entering the region have no box yet
SAMPLED_ROW_STEP = 16
MIN_LIVE_CHANGE = 0.1  # the fraction of values that differ between consecutive frames; sensor noise alone exceeds it
MAX_DUPLICATE_S = 0.11  # covers a video that is padded to 30 fps from 8 fps or more


class RepeatDetector:
    """Detect frames that repeat an earlier exposure, from a frozen camera or a video with duplicated frames.

    No two frames of a live sensor are equal. A video codec, however, removes the noise of a static scene, such as a
    stopped or featureless belt, and then gives equal frames. In that case the preceding frames also changed
    very little.
    """

    def __init__(self) -> None:
        self._previous_rows: Image | None = None
        self._changed_at_s = -math.inf
        self._change_fractions = deque([1.0], maxlen=2)  # two, because a key frame changes a static scene once

    def is_stale(self, image: Image, at_s: float) -> bool:
        """Record `image`, exposed at `at_s`, and return whether the image has no information about that time."""
        rows = image[::SAMPLED_ROW_STEP].copy()
        previous_rows = self._previous_rows
        self._previous_rows = rows
        is_comparable = previous_rows is not None and previous_rows.shape == rows.shape
        change_fraction = np.count_nonzero(rows != previous_rows) / rows.size if is_comparable else 1.0
        if change_fraction > 0:
            self._changed_at_s = at_s
        elif at_s - self._changed_at_s <= MAX_DUPLICATE_S or min(self._change_fractions) >= MIN_LIVE_CHANGE:
            return True
        self._change_fractions.append(change_fraction)
        return False


class ImageQualityMonitor:
    """Monitor a square of belt centred between `start_mm` and `end_mm`.

    `is_obstructed` is set when tiles of the square lose the high-frequency detail that they have had since startup.
    """

    def __init__(self, camera: CameraModel, start_mm: float, end_mm: float, width_mm: float) -> None:
        self.is_dark = False
        self.is_obstructed = False
        size_px = TILES_PER_SIDE * PATCHES_PER_TILE_SIDE * PATCH_SIZE_PX
        size_mm = min(end_mm - start_mm, width_mm)
        corner_mm = ((start_mm + end_mm - size_mm) / 2, (width_mm - size_mm) / 2)
        self._rectifier = Rectifier(camera, corner_mm, (size_px, size_px), size_px / size_mm, 0)
        self._checked_at_s = -math.inf
        self._checked_at_mm = -math.inf
        self._recent_detail: Array = np.zeros((TILES_PER_SIDE, TILES_PER_SIDE))
        self._baseline_detail: Array = np.zeros((TILES_PER_SIDE, TILES_PER_SIDE))
        self._sample_count = 0
        self._loaded_at_mm = -math.inf

    def check_frame(self, frame: Image, at_s: float, position_mm: float, load_fraction: float = 0) -> None:
        """Update `is_dark` and `is_obstructed` from `frame`, exposed at `at_s` with the belt at `position_mm`.

        `load_fraction` is the fraction of the region that tubers cover. Their skin may have less detail than the belt.
        """
        if load_fraction > MAX_LOAD_FRACTION:
            self._loaded_at_mm = position_mm
        has_moved = abs(position_mm - self._checked_at_mm) >= CHECK_SPACING_MM
        if not has_moved and at_s - self._checked_at_s < 0.1:
            return
        is_first_frame = math.isinf(self._checked_at_s)  # in a video it retains more noise than later frames
        self._checked_at_s = at_s
        if has_moved:
            self._checked_at_mm = position_mm
        grey_image = self._rectifier(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY))
        self.is_dark = bool(np.count_nonzero(grey_image > MIN_BRIGHTNESS_LEVEL) < 0.01 * grey_image.size)
        is_loaded = abs(position_mm - self._loaded_at_mm) <= LOAD_HOLD_MM
        if not (self.is_dark or is_first_frame) and (self.is_obstructed or not is_loaded):
            self._check_detail(grey_image.astype(np.float32), has_moved=has_moved)

    def _check_detail(self, grey_image: Array, *, has_moved: bool) -> None:
        detail = _measure_tile_detail(grey_image)
        # Large tubers on a stopped belt reduce the detail of some tiles. A covered lens reduces that of all tiles, and
        # is also measured as a stop.
        if not (has_moved or self.is_obstructed or self._count_blurred_tiles(detail) >= MIN_COVERED_TILE_COUNT):
            return
        self._sample_count += has_moved
        recent_weight = max(CHECK_SPACING_MM / RECENT_WINDOW_MM, 1 / self._sample_count)
        self._recent_detail += (detail - self._recent_detail) * recent_weight
        self.is_obstructed = self._count_blurred_tiles(self._recent_detail) >= MIN_OBSTRUCTED_TILE_COUNT
        if has_moved and not self.is_obstructed and self._count_blurred_tiles(detail) < MIN_COVERED_TILE_COUNT:
            baseline_weight = max(CHECK_SPACING_MM / BASELINE_WINDOW_MM, 1 / self._sample_count)
            self._baseline_detail += (detail - self._baseline_detail) * baseline_weight

    def _count_blurred_tiles(self, detail: Array) -> int:
        """Count the tiles whose `detail` is far below their baseline. Featureless tiles are excluded."""
        if self._sample_count < MIN_BASELINE_SAMPLES:
            return 0
        is_textured = self._baseline_detail >= MIN_BASELINE_DETAIL
        return int(np.count_nonzero(is_textured & (detail < BLURRED_DETAIL_FRACTION * self._baseline_detail)))


def _measure_tile_detail(grey_image: Array) -> Array:
    """Return for each tile the lower quartile of its patches' high-pass amplitude.

    The patches with the least detail show bare belt, so the result does not depend on the load.
    """
    high_pass = cv2.absdiff(grey_image, cv2.blur(grey_image, (5, 5)))
    patch_detail = cv2.resize(high_pass, (TILES_PER_SIDE * PATCHES_PER_TILE_SIDE,) * 2, interpolation=cv2.INTER_AREA)
    tiles = patch_detail.reshape(TILES_PER_SIDE, PATCHES_PER_TILE_SIDE, TILES_PER_SIDE, PATCHES_PER_TILE_SIDE)
    detail_by_tile = tiles.swapaxes(1, 2).reshape(TILES_PER_SIDE, TILES_PER_SIDE, -1)
    return np.sort(detail_by_tile)[..., PATCHES_PER_TILE_SIDE**2 // 4]
