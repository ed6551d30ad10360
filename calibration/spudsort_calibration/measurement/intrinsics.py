"""Fit the lens's focal length and distortion to views of a planar board."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.config.site import Lens
from spudsort.errors import InputError
from spudsort_calibration.measurement.board_detection import BoardDetection

MIN_VIEW_COUNT = 5
MAX_VIEW_COUNT = 25
MIN_DISPLACEMENT_FRACTION = 0.05  # of the image diagonal, for a view to count as new
MIN_TILT_DIFFERENCE_DEG = 15  # between any one pair of views; parallel views confound focal length with distance
MAX_FOCAL_RELATIVE_STD = 0.007
MAX_RMS_ERROR_PX = 1.0
# A view is an outlier if its error exceeds both OUTLIER_RATIO times the median error and MIN_OUTLIER_ERROR_PX.
OUTLIER_RATIO = 3
MIN_OUTLIER_ERROR_PX = 0.5
# A few views cannot constrain more parameters.
CALIBRATION_FLAGS = cv2.CALIB_FIX_ASPECT_RATIO | cv2.CALIB_ZERO_TANGENT_DIST | cv2.CALIB_FIX_K3


@dataclass(frozen=True, slots=True)
class LensFit:
    lens: Lens
    rms_error_px: float
    detections: list[BoardDetection]  # the inliers used in the fit


def build_camera_matrix(lens: Lens) -> Array:
    return np.array([[lens.focal_px, 0, lens.centre_px[0]], [0, lens.focal_px, lens.centre_px[1]], [0, 0, 1]])


def compute_displacement_px(first: BoardDetection, second: BoardDetection) -> float:
    """Return the maximum image distance between corresponding corners of the board in two detections."""
    square_mm = 80.0 * np.array([[(-1, -1), (-1, 1), (1, 1), (1, -1)]])
    homographies = [cv2.findHomography(detection.corners_mm, detection.corners_px)[0] for detection in (first, second)]
    if any(homography is None for homography in homographies):
        return 0
    first_px, second_px = (cv2.perspectiveTransform(square_mm, homography) for homography in homographies)
    return float(np.linalg.norm(first_px - second_px, axis=2).max())


def is_new_view(candidate: BoardDetection, detections: Sequence[BoardDetection], size_px: tuple[int, int]) -> bool:
    """Return whether `candidate` is displaced from each of `detections`, in images of `size_px`."""
    min_displacement_px = MIN_DISPLACEMENT_FRACTION * np.hypot(*size_px)
    return all(compute_displacement_px(candidate, detection) > min_displacement_px for detection in detections)


def fit_lens(detections: Sequence[BoardDetection], size_px: tuple[int, int]) -> LensFit:
    """Fit a lens to `detections` in images of `size_px`. Raises InputError if the fit is poor or underconstrained."""
    remedy = "Show the board in every part of the image, tilted about 30° in a different direction each time."
    if len(detections) < MIN_VIEW_COUNT:
        raise InputError(
            f"Too few different views of the board: {len(detections)}, and the minimum is {MIN_VIEW_COUNT}. {remedy}"
        )
    indices = np.linspace(0, len(detections) - 1, min(len(detections), MAX_VIEW_COUNT)).round().astype(int)
    detections = [detections[index] for index in indices]
    similar_views_error = InputError(f"The views are too similar to determine the focal length. {remedy}")
    object_points_mm = [
        np.c_[detection.corners_mm, np.zeros(len(detection.corners_mm))].astype(np.float32) for detection in detections
    ]
    image_points_px = [detection.corners_px.astype(np.float32) for detection in detections]
    try:
        calibration = cv2.calibrateCameraExtended(
            object_points_mm, image_points_px, size_px, np.eye(3), np.zeros(5), flags=CALIBRATION_FLAGS
        )
    except cv2.error as error:
        raise similar_views_error from error
    rms_error_px, camera_matrix, distortion, rotation_vectors, _, intrinsic_stds, _, view_errors_px = calibration
    is_inlier = view_errors_px.ravel() <= max(OUTLIER_RATIO * float(np.median(view_errors_px)), MIN_OUTLIER_ERROR_PX)
    if MIN_VIEW_COUNT <= is_inlier.sum() < len(detections):
        return fit_lens([detections[index] for index in np.flatnonzero(is_inlier)], size_px)
    if not rms_error_px <= MAX_RMS_ERROR_PX:
        raise InputError(
            f"The RMS reprojection error is {rms_error_px:.1f} px, and the limit is {MAX_RMS_ERROR_PX:g} px. "
            "Stick the board to stiff card, hold it still, and do not change the focus."
        )
    normals = [cv2.Rodrigues(rotation_vector)[0][:, 2] for rotation_vector in rotation_vectors]
    min_cosine = min(1, *(abs(float(first @ second)) for first, second in combinations(normals, 2)))
    tilt_difference_deg = np.degrees(np.arccos(min_cosine))
    focal_px = camera_matrix[0, 0]
    focal_std_px = intrinsic_stds.ravel()[:2].max()
    if tilt_difference_deg < MIN_TILT_DIFFERENCE_DEG or not focal_std_px <= MAX_FOCAL_RELATIVE_STD * focal_px:
        raise similar_views_error
    k1, k2 = np.round(distortion, 5).ravel().tolist()[:2]
    lens = Lens(
        focal_px=round(focal_px, 1), centre_px=camera_matrix[:2, 2].round(1).tolist(), distortion=(k1, k2, 0, 0, 0)
    )
    return LensFit(lens, float(rms_error_px), detections)
