"""Estimate the range of offsets at which a test pulse hits a tuber, from hit-or-miss answers that may be wrong.

Bisection cannot recover from a wrong answer. The estimator therefore holds a posterior over every pair of first and
last offsets, and selects the next offset that most reduces the variance. An offset is the distance in millimetres from
the tape-measured ejector position to the tuber's centre, at the midpoint of the pulse on the pin.
"""

from dataclasses import dataclass

import numpy as np

from spudsort.arrays import Array

WRONG_ANSWER_PROBABILITY = 0.1
TRANSITION_WIDTH_MM = 1.5  # tubers vary, so neither end of the hit range is sharp
GRID_STEP_MM = 2
GRID_EXTENT_STDS = 4  # each side of the prior mean
TAPE_STD_MM = 16
DELAY_MEAN_S = 0.018
DELAY_STD_S = 0.012
PULSE_SHORTENING_MEAN_S = 0.006  # a valve opens more slowly than it closes
PULSE_SHORTENING_STD_S = 0.006
RANGE_WIDTH_STD_MM = 8
MIN_RANGE_WIDTH_MM = 12
TARGET_STD_MM = 2.2  # of each end of the hit range; further shots add no useful precision
MIN_OPEN_MS = 5.0
MIN_CLOSE_MS = 2.0
MAX_DELAY_MS = 60.0


@dataclass(frozen=True, slots=True)
class ValveTiming:
    shift_mm: float  # correction to add to the tape-measured position
    open_ms: float
    close_ms: float


class ValveTimingEstimator:
    """Bayesian estimator of the hit range, for pulses that last `pulse_mm` of belt travel at `speed_mm_s`."""

    def __init__(self, speed_mm_s: float, pulse_mm: float) -> None:
        self._speed_mm_s = speed_mm_s
        self._pulse_mm = pulse_mm
        centre_std_mm = np.hypot(TAPE_STD_MM, DELAY_STD_S * speed_mm_s)
        width_std_mm = np.hypot(RANGE_WIDTH_STD_MM, PULSE_SHORTENING_STD_S * speed_mm_s)
        centre_z_scores, width_z_scores = np.meshgrid(
            np.arange(-GRID_EXTENT_STDS, GRID_EXTENT_STDS, GRID_STEP_MM / centre_std_mm),
            np.arange(-GRID_EXTENT_STDS, GRID_EXTENT_STDS, GRID_STEP_MM / width_std_mm),
        )
        centres_mm = centre_z_scores * centre_std_mm - DELAY_MEAN_S * speed_mm_s
        widths_mm = width_z_scores * width_std_mm + pulse_mm - PULSE_SHORTENING_MEAN_S * speed_mm_s
        is_feasible = widths_mm >= MIN_RANGE_WIDTH_MM
        self._hypotheses_mm = np.array([(centres_mm + sign * widths_mm / 2)[is_feasible] for sign in (-1, 1)])
        # The prior is Student's t, because a machine may be far from the mean.
        prior = ((1 + centre_z_scores**2 / 5) * (1 + width_z_scores**2 / 5))[is_feasible] ** -3
        self._posterior = prior / prior.sum()

    @property
    def hit_range_mm(self) -> tuple[float, float]:
        """The posterior mean of the first and the last offset that hit."""
        first_mm, last_mm = self._hypotheses_mm @ self._posterior
        return float(first_mm), float(last_mm)

    @property
    def std_mm(self) -> float:
        """The larger posterior standard deviation of the two ends of the hit range."""
        return float(np.sqrt((self._hypotheses_mm**2 @ self._posterior - np.square(self.hit_range_mm)).max()))

    def select_next_offset_mm(self) -> float:
        """Return the offset whose answer gives the largest expected reduction in variance."""
        weighted_deviations_mm = (self._hypotheses_mm - np.array(self.hit_range_mm)[:, None]) * self._posterior

        def compute_variance_reduction(offset_mm: float) -> float:
            likelihoods = self._compute_hit_answer_likelihoods(offset_mm)
            probability = likelihoods @ self._posterior
            return float(((weighted_deviations_mm @ likelihoods) ** 2).sum() / (probability * (1 - probability)))

        candidates_mm = np.add.outer(self.hit_range_mm, np.linspace(-2, 2, 21) * self.std_mm)
        return max(candidates_mm.ravel().tolist(), key=compute_variance_reduction)

    def update_posterior(self, offset_mm: float, *, is_hit: bool) -> None:
        """Apply the technician's answer, `is_hit`, for a shot at `offset_mm`."""
        likelihoods = self._compute_hit_answer_likelihoods(offset_mm)
        self._posterior *= likelihoods if is_hit else 1 - likelihoods
        self._posterior /= self._posterior.sum()

    def estimate_timing(self) -> ValveTiming:
        """Convert the hit range to valve delays and a position correction.

        At the last offset the air starts as the tuber's centre reaches the nozzle; at the first offset the air stops
        at that moment. A single belt speed cannot distinguish valve delay from tape error, so the position is
        corrected only if the delays would otherwise be implausible.
        """
        first_mm, last_mm = self.hit_range_mm
        ms_per_mm = 1000 / self._speed_mm_s
        open_ms = (self._pulse_mm / 2 - last_mm) * ms_per_mm
        close_ms = (-self._pulse_mm / 2 - first_mm) * ms_per_mm
        if close_ms > open_ms:  # high pressure also ejects off-centre hits, which must not shorten the pulses
            open_ms = close_ms = (open_ms + close_ms) / 2
        shift_ms = min(max(MIN_OPEN_MS - open_ms, MIN_CLOSE_MS - close_ms, 0), MAX_DELAY_MS - open_ms)
        return ValveTiming(
            shift_mm=shift_ms / ms_per_mm,
            open_ms=round(open_ms + shift_ms, 1),
            close_ms=round(max(close_ms + shift_ms, 0), 1),
        )

    def _compute_hit_probabilities(self, offset_mm: float) -> Array:
        margins_mm = np.minimum(offset_mm - self._hypotheses_mm[0], self._hypotheses_mm[1] - offset_mm)
        return 0.5 + 0.5 * np.tanh(margins_mm / (2 * TRANSITION_WIDTH_MM))

    def _compute_hit_answer_likelihoods(self, offset_mm: float) -> Array:
        hit_probabilities = self._compute_hit_probabilities(offset_mm)
        return WRONG_ANSWER_PROBABILITY + (1 - 2 * WRONG_ANSWER_PROBABILITY) * hit_probabilities
