"""Defect generators in addition to the emulator's, so that the network does not overfit to one generator's style.

Each `add_*` function modifies `skin` in place around the surface point `centre_mm`, and returns the defect's mask.
"""

import cv2
import numpy as np
from numpy.random import Generator

from spudsort import labels
from spudsort.arrays import Array
from spudsort.emulator.defect_textures import DefectGenerator, add_exposed_flesh
from spudsort.emulator.noise import apply_linear_ramp, jitter_colour
from spudsort.emulator.skin_texture import Skin


def _generate_patch_depth_mm(skin: Skin, centre_mm: Array, radius_mm: float, rng: Generator) -> Array:
    """Return the signed distance into a patch that is less regular than the emulator's, and may reach the contour."""
    shifted_centre_mm = centre_mm + np.r_[rng.normal(0, 9, 2), 0]
    coarse_noise = rng.uniform(0.1, 0.35) * skin.generate_noise(radius_mm, rng)
    fine_noise = rng.uniform(0, 0.14) * skin.generate_noise(3, rng)
    return radius_mm * (1 + (coarse_noise + fine_noise)) - skin.compute_distances_mm(shifted_centre_mm)


def _generate_curve_distance_mm(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Return the signed distance from a random, noisy curve through `centre_mm`."""
    angle_rad = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle_rad), np.sin(angle_rad), 0], [-np.sin(angle_rad), np.cos(angle_rad), 0]])
    normal_mm, tangent_mm = cv2.split(cv2.transform(skin.points_mm, np.c_[rotation, -rotation @ centre_mm]))
    noise_mm = rng.uniform(0, 2.2) * skin.generate_noise(16, rng) + rng.uniform(0, 0.5) * skin.generate_noise(3, rng)
    return normal_mm + noise_mm + float(rng.normal(0, 0.012)) * tangent_mm * tangent_mm


def add_healed_crack(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add healed growth cracks: one wall shadowed, the other lit, and a dark line between them."""
    mask: Array = np.zeros_like(skin.relief_mm)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        max_half_width_mm = rng.uniform(2, 7)
        taper = apply_linear_ramp(skin.compute_distances_mm(centre_mm), rng.uniform(20, 48), 0) ** 0.7
        half_width_mm = max_half_width_mm * taper + 1e-3
        relative_offset = _generate_curve_distance_mm(skin, centre_mm, rng) / half_width_mm
        coverage = apply_linear_ramp(np.abs(relative_offset), 1.05, rng.uniform(0.4, 0.9)) * (half_width_mm > 0.3)
        skin.multiply_colour(coverage * (relative_offset > 0), jitter_colour((0.5, 0.5, 0.54), rng, 0.22, 0.02))
        skin.multiply_colour(coverage * (relative_offset <= 0), jitter_colour((0.95, 0.95, 0.95), rng, 0.2, 0.04))
        centre_line = apply_linear_ramp(np.abs(relative_offset), rng.uniform(0.25, 0.7), 0.05)
        skin.multiply_colour(coverage * centre_line, rng.uniform(0.15, 0.55))
        skin.multiply_colour(coverage * apply_linear_ramp(skin.generate_noise(1.6, rng), 0, 2), rng.uniform(0.6, 1))
        mask = np.maximum(mask, coverage > 0.1)
    return mask


def add_open_cut(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add an open blade cut, whose exposed flesh may be discoloured."""
    max_half_width_mm = rng.uniform(2.5, 9)
    taper = apply_linear_ramp(skin.compute_distances_mm(centre_mm), rng.uniform(16, 40), 0) ** 0.6
    half_width_mm = max_half_width_mm * taper
    offset_mm = _generate_curve_distance_mm(skin, centre_mm, rng)
    mask = add_exposed_flesh(skin, np.where(half_width_mm > 0, half_width_mm - np.abs(offset_mm), -9), rng)
    skin.multiply_colour(mask * apply_linear_ramp(offset_mm, -0.5, 1), rng.uniform(0.3, 0.9))
    return _discolour_flesh(skin, mask, rng)


def add_dried_wound(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add a slice or bite wound, whose exposed flesh has dried grey or brown."""
    depth_mm = _generate_patch_depth_mm(skin, centre_mm, rng.uniform(9, 22), rng)
    return _discolour_flesh(skin, add_exposed_flesh(skin, depth_mm, rng), rng)


def _discolour_flesh(skin: Skin, mask: Array, rng: Generator) -> Array:
    if rng.random() < 0.6:
        noise = skin.generate_noise(rng.uniform(4, 14), rng) + 0.4 * skin.generate_noise(2, rng)
        coverage = apply_linear_ramp(noise, -2, rng.uniform(0, 2))
        skin.multiply_colour(mask * coverage, jitter_colour((0.5, 0.55, 0.64), rng, 0.3, 0.08))
    return mask


def add_holes(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add holes as made by slugs, larvae or a harvester tine."""
    mask: Array = np.zeros_like(skin.relief_mm)
    for _ in range(rng.integers(1, 4)):
        depth_mm = _generate_patch_depth_mm(skin, centre_mm, rng.uniform(4.5, 9), rng)
        skin.multiply_colour(apply_linear_ramp(depth_mm, -0.6, 0.4), jitter_colour((0.75, 0.75, 0.8), rng, 0.25))
        interior = apply_linear_ramp(depth_mm + 0.5 * skin.generate_noise(2, rng), 0.2, rng.uniform(1, 3))
        skin.multiply_colour(interior, rng.uniform(0.1, 0.4))
        skin.relief_mm -= apply_linear_ramp(depth_mm, 0, 3)
        mask = np.maximum(mask, apply_linear_ramp(depth_mm, -0.6, 0))
    return mask


def add_green_tint(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add typical greening: the original texture with its hue shifted towards olive, over one end or side."""
    depth_mm = _generate_patch_depth_mm(skin, centre_mm, rng.uniform(14, 42), rng)
    coverage = apply_linear_ramp(depth_mm, -rng.uniform(3, 10), rng.uniform(3, 14))
    green_channel = skin.colour[..., 1:2] * rng.uniform(0.7, 1)
    tinted_colour = green_channel * np.array([rng.uniform(0.25, 0.72), 1, rng.uniform(0.72, 1.0)], np.float32)
    skin.colour += coverage[..., None] * (tinted_colour - skin.colour)
    return apply_linear_ramp(coverage, 0.3, 0.5)


def add_wet_rot(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add soft rot or blight: a dark, wet lesion, often with a darker centre, highlights or mould."""
    radius_mm = rng.uniform(11, 32)
    depth_mm = _generate_patch_depth_mm(skin, centre_mm, radius_mm, rng)
    noise = skin.generate_noise(rng.uniform(3, 9), rng)
    mask = apply_linear_ramp(depth_mm, -rng.uniform(0.3, 3), 0.5)
    skin.multiply_colour(mask * (0.85 + 0.12 * noise), jitter_colour((0.42, 0.4, 0.46), rng, 0.2, 0.1))
    interior = apply_linear_ramp(depth_mm + 3 * noise, 0.3 * radius_mm, 0.5 * radius_mm)
    skin.multiply_colour(interior, rng.uniform(0.35, 1))
    if rng.random() < 0.45:
        mould_noise = skin.generate_noise(rng.uniform(2, 7), rng) + 0.5 * skin.generate_noise(1.4, rng)
        mould_coverage = apply_linear_ramp(depth_mm, 2, 7) * apply_linear_ramp(mould_noise, rng.uniform(0, 1.2), 1.9)
        skin.blend_colour(mould_coverage, jitter_colour((190, 194, 196), rng, 0.2))
    skin.relief_mm += 0.4 * mask * skin.generate_noise(3, rng)
    return apply_linear_ramp(mask, 0.3, 0.6)


def add_dry_rot(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add dry rot: skin that has wrinkled over a cavity."""
    depth_mm = _generate_patch_depth_mm(skin, centre_mm, rng.uniform(15, 38), rng)
    mask = apply_linear_ramp(depth_mm, -1, 2)
    phase = depth_mm * rng.uniform(0, 0.9) + rng.uniform(0.7, 1.6) * skin.generate_noise(rng.uniform(6, 12), rng)
    wrinkles = np.abs(np.sin(phase))
    skin.multiply_colour(mask, jitter_colour((0.72, 0.7, 0.72), rng, 0.18, 0.05))
    skin.multiply_colour(mask * apply_linear_ramp(wrinkles, 0.45, 0), rng.uniform(0.35, 0.7))
    skin.relief_mm += mask * wrinkles * rng.uniform(0.5, 1.2)
    return mask


def add_flat_scab(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add superficial scab: round, rough spots with no relief."""
    envelope = apply_linear_ramp(_generate_patch_depth_mm(skin, centre_mm, rng.uniform(22, 55), rng), -4, 8)
    noise = skin.generate_noise(rng.uniform(4, 9), rng) + 0.15 * skin.generate_noise(1.4, rng)
    spot_field = noise - 3 * (1 - envelope) - rng.uniform(0.4, 1)
    mask = apply_linear_ramp(spot_field, 0, 0.25)
    coverage = mask * (0.9 + 0.15 * skin.generate_noise(1.3, rng))
    skin.multiply_colour(coverage, jitter_colour((0.46, 0.5, 0.6), rng, 0.15, 0.08))
    skin.multiply_colour(apply_linear_ramp(spot_field, 0.4, 0.9), rng.uniform(0.5, 1.3))
    return mask


# A string is an emulator defect kind. Entries are sampled uniformly, so repetition acts as a weight.
GENERATORS_BY_DEFECT: dict[str, tuple[str | DefectGenerator, ...]] = {
    labels.DAMAGED: (
        "cut",
        "cut",
        "crack",
        "gouge",
        add_healed_crack,
        add_healed_crack,
        add_healed_crack,
        add_open_cut,
        add_dried_wound,
        add_holes,
    ),
    labels.GREENING: ("greening", add_green_tint, add_green_tint),
    labels.BLACK_DOT: ("black_dot",),
    labels.COMMON_SCAB: ("common_scab", add_flat_scab),
    labels.BLACK_SCURF: ("black_scurf",),
    labels.ROT: ("rot", add_wet_rot, add_wet_rot, add_dry_rot),
}
