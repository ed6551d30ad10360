"""The state of one tuber across detection passes. Positions are belt-relative, so they change only if it rolls."""

import copy
import math
from collections import deque
from dataclasses import dataclass

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.grading.detection_summary import DetectionSummary
from spudsort.grading.recipe import Verdict
from spudsort.valves.shot import BeltState
from spudsort.vision.detection_region import Observation
from spudsort.vision.inspection import Inspection

POSITION_HISTORY_LENGTH = 5
# The box of a non-rolling tuber jitters by less than the larger of these two.
MIN_ROLLING_MM = 4.5
MIN_ROLLING_FRACTION = 0.06  # of the tuber's length
MIN_ROLLING_SPAN_S = 0.05  # over a shorter time, one inaccurate box would give a high velocity
MAX_EXTRAPOLATION_S = 1.0  # rolling is assumed to stop this long after the last observation


@dataclass(frozen=True, slots=True)
class Motion:
    """The position of a tuber at `at_s`, and its velocity relative to the belt."""

    at_s: float
    belt_offset_mm: float  # the tuber's x minus `BeltState.position_mm`
    y_mm: float
    along_mm_s: float = 0
    across_mm_s: float = 0
    drift_mm: float = 0  # `BeltState.drift_mm` at `at_s`

    @property
    def is_rolling(self) -> bool:
        return bool(self.along_mm_s or self.across_mm_s)

    def predict_position_mm(self, belt: BeltState) -> tuple[float, float]:
        """Return the x and y of the tuber's centre at `belt.at_s`."""
        elapsed_s = min(belt.at_s - self.at_s, MAX_EXTRAPOLATION_S)
        x_mm = belt.position_mm + self.belt_offset_mm + self.along_mm_s * elapsed_s
        y_mm = self.y_mm + self.across_mm_s * elapsed_s
        return x_mm, y_mm


class Track:
    """`can_roll` is false on rollers, where every tuber rotates but cannot move relative to the conveyor."""

    def __init__(self, observation: Observation, belt: BeltState, summary: DetectionSummary, *, can_roll: bool) -> None:
        self.summary = summary
        self.observation = observation
        self.observed_belt_state = belt
        self.motion = Motion(
            at_s=belt.at_s,
            belt_offset_mm=observation.x_mm - belt.position_mm,
            y_mm=observation.y_mm,
            drift_mm=belt.drift_mm,
        )
        self.miss_count = 0
        self.match_count = 1
        self.earlier_miss_count = 0  # recent detection passes that missed the tuber before its first observation
        self.is_matched = True  # in the latest detection pass
        self.is_duplicate = False  # a second box on a tuber that has another track
        self.is_partial = False  # every observation so far touched an obstruction
        self.is_provisional = not belt.is_advancing  # the object may be a hand, so it is dropped when the belt advances
        self.missing_since_s: float | None = None  # the first miss while the belt was not advancing
        self.inspections: list[Inspection] = []
        self.empty_crop_count = 0  # consecutive inspections that found no tuber
        self.inspected_at_mm = -math.inf
        self.is_rotating = not can_roll  # stays true after rolling stops, because the visible side has changed
        self.verdict: Verdict | None = None
        self._can_roll = can_roll
        self._history = deque([(belt.at_s, self.motion.belt_offset_mm, observation.y_mm)], POSITION_HISTORY_LENGTH)

    def compute_hull_mm(self, origin_mm: float) -> Array:
        """Return the convex hull of the latest inspection's contour, with x relative to belt offset `origin_mm`."""
        centre_mm = np.array([self.motion.belt_offset_mm - origin_mm, self.motion.y_mm])
        return cv2.convexHull((self.inspections[-1].contour_mm + centre_mm).astype(np.float32))

    def add_observation(self, observation: Observation, belt: BeltState, summary: DetectionSummary) -> None:
        """Merge `summary` into the track, and refit `motion` to the recent positions by least squares."""
        self.observation = observation
        self.observed_belt_state = belt
        self.summary = self.summary.merge_with(summary)
        self._history.append((belt.at_s, observation.x_mm - belt.position_mm, observation.y_mm))
        samples = np.array(self._history)
        mean_sample = samples.mean(axis=0)
        times_s = samples[:, 0] - mean_sample[0]
        offsets_mm = samples[:, 1:] - mean_sample[1:]
        velocity_mm_s = times_s @ offsets_mm / (times_s @ times_s)
        max_jitter_mm = max(MIN_ROLLING_MM, MIN_ROLLING_FRACTION * observation.length_mm)
        span_s = times_s[-1] - times_s[0]
        if not self._can_roll or span_s < MIN_ROLLING_SPAN_S or math.hypot(*velocity_mm_s) * span_s < max_jitter_mm:
            velocity_mm_s = np.zeros(2)
        belt_offset_mm, y_mm = (mean_sample[1:] + velocity_mm_s * times_s[-1]).tolist()
        self.motion = Motion(
            at_s=belt.at_s,
            belt_offset_mm=belt_offset_mm,
            y_mm=y_mm,
            along_mm_s=float(velocity_mm_s[0]),
            across_mm_s=float(velocity_mm_s[1]),
            drift_mm=belt.drift_mm,
        )
        self.is_rotating |= self.motion.is_rolling

    def copy_without_inspections(self) -> "Track":
        """Return a copy that holds no crops, for storage after the tuber has been graded."""
        track = copy.copy(self)
        track.inspections = []
        return track
