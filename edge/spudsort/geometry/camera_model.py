"""Convert between image pixels and points at any height above the belt.

The calibration points define a homography for the belt plane. A point above the belt projects to the same pixel as the
belt-plane point on its ray, so parallax correction needs only the camera position in addition.
"""

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.config.site import Geometry

UNDISTORT_ITERATIONS = 25


class CameraModel:
    def __init__(self, geometry: Geometry) -> None:
        self.position_mm = np.array(geometry.camera_mm)
        self._lens = geometry.lens
        self._points_px, points_mm = np.array([(point.px, point.mm) for point in geometry.points]).transpose(1, 0, 2)
        homography = cv2.findHomography(points_mm, self._undistort_points(self._points_px))[0]
        if homography is None:
            homography = np.full((3, 3), np.nan)
        # Choose the sign that gives points in front of the camera a positive homogeneous coordinate.
        self._homography = homography * np.sign(homography[2] @ (*points_mm[0], 1))

    def project_points(self, points_mm: Array, z_mm: Array | float) -> Array:
        """Return the pixels of `points_mm` (… × 2) at height `z_mm`, or NaN for a point behind the camera."""
        return self._distort_points(_apply_homography(self._homography, self.change_height(points_mm, z_mm, 0)))

    def to_plane(self, points_px: Array, z_mm: float) -> Array:
        """Back-project `points_px` to the plane at height `z_mm`. This is the inverse of `project_points`."""
        belt_points_mm = _apply_homography(np.linalg.inv(self._homography), self._undistort_points(points_px))
        return self.change_height(belt_points_mm, 0, z_mm)

    def change_height(self, points_mm: Array, from_z_mm: Array | float, to_z_mm: Array | float) -> Array:
        """Move `points_mm` along their camera rays from height `from_z_mm` to height `to_z_mm`."""
        nadir_mm = self.position_mm[:2]
        camera_z_mm = self.position_mm[2]
        scale = np.expand_dims((camera_z_mm - to_z_mm) / (camera_z_mm - from_z_mm), -1)
        return nadir_mm + (points_mm - nadir_mm) * scale

    @property
    def principal_point_px(self) -> Array:
        """The pixel on the optical axis: from `geometry.lens`, or else from the homography and the camera position."""
        if self._lens:
            return np.array(self._lens.centre_px)
        ray_to_pixel = self._homography @ np.linalg.inv(np.c_[np.eye(3)[:, :2], -self.position_mm])
        return np.asarray(ray_to_pixel[:2] @ ray_to_pixel[2] / (ray_to_pixel[2] @ ray_to_pixel[2]))

    def estimate_image_size_px(self) -> tuple[int, int]:
        """Return the size of an image that is centred on the principal point and contains every calibration point."""
        width_px, height_px = np.maximum(2 * self.principal_point_px, self._points_px.max(axis=0)) + 1
        return round(width_px), round(height_px)

    def _distort_points(self, undistorted_px: Array) -> Array:
        if self._lens is None:
            return undistorted_px
        k1, k2, p1, p2, k3 = self._lens.distortion  # OpenCV's coefficient names
        x, y = np.moveaxis((undistorted_px - self._lens.centre_px) / self._lens.focal_px, -1, 0)
        r2 = x * x + y * y
        radial_factor = 1 + r2 * (k1 + r2 * (k2 + r2 * k3))
        # Far from the axis the polynomial is not monotonic, and would map points outside the field of view into it.
        radial_factor = np.where(1 + r2 * (3 * k1 + r2 * (5 * k2 + r2 * 7 * k3)) > 0, radial_factor, np.nan)
        distorted_x = x * radial_factor + 2 * p1 * x * y + p2 * (r2 + 2 * x * x)
        distorted_y = y * radial_factor + p1 * (r2 + 2 * y * y) + 2 * p2 * x * y
        return np.stack([distorted_x, distorted_y], axis=-1) * self._lens.focal_px + self._lens.centre_px

    def _undistort_points(self, points_px: Array) -> Array:
        points_px = np.asarray(points_px, float)
        undistorted_px = points_px
        for _ in range(UNDISTORT_ITERATIONS if self._lens else 0):
            undistorted_px = undistorted_px + points_px - self._distort_points(undistorted_px)
        return undistorted_px


def _apply_homography(homography: Array, points: Array) -> Array:
    x, y = np.moveaxis(points, -1, 0)
    scaled_x, scaled_y, scale = (row[0] * x + row[1] * y + row[2] for row in homography)
    return np.stack([scaled_x, scaled_y], axis=-1) / np.where(scale > 0, scale, np.nan)[..., None]
