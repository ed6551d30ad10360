"""Tuber measurement, cropping and inspection scheduling."""

import cv2
import numpy as np
import pytest
from fake_belt import Block, FakeBelt, FakeDetector, FakeInspector, make_site
from hypothesis import given
from hypothesis import strategies as st

from spudsort.config.site import Rollers
from spudsort.inference.model import Model
from spudsort.inference.yolo_decoder import Detections
from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import ComputeBudget
from spudsort.vision import tuber_size
from spudsort.vision.crop import UNIT_SQUARE, crop_square

CONTOUR_ANGLES = np.linspace(0, 2 * np.pi, 200, endpoint=False)


def make_ellipse(length_mm, width_mm, angle_rad):
    rotation = np.array([[np.cos(angle_rad), np.sin(angle_rad)], [-np.sin(angle_rad), np.cos(angle_rad)]])
    return np.c_[length_mm / 2 * np.cos(CONTOUR_ANGLES), width_mm / 2 * np.sin(CONTOUR_ANGLES)] @ rotation


def sort_blocks(blocks, duration_s=1.2, inspector=None, budget=ComputeBudget.FULL, **belt_options):
    belt = FakeBelt(blocks, model=Model(FakeDetector(), inspector or FakeInspector()), **belt_options)
    return belt.run_replay(duration_s, get_budget=lambda at_s: budget)


@given(st.floats(25, 180), st.floats(0.4, 1), st.floats(0, np.pi))
def test_length_and_width_are_rotation_invariant(length_mm, aspect_ratio, angle_rad):
    width_mm = aspect_ratio * length_mm
    measurements = tuber_size.measure_contour(make_ellipse(length_mm, width_mm, angle_rad))
    assert measurements == pytest.approx((length_mm, width_mm, 1), rel=0.004)


@given(st.floats(-0.6, 0.6), st.floats(-0.6, 0.6))
def test_oblique_correction_recovers_the_diameter_of_a_sphere(x_slope, y_slope):
    ray_slope = np.array([x_slope, y_slope])
    contour_mm = make_ellipse(60 * np.hypot(1, np.hypot(*ray_slope)), 60, np.arctan2(y_slope, x_slope))
    corrected_contour_mm = tuber_size.correct_oblique_contour(contour_mm, ray_slope, 60)
    assert tuber_size.measure_contour(corrected_contour_mm)[:2] == pytest.approx((60, 60), abs=0.3)


def test_weight_estimate_matches_measured_tubers(external_data):
    measurements = np.genfromtxt(external_data / "data/tuber-weights.csv", delimiter=",", names=True)
    estimated_weights_g = tuber_size.estimate_weight_g(measurements["length_mm"], measurements["width_mm"])
    assert np.abs(estimated_weights_g / measurements["weight_g"] - 1).mean() < 0.085


@pytest.mark.parametrize("side_px", [60, 900])
def test_crop_is_centred_and_to_scale_at_any_tuber_size(side_px):
    frame = cv2.circle(np.zeros((1000, 1200, 3), np.uint8), (610, 500), side_px // 3, (255, 255, 255), -1)
    moments = cv2.moments(crop_square(frame, (610, 500) + side_px * UNIT_SQUARE, 128)[..., 0])
    assert (moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]) == pytest.approx((63.5, 63.5), abs=0.5)
    assert moments["m00"] / 255 == pytest.approx(np.pi * (128 / 3) ** 2, rel=0.03)


@pytest.mark.parametrize(("centre_px", "expects_output"), [((64, 64), True), ((100, 100), False)])
def test_inspector_ignores_a_tuber_outside_the_crop_centre(centre_px, expects_output):
    crop = cv2.circle(np.zeros((128, 128, 3), np.uint8), centre_px, 26, (0, 255, 0), -1)
    assert bool(FakeInspector().inspect_crop(crop)) == expects_output


def test_non_rotating_tuber_is_inspected_once_and_measured_from_its_contour():
    tubers = sort_blocks([Block(-330, 300), Block(-430, 280, is_defective=True)]).tubers
    healthy_tuber, defective_tuber = sorted(tubers, key=lambda tuber: tuber.tuber_id)
    evidence = healthy_tuber.evidence
    assert (evidence.inspection_count, healthy_tuber.verdict.grade) == (1, "normal")
    assert (evidence.length_mm, evidence.width_mm) == pytest.approx((56 * 2**0.5, 56), abs=2.5)
    assert defective_tuber.verdict.reasons == ("damaged",)
    assert defective_tuber.evidence.serious_defects == ("damaged",)
    assert defective_tuber.fate is Fate.EJECTED


@pytest.mark.parametrize("defect_start_mm", [-170, -80, 10, 90])
def test_defect_on_any_side_rejects_a_tuber_on_rollers(defect_start_mm):
    site = make_site(speed_mm_s=600, rollers=Rollers(pitch_mm=76, diameter_mm=64, turn_ratio=0.6))
    block = Block(-330, 300, defect_range_mm=(defect_start_mm, defect_start_mm + 80))
    (tuber,) = sort_blocks([block], 2, site=site, get_travel_mm=lambda at_s: 600 * at_s).tubers
    assert tuber.verdict.reasons == ("damaged",)


def test_reduced_budget_inspects_each_tuber_once():
    blocks = [Block(-330 - 70 * i, 100 + 90 * i, is_defective=i == 2) for i in range(5)]
    tubers = sort_blocks(blocks, 1.6, budget=ComputeBudget.REDUCED).tubers
    assert [tuber.evidence.inspection_count for tuber in tubers] == [1] * 5
    assert sum(tuber.fate is Fate.EJECTED for tuber in tubers) == 1


def test_tuber_with_only_empty_crops_is_graded_uninspected():
    class NullInspector(FakeInspector):
        def inspect_crop(self, crop):
            return None

    (tuber,) = sort_blocks([Block(-330, 300)], inspector=NullInspector()).tubers
    assert tuber.verdict.grade == "uninspected"


def test_two_boxes_on_one_tuber_count_once():
    class DoubleBoxDetector(FakeDetector):
        def detect_objects(self, image):
            detections = super().detect_objects(image)
            shifted_boxes = detections.boxes + np.array([0, 7, 0, 7])
            return Detections(
                boxes=np.vstack([detections.boxes, shifted_boxes]),
                scores=np.concatenate([detections.scores, 0.8 * detections.scores]),
                probabilities=np.tile(detections.probabilities, (2, 1)),
            )

    belt = FakeBelt([Block(-330, 200), Block(-400, 400)], model=Model(DoubleBoxDetector(), FakeInspector()))
    assert [round(tuber.motion.y_mm, -1) for tuber in belt.run_replay(1.2).tubers] == [200, 400]
