"""Released keys of `--json` output, and of the files that the same commands write, must remain."""

import csv
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from compatibility.harness import (
    SITE,
    TAUGHT_MODEL,
    assert_released_keys,
    assert_released_names,
    read_json,
    run_command,
    run_json_command,
    slow,
    write_teaching_videos,
)

BASE_MODEL = TAUGHT_MODEL.with_name("base")


@pytest.fixture
def fake_systemd(tmp_path, monkeypatch):
    """Replace systemd's programs, so that no test reads a real service."""
    for name in ("systemctl", "journalctl"):
        (tmp_path / name).write_text("#!/bin/sh\necho LoadState=loaded\necho ActiveState=inactive\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")


def test_replay(belt_video):
    result = run_json_command("spudsort replay --site", SITE, "--models", BASE_MODEL, belt_video)
    assert_released_keys("replay", result)
    verdicts = sorted((tuber["grade"], tuber["reasons"], tuber["bank"]) for tuber in result["tubers"])
    assert verdicts == [("blemished", ["greening"], "waste")] * 2 + [("normal", [], None)] * 4


def test_grade(belt_image):
    cv2.imwrite("photo.png", belt_image[:, -850:-400])
    assert_released_keys("grade", run_json_command("spudsort grade photo.png --annotate out --models", BASE_MODEL))
    assert Path("out/photo.graded.jpg").is_file()


def test_check():
    assert_released_keys("check", run_json_command("spudsort check --site", SITE, "--models", BASE_MODEL))


def test_demo():
    result = run_json_command("spudsort demo --tubers 1 --models", BASE_MODEL)
    assert_released_keys("demo", result)
    assert result["source"] == "drawn"
    assert Path("spudsort-demo.jpg").is_file()


def test_bench_on_video(belt_video):
    result = run_json_command("spudsort bench --threads 1 --video", belt_video, "--site", SITE, "--models", BASE_MODEL)
    assert_released_keys("bench_video", result)


@slow
def test_bench_on_emulator():
    result = run_json_command("spudsort bench --threads 1 --rate 10 --seconds 0.3 --models", BASE_MODEL)
    assert_released_keys("bench_emulator", result)


def test_export(state_directory):
    counts = run_json_command("spudsort export out --state state")
    assert_released_keys("export", counts)
    assert (counts["corrected"], counts["damaged"]) == (1, 0)
    assert_released_keys("export_coco", read_json(Path("out/frames/annotations/instances_default.json")))
    assert_released_keys("export_label_studio", read_json(Path("out/label-studio/tasks.json")))
    for name in ("frames/tubers.csv", "crops.csv"):
        text = Path("out", name).read_text("utf-8-sig")
        assert text.startswith("file,tuber,lot,lot_key,variety,class,labelled_by,why,at,model,source")
    crops = csv.DictReader(Path("out/crops.csv").read_text("utf-8-sig").splitlines())
    (corrected,) = (row for row in crops if row["labelled_by"] == "operator")
    assert (corrected["class"], corrected["why"], corrected["variety"]) == ("rot", "wrong", "Agria")


def test_teach():
    result = run_json_command("spudsort-calibrate teach --out out --models", BASE_MODEL, *write_teaching_videos(Path()))
    assert_released_keys("teach", result)
    assert_released_keys("taught_manifest", read_json(Path("out/manifest.json")))
    with np.load("out/taught.npz") as arrays:
        assert set(arrays) >= {"centre", "scale", "examples", "votes", "mix", "ceilings"}


def test_health_and_support(fake_systemd, state_directory):
    checks = run_json_command("spudsort-calibrate health --state state --site missing.yaml", expected_status=2)
    assert_released_keys("health", checks)
    assert "fault" in {check["result"] for check in checks}
    run_command("spudsort-calibrate support support.zip --state state --site missing.yaml")
    with zipfile.ZipFile("support.zip") as archive:
        assert_released_names("support_files", archive.namelist())


def test_calibration_machine_step():
    assert_released_keys("calibrate_machine", run_json_command("spudsort-calibrate machine --practice"))


@slow
def test_all_calibration_steps():
    result = run_json_command("spudsort-calibrate --practice --yes --answer go-ahead=yes")
    assert_released_keys("calibrate", result)
    assert (result["saved"], result["to_do"]) == (True, [])
