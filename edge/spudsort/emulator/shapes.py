"""Shapes of tubers, stones and clods, each an ellipsoid with a radius factor for every direction.

Fields are sampled on a grid of latitude (rows, from the +x end to the -x end) and longitude (columns).
"""

from dataclasses import dataclass
from functools import cache

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array
from spudsort.emulator.noise import apply_linear_ramp, generate_solid_noise

REFERENCE_RADIUS_MM = 30.0  # shapes and skins are generated at this size, then scaled


@cache
def compute_grid_directions(row_count: int) -> Array:
    """Return the unit vectors of the spherical grid, with shape (`row_count`, 2 × `row_count`, 3)."""
    latitude = np.linspace(1e-3, np.pi - 1e-3, row_count)[:, None]
    longitude = np.linspace(-np.pi, np.pi, 2 * row_count, endpoint=False)
    x = np.cos(latitude)
    y = np.sin(latitude) * np.cos(longitude)
    z = np.sin(latitude) * np.sin(longitude)
    return np.dstack(np.broadcast_arrays(x, y, z)).astype(np.float32)


def sample_spherical_field(field: Array, x: Array, y: Array, z: Array) -> Array:
    """Sample a gridded field in the directions (x, y, z), which need not have unit length."""
    row_count, column_count = field.shape[:2]
    row = np.arctan2(np.sqrt(y * y + z * z), x) * ((row_count - 1) / np.pi)
    column = np.arctan2(z, y) * (column_count / (2 * np.pi)) + column_count / 2
    return cv2.remap(field, column, row, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)


@dataclass(slots=True)
class Shape:
    axes_mm: Array  # the ellipsoid's semi-axes: length, width and thickness
    radius: Array  # a factor for each grid direction; 1 on the ellipsoid

    @property
    def directions(self) -> Array:
        return compute_grid_directions(len(self.radius))

    def compute_points_mm(self) -> Array:
        return cv2.transform(self.directions * self.radius[..., None], np.diag(self.axes_mm))

    def compute_cosines(self, direction: Array) -> Array:
        """Return the cosine between the unit vector `direction` and each grid direction."""
        return cv2.transform(self.directions, direction[None])

    def compute_surface_point_mm(self, direction: Array) -> Array:
        radius = sample_spherical_field(self.radius, *direction.astype(np.float32).reshape(3, 1, 1))
        return direction * radius.item() * self.axes_mm


def make_oval_shape(row_count: int, elongation: float, rng: Generator) -> Shape:
    """Generate a healthy tuber: a slightly tapered, noisy superellipsoid. `elongation` is length / width."""
    directions = compute_grid_directions(row_count)
    exponent = rng.uniform(2, 2.4)
    radius = cv2.transform(np.abs(directions) ** exponent, np.ones((1, 3))) ** (-1 / exponent)
    radius *= 1 + rng.uniform(0.025, 0.05) * generate_solid_noise(directions, 1.3, rng)
    radius *= 1 + rng.uniform(0.006, 0.016) * generate_solid_noise(directions, 0.55, rng)
    x = directions[..., 0]
    radius *= 1 + rng.uniform(-0.13, 0.13) * x * (1 - x * x)
    axes = np.array([elongation**0.5, elongation**-0.5, elongation**-0.5 * rng.uniform(0.78, 0.92)])
    return Shape(REFERENCE_RADIUS_MM * axes, radius)


def add_knob(shape: Shape, direction: Array, rng: Generator) -> Array:
    """Add secondary growth to `shape`: a sphere that protrudes in `direction`. Returns the knob's mask."""
    surface_point_mm = shape.compute_surface_point_mm(direction)
    knob_radius_mm = rng.uniform(8, 15)
    centre_mm = surface_point_mm * (1 + rng.uniform(0.05, 0.4) * knob_radius_mm / np.linalg.norm(surface_point_mm))
    rays_mm = shape.directions * shape.axes_mm.astype(np.float32)
    squared_ray_lengths = cv2.transform(rays_mm * rays_mm, np.ones((1, 3)))
    closest_approach = cv2.transform(rays_mm, centre_mm[None]) / squared_ray_lengths
    discriminant = closest_approach**2 - float(centre_mm @ centre_mm - knob_radius_mm**2) / squared_ray_lengths
    far_intersection = (closest_approach + np.sqrt(np.maximum(discriminant, 0))) * (discriminant > 0)
    growth = cv2.GaussianBlur(np.maximum(far_intersection - shape.radius, 0), (0, 0), len(shape.radius) / 110)
    shape.radius += growth
    return apply_linear_ramp(growth, 0.03, 0.1)


def add_hollow(shape: Shape, direction: Array, rng: Generator) -> Array:
    """Add a dent or a fold to `shape` in `direction`. Returns the relative depth field, from 0 to 1."""
    major_axis = np.cross(direction, rng.standard_normal(3))
    major_axis /= np.linalg.norm(major_axis)
    minor_width = rng.uniform(0.26, 0.4)
    major_width = rng.uniform(0.4, 0.75)
    squared_distance = (shape.compute_cosines(major_axis) / major_width) ** 2 + (
        shape.compute_cosines(np.cross(direction, major_axis)) / minor_width
    ) ** 2
    depth_field = np.exp(-squared_distance) * apply_linear_ramp(shape.compute_cosines(direction), 0, 0.4)
    shape.radius *= 1 - rng.uniform(0.33, 0.5) * depth_field
    return depth_field


def make_disproportionate_shape(row_count: int, rng: Generator) -> Shape:
    """Generate a tuber that is overlong, dumb-bell shaped or bottle shaped."""
    variant_index = rng.integers(3)
    shape = make_oval_shape(row_count, rng.uniform(2.7, 3.5) if variant_index == 0 else rng.uniform(1.7, 2.4), rng)
    x = shape.directions[..., 0]
    if variant_index == 1:
        shape.radius *= 1 - rng.uniform(0.32, 0.45) * np.exp(-(((x - rng.uniform(-0.15, 0.15)) / 0.36) ** 2))
    elif variant_index == 2:
        shape.radius *= 1.08 - rng.uniform(0.36, 0.46) * np.exp(-(((x - 0.45) / 0.42) ** 2))
    return shape


def cut_with_plane(shape: Shape, direction: Array, depth_fraction: float) -> Array:
    """Cut `depth_fraction` of the radius from `shape`, with a plane whose normal is `direction`.

    Returns the radius removed in each grid direction, which is negative outside the cut.
    """
    removed_radius = shape.radius - (1 - depth_fraction) / np.maximum(shape.compute_cosines(direction), 0.05)
    shape.radius -= np.maximum(removed_radius, 0)
    return removed_radius


def make_stone_shape(row_count: int, rng: Generator) -> Shape:
    shape = make_oval_shape(row_count, rng.uniform(1, 1.6), rng)
    for direction in rng.standard_normal((rng.integers(9, 20), 3)):
        cut_with_plane(shape, direction / np.linalg.norm(direction), rng.uniform(0.08, 0.36))
    shape.radius = 1.15 * cv2.GaussianBlur(shape.radius, (0, 0), row_count / rng.uniform(50, 200))
    return shape


def make_clod_shape(row_count: int, rng: Generator) -> Shape:
    shape = make_oval_shape(row_count, rng.uniform(1, 1.4), rng)
    for feature_size, amplitude in ((0.8, 0.08), (0.3, 0.04), (0.14, 0.018)):
        shape.radius *= 1 + amplitude * generate_solid_noise(shape.directions, feature_size, rng)
    return shape
