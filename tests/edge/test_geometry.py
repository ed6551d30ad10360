"""The camera model, the rectifier, the visible range and the flat-field correction."""

import cv2
import numpy as np
import pytest
from fake_belt import make_site
from hypothesis import given
from hypothesis import strategies as st

from spudsort.config.site import CameraConfig, FlatField
from spudsort.emulator.layout import build_camera_geometry
from spudsort.geometry.camera_model import CameraModel
from spudsort.geometry.rectifier import Rectifier
from spudsort.geometry.visible_range import compute_visible_range
from spudsort.vision.flat_field import FlatFieldCorrection

POINTS_MM = st.tuples(st.floats(-250, 250), st.floats(0, 600), st.floats(0, 60))


@given(st.floats(-35, 35), st.floats(-0.25, 0.1), POINTS_MM)
def test_projection_matches_opencv_and_round_trips_at_any_height(tilt_deg, k1, point_mm):
    geometry = build_camera_geometry(0, 900, tilt_deg, (1280, 960), 1.4, k1)
    cos, sin = np.cos(np.radians(tilt_deg)), np.sin(np.radians(tilt_deg))
    rotation = np.array([[cos, 0, sin], [0, -1, 0], [sin, 0, -cos]])
    camera_point_mm = rotation @ np.subtract(point_mm, geometry.camera_mm)
    camera_matrix = np.array([[1260, 0, 639.5], [0, 1260, 479.5], [0, 0, 1]])
    distortion = np.array(geometry.lens.distortion)
    expected_px, _ = cv2.projectPoints(camera_point_mm[None], np.zeros(3), np.zeros(3), camera_matrix, distortion)

    camera = CameraModel(geometry)
    actual_px = camera.project_points(np.array([point_mm[:2]]), point_mm[2])
    assert actual_px.ravel() == pytest.approx(expected_px.ravel(), abs=0.05)
    assert camera.to_plane(actual_px, point_mm[2])[0] == pytest.approx(point_mm[:2], abs=0.01)


@given(st.floats(-35, 35))
def test_image_size_is_estimated_from_the_calibration_points(tilt_deg):
    geometry = build_camera_geometry(0, 900, tilt_deg, (1280, 960), 1.2, 0).model_copy(update={"lens": None})
    assert CameraModel(geometry).estimate_image_size_px() == pytest.approx((1280, 960), abs=2)


@pytest.mark.parametrize("px_per_mm", [1, 2, 6])
def test_disc_is_rectified_to_its_belt_position_at_any_camera_resolution(px_per_mm):
    size_px = (640 * px_per_mm, 720 * px_per_mm)
    camera = CameraModel(build_camera_geometry(0, 900, 25, size_px, px_per_mm, -0.1))
    frame = np.zeros(size_px[::-1], np.uint8)
    contour_mm = (70, 420) + 9 * np.array([(np.cos(angle), np.sin(angle)) for angle in np.radians(range(0, 360, 10))])
    cv2.fillPoly(frame, [(16 * camera.project_points(contour_mm, 25)).round().astype(np.int32)], 255, cv2.LINE_AA, 4)
    rectifier = Rectifier(camera, corner_mm=(-200, 0), shape=(600, 400), px_per_mm=1, z_mm=25)
    moments = cv2.moments(rectifier(frame))
    centroid_px = np.array([moments["m10"], moments["m01"]]) / moments["m00"] + 0.5
    assert rectifier.to_mm(np.tile(centroid_px, 2))[:2] == pytest.approx((70, 420), abs=0.3)


def test_visible_range_is_clipped_to_the_belt_end():
    site = make_site(end_mm=100, x_mm=300)
    visible_range = compute_visible_range(site, CameraModel(site.geometry), site.camera.size_px)
    assert (visible_range.start_mm, visible_range.end_mm) == pytest.approx((-272, 100), abs=3)


def test_flat_field_gains_are_interpolated_inside_the_frame_and_clamped_outside():
    site = make_site()
    assert FlatFieldCorrection(site).compute_gains(np.zeros((5, 2))) is None
    flat_field = FlatField(blue=[[1, 2], [3, 4]], green=[[1.5]], red=[[1, 0.5, 2]])
    site = site.model_copy(update={"camera": CameraConfig(size_px=(201, 101), correction=flat_field)})
    points_px = np.array([[[0, 0], [200, 0], [50, 50]], [[900, 900], [-5, 100], [np.nan] * 2]])
    expected_gains = [[[1, 1.5, 1], [2, 1.5, 2], [2.25, 1.5, 0.75]], [[4, 1.5, 2], [3, 1.5, 1], [2.5, 1.5, 0.5]]]
    assert FlatFieldCorrection(site).compute_gains(points_px) == pytest.approx(np.array(expected_gains))
