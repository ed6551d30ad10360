"""Generate synthetic objects: healthy tubers, defective tubers, stones and clods."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from spudsort import labels
from spudsort.arrays import Array
from spudsort.emulator import defect_textures, shapes
from spudsort.emulator.noise import apply_linear_ramp, jitter_colour
from spudsort.emulator.skin_texture import VARIETIES, Skin, generate_healthy_skin

KINDS_BY_GRADE = {
    labels.NORMAL: ("sound",),  # a healthy tuber
    labels.PROTRUSION: ("knob",),
    labels.DEPRESSION: ("hollow",),
    labels.IMBALANCE: ("disproportion",),
    labels.INJURY: ("cut", *defect_textures.WOUND_GENERATORS),
    labels.BLEMISHED: tuple(defect_textures.BLEMISH_GENERATORS),
    labels.FOREIGN: ("stone", "clod"),
}
GRADE_BY_KIND = {kind: grade for grade, kinds in KINDS_BY_GRADE.items() for kind in kinds}
STONE_BGR = ((128, 130, 130), (84, 84, 86), (150, 164, 172), (104, 118, 140), (186, 192, 194), (112, 106, 100))
CLOD_BGR = ((58, 78, 100), (44, 54, 66), (84, 110, 134), (58, 80, 112))

SkinGenerator = Callable[[shapes.Shape, Generator], Skin]


@dataclass(frozen=True, slots=True)
class SyntheticObject:
    """A solid whose long axis is x and whose shortest axis is z. Fields use the spherical grid of `shapes`."""

    kind: str
    shape: shapes.Shape
    colour: Array  # channels: blue, green, red, defect mask
    normals: Array
    gloss: float
    surface_points_mm: Array  # a subsample that bounds the object in any pose

    @property
    def grade(self) -> str:
        return GRADE_BY_KIND[self.kind]

    @property
    def size_mm(self) -> Array:
        """Length, width and thickness."""
        return np.ptp(self.surface_points_mm, axis=0)


def sample_object_kind(grade: str, rng: Generator) -> str:
    return str(rng.choice(KINDS_BY_GRADE[grade]))


def make_synthetic_object(
    kind: str,
    length_mm: float,
    rng: Generator,
    *,
    variety: str = "buff",
    row_count: int = 144,
    skin_generator: SkinGenerator | None = None,
    defect_scale: float = 1,
) -> SyntheticObject:
    """Generate an object of `kind`, a key of `GRADE_BY_KIND`, with any defect on its upper side.

    `row_count` is the resolution of the spherical grid. `skin_generator` replaces the skin of `variety`. `defect_scale`
    scales the size of a blemish or wound.
    """
    if GRADE_BY_KIND[kind] == labels.FOREIGN:
        shape, skin = _make_foreign_object(kind, row_count, rng)
        return _assemble_object(kind, shape, skin, np.ones_like(shape.radius), 0.06 * (kind == "stone"), length_mm)

    healthy_elongation = 1.03 + rng.beta(1.4, 2.6) * (1.05 if variety == "russet" else 0.8)
    shape = (
        shapes.make_disproportionate_shape(row_count, rng)
        if kind == "disproportion"
        else shapes.make_oval_shape(row_count, healthy_elongation, rng)
    )
    mask: Array = np.full_like(shape.radius, kind == "disproportion")
    shadow = np.zeros_like(mask)
    if kind == "knob":
        for _ in range(rng.choice([1, 1, 2, 3])):
            mask = np.maximum(mask, shapes.add_knob(shape, _sample_upward_direction(60, 88, rng), rng))
        shadow = 0.5 * cv2.GaussianBlur(4 * mask * (1 - mask), (0, 0), row_count / 70)
    elif kind == "hollow":
        hollow_depth = shapes.add_hollow(shape, _sample_upward_direction(10, 75, rng), rng)
        mask = apply_linear_ramp(hollow_depth, 0.2, 0.3)
        shadow = 0.55 * hollow_depth**1.5

    skin = (
        skin_generator(shape, rng)
        if skin_generator
        else generate_healthy_skin(shape.compute_points_mm(), VARIETIES[variety], rng)
    )
    skin.multiply_colour(shadow, 0)
    if kind == "cut":
        removed_radius = shapes.cut_with_plane(shape, _sample_upward_direction(10, 55, rng), rng.uniform(0.18, 0.45))
        mask = defect_textures.add_exposed_flesh(skin, removed_radius * shapes.REFERENCE_RADIUS_MM, rng)
    elif defect_generator := defect_textures.DEFECT_GENERATORS.get(kind):
        skin.points_mm = skin.points_mm / defect_scale
        mask = defect_generator(
            skin, shape.compute_surface_point_mm(_sample_upward_direction(0, 35, rng)) / defect_scale, rng
        )
    return _assemble_object(kind, shape, skin, mask, VARIETIES[variety].gloss * rng.uniform(0.3, 1.5), length_mm)


def _sample_upward_direction(min_tilt_deg: float, max_tilt_deg: float, rng: Generator) -> Array:
    """Sample a unit vector whose angle from the vertical is between `min_tilt_deg` and `max_tilt_deg`."""
    tilt_rad = np.radians(rng.uniform(min_tilt_deg, max_tilt_deg))
    azimuth_rad = rng.uniform(0, 2 * np.pi)
    return np.array([np.sin(tilt_rad) * np.cos(azimuth_rad), np.sin(tilt_rad) * np.sin(azimuth_rad), np.cos(tilt_rad)])


def _make_foreign_object(kind: str, row_count: int, rng: Generator) -> tuple[shapes.Shape, Skin]:
    shape = shapes.make_stone_shape(row_count, rng) if kind == "stone" else shapes.make_clod_shape(row_count, rng)
    palette = STONE_BGR if kind == "stone" else CLOD_BGR
    skin = Skin.from_colour(
        shape.compute_points_mm(), jitter_colour(palette[rng.integers(len(palette))], rng, 0.12, 0.025)
    )
    fine_noise = skin.generate_noise(1.3, rng)
    coarse_noise = skin.generate_noise(4, rng)
    skin.multiply_colour(
        skin.generate_noise(15, rng) + 0.5 * coarse_noise + rng.uniform(0.3, 1.2) * fine_noise,
        jitter_colour((0.91,) * 3, rng, 0.02, 0.01),
    )
    if kind == "stone":
        skin.blend_colour(
            apply_linear_ramp(np.abs(skin.generate_noise(30, rng)), 0.12, 0) * rng.uniform(0, 0.5),
            jitter_colour((200, 204, 206), rng),
        )
        skin.blend_colour(
            apply_linear_ramp(skin.generate_noise(16, rng) + 0.4 * fine_noise, 0, 2) * rng.uniform(0, 0.8),
            jitter_colour(CLOD_BGR[2], rng),
        )
    skin.relief_mm += (0.45 if kind == "clod" else 0.1) * (coarse_noise + 0.3 * fine_noise)
    return shape, skin


def _assemble_object(
    kind: str, shape: shapes.Shape, skin: Skin, mask: Array, gloss: float, length_mm: float
) -> SyntheticObject:
    points_mm = shape.compute_points_mm()
    displaced_points_mm = points_mm + shape.directions * skin.relief_mm[..., None]
    normals = np.cross(
        np.gradient(displaced_points_mm, axis=0),
        np.roll(displaced_points_mm, -1, 1) - np.roll(displaced_points_mm, 1, 1),
    )
    normals /= np.sqrt(cv2.transform(normals * normals, np.ones((1, 3))))[..., None] + 1e-12
    scale = length_mm / float(np.ptp(points_mm[..., 0]))
    grid_stride = len(points_mm) // 24
    return SyntheticObject(
        kind=kind,
        shape=shapes.Shape(shape.axes_mm * scale, shape.radius),
        colour=np.dstack([np.clip(skin.colour, 0, 255), mask]).astype(np.float32),
        normals=normals,
        gloss=gloss,
        surface_points_mm=points_mm[::grid_stride, ::grid_stride].reshape(-1, 3) * scale,
    )
