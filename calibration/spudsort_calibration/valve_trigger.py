"""Fire test shots through the sorter's own pipeline and valve process. The valves are armed for one shot at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from spudsort.errors import InputError
from spudsort.sorting.sorter import ComputeBudget, GradedTuber, Sorter
from spudsort.valves.client import ValveConnection
from spudsort.valves.messages import ResetGuard, ValveCommand, ValveStatus
from spudsort.valves.shot import BeltState, Shot, Valve
from spudsort_calibration.backends.base import SceneRequest, limit_frames
from spudsort_calibration.step_context import StepContext

POWER_UP_S = 0.4  # of heartbeat, for the watchdog relay to power the valves
COMMAND_INTERVAL_S = 0.05
WIRING_PULSE_S = 0.15
SHOT_TIMEOUT_S = 60
MIN_SPEED_FRACTION = 0.7  # of the measured speed; a shot must not stay pending on a stopped belt
VIRTUAL_SPEED_MM_S = 1000  # shots are scheduled by belt position, so a timed pulse needs a virtual moving belt

ShotPlanner = Callable[[GradedTuber, BeltState], Sequence[Shot]]


class ValveTrigger:
    """Fires `valves`. Resets the guard latch, so construct it only after the technician has authorized firing."""

    def __init__(self, context: StepContext, valves: ValveConnection) -> None:
        self.shot_count = 0
        self.pulse_count = 0
        self._prompter = context.prompter
        self._backend = context.backend
        self._valves = valves
        self._status = ValveStatus()
        self._has_fired = False
        valves.send_message(ResetGuard())

    def fire_pulse(self, pin: int) -> None:
        """Open the valve on `pin` for `WIRING_PULSE_S`."""
        with self._supervise_shot():
            start_mm = VIRTUAL_SPEED_MM_S * (self._backend.get_time_s() + COMMAND_INTERVAL_S)
            shot = Shot(
                valve=Valve(pin, 0, 0),
                start_mm=start_mm,
                latest_mm=start_mm + VIRTUAL_SPEED_MM_S * WIRING_PULSE_S / 2,
                end_mm=start_mm + VIRTUAL_SPEED_MM_S * WIRING_PULSE_S,
            )
            self._send_commands(WIRING_PULSE_S + 3 * COMMAND_INTERVAL_S, [shot])
        self.pulse_count += 1

    def fire_at_next_tuber(self, sorter: Sorter, y_fraction: float, plan_shots: ShotPlanner) -> None:
        """Fire the shots from `plan_shots` at the next tuber, regardless of its grade.

        `y_fraction` is the tuber's requested position, as a fraction of the belt width.
        """
        with self._supervise_shot():
            end_mm = None
            planned_shots: tuple[Shot, ...] = ()
            frames = self._backend.capture_frames(sorter.site.camera, SceneRequest.TUBER, y_fraction)
            for frame in limit_frames(frames, SHOT_TIMEOUT_S):
                if frame.exposed_at_s <= sorter.belt.at_s:
                    continue
                budget = ComputeBudget.FULL if end_mm is None else ComputeBudget.NONE
                result = sorter.process_frame(frame.image, frame.exposed_at_s, frame.encoder_count, budget)
                belt = result.belt
                new_shots: tuple[Shot, ...] = ()
                if end_mm is None and result.tubers:
                    if len(result.tubers) > 1:
                        raise InputError("Several objects arrived at once. Clear the belt, and place one at a time.")
                    planned_shots = new_shots = tuple(plan_shots(result.tubers[0], belt))
                    end_mm = max(shot.end_mm for shot in new_shots)
                if end_mm is not None and belt.speed_mm_s < MIN_SPEED_FRACTION * sorter.site.belt.speed_mm_s:
                    raise InputError(
                        f"The belt runs at {belt.speed_mm_s:.0f} mm/s instead of {sorter.site.belt.speed_mm_s:.0f}, "
                        "so the shot is cancelled. Clear the belt, and run it at its working speed."
                    )
                if any(shot.is_position_lost(belt) for shot in planned_shots):
                    raise InputError(
                        "The belt's travel cannot be measured, so the shot is cancelled. Fit an encoder, or mark the "
                        "belt at uneven distances."
                    )
                self._send_command(belt, new_shots, is_armed=end_mm is not None)
                self._read_statuses()
                if end_mm is not None and belt.position_mm > end_mm + COMMAND_INTERVAL_S * belt.speed_mm_s:
                    break
            if end_mm is None:
                raise InputError("No potato was detected. Start the belt, and place one upstream of the camera.")
        self.shot_count += 1

    @contextmanager
    def _supervise_shot(self) -> Iterator[None]:
        """Check the interlocks before and after the block, disarm the valves, and verify that a valve fired."""
        self._send_commands(POWER_UP_S)
        if self._status.guard_latched and not self._status.guard_open:
            if not self._prompter.ask_yes_no("go-ahead", "The guard has been open. Is everyone clear?", default=False):
                raise InputError("Nothing was fired.")
            self._valves.send_message(ResetGuard())
            self._send_commands(POWER_UP_S)
        self._check_interlocks()
        self._has_fired = False
        try:
            yield
        finally:
            self._send_commands(COMMAND_INTERVAL_S)
        self._check_interlocks()
        if not self._has_fired:
            raise InputError("The shot was too late to fire. Slow the belt, or move the ejectors downstream.")

    def _send_commands(self, duration_s: float, shots: Sequence[Shot] = ()) -> None:
        """Send commands for `duration_s`, with `shots` in the first. Without shots, the valves are disarmed."""
        for index in range(round(duration_s / COMMAND_INTERVAL_S)):
            now_s = self._backend.get_time_s()
            belt = BeltState(VIRTUAL_SPEED_MM_S * now_s, VIRTUAL_SPEED_MM_S, now_s)
            self._send_command(belt, () if index else tuple(shots), is_armed=bool(shots))
            self._backend.wait_for(COMMAND_INTERVAL_S)
            self._read_statuses()

    def _send_command(self, belt: BeltState, shots: tuple[Shot, ...], *, is_armed: bool) -> None:
        self._valves.send_message(ValveCommand(armed=is_armed, feed_permitted=False, belt=belt, shots=shots))

    def _read_statuses(self) -> None:
        for status in self._valves.pop_statuses():
            self._status = status
            self._has_fired = self._has_fired or bool(status.fired_pins)

    def _check_interlocks(self) -> None:
        if fault := self._valves.fault:
            _, detail = fault
            raise InputError(f"The valves cannot be driven: {detail}. See: spudsort-calibrate health")
        if self._status.guard_latched:
            raise InputError("The guard was open, which disables firing. Close the guard.")
        if self._status.air_lost:
            raise InputError("The pressure switch reports no air pressure. Turn the air on.")
