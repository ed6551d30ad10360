"""Teaching a running sorter, and installing, switching and rolling back its models."""

import json
import shutil
import time
from dataclasses import replace

import numpy as np
import pytest
from daemon_harness import FAKE_MODEL, wait_until, write_site
from fake_inspector import get_teachable_model, install_fakes, tint_image
from typer.testing import CliRunner

from spudsort.backup import create_backup, restore_backup
from spudsort.cli import app
from spudsort.daemon import model_registry
from spudsort.daemon.model_validation import check_inference_speed, run_self_test
from spudsort.errors import InputError
from spudsort.inference.model_files import DEFAULT_MODEL_DIRECTORY, read_model_bundle
from spudsort.sorting.fate import Fate


@pytest.fixture
def harness(start_harness, monkeypatch):
    """An `InProcessDaemon` with a copy of the built-in model installed as `second`."""
    install_fakes(monkeypatch.setattr)
    harness = start_harness(get_teachable_model())
    harness.switcher.registry.install_model(read_model_bundle(), "Second")
    return harness


def collect_class_examples(harness, name, tint):
    harness.run_for(0.7, lambda image: tint_image(image, tint))
    harness.teaching_session.select_class(name)
    harness.run_for(2.2, lambda image: tint_image(image, tint))
    harness.teaching_session.select_class(None)


def run_training(harness):
    harness.teaching_session.start_training(None)
    wait_until(lambda: harness.teaching_session.get_status()["stage"] != "learning", 60)
    return harness.teaching_session.get_status()


def test_teaching_opens_no_valve_and_records_no_tubers(harness):
    harness.teaching_session.start_session()
    for rejected_action in (
        lambda: harness.store.set_paused(False),
        lambda: harness.switcher.use_model("second"),
        harness.teaching_session.start_session,
    ):
        with pytest.raises(InputError, match="teaching session is active"):
            rejected_action()
    collect_class_examples(harness, "rejects", "rejects")
    assert "Too few tubers in the good crate" in run_training(harness)["refusal"]
    with pytest.raises(InputError, match="not produced a better model"):
        harness.teaching_session.accept_model("")
    collect_class_examples(harness, "good", "good")
    # Some tubers passed while no class was selected.
    assert sum(run_training(harness)["crates"].values()) < len(harness.sorter.graded_tubers)
    assert not any(
        command.armed or command.shots or command.feed_permitted for command in harness.valve_client.commands
    )
    assert harness.read_lot().tuber_count == 0

    name = harness.teaching_session.accept_model("King Edward")["model"]
    harness.switcher.start_lot("North field", "", "King Edward")
    assert (harness.store.model.name, harness.store.settings.operator_settings.paused) == (name, True)
    harness.store.set_paused(False)
    assert {tuber.verdict.reject for tuber in harness.run_for(1, lambda image: tint_image(image, "good"))} == {False}
    harness.switcher.roll_back()
    assert {tuber.verdict.reject for tuber in harness.run_for(1, lambda image: tint_image(image, "good"))} == {True}
    assert harness.store.settings.operator_settings.varieties == {}


def test_no_tuber_is_missed_or_duplicated_when_the_model_type_changes(start_harness, monkeypatch):
    install_fakes(monkeypatch.setattr)
    reference_harness = start_harness(FAKE_MODEL)
    reference_tubers = reference_harness.run_for(3)
    reference_harness.stop_sorting()
    harness = start_harness(FAKE_MODEL)  # has no inspector, so its detection region differs from that of `second`
    tubers = []
    harness.switcher.registry.install_model(read_model_bundle(), "second")
    for switch_index in range(5):
        tubers += harness.run_for(0.6)
        harness.switcher.roll_back() if switch_index % 2 else harness.switcher.use_model("second")
    tubers += harness.run_for(0.3)
    assert len(reference_tubers) > 20
    actual_outcomes, expected_outcomes = (
        [(round(tuber.motion.belt_offset_mm / 100 + 0.3), tuber.fate is Fate.EJECTED) for tuber in run_tubers]
        for run_tubers in (tubers, reference_tubers)
    )
    assert actual_outcomes[: len(expected_outcomes)] == expected_outcomes
    assert {tuber.verdict.grade for tuber in tubers} == {"normal", "injury"}
    assert {usage.model for usage in harness.read_lot().grading_configs} == {"colours", "second"}


