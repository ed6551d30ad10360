"""Measure one bank's valve timing with test shots at potatoes, and verify one hit in each lane."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from spudsort.config.site import Ejector, Site
from spudsort.errors import InputError
from spudsort.inference.model import load_model
from spudsort.sorting.shot_planner import plan_shots
from spudsort.sorting.sorter import GradedTuber, Sorter
from spudsort.valves.shot import BeltState, Shot, Valve
from spudsort_calibration.measurement.valve_timing import (
    MAX_DELAY_MS,
    TAPE_STD_MM,
    TARGET_STD_MM,
    ValveTiming,
    ValveTimingEstimator,
)
from spudsort_calibration.prompter import Prompter
from spudsort_calibration.valve_trigger import ValveTrigger

MIN_TEST_PULSE_S = 0.075
MIN_TEST_PULSE_MM = 60
EXTRA_SHOT_LIMIT = 20  # in addition to one shot per verified lane
EXTENDED_EXTRA_SHOT_LIMIT = 28  # applies while the estimate's standard deviation exceeds MAX_STD_MM
MAX_SHOTS_WITHOUT_HIT = 12
MAX_STD_MM = 6
MAX_LANE_ATTEMPTS = 4
MIN_PLACEMENT_TOLERANCE_MM = 20
MAX_ROLLING_FRACTION = 0.05  # of the belt speed

ShotTransform = Callable[[Shot, GradedTuber], Shot]


class BankTimingTest:
    """Test shots for the bank of `ejectors`. The shots cycle through the lanes, so timing also verifies most lanes."""

    def __init__(self, prompter: Prompter, trigger: ValveTrigger, site: Site, ejectors: Sequence[Ejector]) -> None:
        self._prompter = prompter
        self._trigger = trigger
        self._site = site
        self._ejectors = list(ejectors)
        self._verified_lanes: set[int] = set()
        self._miss_counts = Counter[int]()
        # The sorter must grade each tuber in time for the earliest offset that the estimator can select.
        earliest_ejectors = [
            ejector.model_copy(update={"x_mm": ejector.x_mm - 4 * TAPE_STD_MM, "open_ms": MAX_DELAY_MS})
            for ejector in ejectors
        ]
        other_ejectors = [ejector for ejector in site.ejectors if ejector.bank != ejectors[0].bank]
        test_site = site.model_copy(update={"ejectors": (*earliest_ejectors, *other_ejectors)})
        self._sorter = Sorter(test_site, load_model(site.models))

    def measure_timing(self) -> ValveTiming:
        """Fire test shots until the estimate converges. Raises InputError if it does not."""
        speed_mm_s = self._site.belt.speed_mm_s
        max_pulse_mm = 0.9 * self._site.valves.limits.max_pulse_s * speed_mm_s
        pulse_mm = min(max(MIN_TEST_PULSE_S * speed_mm_s, MIN_TEST_PULSE_MM), max_pulse_mm)
        estimator = ValveTimingEstimator(speed_mm_s, pulse_mm)
        x_mm_by_pin = {ejector.pin: ejector.x_mm for ejector in self._ejectors}

        def make_test_shot(offset_mm: float, shot: Shot, tuber: GradedTuber) -> Shot:
            start_mm = x_mm_by_pin[shot.valve.pin] - tuber.motion.belt_offset_mm + offset_mm - pulse_mm / 2
            return replace(
                shot,
                valve=Valve(shot.valve.pin, 0, 0),
                start_mm=start_mm,
                latest_mm=start_mm,
                end_mm=start_mm + pulse_mm,
            )

        self._prompter.print_message("About half of these shots are meant to miss.")
        shot_count = 0
        while estimator.std_mm > TARGET_STD_MM:
            extra_shot_limit = EXTENDED_EXTRA_SHOT_LIMIT if estimator.std_mm > MAX_STD_MM else EXTRA_SHOT_LIMIT
            if shot_count - len(self._verified_lanes) >= extra_shot_limit:
                break
            offset_mm = estimator.select_next_offset_mm()
            is_hit = self._run_test_shot(self._select_next_lane(), partial(make_test_shot, offset_mm))
            estimator.update_posterior(offset_mm, is_hit=is_hit)
            shot_count += 1
            if shot_count >= MAX_SHOTS_WITHOUT_HIT and not self._verified_lanes:
                break
        if estimator.std_mm > MAX_STD_MM or not self._verified_lanes:
            raise InputError("The shots show no clear first and last hit. Check the distance and the air pressure.")
        self._prompter.print_message("Shots hit at offsets from {:+.0f} to {:+.0f} mm.".format(*estimator.hit_range_mm))
        return estimator.estimate_timing()

    def verify_lanes(self, calibrated_ejectors: Sequence[Ejector]) -> None:
        """Require a hit in each unverified lane, with the shots that the sorter plans for `calibrated_ejectors`."""
        self._ejectors = list(calibrated_ejectors)
        for lane_index in range(len(calibrated_ejectors)):
            self._prompter.run_with_retry(partial(self._verify_lane, lane_index))

    def _select_next_lane(self) -> int:
        """Prefer unverified lanes, then lanes with few misses, then central lanes, where placement is easier."""
        lane_count = len(self._ejectors)
        return min(
            range(lane_count),
            key=lambda index: (index in self._verified_lanes, self._miss_counts[index], abs(index - lane_count / 2)),
        )

    def _verify_lane(self, lane_index: int) -> None:
        for _ in range(MAX_LANE_ATTEMPTS):
            if lane_index not in self._verified_lanes:
                self._run_test_shot(lane_index, lambda shot, _: shot)
        if lane_index not in self._verified_lanes:
            raise InputError(
                f"Lane {lane_index + 1} has no hit. Check that its nozzle is clear, and aligned with the others."
            )

    def _run_test_shot(self, lane_index: int, transform_shot: ShotTransform) -> bool:
        """Fire at one potato in the lane `lane_index`, and return whether the technician reports a hit."""
        lane_centres_mm = [sum(ejector.y_mm) / 2 for ejector in self._ejectors]
        requested_y_mm = lane_centres_mm[lane_index]
        observed_y_mm: list[float] = []

        def plan_test_shots(tuber: GradedTuber, belt: BeltState) -> list[Shot]:
            stationary_motion = replace(tuber.motion, along_mm_s=0, across_mm_s=0)  # box jitter resembles slow rolling
            shots = plan_shots(stationary_motion, tuber.observation, belt, self._site, self._ejectors)
            if not shots or abs(tuber.motion.along_mm_s) > MAX_ROLLING_FRACTION * belt.speed_mm_s:
                raise InputError("The potato rolled, or was outside the lanes. Place the next on its flat side.")
            observed_y_mm.append(tuber.motion.y_mm)
            return [transform_shot(shot, tuber) for shot in shots]

        def prompt_and_fire() -> None:
            self._prompter.print_message(
                f"Shot {self._trigger.shot_count + 1}: place a potato upstream, in lane {lane_index + 1}, "
                f"{requested_y_mm:.0f} mm from the right-hand edge."
            )
            self._trigger.fire_at_next_tuber(self._sorter, requested_y_mm / self._site.belt.width_mm, plan_test_shots)

        self._prompter.run_with_retry(prompt_and_fire)
        is_hit = self._prompter.ask_choice("hit", "Was the potato ejected?", ("yes", "no")) == "yes"
        # Centring a potato is difficult in a narrow lane, and impossible next to the rail.
        lane_start_mm, lane_end_mm = self._ejectors[lane_index].y_mm
        tolerance_mm = max((lane_end_mm - lane_start_mm) / 2, MIN_PLACEMENT_TOLERANCE_MM)
        distances_mm = [abs(centre_mm - observed_y_mm[-1]) for centre_mm in lane_centres_mm]
        nearest_lane_index = distances_mm.index(min(distances_mm))
        if is_hit:
            self._verified_lanes.add(lane_index if distances_mm[lane_index] <= tolerance_mm else nearest_lane_index)
        self._miss_counts[lane_index] += not is_hit
        return is_hit
