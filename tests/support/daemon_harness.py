"""Run the daemon on an endless belt of coloured blocks: in process on an injected clock, or as a subprocess.

Run as a script, this module is the `spudsort` command with `FakeDetector` for the model and that belt for the
emulator, so that a slow computer can process every frame. It uses these files in the working directory:

- `dark`: while the file exists, the frames are underexposed.
- `crate`: if the file exists at startup, the model is teachable. Its text selects the tint of the blocks.
- `fail-sampler`: if the file exists at startup, the sample collector's thread raises an exception.
- `decided`: at exit, the script appends the number of tubers that the sorter graded.
"""

import atexit
import itertools
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing
from functools import cache
from http.client import HTTPConnection
from pathlib import Path

import yaml
from fake_belt import SIZE_PX, Block, FakeBelt, FakeDetector, make_site, run_spudsort
from fake_inspector import get_teachable_model, install_fakes, tint_image

from spudsort import launcher
from spudsort.cameras.base import Frame
from spudsort.cli import app
from spudsort.daemon import devices
from spudsort.daemon.frame_processor import FrameProcessor
from spudsort.daemon.health_monitor import LoopInputs
from spudsort.daemon.model_switcher import ModelSwitcher
from spudsort.daemon.preview_buffer import PreviewBuffer
from spudsort.daemon.recent_tubers import RecentTuberBuffer
from spudsort.daemon.sample_collector import SampleCollector
from spudsort.daemon.settings_resolver import SettingsResolver
from spudsort.daemon.settings_store import SettingsStore
from spudsort.daemon.teaching_session import TeachingSession
from spudsort.emulator.layout import EJECTOR_PINS
from spudsort.faults import FaultRegistry
from spudsort.inference import model as model_module
from spudsort.inference.model import Model
from spudsort.media.video import open_video_writer
from spudsort.records.recorder import Recorder
from spudsort.records.report_queries import read_lots
from spudsort.sorting.sorter import Sorter

FPS = 30
LEAD_IN_FRAME_COUNT = 30
LOOP_FRAME_COUNT = 90
FAKE_MODEL = Model(FakeDetector(), name="colours")


def wait_until(condition, timeout_s=20):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"the condition was not met within timeout_s={timeout_s}"
        time.sleep(0.002)
    return result


