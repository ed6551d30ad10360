"""Textures of worn belting and rollers. Columns run along the belt, and the last column wraps to the first."""

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array, Image
from spudsort.emulator.noise import apply_linear_ramp, generate_periodic_noise, jitter_colour
from spudsort.emulator.skin_texture import SOIL_BGR

BELT_BGR = {
    "black": (38, 37, 36),
    "blue": (158, 92, 40),
    "green": (74, 98, 44),
    "grey": (112, 114, 114),
    "white": (212, 216, 216),
}


def generate_belt_texture(
    shape: tuple[int, int], px_per_mm: float, bgr: Array, dirt_level: float, rng: Generator
) -> Image:
    """Generate rubber of colour `bgr` with lengthwise scuffs, dust and soil. `dirt_level` ranges from 0 to 1."""

    def generate_noise(across_mm: float, along_mm: float) -> Array:
        return generate_periodic_noise(shape, (across_mm * px_per_mm, along_mm * px_per_mm), rng)

    fine_noise = generate_noise(1.5, 1.5)
    wear_gain = 1 + 0.03 * fine_noise + 0.03 * generate_noise(2.5, 160) + 0.025 * generate_noise(40, 300)
    dust_opacity = (
        dirt_level
        * 0.4
        * apply_linear_ramp(generate_noise(60, 110) + 0.5 * generate_noise(12, 20) + 0.35 * fine_noise, -0.6, 2.8)
    )
    layers = np.dstack([wear_gain * (1 - dust_opacity), dust_opacity])
    image = cv2.convertScaleAbs(cv2.transform(layers, np.c_[bgr, jitter_colour((112, 136, 158), rng)]))
    for _ in range(rng.poisson(dirt_level * shape[0] * shape[1] / px_per_mm**2 / 2500)):
        radius_px = px_per_mm * min(0.6 + rng.exponential(0.9), 5)
        angles_rad = np.linspace(0, 2 * np.pi, 7, endpoint=False)
        polygon_px = np.c_[np.cos(angles_rad), np.sin(angles_rad)] * rng.uniform(0.5, 1.2, (7, 1)) * radius_px
        fixed_point_vertices = (16 * (polygon_px + rng.uniform(0, shape[::-1]))).astype(np.int32)
        cv2.fillPoly(image, [fixed_point_vertices], jitter_colour(SOIL_BGR, rng, 0.3).tolist(), cv2.LINE_AA, 4)
    return image


def compute_roller_profile(along_mm: Array, pitch_mm: float, diameter_mm: float) -> tuple[Array, Array]:
    """Return the brightness, and the angle in radians from the roller's top, at each position in `along_mm`."""
    normal_x = np.clip((along_mm % pitch_mm - pitch_mm / 2) / (diameter_mm / 2), -1, 1)
    normal_z = np.sqrt(1 - normal_x**2)
    return 0.12 + 0.88 * normal_z**0.8 + 0.2 * normal_z**30, np.arcsin(normal_x)
