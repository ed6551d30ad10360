"""The released state directory, taught model and backup must open with all of their contents."""

import csv
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
from compatibility.harness import (
    BROWN_BGR,
    FIXTURES,
    SITE,
    TAUGHT_MODEL,
    YELLOW_BGR,
    assert_contains,
    assert_released_names,
    read_json,
    render_belt,
    run_command,
    run_json_command,
    write_video,
)


@pytest.fixture(autouse=True)
def utc_time_zone(monkeypatch):
    """Reports give local times, and the expected reports were written in UTC."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


def list_models():
    return {row["name"]: row for row in run_json_command("spudsort models list --state state")["models"]}


def get_active_model():
    (name,) = (name for name, row in list_models().items() if row["chosen"])
    return name


def assert_released_contents():
    """Assert that `state` has the fixture's records, models and variety profile."""
    assert_contains(run_json_command("spudsort report --state state"), read_json(FIXTURES / "report.json"))
    models = list_models()
    assert get_active_model() == "taught"
    assert models["taught"]["varieties"] == {"agria": "crisps"}
    assert models["taught"]["taught"] == read_json(TAUGHT_MODEL / "manifest.json")["taught"]["accuracy"]
    assert set(models) >= {"site", "base", "mobilenetv3-slim", "mobilenetv3-yolov3", "yolo-dense"}
    assert set(models["base"]) >= {"name", "chosen", "about", "varieties", "taught"}


def read_csv_rows(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def test_state_directory_opens(state_directory):
    assert_released_contents()


def test_csv_report_has_the_released_columns_and_rows(state_directory):
    run_command("spudsort report --state state --out report.csv")
    assert Path("report.csv").read_text("utf-8-sig").startswith("lot_number,lot,grower,variety,table,item,tubers,")
    actual_rows = read_csv_rows(Path("report.csv"))
    for expected_row in read_csv_rows(FIXTURES / "report.csv"):
        assert any(expected_row.items() <= row.items() for row in actual_rows), expected_row


def test_html_report_shows_stored_images(state_directory):
    run_command("spudsort report --state state --out report.html --lot", "North field")
    page = Path("report.html").read_text("utf-8")
    assert "Müller" in page
    assert "data:image/jpeg;base64," in page


def test_model_history_rolls_back(state_directory):
    run_command("spudsort models rollback --state state --site", SITE)
    assert get_active_model() == "base"


def test_variety_profile_can_be_removed(state_directory):
    run_command("spudsort models variety Agria --forget --state state --site", SITE)
    assert list_models()["taught"]["varieties"] == {}


def test_stored_pin_record_is_read(state_directory):
    pin_record = state_directory / "pins.json"
    pin_record.write_text(pin_record.read_text().replace("/dev/null", str(Path("pins.log").absolute())))
    run_command("spudsort close-valves --state state")
    assert Path("pins.log").exists()  # the log driver creates this file when it claims the pins


@pytest.mark.parametrize(("model_name", "expected_reasons"), [("base", []), ("taught", ["rot"])])
def test_taught_head_rejects_the_taught_defect(model_name, expected_reasons):
    video = write_video(Path("belt.avi"), render_belt(np.array([YELLOW_BGR, BROWN_BGR])))
    result = run_json_command("spudsort replay --site", SITE, "--models", TAUGHT_MODEL.with_name(model_name), video)
    assert [tuber["reasons"] for tuber in result["tubers"]] == [[], expected_reasons]


def test_backup_restores_and_is_written_again():
    Path("state").mkdir()
    Path("machine").mkdir()
    run_command("spudsort restore --site machine/site.yaml --state state", FIXTURES / "backup.zip")
    assert_released_contents()
    assert Path("state/recipes/crisps.yaml").read_text() == (FIXTURES / "state/recipes/crisps.yaml").read_text()
    result = run_json_command("spudsort check --site machine/site.yaml")
    assert (result["network"], result["recipe"]) == ("threshold", "own-recipe")
    run_command("spudsort backup again.zip --site machine/site.yaml --state state")
    with zipfile.ZipFile("again.zip") as archive:
        assert_released_names("backup_files", archive.namelist())
