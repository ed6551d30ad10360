"""Raise the faults of the valves and the computer. `sorting.supervisor` raises the faults detected in frames."""

from dataclasses import dataclass

from spudsort.cameras.base import Frame
from spudsort.faults import FaultRegistry
from spudsort.hardware.board_sensors import BoardStatus
from spudsort.sorting.sorter import Sorter
from spudsort.sorting.valve_coverage import compute_lost_coverage, get_used_banks
from spudsort.valves.messages import ValveStatus

VOLTAGE_HOLD_S = 10.0
OVERHEAT_THRESHOLD_C = 80
RECOVERY_THRESHOLD_C = 75
MAX_LOST_COVERAGE = 0.25  # of a bank's width


@dataclass(frozen=True, slots=True)
class LoopInputs:
    """The inputs of one main loop iteration."""

    now_s: float
    frame: Frame | None = None
    encoder_count: float | None = None  # at the frame's exposure, or at `now_s` without a frame
    camera_error: str | None = None
    encoder_error: str | None = None
    board_status: BoardStatus = BoardStatus()  # noqa: RUF009 - BoardStatus is frozen
    busy_s: float = 0  # the duration of the previous iteration
    is_paused: bool = False
    thread_failure: str | None = None  # names a worker thread that ended with an exception


class HealthMonitor:
    def __init__(self, faults: FaultRegistry) -> None:
        self.is_overheated = False
        self._faults = faults
        self._coverage_error: str | None = None

    def update_valve_coverage(self, sorter: Sorter) -> None:
        """Recompute the `valves_dead` condition after the recipe, model or `dead_pins` of `sorter` has changed."""
        errors = []
        for bank in sorted(get_used_banks(sorter.recipe, sorter.model.defects)):
            lost_coverage = compute_lost_coverage(sorter.site, bank, sorter.dead_pins)
            if lost_coverage >= MAX_LOST_COVERAGE:
                errors.append(f"{lost_coverage:.0%} of the width of bank {bank}")
        self._coverage_error = f"valves marked dead disable {' and '.join(errors)}" if errors else None

    def check_valves(self, now_s: float, error: tuple[str, str] | None, valve_status: ValveStatus) -> None:
        """`error` is the valve client's fault name and detail. `valve_status` is the last one received."""
        error_name, error_detail = error or ("", "")
        for name in ("pins_unavailable", "valve_process"):
            self._faults.update_fault(name, error_detail if name == error_name else None, now_s)
        guard_detail = "the guard is open" if valve_status.guard_open else "the latch needs a reset"
        self._faults.update_fault("guard_open", guard_detail if valve_status.guard_latched else None, now_s)
        self._faults.update_fault("air_lost", "the pressure switch is open" if valve_status.air_lost else None, now_s)
        self._faults.update_fault("valves_dead", self._coverage_error, now_s)

    def check_computer(self, inputs: LoopInputs, disk_error: str | None) -> None:
        now_s = inputs.now_s
        temperature_c = inputs.board_status.temperature_c or 0
        self.is_overheated = temperature_c >= (RECOVERY_THRESHOLD_C if self.is_overheated else OVERHEAT_THRESHOLD_C)
        heat_detail = f"the processor is at {temperature_c:.0f} °C" if self.is_overheated else None
        self._faults.update_fault("heat", heat_detail, now_s)
        voltage_detail = "the supply voltage has dropped" if inputs.board_status.under_voltage else None
        self._faults.update_fault("under_voltage", voltage_detail, now_s, VOLTAGE_HOLD_S)
        self._faults.update_fault("disk_full", disk_error or None, now_s)
        self._faults.update_fault("thread_failed", inputs.thread_failure, now_s)
