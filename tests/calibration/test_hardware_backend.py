"""The steps that use hardware, tested with the real valve process, the logging pin driver and a fake systemd."""

import signal
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pexpect
import pytest
from fake_belt import SITE_TEXT
from scripted_technician import answer_prompts

from spudsort import state_directory
from spudsort.cameras.base import CameraError, Frame
from spudsort.config.site import CameraConfig, SignalsConfig
from spudsort.errors import InputError
from spudsort_calibration.backends import device_discovery, hardware
from spudsort_calibration.backends.base import SceneRequest
from spudsort_calibration.backends.ground_truth import GroundTruth
from spudsort_calibration.backends.simulated import SimulatedBackend
from spudsort_calibration.prompter import Prompter
from spudsort_calibration.valve_trigger import ValveTrigger

LOGGED_PINS_SCRIPT = """
import dataclasses, os
from spudsort import state_directory
from spudsort_calibration import cli, valve_trigger
from spudsort_calibration.backends import hardware

state_directory.HARDWARE_LOCK_ADDRESS += f"-test-{os.getpid()}"
valve_trigger.WIRING_PULSE_S = 1.5
build_pin_plan = hardware.build_pin_plan
log_path = os.path.abspath("pins.log")
hardware.build_pin_plan = lambda site: dataclasses.replace(build_pin_plan(site), driver="log", log=log_path)
cli.app(["ejectors", "--site", "site.yaml"])
"""
LONG_PULSE_SITE_TEXT = SITE_TEXT + "valves: {longest_pulse_ms: 2000}\n"


@pytest.fixture
def site_path(tmp_path):
    (tmp_path / "site.yaml").write_text(LONG_PULSE_SITE_TEXT)
    return tmp_path / "site.yaml"


def wait_for_pin_edges(edge_count, timeout_s=20):
    """Wait until pins.log has `edge_count` rows, and return each row's time and its [pin, level]."""
    log_path = Path("pins.log")
    deadline_s = time.monotonic() + timeout_s
    while True:
        rows = log_path.read_text().splitlines() if log_path.exists() else []
        if len(rows) >= edge_count or time.monotonic() >= deadline_s:
            return [(float(row.split()[0]), row.split()[1:]) for row in rows]
        time.sleep(0.01)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL])
def test_signal_closes_an_open_valve_and_preserves_the_site_file(site_path, fake_systemd_directory, signal_number):
    (fake_systemd_directory / "active_state").write_text("active")
    child = pexpect.spawn(sys.executable, ["-c", LOGGED_PINS_SCRIPT], encoding="utf-8", timeout=60)
    answer_prompts(child, lambda _: "", until="May the valves fire")
    assert not Path("pins.log").exists()
    child.sendline("yes")
    wait_for_pin_edges(1)
    child.kill(signal_number)
    output = answer_prompts(child, lambda _: "")
    (opened_s, rising_edge), (closed_s, falling_edge) = wait_for_pin_edges(2)
    assert (rising_edge, falling_edge) == (["9", "1"], ["9", "0"])
    assert closed_s - opened_s < 1.2
    assert site_path.read_text() == LONG_PULSE_SITE_TEXT
    assert (fake_systemd_directory / "commands").read_text() == "stop\n"
    if signal_number != signal.SIGKILL:
        assert child.exitstatus == 130
        assert "The sorter remains stopped" in output


def test_yes_flag_does_not_authorize_firing(site_path, run_calibration, monkeypatch):
    monkeypatch.setattr(hardware.HardwareBackend, "open_valves", lambda *_: pytest.fail("pins were claimed"))
    result = run_calibration("ejectors", "--site", site_path, "--yes")
    assert result.exit_code == 2
    assert "Nothing was fired" in result.stderr


def test_service_is_not_stopped_without_consent(site_path, fake_systemd_directory, run_calibration):
    (fake_systemd_directory / "active_state").write_text("activating")
    result = run_calibration("ejectors", "--site", site_path, go_ahead="yes")
    assert result.exit_code == 2
    assert "Stop the sorter" in result.stderr
    assert (fake_systemd_directory / "commands").read_text() == ""


