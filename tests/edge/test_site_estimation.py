"""Motion estimation, and the site that is built from it."""

import math

import cv2
import numpy as np
import pytest
from fake_belt import HEALTHY_BGR, FakeDetector

from spudsort.cameras.base import Frame
from spudsort.errors import InputError
from spudsort.geometry.camera_model import CameraModel
from spudsort.geometry.visible_range import compute_visible_range
from spudsort.motion_estimation import MAX_SEARCH_S, ImageMotion, estimate_image_motion
from spudsort.site_estimation import build_overhead_site

SIZE_PX = (480, 360)  # at 1 px/mm
NOISE_TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).normal(70, 90, (SIZE_PX[1], 1500)), (0, 0), 2).astype(
    np.uint8
)
RIBBED_TEXTURE = np.tile(np.uint8(40 + 60 * (np.arange(1500) % 30 < 10)), (SIZE_PX[1], 1))


def generate_tubers(spacing_mm, length_mm=8000):
    """Return (x, y, diameter) in mm for tubers at random positions in three 100 mm lanes."""
    rng = np.random.default_rng(1)
    return [
        (x_mm + rng.uniform(-10, 10), 80 + 100 * lane + rng.uniform(-15, 15), rng.uniform(40, 60))
        for x_mm in range(-length_mm, 500, 90)
        for lane in range(3)
        if rng.uniform() < 30 / spacing_mm
    ]


def render_frames(
    get_travel_mm, tubers, *, surface=NOISE_TEXTURE, surface_ratio=1, fps=30, duration_s=2.5, static_objects=()
):
    """Render a belt that runs to the right. `static_objects` do not move with the belt."""
    for index in range(round(fps * duration_s)):
        travel_mm = get_travel_mm(index / fps)
        columns = (np.arange(SIZE_PX[0]) - round(surface_ratio * travel_mm)) % surface.shape[1]
        image = cv2.cvtColor(np.ascontiguousarray(surface[:, columns]), cv2.COLOR_GRAY2BGR)
        for x_mm, y_mm, diameter_mm in [*((x + travel_mm, y, diameter) for x, y, diameter in tubers), *static_objects]:
            if -diameter_mm < x_mm < SIZE_PX[0] + diameter_mm:
                cv2.circle(image, (round(x_mm), round(y_mm)), round(diameter_mm / 2), HEALTHY_BGR, -1)
        yield Frame(image, index / fps)


def estimate_velocity(frames, px_per_mm=1):
    motion = estimate_image_motion(frames, FakeDetector(), px_per_mm)
    assert motion.source == "tubers"
    return motion.velocity_px_s


@pytest.mark.parametrize(
    ("speed_mm_s", "spacing_mm", "options"),
    [
        pytest.param(900, 300, {"surface": RIBBED_TEXTURE}, id="ribs that advance one pitch per frame"),
        pytest.param(300, 100, {"surface_ratio": -0.6}, id="roller surface that moves backwards"),
        pytest.param(1000, 900, {}, id="sparse"),
        pytest.param(2500, 30, {}, id="fast and full"),
        pytest.param(1000, 30, {"fps": 10}, id="low frame rate"),
        pytest.param(40, 60, {}, id="slow"),
        pytest.param(
            500, 400, {"static_objects": [(x, 20, 26) for x in range(40, 460, 50)]}, id="row of static objects"
        ),
    ],
)
def test_estimated_velocity_matches_the_tuber_velocity(speed_mm_s, spacing_mm, options):
    frames = render_frames(lambda time_s: speed_mm_s * time_s, generate_tubers(spacing_mm), **options)
    assert estimate_velocity(frames) == pytest.approx((speed_mm_s, 0), abs=0.03 * speed_mm_s)


