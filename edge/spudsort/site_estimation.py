"""Build a site in memory from a video and the width of its view, for a vertical overhead camera."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from spudsort.config.site import Belt, CalibrationPoint, CameraConfig, Ejector, Geometry, Rollers, Site
from spudsort.errors import InputError
from spudsort.geometry.visible_range import MAX_RANGE_LENGTH_MM, TYPICAL_LENGTH_MM, TYPICAL_WIDTH_MM
from spudsort.inference.detector import Detector
from spudsort.media.video import Video
from spudsort.motion_estimation import MAX_SEARCH_S, ImageMotion, MotionSource, estimate_image_motion

# The lens height, as a multiple of the view's longer side: 0.7 for a phone, 1.5 or more for a machine's camera.
# It only corrects the parallax of a tuber's outline, which is about 3% of its size.
CAMERA_HEIGHT_RATIO = 1.2
MIN_CAMERA_HEIGHT_MM = 400
TYPICAL_ROLLERS = Rollers(pitch_mm=75, diameter_mm=62)
BELT_WIDTH_RANGE_MM = (100, 3000)
BELT_SPEED_RANGE_MM_S = (30, 6000)
MIN_SIDE_PX = 64
MIN_SKEW_DEG = 1.0  # the precision of the measured direction
SKEWED_END_WIDTH_FRACTION = 0.95  # of the belt's width, that is visible at each end of a skewed view
MIN_SKEWED_WIDTH_FRACTION = 0.75  # of the view's width; with less, too many tubers would pass uncounted
LANE_WIDTH_MM = 40
MAX_EJECTOR_COUNT = 256
EJECTOR_LEAD_S = 0.1  # plus two frame intervals: the travel time from the end of the view to the virtual ejectors
DIRECTIONS = ("right", "down", "left", "up")


@dataclass(frozen=True, slots=True)
class EstimatedSite:
    site: Site
    direction: str  # of travel in the frame: one of DIRECTIONS
    skew_deg: float  # clockwise from `direction`
    motion_source: MotionSource


def estimate_site(
    video: Video, detector: Detector, view_width_mm: float, *, has_rollers: bool, banks: Collection[str]
) -> EstimatedSite:
    """Measure the motion in `video`, and build its site. `view_width_mm` is measured across the direction of travel."""
    width_px, height_px = video.size_px
    if min(video.size_px) < MIN_SIDE_PX:
        raise InputError(f"{video.path}: its frames are {width_px}×{height_px}. Each side needs {MIN_SIDE_PX} pixels.")
    # Until the direction is known, either side may be the one that measures `view_width_mm`.
    motion = estimate_image_motion(video.iter_frames(), detector, math.sqrt(width_px * height_px) / view_width_mm)
    if motion is None:
        raise InputError(
            video.error_message
            or f"{video.path}: no motion was found in its first {MAX_SEARCH_S} s. Record tubers on the running belt "
            f"from a fixed camera, and check that the view is {view_width_mm:g} mm wide (--view-width-mm)."
        )
    try:
        return build_overhead_site(
            motion, video.size_px, video.fps, view_width_mm, has_rollers=has_rollers, banks=banks
        )
    except InputError as error:
        raise InputError(f"{video.path}: {error}") from error


def build_overhead_site(
    motion: ImageMotion,
    size_px: tuple[int, int],
    fps: float,
    view_width_mm: float,
    *,
    has_rollers: bool,
    banks: Collection[str],
) -> EstimatedSite:
    """Build a site whose belt fills the view, with a row of virtual ejectors for each of `banks` downstream of it."""
    angle_deg = math.degrees(math.atan2(motion.velocity_px_s[1], motion.velocity_px_s[0]))
    quarter_turns = round(angle_deg / 90)
    skew_deg = angle_deg - 90 * quarter_turns
    skew_deg = skew_deg if abs(skew_deg) >= MIN_SKEW_DEG else 0.0
    along_px, across_px = size_px[::-1] if quarter_turns % 2 else size_px
    px_per_mm = across_px / view_width_mm
    view_length_mm = along_px / px_per_mm
    if view_length_mm < 2 * TYPICAL_LENGTH_MM:
        raise InputError(
            f"with --view-width-mm {view_width_mm:g} it shows {view_length_mm:.0f} mm along the belt, and the minimum "
            f"is {2 * TYPICAL_LENGTH_MM} mm. Check the width, or raise the camera."
        )
    belt_width_mm = _compute_belt_width_mm(view_width_mm, view_length_mm, skew_deg)
    camera_height_mm = np.clip(CAMERA_HEIGHT_RATIO * max(view_width_mm, view_length_mm), MIN_CAMERA_HEIGHT_MM, 10_000)
    belt = Belt(
        width_mm=np.clip(belt_width_mm, *BELT_WIDTH_RANGE_MM),
        speed_mm_s=BELT_SPEED_RANGE_MM_S[0],
        rollers=TYPICAL_ROLLERS if has_rollers else None,
    )
    # Tubers are nearer to the lens than the belt is, so they appear to move faster.
    height_mm = belt.compute_centre_height_mm(TYPICAL_WIDTH_MM) if motion.source == "tubers" else 0
    speed_mm_s = math.hypot(*motion.velocity_px_s) / px_per_mm * (1 - height_mm / camera_height_mm)
    belt = belt.model_copy(update={"speed_mm_s": float(np.clip(speed_mm_s, *BELT_SPEED_RANGE_MM_S))})
    calibration_points = _build_calibration_points(size_px, px_per_mm, 90 * quarter_turns + skew_deg, belt.width_mm)
    ejector_x_mm = min(view_length_mm, MAX_RANGE_LENGTH_MM) / 2 + belt.speed_mm_s * (EJECTOR_LEAD_S + 2 / fps)
    site = Site(
        geometry=Geometry(camera_mm=(0, belt.width_mm / 2, camera_height_mm), points=calibration_points),
        camera=CameraConfig().model_copy(update={"size_px": size_px, "fps": fps}),
        belt=belt,
        ejectors=_build_ejectors(ejector_x_mm, belt.width_mm, banks),
    )
    return EstimatedSite(
        site=site, direction=DIRECTIONS[quarter_turns % 4], skew_deg=skew_deg, motion_source=motion.source
    )


def _compute_belt_width_mm(view_width_mm: float, view_length_mm: float, skew_deg: float) -> float:
    """The width of the strip that stays in the view. In a skewed view, tubers near the sides leave it early."""
    skew_rad = math.radians(abs(skew_deg))
    inscribed_width_mm = (view_width_mm - min(view_length_mm, MAX_RANGE_LENGTH_MM) * math.sin(skew_rad)) / math.cos(
        skew_rad
    )
    belt_width_mm = min(inscribed_width_mm / SKEWED_END_WIDTH_FRACTION, view_width_mm)
    if belt_width_mm < MIN_SKEWED_WIDTH_FRACTION * view_width_mm:
        raise InputError(
            f"the belt runs at {abs(skew_deg):.0f}° to the side of the frame, so only {belt_width_mm:.0f} of "
            f"{view_width_mm:g} mm stay in view. Turn the camera until the belt is parallel to a side."
        )
    return belt_width_mm


def _build_calibration_points(
    size_px: tuple[int, int], px_per_mm: float, angle_deg: float, width_mm: float
) -> tuple[CalibrationPoint, ...]:
    """Build four points for a belt at `angle_deg` clockwise from the right, with x = 0 at the frame's centre."""
    angle_rad = math.radians(angle_deg)
    x_axis_px = px_per_mm * np.array([math.cos(angle_rad), math.sin(angle_rad)])
    y_axis_px = np.array([x_axis_px[1], -x_axis_px[0]])  # to the left, facing downstream
    centre_px = (np.array(size_px) - 1) / 2
    calibration_points = []
    for x_mm in (-TYPICAL_LENGTH_MM, TYPICAL_LENGTH_MM):
        for y_mm in (0, width_mm):
            column_px, row_px = centre_px + x_mm * x_axis_px + (y_mm - width_mm / 2) * y_axis_px
            calibration_points.append(CalibrationPoint(px=(column_px, row_px), mm=(x_mm, y_mm)))
    return tuple(calibration_points)


def _build_ejectors(x_mm: float, width_mm: float, banks: Collection[str]) -> tuple[Ejector, ...]:
    lane_count = min(math.ceil(width_mm / LANE_WIDTH_MM), MAX_EJECTOR_COUNT // len(banks))
    lane_width_mm = width_mm / lane_count
    ejectors: list[Ejector] = []
    for bank in banks:
        for lane_index in range(lane_count):
            y_mm = (lane_index * lane_width_mm, (lane_index + 1) * lane_width_mm)
            # Not validated: the bank's name comes from a recipe, which accepts more names than a site file does.
            ejectors.append(Ejector.model_construct(pin=len(ejectors), x_mm=x_mm, y_mm=y_mm, bank=bank))
    return tuple(ejectors)
