"""A daemon starts on the released state directory, and uses the released names in its responses and stored files."""

import json
import re
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from compatibility.harness import (
    FIXTURES,
    SITE,
    TAUGHT_MODEL,
    assert_released_keys,
    assert_released_names,
    read_json,
    run_command,
    run_json_command,
    send_request,
    start_dry_run,
    wait_until,
    write_video,
)
from prometheus_client.parser import text_string_to_metric_families

from spudsort.faults import FaultEffect


def get_health(port):
    return json.loads(send_request(port, "/healthz")[1])


def query_database(state_directory, sql):
    with closing(sqlite3.connect(state_directory / "records.sqlite")) as database:
        return database.execute(sql).fetchall()


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory, belt_image):
    """Resume the released state directory, sort some tubers and stop. Return the daemon's responses and paths."""
    directory = tmp_path_factory.mktemp("dry_run")
    state_directory = shutil.copytree(
        FIXTURES / "state", directory / "state", ignore=shutil.ignore_patterns("samples", "pins.json")
    )
    video = write_video(directory / "belt.avi", belt_image, repeat_count=15)
    outputs = {"directory": directory, "state": state_directory}
    site_file = directory / "site.yaml"
    spare_ejector = "  - {pin: 16, x_mm: 550, y_mm: [0, 256], bank: small}\n"  # replaces the dead valve on pin 11
    site_file.write_text(SITE.read_text().replace("signals:", f"{spare_ejector}signals:"))
    options = ["--site", site_file, "--pin-log", directory / "pins.log", "--result", directory / "out.json"]
    with start_dry_run(state_directory, video, *options) as port:
        outputs["initial_state"] = wait_until(lambda: {get_health(port)["state"]} & {"paused", "sorting"}).pop()
        outputs["wrong_password_status"] = send_request(port, "/metrics", password="incorrect")[0]
        outputs["resume"] = run_json_command("spudsort resume --state", state_directory)
        wait_until(lambda: get_health(port)["state"] == "sorting")
        run_command("spudsort record --seconds 0.2 --state", state_directory, directory / "recording.avi")
        wait_until(lambda: get_health(port)["tubers"] >= 3 and any(state_directory.glob("samples/*.zip")))
        outputs["metrics"] = list(text_string_to_metric_families(send_request(port, "/metrics")[1]))
        for command in ("status", "reset", "pause"):
            outputs[command] = run_json_command(f"spudsort {command} --state", state_directory)
    return outputs


def test_pause_password_and_dead_valve_are_restored(dry_run):
    assert dry_run["initial_state"] == "paused"
    assert dry_run["wrong_password_status"] == 401
    (dead_valves,) = (family for family in dry_run["metrics"] if family.name == "spudsort_dead_valves")
    assert dead_valves.samples[0].value == 1


def test_open_lot_continues_with_its_model_recipe_and_sensitivity(dry_run):
    released_lots = read_json(FIXTURES / "report.json")["lots"]
    (released_lot,) = (lot for lot in released_lots if lot["name"] == "South field")
    (lot,) = run_json_command("spudsort report --lot", "South field", "--state", dry_run["state"])["lots"]
    assert lot["tubers"] >= released_lot["tubers"] + 3
    tuber_counts = [
        sum(
            usage["tubers"]
            for usage in report["in_force"]
            if usage["model"].startswith("taught") and (usage["recipe"], usage["adjusted"]) == ("crisps", {"rot": 70})
        )
        for report in (released_lot, lot)
    ]
    assert tuber_counts[1] - tuber_counts[0] == lot["tubers"] - released_lot["tubers"]


@pytest.mark.parametrize("command", ["status", "pause", "resume", "reset"])
def test_control_command_keys(dry_run, command):
    assert set(dry_run[command]) >= {"state", "faults", "feed_permitted", "speed_mm_s", "tubers", "uninspected"}


def test_metric_names_and_labels(dry_run):
    series = [
        f"{family.type} {sample.name}{''.join(f' {label}={value}' for label, value in sample.labels.items())}"
        for family in dry_run["metrics"]
        for sample in family.samples
        if sample.name.startswith("spudsort_") and "temperature" not in sample.name  # needs a thermal zone
    ]
    assert_released_names("metrics", series)


def test_written_files(dry_run):
    directory = dry_run["directory"]
    assert_released_keys("run_result", read_json(directory / "out.json"))
    assert_released_keys("pins", read_json(next(dry_run["state"].glob("pins*.json"))))
    assert (directory / "recording.frames.csv").read_text().startswith("exposed_at_s,encoder_count\n0.000000,")
    assert re.fullmatch(r"(-?\d+\.\d+ \d+ [01]\n)+", (directory / "pins.log").read_text())
    with zipfile.ZipFile(next(dry_run["state"].glob("samples/*.zip"))) as sample:
        assert "frame.jpg" in sample.namelist()
        assert_released_keys("sample_facts", json.loads(sample.read("facts.json")))


def test_database_columns_and_stored_values(dry_run):
    state_directory = dry_run["state"]
    columns = query_database(
        state_directory, "SELECT t.name || '.' || c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    )
    assert_released_names("database_columns", (name for (name,) in columns))
    rows = query_database(state_directory, "SELECT evidence, fate FROM tubers ORDER BY id DESC LIMIT 3")
    assert_released_keys("evidence", [json.loads(evidence) for evidence, _ in rows])
    assert {outcome for _, outcome in rows} <= {"passed", "ejected", "late", "unreached", "unfired"}


def test_fault_is_reported_with_its_name_effect_and_state(belt_image):
    video = write_video(Path("dark.avi"), belt_image // 20, repeat_count=10)
    with start_dry_run(Path("state"), video, "--models", TAUGHT_MODEL) as port:
        fault = wait_until(lambda: [fault for fault in get_health(port)["faults"] if fault["name"] == "too_dark"])[0]
        status, text = send_request(port, "/healthz")
    assert (status, json.loads(text)["state"]) == (503, "faulted")
    assert set(fault) >= {"name", "detail", "remedy", "effect"}
    assert fault["effect"] == "stop"


def test_effect_names():
    assert {effect.name.lower() for effect in FaultEffect} >= {"warn", "hold_feed", "stop"}


def test_frame_times_file_is_read(belt_video):
    video = Path(shutil.copy(belt_video, "belt.avi"))
    command = ["spudsort replay --site", SITE, "--models", TAUGHT_MODEL, video]
    baseline = run_json_command(*command)
    rows = "".join(f"{index / 10},\n" for index in range(baseline["frames"]))
    Path("belt.frames.csv").write_text(f"exposed_at_s,encoder_count\n{rows}")
    last_time_s = run_json_command(*command)["tubers"][-1]["t_s"]
    assert last_time_s == pytest.approx(1.5 * baseline["tubers"][-1]["t_s"], rel=0.2)
