"""The simulated machine's valves: the sorter's valve controller, with a model of the air pulses on its pins."""

from collections.abc import Sequence

import numpy as np

from spudsort.arrays import Array
from spudsort.config.site import Ejector
from spudsort.emulator.scoring import CORE_SAMPLE_OFFSETS, MIN_EJECTED_COVERAGE
from spudsort.valves.controller import ValveController
from spudsort.valves.messages import KeepAlive, ValveConfig, ValveStatus

MAX_TIME_STEP_S = 0.02
MIN_TIME_STEP_S = 1e-6

AirPulse = tuple[Ejector, float, float]  # the ejector, and the start and end time of its airflow


class SimulatedValves:
    """Acts as both the valve connection and the controller's pin driver. `ejectors` gives the true wiring."""

    is_ready = True
    fault: tuple[str, str] | None = None

    def __init__(self, ejectors: Sequence[Ejector], config: ValveConfig, now_s: float) -> None:
        self._ejector_by_pin = {ejector.pin: ejector for ejector in ejectors}
        self._now_s = now_s
        self._on_since_s: dict[int, float] = {}
        self._air_pulses: list[AirPulse] = []
        self._controller = ValveController(config, self, lambda: self._now_s)

    def send_message(self, message: object) -> bool:
        self._controller.handle_message(message)
        return True

    def pop_statuses(self) -> list[ValveStatus]:
        return [self._controller.pop_status()]

    def run_until(self, end_s: float) -> None:
        while self._now_s < end_s:
            next_event_s = max(self._controller.update_outputs(), self._now_s) + MIN_TIME_STEP_S
            self._now_s = min(next_event_s, self._now_s + MAX_TIME_STEP_S, end_s)
            self._controller.handle_message(KeepAlive())

    def pop_air_pulses(self) -> list[AirPulse]:
        air_pulses = self._air_pulses
        self._air_pulses = []
        return air_pulses

    def check_ejection(self, belt_offset_mm: float, y_mm: float, size_mm: Array, speed_mm_s: float) -> bool:
        """Consume the recorded air pulses, and return whether they covered enough of a tuber's core to eject it.

        The tuber has the dimensions `size_mm`, and its centre is at (`belt_offset_mm` + `speed_mm_s` × time, `y_mm`).
        """
        coverage_mask = np.zeros((len(CORE_SAMPLE_OFFSETS), len(CORE_SAMPLE_OFFSETS)), bool)
        core_y_mm = y_mm + CORE_SAMPLE_OFFSETS * size_mm[1]
        for ejector, start_s, end_s in self.pop_air_pulses():
            arrival_times_s = (ejector.x_mm - belt_offset_mm - CORE_SAMPLE_OFFSETS * size_mm[0]) / speed_mm_s
            is_in_lane = (ejector.y_mm[0] <= core_y_mm) & (core_y_mm < ejector.y_mm[1])
            coverage_mask |= np.outer((start_s <= arrival_times_s) & (arrival_times_s <= end_s), is_in_lane)
        return bool(coverage_mask.mean() >= MIN_EJECTED_COVERAGE)

    def write(self, pin: int, on: bool) -> None:
        ejector = self._ejector_by_pin.get(pin)
        if on:
            self._on_since_s[pin] = self._now_s
        elif ejector and self._now_s - self._on_since_s[pin] >= ejector.open_ms / 1000:
            opened_s = self._on_since_s[pin] + ejector.open_ms / 1000
            self._air_pulses.append((ejector, opened_s, self._now_s + ejector.close_ms / 1000))

    def is_closed(self, pin: int) -> bool:
        return True

    def close(self) -> None:
        """Do nothing: there is no device to release."""