@cache
def _render_belt_images():
    belt = FakeBelt([])
    images = []
    for frame_index in range(LEAD_IN_FRAME_COUNT + LOOP_FRAME_COUNT):
        visible_indices = range(max(frame_index // 3 - 7, 0), frame_index // 3 + 1)
        belt.blocks = [Block(-330 - 100 * i, 60 + 120 * (2 * i % 5), is_defective=i % 2 == 0) for i in visible_indices]
        images.append(belt.render_frame(frame_index / FPS))
    return images


def get_belt_image(frame_index):
    """Return an image of a belt that carries ten tubers per second, of which every second one is defective."""
    looped_index = LEAD_IN_FRAME_COUNT + (frame_index - LEAD_IN_FRAME_COUNT) % LOOP_FRAME_COUNT
    return _render_belt_images()[min(frame_index, looped_index)].copy()


class CountingSorter(Sorter):
    """A sorter that appends every tuber that it grades to `graded_tubers`."""

    def __init__(self, site, model):
        super().__init__(site, model)
        self.graded_tubers = []

    def _finalize_tracks(self, tracks):
        tubers, shots = super()._finalize_tracks(tracks)
        self.graded_tubers += tubers
        return tubers, shots


class FakeValveClient:
    """Stores each sent command in `commands`, and delivers the statuses that a test appends to `statuses`."""

    is_ready = True
    fault = None

    def __init__(self):
        self.commands = []
        self.statuses = []

    def send_message(self, command):
        self.commands.append(command)
        return True

    def pop_statuses(self):
        statuses = self.statuses
        self.statuses = []
        return statuses


class InProcessDaemon:
    """The daemon's components without its main loop. `run_for` processes frames on the calling thread."""

    def __init__(self, state_directory, model=FAKE_MODEL, *, is_pinned=False):
        self.database_file = state_directory / "records.sqlite"
        self.valve_client = FakeValveClient()
        self.frame_index = 0
        self.fault_changes = []
        self.sorter = CountingSorter(make_site(), model)
        self.recorder = Recorder(self.database_file, 10)
        faults = FaultRegistry(lambda fault, is_raised: self.fault_changes.append((fault.name, is_raised)))
        self.resolver = SettingsResolver(state_directory, self.sorter, source="camera", is_pinned=is_pinned)
        self.store = SettingsStore(state_directory, self.resolver, self.recorder)
        self.switcher = ModelSwitcher(self.store, self.resolver)
        self.teaching_session = TeachingSession(self.store, self.switcher)
        recent_tubers = RecentTuberBuffer(0)
        self.frame_processor = FrameProcessor(
            self.sorter,
            self.valve_client,
            self.recorder,
            faults,
            now_s=0,
            divert_result=self.teaching_session.collect_examples,
            recent_tubers=recent_tubers,
        )
        self.stats = self.frame_processor.stats
        self.preview_buffer = PreviewBuffer(self.sorter)
        self.sample_collector = SampleCollector(self.sorter, self.store, recent_tubers, state_directory / "samples")

    def run_for(self, duration_s, transform_frame=lambda image: image, **input_overrides):
        """Process `duration_s` of frames, and return the tubers that changed.

        `transform_frame` returns the image to process, or None to drop it. `input_overrides` are `LoopInputs` fields.
        """
        tubers = []
        for _ in range(round(FPS * duration_s)):
            self.frame_index += 1
            at_s = self.frame_index / FPS
            image = transform_frame(get_belt_image(self.frame_index))
            frame = None if image is None else Frame(image, at_s)
            self.store.apply_pending_settings(self.frame_processor.apply_settings)
            input_fields = {"is_paused": self.store.pause_flag.is_paused} | input_overrides
            tubers += self.frame_processor.process_frame(LoopInputs(at_s + 0.01, frame, **input_fields))
            self.preview_buffer.submit_frame(image, time.monotonic(), 0, ran_detection=True)
        return tubers

    def stop_sorting(self):
        self.frame_processor.flush_tubers()
        self.recorder.close()

    @property
    def interlock_state(self):
        """The names of the active faults, then `armed` and `feed_permitted` of the last valve command."""
        command = self.valve_client.commands[-1]
        return [fault.name for fault in self.stats.faults], command.armed, command.feed_permitted

    def read_lot(self, name=None):
        self.recorder.flush()
        return read_lots(self.database_file, name)[-1]


def write_site(path, source="emulator", x_mm=650, speed_mm_s=1000, **sections):
    """Write a site file with its ejectors at `x_mm`. Each of `sections` replaces a top-level section."""
    site = make_site(x_mm, speed_mm_s).model_dump(mode="json", exclude_unset=True, exclude_none=True)
    site["camera"]["source"] = source
    for ejector, pin in zip(site["ejectors"], EJECTOR_PINS, strict=True):
        ejector["pin"] = pin
    path.write_text(yaml.safe_dump(site | sections))
    return path


def write_video(path, belt, duration_s):
    with open_video_writer(path, FPS, SIZE_PX) as write_frame:
        for frame_index in range(round(FPS * duration_s)):
            write_frame(belt.render_frame(frame_index / FPS))
    return path


class DaemonProcess:
    """A dry run of `spudsort run` as a subprocess, with all its files in `working_directory`."""

    def __init__(self, working_directory, site_file, *extra_arguments, port=0, env=None):
        self.state_directory = working_directory / "state"
        self.pin_log = working_directory / "pins.log"
        self.stderr_file = working_directory / "errors.txt"
        self.arguments = ["run", "--site", site_file, "--state", self.state_directory]
        self.arguments += ["--port", port, "--pin-log", self.pin_log, *extra_arguments]
        with self.stderr_file.open("w") as stderr:
            command = [sys.executable, __file__, *map(str, self.arguments)]
            self.process = subprocess.Popen(command, stderr=stderr, cwd=working_directory, env=os.environ | (env or {}))
        url_match = wait_until(lambda: re.search(r"(http://127.0.0.1:(\d+))\n", self.stderr_file.read_text()), 60)
        self.url, self.port = url_match.groups()

    def stop_process(self):
        self.process.terminate()
        assert self.process.wait(20) == 0

    def read_pin_edges(self):
        """Return `(at_s, pin, is_active)` for each line of the pin log."""
        rows = map(str.split, self.pin_log.read_text().splitlines())
        return [(float(at_s), int(pin), level == "1") for at_s, pin, level in rows]

    def get_active_pins(self):
        last_levels = {pin: is_active for _, pin, is_active in self.read_pin_edges()}
        return {pin for pin, is_active in last_levels.items() if is_active}

    def get_valve_pid(self):
        tasks = Path(f"/proc/{self.process.pid}/task").iterdir()
        return next(int(pid) for task in tasks for pid in (task / "children").read_text().split())

    def fetch_url(self, path):
        """Return the status code and the body of a GET request for `path`."""
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=5)) as connection:
            connection.request("GET", path)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def get_tuber_count(self):
        return json.loads(self.fetch_url("/healthz")[1])["tubers"]

    def get_frame_count(self):
        return float(re.search(r"^spudsort_frames_total (.+)$", self.fetch_url("/metrics")[1], re.MULTILINE)[1])

    def wait_until_view_is_replaced(self):
        """Wait until the blocks now in the field of view have left it, which takes 24 frames."""
        start_count = self.get_frame_count()
        wait_until(lambda: self.get_frame_count() > start_count + 24, 60)

    def get_fault_names(self):
        return [fault["name"] for fault in json.loads(self.fetch_url("/healthz")[1])["faults"]]

    def run_command(self, *arguments):
        return run_spudsort(*arguments, "--state", self.state_directory)

    def wait_for_pulse_start(self):
        wait_until(lambda: len(self.read_pin_edges()) > 4)
        edge_count = len(self.read_pin_edges())
        wait_until(lambda: any(is_active for _, _, is_active in self.read_pin_edges()[edge_count:]))

    def suspend_during_pulse(self):
        """Suspend the daemon and its valve process while a valve is open, and return their PIDs.

        If the pulse ends before the suspension, resume both processes and return an empty tuple.
        """
        wait_until(self.get_active_pins)
        pids = self.get_valve_pid(), self.process.pid
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        # A thread that has not yet received the signal can still close the valve.
        wait_until(lambda: all(map(_is_suspended, pids)))
        if self.get_active_pins():
            return pids
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        return ()