def test_variety_profile_is_active_only_during_its_lots_and_survives_a_restart(harness, start_harness):
    def get_active_names():
        return harness.store.settings.grading_config.model, harness.store.settings.grading_config.recipe

    harness.switcher.set_variety_profile("King Edward", "second", "Seed")
    harness.switcher.start_lot("North field", "", "king  EDWARD")
    assert get_active_names() == ("second", "seed")
    harness.stop_sorting()
    harness = start_harness(get_teachable_model())
    assert get_active_names() == ("second", "seed")
    harness.switcher.end_lot(harness.store.settings.operator_settings.lot.key)
    assert get_active_names() == (DEFAULT_MODEL_DIRECTORY.name, "default")
    with pytest.raises(InputError, match="lots of king edward load it"):
        harness.switcher.remove_model("second")


def test_model_that_fails_validation_is_not_activated(harness, tmp_path, monkeypatch):
    harness.switcher.select_recipe("seed")
    initial_settings = harness.store.settings
    with monkeypatch.context() as patch:
        patch.setattr(model_registry, "instantiate_model", lambda *_: FAKE_MODEL)
        with pytest.raises(InputError, match=r"seed\.yaml, line \d+.*rot"):
            harness.switcher.use_model("second")
    (tmp_path / "models/second/inspector.tflite").write_bytes(b"corrupt")
    with pytest.raises(InputError, match="checksum"):
        harness.switcher.use_model("second")
    assert harness.store.settings is initial_settings


def test_sorter_starts_paused_if_the_selected_model_is_corrupt(harness, start_harness, tmp_path):
    harness.switcher.select_recipe("seed")
    harness.switcher.use_model("second")
    harness.stop_sorting()
    pinned_harness = start_harness(get_teachable_model(), is_pinned=True)
    assert (pinned_harness.store.model.name, pinned_harness.store.notices) == (DEFAULT_MODEL_DIRECTORY.name, [])
    with pytest.raises(InputError, match="--models"):
        pinned_harness.switcher.use_model("second")
    (tmp_path / "models/second/detector.tflite").unlink()
    store = start_harness(get_teachable_model()).store
    assert (store.model.name, store.settings.recipe.name, store.settings.operator_settings.paused) == (
        DEFAULT_MODEL_DIRECTORY.name,
        "seed",
        True,
    )
    assert "detector.tflite" in store.notices[0]


def test_self_test_and_speed_check_reject_a_faulty_model(model, harness):
    class SlowEmptyDetector:
        spec = model.detector.spec

        def detect_objects(self, image):
            deadline_s = time.thread_time() + 0.08
            while time.thread_time() < deadline_s:
                pass
            return model.detector.detect_objects(np.zeros_like(image[:64, :64]))

    run_self_test(model)
    with pytest.raises(InputError, match="detected 0 of 4"):
        run_self_test(faulty_model := replace(model, detector=SlowEmptyDetector()))
    prepared_model = harness.sorter.prepare_model(faulty_model)
    belt = harness.sorter.site.belt
    check_inference_speed(prepared_model, belt.model_copy(update={"speed_mm_s": 30}))
    with pytest.raises(InputError, match="too slow"):
        check_inference_speed(prepared_model, belt.model_copy(update={"speed_mm_s": 6000}))


def test_model_commands_work_without_a_daemon_and_a_backup_includes_the_models(tmp_path):
    def run_models_command(*arguments, expected_exit_code=0):
        site_option = ["--site", str(site_file)] if arguments[0] not in ("install", "list") else []
        result = CliRunner().invoke(
            app, ["models", *map(str, arguments), "--state", str(state_directory), *site_option]
        )
        assert result.exit_code == expected_exit_code, result.output
        return result.output

    site_file = write_site(tmp_path / "site.yaml")
    state_directory = tmp_path / "state"
    shutil.copytree(DEFAULT_MODEL_DIRECTORY, tmp_path / "My Farm")
    (tmp_path / "My Farm/run.py").touch()
    run_models_command("install", tmp_path / "My Farm")
    assert {file.name for file in (state_directory / "models/my-farm").iterdir()} == set(read_model_bundle().file_names)
    assert "in use" in run_models_command("install", tmp_path / "My Farm", expected_exit_code=2)
    assert "nothing to roll back" in run_models_command("rollback", expected_exit_code=2)
    assert "Use one of: site" in run_models_command("use", "../other", expected_exit_code=2)
    assert "* my-farm" in run_models_command("use", "MY farm")
    assert "it is selected" in run_models_command("remove", "my-farm", expected_exit_code=2)

    create_backup(site_file, state_directory, tmp_path / "all.zip")
    restore_backup(
        tmp_path / "all.zip", site_file := tmp_path / "spare/site.yaml", state_directory := tmp_path / "spare/state"
    )
    assert [row["name"] for row in json.loads(run_models_command("list", "--json"))["models"] if row["chosen"]] == [
        "my-farm"
    ]
    assert "* site" in run_models_command("rollback")
    assert "my-farm" not in run_models_command("remove", "my-farm")
    assert not list((state_directory / "models").iterdir())
