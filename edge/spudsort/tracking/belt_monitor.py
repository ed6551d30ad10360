"""Report a belt whose position is too uncertain to aim at, or which runs against the site's x axis."""

import math
from collections.abc import Iterable

from spudsort.valves.shot import MIN_MOVING_SPEED_MM_S, BeltState, Shot

POSITION_FAULT_HOLD_S = 5.0  # the fault must expire: with the feed held, no tuber arrives to measure the position
MAX_FRAME_INTERVAL_S = 0.25  # shots lost in a longer camera outage do not raise a belt fault
MAX_JOG_MM = 3000  # of reverse travel
MAX_INITIAL_REVERSE_MM = 300  # behind the position at which the sorter started


class BeltMonitor:
    """Each `*_error_message` is the detail of a fault, or None."""

    def __init__(self) -> None:
        self.position_error_message: str | None = None
        self.direction_error_message: str | None = None
        self._pending_shots: list[Shot] = []
        self._position_lost_at_s = -math.inf
        self._observed_at_s = -math.inf
        self._previous_belt = BeltState(0, 0, -math.inf)
        self._net_travel_mm = 0.0  # measured travel only
        self._max_travel_mm = 0.0

    def check_belt_state(self, belt: BeltState, new_shots: Iterable[Shot], *, is_observed: bool) -> None:
        """`is_observed` is false if the frame was missing or unusable, which other faults report."""
        previous_belt = self._previous_belt
        self._previous_belt = belt
        shots = [*self._pending_shots, *new_shots]
        if is_observed:
            if belt.at_s - self._observed_at_s > MAX_FRAME_INTERVAL_S:
                shots = [shot for shot in shots if shot.can_aim(belt)]
            self._observed_at_s = belt.at_s
        aimable_shots = [shot for shot in shots if not shot.is_position_lost(belt)]
        if len(aimable_shots) < len(shots):
            self._position_lost_at_s = belt.at_s
        # Once a tuber has left the belt or its valve has opened, the belt's position no longer matters.
        self._pending_shots = [
            shot
            for shot in aimable_shots
            if not shot.can_aim(belt)
            or belt.position_mm < (shot.start_mm if shot.launch_mm is None else shot.launch_mm)
        ]
        self.position_error_message = None
        if not is_observed:
            self._position_lost_at_s = -math.inf
        if belt.at_s - self._position_lost_at_s < POSITION_FAULT_HOLD_S:
            self.position_error_message = "rejects were not ejected, because the belt's travel could not be measured"

        if belt.drift_mm == previous_belt.drift_mm:
            self._net_travel_mm += belt.position_mm - previous_belt.position_mm
        self._max_travel_mm = max(self._max_travel_mm, self._net_travel_mm)
        reverse_mm = self._max_travel_mm - self._net_travel_mm
        is_reverse_limit_exceeded = reverse_mm > MAX_JOG_MM or self._net_travel_mm < -MAX_INITIAL_REVERSE_MM
        self.direction_error_message = None
        if is_reverse_limit_exceeded and belt.speed_mm_s < -MIN_MOVING_SPEED_MM_S:
            self.direction_error_message = "the belt is running against the x axis of geometry.points"
