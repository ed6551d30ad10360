"""The fault definitions, each with its effect and its remedy, and the registry of active faults."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum


class FaultEffect(IntEnum):
    WARN = 1  # sorting continues
    HOLD_FEED = 2  # the feed permit is deactivated, and the tubers on the belt are still sorted
    STOP = 3  # the valves close too, and pending shots are discarded


FAULT_DEFINITIONS = {
    "camera_lost": (FaultEffect.STOP, "Check the camera's cable and power, and the camera settings in site.yaml."),
    "picture_frozen": (FaultEffect.STOP, "The camera is being restarted. If this recurs, replace its cable."),
    "too_dark": (FaultEffect.STOP, "Check the lamps and the lens cap, then camera.exposure_us and camera.gain."),
    "lens_fouled": (
        FaultEffect.STOP,
        "Wipe the camera's window. If it is clean but the belt is new or washed, restart.",
    ),
    "pins_unavailable": (
        FaultEffect.STOP,
        "Stop any other process using the pins, and check valves.chip and the gpio group.",
    ),
    "valve_process": (FaultEffect.STOP, "The valve process is being restarted. If this recurs, check the log."),
    "guard_open": (FaultEffect.STOP, "Close the guard, make sure that everyone is clear, then run: spudsort reset"),
    "air_lost": (FaultEffect.STOP, "Check the compressor, the air lines and the pressure switch."),
    "camera_moved": (
        FaultEffect.HOLD_FEED,
        "Wipe the frame beside the belt. If this persists, tighten the camera and run: spudsort-calibrate geometry",
    ),
    "overload": (FaultEffect.HOLD_FEED, "Slow the belt, stop other programs, or give the detector more --threads."),
    "late_shots": (FaultEffect.HOLD_FEED, "Slow the belt or the feed, or move the ejectors downstream."),
    "belt_position_lost": (
        FaultEffect.HOLD_FEED,
        "Fit an encoder. Or mark the belt, clean the camera's window and remove any glare.",
    ),
    "belt_reversed": (
        FaultEffect.HOLD_FEED,
        "Run the belt forwards. If it already runs forwards, the x axis of geometry.points in site.yaml is reversed: "
        "run spudsort-calibrate geometry",
    ),
    "valves_dead": (FaultEffect.HOLD_FEED, "Repair the valves, then mark them as working on the page's Valves tab."),
    "thread_failed": (FaultEffect.HOLD_FEED, "Restart the sorter, and report the traceback in its log."),
    "encoder_dead": (
        FaultEffect.WARN,
        "The camera measures the belt instead. Check the encoder's wheel, cable and pin.",
    ),
    "encoder_slip": (
        FaultEffect.WARN,
        "The camera measures the belt instead. Clean the wheel, and check encoder.mm_per_count.",
    ),
    "disk_full": (FaultEffect.WARN, "Totals are buffered in memory. Free some space, or replace a read-only card."),
    "heat": (FaultEffect.WARN, "Detection passes are reduced. Check the fan and the enclosure's vents."),
    "under_voltage": (FaultEffect.WARN, "Fit the official power supply, and use a separate supply for the valves."),
}


@dataclass(frozen=True, slots=True)
class Fault:
    name: str
    detail: str

    @property
    def effect(self) -> FaultEffect:
        return FAULT_DEFINITIONS[self.name][0]

    @property
    def remedy(self) -> str:
        return FAULT_DEFINITIONS[self.name][1]


class FaultRegistry:
    def __init__(self, on_change: Callable[[Fault, bool], None]) -> None:
        """`on_change` is called with a fault and True when it is raised, and with False when it clears."""
        self._on_change = on_change
        self._active_faults: dict[str, tuple[Fault, float]] = {}

    @property
    def active_faults(self) -> list[Fault]:
        return [fault for fault, _ in self._active_faults.values()]

    @property
    def max_effect(self) -> int:
        return max((fault.effect for fault in self.active_faults), default=0)

    def update_fault(self, name: str, detail: str | None, now_s: float, hold_s: float = 0) -> None:
        """Raise the fault `name` if `detail` is not None. Clear it once `detail` has been None for `hold_s`."""
        if detail is not None:
            if name not in self._active_faults:
                self._on_change(Fault(name, detail), True)
            self._active_faults[name] = Fault(name, detail), now_s
        elif name in self._active_faults and now_s - self._active_faults[name][1] >= hold_s:
            self._on_change(self._active_faults.pop(name)[0], False)
