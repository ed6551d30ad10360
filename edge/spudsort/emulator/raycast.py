"""Render one synthetic object by ray marching."""

from dataclasses import dataclass

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.emulator.object_factory import SyntheticObject
from spudsort.emulator.shapes import sample_spherical_field

COARSE_RAY_COUNT = 44  # per image axis, for the intersection; only the colour is sampled per pixel
MARCH_STEP_COUNT = 18


@dataclass(frozen=True, slots=True)
class Light:
    direction: tuple[float, float, float] = (-0.25, -0.3, 0.92)  # unit vector towards the lamp
    ambient_fraction: float = 0.4  # non-directional light, as under a hood


@dataclass(frozen=True, slots=True)
class RenderedObject:
    colour: Array
    alpha: Array
    defect_mask: Array  # 1 where a defect is visible


def render_object(
    synthetic_object: SyntheticObject, rotation: Array, camera_mm: Array, rays: Array, light: Light
) -> RenderedObject:
    """Cast `rays` (rows × columns × 3) from `camera_mm`, which is relative to the origin of `synthetic_object`."""
    row_count, column_count = rays.shape[:2]
    to_unit_sphere = rotation.T / synthetic_object.shape.axes_mm[:, None]
    coarse_rays = cv2.resize(rays, (min(column_count, COARSE_RAY_COUNT), min(row_count, COARSE_RAY_COUNT)))
    intersections, clearance = _march_rays(
        synthetic_object.shape.radius,
        (to_unit_sphere @ camera_mm).astype(np.float32),
        cv2.transform(coarse_rays, to_unit_sphere),
    )

    x, y, z = cv2.split(cv2.resize(intersections, (column_count, row_count)))
    clearance = cv2.resize(clearance, (column_count, row_count), interpolation=cv2.INTER_CUBIC)
    pixel_size = 2.2 / np.sqrt(row_count * column_count)  # about one pixel, in radii
    alpha = np.clip(0.5 - clearance / float(pixel_size), 0, 1)

    view_direction = camera_mm / np.linalg.norm(camera_mm)
    half_vector = (view_direction + light.direction) / np.linalg.norm(view_direction + light.direction)
    cosines = cv2.transform(
        sample_spherical_field(synthetic_object.normals, x, y, z),
        np.array([light.direction, (0, 0, 1), half_vector]) @ rotation,
    )
    diffuse, ambient, specular = cv2.split(np.maximum(cosines, 0))
    shading = (1 - light.ambient_fraction) * diffuse + light.ambient_fraction * (0.45 + 0.55 * ambient)
    surface = sample_spherical_field(synthetic_object.colour, x, y, z)
    # Cameras encode light with a gamma, which flattens the shading.
    colour = surface[..., :3] * (shading**0.62)[..., None] + (255 * synthetic_object.gloss * specular**24)[..., None]
    return RenderedObject(colour, alpha, surface[..., 3] * alpha)


def _march_rays(radius: Array, camera_position: Array, rays: Array) -> tuple[Array, Array]:
    """Return each ray's first intersection (or closest point) and its minimum signed distance from the surface."""
    directions = rays.reshape(-1, 3).T.copy()
    directions /= np.linalg.norm(directions, axis=0)
    closest_points = camera_position[:, None] - directions * (camera_position @ directions)
    step_offsets = np.linspace(-1.02, 0.7, MARCH_STEP_COUNT, dtype=np.float32) * radius.max()
    x, y, z = closest_points[:, None] + directions[:, None] * step_offsets[:, None]
    signed_distances = np.sqrt(x * x + y * y + z * z) - sample_spherical_field(radius, x, y, z)

    clearance = signed_distances.min(axis=0)
    step_indices = np.maximum((signed_distances <= np.maximum(clearance, 0)).argmax(axis=0), 1)
    ray_indices = np.arange(len(step_indices))
    distance_before = signed_distances[step_indices - 1, ray_indices]
    distance_after = signed_distances[step_indices, ray_indices]
    step_fraction = np.clip(distance_before / np.maximum(distance_before - distance_after, 1e-6), 0, 1)
    intersections = closest_points + directions * (
        step_offsets[step_indices - 1] + step_fraction * (step_offsets[1] - step_offsets[0])
    )
    return np.ascontiguousarray(intersections.T).reshape(rays.shape), clearance.reshape(rays.shape[:2])


def make_rotation_matrix(axis: tuple[float, float, float], angle_rad: float) -> Array:
    """Return the matrix of a rotation by `angle_rad` about the unit vector `axis`."""
    return cv2.Rodrigues(np.multiply(axis, float(angle_rad)))[0]
