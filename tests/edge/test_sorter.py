"""The sorter on a fake belt: counting, shot timing, compute budgets and encoder faults."""

import numpy as np
import pytest
from fake_belt import Block, FakeBelt, make_site
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from spudsort.config.site import EncoderConfig
from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import ComputeBudget

ENCODER_SITE = make_site().model_copy(update={"encoder": EncoderConfig(pin=20, mm_per_count=0.5)})


def make_dense_blocks(block_count=18, spacing_mm=45):
    return [
        Block(-330 - spacing_mm * i, 60 + 120 * (2 * i % 5), is_defective=i % 3 == 0, size_mm=44 + 4 * (i % 7))
        for i in range(block_count)
    ]


def make_stop_profile(brake_at_s, stopped_s, braking_s=0.3):
    """Return the travel function of a 1000 mm/s belt that brakes, stays stopped for `stopped_s`, and restarts."""
    times_s = np.arange(0, 10, 0.001)
    speeds_mm_s = np.interp(times_s, np.cumsum([brake_at_s, braking_s, stopped_s, 0.4]), [1000, 0, 0, 1000])
    travel_mm = np.cumsum(speeds_mm_s) / 1000
    return lambda at_s: float(np.interp(at_s, times_s, travel_mm))


def assert_sorted_correctly(belt):
    assert len(belt.runner.tubers) == len(belt.blocks)
    assert [belt.is_hit(block) for block in belt.blocks] == [block.is_defective for block in belt.blocks]


def assert_sorted_while_measured(belt, is_surface_visible):
    """On a featureless belt, rejects are ejected only while later tubers are visible to measure the belt's travel."""
    if is_surface_visible:
        assert_sorted_correctly(belt)
        return
    hit_flags = [belt.is_hit(block) for block in belt.blocks]
    assert hit_flags[:7] == [block.is_defective for block in belt.blocks[:7]]
    tubers = sorted(belt.runner.tubers, key=lambda tuber: -tuber.motion.belt_offset_mm)
    assert [tuber.verdict.reject for tuber in tubers] == [block.is_defective for block in belt.blocks]
    assert [tuber.fate is Fate.EJECTED for tuber in tubers] == hit_flags
    assert not hit_flags[15]
    assert belt.runner.sorter.position_error_message


@settings(max_examples=12, phases=[Phase.generate])
@given(st.floats(600, 1500), st.sets(st.integers(2, 50), max_size=8), st.booleans())
def test_tubers_are_counted_once_and_hit_at_any_speed_with_dropped_frames(speed_mm_s, dropped_indices, textured):
    belt = FakeBelt(make_dense_blocks(), lambda at_s: speed_mm_s * at_s, textured=textured)
    belt.run_replay(1900 / speed_mm_s, dropped_indices)
    assert_sorted_while_measured(belt, textured)


@pytest.mark.parametrize("textured", [True, False])
@pytest.mark.parametrize("braking_s", [0.001, 0.3])
def test_tubers_are_counted_once_across_a_belt_stop(textured, braking_s):
    belt = FakeBelt(make_dense_blocks(), make_stop_profile(0.7, 1.0, braking_s), textured=textured)
    belt.run_replay(3.6)
    assert_sorted_while_measured(belt, textured)


def test_stop_is_detected_with_no_tuber_visible():
    belt = FakeBelt([Block(-330, 200, is_defective=True)], make_stop_profile(0.75, 1.5))
    runner = belt.run_replay(3.2)
    assert_sorted_correctly(belt)
    assert all(pulse.on_s > 2.5 for pulse in runner.pulses)


def test_tubers_already_on_the_belt_at_startup_are_sorted():
    blocks = [Block(-100, 100, is_defective=True), Block(50, 300), Block(120, 500, is_defective=True)]
    belt = FakeBelt(blocks, lambda at_s: 800 * max(at_s - 0.5, 0))
    belt.run_replay(1.7)
    assert_sorted_correctly(belt)


def test_tuber_rolling_on_a_stopped_belt_does_not_advance_the_position():
    belt = FakeBelt([Block(-1000, 300, slip_mm_s=120)], make_stop_profile(0.5, 5))
    assert belt.run_replay(2.5).belt_state.position_mm == pytest.approx(650, abs=5)


def test_slow_belt_is_measured_and_no_pulse_exceeds_the_limit():
    belt = FakeBelt([Block(100, 200, is_defective=True)], lambda at_s: 80 * at_s, make_site(x_mm=330, speed_mm_s=80))
    runner = belt.run_replay(3.6)
    assert runner.belt_state.position_mm == pytest.approx(80 * runner.belt_state.at_s, abs=3)
    assert len(runner.pulses) > 1
    assert max(pulse.off_s - pulse.on_s for pulse in runner.pulses) <= 0.25


@pytest.mark.parametrize("slip_mm_s", [-150, -50, 120])
def test_rolling_tuber_is_hit_at_its_predicted_position(slip_mm_s):
    belt = FakeBelt([Block(-330, 130, is_defective=True, slip_mm_s=slip_mm_s), Block(-400, 400, is_defective=True)])
    belt.run_replay(1.4)
    assert_sorted_correctly(belt)


