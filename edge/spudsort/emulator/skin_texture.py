"""A modifiable surface texture, and the healthy skins of common varieties."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array
from spudsort.emulator.noise import apply_linear_ramp, generate_solid_noise, jitter_colour

SOIL_BGR = (78, 104, 128)


@dataclass(slots=True)
class Skin:
    """A grid of surface points on a tuber of the reference size: a whole body, or the visible side in a photo."""

    points_mm: Array
    colour: Array
    relief_mm: Array

    @classmethod
    def from_colour(cls, points_mm: Array, colour: Array) -> "Skin":
        """Create a smooth skin of uniform `colour` at `points_mm`."""
        colours = np.broadcast_to(colour, points_mm.shape).astype(np.float32, order="C")
        return cls(points_mm, colours, np.zeros(points_mm.shape[:2], np.float32))

    def generate_noise(self, feature_size_mm: float, rng: Generator) -> Array:
        return generate_solid_noise(self.points_mm, feature_size_mm, rng)

    def compute_distances_mm(self, point_mm: Array) -> Array:
        offsets_mm = cv2.transform(self.points_mm, np.c_[np.eye(3), -point_mm])
        return np.sqrt(cv2.transform(offsets_mm * offsets_mm, np.ones((1, 3))))

    def blend_colour(self, opacity: Array, colour: Array, brightness: Array | None = None) -> None:
        """Alpha-blend `colour` over the skin with `opacity`. `brightness` scales `colour` at each point."""
        overlay = colour if brightness is None else brightness[..., None] * colour
        self.colour += opacity[..., None] * (overlay - self.colour)

    def multiply_colour(self, opacity: Array, tint: Array | float) -> None:
        """Multiply the colour by `tint`, weighted by `opacity`, which preserves the underlying texture."""
        self.colour *= cv2.transform(opacity, np.c_[np.broadcast_to(tint, 3) - 1, np.ones(3)])


@dataclass(frozen=True, slots=True)
class Variety:
    bgr: tuple[int, int, int]
    russet_bgr: tuple[int, int, int]  # the colour of russeted (rough, netted) patches
    max_russet_fraction: float  # of the skin area, from 0 to 1
    gloss: float


VARIETIES = {
    "white": Variety((140, 182, 204), (96, 138, 170), 0.35, 0.10),
    "yellow": Variety((90, 166, 210), (66, 126, 170), 0.3, 0.14),
    "buff": Variety((108, 156, 194), (78, 116, 152), 0.5, 0.08),
    "russet": Variety((102, 138, 172), (70, 100, 134), 1.0, 0.03),
    "red": Variety((80, 82, 156), (90, 124, 168), 0.35, 0.12),
    "pink": Variety((120, 138, 196), (102, 140, 184), 0.3, 0.12),
    "purple": Variety((66, 58, 72), (78, 92, 116), 0.25, 0.10),
}


def generate_healthy_skin(points_mm: Array, variety: Variety, rng: Generator) -> Skin:
    """Generate skin of `variety` with only harmless features: russeting, lenticels, eyes and soil."""
    skin = Skin.from_colour(points_mm, jitter_colour(variety.bgr, rng, 0.07, 0.025))
    coarse_noise = skin.generate_noise(22, rng)
    medium_noise = skin.generate_noise(5, rng)
    fine_noise = skin.generate_noise(1.2, rng)
    skin.multiply_colour(0.5 * coarse_noise + 0.3 * medium_noise, jitter_colour((0.87, 0.9, 0.94), rng, 0.01, 0.015))

    russet_fraction = variety.max_russet_fraction * rng.uniform(0.4, 1)
    russet_mask = apply_linear_ramp(
        0.6 * skin.generate_noise(11, rng) + 0.5 * medium_noise + 0.45 * fine_noise,
        1.1 - 2.6 * russet_fraction,
        2.3 - 2.2 * russet_fraction,
    )
    netting = apply_linear_ramp(np.abs(skin.generate_noise(1.8, rng)), 0.9, 0.1)
    skin.blend_colour(russet_mask * (0.45 + 0.45 * netting), jitter_colour(variety.russet_bgr, rng, 0.05, 0.02))
    skin.multiply_colour(fine_noise, 0.97 - 0.03 * russet_fraction)
    skin.relief_mm += 0.25 * coarse_noise + 0.09 * medium_noise + 0.025 * fine_noise * (0.4 + russet_mask)

    lenticel_mask = apply_linear_ramp(skin.generate_noise(1.3, rng), rng.uniform(1.9, 2.6), 3.1)
    skin.multiply_colour(lenticel_mask, jitter_colour((0.55, 0.6, 0.68), rng, 0.1, 0.02))
    row_count, column_count = points_mm.shape[:2]
    for _ in range(rng.integers(4, 10)):
        distance_mm = skin.compute_distances_mm(points_mm[rng.integers(row_count), rng.integers(column_count)])
        eye_mask = apply_linear_ramp(distance_mm + 0.35 * fine_noise, rng.uniform(1.2, 2.2), 0.3)
        skin.multiply_colour(eye_mask, jitter_colour((0.5, 0.52, 0.6), rng))
        skin.relief_mm -= rng.uniform(0.3, 0.9) * apply_linear_ramp(distance_mm, 5, 0) ** 2

    soil_opacity = apply_linear_ramp(
        0.7 * skin.generate_noise(14, rng) + 0.35 * medium_noise + 0.3 * fine_noise, -0.3, 2.2
    ) * rng.uniform(0, 0.55)
    skin.blend_colour(soil_opacity, jitter_colour(SOIL_BGR, rng))
    return skin
