import json
import math
import random
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from fake_belt import make_graded_tuber

from spudsort.grading.evidence import Evidence
from spudsort.grading.recipe import Recipe, Rule, SizeLimits
from spudsort.labels import NORMAL, UNINSPECTED
from spudsort.records.recorder import Recorder
from spudsort.records.stored_evidence import decode_evidence, encode_evidence, read_evidence

DEFECTS = ("rot", "greening", "damaged", "protrusion")
FRACTION_THRESHOLDS = (0, 0.02, 0.2, 0.5, 0.95)
SIZE_THRESHOLDS = (35, 45, 80)
VERSION_0_1_ROW = {
    "views": 3,
    "faces": 1,
    "covered": 0,
    "length_mm": 65.123,
    "width_mm": 48.0,
    "mesh_mm": 44.5,
    "weight_g": 77.0,
    "solidity": 0.99,
    "chances": {"damaged": 0.9123},
    "shares": {"damaged": 0.1},
    "serious": ["damaged"],
}


def sample_near(rng, thresholds):
    """Return a value at, or between one ulp and 0.05 away from, one of `thresholds`."""
    threshold = rng.choice(thresholds)
    offset = rng.choice([0, math.ulp(threshold), 10 ** rng.uniform(-12, -1.3)])
    return abs(threshold + rng.choice([-1, 1]) * offset)


def sample_evidence(rng):
    defects = rng.sample(DEFECTS, rng.randint(0, len(DEFECTS)))
    return Evidence(
        observation_count=rng.randint(1, 9),
        inspection_count=rng.randint(0, 4),
        overlap_fraction=sample_near(rng, (0, 0.2)),
        solidity=rng.random(),
        probabilities={name: sample_near(rng, FRACTION_THRESHOLDS) for name in defects},
        area_fractions={name: sample_near(rng, FRACTION_THRESHOLDS) for name in defects if rng.random() < 0.7},
        serious_defects=tuple(name for name in defects if rng.random() < 0.3),
        **{name: sample_near(rng, SIZE_THRESHOLDS) for name in ("length_mm", "width_mm", "mesh_mm", "weight_g")},
    )


def sample_recipe(rng):
    rules = {
        name: Rule(
            sensitivity=rng.choice([0, 5, 50, 80, 98, 99]),
            tolerated_fraction=rng.choice(FRACTION_THRESHOLDS),
            serious_only=rng.random() < 0.2,
        )
        for name in DEFECTS
    }
    return Recipe(
        name="random",
        rules=rules,
        undersize=SizeLimits({"mesh_mm": rng.choice(SIZE_THRESHOLDS)}),
        oversize=SizeLimits({"weight_g": rng.choice(SIZE_THRESHOLDS)}),
        uninspected_bank=rng.choice([None, "waste"]),
    )


@pytest.mark.parametrize("seed", range(3))
def test_stored_evidence_gets_the_same_verdict_under_any_recipe(tmp_path, seed):
    rng = random.Random(seed)
    originals = [sample_evidence(rng) for _ in range(300)]
    with closing(Recorder(tmp_path / "records.sqlite", 10)) as recorder:
        recorder.add_tubers(
            replace(make_graded_tuber(index), evidence=evidence, verdict=Recipe("default").grade_evidence(evidence))
            for index, evidence in enumerate(originals, 1)
        )
    stored = [evidence for _, evidence in read_evidence(tmp_path / "records.sqlite")]
    assert stored == originals
    for recipe in (sample_recipe(rng) for _ in range(20)):
        assert list(map(recipe.grade_evidence, stored)) == list(map(recipe.grade_evidence, originals))


def test_numpy_scalars_are_stored_and_json_keys_are_stable():
    evidence = replace(make_graded_tuber(1).evidence, overlap_fraction=np.float32(0.1), observation_count=np.int64(3))
    text = encode_evidence(evidence)
    assert decode_evidence(text, grade=NORMAL) == evidence
    assert json.loads(text).keys() >= VERSION_0_1_ROW.keys()


@pytest.mark.parametrize(
    ("changes", "grade"),
    [
        ({}, "injury"),
        ({"chances": {}, "shares": {}, "serious": []}, NORMAL),
        ({"chances": {}, "shares": {}, "serious": [], "faces": 0}, UNINSPECTED),
    ],
)
def test_rounded_rows_of_version_0_1_keep_their_grade(changes, grade):
    evidence = decode_evidence(json.dumps(VERSION_0_1_ROW | changes), grade=grade)
    assert Recipe("default").grade_evidence(evidence).grade == grade
