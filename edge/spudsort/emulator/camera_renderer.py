"""Render the emulated belt through the sorter's camera model."""

from collections.abc import Iterable

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array, Image, sample_image
from spudsort.config.site import Geometry
from spudsort.emulator import raycast
from spudsort.emulator.belt_texture import BELT_BGR, compute_roller_profile, generate_belt_texture
from spudsort.emulator.layout import BELT_WIDTH_MM, ROLLERS
from spudsort.emulator.noise import jitter_colour
from spudsort.emulator.object_factory import SyntheticObject
from spudsort.emulator.scenarios import Scenario
from spudsort.geometry.camera_model import CameraModel

TEXTURE_PX_PER_MM = 1.5
BELT_TEXTURE_LENGTH_MM = 2000
RAIL_WIDTH_MM = 40
EXPOSURE_S = 0.0008
SENSOR_NOISE_STD = 1.8
COARSE_GRID_STEP_PX = 8
LIGHT = raycast.Light()

PosedObject = tuple[SyntheticObject, Array, Array]  # the object, its rotation matrix and its origin in mm


def generate_belt_loop_texture(scenario: Scenario, rng: Generator) -> Image:
    """Generate the texture of the full belt loop, with a steel rail on each side."""
    shape = (int(BELT_WIDTH_MM * TEXTURE_PX_PER_MM), int(BELT_TEXTURE_LENGTH_MM * TEXTURE_PX_PER_MM))
    belt = generate_belt_texture(
        shape, TEXTURE_PX_PER_MM, jitter_colour(BELT_BGR[scenario.belt_colour], rng, 0.05), 0.55, rng
    )
    rail_profile = np.interp(
        np.linspace(0, 1, int(RAIL_WIDTH_MM * TEXTURE_PX_PER_MM)), (0, 0.5, 0.8, 0.93, 1), (92, 118, 168, 120, 25)
    )
    rail = np.broadcast_to(rail_profile.astype(np.uint8)[:, None, None], (len(rail_profile), shape[1], 3))
    return np.vstack([rail, belt, rail[::-1]])


