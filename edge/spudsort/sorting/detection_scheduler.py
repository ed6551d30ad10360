"""Schedule detection passes and grading deadlines by belt travel, independently of the frame rate."""

import math
from collections.abc import Sequence

from spudsort.config.site import Site
from spudsort.geometry.visible_range import TYPICAL_LENGTH_MM
from spudsort.sorting.shot_planner import ALONG_TOLERANCE_MM, CORE_FRACTION
from spudsort.tracking.track import Track
from spudsort.valves.shot import BeltState
from spudsort.vision.detection_region import DetectionRegion

# Detection passes per tuber, while the tuber crosses the detection region.
GRADING_PASS_COUNT = 3
ROTATING_PASS_COUNT = 6
LOCALIZATION_PASS_COUNT = 2.2  # with an inspector: 2 passes detect rolling, and the extra 0.2 allows for long tubers

MAX_TUBER_LENGTH_MM = 190
MIN_USEFUL_PASS_INTERVAL_S = 0.1
MAX_PASS_INTERVAL_S = 0.2  # at any belt speed
MAX_FRAME_GAP_S = 0.4  # a longer gap is an outage, and does not predict the next gap
LAG_TIME_CONSTANT_S = 2.0


class DetectionScheduler:
    """In the methods, `last_state` is the belt state at the previous detection pass."""

    def __init__(self, site: Site) -> None:
        self._frame_period_s = 1 / site.camera.fps
        self._has_rollers = site.belt.rollers is not None
        self._lead_time_s = (site.camera.latency_ms + max(ejector.open_ms for ejector in site.ejectors)) / 1000
        self._nearest_ejector_x_mm = min(ejector.x_mm for ejector in site.ejectors)
        self.interval_s = self._frame_period_s  # the predicted time until the next frame
        self._lag_s = 0.0

    def record_frame_gap(self, gap_s: float) -> None:
        """Update the predicted frame interval and lag from `gap_s`, the time between the last two exposures."""
        self.interval_s = min(gap_s, 2 * self._frame_period_s)
        # A busy caller drops frames. The current result and the next frame are then both delayed by `lag_s`.
        lag_s = gap_s - self.interval_s if gap_s < MAX_FRAME_GAP_S else 0
        self._lag_s = max(lag_s, self._lag_s * math.exp(-min(gap_s, 1) / LAG_TIME_CONSTANT_S))

    def is_detection_required(self, region: DetectionRegion, belt: BeltState, last_state: BeltState) -> bool:
        """Whether a tuber could cross `region` undetected unless detection runs on the current frame."""
        max_travel_mm = abs(belt.position_mm - last_state.position_mm) + belt.drift_mm - last_state.drift_mm
        next_travel_mm = max_travel_mm + abs(belt.speed_mm_s) * self.interval_s
        is_overdue = belt.at_s - last_state.at_s > 5 * MAX_PASS_INTERVAL_S
        return is_overdue or next_travel_mm > self._compute_usable_length_mm(region, belt) - MAX_TUBER_LENGTH_MM

    def is_detection_useful(
        self,
        region: DetectionRegion,
        belt: BeltState,
        last_state: BeltState,
        tracks: Sequence[Track],
        pass_count: float,
    ) -> bool:
        """Whether an optional pass is due. `pass_count` is the target number of passes for a non-rotating tuber."""
        visible_travel_mm = self._compute_usable_length_mm(region, belt) - TYPICAL_LENGTH_MM
        if self._has_rollers or any(track.motion.is_rolling for track in tracks):
            spacing_mm = visible_travel_mm / ROTATING_PASS_COUNT
        else:
            # On a fast belt, a third pass follows the second too closely to add information.
            min_spacing_mm = belt.speed_mm_s * MIN_USEFUL_PASS_INTERVAL_S
            spacing_mm = min(max(visible_travel_mm / pass_count, min_spacing_mm), visible_travel_mm / 2)
        travel_mm = abs(belt.position_mm - last_state.position_mm + belt.speed_mm_s * self.interval_s / 2)
        return travel_mm > spacing_mm or belt.at_s - last_state.at_s > MAX_PASS_INTERVAL_S

    def is_decision_due(self, track: Track, region: DetectionRegion, belt: BeltState) -> bool:
        """Whether `track` has left `region`, or waiting for the next frame could make its shot late."""
        x_mm = track.motion.predict_position_mm(belt)[0]
        speed_mm_s = belt.speed_mm_s + max(track.motion.along_mm_s, 0)
        delay_s = self._lead_time_s + 1.2 * self.interval_s + 2.5 * self._lag_s
        lookahead_mm = CORE_FRACTION * track.observation.along_mm / 2 + ALONG_TOLERANCE_MM + speed_mm_s * delay_s
        return x_mm >= region.end_mm or x_mm + lookahead_mm >= self._nearest_ejector_x_mm

    def is_leaving(self, track: Track, region: DetectionRegion, belt: BeltState) -> bool:
        """Whether the current frame is the last in which `track` can be inspected."""
        if self.is_decision_due(track, region, belt):
            return True
        next_x_mm = track.motion.predict_position_mm(belt)[0] + 1.5 * belt.speed_mm_s * self.interval_s
        return not region.contains_box(next_x_mm, track.observation.along_mm)

    def _compute_usable_length_mm(self, region: DetectionRegion, belt: BeltState) -> float:
        """Return the length of `region` upstream of the grading deadline, which may lie inside the region."""
        deadline_x_mm = self._nearest_ejector_x_mm - belt.speed_mm_s * (self._lead_time_s + self.interval_s)
        return min(region.end_mm, deadline_x_mm) - region.start_mm
