"""The shot scheduler: pulse timing, merging, belt stops, launches and the duty cycle limit."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spudsort.valves.scheduler import BELT_STATE_TIMEOUT_S, PulseLimits, ShotScheduler
from spudsort.valves.shot import BeltState, Shot, Valve

VALVE = Valve(pin=9, open_s=0.012, close_s=0.008)
UPDATE_INTERVAL_S = 0.03


def make_shot(start_mm, end_mm, launch_mm=None):
    return Shot(valve=VALVE, start_mm=start_mm, latest_mm=start_mm + 10, end_mm=end_mm, launch_mm=launch_mm)


def run_scheduler(shots, speeds_mm_s, substep_count=1, max_duty_cycle=1):
    """Send one belt state per `UPDATE_INTERVAL_S`, or none where `speeds_mm_s` has None.

    Returns the count of dropped shots, and the (on, off) times of each pulse.
    """
    scheduler = ShotScheduler(PulseLimits(0.25, max_duty_cycle))
    position_mm = 0
    edges = []
    scheduler.advance_time(0)
    for index, speed_mm_s in enumerate(speeds_mm_s):
        if speed_mm_s is not None:
            belt = BeltState(position_mm, speed_mm_s, UPDATE_INTERVAL_S * index)
            scheduler.update_schedule(belt, shots if index == 0 else [])
        position_mm += UPDATE_INTERVAL_S * (1000 if speed_mm_s is None else speed_mm_s)
        for substep_index in range(substep_count):
            edges += scheduler.advance_time(UPDATE_INTERVAL_S * (index + (substep_index + 1) / substep_count))
    edges += scheduler.close_all_valves()[0]
    assert [edge.on for edge in edges] == [True, False] * (len(edges) // 2)
    pulses = [(on_edge.at_s, off_edge.at_s) for on_edge, off_edge in zip(edges[::2], edges[1::2], strict=True)]
    return len(scheduler.pop_dropped_shots()), pulses


def test_pulse_compensates_for_the_valve_delays():
    _, pulses = run_scheduler([make_shot(500, 540)], [1000] * 30)
    assert pulses == [pytest.approx((0.488, 0.532))]


def test_only_adjacent_shots_on_one_valve_are_merged():
    _, pulses = run_scheduler([make_shot(500, 540), make_shot(548, 590), make_shot(700, 740)], [1000] * 30)
    assert pulses == [pytest.approx((0.488, 0.582)), pytest.approx((0.688, 0.732))]


def test_pulse_over_the_limit_is_split_between_two_shots():
    _, pulses = run_scheduler([make_shot(300 + 50 * i, 344 + 50 * i) for i in range(8)], [1000] * 30)
    assert pulses == [pytest.approx((0.288, 0.536)), pytest.approx((0.544, 0.686))]


def test_late_shot_is_dropped_and_counted():
    dropped_count, pulses = run_scheduler([make_shot(-5, 35)], [1000] * 5)
    assert (dropped_count, pulses) == (1, [])


def test_shot_interrupted_by_a_stop_resumes_when_the_belt_restarts():
    dropped_count, pulses = run_scheduler([make_shot(280, 340)], [1000] * 10 + [0] * 50 + [1000] * 10)
    assert pulses == [pytest.approx((0.268, 0.3)), pytest.approx((1.8, 1.832))]
    assert dropped_count == 0


def test_belt_state_timeout_closes_the_valve_and_fires_no_shot():
    dropped_count, pulses = run_scheduler([make_shot(380, 480), make_shot(600, 640)], [1000] + [None] * 29 + [1000])
    assert pulses == [pytest.approx((0.368, BELT_STATE_TIMEOUT_S))]
    assert dropped_count == 1


def test_no_valve_opens_in_reverse_and_the_shot_fires_when_the_tuber_returns():
    dropped_count, pulses = run_scheduler([make_shot(320, 360)], [1000] * 10 + [-1000] * 5 + [1000] * 10)
    assert (dropped_count, pulses) == (0, [pytest.approx((0.608, 0.652))])


@pytest.mark.parametrize(
    ("drifts_mm", "expected_edge_count"),
    [([0, 5, 5, 5], 2), ([0, 20, 0, 0], 2), ([0, 20, 20, 20], 0), ([0, 300, 0, 0], 0)],
)
def test_shot_fires_only_while_the_drift_is_within_the_limit(drifts_mm, expected_edge_count):
    scheduler = ShotScheduler(PulseLimits(0.25, 1))
    edges = []
    for index, drift_mm in enumerate(drifts_mm):
        edges += scheduler.advance_time(index / 10)
        belt = BeltState(position_mm=100 * index, speed_mm_s=1000, at_s=index / 10, drift_mm=drift_mm)
        scheduler.update_schedule(belt, [] if index else [make_shot(330, 370)])
    assert len(edges + scheduler.advance_time(1)) == expected_edge_count


def test_shot_fires_if_the_belt_stops_after_the_launch():
    _, pulses = run_scheduler([make_shot(480, 520, launch_mm=250)], [1000] * 10 + [0] * 20)
    assert pulses == [pytest.approx((0.468, 0.512))]


def test_shot_is_delayed_if_the_belt_stops_before_the_launch():
    _, pulses = run_scheduler([make_shot(580, 620, launch_mm=400)], [1000] * 10 + [0] * 20 + [1000] * 20)
    assert pulses == [pytest.approx((1.168, 1.212))]


def test_shot_is_dropped_if_the_launch_speed_is_too_low_to_reach_the_bank():
    dropped_count, pulses = run_scheduler([make_shot(200, 240, launch_mm=20)], [100] * 100)
    assert (dropped_count, pulses) == (1, [])


SHOT_LISTS = st.lists(
    st.builds(
        lambda start_mm, length_mm: make_shot(start_mm, start_mm + length_mm), st.floats(0, 1500), st.floats(12, 400)
    ),
    max_size=12,
)
SPEED_SEGMENT_LISTS = st.lists(
    st.sampled_from([None, 0, 10, 20, 200, 1000, 3000]).map(lambda speed_mm_s: [speed_mm_s] * 5), max_size=16
)


@given(SHOT_LISTS, SPEED_SEGMENT_LISTS)
def test_pulses_are_ordered_bounded_and_never_on_a_stopped_belt(shots, speed_segments):
    speeds_mm_s = [1000, *itertools.chain(*speed_segments)]
    _, pulses = run_scheduler(shots, speeds_mm_s)
    assert all(0 < off_s - on_s <= 0.25 + 1e-9 for on_s, off_s in pulses)
    assert all(next_on_s - off_s >= VALVE.close_s - 1e-9 for (_, off_s), (next_on_s, _) in itertools.pairwise(pulses))
    stopped_times_s = [
        UPDATE_INTERVAL_S * index + 0.015 for index, speed_mm_s in enumerate(speeds_mm_s) if speed_mm_s in (0, 10)
    ]
    assert not any(on_s < at_s < off_s for on_s, off_s in pulses for at_s in stopped_times_s)


@given(st.lists(st.floats(100, 1200), min_size=1, max_size=4), st.floats(500, 2500), st.integers(1, 7))
def test_every_shot_is_covered_at_constant_speed_for_any_time_step(starts_mm, speed_mm_s, substep_count):
    shots = [make_shot(start_mm, start_mm + 20) for start_mm in starts_mm]
    dropped_count, pulses = run_scheduler(shots, [speed_mm_s] * 100, substep_count)
    _, expected_pulses = run_scheduler(shots, [speed_mm_s] * 100)
    assert dropped_count == 0
    assert pulses == [pytest.approx(pulse) for pulse in expected_pulses]
    for shot in shots:
        start_s = shot.start_mm / speed_mm_s + 1e-9
        end_s = shot.end_mm / speed_mm_s - 1e-9
        assert any(on_s + VALVE.open_s <= start_s and end_s <= off_s + VALVE.close_s for on_s, off_s in pulses)


def test_duty_cycle_limit_drops_and_counts_excess_shots():
    shots = [make_shot(100 + 120 * i, 200 + 120 * i) for i in range(150)]
    dropped_count, pulses = run_scheduler(shots, [1000] * 620, max_duty_cycle=0.3)
    assert 0.3 * 18 < sum(off_s - on_s for on_s, off_s in pulses) < 0.3 * 18 + 1.25
    assert dropped_count == len(shots) - len(pulses) > 0


@given(SHOT_LISTS)
def test_next_edge_occurs_at_the_predicted_time(shots):
    scheduler = ShotScheduler(PulseLimits(0.25, 1))
    scheduler.advance_time(0)
    scheduler.update_schedule(BeltState(0, 3000, 0), shots)
    while (next_edge_s := scheduler.get_next_edge_s()) < 10:
        assert [edge.at_s for edge in scheduler.advance_time(next_edge_s + 1e-9)] == [next_edge_s]
    assert scheduler.advance_time(10) == []
