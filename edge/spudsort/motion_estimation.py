"""Measure the direction and speed of travel in a video that has no site file.

The measurement follows detected tubers, because a periodic belt matches itself at many shifts and the surface of a
roller moves at a different speed.
"""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.cameras.base import Frame
from spudsort.inference.detector import Detector

# The frames of one burst. Short intervals keep a fast tuber in view, and long ones resolve a slow one.
BURST_OFFSETS_S = (0.0, 0.03, 0.095, 0.23, 0.49)
BURST_PAUSE_FRACTION = 0.05  # of the time since the first frame, so a long idle start costs few detection passes
SUFFICIENT_BURST_COUNT = 9
MAX_SEARCH_S = 120
MAX_DETECTION_SIDE_PX = 1280
MAX_DETECTION_COUNT = 80  # per frame
MAX_ANCHOR_COUNT = 12  # the detections nearest to the centre, which are searched for in later frames
MIN_DETECTION_SCORE = 0.4
MIN_SPEED_MM_S = 20
MAX_SPEED_MM_S = 6000
MAX_CANDIDATE_COUNT = 500
POSITION_STD_MM = 4.0
RELATIVE_SPEED_STD = 0.05  # from perspective and acceleration
RELATIVE_SIZE_STD = 0.2
MIN_SUPPORT = 1.5  # matched pairs; a tuber in three frames gives up to three
MIN_SUPPORT_PER_ANCHOR = 0.25
MIN_SURFACE_CORRELATION = 0.5
MIN_SURFACE_CONTRAST = 0.2  # grey levels
MIN_SURFACE_BURST_FRACTION = 0.3  # motion in fewer bursts indicates an occlusion or camera shake
SURFACE_SIDE_PX = 300
MAX_DIRECTION_SPREAD_DEG = 20

MotionSource = Literal["tubers", "surface"]


@dataclass(frozen=True, slots=True)
class ImageMotion:
    velocity_px_s: tuple[float, float]  # to the right and down, in the video's pixels
    source: MotionSource


class _FrameDetections(NamedTuple):
    time_s: float
    centres_mm: Array  # from the frame's centre, nearest first
    sizes_mm: Array
    view_size_mm: Array


class _Pairs(NamedTuple):
    """Every pairing of an anchor with a detection in a later frame of its burst."""

    displacements_mm: Array
    intervals_s: Array
    weights: Array  # 1 for equal sizes


def estimate_image_motion(frames: Iterable[Frame], detector: Detector, px_per_mm: float) -> ImageMotion | None:
    """Return the typical velocity in the first `MAX_SEARCH_S` of `frames`, or None if nothing moves.

    `px_per_mm` is the video's scale, and may be wrong by a third. The belt's surface is used only if no tuber moves.
    """
    tuber_velocities: list[Array] = []
    surface_velocities: list[Array] = []
    burst_count = 0
    for burst in _select_bursts(frames):
        burst_count += 1
        samples = [_detect_tubers(frame, detector, px_per_mm) for frame in burst]
        if (velocity := _fit_tuber_velocity(samples)) is not None:
            tuber_velocities.append(velocity)
        elif (velocity := _correlate_surface(burst, px_per_mm)) is not None:
            surface_velocities.append(velocity)
        if len(tuber_velocities) == SUFFICIENT_BURST_COUNT:
            break
    if not tuber_velocities and len(surface_velocities) < max(burst_count * MIN_SURFACE_BURST_FRACTION, 1):
        return None
    x_px_s, y_px_s = _combine_velocities(np.array(tuber_velocities or surface_velocities)) * px_per_mm
    return ImageMotion((float(x_px_s), float(y_px_s)), "tubers" if tuber_velocities else "surface")


def _select_bursts(frames: Iterable[Frame]) -> Iterator[list[Frame]]:
    burst: list[Frame] = []
    first_s = None
    next_s = -math.inf
    for frame in frames:
        first_s = frame.exposed_at_s if first_s is None else first_s
        elapsed_s = frame.exposed_at_s - first_s
        if elapsed_s > MAX_SEARCH_S:
            break
        if frame.exposed_at_s < next_s:
            continue
        burst.append(frame)
        if len(burst) < len(BURST_OFFSETS_S):
            next_s = frame.exposed_at_s + BURST_OFFSETS_S[len(burst)] - BURST_OFFSETS_S[len(burst) - 1]
        else:
            yield burst
            burst = []
            next_s = frame.exposed_at_s + BURST_PAUSE_FRACTION * elapsed_s
    if len(burst) > 2:
        yield burst