def test_step_fails_while_another_process_holds_the_hardware_lock(site_path, run_calibration):
    with state_directory.lock_hardware():
        result = run_calibration("ejectors", "--site", site_path, "--yes", go_ahead="yes")
    assert result.exit_code == 2
    assert "in use by a running sorter" in result.stderr


def test_service_is_restarted_after_a_step(site_path, fake_systemd_directory, run_calibration, monkeypatch):
    (fake_systemd_directory / "active_state").write_text("active")
    monkeypatch.setattr("spudsort_calibration.steps.belt_speed.run_step", lambda context: {})
    assert run_calibration("speed", "--site", site_path, "--yes").exit_code == 0
    assert (fake_systemd_directory / "commands").read_text() == "stop\nstart\n"


def test_option_before_the_subcommand_is_rejected(site_path, run_calibration):
    result = run_calibration("--practice", "ejectors", "--site", site_path)
    assert result.exit_code == 2
    assert "after the command" in result.stderr


def test_simulation_rejects_the_site_file_of_a_real_machine(site_path, run_calibration):
    result = run_calibration("--practice", "--site", site_path, "--yes")
    assert result.exit_code == 2
    assert "describes a real machine" in result.stderr


def test_camera_is_reopened_for_new_settings_and_its_error_is_reported(monkeypatch):
    class FakeCamera:
        def __init__(self, settings):
            if settings.device:
                raise CameraError("unplugged")
            self._level = settings.exposure_us

        def read(self):
            time.sleep(0.01)
            return Frame(np.full((64, 64, 3), self._level, np.uint8), time.monotonic())

        def close(self):
            pass

    monkeypatch.setattr(hardware, "open_camera", FakeCamera)
    with closing(hardware.HardwareBackend()) as backend:
        for level in (50, 200):
            settings = CameraConfig(size_px=(64, 64), exposure_us=level)
            assert next(backend.capture_frames(settings, SceneRequest.PAPER)).image.max() == level
        with pytest.raises(InputError, match="unplugged"):
            next(backend.capture_frames(CameraConfig(size_px=(64, 64), device=1), SceneRequest.PAPER))


def test_firing_needs_new_authorization_after_the_guard_was_open():
    backend = SimulatedBackend(GroundTruth())
    site = GroundTruth().site.model_copy(update={"signals": SignalsConfig(guard_pin=5)})
    context = SimpleNamespace(backend=backend, prompter=Prompter(["go-ahead=no", "go-ahead=yes"]))
    with backend.open_valves(site) as valves:
        trigger = ValveTrigger(context, valves)
        valves.is_closed = lambda pin: False
        with pytest.raises(InputError, match="guard was open"):
            trigger.fire_pulse(9)
        valves.is_closed = lambda pin: True
        with pytest.raises(InputError, match="Nothing was fired"):
            trigger.fire_pulse(9)
        assert valves.pop_air_pulses() == []
        trigger.fire_pulse(9)
        assert [ejector.pin for ejector, _, _ in valves.pop_air_pulses()] == [9]


def test_discovery_lists_usb_and_jetson_cameras_and_skips_other_video_nodes(tmp_path, monkeypatch):
    nodes = {
        "video0": ("usb1", "C920", 0),
        "video1": ("usb1", "C920", 1),
        "video2": ("csi", "vi-output, imx296", 0),
        "video20": ("isp", "pispbe", 0),
    }
    for node, (bus, name, index) in nodes.items():
        node_directory = tmp_path / bus / node
        node_directory.mkdir(parents=True)
        (node_directory / "name").write_text(name)
        (node_directory / "index").write_text(str(index))
        (tmp_path / node).symlink_to(node_directory)
    monkeypatch.setattr(device_discovery, "VIDEO_DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(device_discovery, "_list_pi_cameras", list)
    monkeypatch.setattr(device_discovery, "_probe_size_px", lambda device: (1280, 720))
    cameras = device_discovery.list_cameras()
    assert [(camera.source, camera.device) for camera in cameras] == [("v4l2", 0), ("gstreamer", 0)]
