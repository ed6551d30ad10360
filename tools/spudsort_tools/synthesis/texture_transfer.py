"""Transfer texture, lighting and defects between tuber photos, so that no camera is correlated with a label.

Images are float BGRA with straight alpha, as in `tuber_augmentation`.
"""

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array
from spudsort.emulator.noise import apply_linear_ramp, generate_periodic_noise, jitter_colour
from spudsort.emulator.shapes import Shape
from spudsort.emulator.skin_texture import Skin
from spudsort_tools.synthesis.sprites import project_skin
from spudsort_tools.synthesis.tuber_augmentation import (
    LUMA_WEIGHTS,
    compute_boundary_distance,
    compute_colour_ratio,
    compute_local_mean,
    estimate_healthy_colour,
    get_opaque_mask,
    to_skin,
)


def _rotate_and_resize(source: Array, target: Array, rng: Generator) -> Array:
    return cv2.resize(np.rot90(source, int(rng.integers(4))).astype(np.float32), target.shape[1::-1])


def estimate_spot_mask(bgra: Array) -> Array:
    """Return where `bgra` is clearly darker than its healthy colour. The mask is approximate, and only suits spots."""
    brightness_ratio = compute_colour_ratio(bgra)[..., 1]
    local_ratio = compute_local_mean(brightness_ratio[..., None], bgra[..., 3] / 255, 14)[..., 0]
    dark_mask = apply_linear_ramp(brightness_ratio / np.maximum(local_ratio, 0.3) ** 0.5, 0.82, 0.72)
    return dark_mask * apply_linear_ramp(compute_boundary_distance(bgra), 2, 6)


def replace_skin_texture(target: Array, source: Array, rng: Generator) -> Array:
    """Return a tuber with the contour, colour and lighting of `target`, and the texture of the healthy `source`."""
    margin_y, margin_x = (edge_px // 7 for edge_px in source.shape[:2])
    source = _rotate_and_resize(source[margin_y:-margin_y, margin_x:-margin_x], target, rng)
    source_mean = compute_local_mean(source[..., :3], source[..., 3] / 255, rng.uniform(12, 30))
    source_weight = apply_linear_ramp(compute_boundary_distance(source), 0, 6)[..., None]
    texture = 1 + source_weight * ((source[..., :3] + 6) / (source_mean + 6) - 1)
    edge_shading = 1 - rng.uniform(0, 0.4) * apply_linear_ramp(compute_boundary_distance(target), 22, 0) ** 2
    return np.dstack([estimate_healthy_colour(target, 26) * texture * edge_shading[..., None], target[..., 3]])


def transfer_texture(target: Array, source: Array, rng: Generator, *, may_shrink: bool = True) -> tuple[Array, Array]:
    """Blend the interior of `source` onto `target`, matched in colour. Return the image and the transferred spot mask.

    With `may_shrink`, `source` is sometimes scaled down to cover only part of `target`.
    """
    source = _rotate_and_resize(source, target, rng)
    if may_shrink and rng.random() < 0.5:
        scale = rng.uniform(0.6, 1)
        offset_px = rng.random(2) * (1 - scale) * target.shape[1::-1]
        source = cv2.warpAffine(source, np.c_[scale * np.eye(2), offset_px], target.shape[1::-1])
    coverage = apply_linear_ramp(compute_boundary_distance(source), 3, rng.uniform(10, 18))[..., None]
    texture = compute_colour_ratio(source) ** rng.uniform(0.9, 1.25)
    base_colour = target[..., :3] if rng.random() < 0.5 else estimate_healthy_colour(target, 20)
    colour = target[..., :3] + coverage * (base_colour * texture - target[..., :3])
    return np.dstack([colour, target[..., 3]]), estimate_spot_mask(source) * coverage[..., 0]


def project_skin_biplanar(bgra: Array, shape: Shape) -> Skin:
    """Texture `shape` with `bgra` from above and from the side. A single projection would distort the sides."""
    top_skin = project_skin(bgra, shape)
    side_skin = project_skin(bgra, shape, from_side=True)
    side_weight = apply_linear_ramp(np.abs(shape.directions[..., 1]) - np.abs(shape.directions[..., 2]), -0.15, 0.15)
    colour = top_skin.colour + side_weight[..., None] * (side_skin.colour - top_skin.colour)
    return Skin.from_colour(shape.compute_points_mm(), colour)


def randomize_lighting(bgra: Array, rng: Generator) -> Array:
    """Return `bgra` with random directional shading, specular highlights, local contrast and colour balance."""
    colour = bgra[..., :3]
    normals = to_skin(bgra).points_mm / 30
    light_direction = np.r_[rng.normal(0, 0.8, 2), 0.7]
    incidence = cv2.transform(normals, light_direction[None] / np.linalg.norm(light_direction))
    if rng.random() < 0.4:
        local_mean = compute_local_mean(colour, bgra[..., 3] / 255, rng.uniform(4, 14))
        colour = local_mean + rng.uniform(0.6, 1.5) * (colour - local_mean)
    shadow = apply_linear_ramp(incidence, rng.uniform(0.2, 0.9), -0.6)[..., None] * rng.uniform(0, 0.8)
    shadow_tint = jitter_colour((0.92, 0.97, 1), rng, 0.01, 0.03).clip(0, 1.1)
    colour = colour * (1 - shadow * shadow_tint) * (1 + 0.4 * shadow.mean())
    if rng.random() < 0.35:
        specular_noise = 1 + rng.uniform(0, 0.5) * generate_periodic_noise(incidence.shape, rng.uniform(2, 7), rng)
        specular_lobe = apply_linear_ramp(incidence / incidence.max(), rng.uniform(0.6, 0.93), 1) ** 2
        highlight = (specular_lobe * specular_noise).clip(0, 1) * rng.uniform(0.1, 0.6)
        colour = colour + highlight[..., None] * (jitter_colour((240, 236, 234), rng, 0.04) - colour)
    luma = cv2.transform(colour, LUMA_WEIGHTS)[..., None]
    colour = (luma + rng.uniform(0.5, 1.25) * (colour - luma)) * jitter_colour((0.92,) * 3, rng, 0.18, 0.05)
    return np.dstack([colour.clip(0, 255), bgra[..., 3]])


def add_soil_or_scuffs(bgra: Array, rng: Generator) -> Array:
    """Return `bgra` with soil or scuffed skin. Neither is a defect."""
    skin = to_skin(bgra)
    noise = (
        skin.generate_noise(rng.uniform(8, 26), rng)
        + 0.5 * skin.generate_noise(4, rng)
        + 0.35 * skin.generate_noise(1.5, rng)
    )
    mean_bgr = np.array(cv2.mean(skin.colour, get_opaque_mask(bgra).astype(np.uint8))[:3], np.float32)
    if rng.random() < 0.65:
        soil_tint = jitter_colour((0.66, 0.82, 1), rng, 0.03, 0.06)
        soil_bgr = soil_tint * max(float(mean_bgr[2]), 110) * rng.uniform(0.6, 0.95)
        skin.blend_colour(apply_linear_ramp(noise, rng.uniform(-1.5, 0.3), 1.8) * rng.uniform(0.4, 0.85), soil_bgr)
    else:
        threshold = rng.uniform(0.9, 1.6)
        coverage = apply_linear_ramp(noise, threshold, threshold + 0.2) * rng.uniform(0.4, 0.8)
        skin.blend_colour(coverage, jitter_colour((0.52, 0.8, 1), rng, 0.03) * mean_bgr[2] * rng.uniform(0.8, 1.12))
    return np.dstack([skin.colour, bgra[..., 3]])
