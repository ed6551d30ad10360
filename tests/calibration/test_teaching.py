"""`spudsort-calibrate teach`, from videos and at a running sorter."""

import json
import os
import shutil
import sys

import pexpect
import pytest
from daemon_harness import SIZE_PX, DaemonProcess, get_belt_image, wait_until, write_site
from fake_inspector import install_fakes, instantiate_fake_model, tint_image
from typer.testing import CliRunner

from spudsort.cli import app as sorter_app
from spudsort.daemon.control_socket import send_command
from spudsort.inference import model
from spudsort.inference.model_files import read_model_bundle
from spudsort.media.video import open_video_writer
from spudsort_calibration.cli import app as calibration_app


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    for name, class_name, frame_count in (("good", "good", 80), ("bad", "rejects", 80), ("short", "rejects", 25)):
        with open_video_writer(directory / f"{name}.avi", 30, SIZE_PX) as write_frame:
            for frame_index in range(frame_count):
                write_frame(tint_image(get_belt_image(frame_index), class_name))
    shutil.copy(directory / "good.avi", directory / "copy.avi")
    write_site(directory / "site.yaml")
    return directory


@pytest.fixture
def run_teaching(video_directory, tmp_path, monkeypatch):
    install_fakes(monkeypatch.setattr)
    monkeypatch.chdir(video_directory)
    base_arguments = ["teach", "--site", "site.yaml", "--good", "good.avi", "--out", str(tmp_path / "taught")]
    return lambda *arguments: CliRunner().invoke(calibration_app, [*base_arguments, *map(str, arguments)])


def test_replay_applies_the_model_taught_from_two_videos(run_teaching, tmp_path, monkeypatch):
    taught_directory = tmp_path / "taught"
    report = json.loads(run_teaching("--bad", "Sprouted=bad.avi", "--json").stdout)
    assert report["better"] is True
    assert (report["before"]["good_lost"]["pct"], report["after"]["good_lost"]["pct"]) == (100, 0)
    monkeypatch.setattr(model, "load_model", lambda directory, _: instantiate_fake_model(read_model_bundle(directory)))
    for video, expected_grade in (("good.avi", "normal"), ("bad.avi", "sprouted")):
        arguments = ["replay", video, "--site", "site.yaml", "--models", str(taught_directory), "--json"]
        tubers = json.loads(CliRunner().invoke(sorter_app, arguments).stdout)["tubers"]
        assert {tuber["grade"] for tuber in tubers} == {expected_grade}

    second_directory = tmp_path / "second"
    second_result = run_teaching("--bad", "bad.avi", "--models", taught_directory, "--out", second_directory)
    assert "no better" in second_result.stdout
    assert read_model_bundle(second_directory).file_contents == read_model_bundle(taught_directory).file_contents


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--bad", "copy.avi"], "is the same video as good.avi"),
        (["--bad", "short.avi"], "Too few tubers in the rejects"),
        (["--bad", "missing.avi"], "no such video"),
        (["--bad", "good=bad.avi"], "cannot be called good"),
        (["--lose-pct", "nan"], "must be from 0.1 to 25%"),
        (["--out", "."], "exists already"),
        (["--variety", "Agria"], "To teach from videos"),
    ],
)
def test_invalid_input_is_reported_and_writes_nothing(run_teaching, tmp_path, arguments, expected_message):
    result = run_teaching(*arguments)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert list(tmp_path.glob("*taught*")) == []


def test_live_teaching_installs_a_model_for_the_variety(tmp_path):
    class_name_path = tmp_path / "crate"  # the daemon's fake camera tints its frames for the class in this file
    class_name_path.write_text("good")
    daemon = DaemonProcess(tmp_path, write_site(tmp_path / "site.yaml", x_mm=2000))
    state_directory = daemon.state_directory

    def get_example_count(class_name):
        return send_command(state_directory, "teach-standing")["crates"][class_name]

    try:
        daemon.wait_for_pulse_start()
        arguments = ["-m", "spudsort_calibration", "teach", "--state", str(state_directory), "--variety", "Agria"]
        child = pexpect.spawn(sys.executable, arguments, cwd=tmp_path, timeout=90, env=os.environ | {"TERM": "dumb"})
        for class_name in ("good", "rejects"):
            child.expect("press Enter")
            class_name_path.write_text(class_name)
            daemon.wait_until_view_is_replaced()  # the objects in view had the previous tint
            edge_count = len(daemon.read_pin_edges())
            child.sendline()
            child.expect("the last has passed")
            wait_until(lambda class_name=class_name: get_example_count(class_name) >= 20, timeout_s=60)
            assert len(daemon.read_pin_edges()) == edge_count
            assert daemon.get_active_pins() == set()
            child.sendline()
        child.expect("Sort with the taught model")
        child.sendline("yes")
        child.expect("installed as agria-")
        child.expect(pexpect.EOF)
        send_command(state_directory, "start-lot", 60, name="North field", variety="Agria")
        assert "* agria-" in daemon.run_command("models", "list").stdout
        assert "* site" in daemon.run_command("models", "rollback").stdout
        assert send_command(state_directory, "status")["state"] in ("paused", "faulted")
        daemon.stop_process()
    finally:
        daemon.process.kill()
        daemon.process.wait()
