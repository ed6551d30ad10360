"""Compute the level of every output. Valves open only while the sorter is responsive and every interlock is clear."""

import math
from collections.abc import Callable
from dataclasses import replace

from spudsort.hardware.pins import Pins
from spudsort.valves.messages import ResetGuard, ValveCommand, ValveConfig, ValveStatus
from spudsort.valves.scheduler import PinEdge, ShotScheduler
from spudsort.valves.shot import BeltState

MESSAGE_TIMEOUT_S = 0.18  # with no message for this long, the sorter process is treated as hung
COMMAND_TIMEOUT_S = 1.0  # with no `ValveCommand` for this long, the sorter's main loop is treated as stalled
HEARTBEAT_HALF_PERIOD_S = 0.05
AIR_LOSS_DEBOUNCE_S = 0.1  # a burst of shots causes a brief pressure drop
AIR_RECOVERY_DEBOUNCE_S = 1.0


class ValveController:
    """Drive `pins` from the sorter's messages and the inputs. `clock` returns the monotonic time in seconds."""

    def __init__(self, config: ValveConfig, pins: Pins, clock: Callable[[], float]) -> None:
        self._pin_plan = config.pins
        self._pins = pins
        self._clock = clock
        self._scheduler = ShotScheduler(config.limits)
        self._command = ValveCommand(armed=False, feed_permitted=False, belt=BeltState(0, 0, -math.inf))
        self._last_message_at_s = -math.inf
        self._last_command_at_s = -math.inf
        self._air_stable_at_s = -math.inf  # the last time at which the air input matched the debounced state
        self._levels = dict.fromkeys(self._pin_plan.outputs, False)
        self._status = ValveStatus(guard_latched=config.pins.guard is not None and config.guard_latched)

    def handle_message(self, message: object) -> None:
        self.update_outputs()  # first apply the edges and timeouts that were due before `message` arrived
        self._last_message_at_s = self._clock()
        if isinstance(message, ResetGuard):
            self._reset_guard(message)
        elif isinstance(message, ValveCommand):
            self._command = message
            self._last_command_at_s = self._last_message_at_s
            self._scheduler.update_schedule(message.belt, message.shots)

    def update_outputs(self) -> float:
        """Read the inputs and set every output for the current time. Returns the time of the next valve edge."""
        now_s = self._clock()
        status = self._status
        self._read_inputs(now_s)
        is_sorter_responsive = (
            now_s - self._last_message_at_s < MESSAGE_TIMEOUT_S and now_s - self._last_command_at_s < COMMAND_TIMEOUT_S
        )
        is_safe = is_sorter_responsive and not (status.guard_latched or status.air_lost)
        if is_safe and self._command.armed:
            self._apply_edges(self._scheduler.advance_time(now_s))
        else:
            edges, unfired_shots = self._scheduler.close_all_valves()
            self._scheduler.advance_time(now_s)
            self._apply_edges(edges)
            status.discarded_tuber_ids += [shot.tuber_id for shot in unfired_shots]
        status.fired_tuber_ids += [shot.tuber_id for shot in self._scheduler.pop_started_shots()]
        status.late_tuber_ids += [shot.tuber_id for shot in self._scheduler.pop_dropped_shots()]
        status.discarded_tuber_ids += [shot.tuber_id for shot in self._scheduler.pop_abandoned_shots()]
        self._set_output(self._pin_plan.feed_permit, on=is_safe and self._command.feed_permitted)
        is_heartbeat_on = is_sorter_responsive and int(now_s / HEARTBEAT_HALF_PERIOD_S) % 2 == 0
        self._set_output(self._pin_plan.heartbeat, on=is_heartbeat_on)
        return self._scheduler.get_next_edge_s()

    def pop_status(self) -> ValveStatus:
        """Return the current status, and clear its event lists."""
        status = self._status
        self._status = replace(
            status, fired_pins=[], fired_tuber_ids=[], lateness_s=[], late_tuber_ids=[], discarded_tuber_ids=[]
        )
        return status

    def _reset_guard(self, request: ResetGuard) -> None:
        status = self._status
        status.answered_reset_id = request.request_id
        if not status.guard_open and self._clock() < request.expires_at_s:
            status.accepted_reset_id = request.request_id
            status.guard_latched = False

    def _read_inputs(self, now_s: float) -> None:
        plan = self._pin_plan
        status = self._status
        if plan.guard is not None:
            status.guard_open = not self._pins.is_closed(plan.guard)
            status.guard_latched |= status.guard_open
        if plan.air is not None:
            if self._pins.is_closed(plan.air) != status.air_lost:
                self._air_stable_at_s = now_s
            elif now_s - self._air_stable_at_s > (AIR_RECOVERY_DEBOUNCE_S if status.air_lost else AIR_LOSS_DEBOUNCE_S):
                status.air_lost = not status.air_lost
                self._air_stable_at_s = now_s

    def _apply_edges(self, edges: list[PinEdge]) -> None:
        for edge in edges:
            self._set_output(edge.pin, on=edge.on)
            self._status.lateness_s.append(self._clock() - edge.at_s)
            if edge.on:
                self._status.fired_pins.append(edge.pin)

    def _set_output(self, pin: int | None, *, on: bool) -> None:
        if pin is not None and self._levels[pin] != on:
            self._levels[pin] = on
            self._pins.write(pin, on)