@pytest.mark.parametrize("defect_start_mm", [-180, -60, 40, 110])
def test_defect_in_one_observation_rejects_a_rolling_tuber(defect_start_mm):
    belt = FakeBelt([Block(-420, 130, slip_mm_s=60, defect_range_mm=(defect_start_mm, defect_start_mm + 72))])
    (tuber,) = belt.run_replay(1.2).tubers
    assert tuber.evidence.observation_count > 3
    assert (tuber.verdict.grade, tuber.fate is Fate.EJECTED) == ("injury", True)


def test_shots_are_not_late_for_ejectors_under_the_camera():
    belt = FakeBelt(make_dense_blocks(), site=make_site(x_mm=0))
    assert belt.run_replay(1.4).late_count == 0
    assert_sorted_correctly(belt)


def test_late_shot_is_dropped_and_counted():
    runner = FakeBelt([Block(-330, 200, is_defective=True)], site=make_site(x_mm=-215)).run_replay(1)
    assert (runner.late_count, runner.ejected_count, runner.pulses) == (1, 0, [])


def test_repeated_frame_drops_advance_the_grading_deadline():
    belt = FakeBelt(make_dense_blocks(), site=make_site(x_mm=300))
    assert belt.run_replay(1.9, dropped_indices={index for index in range(60) if index % 6}).late_count == 0
    assert_sorted_correctly(belt)


def test_reduced_budget_runs_fewer_detection_passes_and_misses_no_tuber():
    full_budget_runner = FakeBelt(make_dense_blocks()).run_replay(1.9)
    belt = FakeBelt(make_dense_blocks())
    reduced_budget_runner = belt.run_replay(1.9, get_budget=lambda at_s: ComputeBudget.REDUCED)
    assert reduced_budget_runner.detection_count < 0.6 * full_budget_runner.detection_count
    assert_sorted_correctly(belt)
    assert reduced_budget_runner.unobserved_mm == 0


def test_travel_without_a_detection_pass_is_reported():
    runner = FakeBelt([]).run_replay(
        2.5, get_budget=lambda at_s: ComputeBudget.NONE if 0.5 < at_s < 2 else ComputeBudget.FULL
    )
    assert 1050 < runner.unobserved_mm < 1300


def test_non_increasing_timestamp_raises_value_error():
    belt = FakeBelt([])
    belt.runner.process_frame(belt.render_frame(1), 1)
    with pytest.raises(ValueError, match="came after"):
        belt.runner.process_frame(belt.render_frame(1), 1)


def test_encoder_measures_a_stop_on_a_featureless_belt():
    get_travel_mm = make_stop_profile(0.75, 1.5)
    belt = FakeBelt(
        [Block(-330, 200, is_defective=True)],
        get_travel_mm,
        ENCODER_SITE,
        textured=False,
        get_encoder_count=lambda at_s: int(2 * get_travel_mm(at_s)),
    )
    runner = belt.run_replay(3.2)
    assert_sorted_correctly(belt)
    assert all(pulse.on_s > 2.5 for pulse in runner.pulses)
    assert runner.sorter.encoder_state == "sound"


@pytest.mark.parametrize(
    ("get_encoder_count", "textured", "expected_state"),
    [
        (lambda at_s: 2000 * min(at_s, 0.5), True, "dead"),
        (lambda at_s: 2000 * min(at_s, 0.5), False, "dead"),
        (lambda at_s: 1840 * at_s, True, "slipping"),
        (lambda at_s: 2000 * max(at_s - 0.4, 0), True, "sound"),
    ],
)
def test_camera_is_the_fallback_until_a_failed_encoder_recovers(get_encoder_count, textured, expected_state):
    belt = FakeBelt(make_dense_blocks(), site=ENCODER_SITE, textured=textured, get_encoder_count=get_encoder_count)
    runner = belt.run_replay(1.9)
    assert runner.sorter.encoder_state == expected_state
    assert_sorted_while_measured(belt, textured)


def test_no_shot_fires_on_a_stopped_belt_while_the_encoder_keeps_counting():
    belt = FakeBelt(
        [Block(-330, 200, is_defective=True)],
        make_stop_profile(0.6, 5),
        ENCODER_SITE,
        get_encoder_count=lambda at_s: 2000 * at_s,
    )
    runner = belt.run_replay(2.5)
    assert (runner.pulses, runner.sorter.encoder_state) == ([], "slipping")


@pytest.mark.parametrize("brake_at_s", [0.5, 0.57, 0.63])
def test_tubers_expose_a_running_encoder_on_a_stopped_featureless_belt(brake_at_s):
    belt = FakeBelt(
        [Block(-330 - 45 * index, 50 + 70 * (3 * index % 8), is_defective=True) for index in range(8)],
        make_stop_profile(brake_at_s, 5, 0.001),
        ENCODER_SITE,
        textured=False,
        get_encoder_count=lambda at_s: 2000 * at_s,
    )
    runner = belt.run_replay(2)
    assert (runner.pulses, runner.sorter.encoder_state) == ([], "slipping")
