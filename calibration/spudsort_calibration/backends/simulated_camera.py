"""The simulated machine's camera, with defocus and tinted, uneven lighting. Renders the calibration targets."""

from collections.abc import Iterable

import cv2
import numpy as np

from spudsort.arrays import Array, Image, sample_image
from spudsort.config.site import CameraConfig
from spudsort.emulator.camera_renderer import (
    RAIL_WIDTH_MM,
    TEXTURE_PX_PER_MM,
    CameraRenderer,
    PosedObject,
    generate_belt_loop_texture,
)
from spudsort.emulator.layout import BELT_WIDTH_MM, FRAME_SIZE_PX
from spudsort.emulator.scenarios import Scenario
from spudsort_calibration.backends.ground_truth import GroundTruth
from spudsort_calibration.calibration_sheet import PAPER_SIZES_MM, render_calibration_sheet
from spudsort_calibration.measurement.exposure import GAMMA

PAPER_LEVEL = 215
INK_LEVEL = 28
SHEET_PX_PER_MM = 3
NOMINAL_TOTAL_EXPOSURE = 2000  # microseconds × gain
NEUTRAL_COLOUR_GAINS = (1.55, 2.3)
BOLT_PITCH_MM = 150
BOLT_RADIUS_MM = 5


class SimulatedCamera:
    """Each `render_*` method returns an ideal scene at belt position `travel_mm`, as input for `capture_image`."""

    def __init__(self, ground_truth: GroundTruth) -> None:
        self._flicker_depth = ground_truth.flicker_depth
        rng = np.random.default_rng([ground_truth.seed, 1])
        belt_texture = generate_belt_loop_texture(Scenario(belt_colour="blue"), rng)
        geometry = ground_truth.site.geometry
        self._renderer = CameraRenderer(geometry, FRAME_SIZE_PX, belt_texture, has_rollers=False, rng=rng)
        self.model = self._renderer.model
        x_mm, y_mm = self._renderer.belt_plane_mm[..., 0], self._renderer.belt_plane_mm[..., 1]
        self.view_start_mm = float(x_mm.min())
        sheet_image = np.asarray(render_calibration_sheet(PAPER_SIZES_MM["a4"], SHEET_PX_PER_MM))
        sheet_levels = sheet_image * np.float32((PAPER_LEVEL - INK_LEVEL) / 255) + INK_LEVEL
        self._sheet_texture = np.dstack([cv2.GaussianBlur(sheet_levels, (0, 0), 0.9), np.ones_like(sheet_levels)])
        self._belt_mask = cv2.inRange(y_mm.copy(), np.array(0.0), np.array(float(BELT_WIDTH_MM)))
        rail_offsets_mm = np.abs(y_mm - BELT_WIDTH_MM / 2) - (BELT_WIDTH_MM + RAIL_WIDTH_MM) / 2
        bolt_distances_mm = np.hypot(x_mm % BOLT_PITCH_MM - BOLT_PITCH_MM / 2, rail_offsets_mm)
        bolt_shading = 1 - 0.7 * np.clip((BOLT_RADIUS_MM - bolt_distances_mm) * TEXTURE_PX_PER_MM, 0, 1)
        y, x = np.ogrid[-1 : 1 : FRAME_SIZE_PX[1] * 1j, -1 : 1 : FRAME_SIZE_PX[0] * 1j]
        channel_gains = [bolt_shading * (1 + 0.07 * y + tint * x) for tint in (-0.02, 0.01, 0.04)]
        self._illumination = (200 * np.dstack(channel_gains)).astype(np.uint8)

    def render_belt(self, travel_mm: float, posed_objects: Iterable[PosedObject] = ()) -> Image:
        return self._renderer.render_scene(travel_mm, posed_objects)

    def render_paper(self, travel_mm: float) -> Image:
        paper_image = np.full((*FRAME_SIZE_PX[::-1], 3), PAPER_LEVEL, np.uint8)
        return cv2.copyTo(paper_image, self._belt_mask, self.render_belt(travel_mm))

    def render_sheet(self, travel_mm: float, rotation: Array, centre_mm: Array) -> Image:
        """Render the calibration sheet at `centre_mm`. The columns of `rotation` are its x axis, y axis and normal."""
        scene = self.render_belt(travel_mm)
        camera_mm = self.model.position_mm
        boundary = np.array([(x, y) for x in (-0.5, 0, 0.5) for y in (-0.5, 0, 0.5)])
        boundary_mm = centre_mm + boundary * PAPER_SIZES_MM["a4"] @ rotation[:, :2].T
        boundary_px = self.model.project_points(boundary_mm[:, :2], boundary_mm[:, 2])
        if not np.isfinite(boundary_px).all():
            return scene
        box_px = np.clip([boundary_px.min(axis=0) - 4, boundary_px.max(axis=0) + 4], 0, FRAME_SIZE_PX)
        (left, top), (right, bottom) = box_px.astype(int)
        if left == right or top == bottom:
            return scene
        belt_to_ray = np.c_[np.eye(3)[:, :2], -camera_mm]
        height, width = self._sheet_texture.shape[:2]
        sheet_to_texture = np.array(
            [[SHEET_PX_PER_MM, 0, (width - 1) / 2], [0, -SHEET_PX_PER_MM, (height - 1) / 2], [0, 0, 1]]
        )
        homography = sheet_to_texture @ np.linalg.inv(np.c_[rotation[:, :2], centre_mm - camera_mm]) @ belt_to_ray
        texture_px = cv2.perspectiveTransform(self._renderer.belt_plane_mm[top:bottom, left:right].copy(), homography)
        levels, alpha = np.moveaxis(sample_image(self._sheet_texture, texture_px), -1, 0)[..., None]
        scene[top:bottom, left:right] = scene[top:bottom, left:right] * (1 - alpha) + levels
        return scene

    def capture_image(
        self, scene: Image, settings: CameraConfig, speed_mm_s: float, time_s: float, defocus_px: float = 0
    ) -> Image:
        """Return `scene` with the lighting at `time_s`, motion blur, defocus, the gains of `settings` and noise."""
        lamp_level = 1 + self._flicker_depth * np.sin(2 * np.pi * 100 * time_s)
        red_gain, blue_gain = np.divide(settings.colour_gains, NEUTRAL_COLOUR_GAINS)
        relative_exposure = lamp_level * settings.exposure_us * settings.gain / NOMINAL_TOTAL_EXPOSURE
        gains = (relative_exposure * np.array([blue_gain, 1, red_gain])) ** (1 / GAMMA)
        image = cv2.multiply(scene, self._illumination, scale=1 / 240)  # the scale prevents clipping
        image = self._renderer.apply_lens_effects(image, speed_mm_s * settings.exposure_us / 1e6)
        if defocus_px:
            image = cv2.GaussianBlur(image, (0, 0), defocus_px)
        return self._renderer.add_sensor_noise(cv2.transform(image, np.diag(1.2 * gains)))
