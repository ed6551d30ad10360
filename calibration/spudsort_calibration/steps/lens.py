"""The `lens` step: measure the focal length and distortion from views of a board in different poses."""

import cv2

from spudsort.arrays import Image
from spudsort.errors import InputError
from spudsort_calibration.backends.base import SceneRequest, limit_frames
from spudsort_calibration.image_preview import GREEN_BGR, build_convex_hull
from spudsort_calibration.measurement.board_detection import Board, BoardDetection, CharucoBoard, Chessboard
from spudsort_calibration.measurement.intrinsics import MAX_VIEW_COUNT, compute_displacement_px, fit_lens, is_new_view
from spudsort_calibration.step_context import StepContext, StepResult

TARGET_VIEW_COUNT = 12
DETECTION_INTERVAL_S = 0.3
NEW_VIEW_TIMEOUT_S = 20
TOTAL_TIMEOUT_S = 240
MAX_MOTION_PX = 12  # between consecutive detections; a rolling shutter distorts a moving board


def run_step(context: StepContext) -> StepResult:
    can_retry = not context.backend.is_recorded
    result = context.prompter.run_with_retry(lambda: _calibrate_lens(context), can_retry=can_retry)
    context.draft.invalidate_steps("geometry")
    return result


def _calibrate_lens(context: StepContext) -> StepResult:
    if not context.backend.is_recorded:
        context.prompter.wait_for_enter(
            "Stick the sheet to stiff card. With the belt stopped, hold it under the camera, tilted about 30°. "
            "At each beep, move it and tilt it another way, until it has been in every corner of the image."
        )
    board = Chessboard(*context.chessboard_shape) if context.chessboard_shape else CharucoBoard()
    detections, image = _collect_views(context, board)
    fit = fit_lens(detections, (image.shape[1], image.shape[0]))
    hulls = [build_convex_hull(detection.corners_px, GREEN_BGR) for detection in fit.detections]
    context.preview.show_image("lens", image, hulls)
    context.prompter.print_message(
        f"The focal length is {fit.lens.focal_px:g} px. "
        f"The RMS error is {fit.rms_error_px:.2f} px over {len(fit.detections)} views."
    )
    context.draft.update_values(geometry={"lens": fit.lens.model_dump()})
    return fit.lens.model_dump() | {"rms_px": round(fit.rms_error_px, 3), "views": len(fit.detections)}


def _collect_views(context: StepContext, board: Board) -> tuple[list[BoardDetection], Image]:
    """Return detections of `board` in distinct poses, and the last image."""
    is_live = not context.backend.is_recorded
    detections: list[BoardDetection] = []
    previous_detection = None
    last_view_at_s = None
    frames = context.backend.capture_frames(context.draft.partial_site.camera, SceneRequest.BOARD_VIEWS)
    for frame in limit_frames(frames, TOTAL_TIMEOUT_S, DETECTION_INTERVAL_S):
        image = frame.image
        last_view_at_s = frame.exposed_at_s if last_view_at_s is None else last_view_at_s
        detection = board.detect_corners(cv2.cvtColor(image, cv2.COLOR_BGR2GRAY))
        is_stationary = not is_live or (
            detection and previous_detection and compute_displacement_px(detection, previous_detection) < MAX_MOTION_PX
        )
        if detection and is_stationary and is_new_view(detection, detections, (image.shape[1], image.shape[0])):
            detections.append(detection)
            last_view_at_s = frame.exposed_at_s
            if is_live:
                context.prompter.print_with_beep(f"View {len(detections)} of {TARGET_VIEW_COUNT}")
        previous_detection = detection
        has_timed_out = is_live and frame.exposed_at_s > last_view_at_s + NEW_VIEW_TIMEOUT_S
        if len(detections) == (TARGET_VIEW_COUNT if is_live else MAX_VIEW_COUNT) or has_timed_out:
            break
    if not detections:
        context.preview.show_image("lens", image)
        if context.chessboard_shape:
            hint = "Count its inner corners, not its squares."
        else:
            hint = "For a chessboard, add --chessboard."
        raise InputError(f"No board was detected. Hold it still, in focus and free of glare. {hint}")
    return detections, image
