"""The `geometry` step: measure the camera pose and the belt's direction and edges from a sheet on the running belt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.cameras.base import Frame
from spudsort.config.site import Geometry, Lens
from spudsort.errors import InputError
from spudsort.geometry.camera_model import CameraModel
from spudsort_calibration.backends.base import SceneRequest
from spudsort_calibration.calibration_sheet import RULER_LENGTH_MM
from spudsort_calibration.image_preview import build_belt_grid
from spudsort_calibration.measurement.belt_edges import find_belt_edges
from spudsort_calibration.measurement.board_detection import BoardDetection, CharucoBoard
from spudsort_calibration.measurement.extrinsics import PoseFit, fit_pose, validate_board_pass
from spudsort_calibration.measurement.intrinsics import compute_displacement_px
from spudsort_calibration.measurement.landmarks import select_landmarks
from spudsort_calibration.site_draft import PartialSite, SiteDraft
from spudsort_calibration.step_context import StepContext, StepResult

Y_FRACTION_BY_SIDE = {"right": 0.28, "left": 0.72}  # the position of each pass, as a fraction of the belt width
SEARCH_TIMEOUT_S = 40
STATIONARY_TIMEOUT_S = 8
LOST_TIMEOUT_S = 0.3
SEARCH_INTERVAL_S = 0.12
TRACKING_INTERVAL_S = 0.05
MIN_DISPLACEMENT_FRACTION = 0.04  # of the image diagonal, between stored detections
MAX_DETECTION_COUNT = 30
WIDTH_TOLERANCE_FRACTION = 0.03
MAX_POINT_OFFSET_MM = 200  # along the belt, from the image centre to a calibration point


@dataclass(slots=True)
class _RecordedPass:
    detections: list[BoardDetection] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)


def run_step(context: StepContext) -> StepResult:
    prompter = context.prompter
    previous_site = context.draft.partial_site
    if (lens := previous_site.geometry.lens) is None:
        raise InputError("The lens has not been measured. First run: spudsort-calibrate lens")
    limits_mm = (0.5 * RULER_LENGTH_MM, 2 * RULER_LENGTH_MM)
    ruler_mm = prompter.ask_number("ruler", "How long is the ruler on your print, in mm?", limits_mm, RULER_LENGTH_MM)
    card_thickness_mm = prompter.ask_number("card", "How thick is the card under the sheet?", (0, 30), 0)
    result = prompter.run_with_retry(
        lambda: _calibrate_geometry(context, lens, ruler_mm / RULER_LENGTH_MM, card_thickness_mm),
        can_retry=not context.backend.is_recorded,
    )
    question = "Is the lens still above the same point, so that the ejector timing remains valid?"
    can_reuse_timing = _can_reuse_timing(previous_site, context.draft)
    if not (can_reuse_timing and prompter.ask_yes_no("keep-timing", question, default=False)):
        context.draft.invalidate_steps("ejectors")
    return result


def _calibrate_geometry(context: StepContext, lens: Lens, print_scale: float, card_thickness_mm: float) -> StepResult:
    prompter = context.prompter
    # The user may choose the origin of x, and the ejector positions refer to it, so the camera's x is preserved.
    camera_x_mm = context.draft.partial_site.geometry.camera_mm[0]
    passes = _record_passes(context, lens)
    fit = fit_pose([board_pass.detections for board_pass in passes], lens, print_scale, card_thickness_mm)
    background_images = np.array([passes[0].images[0], passes[-1].images[0], passes[-1].images[-1]])
    background = np.median(background_images, axis=0).astype(np.uint8)
    size_px = background.shape[1::-1]
    centre_offset_mm = float(fit.pose.to_plane(np.array([size_px]) / 2)[0, 0])
    edge_y_mm, width_mm = _measure_edge_and_width(context, fit, passes, centre_offset_mm)
    centre_x_mm = round(centre_offset_mm + camera_x_mm)
    pose = fit.pose.move_origin(-camera_x_mm, edge_y_mm)
    geometry = pose.to_geometry(*_select_point_coordinates(centre_x_mm, width_mm))
    camera = CameraModel(geometry)
    landmarks = select_landmarks(background, camera, width_mm)
    preview_image = passes[-1].images[len(passes[-1].images) // 2]
    context.preview.show_image("grid", preview_image, build_belt_grid(camera, centre_x_mm, width_mm))
    prompter.print_message(
        "The squares are 100 mm. The yellow lines should lie on the belt's edges, and the arrow point downstream."
    )
    prompter.print_message(
        f"The lens is {pose.camera_mm[2]:.0f} mm above the belt, tilted {pose.tilt_deg:.0f}°. The belt is "
        f"{width_mm:g} mm wide. The error is {fit.rms_error_mm:.2f} mm RMS, and {fit.p99_error_mm:.2f} mm at the "
        "99th percentile."
    )
    if not landmarks:
        prompter.print_warning(
            "Too little of the machine frame is visible beside the belt, so a camera shift cannot be detected."
        )
    geometry_values = geometry.model_dump() | {"landmarks": [landmark.model_dump() for landmark in landmarks] or None}
    changes = {"geometry": geometry_values, "belt": {"width_mm": width_mm}, "camera": {"size_px": size_px}}
    with context.draft.update_or_roll_back(**changes):
        context.draft.load_camera_model(size_px)
    return {
        "camera_mm": geometry.camera_mm,
        "tilt_deg": round(pose.tilt_deg, 1),
        "width_mm": width_mm,
        "rms_mm": round(fit.rms_error_mm, 3),
        "worst_mm": round(fit.p99_error_mm, 3),
        "landmarks": len(landmarks),
    }


def _select_point_coordinates(centre_x_mm: float, width_mm: float) -> tuple[list[float], list[float]]:
    """Return x and y values for the calibration points that lie inside the image, even for a close, narrow belt."""
    offset_mm = min(MAX_POINT_OFFSET_MM, round(width_mm / 4))
    return [centre_x_mm - offset_mm, centre_x_mm + offset_mm], [round(0.1 * width_mm), round(0.9 * width_mm)]


def _record_passes(context: StepContext, lens: Lens) -> list[_RecordedPass]:
    prompter = context.prompter
    backend = context.backend
    settings = context.draft.partial_site.camera
    no_sheet_error = InputError("No sheet was detected. Place it face up on the running belt, upstream of the camera.")
    if backend.is_recorded:
        recorded_frames = backend.capture_frames(settings, SceneRequest.BOARD_PASS)
        passes = list(islice(iter(lambda: _track_board(recorded_frames, is_live=False), None), len(Y_FRACTION_BY_SIDE)))
        for board_pass in passes:
            validate_board_pass(board_pass.detections, lens)
        if not passes:
            raise no_sheet_error
        return passes

    def record_live_pass(side: str) -> _RecordedPass:
        prompter.print_message(
            f"With the belt running, place the sheet on its {side}-hand half, upstream of the camera.", "bold"
        )
        frames = backend.capture_frames(settings, SceneRequest.BOARD_PASS, Y_FRACTION_BY_SIDE[side])
        if (board_pass := _track_board(frames, is_live=True)) is None:
            raise no_sheet_error
        validate_board_pass(board_pass.detections, lens)
        prompter.print_with_beep(f"The sheet was detected at {len(board_pass.detections)} positions.")
        return board_pass

    prompter.wait_for_enter("Start the belt. The sheet will pass the camera twice, so be ready to catch it.")
    return [prompter.run_with_retry(partial(record_live_pass, side)) for side in Y_FRACTION_BY_SIDE]


def _track_board(frames: Iterator[Frame], *, is_live: bool) -> _RecordedPass | None:
    """Return the board's next pass through `frames`, or None if the board is not detected."""
    board = CharucoBoard()
    board_pass = _RecordedPass()
    detections = board_pass.detections
    moved_at_s = None
    detected_at_s = None
    next_due_s = -np.inf
    for frame in frames:
        now_s = frame.exposed_at_s
        if now_s < next_due_s:
            continue
        min_displacement_px = MIN_DISPLACEMENT_FRACTION * np.hypot(*frame.image.shape[:2])
        moved_at_s = now_s if moved_at_s is None else moved_at_s
        if detection := board.detect_corners(cv2.cvtColor(frame.image, cv2.COLOR_BGR2GRAY)):
            detected_at_s = now_s
            if not detections or compute_displacement_px(detection, detections[-1]) > min_displacement_px:
                detections.append(detection)
                board_pass.images.append(frame.image)
                moved_at_s = now_s
        next_due_s = now_s + (TRACKING_INTERVAL_S if detections else SEARCH_INTERVAL_S)
        is_lost = detected_at_s is not None and now_s > detected_at_s + LOST_TIMEOUT_S
        has_timed_out = now_s > moved_at_s + (STATIONARY_TIMEOUT_S if is_live and detections else SEARCH_TIMEOUT_S)
        if is_lost or has_timed_out or len(detections) == MAX_DETECTION_COUNT:
            break
    return board_pass if detections else None


