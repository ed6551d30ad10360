"""Each fault's safe state and recovery, on an injected clock."""

import sqlite3
from contextlib import closing

import cv2
import numpy as np
import pytest
from fake_belt import FakeBelt

from spudsort.daemon.runtime_stats import get_status
from spudsort.hardware.board_sensors import BoardStatus
from spudsort.sorting.fate import Fate
from spudsort.valves.messages import ValveStatus


def blur_upper_half(image):
    image[:340] = cv2.blur(image[:340], (25, 25))
    return image


@pytest.mark.parametrize(
    ("fault_name", "transform_frame"),
    [
        ("camera_lost", lambda image: None),
        ("picture_frozen", lambda image, frozen_image=FakeBelt([]).render_frame(0): frozen_image),  # noqa: B008
        ("too_dark", lambda image: image // 24),
        ("too_dark", np.zeros_like),
        ("lens_fouled", blur_upper_half),
    ],
)
def test_image_fault_disarms_counts_uninspected_tubers_and_clears(harness, fault_name, transform_frame):
    harness.run_for(2, transform_frame)
    normal_count = harness.read_lot().grades["normal"].tuber_count
    harness.run_for(2, transform_frame)
    assert (harness.interlock_state, harness.stats.state) == (([fault_name], False, False), "faulted")
    assert harness.read_lot().grades["normal"].tuber_count == normal_count
    harness.run_for(2)
    assert harness.interlock_state == ([], True, True)
    assert harness.fault_changes == [(fault_name, True), (fault_name, False)]
    lot = harness.read_lot()
    assert lot.uninspected_count >= 15
    assert lot.tuber_count + lot.uninspected_count == pytest.approx(75, abs=12)


def test_covered_lens_is_not_classified_as_a_stopped_belt(harness):
    lens_cover = cv2.resize(
        np.random.default_rng(0).integers(60, 160, (40, 40, 3), np.uint8), (560, 680), interpolation=2
    )
    harness.run_for(2, lambda image: cv2.GaussianBlur(lens_cover, (0, 0), 6) + harness.frame_index % 2)
    assert harness.interlock_state == (["lens_fouled"], False, False)
    harness.run_for(2)
    assert harness.interlock_state == ([], True, True)


def test_pause_sends_no_shots_and_records_no_ejection(harness):
    ejected_count = harness.read_lot().ejected_count
    tubers = harness.run_for(1, is_paused=True)
    assert (harness.interlock_state, harness.stats.state) == (([], False, False), "paused")
    assert any(tuber.verdict.reject for tuber in tubers)
    assert not any(command.shots for command in harness.valve_client.commands[-30:])
    assert harness.read_lot().ejected_count == ejected_count


@pytest.mark.parametrize(
    ("fault_name", "valve_status"),
    [("guard_open", ValveStatus(guard_latched=True)), ("air_lost", ValveStatus(air_lost=True))],
)
def test_interlock_input_disarms_until_it_clears(harness, fault_name, valve_status):
    harness.valve_client.statuses.append(valve_status)
    harness.run_for(0.2)
    assert harness.interlock_state == ([fault_name], False, False)
    harness.valve_client.statuses.append(ValveStatus())
    harness.run_for(0.2)
    assert harness.interlock_state == ([], True, True)


def test_unfired_shots_are_subtracted_from_the_ejected_count(harness):
    initial_lot = harness.read_lot()
    shot_tuber_ids = [shot.tuber_id for command in harness.valve_client.commands for shot in command.shots]
    fired_id, late_id, discarded_id = sorted(set(shot_tuber_ids))[:3]
    harness.valve_client.statuses.append(
        ValveStatus(
            fired_tuber_ids=[fired_id] * shot_tuber_ids.count(fired_id),
            late_tuber_ids=[late_id, late_id],
            discarded_tuber_ids=[discarded_id],
        )
    )
    new_ejection_count = sum(tuber.fate is Fate.EJECTED for tuber in harness.run_for(0.1))
    assert (harness.read_lot().ejected_count, harness.read_lot().late_count) == (
        initial_lot.ejected_count + new_ejection_count - 2,
        1,
    )


def test_repeated_late_shots_hold_the_feed_temporarily(harness):
    harness.valve_client.statuses.append(
        ValveStatus(
            late_tuber_ids=[shot.tuber_id for command in harness.valve_client.commands for shot in command.shots]
        )
    )
    harness.run_for(0.1)
    assert harness.interlock_state == (["late_shots"], True, False)
    harness.run_for(10)
    assert harness.interlock_state == ([], True, True)


def test_thread_failure_holds_the_feed(harness):
    harness.run_for(0.1, thread_failure="the recorder thread raised KeyError")
    assert (harness.interlock_state, harness.stats.state) == ((["thread_failed"], True, False), "faulted")


@pytest.mark.parametrize(
    ("attribute", "fault_name"),
    [("position_error_message", "belt_position_lost"), ("direction_error_message", "belt_reversed")],
)
def test_belt_fault_holds_the_feed_until_it_clears(harness, monkeypatch, attribute, fault_name):
    with monkeypatch.context() as patch:
        patch.setattr(type(harness.sorter), attribute, "detail")
        harness.run_for(0.1)
        assert (harness.interlock_state, harness.stats.state) == (([fault_name], True, False), "faulted")
    harness.run_for(2.2)
    assert harness.interlock_state == ([], True, True)


def test_dead_valves_hold_the_feed_from_a_quarter_of_the_width(harness):
    for dead_count, expected_faults in ((3, []), (4, ["valves_dead"]), (16, ["valves_dead"]), (0, [])):
        for pin in range(16):
            harness.store.mark_valve(pin, is_dead=pin < dead_count)
        harness.run_for(0.1)
        assert harness.interlock_state == (expected_faults, True, not expected_faults)


def test_status_reports_a_pause_during_a_fault(harness):
    harness.valve_client.statuses.append(ValveStatus(air_lost=True))
    harness.run_for(0.1)
    assert get_status(harness.stats)["paused"] is False
    harness.run_for(0.1, is_paused=True)
    assert (harness.stats.state, get_status(harness.stats)["paused"]) == ("faulted", True)


def test_overload_holds_the_feed_and_records_unobserved_travel(harness):
    harness.run_for(3, lambda image: image if harness.frame_index % 14 == 0 else None)
    assert harness.interlock_state == (["overload"], True, False)
    assert harness.read_lot().unseen_mm > 100
    harness.run_for(6)
    assert harness.interlock_state == ([], True, True)


def test_high_cpu_load_reduces_detection_passes(harness):
    harness.run_for(3, busy_s=0.033)
    assert max(tuber.evidence.observation_count for tuber in harness.run_for(1, busy_s=0.033)) <= 2
    assert harness.interlock_state == ([], True, True)


@pytest.mark.parametrize(
    ("fault_name", "input_overrides"),
    [
        ("heat", {"board_status": BoardStatus(temperature_c=82)}),
        ("under_voltage", {"board_status": BoardStatus(temperature_c=50, under_voltage=True)}),
        ("encoder_dead", {"encoder_error": "busy"}),
    ],
)
def test_warning_does_not_stop_sorting(harness, fault_name, input_overrides):
    assert harness.run_for(0.5, **input_overrides)
    assert (harness.interlock_state, harness.stats.state) == (([fault_name], True, True), "sorting")


def test_heat_fault_clears_with_hysteresis(harness):
    for temperature_c, expected_faults in ((79, []), (80, ["heat"]), (77, ["heat"]), (74, [])):
        harness.run_for(0.1, board_status=BoardStatus(temperature_c))
        assert harness.interlock_state[0] == expected_faults


def test_database_write_failure_does_not_stop_sorting_or_lose_totals(harness):
    with closing(sqlite3.connect(harness.database_file)) as blocking_connection:
        blocking_connection.execute("BEGIN IMMEDIATE")
        harness.run_for(1)
        harness.recorder.flush()
        assert harness.run_for(0.5)
        assert harness.interlock_state == (["disk_full"], True, True)
    assert harness.read_lot().tuber_count == harness.stats.tuber_counts.total()
    harness.run_for(0.1)
    assert harness.interlock_state == ([], True, True)