class CameraRenderer:
    """Renders frames of `size_px` (width, height) for a camera with the given `geometry`.

    `belt_texture` is the output of `generate_belt_loop_texture`. With `has_rollers`, the texture is wrapped around
    rollers. `rng` supplies the sensor noise.
    """

    def __init__(
        self, geometry: Geometry, size_px: tuple[int, int], belt_texture: Image, has_rollers: bool, rng: Generator
    ) -> None:
        self.model = CameraModel(geometry)
        self._size_px = size_px
        self._belt_texture = belt_texture
        self._has_rollers = has_rollers
        self._rng = rng
        columns, rows = (
            (np.arange(-1, length_px // COARSE_GRID_STEP_PX + 2) + 0.5) * COARSE_GRID_STEP_PX - 0.5
            for length_px in size_px
        )
        coarse_mm = self.model.to_plane(np.dstack(np.meshgrid(columns, rows)), 0).astype(np.float32)
        padded_mm = cv2.resize(coarse_mm, None, fx=COARSE_GRID_STEP_PX, fy=COARSE_GRID_STEP_PX)
        belt_plane_mm = padded_mm[COARSE_GRID_STEP_PX:, COARSE_GRID_STEP_PX:][: size_px[1], : size_px[0]]
        self.belt_plane_mm = belt_plane_mm  # the intersection of each pixel's ray with the belt plane
        self._rays = (np.dstack([belt_plane_mm, np.zeros(size_px[::-1])]) - self.model.position_mm).astype(np.float32)
        self._min_x_mm = float(belt_plane_mm[..., 0].min()) - 2
        self._columns = np.arange(int((np.ptp(belt_plane_mm[..., 0]) + 4) * TEXTURE_PX_PER_MM) + 2)
        texture_origin_mm = np.array([self._min_x_mm, -RAIL_WIDTH_MM], np.float32)
        self._remap_coordinates = (belt_plane_mm - texture_origin_mm) * np.float32(TEXTURE_PX_PER_MM)
        self._px_per_mm = 1 / float(np.median(np.linalg.norm(np.diff(belt_plane_mm[size_px[1] // 2], axis=0), axis=1)))

        y, x = np.ogrid[-1 : 1 : size_px[1] * 1j, -1 : 1 : size_px[0] * 1j]
        self._vignette = cv2.cvtColor((216 - 20 * (x * x + y * y)).astype(np.uint8), cv2.COLOR_GRAY2BGR)
        noise = rng.standard_normal(size_px[0] * size_px[1] * 4, np.float32)
        self._sensor_noise = (128 + 16 * noise).clip(0, 255).astype(np.uint8)

    def render_frame(self, travel_mm: float, speed_mm_s: float, posed_objects: Iterable[PosedObject]) -> Image:
        """Render `posed_objects` after `travel_mm` of belt travel, with motion blur, vignetting and sensor noise."""
        scene = self.render_scene(travel_mm, posed_objects)
        return self.add_sensor_noise(self.apply_lens_effects(scene, speed_mm_s * EXPOSURE_S))

    def render_scene(self, travel_mm: float, posed_objects: Iterable[PosedObject]) -> Image:
        """Render the belt, `posed_objects` and their shadows, without lens effects or sensor noise."""
        frame = self._render_belt_surface(travel_mm)
        renderings = [
            rendering
            for posed_object in sorted(posed_objects, key=lambda posed: posed[2][2])
            if (rendering := self._render_object(*posed_object))
        ]
        for region, rendered in renderings:
            shadow_offset_px = max(rendered.alpha.shape) / 30
            shadow = cv2.warpAffine(
                rendered.alpha,
                np.array([[1, 0, shadow_offset_px], [0, 1, -shadow_offset_px]]),
                rendered.alpha.shape[::-1],
            )
            frame[region] = frame[region] * (1 - 0.6 * cv2.GaussianBlur(shadow, (0, 0), shadow_offset_px))[..., None]
        for region, rendered in renderings:
            frame[region] = (frame[region] + rendered.alpha[..., None] * (rendered.colour - frame[region])).clip(0, 255)
        return frame

    def apply_lens_effects(self, frame: Image, motion_blur_mm: float) -> Image:
        """Apply defocus, horizontal motion blur of length `motion_blur_mm`, and vignetting to `frame`."""
        motion_blur_px = motion_blur_mm * self._px_per_mm
        frame = cv2.GaussianBlur(frame, (5, 3), (0.25 + motion_blur_px**2 / 12) ** 0.5, sigmaY=0.5)
        return cv2.multiply(frame, self._vignette, scale=1 / 200)

    def add_sensor_noise(self, frame: Image) -> Image:
        start_index = self._rng.integers(len(self._sensor_noise) - frame.size)
        noise = self._sensor_noise[start_index:][: frame.size].reshape(frame.shape)
        return cv2.addWeighted(frame, 1, noise, SENSOR_NOISE_STD / 16, -8 * SENSOR_NOISE_STD)

    def _render_belt_surface(self, travel_mm: float) -> Image:
        offset_px, subpixel_offset_px = divmod((self._min_x_mm - travel_mm) * TEXTURE_PX_PER_MM, 1)
        columns = self._columns + int(offset_px)
        if self._has_rollers:
            along_mm = columns / TEXTURE_PX_PER_MM
            brightness, angle_rad = compute_roller_profile(along_mm, ROLLERS.pitch_mm, ROLLERS.diameter_mm)
            circumference_mm = np.pi * ROLLERS.diameter_mm
            arc_length_mm = (angle_rad * ROLLERS.diameter_mm / 2 + ROLLERS.turn_ratio * travel_mm) % circumference_mm
            columns = ((along_mm // ROLLERS.pitch_mm * 230 + arc_length_mm) * TEXTURE_PX_PER_MM).astype(int)
        strip = np.take(self._belt_texture, columns % self._belt_texture.shape[1], axis=1)
        if self._has_rollers:
            roller_rows = strip[int(RAIL_WIDTH_MM * TEXTURE_PX_PER_MM) : -int(RAIL_WIDTH_MM * TEXTURE_PX_PER_MM)]
            roller_rows[:] = cv2.convertScaleAbs(
                roller_rows * np.repeat(brightness[:, None], 3, axis=1).astype(np.float32)
            )
        return sample_image(
            strip, cv2.add(self._remap_coordinates, np.array([subpixel_offset_px, 0, 0, 0])), cv2.BORDER_REPLICATE
        )

    def _render_object(
        self, synthetic_object: SyntheticObject, rotation: Array, origin_mm: Array
    ) -> tuple[tuple[slice, slice], raycast.RenderedObject] | None:
        """Return the frame region and the rendering of `synthetic_object`, or None if it is outside the frame."""
        points_mm = synthetic_object.surface_points_mm @ rotation.T + origin_mm
        points_px = self.model.project_points(points_mm[:, :2], points_mm[:, 2])
        if not np.isfinite(points_px).all():
            return None
        margin_px = 0.14 * np.ptp(points_px, axis=0).max() + 3  # includes the object's shadow
        x0, y0 = np.maximum(points_px.min(axis=0) - margin_px, 0).astype(int)
        x1, y1 = np.minimum(points_px.max(axis=0) + margin_px, self._size_px).astype(int)
        if min(x1 - x0, y1 - y0) < margin_px:
            return None
        region = (slice(y0, y1), slice(x0, x1))
        return region, raycast.render_object(
            synthetic_object, rotation, self.model.position_mm - origin_mm, self._rays[region], LIGHT
        )
