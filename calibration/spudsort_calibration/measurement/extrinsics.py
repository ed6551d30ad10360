"""Estimate the camera pose from a calibration sheet that travels on the belt.

During each pass the sheet's heading and y are constant, and only its x changes. Its plane is therefore the belt plane,
and its direction of travel is the x axis. One least-squares fit estimates the camera pose and every sheet position.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.config.site import CalibrationPoint, Geometry, Lens
from spudsort.errors import InputError
from spudsort_calibration.measurement.board_detection import BoardDetection
from spudsort_calibration.measurement.intrinsics import build_camera_matrix

MIN_DETECTION_COUNT = 3
MIN_TRAVEL_MM = 100
MOTION_THRESHOLD_MM = 10
MAX_P99_ERROR_MM = 1.5  # 99th percentile of the corner errors
ITERATION_COUNT = 8
FINITE_DIFFERENCE_STEP = 1e-5

BoardPass = Sequence[BoardDetection]


@dataclass(frozen=True, slots=True)
class CameraPose:
    """The camera's lens, orientation and position in belt coordinates."""

    lens: Lens
    rotation_vector: Array  # Rodrigues vector, from belt axes to camera axes
    camera_mm: Array

    @property
    def tilt_deg(self) -> float:
        return float(np.degrees(np.arccos(np.clip(-cv2.Rodrigues(self.rotation_vector)[0][2, 2], -1, 1))))

    def project_points(self, points_mm: Array) -> Array:
        """Return the pixel coordinates of `points_mm`, which are rows of x, y and z in belt coordinates."""
        rays = (points_mm - self.camera_mm) @ cv2.Rodrigues(self.rotation_vector)[0].T
        intrinsics = build_camera_matrix(self.lens), np.array(self.lens.distortion)
        return cv2.projectPoints(rays, np.zeros(3), np.zeros(3), *intrinsics)[0].reshape(-1, 2)

    def to_plane(self, points_px: Array, z_mm: float = 0) -> Array:
        """Return the belt x and y of `points_px` on the plane at height `z_mm`."""
        return self.intersect_plane(_compute_rays(points_px, self.lens), z_mm)

    def intersect_plane(self, rays: Array, z_mm: float) -> Array:
        """Return the belt x and y at which `rays`, in camera coordinates, cross the plane at height `z_mm`."""
        rays = rays @ cv2.Rodrigues(self.rotation_vector)[0]
        return self.camera_mm[:2] + rays[:, :2] * (z_mm - self.camera_mm[2]) / rays[:, 2:]

    def move_origin(self, x_mm: float, y_mm: float) -> "CameraPose":
        """Return this pose in a coordinate system whose origin is the current (`x_mm`, `y_mm`)."""
        return CameraPose(self.lens, self.rotation_vector, self.camera_mm - (x_mm, y_mm, 0))

    def to_geometry(self, x_mm: Sequence[float], y_mm: Sequence[float]) -> Geometry:
        """Return the `geometry` section of site.yaml, with a calibration point at each node of `x_mm` × `y_mm`."""
        points_mm = np.array([(x, y, 0) for x in x_mm for y in y_mm], float)
        pairs = zip(self.project_points(points_mm).round(2).tolist(), points_mm[:, :2].tolist(), strict=True)
        points = tuple(CalibrationPoint(px=point_px, mm=point_mm) for point_px, point_mm in pairs)
        return Geometry(camera_mm=self.camera_mm.round(1).tolist(), points=points, lens=self.lens)


@dataclass(frozen=True, slots=True)
class PoseFit:
    pose: CameraPose  # with x = y = 0 directly below the lens
    board_centres_mm: list[Array]  # one array per pass, with one row per detection
    rms_error_mm: float
    p99_error_mm: float


def validate_board_pass(board_pass: BoardPass, lens: Lens) -> None:
    """Raise InputError unless `board_pass` has enough detections and travel to define the belt's direction."""
    _, first_centre_mm = _estimate_board_pose(board_pass[0], lens)
    _, last_centre_mm = _estimate_board_pose(board_pass[-1], lens)
    travel_mm = float(np.linalg.norm(last_centre_mm - first_centre_mm))
    if travel_mm < MOTION_THRESHOLD_MM:
        raise InputError("No motion of the sheet was detected. Start the belt, or slow it if it is very fast.")
    if len(board_pass) < MIN_DETECTION_COUNT or travel_mm < MIN_TRAVEL_MM:
        raise InputError(
            f"The sheet was tracked for only {travel_mm:.0f} mm, in {len(board_pass)} frame(s); the minimum is "
            f"{MIN_TRAVEL_MM} mm in {MIN_DETECTION_COUNT}. Let the sheet cross the whole field of view. "
            "If it did, slow the belt or add light."
        )


