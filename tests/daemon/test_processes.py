"""The whole daemon, as real processes with real signals, on dry runs."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import daemon_harness
import pytest
from daemon_harness import wait_until, write_site, write_video
from fake_belt import SIZE_PX, Block, FakeBelt, run_spudsort
from prometheus_client.parser import text_string_to_metric_families


@pytest.fixture(scope="module")
def slow_belt_arguments(tmp_path_factory):
    """Return a site file and `--video` arguments that give maximum-length pulses, with further shots pending.

    The tubers are large and defective, the belt is slow, and the ejectors are close to the camera.
    """
    directory = tmp_path_factory.mktemp("slow")
    blocks = [Block(-300 - 45 * i, 90 + 140 * (i % 4), is_defective=True, size_mm=110) for i in range(30)]
    video = write_video(directory / "belt.avi", FakeBelt(blocks, lambda at_s: 220 * at_s), 8)
    return write_site(directory / "site.yaml", "v4l2", x_mm=0, speed_mm_s=220), "--video", video


def run_replay(video, site_file):
    command = [sys.executable, daemon_harness.__file__, "replay", video, "--site", site_file, "--json"]
    return json.loads(subprocess.check_output(command))


def assert_pins_deactivate_within_250_ms(daemon, min_inactive_s=0.7):
    signalled_at_s = time.monotonic()
    wait_until(lambda: not daemon.get_active_pins(), 5)
    assert time.monotonic() - signalled_at_s <= 0.25
    time.sleep(max(signalled_at_s + 0.25 - time.monotonic(), 0))
    edge_count = len(daemon.read_pin_edges())
    time.sleep(min_inactive_s)
    assert (len(daemon.read_pin_edges()), daemon.get_active_pins()) == (edge_count, set())


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGSTOP", "SIGTERM", "SIGABRT"])
def test_valves_close_when_the_daemon_is_signalled_during_a_pulse(start_daemon, slow_belt_arguments, signal_name):
    # Raise the pulse limit, so that the limit cannot be what closes the valve.
    site_file = slow_belt_arguments[0].with_name("long.yaml")
    site_file.write_text(slow_belt_arguments[0].read_text() + "valves: {longest_pulse_ms: 1000}\n")
    daemon = start_daemon(site_file, *slow_belt_arguments[1:])
    daemon.wait_for_pulse_start()
    daemon.process.send_signal(getattr(signal, signal_name))
    assert_pins_deactivate_within_250_ms(daemon, 1.2)
    if signal_name == "SIGTERM":
        assert daemon.process.wait(5) == 0


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP])
def test_daemon_deactivates_the_pins_reports_a_fault_and_recovers_when_the_valve_process_fails(
    start_daemon, slow_belt_arguments, signal_number
):
    daemon = start_daemon(*slow_belt_arguments)
    daemon.wait_for_pulse_start()
    os.kill(daemon.get_valve_pid(), signal_number)
    assert_pins_deactivate_within_250_ms(daemon, 0.2)
    assert daemon.get_fault_names() == ["valve_process"]
    assert "the pins have been made safe" in daemon.stderr_file.read_text()
    wait_until(lambda: daemon.fetch_url("/healthz")[0] == 200)


def test_close_valves_needs_no_valid_site_file_after_both_processes_are_killed(
    start_daemon, slow_belt_arguments, tmp_path
):
    daemon = start_daemon(*slow_belt_arguments)
    for pid in wait_until(daemon.suspend_during_pulse):
        os.kill(pid, signal.SIGKILL)
    daemon.process.wait()
    assert daemon.get_active_pins()
    (tmp_path / "broken.yaml").write_text("{{{")
    assert daemon.run_command("close-valves", "--site", tmp_path / "broken.yaml").returncode == 0
    assert not daemon.get_active_pins()


CLOCK_JUMP_SCRIPT = """
import time
real_time = time.time
real_time_ns = time.time_ns
get_offset_s = lambda: (int(time.monotonic() * 3) % 3 - 1) * 200_000
time.time = lambda: real_time() + get_offset_s()
time.time_ns = lambda: real_time_ns() + get_offset_s() * 10**9
"""


def test_dry_run_matches_replay_despite_wall_clock_jumps(start_daemon, tmp_path):
    belt = FakeBelt([Block(-400 - 100 * i, 60 + 120 * (2 * i % 5), is_defective=i % 2 == 0) for i in range(30)])
    site_file = write_site(tmp_path / "site.yaml", "v4l2", x_mm=900)
    video = write_video(tmp_path / "belt.avi", belt, 4.5)
    replay_result = run_replay(video, site_file)
    (tmp_path / "sitecustomize.py").write_text(CLOCK_JUMP_SCRIPT)
    python_path = os.pathsep.join([str(tmp_path), *sys.path])
    daemon = start_daemon(
        site_file, "--video", video, "--result", tmp_path / "result.json", env={"PYTHONPATH": python_path}
    )
    assert daemon.process.wait(30) == 0
    tubers = json.loads((tmp_path / "result.json").read_text())["tubers"]
    assert sorted(tuber["grade"] for tuber in tubers) == sorted(tuber["grade"] for tuber in replay_result["tubers"])
    rising_edges = [(at_s, pin) for at_s, pin, is_active in daemon.read_pin_edges() if is_active]
    assert len(rising_edges) == len(replay_result["pulses"])
    for pulse in replay_result["pulses"]:
        assert any(pin == pulse["pin"] and abs(at_s - pulse["on_s"]) < 0.015 for at_s, pin in rising_edges)
    lots = json.loads(daemon.run_command("report", "--json").stdout)["lots"]
    assert len(lots) > 1
    assert [sum(lot[key] for lot in lots) for key in ("tubers", "ejected")] == [
        30,
        sum(tuber["ejected"] for tuber in tubers),
    ]


def test_systemd_receives_ready_watchdog_and_stopping_notifications(start_daemon, slow_belt_arguments, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(str(tmp_path / "notify"))
        notify_socket.settimeout(10)
        daemon = start_daemon(
            *slow_belt_arguments, env={"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "400000"}
        )
        assert [notify_socket.recv(99) for _ in range(4)] == [b"READY=1", *[b"WATCHDOG=1"] * 3]
        daemon.process.terminate()
        assert b"STOPPING=1" in (notify_socket.recv(99) for _ in range(9))


def test_metrics_record_and_pause_work_and_a_second_daemon_is_rejected(start_daemon, tmp_path):
    site_file = write_site(tmp_path / "site.yaml", signals={"feed_permit_pin": 27})
    daemon = start_daemon(site_file)
    wait_until(lambda: 27 in daemon.get_active_pins())
    samples = {
        sample.name: sample.value
        for family in text_string_to_metric_families(daemon.fetch_url("/metrics")[1])
        for sample in family.samples
    }
    assert samples["spudsort_frames_total"] > 0
    assert samples["spudsort_fault"] == 0

    assert "in use by a running sorter" in run_spudsort(*daemon.arguments).stderr
    pin_log_conflict = run_spudsort("run", "--site", site_file, "--pin-log", daemon.pin_log)
    assert (pin_log_conflict.returncode, "pins.log: is in use" in pin_log_conflict.stderr) == (2, True)

    assert daemon.run_command("record", tmp_path / "recording.avi", "--seconds", 1.5).returncode == 0
    times_s = [float(line.split(",")[0]) for line in (tmp_path / "recording.frames.csv").read_text().split()[1:]]
    replay_result = run_replay(tmp_path / "recording.avi", site_file)
    assert replay_result["frames"] == len(times_s)
    assert replay_result["travel_mm"] == pytest.approx(1000 * times_s[-1], rel=0.05)

    assert json.loads(daemon.run_command("pause", "--json").stdout)["state"] == "paused"
    assert not daemon.get_active_pins()
    daemon.stop_process()
    assert "no sorter is running" in daemon.run_command("status").stderr
    restarted_daemon = start_daemon(site_file)
    wait_until(lambda: "paused" in restarted_daemon.fetch_url("/healthz")[1])
    restarted_daemon.run_command("resume")
    wait_until(lambda: 27 in restarted_daemon.get_active_pins())


def test_daemon_without_camera_or_pins_reports_both_faults_and_pings_the_watchdog(tmp_path):
    camera = {"source": "v4l2", "device": 99, "size_px": SIZE_PX}
    site_file = write_site(tmp_path / "site.yaml", camera=camera, valves={"driver": "gpiod", "chip": "no-such-chip"})
    command = [
        sys.executable,
        "-m",
        "spudsort",
        "run",
        "--site",
        site_file,
        "--port",
        "0",
        "--state",
        tmp_path / "state",
    ]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket:
        notify_socket.bind(str(tmp_path / "notify"))
        notify_socket.settimeout(20)
        daemon = subprocess.Popen(
            command, env=os.environ | {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "400000"}
        )
        try:
            assert [notify_socket.recv(99) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]
            status = json.loads(run_spudsort("status", "--state", tmp_path / "state", "--json").stdout)
            second_daemon_result = run_spudsort("run", "--site", site_file, "--port", 0, "--state", tmp_path / "other")
        finally:
            daemon.kill()
            daemon.wait()
    assert (status["state"], status["feed_permitted"]) == ("faulted", False)
    assert {fault["name"] for fault in status["faults"]} == {"camera_lost", "pins_unavailable"}
    assert (second_daemon_result.returncode, "camera and pins are in use" in second_daemon_result.stderr) == (2, True)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_unit_file_passes_systemd_analyze_verify(tmp_path):
    unit_text = (Path(__file__).parents[2] / "systemd/spudsort.service").read_text()
    (tmp_path / "spudsort.service").write_text(
        unit_text.replace("/opt/spudsort/current/bin", str(Path(sys.executable).parent))
    )
    result = subprocess.run(
        ["systemd-analyze", "verify", tmp_path / "spudsort.service"], capture_output=True, text=True, check=False
    )
    assert result.returncode == 0
    assert "spudsort" not in result.stderr + result.stdout
