"""Measure the belt speed with the sorter's visual odometer. Requires neither a nominal speed nor a detector."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.cameras.base import Frame
from spudsort.errors import InputError
from spudsort.geometry.camera_model import CameraModel
from spudsort.geometry.rectifier import Rectifier
from spudsort.tracking.belt_estimator import MAX_FRAME_GAP_S
from spudsort.tracking.visual_odometer import SurfaceMatch, VisualOdometer

REGION_HALF_LENGTH_MM = 220
COARSE_PX_PER_MM = 0.125
FOREGROUND_THRESHOLD = 28  # difference from the belt's colour in any channel, in grey levels
MIN_OBJECT_SIZE_MM = 16
MIN_SAMPLE_COUNT = 10
MIN_SPEED_MM_S = 30
SEGMENT_DURATION_S = 0.3
MIN_DOMINANCE_RATIO = 1.1
MIN_RUNNING_FRACTION = 0.8  # of the median speed; in slower segments the belt is starting or stopping


@dataclass(frozen=True, slots=True)
class SpeedMeasurement:
    speed_mm_s: float
    range_mm_s: tuple[float, float]
    mm_per_count: float | None  # None if no encoder counted


def measure_speed(frames: Iterable[Frame], camera: CameraModel, width_mm: float, duration_s: float) -> SpeedMeasurement:
    """Measure a belt of `width_mm` over the first `duration_s` of motion in `frames`."""
    odometer = None
    samples: list[tuple[float, float, float]] = []  # interval in seconds, travel in millimetres, encoder counts
    frame_count = 0
    ambiguous_count = 0
    speed_mm_s = 0.0
    moving_s = 0.0
    for frame in frames:
        if odometer is None:
            x_mm = float(camera.to_plane(np.array(frame.image.shape[1::-1]) / 2, 0)[0])
            odometer = VisualOdometer(camera, x_mm - REGION_HALF_LENGTH_MM, x_mm + REGION_HALF_LENGTH_MM, width_mm)
            segmenter = _ForegroundSegmenter(camera, x_mm, width_mm)
            previous_frame = frame
            was_matched = False
        interval_s = frame.exposed_at_s - previous_frame.exposed_at_s
        if interval_s > MAX_FRAME_GAP_S:
            odometer.clear_key_frames()
        expected_mm = speed_mm_s * interval_s
        matches = odometer.find_matches(frame.image, segmenter.find_boxes_mm(frame.image), expected_mm, math.inf)
        belt_matches = [match for match in matches if not match.is_zero_shift]
        match = _select_dominant_match(belt_matches or matches)
        ambiguous_count += bool(belt_matches) and match is None
        odometer.commit_travel(match.travel_mm if match else expected_mm, interval_s, is_matched=match is not None)
        if match is not None:
            if was_matched:  # the first match after a gap also includes the error of the extrapolated travel
                samples.append((interval_s, match.travel_mm, _compute_count_delta(previous_frame, frame)))
                moving_s += interval_s * (match.travel_mm > MIN_SPEED_MM_S * interval_s)
            speed_mm_s = match.travel_mm / interval_s
        previous_frame = frame
        was_matched = match is not None
        frame_count += 1
        if moving_s >= duration_s:
            break
    if ambiguous_count > len(samples) + MIN_SAMPLE_COUNT:
        raise InputError(
            "The belt's pattern repeats, so its speed is ambiguous. Stick a few pieces of tape on the belt at uneven "
            "distances, or dust it with soil, and measure again."
        )
    return _aggregate_samples(np.reshape(samples, (-1, 3)), frame_count)


def _compute_count_delta(previous_frame: Frame, frame: Frame) -> float:
    """Return the encoder counts between two frames, or NaN if either frame has no count."""
    if frame.encoder_count is None or previous_frame.encoder_count is None:
        return math.nan
    return frame.encoder_count - previous_frame.encoder_count


def _select_dominant_match(matches: list[SurfaceMatch]) -> SurfaceMatch | None:
    """Return the match that correlates clearly better than every other. A periodic surface has none."""
    ranked = sorted(matches, key=lambda match: match.correlation, reverse=True)
    if len(ranked) > 1 and ranked[0].correlation < MIN_DOMINANCE_RATIO * ranked[1].correlation:
        return None
    return ranked[0] if ranked else None


def _aggregate_samples(samples: Array, frame_count: int) -> SpeedMeasurement:
    if frame_count <= 2 * MIN_SAMPLE_COUNT:
        raise InputError(
            f"{frame_count} frames are too few to measure the speed; the minimum is {2 * MIN_SAMPLE_COUNT + 1}. "
            "Record the running belt for several seconds."
        )
    segments = np.array_split(samples, max(int(samples[:, 0].sum() / SEGMENT_DURATION_S), 1))
    segment_totals = np.array([segment.sum(axis=0) for segment in segments])
    segment_totals = segment_totals[segment_totals[:, 1] > MIN_SPEED_MM_S * segment_totals[:, 0]]
    if len(samples) < MIN_SAMPLE_COUNT or not len(segment_totals):
        raise InputError(
            "No downstream belt motion was detected. Start the belt. If it is running, its surface has too little "
            "texture to track: scuff it, or dust it with soil."
        )
    speeds_mm_s = segment_totals[:, 1] / segment_totals[:, 0]
    is_running = speeds_mm_s >= MIN_RUNNING_FRACTION * np.median(speeds_mm_s)
    duration_s, travel_mm, encoder_counts = segment_totals[is_running].sum(axis=0).tolist()
    return SpeedMeasurement(
        speed_mm_s=travel_mm / duration_s,
        range_mm_s=(float(speeds_mm_s[is_running].min()), float(speeds_mm_s[is_running].max())),
        mm_per_count=travel_mm / encoder_counts if encoder_counts > 0 else None,
    )


class _ForegroundSegmenter:
    """Finds objects on the belt by colour, for masking. Parallax makes tubers appear 3% faster than the belt."""

    def __init__(self, camera: CameraModel, x_mm: float, width_mm: float) -> None:
        shape = int(width_mm * COARSE_PX_PER_MM), int(2 * REGION_HALF_LENGTH_MM * COARSE_PX_PER_MM)
        self._rectifier = Rectifier(camera, (x_mm - REGION_HALF_LENGTH_MM, 0), shape, COARSE_PX_PER_MM, 0)

    def find_boxes_mm(self, frame: Image) -> Array:
        coarse_image = self._rectifier(frame)
        differences = np.abs(coarse_image - np.median(coarse_image, axis=(0, 1))).max(axis=2)
        foreground_mask = (differences > FOREGROUND_THRESHOLD).astype(np.uint8)
        size_px = round(MIN_OBJECT_SIZE_MM * COARSE_PX_PER_MM)
        kernel = np.ones((size_px, size_px), np.uint8)
        corners_px = np.argwhere(cv2.erode(foreground_mask, kernel, anchor=(0, 0)))[:, ::-1]
        return self._rectifier.to_mm(np.c_[corners_px, corners_px + size_px])
