"""Apply valve pulses to the ground-truth trajectories, and score the sort by the objects that were ejected."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spudsort.arrays import Array
from spudsort.config.site import Site
from spudsort.emulator.layout import compute_belt_speed_mm_s
from spudsort.emulator.scenarios import Scenario
from spudsort.emulator.trajectories import Trajectory
from spudsort.labels import NORMAL, UNINSPECTED
from spudsort.replay_runner import Pulse
from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import GradedTuber

CORE_SAMPLE_OFFSETS = np.linspace(-0.25, 0.25, 10)  # the core: the central half of a tuber on each axis
MIN_EJECTED_COVERAGE = 0.5  # the fraction of the core that the ejectors must cover for certain ejection
MIN_DISTURBED_COVERAGE = 0.2  # the fraction for possible ejection, from which a good tuber counts as lost
MAX_MATCH_DISTANCE_MM = 20
MAX_TRANSIT_S = 30


class EmulatedBank:
    """One row of ejectors, and the intervals in which `pulses` make each ejector effective."""

    def __init__(self, scenario: Scenario, site: Site, pulses: Sequence[Pulse]) -> None:
        self._scenario = scenario
        self._site = site
        self._x_mm = site.ejectors[0].x_mm
        self._effective_intervals_s = {}
        for ejector in site.ejectors:
            effective_pulses = [
                pulse
                for pulse in pulses
                if pulse.pin == ejector.pin and pulse.off_s - pulse.on_s >= ejector.open_ms / 1000
            ]
            intervals_s = [
                (pulse.on_s + ejector.open_ms / 1000, pulse.off_s + ejector.close_ms / 1000)
                for pulse in effective_pulses
            ]
            self._effective_intervals_s[ejector] = np.array([(-2, -1), *sorted(intervals_s)]).T

    def compute_core_crossing(self, trajectory: Trajectory) -> tuple[Array, Array]:
        """Return the time at which each row of the object's core crosses the bank, and the y in mm of each column."""
        scenario = self._scenario
        release_x_mm = self._site.belt.compute_release_x_mm(self._x_mm)
        times_s = max(trajectory.fed_at_s, 0) + np.arange(0, MAX_TRANSIT_S, 0.005)
        path_mm = trajectory.compute_origin_mm(scenario, times_s)
        max_x_mm = np.maximum.accumulate(path_mm[:, 0])
        release_s = float(np.interp(release_x_mm, max_x_mm, times_s))
        centre_mm, size_mm = trajectory.compute_bounding_box_mm(scenario, release_s)
        core_offsets_mm = centre_mm[0] - release_x_mm + CORE_SAMPLE_OFFSETS * size_mm[0]
        core_y_mm = centre_mm[1] + CORE_SAMPLE_OFFSETS * size_mm[1]
        if release_x_mm == self._x_mm:
            return np.interp(self._x_mm - core_offsets_mm, max_x_mm, times_s), core_y_mm
        slip_velocity_mm_s = (
            trajectory.compute_slip_mm(release_s + 0.001) - trajectory.compute_slip_mm(release_s)
        ) / 0.001
        release_speed_mm_s = max(compute_belt_speed_mm_s(scenario, release_s) + slip_velocity_mm_s[0], 1)
        flight_s = (self._x_mm - release_x_mm - core_offsets_mm) / release_speed_mm_s
        return release_s + flight_s, core_y_mm + slip_velocity_mm_s[1] * flight_s.mean()

    def compute_core_coverage(self, trajectory: Trajectory) -> float:
        """Return the fraction of the object's core that crosses the lane of an effective ejector."""
        crossing_times_s, y_mm = self.compute_core_crossing(trajectory)
        is_covered = np.zeros((len(CORE_SAMPLE_OFFSETS), len(CORE_SAMPLE_OFFSETS)), bool)
        for ejector, (start_times_s, end_times_s) in self._effective_intervals_s.items():
            is_effective = crossing_times_s <= end_times_s[np.searchsorted(start_times_s, crossing_times_s) - 1]
            is_covered |= np.outer(is_effective, (ejector.y_mm[0] <= y_mm) & (y_mm < ejector.y_mm[1]))
        return float(is_covered.mean())


