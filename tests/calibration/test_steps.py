"""Individual wizard steps and subcommands."""

import json
import zipfile
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
import pytest
from fake_belt import SITE_TEXT
from scripted_technician import answer_prompts, compute_max_position_error_mm, spawn_wizard

from spudsort.config.site import CameraConfig
from spudsort.daemon.control_socket import FrameStream, serve_control_socket
from spudsort.media.video import open_video_writer
from spudsort.site_loader import load_site
from spudsort.web.password import read_password_hash, set_password, verify_password
from spudsort_calibration import health_checks
from spudsort_calibration.backends import device_discovery
from spudsort_calibration.backends.base import SceneRequest
from spudsort_calibration.backends.ground_truth import GroundTruth
from spudsort_calibration.backends.simulated import SimulatedBackend
from spudsort_calibration.site_draft import SiteDraft
from spudsort_calibration.steps import STEP_NAMES, geometry

SIMULATION_SITE_PATH = Path("spudsort-practice/site.yaml")
SITE_PATH = Path("site.yaml")


def assert_input_error(result, expected_message):
    """Assert that the command exited with code 2, printed no JSON, and wrote `expected_message` to stderr."""
    assert result.exit_code == 2
    assert "{" not in result.stdout
    assert expected_message in result.stderr


def test_machine_step_accepts_scripted_answers_with_decimal_commas(run_calibration):
    answers = {"width": "60cm", "speed": "1,5", "banks": 2, "bank_name": "Small", "pins": ["9-12", "20 19"]}
    result = run_calibration("machine", "--practice", "--json", polarity="low", guard_pin=5, **answers)
    assert json.loads(result.stdout)["to_do"] == ["picture", "lens", "geometry", "speed", "ejectors"]
    site = SiteDraft(SIMULATION_SITE_PATH, STEP_NAMES).partial_site
    assert (site.belt.width_mm, site.belt.speed_mm_s) == (600, 1500)
    assert [(ejector.pin, ejector.bank, ejector.y_mm) for ejector in site.ejectors[3:5]] == [
        (12, "waste", (450, 600)),
        (20, "small", (0, 300)),
    ]
    assert (site.valves.driver, site.valves.active_low, site.signals.guard_pin) == ("gpiod", True, 5)
    assert not SIMULATION_SITE_PATH.exists()


@pytest.mark.parametrize(
    ("answers", "expected_message"),
    [
        ({"pins": "4-9"}, "high while a Pi boots"),
        ({"pins": "9, 10, 9"}, "uses too"),
        ({"speed": "fast"}, "Type a number, in m/s"),
        ({"sped": 1}, "one of these names"),
    ],
)
def test_invalid_answer_is_reported(run_calibration, answers, expected_message):
    assert_input_error(run_calibration("machine", "--practice", **answers), expected_message)


def test_step_reports_its_missing_prerequisite(run_calibration):
    assert_input_error(run_calibration("ejectors", "--practice"), "spudsort-calibrate machine")


def test_flicker_is_detected_and_not_accepted_by_default(run_calibration, monkeypatch):
    monkeypatch.setattr(GroundTruth, "from_seed", lambda seed: GroundTruth(flicker_depth=0.12))
    run_calibration("machine", "--practice")
    assert_input_error(run_calibration("picture", "--practice", "--json", "--yes"), "with the 50 Hz mains")


def test_lens_step_recovers_the_focal_length_of_the_opencv_samples(run_calibration, external_data):
    result = run_calibration("lens", external_data / "data" / "chessboard", "--chessboard", "9x6", "--json")
    lens = json.loads(result.stdout)
    assert lens["focal_px"] == pytest.approx(535.9, rel=0.015)
    assert lens["rms_px"] < 0.5


def test_lens_step_rejects_photos_without_a_board_or_of_a_single_view(run_calibration):
    squares = np.pad(np.indices((7, 10)).sum(axis=0) % 2, 2, constant_values=1).astype(np.uint8) * 255
    cv2.imwrite("board.png", cv2.resize(squares, (560, 440), interpolation=cv2.INTER_NEAREST))
    assert_input_error(run_calibration("lens", "board.png", "--chessboard", "11x8"), "No board was detected")
    assert_input_error(run_calibration("lens", *["board.png"] * 9, "--chessboard", "9x6"), "Too few different views")


def test_speed_from_a_video_ignores_the_nominal_speed_and_is_saved_only_with_consent(run_calibration, clip):
    site_text = (clip / "site.yaml").read_text().replace("speed_mm_s: 1000", "speed_mm_s: 700")
    SITE_PATH.write_text(site_text)
    arguments = "speed", "--video", clip / "belt.avi", "--site", SITE_PATH, "--json"
    assert json.loads(run_calibration(*arguments).stdout)["speed_mm_s"] == pytest.approx(960, rel=0.005)
    assert SITE_PATH.read_text() == site_text
    assert list(Path().glob("site.yaml.*")) == []
    run_calibration(*arguments, "--yes")
    assert load_site(SITE_PATH).belt.speed_mm_s == pytest.approx(960, rel=0.005)


