"""Convert shots and belt states to pin edges. Does no I/O: the caller passes the time and drives the pins."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from spudsort.valves.shot import BeltState, Shot, Valve

BELT_STATE_TIMEOUT_S = 0.4  # no valve is open while the latest belt state is older than this
MIN_OFF_TIME_S = 0.004
MAX_FLIGHT_S = 0.6  # in this time a tuber falls nearly 2 m
MAX_BURST_S = 1.0  # the on-time beyond the duty cycle limit that a cold coil tolerates

Span = tuple[float, float]


@dataclass(frozen=True, slots=True, order=True)
class PinEdge:
    at_s: float
    pin: int
    on: bool


@dataclass(frozen=True, slots=True)
class PulseLimits:
    max_pulse_s: float
    max_duty_cycle: float


@dataclass(slots=True, eq=False)
class _PendingShot:
    shot: Shot
    launch_state: BeltState | None = None  # the belt state when the tuber left the belt
    has_started: bool = False

    def get_span_s(self, belt: BeltState) -> Span | None:
        """Return the pin's on and off times, or None while `belt` is stopped, reversed or too uncertain."""
        shot = self.shot
        belt = self.launch_state or belt
        if not belt.is_advancing or not (self.has_started or shot.can_aim(belt)):
            return None
        on_s = belt.predict_arrival_s(shot.start_mm) - shot.valve.open_s
        off_s = belt.predict_arrival_s(shot.end_mm) - shot.valve.close_s
        return on_s, max(off_s, on_s + shot.valve.open_s + MIN_OFF_TIME_S / 4)


@dataclass(slots=True)
class _Channel:
    valve: Valve
    pending_shots: list[_PendingShot] = field(default_factory=list)
    on_since_s: float | None = None
    off_until_s: float = -math.inf
    cold_at_s: float = -math.inf  # the time at which the coil will have dissipated all its heat

    @property
    def min_off_time_s(self) -> float:
        """The off time that the valve needs to close. Shots with a shorter gap are merged into one pulse."""
        return max(self.valve.close_s, MIN_OFF_TIME_S)

    @property
    def is_active(self) -> bool:
        return bool(self.pending_shots) or self.on_since_s is not None