def _measure_edge_and_width(
    context: StepContext, fit: PoseFit, passes: Sequence[_RecordedPass], x_mm: float
) -> tuple[float, float]:
    """Return the y of the belt's right-hand edge relative to the lens, and the belt width, both near `x_mm`.

    Falls back on the technician's tape measurements for an edge that is not visible.
    """
    prompter = context.prompter
    configured_width_mm = context.draft.partial_site.belt.width_mm
    sheet_y_mm = float(fit.board_centres_mm[-1][0, 1])
    camera = CameraModel(fit.pose.to_geometry([x_mm - 100, x_mm + 100], [sheet_y_mm - 100, sheet_y_mm + 100]))
    grey_passes = [
        ([cv2.cvtColor(image, cv2.COLOR_BGR2GRAY) for image in board_pass.images], centres_mm)
        for board_pass, centres_mm in zip(passes, fit.board_centres_mm, strict=True)
    ]
    search_range_mm = (sheet_y_mm - 1.1 * configured_width_mm, sheet_y_mm + 1.1 * configured_width_mm)
    right_mm, left_mm = find_belt_edges(camera, x_mm, search_range_mm, grey_passes)
    if right_mm is not None and left_mm is not None:
        measured_width_mm = left_mm - right_mm
        if abs(measured_width_mm - configured_width_mm) <= WIDTH_TOLERANCE_FRACTION * configured_width_mm:
            return right_mm, round(measured_width_mm)
        prompter.print_warning(
            f"The belt measures {measured_width_mm:.0f} mm wide, not {configured_width_mm:g}. "
            "Check the belt width and the ruler length."
        )
        question = f"Is the belt really {configured_width_mm:g} mm wide, with hidden edges?"
        if not prompter.ask_yes_no("keep-width", question, default=False):
            raise InputError("Give the ruler's true length here, or the belt's width in: spudsort-calibrate machine")
    elif right_mm is not None:
        return right_mm, configured_width_mm
    elif left_mm is not None:
        return left_mm - configured_width_mm, configured_width_mm
    question = "The belt's edges are not visible. On its last pass, how far was the sheet's centre from the right edge?"
    return sheet_y_mm - prompter.ask_number("sheet-from-edge", question, (0, configured_width_mm)), configured_width_mm


def _can_reuse_timing(previous_site: PartialSite, draft: SiteDraft) -> bool:
    """Return False if the ejectors are uncalibrated, or if the old y axis is reversed, which mirrors the lanes."""
    return "ejectors" not in draft.pending_steps and _compute_handedness(previous_site.geometry) < 0


def _compute_handedness(geometry: Geometry) -> float:
    """Return the determinant of the affine map from belt to image. It is negative for the wizard's axes."""
    points_px, points_mm = np.array([(point.px, point.mm) for point in geometry.points]).transpose(1, 0, 2)
    jacobian: Array = np.linalg.lstsq(np.c_[points_mm, np.ones(len(points_mm))], points_px, rcond=None)[0][:2]
    return float(np.linalg.det(jacobian))
