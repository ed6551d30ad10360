"""The daemon's `FrameProcessor` and `ReplayRunner` give the same tubers and faults for the same frames."""

from contextlib import closing
from dataclasses import replace

import cv2
import pytest
from daemon_harness import FAKE_MODEL, get_belt_image
from fake_belt import make_site

from spudsort.cameras.base import Frame
from spudsort.daemon.frame_processor import FrameProcessor
from spudsort.daemon.health_monitor import LoopInputs
from spudsort.faults import FaultRegistry
from spudsort.records.recorder import Recorder
from spudsort.replay_runner import ReplayRunner
from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import Sorter
from spudsort.valves.messages import ValveStatus
from spudsort.valves.scheduler import ShotScheduler

FPS = 30
FRAME_COUNT = 150
DISTURBED_FRAMES = range(50, 105)


class InProcessValveClient:
    """A valve client that runs the scheduler in process. Each command arrives `camera.latency_ms` after its frame."""

    is_ready = True
    fault = None

    def __init__(self, site):
        self._scheduler = ShotScheduler(site.valves.limits)
        self._latency_s = site.camera.latency_ms / 1000
        self._statuses = []

    def send_message(self, command):
        self.advance_scheduler(command.belt.at_s)
        if not command.armed:
            self._statuses.append(
                ValveStatus(discarded_tuber_ids=[shot.tuber_id for shot in self._scheduler.close_all_valves()[1]])
            )
        self._scheduler.update_schedule(command.belt, command.shots)
        return True

    def advance_scheduler(self, exposed_at_s):
        self._scheduler.advance_time(exposed_at_s + self._latency_s)
        fired_tuber_ids = [shot.tuber_id for shot in self._scheduler.pop_started_shots()]
        dropped_tuber_ids = [shot.tuber_id for shot in self._scheduler.pop_dropped_shots()]
        self._statuses.append(ValveStatus(fired_tuber_ids=fired_tuber_ids, late_tuber_ids=dropped_tuber_ids))

    def pop_statuses(self):
        statuses = self._statuses
        self._statuses = []
        return statuses


def generate_frames(transform):
    """Yield each frame's time and image, with `transform` applied to DISTURBED_FRAMES. None is a missing frame."""
    for index in range(FRAME_COUNT):
        yield index / FPS, transform(index) if index in DISTURBED_FRAMES else get_belt_image(index)


def run_frame_processor(site, transform, directory):
    fault_names = []
    tubers = []
    valve_client = InProcessValveClient(site)
    faults = FaultRegistry(lambda fault, is_raised: fault_names.extend([fault.name] * is_raised))
    with closing(Recorder(directory / "records.sqlite", 10)) as recorder:
        frame_processor = FrameProcessor(Sorter(site, FAKE_MODEL), valve_client, recorder, faults, 0)
        for at_s, image in generate_frames(transform):
            tubers += frame_processor.process_frame(LoopInputs(at_s, None if image is None else Frame(image, at_s)))
        valve_client.advance_scheduler(FRAME_COUNT / FPS)
        tubers += frame_processor.flush_tubers()
    return list({tuber.tuber_id: tuber for tuber in tubers}.values()), fault_names


def run_replay(site, transform):
    runner = ReplayRunner(site, FAKE_MODEL)
    for at_s, image in generate_frames(transform):
        if image is not None:
            runner.process_frame(image, at_s)
    runner.finish_replay()
    return runner


def get_outcomes(tubers):
    return [(tuber.tuber_id, tuber.verdict.grade, tuber.fate) for tuber in tubers]


def blur_upper_half(index):
    image = get_belt_image(index)
    image[:340] = cv2.blur(image[:340], (25, 25))
    return image


@pytest.mark.parametrize(
    ("transform", "expected_faults"),
    [
        pytest.param(lambda index: get_belt_image(index - index % 2), [], id="duplicated"),
        pytest.param(lambda _: get_belt_image(DISTURBED_FRAMES.start), ["picture_frozen"], id="frozen"),
        pytest.param(lambda index: get_belt_image(index) // 24, ["too_dark"], id="dark"),
        pytest.param(blur_upper_half, ["lens_fouled"], id="obstructed"),
        pytest.param(lambda _: None, ["camera_lost"], id="missing"),
    ],
)
def test_image_faults_and_outcomes_agree(tmp_path, transform, expected_faults):
    tubers, fault_names = run_frame_processor(make_site(), transform, tmp_path)
    runner = run_replay(make_site(), transform)
    assert [fault.name for fault in runner.faults] == fault_names
    assert set(expected_faults) <= set(fault_names)
    assert bool(fault_names) == bool(expected_faults)
    assert get_outcomes(runner.tubers) == get_outcomes(tubers)
    assert runner.ejected_count > 3


def test_tuber_with_one_of_two_shots_dropped_is_late_in_both(tmp_path, monkeypatch):
    real_update_schedule = ShotScheduler.update_schedule

    def update_with_overdue_shots(scheduler, belt, shots=()):
        """Make the shots of pin 8 overdue. The tubers at y = 300 mm need pins 7 and 8."""
        real_update_schedule(
            scheduler, belt, [replace(shot, latest_mm=-1) if shot.valve.pin == 8 else shot for shot in shots]
        )

    monkeypatch.setattr(ShotScheduler, "update_schedule", update_with_overdue_shots)
    tubers, _ = run_frame_processor(make_site(), get_belt_image, tmp_path)
    runner = run_replay(make_site(), get_belt_image)
    late_tubers = [tuber for tuber in runner.tubers if tuber.fate is Fate.LATE]
    assert {round(tuber.motion.y_mm, -1) for tuber in late_tubers} == {300}
    assert {7, 8} & {pulse.pin for pulse in runner.pulses} == {7}
    assert get_outcomes(runner.tubers) == get_outcomes(tubers)
