"""The pause, the guard's latch and the fault reporting of a daemon whose disk, threads or main loop fail."""

import json
import os
import signal
import threading
from contextlib import closing

import pytest
from daemon_harness import wait_until, write_site

from spudsort.daemon import control_socket
from spudsort.daemon.guard_token import GuardToken
from spudsort.errors import InputError
from spudsort.hardware.pins import PinPlan
from spudsort.inference import litert
from spudsort.inference.model import load_model
from spudsort.records.report_queries import read_lots
from spudsort.valves.client import ValveClient
from spudsort.valves.messages import ValveConfig
from spudsort.valves.scheduler import PulseLimits

GUARDED_PLAN = PinPlan("log", (9,), guard=5)
PULSE_LIMITS = PulseLimits(0.25, 0.5)


def test_pause_disarms_in_the_next_frame_while_a_disk_write_is_stalled(harness, start_harness, monkeypatch):
    write_started = threading.Event()
    disk_recovered = threading.Event()
    real_fsync = os.fsync

    def stall_fsync(descriptor):
        write_started.set()
        disk_recovered.wait()
        real_fsync(descriptor)

    monkeypatch.setattr(os, "fsync", stall_fsync)
    saving_thread = threading.Thread(target=lambda: harness.store.mark_valve(3, is_dead=True))
    pausing_thread = threading.Thread(target=lambda: harness.store.set_paused(True))
    try:
        saving_thread.start()
        assert write_started.wait(5)
        pausing_thread.start()
        wait_until(lambda: harness.store.pause_flag.is_paused, 5)
        harness.run_for(1 / 30)
        assert harness.interlock_state == ([], False, False)
    finally:
        disk_recovered.set()
    saving_thread.join()
    pausing_thread.join()
    assert start_harness().store.pause_flag.is_paused


def test_guard_token_is_durably_deleted_before_the_latch_is_released(tmp_path, monkeypatch):
    GuardToken(tmp_path, is_dry_run=False).save_token()
    listings_at_fsync = []
    monkeypatch.setattr(os, "fsync", lambda _: listings_at_fsync.append(list(tmp_path.iterdir())))
    assert GuardToken(tmp_path, is_dry_run=False).consume_token()
    assert listings_at_fsync == [[]]
    assert not GuardToken(tmp_path, is_dry_run=False).consume_token()


def test_reset_in_a_dry_run_does_not_release_the_real_latch(tmp_path):
    GuardToken(tmp_path, is_dry_run=True).save_token()
    assert not GuardToken(tmp_path, is_dry_run=False).consume_token()
    assert GuardToken(tmp_path, is_dry_run=True).consume_token()


def test_reset_is_confirmed_and_recorded_without_the_main_loop():
    events = []
    with closing(
        ValveClient(ValveConfig(GUARDED_PLAN, PULSE_LIMITS), on_guard_reset=lambda: events.append("reset"))
    ) as valves:
        assert valves.guard_latched
        valves.reset_guard()
        assert (valves.guard_latched, events) == (False, ["reset"])
    with pytest.raises(InputError, match="did not confirm"):
        valves.reset_guard()
    assert events == ["reset"]


def test_only_a_clean_stop_keeps_the_latch_released(start_daemon, tmp_path):
    def get_fault_names():
        wait_until(lambda: json.loads(daemon.fetch_url("/healthz")[1])["state"] in ("sorting", "faulted"))
        return daemon.get_fault_names()

    site_file = write_site(tmp_path / "site.yaml", signals={"guard_pin": 5})
    daemon = start_daemon(site_file)
    wait_until(lambda: "guard_open" in daemon.get_fault_names())
    daemon.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: "guard_open" not in daemon.get_fault_names())
    daemon.stop_process()
    assert "Guard reset" in [
        event.description for event in read_lots(daemon.state_directory / "records.sqlite", None)[-1].events
    ]

    daemon = start_daemon(site_file)
    assert "guard_open" not in get_fault_names()
    os.kill(daemon.get_valve_pid(), signal.SIGKILL)
    wait_until(lambda: "guard_open" in daemon.get_fault_names() and "valve_process" not in daemon.get_fault_names())
    status = control_socket.send_command(daemon.state_directory, "pause")
    assert (status["state"], status["paused"]) == ("faulted", True)
    assert "guard_open" not in [
        fault["name"] for fault in control_socket.send_command(daemon.state_directory, "reset")["faults"]
    ]
    daemon.process.kill()
    daemon.process.wait()

    daemon = start_daemon(site_file)
    wait_until(lambda: "guard_open" in daemon.get_fault_names())


def test_failed_thread_raises_a_fault_and_fails_the_health_check(start_daemon, tmp_path):
    (tmp_path / "fail-sampler").touch()
    daemon = start_daemon(write_site(tmp_path / "site.yaml"))
    wait_until(lambda: "thread_failed" in daemon.get_fault_names())
    status_code, body = daemon.fetch_url("/healthz")
    assert (status_code, json.loads(body)["feed_permitted"]) == (503, False)
    assert "samples thread ended with ZeroDivisionError" in body
    assert "Traceback" in daemon.stderr_file.read_text()


def test_commands_reach_a_daemon_that_cannot_create_its_socket_in_the_state_directory(tmp_path, monkeypatch):
    state_directory = tmp_path / "state"
    (state_directory / "control.sock").mkdir(parents=True)  # unlike permission bits, this stops root too
    monkeypatch.setattr(control_socket, "FALLBACK_DIRECTORY", tmp_path)
    with control_socket.serve_control_socket(
        state_directory, {"status": lambda _: {"state": "sorting"}}, control_socket.FrameStream()
    ):
        assert control_socket.send_command(state_directory, "status") == {"state": "sorting"}
        assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("*.sock")] == [0o660]
        with pytest.raises(control_socket.NotRunningError):
            control_socket.send_command(tmp_path, "status")
    with pytest.raises(control_socket.NotRunningError):
        control_socket.send_command(state_directory, "status")


def test_standard_error_stays_connected_while_a_worker_thread_loads_a_model(capfd, monkeypatch):
    def create_interpreter(**options):
        os.write(2, b"logged during the load\n")
        return real_interpreter(**options)

    real_interpreter = litert.Interpreter
    monkeypatch.setattr(litert, "Interpreter", create_interpreter)
    loading_thread = threading.Thread(target=load_model)
    loading_thread.start()
    loading_thread.join()
    assert "logged during the load" in capfd.readouterr().err