@dataclass(frozen=True, slots=True)
class SortingMetrics:
    """Counts that compare the sorter's output with the ground truth."""

    tuber_count: int
    missed_count: int
    extra_count: int
    uninspected_count: int
    defective_count: int
    defective_removed_count: int
    good_lost_count: int
    targeted_count: int  # tubers that the sorter reports as ejected
    hit_count: int  # targeted tubers that reached MIN_EJECTED_COVERAGE
    collateral_count: int  # untargeted tubers that reached MIN_DISTURBED_COVERAGE
    fed_by_grade: dict[str, int]
    removed_by_grade: dict[str, int]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their `--json` keys."""
        return {
            "tubers": self.tuber_count,
            "missed": self.missed_count,
            "extra": self.extra_count,
            "uninspected": self.uninspected_count,
            "bad": self.defective_count,
            "bad_removed": self.defective_removed_count,
            "good_lost": self.good_lost_count,
            "aimed_at": self.targeted_count,
            "hit": self.hit_count,
            "collateral": self.collateral_count,
            "fed_by_grade": self.fed_by_grade,
            "removed_by_grade": self.removed_by_grade,
        }

    def compute_percentages(self) -> dict[str, float | None]:
        """Return the rates under their `--json` keys. A rate is None if its denominator is 0."""
        ratios = {
            "bad_removed_pct": (self.defective_removed_count, self.defective_count),
            "good_lost_pct": (self.good_lost_count, self.tuber_count - self.defective_count),
            "hit_pct": (self.hit_count, self.targeted_count),
            "collateral_pct": (self.collateral_count, self.tuber_count - self.missed_count - self.targeted_count),
        }
        return {
            name: round(100 * numerator / denominator, 2) if denominator else None
            for name, (numerator, denominator) in ratios.items()
        }


def compute_sorting_metrics(
    scenario: Scenario,
    site: Site,
    trajectories: Sequence[Trajectory],
    tubers: Sequence[GradedTuber],
    pulses: Sequence[Pulse],
) -> SortingMetrics:
    """Score the sorter's `tubers` and `pulses` against the ground truth in `trajectories`."""
    bank = EmulatedBank(scenario, site, pulses)
    coverages = [bank.compute_core_coverage(trajectory) for trajectory in trajectories]
    removed_grades = [
        trajectory.grade
        for trajectory, coverage in zip(trajectories, coverages, strict=True)
        if coverage >= (MIN_DISTURBED_COVERAGE if trajectory.grade == NORMAL else MIN_EJECTED_COVERAGE)
    ]
    matches = match_tubers(scenario, trajectories, tubers)
    return SortingMetrics(
        tuber_count=len(trajectories),
        missed_count=len(trajectories) - len(matches),
        extra_count=len(tubers) - len(matches),
        uninspected_count=sum(tuber.verdict.grade == UNINSPECTED for tuber in tubers),
        defective_count=sum(trajectory.grade != NORMAL for trajectory in trajectories),
        defective_removed_count=len(removed_grades) - removed_grades.count(NORMAL),
        good_lost_count=removed_grades.count(NORMAL),
        targeted_count=sum(tuber.fate is Fate.EJECTED for tuber in matches.values()),
        hit_count=sum(
            tuber.fate is Fate.EJECTED and coverages[i] >= MIN_EJECTED_COVERAGE for i, tuber in matches.items()
        ),
        collateral_count=sum(
            tuber.fate is not Fate.EJECTED and coverages[i] >= MIN_DISTURBED_COVERAGE for i, tuber in matches.items()
        ),
        fed_by_grade=dict(Counter(trajectory.grade for trajectory in trajectories)),
        removed_by_grade=dict(Counter(removed_grades)),
    )


def match_tubers(
    scenario: Scenario, trajectories: Sequence[Trajectory], tubers: Sequence[GradedTuber]
) -> dict[int, GradedTuber]:
    """Match `tubers` to `trajectories` greedily by distance. Returns the matched tubers by trajectory index."""
    order = np.argsort([trajectory.fed_at_s for trajectory in trajectories])
    feed_times_s = np.array([trajectories[i].fed_at_s for i in order])
    candidates = []
    for tuber_index, tuber in enumerate(tubers):
        start_index, end_index = np.searchsorted(feed_times_s, (tuber.motion.at_s - 4, tuber.motion.at_s))
        for trajectory_index in order[start_index:end_index].tolist():
            if abs(trajectories[trajectory_index].y_mm - tuber.motion.y_mm) < 150:
                centre_mm, _ = trajectories[trajectory_index].compute_bounding_box_mm(scenario, tuber.motion.at_s)
                distance_mm = float(np.hypot(centre_mm[0] - tuber.x_mm, centre_mm[1] - tuber.motion.y_mm))
                candidates.append((distance_mm, trajectory_index, tuber_index))
    matches: dict[int, GradedTuber] = {}
    matched_tuber_indices = set()
    for distance_mm, trajectory_index, tuber_index in sorted(candidates):
        if (
            distance_mm <= MAX_MATCH_DISTANCE_MM
            and trajectory_index not in matches
            and tuber_index not in matched_tuber_indices
        ):
            matches[trajectory_index] = tubers[tuber_index]
            matched_tuber_indices.add(tuber_index)
    return matches
