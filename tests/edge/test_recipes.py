"""Loading and validation of recipes, and grading with them."""

import codecs
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from spudsort.errors import InputError
from spudsort.grading.builtin_recipes import BUILTIN_RECIPES_DIRECTORY
from spudsort.grading.evidence import Evidence
from spudsort.grading.recipe import Recipe
from spudsort.grading.recipe_loader import load_recipe
from spudsort.labels import DEFECTS

BANKS = ("waste", "seconds", "undersize")
HEALTHY_EVIDENCE = Evidence(
    observation_count=3,
    inspection_count=1,
    overlap_fraction=0,
    length_mm=80,
    width_mm=55,
    mesh_mm=51,
    weight_g=125,
    solidity=0.99,
    probabilities=dict.fromkeys(DEFECTS, 0.01),
    area_fractions={},
    serious_defects=(),
)
RECIPE_TEXT = """\
defects:
  common_scab: {tolerated_pct: 10, bank: seconds}
  damaged: {serious_only: true}
  greening: {sensitivity: 80}
  black_dot: {sensitivity: 0}
undersize: {mesh_mm: 45, bank: undersize}
oversize: {weight_g: 400, bank: seconds}
"""


def make_evidence(area_fractions=None, serious_defects=(), overlap_fraction=0, **probabilities):
    return replace(
        HEALTHY_EVIDENCE,
        probabilities=HEALTHY_EVIDENCE.probabilities | probabilities,
        area_fractions=area_fractions or {},
        serious_defects=serious_defects,
        overlap_fraction=overlap_fraction,
    )


@pytest.fixture(scope="module")
def load_recipe_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "custom.yaml"

    def write_and_load(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_recipe(path, DEFECTS, BANKS)

    return write_and_load


@pytest.mark.parametrize(
    ("evidence", "expected_grade", "expected_reasons", "expected_bank"),
    [
        (HEALTHY_EVIDENCE, "normal", (), None),
        (make_evidence(rot=0.6), "blemished", ("rot",), "waste"),
        (make_evidence(rot=0.4), "normal", (), None),
        (make_evidence(greening=0.3), "blemished", ("greening",), "waste"),
        (make_evidence(black_dot=0.999), "normal", (), None),
        (make_evidence({"common_scab": 0.08}, common_scab=0.9), "normal", (), None),
        (make_evidence({"common_scab": 0.12}, common_scab=0.9), "blemished", ("common_scab",), "seconds"),
        (make_evidence({"common_scab": 0.101}, common_scab=0.02), "blemished", ("common_scab",), "seconds"),
        (make_evidence({"common_scab": 0.1}, common_scab=0.99), "normal", (), None),
        (make_evidence(common_scab=0.99), "normal", (), None),
        (replace(make_evidence(common_scab=0.9), inspection_count=0), "blemished", ("common_scab",), "seconds"),
        (make_evidence(damaged=0.9), "normal", (), None),
        (make_evidence(serious_defects=("damaged",), damaged=0.9), "injury", ("damaged",), "waste"),
        (make_evidence({"common_scab": 0.5}, common_scab=0.9, rot=0.6), "blemished", ("rot", "common_scab"), "waste"),
        (replace(HEALTHY_EVIDENCE, mesh_mm=44), "undersize", ("undersize",), "undersize"),
        (replace(HEALTHY_EVIDENCE, weight_g=401), "oversize", ("oversize",), "seconds"),
        (replace(make_evidence(foreign=0.9), mesh_mm=30), "foreign", ("foreign", "undersize"), "waste"),
        (replace(HEALTHY_EVIDENCE, length_mm=0, width_mm=0, mesh_mm=0, weight_g=0), "normal", (), None),
        (make_evidence(overlap_fraction=0.5, protrusion=0.9), "uninspected", (), None),
        (make_evidence(serious_defects=("damaged",), overlap_fraction=0.5, damaged=0.9), "uninspected", (), None),
        (make_evidence(overlap_fraction=0.5, rot=0.9), "blemished", ("rot",), "waste"),
        (replace(HEALTHY_EVIDENCE, probabilities={}), "uninspected", (), None),
    ],
)
def test_recipe_sets_the_grade_reasons_and_bank(
    load_recipe_text, evidence, expected_grade, expected_reasons, expected_bank
):
    verdict = load_recipe_text(RECIPE_TEXT).grade_evidence(evidence)
    assert (verdict.grade, verdict.reasons, verdict.bank) == (expected_grade, expected_reasons, expected_bank)
    assert verdict.reject == bool(expected_bank)


@given(st.dictionaries(st.sampled_from(DEFECTS), st.floats(0, 1)), st.sampled_from(DEFECTS), st.floats(0, 90))
def test_higher_sensitivity_removes_no_reason_and_every_reject_has_one(probabilities, defect, sensitivity):
    base_verdict, stricter_verdict = (
        Recipe("any").copy_with_sensitivity(defect, value).grade_evidence(make_evidence(**probabilities))
        for value in (sensitivity, sensitivity + 9)
    )
    assert set(base_verdict.reasons) <= set(stricter_verdict.reasons)
    assert stricter_verdict.reject == bool(stricter_verdict.reasons)


@pytest.mark.parametrize("mesh_mm", [20, 150])
def test_default_recipe_rejects_by_defect_and_ignores_size(mesh_mm):
    recipe = load_recipe(None, DEFECTS, ("waste",))
    assert not recipe.grade_evidence(replace(HEALTHY_EVIDENCE, mesh_mm=mesh_mm)).reject
    assert all(recipe.grade_evidence(replace(make_evidence(**{name: 0.8}), mesh_mm=mesh_mm)).reject for name in DEFECTS)


@pytest.mark.parametrize("path", sorted(BUILTIN_RECIPES_DIRECTORY.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_builtin_recipe_is_valid_for_the_default_model_and_one_bank(path, model):
    assert load_recipe(Path(path.stem.upper()), model.defects, ("waste",)).grade_evidence(make_evidence(rot=0.9)).reject


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + RECIPE_TEXT.replace("\n", "\r\n").encode(),
        RECIPE_TEXT.replace("\n", "\n\n"),
        RECIPE_TEXT.replace("common_scab", "Common Scab").replace("seconds", "Seconds").replace("defects", "DEFECTS"),
        RECIPE_TEXT.replace(": 10,", ": 10%,"),
    ],
)
def test_formatting_variants_load_as_the_same_recipe(load_recipe_text, content):
    assert load_recipe_text(content) == load_recipe_text(RECIPE_TEXT)


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("greening", "greenning", r"line 4.*greening"),
        ("bank: undersize", "bank: undersized", r"line 6.*Did you mean undersize\?"),
        ("weight_g: 400", "mesh_mm: 40", r"line 6.*every tuber would be rejected"),
        ("serious_only: true", "serious_only: true, tolerated_pct: 5", r"line 3.*both set an area limit"),
        ("sensitivity: 0", "sensitivity: 0, bank: seconds", r"line 5.*never rejects"),
        ("common_scab", "protrusion", r"line 2.*no skin area is measured"),
        ("black_dot", "damaged", r"line 5.*damaged"),
        ("sensitivity: 80", "sensitivity: 180", r"line 4.*99"),
    ],
)
def test_invalid_recipe_is_reported_with_its_line_number(load_recipe_text, old_text, new_text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        load_recipe_text(RECIPE_TEXT.replace(old_text, new_text))
