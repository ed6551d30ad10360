"""The calibration algorithms and the answer parsers."""

from dataclasses import replace
from itertools import islice

import cv2
import numpy as np
import pytest
from fake_belt import FakeDetector, make_site
from hypothesis import given, strategies

from spudsort.cameras.base import Frame
from spudsort.config.site import CameraConfig
from spudsort.errors import InputError
from spudsort.faults import FaultRegistry
from spudsort.geometry.camera_model import CameraModel
from spudsort.inference.model import Model
from spudsort.sorting.sorter import Sorter
from spudsort.sorting.supervisor import Supervisor
from spudsort.vision.flat_field import FlatFieldCorrection
from spudsort_calibration.backends.base import SceneRequest
from spudsort_calibration.backends.ground_truth import GroundTruth
from spudsort_calibration.backends.simulated import SimulatedBackend
from spudsort_calibration.calibration_sheet import PAPER_SIZES_MM, render_calibration_sheet
from spudsort_calibration.input_parsers import LENGTH_UNITS, parse_number, parse_optional_pin, parse_pin_list
from spudsort_calibration.measurement.board_detection import SQUARE_MM, BoardDetection, CharucoBoard
from spudsort_calibration.measurement.capacity import (
    ProcessingCosts,
    compute_speed_limits,
    compute_throughput_limits,
    find_max_throughput,
)
from spudsort_calibration.measurement.extrinsics import fit_pose
from spudsort_calibration.measurement.landmarks import select_landmarks
from spudsort_calibration.measurement.lighting import compute_cell_means, compute_focus_score, measure_lighting
from spudsort_calibration.measurement.valve_timing import TARGET_STD_MM, ValveTimingEstimator
from spudsort_calibration.prompter import Prompter
from spudsort_calibration.steps.ejector_wiring import trace_wiring

CAMERA_SETTINGS = CameraConfig(size_px=(1280, 960), exposure_us=1000, gain=1.8)


class FakeValveTrigger:
    def fire_pulse(self, pin):
        pass


@pytest.fixture(scope="module")
def backend():
    return SimulatedBackend(GroundTruth())


@pytest.mark.parametrize(
    ("text", "expected_mm"), [("1,5", 1.5), ("1.5", 1.5), (",5 M", 500), ("2in", 50.8), ("60 cm", 600)]
)
def test_parse_number_accepts_decimal_commas_and_units(text, expected_mm):
    assert parse_number(text, 0, 1000, LENGTH_UNITS) == pytest.approx(expected_mm)


@given(strategies.text("0123456789,.-+ x²٣ameni", max_size=12))
def test_parsers_return_a_value_or_raise_their_own_error_message(text):
    for parse_answer in (parse_pin_list, parse_optional_pin, lambda text: parse_number(text, 0, 9, LENGTH_UNITS)):
        try:
            parse_answer(text)
        except ValueError as error:
            assert str(error).endswith(".")  # noqa: PT017


def test_sheet_is_rendered_at_true_scale():
    image = np.asarray(render_calibration_sheet(PAPER_SIZES_MM["letter"], px_per_mm=5))
    detection = CharucoBoard().detect_corners(image)
    assert np.ptp(detection.corners_px, axis=0) / 5 == pytest.approx((7 * SQUARE_MM, 4 * SQUARE_MM), abs=0.05)


def test_fit_pose_recovers_the_camera_from_a_flat_sheet_and_rejects_a_curled_sheet():
    geometry = GroundTruth().site.geometry
    camera = CameraModel(geometry)
    corners_mm = np.dstack(np.meshgrid(np.arange(-98.0, 99, 28), np.arange(-56.0, 57, 28))).reshape(-1, 2)

    def make_board_pass(curl_mm):
        heights_mm = curl_mm * (corners_mm[:, 0] / 98) ** 2
        return [
            BoardDetection(camera.project_points(corners_mm + np.array([x_mm, 200]), heights_mm), corners_mm)
            for x_mm in range(-250, 400, 80)
        ]

    fit = fit_pose([make_board_pass(curl_mm=0)], geometry.lens)
    assert (fit.pose.tilt_deg, fit.pose.camera_mm[2]) == pytest.approx((30, geometry.camera_mm[2]), abs=0.1)
    with pytest.raises(InputError, match="The fit is poor"):
        fit_pose([make_board_pass(curl_mm=12)], geometry.lens)