@pytest.mark.parametrize("speed_mm_s", [1400, 2250])
def test_tubers_in_every_roller_gap_do_not_alias(speed_mm_s):
    """At 30 frames/s the tubers advance 0.6 and 1 pitch per frame, and differ only slightly in size and lane."""
    rng = np.random.default_rng(2)
    tubers = [
        (x_mm, y_mm + rng.uniform(-8, 8), rng.uniform(45, 58)) for x_mm in range(-6000, 500, 75) for y_mm in (100, 250)
    ]
    frames = render_frames(lambda time_s: speed_mm_s * time_s, tubers)
    assert estimate_velocity(frames) == pytest.approx((speed_mm_s, 0), abs=30)


@pytest.mark.parametrize(("quarter_turns", "expected"), [(1, (0, -600)), (2, (-600, 0)), (3, (0, 600))])
def test_direction_is_estimated_despite_a_scale_error(quarter_turns, expected):
    frames = render_frames(lambda time_s: 600 * time_s, generate_tubers(100), duration_s=1.2)
    rotated = (Frame(np.rot90(frame.image, quarter_turns).copy(), frame.exposed_at_s) for frame in frames)
    assert estimate_velocity(rotated, px_per_mm=1.33) == pytest.approx(expected, abs=15)


@pytest.mark.parametrize("travel_mm", [(0, 0, 0, 1400), (0, -300, -300, 1100)], ids=["stop", "reverse jog"])
def test_stop_or_reverse_jog_at_the_start_is_ignored(travel_mm):
    frames = render_frames(
        lambda time_s: np.interp(time_s, (0, 0.7, 3, 5), travel_mm), generate_tubers(100), fps=15, duration_s=5
    )
    assert estimate_velocity(frames) == pytest.approx((700, 0), abs=20)


def test_empty_belt_is_measured_from_its_surface():
    motion = estimate_image_motion(render_frames(lambda time_s: 600 * time_s, []), FakeDetector(), 1)
    assert motion.source == "surface"
    assert motion.velocity_px_s == pytest.approx((600, 0), abs=15)


def test_search_of_a_motionless_video_is_bounded():
    image = next(render_frames(lambda _: 0, generate_tubers(60))).image[:128, :160]
    frames = (Frame(image, index / 30) for index in range(10**6))
    assert estimate_image_motion(frames, FakeDetector(), 1) is None
    assert next(frames).exposed_at_s < MAX_SEARCH_S + 1


def build_site(angle_deg, view_width_mm=400, size_px=(1200, 800)):
    velocity_px_s = (1000 * math.cos(math.radians(angle_deg)), 1000 * math.sin(math.radians(angle_deg)))
    motion = ImageMotion(velocity_px_s, "surface")
    return build_overhead_site(motion, size_px, 30, view_width_mm, has_rollers=False, banks=["feed", "waste"])


@pytest.mark.parametrize(
    ("angle_deg", "direction", "px_per_mm"),
    [(0, "right", 2), (90, "down", 3), (180, "left", 2), (-90, "up", 3), (-174, "left", 2), (82, "down", 3)],
)
def test_site_maps_the_motion_to_positive_x_at_the_scale_of_the_view(angle_deg, direction, px_per_mm):
    estimate = build_site(angle_deg)
    site = estimate.site
    camera = CameraModel(site.geometry)
    step_px = 100 * px_per_mm * np.array([math.cos(math.radians(angle_deg)), math.sin(math.radians(angle_deg))])
    points_mm = camera.to_plane(np.array([(0, 0), step_px]) + np.array([599.5, 399.5]), 0)
    assert points_mm == pytest.approx(np.array([(0, 0), (100, 0)]) + np.array([0, site.belt.width_mm / 2]), abs=0.01)
    assert (estimate.direction, site.belt.speed_mm_s) == (direction, pytest.approx(1000 / px_per_mm))
    assert {ejector.bank for ejector in site.ejectors} == {"feed", "waste"}
    visible_range = compute_visible_range(site, camera, (1200, 800))
    assert visible_range.end_mm - visible_range.start_mm > 200
    assert visible_range.end_mm < site.ejectors[0].x_mm


@pytest.mark.parametrize(
    ("arguments", "message"), [((35,), "35°.*Turn the camera"), ((90, 150), "100 mm along the belt.*140 mm")]
)
def test_unusable_view_is_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        build_site(*arguments)
