"""Check one source of belt travel against a reference."""

from typing import Literal

SensorState = Literal["sound", "dead", "slipping"]  # output values; "sound" means healthy

COMPARISON_DISTANCE_MM = 600
MAX_SLIP_FRACTION = 0.05  # the camera alone is accurate to 1% on belting, and 3% on rollers
DEAD_DISTANCE_MM = 100
DEAD_FRACTION = 0.2


class TravelMonitor:
    """`state` changes only after enough travel to distinguish a fault from measurement noise."""

    def __init__(self) -> None:
        self.state: SensorState = "sound"
        self._sensor_mm = 0.0
        self._reference_mm = 0.0

    @property
    def is_healthy(self) -> bool:
        return self.state == "sound"

    def add_travel(self, sensor_mm: float, reference_mm: float) -> None:
        """Accumulate the signed travel that the sensor and the reference measured over the same interval."""
        self._sensor_mm += sensor_mm
        self._reference_mm += reference_mm
        min_mm, max_mm = sorted((abs(self._sensor_mm), abs(self._reference_mm)))
        if max_mm > DEAD_DISTANCE_MM and min_mm < DEAD_FRACTION * max_mm:
            self.state = "dead" if abs(self._sensor_mm) < abs(self._reference_mm) else "slipping"
        elif max_mm > COMPARISON_DISTANCE_MM:
            is_slipping = abs(self._sensor_mm - self._reference_mm) > MAX_SLIP_FRACTION * max_mm
            self.state = "slipping" if is_slipping else "sound"
        else:
            return
        self._sensor_mm = 0.0
        self._reference_mm = 0.0
