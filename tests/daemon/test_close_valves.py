"""`spudsort close-valves`: which pins it drives, to which level, and what it reports."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest
from daemon_harness import write_site
from fake_belt import SITE_TEXT
from typer.testing import CliRunner

from spudsort.cli import app
from spudsort.emulator.layout import EJECTOR_PINS
from spudsort.hardware import gpiod_pins
from spudsort.hardware.pins import PinPlan
from spudsort.valves.failsafe import PinRecord, save_pin_record

CLOSED_MESSAGE = "The valves are closed"
ACTIVE_HIGH_PLAN = PinPlan("gpiod", tuple(EJECTOR_PINS))
HIGH = 1
LOW = 0


@pytest.fixture
def driven_levels(monkeypatch):
    """Every (pin, electrical level) that is driven on a fake GPIO chip."""
    levels = set()

    def claim_pins(plan, _chip):
        levels.update((pin, HIGH if plan.active_low else LOW) for pin in plan.outputs)
        return SimpleNamespace(close=lambda: None)

    monkeypatch.setattr(gpiod_pins, "find_chip", lambda label: label)
    monkeypatch.setattr(gpiod_pins, "GpiodPins", claim_pins)
    return levels


def close_valves(state_directory, *options):
    return CliRunner().invoke(app, ["close-valves", "--state", str(state_directory), *map(str, options)])


def write_gpio_site(directory, **valves):
    return write_site(directory / "site.yaml", "v4l2", valves={"driver": "gpiod"} | valves)


@pytest.mark.parametrize("passes_site_option", [True, False])
@pytest.mark.parametrize(
    ("recorded_active_low", "valves", "expected_level"),
    [
        (False, {"active_low": True}, HIGH),
        (True, {"active_low": False}, LOW),
        (True, {}, LOW),
        (False, {"active_low": True, "driver": "gpiozero"}, HIGH),  # an invalid site that sets the polarity
        (True, {"actve_low": True}, HIGH),  # an invalid site that does not set the polarity
    ],
)
def test_only_the_current_inactive_level_is_driven(
    tmp_path, driven_levels, recorded_active_low, valves, expected_level, passes_site_option
):
    site_file = write_gpio_site(tmp_path, **valves)
    plan = replace(ACTIVE_HIGH_PLAN, active_low=recorded_active_low)
    save_pin_record(PinRecord(plan, None if passes_site_option else site_file), tmp_path)
    result = close_valves(tmp_path, *(["--site", site_file] if passes_site_option else []))
    assert driven_levels == {(pin, expected_level) for pin in EJECTOR_PINS}
    assert (result.exit_code, CLOSED_MESSAGE in result.output) == (0, True)


@pytest.mark.parametrize("spelling", ["Active Low: TRUE", "active-low:\ttrue", 'active_low: "true"'])
def test_polarity_is_recognized_in_any_accepted_spelling(tmp_path, driven_levels, spelling):
    site_file = tmp_path / "site.yaml"
    site_file.write_text(f"{SITE_TEXT}Valves:\n  driver: gpiod\n  {spelling}\n")
    save_pin_record(PinRecord(PinPlan("gpiod", (9, 11)), site_file), tmp_path)
    assert close_valves(tmp_path).exit_code == 0
    assert driven_levels == {(9, HIGH), (11, HIGH)}


@pytest.mark.parametrize(("active_low", "expected_levels", "exit_code"), [(False, {LOW}, 0), (True, set(), 2)])
def test_pin_removed_from_the_site_is_driven_only_if_the_polarity_is_unchanged(
    tmp_path, driven_levels, active_low, expected_levels, exit_code
):
    save_pin_record(PinRecord(replace(ACTIVE_HIGH_PLAN, feed_permit=27)), tmp_path)
    result = close_valves(tmp_path, "--site", write_gpio_site(tmp_path, active_low=active_low))
    assert {level for pin, level in driven_levels if pin == 27} == expected_levels
    assert {(pin, int(active_low)) for pin in EJECTOR_PINS} <= driven_levels
    assert (result.exit_code, CLOSED_MESSAGE in result.output) == (exit_code, exit_code == 0)


def test_former_output_that_is_now_an_input_is_not_driven(tmp_path, driven_levels):
    save_pin_record(PinRecord(replace(ACTIVE_HIGH_PLAN, heartbeat=27)), tmp_path)
    close_valves(tmp_path, "--site", write_site(tmp_path / "site.yaml", "v4l2", signals={"guard_pin": 27}))
    assert driven_levels == {(pin, LOW) for pin in EJECTOR_PINS}


def test_dry_run_does_not_replace_the_gpio_record(tmp_path, driven_levels):
    save_pin_record(PinRecord(ACTIVE_HIGH_PLAN), tmp_path)
    save_pin_record(PinRecord(PinPlan("log", (1, 2), active_low=True)), tmp_path)
    assert CLOSED_MESSAGE in close_valves(tmp_path).output
    assert driven_levels == {(pin, LOW) for pin in EJECTOR_PINS}


@pytest.mark.parametrize(
    "record",
    [
        {"driver": "log", "valves": list(EJECTOR_PINS), "active_low": False},
        {"driver": "gpiod", "valves": list(EJECTOR_PINS)},
        {"driver": "gpiod", "valves": [], "active_low": False},
        {"driver": "gpiod", "valves": 9, "active_low": False},
        [],
    ],
)
def test_record_without_real_pins_is_not_reported_as_closed(tmp_path, driven_levels, record):
    (tmp_path / "pins.json").write_text(json.dumps(record))
    assert "none has been driven" in close_valves(tmp_path).output
    assert not driven_levels
    assert CLOSED_MESSAGE in close_valves(tmp_path, "--site", write_gpio_site(tmp_path)).output
    assert driven_levels == {(pin, LOW) for pin in EJECTOR_PINS}


def test_missing_chip_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(gpiod_pins, "DEVICE_DIRECTORY", tmp_path)
    save_pin_record(PinRecord(ACTIVE_HIGH_PLAN), tmp_path)
    result = close_valves(tmp_path)
    assert (result.exit_code, CLOSED_MESSAGE in result.output) == (2, False)
