"""The active model and recipe through lots, teaching, rollback and the migration of `choices.json`."""

import json
from dataclasses import replace

import pytest
from fake_inspector import get_teachable_model, install_fakes

from spudsort.daemon import model_registry, sample_collector
from spudsort.daemon.operator_settings import GradingProfile, OperatorSettings
from spudsort.daemon.operator_settings_file import load_operator_settings, save_operator_settings
from spudsort.errors import InputError
from spudsort.inference.model_files import DEFAULT_MODEL_DIRECTORY
from spudsort.samples.store import read_sample
from spudsort.web.live_view import LiveViewRenderer

SITE_MODEL = DEFAULT_MODEL_DIRECTORY.name
INSTALLED_MODELS = ("agria-1", "agria-2", "desiree-1", "general")

# Written by version 0.1.0 after: use `general`, teach for Agria, a lot of Maris Piper, and an open lot of Agria.
SETTINGS_V1_JSON = """{
  "paused": true,
  "lot": {"key": "5d1c7e0b", "name": "North field", "grower": "Hill Farm", "variety": "Agria"},
  "recipe": "seed",
  "sensitivities": {"seed": {"rot": 70.0}},
  "dead_pins": [3],
  "model": "agria-1",
  "earlier": [
    {"model": null, "varieties": {}},
    {"model": "general", "varieties": {}},
    {"model": "agria-1", "varieties": {"agria": {"model": "agria-1", "recipe": "table"}}},
    {"model": "general", "varieties": {"agria": {"model": "agria-1", "recipe": "table"}}}
  ],
  "varieties": {"agria": {"model": "agria-1", "recipe": "table"}},
  "usual": {"model": "general", "recipe": "table"}
}
"""


@pytest.fixture(autouse=True)
def installed_models(tmp_path, monkeypatch):
    install_fakes(monkeypatch.setattr)
    monkeypatch.setattr(
        model_registry.ModelRegistry, "load_model", lambda _, name: replace(get_teachable_model(), name=name)
    )
    for name in INSTALLED_MODELS:
        (tmp_path / "models" / name).mkdir(parents=True)


@pytest.fixture
def harness(start_harness):
    return start_harness(get_teachable_model())


def get_active_names(harness):
    return harness.store.model.name, harness.store.settings.grading_config.recipe


def end_lot(harness):
    if lot := harness.store.settings.operator_settings.lot:
        harness.switcher.end_lot(lot.key)
    return get_active_names(harness)


def start_next_lot(harness, variety):
    end_lot(harness)
    harness.switcher.start_lot("North field", "", variety)
    return get_active_names(harness)


@pytest.mark.parametrize(
    ("taught_models", "expected_model"), [(["agria-1"], SITE_MODEL), (["agria-1", "agria-2"], "agria-1")]
)
def test_rolled_back_model_does_not_return_with_the_next_lot(harness, taught_models, expected_model):
    for name in taught_models:
        harness.switcher.use_taught_model(name, "Agria")
    assert start_next_lot(harness, "Maris Piper") == (SITE_MODEL, "default")
    assert start_next_lot(harness, "Agria") == (taught_models[-1], "default")
    harness.switcher.roll_back()
    assert get_active_names(harness) == (expected_model, "default")
    assert start_next_lot(harness, "Agria") == (expected_model, "default")


@pytest.mark.parametrize(("default_model", "expected_agria_model"), [("site", SITE_MODEL), ("general", "agria-1")])
def test_rollback_in_a_lot_of_another_variety_never_activates_a_variety_model(
    harness, default_model, expected_agria_model
):
    harness.switcher.use_model(default_model)
    harness.switcher.use_taught_model("agria-1", "Agria")
    start_next_lot(harness, "Agria")
    start_next_lot(harness, "Maris Piper")
    harness.switcher.roll_back()
    assert get_active_names(harness) == (SITE_MODEL, "default")
    assert start_next_lot(harness, "Cara") == (SITE_MODEL, "default")
    assert start_next_lot(harness, "Agria") == (expected_agria_model, "default")


