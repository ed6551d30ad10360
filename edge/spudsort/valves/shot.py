"""Value types that the sorter sends to the scheduler. They need no numpy, which the valve process does not import."""

from dataclasses import dataclass

MIN_MOVING_SPEED_MM_S = 15.0
MAX_AIMING_DRIFT_MM = 6.0  # the margin that a shot has at each end
MAX_RECOVERABLE_DRIFT_MM = 250.0  # about a third of a second without any measurement of the belt


@dataclass(frozen=True, slots=True)
class BeltState:
    position_mm: float  # the belt's cumulative travel
    speed_mm_s: float
    at_s: float
    drift_mm: float = 0  # accumulated worst-case error: the difference between two states bounds their travel's error

    @property
    def is_advancing(self) -> bool:
        """False while the belt is stopped or runs in reverse."""
        return self.speed_mm_s >= MIN_MOVING_SPEED_MM_S

    def predict_arrival_s(self, position_mm: float) -> float:
        """Return the time at which the belt reaches `position_mm` at a constant, non-zero `speed_mm_s`."""
        return self.at_s + (position_mm - self.position_mm) / self.speed_mm_s


@dataclass(frozen=True, slots=True)
class Valve:
    pin: int
    open_s: float  # the delay from the pin's on edge until the valve is open
    close_s: float  # the delay from the pin's off edge until the valve is closed


@dataclass(frozen=True, slots=True)
class Shot:
    """A request for `valve` to be open while the belt position goes from `start_mm` to `end_mm`.

    If the bank is past the end of the belt, the tuber leaves the belt at position `launch_mm`. After that, positions
    are extrapolated at the launch speed, regardless of the real belt.
    """

    valve: Valve
    start_mm: float
    latest_mm: float  # a valve that opens after this position only spins the tuber, or hits the next tuber
    end_mm: float
    launch_mm: float | None = None
    tuber_id: int = 0  # identifies the record to correct if the shot is dropped
    drift_mm: float = 0  # `BeltState.drift_mm` when the tuber was last observed

    def can_aim(self, belt: BeltState) -> bool:
        """Whether the belt's travel since the tuber was last observed is accurate enough to fire."""
        return abs(belt.drift_mm - self.drift_mm) <= MAX_AIMING_DRIFT_MM

    def is_position_lost(self, belt: BeltState) -> bool:
        """Whether the shot can no longer be aimed, even if the belt is measured again."""
        is_unrecoverable = abs(belt.drift_mm - self.drift_mm) > MAX_RECOVERABLE_DRIFT_MM
        return is_unrecoverable or (not self.can_aim(belt) and belt.position_mm > self.latest_mm)

    def is_late(self, belt: BeltState, now_s: float) -> bool:
        """Whether a valve that is switched on at `now_s` would open after `latest_mm`."""
        if not belt.is_advancing:
            return belt.position_mm > self.latest_mm
        return belt.predict_arrival_s(self.latest_mm) - self.valve.open_s < now_s