class ShotScheduler:
    """The scheduler's current time is the latest `until_s` that was passed to `advance_time`."""

    def __init__(self, limits: PulseLimits) -> None:
        self._limits = limits
        self._channels: dict[int, _Channel] = {}
        self._belt = BeltState(0, 0, -math.inf)
        self._now_s = -math.inf
        self._started_shots: list[Shot] = []
        self._dropped_shots: list[Shot] = []
        self._abandoned_shots: list[Shot] = []

    def pop_started_shots(self) -> list[Shot]:
        """Return the shots whose pulses have started since the last call."""
        shots, self._started_shots = self._started_shots, []
        return shots

    def pop_dropped_shots(self) -> list[Shot]:
        """Return the shots dropped since the last call: too late, beyond the tuber's flight, or over the duty limit."""
        shots, self._dropped_shots = self._dropped_shots, []
        return shots

    def pop_abandoned_shots(self) -> list[Shot]:
        """Return the shots abandoned since the last call because the belt position was too uncertain."""
        shots, self._abandoned_shots = self._abandoned_shots, []
        return shots

    def update_schedule(self, belt: BeltState, shots: Iterable[Shot] = ()) -> None:
        """Replace the belt state with `belt` and enqueue `shots`, at the current time."""
        for shot in shots:
            self._channels.setdefault(shot.valve.pin, _Channel(shot.valve)).pending_shots.append(_PendingShot(shot))
        for channel in self._channels.values():
            for pending in channel.pending_shots:
                launch_mm = pending.shot.launch_mm
                if pending.launch_state is None and launch_mm is not None and belt.position_mm >= launch_mm:
                    pending.launch_state = _interpolate_launch_state(launch_mm, self._belt, belt)
        self._belt = belt
        for channel in self._channels.values():
            self._drop_expired_shots(channel, self._now_s)

    def advance_time(self, until_s: float) -> list[PinEdge]:
        """Return the edges from the current time to `until_s` (exclusive), in chronological order."""
        edges = sorted(
            edge
            for channel in self._channels.values()
            if channel.is_active
            for edge in self._advance_channel(channel, until_s)
        )
        self._now_s = max(self._now_s, until_s)
        return edges

    def get_next_edge_s(self) -> float:
        """Return the time of the next edge, or infinity. A call to `update_schedule` may change the result."""
        active_channels = (channel for channel in self._channels.values() if channel.is_active)
        return min((self._compute_next_edge_s(channel, self._now_s) for channel in active_channels), default=math.inf)

    def close_all_valves(self) -> tuple[list[PinEdge], list[Shot]]:
        """Close every valve now, and discard every shot. Returns the edges, and the shots that had not started."""
        channels = self._channels.values()
        unfired_shots = [
            pending.shot for channel in channels for pending in channel.pending_shots if not pending.has_started
        ]
        for channel in channels:
            channel.pending_shots.clear()
        edges = [self._close_valve(channel, self._now_s) for channel in channels if channel.on_since_s is not None]
        return edges, unfired_shots

    def _advance_channel(self, channel: _Channel, until_s: float) -> list[PinEdge]:
        edges = []
        now_s = self._now_s
        while (now_s := self._compute_next_edge_s(channel, now_s)) < until_s:
            if channel.on_since_s is None:
                channel.on_since_s = now_s
                edges.append(PinEdge(now_s, channel.valve.pin, on=True))
            else:
                self._update_pending_shots(channel, now_s)
                edges.append(self._close_valve(channel, now_s))
                self._drop_expired_shots(channel, -math.inf)
        self._update_pending_shots(channel, until_s)
        return edges

    def _compute_next_edge_s(self, channel: _Channel, now_s: float) -> float:
        spans = sorted(span for pending in channel.pending_shots if (span := pending.get_span_s(self._belt)))
        stale_at_s = self._belt.at_s + BELT_STATE_TIMEOUT_S
        if channel.on_since_s is not None:
            return max(now_s, min(self._compute_off_edge_s(channel, channel.on_since_s, now_s, spans), stale_at_s))
        earliest_s = max(now_s, channel.off_until_s, self._compute_cooldown_end_s(channel))
        on_edge_s = min((max(on_s, earliest_s) for on_s, off_s in spans if off_s > earliest_s), default=math.inf)
        return on_edge_s if on_edge_s < stale_at_s else math.inf

    def _compute_off_edge_s(self, channel: _Channel, on_since_s: float, now_s: float, spans: list[Span]) -> float:
        if not spans and not self._belt.is_advancing:
            return now_s
        limit_s = on_since_s + self._limits.max_pulse_s
        # A shorter pulse would not open the valve.
        off_edge_s = max(now_s, on_since_s + channel.valve.open_s + MIN_OFF_TIME_S / 4)
        for on_s, off_s in spans:
            if on_s > off_edge_s + channel.min_off_time_s:
                break
            if off_s > limit_s and on_s > now_s:  # split a long pulse between two shots, and not within a shot
                break
            off_edge_s = max(off_edge_s, off_s)
        return min(off_edge_s, limit_s)

    def _close_valve(self, channel: _Channel, at_s: float) -> PinEdge:
        assert channel.on_since_s is not None
        pulse_s = at_s - channel.on_since_s
        channel.cold_at_s = max(channel.cold_at_s, channel.on_since_s) + pulse_s / self._limits.max_duty_cycle
        channel.on_since_s = None
        channel.off_until_s = at_s + channel.min_off_time_s
        return PinEdge(at_s, channel.valve.pin, on=False)

    def _compute_cooldown_end_s(self, channel: _Channel) -> float:
        return channel.cold_at_s - MAX_BURST_S / self._limits.max_duty_cycle

    def _update_pending_shots(self, channel: _Channel, until_s: float) -> None:
        """Mark the shots that have started by `until_s`, and remove the shots that have ended."""
        for pending in list(channel.pending_shots):
            if span := pending.get_span_s(self._belt):
                on_s, off_s = span
                if not pending.has_started and channel.on_since_s is not None and on_s < until_s:
                    pending.has_started = True
                    self._started_shots.append(pending.shot)
                if off_s <= until_s:
                    channel.pending_shots.remove(pending)
                    if not pending.has_started:
                        self._dropped_shots.append(pending.shot)

    def _drop_expired_shots(self, channel: _Channel, now_s: float) -> None:
        earliest_s = max(now_s, self._compute_cooldown_end_s(channel))
        for pending in [pending for pending in channel.pending_shots if not pending.has_started]:
            shot = pending.shot
            launch_state = pending.launch_state
            is_beyond_flight = (
                launch_state and shot.start_mm - launch_state.position_mm > MAX_FLIGHT_S * launch_state.speed_mm_s
            )
            belt = launch_state or self._belt
            if shot.is_position_lost(belt):
                channel.pending_shots.remove(pending)
                self._abandoned_shots.append(shot)
            elif is_beyond_flight or (shot.can_aim(belt) and shot.is_late(belt, earliest_s)):
                channel.pending_shots.remove(pending)
                self._dropped_shots.append(shot)


def _interpolate_launch_state(launch_mm: float, previous: BeltState, current: BeltState) -> BeltState:
    """Return the belt state at position `launch_mm`, interpolated linearly between `previous` and `current`."""
    if previous.at_s == -math.inf or previous.position_mm >= launch_mm:
        return current
    fraction = (launch_mm - previous.position_mm) / (current.position_mm - previous.position_mm)
    return BeltState(
        position_mm=launch_mm,
        speed_mm_s=previous.speed_mm_s + fraction * (current.speed_mm_s - previous.speed_mm_s),
        at_s=previous.at_s + fraction * (current.at_s - previous.at_s),
        drift_mm=current.drift_mm,
    )
