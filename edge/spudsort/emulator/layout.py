"""The emulated machine's camera geometry, ejector layout and belt motion."""

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.config.site import Belt, CalibrationPoint, CameraConfig, Ejector, Geometry, Lens, Rollers, Site
from spudsort.emulator.scenarios import Scenario

BELT_WIDTH_MM = 600
FRAME_SIZE_PX = (1280, 960)
FEED_X_MM = -750
BANK_X_MM = 620
EJECTOR_PINS = (*range(9, 14), *range(16, 27))
ROLLERS = Rollers(pitch_mm=76, diameter_mm=64, turn_ratio=0.6)  # a ware tuber rotates 1.5 times in view
ACTUAL_SPEED_RATIO = 0.96  # actual / nominal belt speed
BRAKING_S = 0.5
STANDSTILL_S = 1.0
ACCELERATION_S = 0.8


def build_camera_geometry(
    target_x_mm: float,
    range_mm: float,
    tilt_deg: float,
    size_px: tuple[int, int],
    px_per_mm: float,
    radial_distortion: float,
) -> Geometry:
    """Build the geometry of a camera that sees the belt run from left to right, with rounded calibration points.

    The optical axis meets the belt's centre line at `target_x_mm`, from a distance of `range_mm` and at `tilt_deg` from
    the vertical. `px_per_mm` is the scale at that point, and `radial_distortion` is OpenCV's k1.
    """
    cos_tilt = np.cos(np.radians(tilt_deg))
    sin_tilt = np.sin(np.radians(tilt_deg))
    rotation = np.array([[cos_tilt, 0, sin_tilt], [0, -1, 0], [sin_tilt, 0, -cos_tilt]])
    position_mm = np.array([target_x_mm, BELT_WIDTH_MM / 2, 0]) - range_mm * rotation[2]
    centre_px = ((size_px[0] - 1) / 2, (size_px[1] - 1) / 2)
    lens = Lens(
        focal_px=range_mm * px_per_mm,
        centre_px=centre_px,
        distortion=(radial_distortion, -radial_distortion / 4, 0, 0, 0),
    )
    camera_matrix = np.array([[lens.focal_px, 0, centre_px[0]], [0, lens.focal_px, centre_px[1]], [0, 0, 1]])
    points_mm = np.array([(target_x_mm + x, y, 0.0) for x in (-200, 200) for y in (0, BELT_WIDTH_MM)])
    pose = cv2.Rodrigues(rotation)[0], -rotation @ position_mm
    points_px = cv2.projectPoints(points_mm, *pose, camera_matrix, np.array(lens.distortion))[0].reshape(-1, 2).round(2)
    calibration_points = tuple(
        CalibrationPoint(px=(point_px[0], point_px[1]), mm=(point_mm[0], point_mm[1]))
        for point_px, point_mm in zip(points_px.tolist(), points_mm.tolist(), strict=True)
    )
    return Geometry(camera_mm=position_mm.round(2).tolist(), points=calibration_points, lens=lens)


def build_scenario_site(scenario: Scenario) -> Site:
    """Build the site configuration that matches the emulated machine in `scenario`."""
    lane_width_mm = BELT_WIDTH_MM / len(EJECTOR_PINS)
    return Site(
        geometry=build_camera_geometry(0, 900, scenario.tilt_deg, FRAME_SIZE_PX, 1.4, -0.12),
        camera=CameraConfig(size_px=FRAME_SIZE_PX),
        belt=Belt(
            width_mm=BELT_WIDTH_MM,
            speed_mm_s=scenario.speed_mm_s,
            end_mm=BANK_X_MM if scenario.flight_mm else None,
            rollers=ROLLERS if scenario.has_rollers else None,
        ),
        ejectors=tuple(
            Ejector(
                pin=pin,
                x_mm=BANK_X_MM + scenario.flight_mm,
                y_mm=(i * lane_width_mm, (i + 1) * lane_width_mm),
                open_ms=9 + i % 4 * 2,
            )
            for i, pin in enumerate(EJECTOR_PINS)
        ),
    )


def compute_belt_travel_mm(scenario: Scenario, at_s: Array | float) -> Array:
    """Return the actual belt travel at `at_s`, including the scenario's stop and restart."""
    running_s = np.asarray(at_s, float)
    if scenario.stop_at_s is not None:
        braking_s = np.clip(running_s - scenario.stop_at_s, 0, BRAKING_S)
        standstill_s = np.clip(running_s - scenario.stop_at_s - BRAKING_S, 0, STANDSTILL_S)
        acceleration_s = np.clip(running_s - scenario.stop_at_s - BRAKING_S - STANDSTILL_S, 0, ACCELERATION_S)
        running_s = (
            running_s
            - braking_s**2 / (2 * BRAKING_S)
            - standstill_s
            - acceleration_s
            + acceleration_s**2 / (2 * ACCELERATION_S)
        )
    return ACTUAL_SPEED_RATIO * scenario.speed_mm_s * running_s


def compute_belt_speed_mm_s(scenario: Scenario, at_s: float) -> float:
    return (
        float(compute_belt_travel_mm(scenario, at_s + 0.0005) - compute_belt_travel_mm(scenario, at_s - 0.0005)) / 0.001
    )