def test_geometry_is_recalibrated_from_a_video_of_one_pass(run_calibration, monkeypatch):
    ground_truth = GroundTruth(tilt_deg=-15, speed_mm_s=700)
    site_values = ground_truth.site.model_dump(mode="json", exclude_unset=True)
    site_values["geometry"]["points"][0]["px"][0] += 30  # simulates a camera shift
    SITE_PATH.write_text(json.dumps(site_values))
    settings = CameraConfig(exposure_us=1000, gain=1.9)
    with open_video_writer(Path("pass.avi"), 15, ground_truth.site.camera.size_px) as write_frame:
        for frame in islice(SimulatedBackend(ground_truth).capture_frames(settings, SceneRequest.BOARD_PASS), 22):
            write_frame(frame.image)
    arguments = "geometry", "--video", "pass.avi", "--site", SITE_PATH
    result = run_calibration(*arguments, "--yes", keep_timing="yes")
    assert result.exit_code == 0, result.output
    assert compute_max_position_error_mm(load_site(SITE_PATH), ground_truth.site) < 1.5
    assert load_site(SITE_PATH).ejectors == ground_truth.site.ejectors

    assert_input_error(run_calibration(*arguments, "--json", ruler=235), "Check the belt width and the ruler length")
    monkeypatch.setattr(geometry, "find_belt_edges", lambda *_: (None, None))
    assert_input_error(run_calibration(*arguments, "--json"), "--answer sheet-from-edge")


def test_network_access_requires_a_password(run_calibration, tmp_path):
    SITE_PATH.write_text(SITE_TEXT)
    arguments = "page", "--site", SITE_PATH, "--state", tmp_path, "--yes"
    assert_input_error(run_calibration(*arguments, open_page="yes"), "needs a password")
    assert SITE_PATH.read_text() == SITE_TEXT
    set_password(tmp_path, "maris piper")
    run_calibration(*arguments, open_page="yes")
    assert load_site(SITE_PATH).web.host == "0.0.0.0"


def test_password_is_read_from_the_terminal_without_echo(tmp_path):
    SITE_PATH.write_text(SITE_TEXT)
    child = spawn_wizard("page", "--site", SITE_PATH, "--state", tmp_path, cwd=tmp_path)
    answer_by_prompt = {"reach the page": "y", "New password": "maris piper", "Repeat the password": "maris piper"}
    for prompt, answer in answer_by_prompt.items():
        child.expect(prompt)
        child.sendline(answer)
    assert "maris" not in answer_prompts(child, lambda _: "no")
    assert verify_password("maris piper", read_password_hash(tmp_path))
    assert SITE_PATH.read_text() == SITE_TEXT
    assert [path.name.split("-")[0] for path in Path().glob("site.yaml.*")] == ["site.yaml.draft.declined"]


def test_board_checks_report_each_fault(tmp_path, monkeypatch):
    sysfs_files = {
        "module/pinctrl_rp1/parameters/persist_gpio_outputs": "Y",
        "class/thermal/thermal_zone0/temp": "83000",
        "class/hwmon/hwmon1/in0_lcrit_alarm": "1",
    }
    for relative_path, text in sysfs_files.items():
        (tmp_path / "sys" / relative_path).parent.mkdir(parents=True)
        (tmp_path / "sys" / relative_path).write_text(text)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / "gpiochip0").touch(0o600)
    monkeypatch.setattr(health_checks, "ROOT_DIRECTORY", tmp_path)
    expected_results = dict.fromkeys(("strict_gpiod", "groups", "power", "heat"), "fault")
    assert {check.name: check.result for check in health_checks.run_board_checks()} == expected_results


def test_support_bundle_has_frames_and_no_secrets(run_calibration, fake_systemd_directory, tmp_path, monkeypatch):
    class FakeFrameStream(FrameStream):
        def stream_frames(self, write_bytes):
            while True:
                write_bytes(b'{"shape": [8, 8, 3]}\n' + bytes(192))

    monkeypatch.setattr(device_discovery, "list_gpio_chip_labels", lambda: ["pinctrl-rp1"])
    pipeline = "camera:\n  source: gstreamer\n  pipeline: >\n    rtspsrc user-id=ann\n    user-pw=hunter2\n  fps: 25\n"
    SITE_PATH.write_text(SITE_TEXT + pipeline + "# wifi is hunter2\n")
    (fake_systemd_directory / "log").write_text("cannot open rtsp://ann:hunter2@camera/1\nthe belt has stopped")
    set_password(tmp_path, "hunter2hunter2")
    with serve_control_socket(tmp_path, {"status": lambda _: {"state": "sorting", "faults": []}}, FakeFrameStream()):
        assert run_calibration("support", "out.zip", "--site", SITE_PATH, "--state", tmp_path).exit_code == 0
    with zipfile.ZipFile("out.zip") as archive:
        assert {"frame-3.jpg", "health.json"} <= set(archive.namelist())
        contents = b"".join(map(archive.read, archive.namelist()))
    assert b"fps: 25" in contents
    assert b"the belt has stopped" in contents
    assert b"hunter2" not in contents
    assert read_password_hash(tmp_path).encode() not in contents


@pytest.mark.parametrize(("paper_size", "expected_width_pt"), [("a4", b"841.8"), ("Letter", b"792")])
def test_sheet_pdf_has_the_requested_paper_size(run_calibration, paper_size, expected_width_pt):
    run_calibration("sheet", "sheet.pdf", "--paper", paper_size)
    assert b"/MediaBox [ 0 0 " + expected_width_pt in Path("sheet.pdf").read_bytes()