def test_recipe_selected_after_a_rollback_applies_to_the_next_lot(harness):
    harness.switcher.set_variety_profile("Agria", "agria-1", "seed")
    start_next_lot(harness, "Agria")
    harness.switcher.roll_back()
    assert get_active_names(harness) == (SITE_MODEL, "seed")
    harness.switcher.select_recipe("table")
    assert start_next_lot(harness, "Cara") == (SITE_MODEL, "table")


def test_recipe_selected_in_a_lot_with_a_variety_profile_ends_with_that_lot(harness):
    harness.switcher.set_variety_profile("Agria", "agria-1", "seed")
    start_next_lot(harness, "Agria")
    harness.switcher.select_recipe("table")
    assert get_active_names(harness) == ("agria-1", "table")
    assert "Recipe table chosen for this lot" in [event.description for event in harness.read_lot().events]
    assert start_next_lot(harness, "Cara") == (SITE_MODEL, "default")
    assert start_next_lot(harness, "Agria") == ("agria-1", "seed")


def test_variety_model_is_not_active_in_another_varietys_lot_or_between_lots(harness):
    start_next_lot(harness, "Cara")
    harness.switcher.use_taught_model("agria-1", "Agria")
    assert get_active_names(harness) == (SITE_MODEL, "default")
    assert start_next_lot(harness, "Agria") == ("agria-1", "default")
    harness.switcher.use_taught_model("agria-2", "Agria")
    assert get_active_names(harness) == ("agria-2", "default")
    assert end_lot(harness) == (SITE_MODEL, "default")


def test_model_selected_in_a_lot_with_a_variety_profile_is_activated_and_rolls_back(harness):
    harness.switcher.set_variety_profile("Agria", "agria-1", "seed")
    start_next_lot(harness, "Agria")
    harness.switcher.use_model("general")
    assert get_active_names(harness) == ("general", "seed")
    harness.switcher.roll_back()
    assert get_active_names(harness) == ("agria-1", "seed")
    harness.switcher.use_model("general")
    assert start_next_lot(harness, "Cara") == ("general", "default")
    assert start_next_lot(harness, "Agria") == ("agria-1", "seed")


def test_rollback_selects_the_open_lots_variety_unless_another_is_named(harness):
    harness.switcher.use_taught_model("agria-1", "Agria")
    harness.switcher.use_taught_model("desiree-1", "Désirée")
    start_next_lot(harness, "Agria")
    harness.switcher.roll_back()
    assert list(harness.store.settings.operator_settings.varieties) == ["désirée"]
    with pytest.raises(InputError, match="for 'Agria'"):
        harness.switcher.roll_back("Agria")
    harness.switcher.roll_back("Desiree")
    assert harness.store.settings.operator_settings.varieties == {}


def test_rejected_removal_preserves_the_history(harness):
    harness.switcher.use_model("yolo-dense")
    harness.switcher.use_model("general")
    with pytest.raises(InputError, match="is built in"):
        harness.switcher.remove_model("yolo-dense")
    harness.switcher.roll_back()
    assert get_active_names(harness) == ("yolo-dense", "default")


def test_rollback_skips_a_removed_model(harness):
    for name in ("general", "agria-1", "agria-2"):
        harness.switcher.use_model(name)
    harness.switcher.remove_model("agria-1")
    harness.switcher.roll_back()
    assert get_active_names(harness) == ("general", "default")


def test_variety_names_match_without_case_accents_or_punctuation_and_a_typo_gives_a_notice(harness):
    harness.switcher.set_variety_profile("Désirée", "desiree-1", "table")
    harness.switcher.set_variety_profile("Kerr's Pink", "general", None)
    for name in ("Desiree", "DÉSIRÉE", "De\u0301sire\u0301e"):
        assert (start_next_lot(harness, name), harness.store.notices) == (("desiree-1", "table"), [])
    assert start_next_lot(harness, "kerrs-pink") == ("general", "default")
    assert (start_next_lot(harness, "Cara"), harness.store.notices) == ((SITE_MODEL, "default"), [])
    assert start_next_lot(harness, "Desire") == (SITE_MODEL, "default")
    assert "If you meant 'désirée'" in harness.store.notices[0]


