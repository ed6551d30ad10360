"""The shot planner: ejector selection and shot positions."""

import numpy as np
import pytest
from fake_belt import make_site
from hypothesis import given
from hypothesis import strategies as st

from spudsort.config.site import Ejector
from spudsort.sorting.shot_planner import plan_shots
from spudsort.tracking.track import Motion
from spudsort.valves.shot import BeltState
from spudsort.vision.detection_region import Observation

SITE = make_site()
BELT = BeltState(position_mm=1000, speed_mm_s=1000, at_s=1)


def plan_tuber_shots(y_mm, along_mm=60, across_mm=60, site=SITE, across_mm_s=0):
    observation = Observation(
        x_mm=200,
        y_mm=y_mm,
        along_mm=along_mm,
        across_mm=across_mm,
        length_mm=70,
        width_mm=55,
        score=0.9,
        probabilities=np.zeros(7),
        overlap_fraction=0,
    )
    motion = Motion(at_s=1, belt_offset_mm=-800, y_mm=y_mm, across_mm_s=across_mm_s)
    return plan_shots(motion, observation, BELT, site, site.ejectors)


@pytest.mark.parametrize(
    ("y_mm", "across_mm", "expected_pins"),
    [(56, 60, [1]), (68, 60, [1]), (75, 60, [1, 2]), (82, 60, [2]), (10, 25, [0]), (300, 180, [7, 8])],
)
def test_planner_selects_the_fewest_valves(y_mm, across_mm, expected_pins):
    assert sorted(shot.valve.pin for shot in plan_tuber_shots(y_mm, across_mm=across_mm)) == expected_pins


@given(st.floats(55, 545), st.floats(25, 180), st.floats(25, 180))
def test_over_half_the_core_is_covered_and_no_valve_is_redundant(y_mm, along_mm, across_mm):
    shots = plan_tuber_shots(y_mm, along_mm, across_mm)
    tolerance_mm = max(2, 0.045 * across_mm)
    core_spans = [
        (y_mm + error_mm - across_mm / 4, y_mm + error_mm + across_mm / 4) for error_mm in (-tolerance_mm, tolerance_mm)
    ]

    def compute_min_covered_mm(selected_shots):
        lanes = [SITE.ejectors[shot.valve.pin].y_mm for shot in selected_shots]
        return min(
            sum(max(min(end_mm, core_end_mm) - max(start_mm, core_start_mm), 0) for start_mm, end_mm in lanes)
            for core_start_mm, core_end_mm in core_spans
        )

    assert compute_min_covered_mm(shots) >= 0.29 * across_mm - 1e-6
    for shot in shots:
        other_shots = [other_shot for other_shot in shots if other_shot is not shot]
        assert compute_min_covered_mm(other_shots) < 0.29 * across_mm + 1e-6
        assert (shot.start_mm + shot.end_mm) / 2 == pytest.approx(650 + 800)
        assert along_mm / 2 <= shot.end_mm - shot.start_mm <= along_mm


def test_tuber_rolling_across_the_belt_is_targeted_in_its_predicted_lane():
    pins = {shot.valve.pin for shot in plan_tuber_shots(50, across_mm_s=100)}
    assert pins <= {1, 2}
    assert 2 in pins


def test_launch_position_is_the_belt_end_for_a_bank_beyond_it():
    (shot,) = plan_tuber_shots(56, site=make_site(end_mm=500))
    assert shot.launch_mm == pytest.approx(500 + 800)


def test_second_row_of_ejectors_in_the_same_lanes_is_not_fired():
    second_row = [Ejector(pin=ejector.pin + 20, x_mm=900, y_mm=ejector.y_mm) for ejector in SITE.ejectors]
    site = SITE.model_copy(update={"ejectors": (*SITE.ejectors, *second_row)})
    assert [shot.valve.pin for shot in plan_tuber_shots(56, site=site)] == [1]


def test_no_shot_is_planned_for_a_lane_without_an_ejector():
    assert plan_tuber_shots(400, site=SITE.model_copy(update={"ejectors": SITE.ejectors[:4]})) == []