def test_flat_field_correction_removes_tint_and_nonuniformity(backend):
    cells = compute_cell_means(list(islice(backend.capture_frames(CAMERA_SETTINGS, SceneRequest.PAPER), 2)))
    lighting = measure_lighting(cells)
    settings = CAMERA_SETTINGS.model_copy(update={"correction": lighting.correction})
    site = make_site().model_copy(update={"camera": settings})
    cell_centres_px = 20 * np.dstack(np.meshgrid(range(64), range(48))) + 10
    corrected_cells = cells * FlatFieldCorrection(site).compute_gains(cell_centres_px)
    assert np.ptp(cells[lighting.paper_mask]) > 60
    assert np.ptp(np.percentile(corrected_cells[lighting.paper_mask], (1, 99))) < 8


def test_focus_score_decreases_with_blur():
    image = cv2.cvtColor(np.asarray(render_calibration_sheet(PAPER_SIZES_MM["a4"], px_per_mm=2)), cv2.COLOR_GRAY2BGR)
    scores = [compute_focus_score(cv2.GaussianBlur(image, (0, 0), sigma)) for sigma in (0.5, 1, 2, 4)]
    assert (np.diff(scores) < -5).all()


def test_camera_shift_raises_a_fault_and_dimmer_light_does_not(backend):
    site = GroundTruth().site
    images = [frame.image for frame in islice(backend.capture_frames(CAMERA_SETTINGS, SceneRequest.BELT), 3)]
    landmarks = select_landmarks(images[0], CameraModel(site.geometry), width_mm=600)
    site = site.model_copy(update={"geometry": site.geometry.model_copy(update={"landmarks": landmarks})})
    faults = FaultRegistry(lambda *_: None)
    supervisor = Supervisor(Sorter(site, Model(FakeDetector())), faults, 0)
    times_s = iter(np.arange(1, 99, 0.3))

    def collect_fault_names(transform_image):
        for index, now_s in enumerate(islice(times_s, 12)):
            supervisor.process_frame(Frame(transform_image(images[1 + index % 2]), now_s), now_s)
        return [fault.name for fault in faults.active_faults]

    assert collect_fault_names(lambda image: cv2.convertScaleAbs(image, alpha=0.7)) == []
    assert collect_fault_names(lambda image: np.roll(image, 6, axis=1)) == ["camera_moved"]
    assert collect_fault_names(lambda image: image) == []
    assert collect_fault_names(lambda image: np.roll(image, 6, axis=0)) == ["camera_moved"]


def test_valve_timing_estimate_converges_despite_wrong_answers():
    rng = np.random.default_rng(0)
    errors_mm = []
    for _ in range(12):
        tape_error_mm = rng.choice([-15, 15])
        open_ms = rng.uniform(5, 40)
        first_hit_mm, last_hit_mm = np.array([-37.5 - 0.6 * open_ms, 37.5 - open_ms]) - tape_error_mm
        estimator = ValveTimingEstimator(speed_mm_s=1000, pulse_mm=75)
        for _ in range(30):
            if estimator.std_mm > TARGET_STD_MM:
                offset_mm = estimator.select_next_offset_mm()
                is_hit = first_hit_mm < offset_mm < last_hit_mm
                is_answer_wrong = rng.random() < 0.1
                estimator.update_posterior(offset_mm, is_hit=is_hit != is_answer_wrong)
        timing = estimator.estimate_timing()
        errors_mm.append(timing.shift_mm - timing.open_ms + tape_error_mm + open_ms)
    assert np.abs(errors_mm).max() < 5


def test_trace_wiring_finds_swapped_wires_despite_a_wrong_answer():
    prompter = Prompter([f"nozzle={nozzle}" for nozzle in (1, 1, 1, 3, 2, 2, 1, 1)])
    assert trace_wiring(prompter, FakeValveTrigger(), "waste", [9, 10, 11]) == [10, 9, 11]
    with pytest.raises(InputError, match="Pin 10 opens no nozzle"):
        trace_wiring(Prompter(["nozzle=1", "nozzle=0", "nozzle=0"]), FakeValveTrigger(), "waste", [9, 10])


def test_capacity_limits_identify_the_bottleneck():
    site = make_site()
    costs = ProcessingCosts(
        frame_s=0.001, detection_s=0.005, tuber_s=0.0005, max_frame_s=0.02, detection_range_mm=(-240, 240)
    )
    assert compute_speed_limits(site, costs)[0].cause == "blur"
    assert compute_speed_limits(make_site(x_mm=0), costs)[0].cause == "the distance to the ejectors"
    assert compute_speed_limits(site, replace(costs, detection_s=0.15))[0].cause == "the computer"
    assert compute_throughput_limits(site, costs, 1000)[0].cause == "room on the belt"
    assert compute_throughput_limits(site, replace(costs, tuber_s=0.03), 1000)[0].cause == "the computer"
    best_speed_mm_s, limit = find_max_throughput(site, replace(costs, detection_s=0.15, tuber_s=0.005), 1000)
    assert best_speed_mm_s < 1000
    assert limit.cause == "the computer"