def _detect_tubers(frame: Frame, detector: Detector, px_per_mm: float) -> _FrameDetections:
    """Detect the tubers in `frame`. A box that touches the border is omitted, as its centre is biased."""
    scale = min(detector.spec.input.px_per_mm / px_per_mm, MAX_DETECTION_SIDE_PX / max(frame.image.shape))
    image: Image = np.asarray(cv2.resize(frame.image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))
    height, width = image.shape[:2]
    stride_px = detector.spec.stride_px
    padded = np.pad(image, ((0, -height % stride_px), (0, -width % stride_px), (0, 0)), mode="edge")
    detections = detector.detect_objects(padded)
    boxes = detections.boxes
    is_inside = (boxes[:, :2] > 2).all(axis=1) & (boxes[:, 2:] < (width - 2, height - 2)).all(axis=1)
    boxes_mm = boxes[is_inside & (detections.scores >= MIN_DETECTION_SCORE)] / (scale * px_per_mm)
    sizes_mm = boxes_mm[:, 2:] - boxes_mm[:, :2]
    view_size_mm = np.array([width, height]) / (scale * px_per_mm)
    centres_mm = boxes_mm[:, :2] + (sizes_mm - view_size_mm) / 2
    # Where the camera is not quite vertical, only the centre of the frame has the stated scale.
    distances_mm = np.linalg.norm(centres_mm, axis=1)
    nearest = np.argsort(distances_mm)[:MAX_DETECTION_COUNT]
    return _FrameDetections(
        time_s=frame.exposed_at_s, centres_mm=centres_mm[nearest], sizes_mm=sizes_mm[nearest], view_size_mm=view_size_mm
    )


def _fit_tuber_velocity(samples: list[_FrameDetections]) -> Array | None:
    """Return the velocity in mm/s that explains the most pairs of detections, or None without enough support."""
    samples = [_drop_stationary_detections(sample, samples) for sample in samples]
    pairs = _pair_detections(samples)
    if not len(pairs.weights):
        return None
    # Pairs from close frames come first, since a larger fraction of them is correct.
    order = np.argsort(pairs.intervals_s / pairs.weights)[:MAX_CANDIDATE_COUNT]
    candidates = pairs.displacements_mm[order] / pairs.intervals_s[order, None]
    supports = np.array([_score_pairs(pairs, candidate).sum() for candidate in candidates])
    # Evenly spaced tubers also match their neighbours, at a lower speed that keeps more of them in view. Such an
    # alias may have as many matches as the true velocity, but they are a smaller fraction of those it predicts.
    match_fractions = supports / np.maximum(_count_expected_matches(samples, candidates), supports)
    velocity = candidates[np.argmax(supports * match_fractions)]
    for _ in range(3):
        weights = _score_pairs(pairs, velocity) * pairs.intervals_s
        velocity = weights @ pairs.displacements_mm / (weights @ pairs.intervals_s)
    anchor_count = sum(min(len(sample.centres_mm), MAX_ANCHOR_COUNT) for sample in samples)
    min_support = max(MIN_SUPPORT, MIN_SUPPORT_PER_ANCHOR * anchor_count)
    if _score_pairs(pairs, velocity).sum() < min_support or np.linalg.norm(velocity) < MIN_SPEED_MM_S:
        return None
    return velocity


def _drop_stationary_detections(sample: _FrameDetections, samples: list[_FrameDetections]) -> _FrameDetections:
    """Remove detections that are static during the burst: tubers on a stopped belt, and objects beside a moving one."""
    match_counts = np.zeros(len(sample.centres_mm))
    for other in samples:
        distances_mm = np.linalg.norm(sample.centres_mm[:, None] - other.centres_mm, axis=2)
        match_counts += (distances_mm < POSITION_STD_MM).any(axis=1)
    is_moving = match_counts < len(samples)
    return sample._replace(centres_mm=sample.centres_mm[is_moving], sizes_mm=sample.sizes_mm[is_moving])


