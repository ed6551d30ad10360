"""`spudsort check`: its warnings, and its summary of the model and the recipe."""

import json

import pytest
from fake_belt import SITE_TEXT, run_spudsort

from spudsort.configuration_check import check_configuration
from spudsort.errors import InputError
from spudsort.inference.model_files import list_builtin_models
from spudsort.site_loader import load_site
from spudsort.site_warnings import find_site_warnings

COMPLETE_SITE_TEXT = (
    SITE_TEXT
    + """\
camera: {size_px: [1280, 960]}
signals:
  guard_pin: 5
  air_pin: 6
  heartbeat_pin: 12
  feed_permit_pin: 13
"""
)
RECIPE_TEXT = """\
defects:
  greening: {sensitivity: 65, tolerated_pct: 2.5, bank: stockfeed}
  damaged: {serious_only: true}
  black_dot: {sensitivity: 0}
undersize: {mesh_mm: 45, weight_g: 60}
"""


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_prefixes"),
    [
        ("", "", []),
        ("guard_pin: 5", "", ["signals.guard_pin is not set"]),
        ("air_pin: 6", "", ["signals.air_pin is not set"]),
        ("heartbeat_pin: 12", "", ["signals.heartbeat_pin is not set"]),
        ("feed_permit_pin: 13", "", ["signals.feed_permit_pin is not set"]),
        ("guard_pin: 5", "guard_pin: 0", []),
        ("open_ms: 14", "open_ms: 57", ["ejectors[].open_ms is up to 57 (pins: 11)"]),
        ("close_ms: 8", "close_ms: 41", ["ejectors[].close_ms is up to 41 (pins: 9, 11)"]),
        ("camera: {size_px: [1280, 960]}", "", ["camera.size_px is not set"]),
        ("[300, 600]", "[350, 600]", ["No ejector reaches y = 300 to 350 mm"]),
    ],
)
def test_each_risky_setting_gives_one_warning(tmp_path, old_text, new_text, expected_prefixes):
    site_file = tmp_path / "site.yaml"
    site_file.write_text(COMPLETE_SITE_TEXT.replace(old_text, new_text))
    warnings = find_site_warnings(load_site(site_file, check_wiring=True))
    assert len(warnings) == len(expected_prefixes)
    assert all(map(str.startswith, warnings, expected_prefixes))


def test_check_prints_the_model_name_the_rules_and_the_warnings(tmp_path):
    (tmp_path / "site.yaml").write_text(SITE_TEXT)
    result = run_spudsort("check", "--site", tmp_path / "site.yaml", "--recipe", "table")
    assert result.returncode == 0
    assert f"The model is {list_builtin_models()[0].name} " in result.stdout
    assert "mesh_mm below 45, to bank waste" in result.stdout
    assert "Warning: signals.guard_pin is not set" in result.stdout


def test_recipe_is_checked_without_a_site(tmp_path):
    (tmp_path / "custom.yaml").write_text(RECIPE_TEXT)
    rules = json.loads(run_spudsort("check", "--recipe", tmp_path / "custom.yaml", "--json").stdout)["rules"]
    expected_rules = {
        "greening": "sensitivity 65, 2.5% of the skin tolerated, to bank stockfeed",
        "damaged": "sensitivity 50, serious only, to bank waste",
        "black_dot": "never rejected",
        "rot": "sensitivity 50, to bank waste",
        "undersize": "mesh_mm below 45 or weight_g below 60, to bank waste",
        "oversize": "no limit",
        "uninspected": "kept",
    }
    assert rules.items() >= expected_rules.items()


def test_unknown_defect_is_rejected_with_the_known_names(tmp_path):
    (tmp_path / "custom.yaml").write_text("defects: {sprouts: {sensitivity: 60}}")
    with pytest.raises(InputError, match=r"defects\.sprouts is not a known key\. Use one of: .*greening"):
        check_configuration(site_file=None, model_directory=None, recipe_file=tmp_path / "custom.yaml")


def test_check_with_no_file_exits_with_status_2():
    result = run_spudsort("check")
    assert (result.returncode, "Give --site, --recipe or --models" in result.stderr) == (2, True)
