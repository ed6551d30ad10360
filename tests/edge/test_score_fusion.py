"""Defect probabilities, measured areas and the fusion of inspections, from constructed network outputs."""

from dataclasses import replace
from functools import reduce

import numpy as np
import pytest
from fake_belt import Block, FakeBelt, FakeDetector, FakeInspector
from fake_inspector import INSPECTOR_SPEC, make_example_set

from spudsort.grading.detection_summary import DetectionSummary
from spudsort.grading.recipe import Recipe, Rule
from spudsort.grading.score_fusion import build_evidence
from spudsort.inference.inspector import measure_area_fractions
from spudsort.inference.model import Model
from spudsort.labels import CLASSES
from spudsort.teaching.cross_validation import train_and_cross_validate
from spudsort.vision.inspection import Inspection

MODEL = Model(FakeDetector(), FakeInspector())
DEFAULT_RECIPE = Recipe("default")
HEALTHY_OUTPUT = FakeInspector().inspect_crop(np.full((128, 128, 3), (0, 255, 0), np.uint8))


def make_inspection(margin, area_fractions=None, **probabilities):
    output = replace(
        HEALTHY_OUTPUT,
        defect_margin=margin,
        probabilities=np.array([probabilities.get(name, 0.01) for name in INSPECTOR_SPEC.defects]),
        area_fractions=np.array([(area_fractions or {}).get(name, 0.0) for name in INSPECTOR_SPEC.mapped]),
    )
    return Inspection(
        output=output, detector_margin=margin, contour_mm=output.contour_px, length_mm=70, width_mm=50, solidity=1
    )


def make_summary(margins):
    probabilities = np.eye(len(CLASSES))[CLASSES.index("injury")]
    summaries = (
        DetectionSummary(
            observation_count=1,
            mean_score=1,
            last_margin=margin,
            mean_margin=margin,
            max_margin=margin,
            probabilities=probabilities,
            length_mm=70,
            width_mm=50,
            overlap_fraction=0,
        )
        for margin in margins
    )
    return reduce(DetectionSummary.merge_with, summaries)


def make_evidence(*inspections, model=MODEL, is_rotating=False):
    summary = make_summary([inspection.detector_margin for inspection in inspections])
    return build_evidence(summary, inspections if model.inspector else [], model, is_rotating=is_rotating)


@pytest.mark.parametrize("is_rotating", [False, True])
def test_disabling_one_defect_hides_no_other(is_rotating):
    recipe = DEFAULT_RECIPE.copy_with_sensitivity("protrusion", 0)
    rot_only = make_evidence(*[make_inspection(2, rot=0.45)] * 3, is_rotating=is_rotating)
    rot_and_shape = make_evidence(*[make_inspection(4, rot=0.45, protrusion=0.98)] * 3, is_rotating=is_rotating)
    shape_only = make_evidence(*[make_inspection(4, rot=0.1, protrusion=0.98)] * 3, is_rotating=is_rotating)
    reasons = [recipe.grade_evidence(evidence).reasons for evidence in (rot_only, rot_and_shape, shape_only)]
    assert reasons == [("rot",), ("rot",), ()]


@pytest.mark.parametrize(("margin", "expected"), [(0.05, ("rot",)), (-0.05, ())])
def test_overall_margin_decides_for_a_still_tuber_under_the_default_recipe(margin, expected):
    for probability in (0.1, 0.9):
        assert (
            DEFAULT_RECIPE.grade_evidence(make_evidence(make_inspection(margin, rot=probability))).reasons == expected
        )


@pytest.mark.parametrize(
    ("margin", "area_fraction", "expected"), [(-4, 0.022, True), (4, 0.018, False), (-4, 0, False)]
)
def test_area_limit_ignores_the_probability(margin, area_fraction, expected):
    recipe = Recipe("limit", {"greening": Rule(sensitivity=99, tolerated_fraction=0.02)})
    evidence = make_evidence(make_inspection(margin, {"greening": area_fraction}, greening=0.9 if margin > 0 else 0.02))
    assert recipe.grade_evidence(evidence).reject == expected


def test_map_noise_adds_no_area():
    maps = np.full((32, 32, 3), (255, 15, 15), np.uint8)
    maps[:8, :8, 2] = 255
    assert measure_area_fractions(maps) == pytest.approx([0, 1 / 16])


def test_area_that_a_taught_head_accepts_is_not_counted():
    rng = np.random.default_rng(0)
    head = train_and_cross_validate([make_example_set("good", rng, detected_defect="common_scab")], None).head
    inspection = make_inspection(2, {"common_scab": 0.2, "greening": 0.03}, common_scab=0.9)
    assert make_evidence(inspection, model=replace(MODEL, taught_head=head)).area_fractions == {"greening": 0.03}


@pytest.mark.parametrize("model", [MODEL, Model(FakeDetector())], ids=["inspector", "detector_only"])
def test_false_reject_rate_does_not_grow_with_the_inspection_count(model):
    rng = np.random.default_rng(0)

    def count_rejects(inspection_count):
        margins = rng.normal(-2, 1.8, (300, inspection_count))
        tubers = ([make_inspection(margin, rot=1 / (1 + np.exp(0.7 - margin))) for margin in row] for row in margins)
        return sum(
            DEFAULT_RECIPE.grade_evidence(make_evidence(*inspections, model=model, is_rotating=True)).reject
            for inspections in tubers
        )

    baseline_reject_count = count_rejects(1)
    assert baseline_reject_count > 25
    assert max(map(count_rejects, (2, 4, 8))) <= baseline_reject_count


@pytest.mark.parametrize("inspection_count", [2, 4, 5, 20])
def test_distinct_defect_in_one_inspection_rejects_and_is_serious(inspection_count):
    inspections = [make_inspection(4, {"damaged": 0.2}, damaged=0.98), *[make_inspection(-5)] * (inspection_count - 1)]
    evidence = make_evidence(*inspections, is_rotating=True)
    assert DEFAULT_RECIPE.grade_evidence(evidence).reasons == ("damaged",)
    assert evidence.serious_defects == ("damaged",)


def test_ambiguous_inspection_neither_rejects_nor_is_serious():
    inspections = [make_inspection(2.5, {"damaged": 0.2}, damaged=0.5), *[make_inspection(-2)] * 3]
    evidence = make_evidence(*inspections, is_rotating=True)
    assert not DEFAULT_RECIPE.grade_evidence(evidence).reject
    assert evidence.serious_defects == ()


class LongShapeInspector(FakeInspector):
    """Reports only a long tuber's shape defect on the first call, and the skin on later calls (the stretched crop)."""

    call_count = 0

    def inspect_crop(self, crop):
        self.call_count += 1
        output = super().inspect_crop(crop)
        if self.call_count > 1:
            return output
        long_contour = np.array([(10, 45), (118, 45), (118, 83), (10, 83)], np.float32)
        return replace(make_inspection(4, imbalance=0.99).output, contour_px=long_contour)


@pytest.mark.parametrize(("is_defective", "expected"), [(True, ("imbalance", "damaged")), (False, ("imbalance",))])
def test_sorter_inspects_the_skin_of_a_long_tuber_separately(is_defective, expected):
    belt = FakeBelt([Block(-330, 300, is_defective=is_defective)], model=Model(FakeDetector(), LongShapeInspector()))
    (tuber,) = belt.run_replay(1.2).tubers
    assert tuber.verdict.reasons == expected