def _is_suspended(pid):
    return all("State:\tT" in (task / "status").read_text() for task in Path(f"/proc/{pid}/task").iterdir())


def _iter_belt_frames(_site, origin_s):
    tint_file = Path("crate")
    for frame_index in itertools.count():
        if origin_s + frame_index / FPS > time.monotonic():
            image = get_belt_image(frame_index)
            if Path("dark").exists():
                image //= 24
            if tint_file.exists():
                image = tint_image(image, tint_file.read_text())
            yield Frame(image, frame_index / FPS)


def _create_counting_sorter(site, model):
    def write_graded_count():
        with Path("decided").open("a") as file:
            print(len(sorter.graded_tubers), file=file)

    if site.camera.source == "emulator":
        _render_belt_images()
    sorter = CountingSorter(site, model)
    atexit.register(write_graded_count)
    return sorter


if __name__ == "__main__":
    model_module.load_model = lambda *_: FAKE_MODEL
    devices.iter_emulated_frames = _iter_belt_frames
    launcher.Sorter = _create_counting_sorter
    if Path("crate").exists():
        model_module.load_model = lambda *_: get_teachable_model()
        install_fakes(setattr)
    if Path("fail-sampler").exists():
        SampleCollector.process_pending_frames = lambda _: 1 / 0
    app()
