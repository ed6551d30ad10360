"""Select the image patches of the machine frame that the sorter uses to detect a camera shift."""

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.config.site import LANDMARK_GRID_SIZE, Landmark
from spudsort.geometry.camera_model import CameraModel
from spudsort.vision.camera_shift import MIN_SHIFTED_LANDMARK_COUNT, extract_landmark, sample_grey_patch

MAX_LANDMARK_COUNT = 12
MIN_LANDMARK_COUNT = MIN_SHIFTED_LANDMARK_COUNT + 1
SAMPLE_SPACING_MM = 1.3
CLEARANCE_MM = 8  # from the belt's edge, which drifts sideways
MIN_CONTRAST = 8  # standard deviation, in grey levels
MIN_SEPARATION_FRACTION = 0.08  # of the image diagonal


def select_landmarks(background: Image, camera: CameraModel, width_mm: float) -> tuple[Landmark, ...]:
    """Return landmarks in `background` beside a belt of `width_mm`, or none if there are too few.

    Prefers bolts and corners, because a plain rail cannot reveal a shift along its own length.
    """
    centre_points_mm = camera.to_plane(np.array(background.shape[1::-1]) / 2 + [(0, 0), (1, 0), (0, 1)], 0)
    px_per_mm = 1 / np.linalg.norm(centre_points_mm[1:] - centre_points_mm[0], axis=1).mean()
    for step_px in range(max(round(SAMPLE_SPACING_MM * px_per_mm), 1), 0, -1):  # a narrow margin needs smaller patches
        corners_px = _select_patch_corners(background, camera, width_mm, step_px)
        if len(corners_px) >= MIN_LANDMARK_COUNT:
            return tuple(
                extract_landmark(background, left_px, top_px, step_px) for left_px, top_px in sorted(corners_px)
            )
    return ()


def _select_patch_corners(
    background: Image, camera: CameraModel, width_mm: float, step_px: int
) -> list[tuple[int, int]]:
    row_count, column_count = np.array(background.shape[:2]) // step_px
    grey_image = sample_grey_patch(background, 0, 0, step_px, column_count, row_count).astype(np.float32)

    def average_patches(values: Array) -> Array:
        means = cv2.blur(values, (LANDMARK_GRID_SIZE,) * 2, anchor=(0, 0))
        return means[: row_count - LANDMARK_GRID_SIZE : 2, : column_count - LANDMARK_GRID_SIZE : 2]

    contrasts = np.sqrt(np.maximum(average_patches(grey_image**2) - average_patches(grey_image) ** 2, 0))
    corner_scores = average_patches(cv2.cornerMinEigenVal(grey_image, 3))
    corners_px = 2 * step_px * np.argwhere(contrasts > MIN_CONTRAST)[:, ::-1]
    square_px = step_px * LANDMARK_GRID_SIZE * np.array([(0, 0), (0, 1), (1, 0), (1, 1)])
    y_mm = camera.to_plane(corners_px[:, None] + square_px, 0)[..., 1]
    is_off_belt = (y_mm < -CLEARANCE_MM).all(axis=1) | (y_mm > width_mm + CLEARANCE_MM).all(axis=1)
    candidates_px = corners_px[is_off_belt][np.argsort(-corner_scores[contrasts > MIN_CONTRAST][is_off_belt])]
    min_separation_px = MIN_SEPARATION_FRACTION * np.hypot(*background.shape[:2])
    selected_px: list[tuple[int, int]] = []
    while len(candidates_px) and len(selected_px) < MAX_LANDMARK_COUNT:
        selected_px.append((int(candidates_px[0, 0]), int(candidates_px[0, 1])))
        candidates_px = candidates_px[np.linalg.norm(candidates_px - candidates_px[0], axis=1) > min_separation_px]
    return selected_px
