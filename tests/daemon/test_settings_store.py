"""The operator's changes: when they take effect, which persist across a restart, and which are rejected."""

import json
import sqlite3
from contextlib import closing

import pytest

from spudsort.errors import InputError
from spudsort.records.stored_evidence import decode_evidence
from spudsort.sorting.fate import Fate


@pytest.fixture
def recipes_directory(tmp_path):
    (tmp_path / "recipes").mkdir()
    return tmp_path / "recipes"


def test_lot_totals_match_the_graded_tubers_across_a_restart(harness, start_harness):
    initial_count = len(harness.sorter.graded_tubers)
    harness.switcher.start_lot("North field", "Hill Farm", "Agria")
    harness.run_for(2)
    harness.stop_sorting()
    restarted_harness = start_harness()
    restarted_harness.run_for(2)
    restarted_harness.switcher.end_lot(restarted_harness.store.settings.operator_settings.lot.key)
    graded_tubers = harness.sorter.graded_tubers[initial_count:] + restarted_harness.sorter.graded_tubers
    assert restarted_harness.run_for(1)

    lot = restarted_harness.read_lot("north FIELD")
    assert (lot.tuber_count, lot.grower, lot.is_open) == (len(graded_tubers), "Hill Farm", False)
    assert (
        lot.grades["injury"].tuber_count
        == sum(tuber.verdict.reject for tuber in graded_tubers)
        == lot.ejected_count + lot.missed_count
    )
    for subtotals in (lot.grades, lot.sizes_mm, lot.outlets):
        assert sum(subtotal.tuber_count for subtotal in subtotals.values()) == len(graded_tubers)
    assert lot.weight_kg == pytest.approx(sum(tuber.evidence.weight_g for tuber in graded_tubers) / 1000, abs=0.01)


def test_every_setting_persists_across_a_restart_and_is_recorded(harness, start_harness, recipes_directory):
    (recipes_directory / "Large.YML").write_text("undersize: {mesh_mm: 70}")
    harness.switcher.select_recipe("large")
    harness.store.set_sensitivity("large", "injury", 0)
    harness.store.mark_valve(3, is_dead=True)
    harness.store.set_paused(True)
    harness.stop_sorting()
    restarted_harness = start_harness()
    assert {tuber.verdict.reasons for tuber in restarted_harness.run_for(1.5)} == {("undersize",)}
    assert (restarted_harness.stats.state, restarted_harness.sorter.dead_pins) == ("paused", {3})
    lot = restarted_harness.read_lot()
    assert {event.description for event in lot.events} == {
        "Recipe large chosen",
        "Sensitivity to injury moved from 50 to 0",
        "Valve on pin 3 marked dead",
        "Paused",
    }
    assert [(usage.recipe, usage.sensitivity_overrides, usage.model) for usage in lot.grading_configs] == [
        ("default", {}, "colours"),
        ("large", {"injury": 0}, "colours"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("defects: {injry: {sensitivity: 5}}", "line 1.*injury"),
        ("undersize: {mesh_mm: 40, bank: wste}", "Did you mean waste"),
        ("{{{", "bad.yaml"),
    ],
)
def test_invalid_recipe_leaves_the_active_recipe_unchanged(harness, start_harness, recipes_directory, text, message):
    (recipes_directory / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        harness.switcher.select_recipe("bad")
    assert {tuber.verdict.reject for tuber in harness.run_for(0.5)} == {True, False}
    assert harness.sorter.recipe.name == start_harness().store.settings.grading_config.recipe == "default"


@pytest.mark.parametrize("file_name", ["recipes/custom.yaml", "choices.json"])
def test_sorter_starts_paused_if_the_recipe_or_settings_file_is_corrupt(
    harness, start_harness, recipes_directory, file_name
):
    (recipes_directory / "custom.yaml").write_text("undersize: {mesh_mm: 30}")
    harness.switcher.select_recipe("custom")
    (recipes_directory.parent / file_name).write_text("{{{")
    restarted_harness = start_harness()
    restarted_harness.run_for(0.2)
    assert restarted_harness.stats.state == "paused"
    assert file_name in restarted_harness.store.notices[0]
    assert any(file.read_bytes() == b"{{{" for file in recipes_directory.parent.glob(f"{file_name}*"))
    restarted_harness.store.set_paused(False)
    restarted_harness.run_for(0.2)
    assert (restarted_harness.stats.state, restarted_harness.store.notices) == ("sorting", [])


def test_pause_takes_effect_even_if_it_cannot_be_saved(harness, start_harness, tmp_path):
    (tmp_path / "choices.json").mkdir()
    harness.store.set_paused(True)
    harness.run_for(0.1)
    assert (harness.stats.state, len(harness.store.notices)) == ("paused", 1)
    (tmp_path / "choices.json").rmdir()
    harness.store.retry_save()
    assert (start_harness().store.settings.operator_settings.paused, harness.store.notices) == (True, [])


def test_adjacent_valves_replace_a_dead_valve_and_unreached_tubers_are_counted(harness):
    def get_shot_pins():
        return {shot.valve.pin for command in harness.valve_client.commands for shot in command.shots}

    assert 1 in get_shot_pins()  # for the tubers 60 mm from the edge
    assert not {0, 2} <= get_shot_pins()
    harness.valve_client.commands.clear()
    harness.store.mark_valve(1, is_dead=True)
    unreached_tubers = [tuber for tuber in harness.run_for(2) if tuber.fate is Fate.UNREACHED]
    assert get_shot_pins() & {0, 1, 2} in ({2}, {0, 2})
    assert [round(tuber.motion.y_mm, -1) for tuber in unreached_tubers] == [60, 60]
    assert harness.read_lot().unreached_count == harness.stats.unreached_count == 2


def test_stored_evidence_reproduces_each_verdict(harness):
    harness.recorder.flush()
    with closing(sqlite3.connect(harness.database_file)) as database:
        rows = database.execute("SELECT evidence, grade, reasons, bank FROM tubers").fetchall()
    assert {row[1:] for row in rows} == {("normal", "[]", None), ("injury", '["injury"]', "waste")}
    for evidence, grade, reasons, bank in rows:
        verdict = harness.sorter.recipe.grade_evidence(decode_evidence(evidence, grade=grade))
        assert (verdict.grade, list(verdict.reasons), verdict.bank) == (grade, json.loads(reasons), bank)
