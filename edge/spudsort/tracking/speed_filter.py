"""Estimate belt speed and acceleration from measured positions.

The longest run of recent samples that a line, or failing that a parabola, fits within the measurement noise is used.
A steady belt is therefore smoothed heavily, and a braking belt is followed within one or two frames.
"""

from collections import deque
from statistics import median

import numpy as np

MAX_ACCELERATION_MM_S2 = 4000
STEADY_SAMPLE_COUNT = 12
PARABOLA_SAMPLE_COUNTS = (6, 4, 3)
NOISE_SAMPLE_COUNT = 21
MIN_NOISE_MM = 0.7


class SpeedFilter:
    def __init__(self, speed_mm_s: float, min_noise_mm: float = MIN_NOISE_MM) -> None:
        self._min_noise_mm = min_noise_mm
        self.speed_mm_s = speed_mm_s
        self.acceleration_mm_s2 = 0.0
        self._samples: deque[tuple[float, float]] = deque(maxlen=STEADY_SAMPLE_COUNT)  # time and position
        self._prediction_errors_mm: deque[float] = deque(maxlen=NOISE_SAMPLE_COUNT)

    @property
    def noise_mm(self) -> float:
        """About five standard deviations of a sample. The median ignores the few errors that real braking causes."""
        return max(1.7 * median(self._prediction_errors_mm or [0]), self._min_noise_mm)

    @property
    def last_sample_at_s(self) -> float:
        return self._samples[-1][0] if self._samples else float("-inf")

    def discard_samples(self, speed_mm_s: float) -> None:
        """Discard the samples, and assume a constant `speed_mm_s` until there are two new samples."""
        self._samples.clear()
        self.assume_speed(speed_mm_s)

    def assume_speed(self, speed_mm_s: float) -> None:
        """Assume a constant `speed_mm_s` until the next sample."""
        self.speed_mm_s = speed_mm_s
        self.acceleration_mm_s2 = 0.0

    def shift_positions(self, shift_mm: float) -> None:
        """Move every sample, for a correction of position that implies no change of speed."""
        self._samples = deque(
            ((at_s, position_mm + shift_mm) for at_s, position_mm in self._samples), STEADY_SAMPLE_COUNT
        )

    def add_sample(self, at_s: float, position_mm: float, error_mm: float = 0) -> None:
        """Add a measured position with an uncertainty of `error_mm`, replacing a sample with the same `at_s`."""
        if at_s == self.last_sample_at_s:
            self._samples.pop()
        self._samples.append((at_s, position_mm))
        if len(self._samples) < 2:
            return
        times_s, positions_mm = (np.array(self._samples) - (at_s, position_mm)).T
        step_speeds_mm_s = np.diff(positions_mm) / np.diff(times_s)
        if len(step_speeds_mm_s) >= 3:
            self._prediction_errors_mm.append(abs(float(np.diff(step_speeds_mm_s[-3:], 2)[0] * times_s[-2])))
        noise_mm = max(self.noise_mm, error_mm)

        centred_times_s = times_s - times_s.mean()
        slope_mm_s = float(centred_times_s @ positions_mm / (centred_times_s @ centred_times_s))
        residuals_mm = positions_mm - positions_mm.mean() - slope_mm_s * centred_times_s
        if np.abs(residuals_mm).max() <= noise_mm:
            self.assume_speed(slope_mm_s)
            return

        for sample_count in PARABOLA_SAMPLE_COUNTS:
            design_matrix = np.vander(times_s[-sample_count:], 3)
            coefficients = np.linalg.lstsq(design_matrix, positions_mm[-sample_count:], rcond=None)[0]
            if np.abs(design_matrix @ coefficients - positions_mm[-sample_count:]).max() <= noise_mm:
                break
        self.speed_mm_s = float(coefficients[1])
        self.acceleration_mm_s2 = float(np.clip(2 * coefficients[0], -MAX_ACCELERATION_MM_S2, MAX_ACCELERATION_MM_S2))
        if self.speed_mm_s * step_speeds_mm_s[-1] <= 0 or abs(positions_mm[-2]) <= MIN_NOISE_MM:
            self.assume_speed(0)  # a parabola through the end of a stop overshoots into reverse

    def predict_speed_mm_s(self, after_s: float) -> float:
        """Return the speed `after_s` from the last sample. A braking belt is assumed to stop, and not to reverse."""
        speed_mm_s = self.speed_mm_s + self.acceleration_mm_s2 * after_s
        return speed_mm_s if speed_mm_s * self.speed_mm_s > 0 else 0.0