def fit_pose(passes: Sequence[BoardPass], lens: Lens, print_scale: float = 1, card_thickness_mm: float = 0) -> PoseFit:
    """Fit the camera pose to `passes`. Raises InputError if the error exceeds `MAX_P99_ERROR_MM`.

    `print_scale` is the printed size divided by the nominal size. `card_thickness_mm` is the sheet's height above the
    belt.
    """
    detections = [detection for board_pass in passes for detection in board_pass]
    corner_counts = [len(detection.corners_px) for detection in detections]
    detection_indices = np.repeat(np.arange(len(detections)), corner_counts)  # per corner
    pass_indices = np.repeat(np.arange(len(passes)), [len(board_pass) for board_pass in passes])  # per detection
    rays = _compute_rays(np.vstack([detection.corners_px for detection in detections]), lens)
    # Belt positions are complex numbers, x + iy, so that a rotation is a multiplication.
    corners_mm = print_scale * np.vstack([detection.corners_mm for detection in detections]) @ (1, 1j)

    def unpack_parameters(parameters: Array) -> tuple[CameraPose, Array, Array]:
        """Return the camera pose, and the board's centre and rotation in each detection."""
        split_indices = np.cumsum([3, 1, len(passes), len(passes)])
        rotation_vector, height_mm, headings_rad, y_mm, x_mm = np.split(parameters, split_indices)
        pose = CameraPose(lens, rotation_vector, np.r_[0, 0, height_mm])
        return pose, x_mm + 1j * y_mm[pass_indices], np.exp(1j * headings_rad[pass_indices])

    def compute_residuals_mm(parameters: Array) -> Array:
        pose, centres_mm, rotations = unpack_parameters(parameters)
        predicted_mm = centres_mm[detection_indices] + rotations[detection_indices] * corners_mm
        return pose.intersect_plane(rays, card_thickness_mm) @ (1, 1j) - predicted_mm

    solution = _solve_least_squares(
        lambda parameters: compute_residuals_mm(parameters).view(float), _estimate_initial_parameters(passes, lens)
    )
    errors_mm = np.abs(compute_residuals_mm(solution))
    pose, centres_mm, _ = unpack_parameters(solution)
    p99_error_mm = float(np.percentile(errors_mm, 99))
    if not p99_error_mm <= MAX_P99_ERROR_MM:
        raise InputError(
            f"The fit is poor: the sheet's corners have errors of up to {p99_error_mm:.1f} mm, and the limit is "
            f"{MAX_P99_ERROR_MM:g} mm. Tape the sheet down flat. If the error remains, measure the lens again."
        )
    centres_xy_mm = np.c_[centres_mm.real, centres_mm.imag]
    return PoseFit(
        pose=pose,
        board_centres_mm=[centres_xy_mm[pass_indices == index] for index in range(len(passes))],
        rms_error_mm=float(np.sqrt(np.mean(errors_mm**2))),
        p99_error_mm=p99_error_mm,
    )


def _compute_rays(points_px: Array, lens: Lens) -> Array:
    normalized = cv2.undistortPoints(points_px.reshape(-1, 1, 2), build_camera_matrix(lens), np.array(lens.distortion))
    return np.c_[normalized.reshape(-1, 2), np.ones(len(points_px))]


def _estimate_board_pose(detection: BoardDetection, lens: Lens) -> tuple[Array, Array]:
    """Return the board's rotation matrix and centre, in camera coordinates."""
    corners_mm = np.c_[detection.corners_mm, np.zeros(len(detection.corners_mm))]
    _, rotation_vector, centre_mm = cv2.solvePnP(
        corners_mm, detection.corners_px, build_camera_matrix(lens), np.array(lens.distortion)
    )
    return cv2.Rodrigues(rotation_vector)[0], centre_mm.ravel()


def _estimate_initial_parameters(passes: Sequence[BoardPass], lens: Lens) -> Array:
    poses_by_pass = [[_estimate_board_pose(detection, lens) for detection in board_pass] for board_pass in passes]
    z_axis = np.median([rotation[:, 2] for poses in poses_by_pass for rotation, _ in poses], axis=0)
    y_axis = np.cross(z_axis, poses_by_pass[0][-1][1] - poses_by_pass[0][0][1])
    camera_to_belt = np.array([axis / np.linalg.norm(axis) for axis in (np.cross(y_axis, z_axis), y_axis, z_axis)])
    centres_by_pass = [np.array([camera_to_belt @ centre_mm for _, centre_mm in poses]) for poses in poses_by_pass]
    headings_rad = [np.arctan2(*(camera_to_belt @ poses[len(poses) // 2][0][:, 0])[1::-1]) for poses in poses_by_pass]
    x_mm, _, z_mm = np.vstack(centres_by_pass).T
    y_mm = [np.median(centres_mm[:, 1]) for centres_mm in centres_by_pass]
    return np.r_[cv2.Rodrigues(camera_to_belt.T)[0].ravel(), -np.median(z_mm), headings_rad, y_mm, x_mm]


def _solve_least_squares(compute_residuals: Callable[[Array], Array], parameters: Array) -> Array:
    """Run Gauss-Newton from `parameters`. The initial estimate is close to the solution, so no damping is needed."""
    steps = FINITE_DIFFERENCE_STEP * np.eye(len(parameters))
    for _ in range(ITERATION_COUNT):
        residuals = compute_residuals(parameters)
        differences = np.array([compute_residuals(parameters + step) - residuals for step in steps])
        jacobian = differences.T / FINITE_DIFFERENCE_STEP
        parameters = parameters - np.linalg.lstsq(jacobian, residuals, rcond=None)[0]
    return parameters