def _pair_detections(samples: list[_FrameDetections]) -> _Pairs:
    rows = []
    for earlier, later in itertools.combinations(samples, 2):
        interval_s = later.time_s - earlier.time_s
        displacements_mm = (later.centres_mm - earlier.centres_mm[:MAX_ANCHOR_COUNT, None]).reshape(-1, 2)
        log_ratios = np.log(later.sizes_mm / earlier.sizes_mm[:MAX_ANCHOR_COUNT, None]).reshape(-1, 2)
        weights = np.exp(-0.5 * (log_ratios**2).sum(axis=1) / RELATIVE_SIZE_STD**2)
        is_plausible = (weights > 0.1) & (np.linalg.norm(displacements_mm, axis=1) < MAX_SPEED_MM_S * interval_s)
        rows.append(np.column_stack([displacements_mm, np.full(len(weights), interval_s), weights])[is_plausible])
    table = np.vstack(rows)
    return _Pairs(table[:, :2], table[:, 2], table[:, 3])


def _count_expected_matches(samples: list[_FrameDetections], velocities_mm_s: Array) -> Array:
    """For each velocity, count the anchors that it predicts to be fully in view in later frames."""
    counts = np.zeros(len(velocities_mm_s))
    for earlier, later in itertools.combinations(samples, 2):
        shifts_mm = velocities_mm_s[:, None] * (later.time_s - earlier.time_s)
        limits_mm = (later.view_size_mm - earlier.sizes_mm[:MAX_ANCHOR_COUNT]) / 2
        counts += (np.abs(earlier.centres_mm[:MAX_ANCHOR_COUNT] + shifts_mm) < limits_mm).all(axis=2).sum(axis=1)
    return counts


def _score_pairs(pairs: _Pairs, velocity_mm_s: Array) -> Array:
    """Score each pair from 0 to 1 by how well `velocity_mm_s` predicts its displacement."""
    residuals_mm = pairs.displacements_mm - pairs.intervals_s[:, None] * velocity_mm_s
    variances = POSITION_STD_MM**2 + (RELATIVE_SPEED_STD * np.linalg.norm(velocity_mm_s) * pairs.intervals_s) ** 2
    return pairs.weights * np.exp(-0.5 * (residuals_mm**2).sum(axis=1) / variances)


def _correlate_surface(burst: list[Frame], px_per_mm: float) -> Array | None:
    """Return the surface's velocity in mm/s, if its shifts to the burst's second and third frames agree."""
    scale = min(SURFACE_SIDE_PX / max(burst[0].image.shape), 1)
    images = [cv2.resize(frame.image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA) for frame in burst]
    greys = [cv2.cvtColor(image, cv2.COLOR_BGR2GRAY).astype(np.float32) for image in images]
    background = np.median(greys, axis=0)  # the machine's frame, and dirt on the lens
    height, width = background.shape
    origin_px = (width // 3, height // 3)
    template = (greys[0] - background)[origin_px[1] : -origin_px[1], origin_px[0] : -origin_px[0]]
    shifts_px = []
    for grey in greys[1:3]:
        correlations = cv2.matchTemplate(grey - background, template, cv2.TM_CCOEFF_NORMED)
        _, correlation, _, position_px = cv2.minMaxLoc(correlations)
        if template.std() < MIN_SURFACE_CONTRAST or correlation < MIN_SURFACE_CORRELATION:
            return None
        shifts_px.append(np.subtract(position_px, origin_px))
    first_s, second_s = (frame.exposed_at_s - burst[0].exposed_at_s for frame in burst[1:3])
    if np.linalg.norm(shifts_px[0] - shifts_px[1] * first_s / second_s) > 1.5:
        return None
    velocity = shifts_px[1] / (scale * px_per_mm * second_s)
    return velocity if MIN_SPEED_MM_S < np.linalg.norm(velocity) < MAX_SPEED_MM_S else None


def _combine_velocities(velocities: Array) -> Array:
    """Return the median of the largest group of `velocities` that share a direction, which ignores a reverse jog."""
    directions = velocities / np.linalg.norm(velocities, axis=1, keepdims=True)
    is_aligned = directions @ directions.T > math.cos(math.radians(MAX_DIRECTION_SPREAD_DEG))
    return np.median(velocities[is_aligned[is_aligned.sum(axis=1).argmax()]], axis=0)