def test_tubers_are_not_recorded_during_teaching_while_no_class_is_selected(harness):
    start_next_lot(harness, "Cara")
    harness.teaching_session.start_session()
    harness.run_for(1.5)
    assert harness.sorter.graded_tubers
    assert (harness.read_lot().tuber_count, harness.read_lot().missed_count) == (0, 0)


def test_samples_and_the_live_view_follow_the_scale_of_the_active_model(harness, tmp_path, monkeypatch):
    detector = type(get_teachable_model().detector)()
    px_per_mm = 0.55 * detector.spec.input.px_per_mm
    detector.spec = detector.spec.model_copy(
        update={"input": detector.spec.input.model_copy(update={"px_per_mm": px_per_mm})}
    )
    monkeypatch.setattr(
        model_registry.ModelRegistry, "load_model", lambda *_: replace(get_teachable_model(), detector=detector)
    )
    monkeypatch.setattr(sample_collector, "RANDOM_INTERVAL_S", 0)
    harness.frame_processor.sample_result = lambda *arguments: (
        harness.sample_collector.submit_result(*arguments),
        harness.sample_collector.process_pending_frames(),
    )
    live_view = LiveViewRenderer(harness.sorter, harness.preview_buffer)
    old_size_px = live_view.size_px

    harness.switcher.use_model("general")
    harness.run_for(2)
    heights_px = {read_sample(path).size_px[1] for path in tmp_path.glob("samples/*.zip")}
    assert heights_px == {round(harness.sorter.site.belt.width_mm * px_per_mm)}
    live_view.get_latest_frame()
    harness.run_for(1 / 30)
    assert live_view.get_latest_frame()["picture"]
    assert live_view.size_px == LiveViewRenderer(harness.sorter, harness.preview_buffer).size_px != old_size_px


def test_version_1_migration_preserves_the_lot_default_varieties_and_explicit_history(start_harness, tmp_path):
    (tmp_path / "choices.json").write_text(SETTINGS_V1_JSON)
    harness = start_harness(get_teachable_model())
    operator_settings = harness.store.settings.operator_settings
    assert (operator_settings.paused, operator_settings.lot.grower, operator_settings.dead_pins) == (
        True,
        "Hill Farm",
        {3},
    )
    assert (get_active_names(harness), harness.store.notices) == (("agria-1", "seed"), [])
    assert harness.store.settings.grading_config.sensitivity_overrides == (("rot", 70),)
    assert start_next_lot(harness, "Agria") == ("agria-1", "table")
    assert end_lot(harness) == ("general", "table")
    harness.switcher.roll_back()
    assert (get_active_names(harness), harness.store.settings.operator_settings.varieties) == (("general", "table"), {})
    harness.switcher.roll_back()
    assert get_active_names(harness) == (SITE_MODEL, "table")
    with pytest.raises(InputError, match="nothing to roll back"):
        harness.switcher.roll_back()


def test_version_1_variety_model_in_another_varietys_lot_does_not_become_the_default(tmp_path):
    path = tmp_path / "choices.json"
    path.write_text(SETTINGS_V1_JSON.replace('"variety": "Agria"', '"variety": "Cara"'))
    settings = load_operator_settings(path).copy_with_recipe("table")
    assert settings.active_profile == GradingProfile(model="agria-1", recipe="table")
    assert settings.copy_with_lot(None).active_profile == GradingProfile(model="general", recipe="table")


def test_version_1_variety_model_is_not_active_after_its_lot(tmp_path):
    path = tmp_path / "choices.json"
    path.write_text(json.dumps(json.loads(SETTINGS_V1_JSON) | {"lot": None}))
    settings = load_operator_settings(path)
    assert settings.active_profile == GradingProfile(model="general", recipe="table")
    save_operator_settings(path, settings)
    assert load_operator_settings(path) == settings != OperatorSettings()


@pytest.mark.parametrize("text", ["", "5", "[]", '"format"', '{"format": 3}', '{"model": "../x"}', '{"default": {}}'])
def test_corrupt_settings_file_is_rejected(tmp_path, text):
    (tmp_path / "choices.json").write_text(text)
    with pytest.raises(InputError, match=r"choices\.json: is corrupt"):
        load_operator_settings(tmp_path / "choices.json")
