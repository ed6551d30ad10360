"""Procedural textures of blemishes and wounds.

Each generator modifies `skin` in place around `centre_mm`, and returns a mask that is 1 on the defect.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array
from spudsort.emulator.noise import apply_linear_ramp, jitter_colour
from spudsort.emulator.skin_texture import Skin

FLESH_BGR = ((150, 214, 232), (116, 204, 230), (176, 216, 228), (120, 164, 196))

DefectGenerator = Callable[[Skin, Array, Generator], Array]


def _compute_patch_depth_mm(skin: Skin, centre_mm: Array, radius_mm: float, rng: Generator) -> Array:
    """Return each point's signed distance from the boundary of an irregular patch, positive inside the patch."""
    boundary_noise = 0.2 * skin.generate_noise(radius_mm, rng) + 0.07 * skin.generate_noise(radius_mm / 4, rng)
    return radius_mm * (1 + boundary_noise) - skin.compute_distances_mm(centre_mm)


def add_common_scab(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add corky lesions with dark edges, which merge where their density is high."""
    patch_mask = apply_linear_ramp(_compute_patch_depth_mm(skin, centre_mm, rng.uniform(20, 45), rng), -4, 8)
    fine_noise = skin.generate_noise(1.4, rng)
    lesion_field = (
        skin.generate_noise(rng.uniform(4, 8), rng) + 0.22 * fine_noise - 3 * (1 - patch_mask) - rng.uniform(0.1, 0.8)
    )
    mask = apply_linear_ramp(lesion_field, 0, 0.2)
    cork_bgr = jitter_colour((44, 76, 114), rng, 0.2)
    skin.blend_colour(
        0.9 * mask,
        cork_bgr,
        (0.72 + rng.uniform(0, 0.6) * apply_linear_ramp(lesion_field, 0.3, 1.1)) * (1 + 0.2 * fine_noise),
    )
    skin.relief_mm += mask * (rng.uniform(-0.5, 0.5) + 0.15 * fine_noise)
    return mask


def add_black_scurf(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add raised black crusts (sclerotia)."""
    patch_mask = apply_linear_ramp(_compute_patch_depth_mm(skin, centre_mm, rng.uniform(22, 50), rng), -4, 8)
    fine_noise = skin.generate_noise(1.3, rng)
    lesion_field = (
        0.85 * skin.generate_noise(rng.uniform(2.2, 5), rng) + 0.35 * skin.generate_noise(12, rng) + 0.3 * fine_noise
    )
    mask = apply_linear_ramp(lesion_field - 3 * (1 - patch_mask) - rng.uniform(0.4, 1.0), 0, 0.2)
    skin.blend_colour(0.95 * mask, jitter_colour((24, 27, 33), rng, 0.25), 1 + 0.2 * fine_noise)
    skin.relief_mm += 0.3 * mask
    return mask


def add_black_dot(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add a grey-brown patch with small black dots."""
    mask = apply_linear_ramp(
        _compute_patch_depth_mm(skin, centre_mm, rng.uniform(15, 27), rng) + 2 * skin.generate_noise(4, rng), -2, 2
    )
    skin.blend_colour(
        rng.uniform(0.6, 0.85) * mask, jitter_colour((66, 80, 96), rng), 1 + 0.1 * skin.generate_noise(3, rng)
    )
    skin.multiply_colour(mask * apply_linear_ramp(skin.generate_noise(1.0, rng), 0.6, 1.3), 0.3)
    return mask


def add_greening(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add a green patch with a gradual edge."""
    opacity = apply_linear_ramp(_compute_patch_depth_mm(skin, centre_mm, rng.uniform(17, 34), rng), -6, 8)
    lightness = cv2.transform(skin.colour, np.array([[0.11, 0.59, 0.3]]))
    skin.blend_colour(
        rng.uniform(0.7, 0.95) * opacity, jitter_colour((0.4, 0.86, 0.62), rng, 0.12, 0.06), np.maximum(lightness, 90)
    )
    return apply_linear_ramp(opacity, 0.3, 0.5)


def add_rot(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add a dark, sunken patch with concentric wrinkles and, with probability 0.4, mould."""
    radius_mm = rng.uniform(10, 24)
    depth_mm = _compute_patch_depth_mm(skin, centre_mm, radius_mm, rng)
    mask = apply_linear_ramp(depth_mm, -0.7, 0.7)
    coarse_noise = skin.generate_noise(3, rng)
    rings = np.sin(depth_mm * rng.uniform(1.2, 2.2) + coarse_noise)
    skin.multiply_colour(apply_linear_ramp(depth_mm, -rng.uniform(2, 8), 0), jitter_colour((0.6, 0.62, 0.7), rng))
    skin.blend_colour(
        rng.uniform(0.7, 0.95) * mask, jitter_colour((34, 46, 66), rng, 0.3), 1 + 0.2 * coarse_noise + 0.15 * rings
    )
    if rng.random() < 0.4:
        mould_opacity = apply_linear_ramp(depth_mm, 0.2 * radius_mm, 0.6 * radius_mm) * apply_linear_ramp(
            coarse_noise + skin.generate_noise(7, rng), 0, 1.2
        )
        skin.blend_colour(mould_opacity, jitter_colour((196, 202, 204), rng))
    skin.relief_mm += mask * 0.25 * rings - 2 * apply_linear_ramp(depth_mm, 0, 6)
    return mask


def add_crack(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add a growth crack or a blade cut: one or two irregular grooves that taper at both ends."""
    mask: Array = np.zeros_like(skin.relief_mm)
    taper = apply_linear_ramp(skin.compute_distances_mm(centre_mm), rng.uniform(18, 32), 0) ** 0.6
    is_fresh = rng.random() < 0.3
    for _ in range(1 + (rng.random() < 0.25)):
        plane_normal = np.cross(centre_mm, rng.standard_normal(3))
        perturbation_mm = rng.uniform(0.2, 1.5) * skin.generate_noise(14, rng) + 0.25 * skin.generate_noise(2.5, rng)
        lateral_distance_mm = np.abs(
            cv2.transform(skin.points_mm, plane_normal[None] / np.linalg.norm(plane_normal)) + perturbation_mm
        )
        half_width_mm = rng.uniform(1.6, 4.2) * taper
        groove_profile = np.clip(1 - lateral_distance_mm / (half_width_mm + 1e-3), 0, 1)
        wound_mask = apply_linear_ramp(half_width_mm - lateral_distance_mm, 0, 0.5)
        if is_fresh:
            skin.blend_colour(wound_mask, jitter_colour(FLESH_BGR[rng.integers(len(FLESH_BGR))], rng, 0.06, 0.02))
        else:
            skin.multiply_colour(wound_mask, jitter_colour((0.66, 0.68, 0.72), rng, 0.15, 0.02))
        skin.multiply_colour(
            apply_linear_ramp(groove_profile, 0.25, 0.75) * wound_mask,
            jitter_colour((0.25, 0.27, 0.32), rng, 0.2, 0.02),
        )
        skin.relief_mm -= (
            1.2 * half_width_mm * np.clip(1 - lateral_distance_mm / (1.8 * half_width_mm + 1e-3), 0, 1) ** 2
        )
        mask = np.maximum(mask, apply_linear_ramp(2 * half_width_mm - lateral_distance_mm, 0, 0.5))
    return mask


def add_exposed_flesh(skin: Skin, depth_mm: Array, rng: Generator) -> Array:
    """Expose flesh where `depth_mm` is positive, with a dark skin edge and the vascular ring."""
    mask = apply_linear_ramp(depth_mm, 0, 0.5)
    vascular_ring = apply_linear_ramp(np.abs(depth_mm - 3), 1, 0)
    brightness = 1 + 0.025 * skin.generate_noise(6, rng) + 0.015 * skin.generate_noise(1.5, rng) - 0.06 * vascular_ring
    skin.blend_colour(mask, jitter_colour(FLESH_BGR[rng.integers(len(FLESH_BGR))], rng, 0.05, 0.02), brightness)
    skin.multiply_colour(
        apply_linear_ramp(np.abs(depth_mm), 1.2, 0.2) * rng.uniform(0.3, 1), jitter_colour((0.45, 0.5, 0.58), rng)
    )
    skin.relief_mm *= 1 - mask
    return mask


def add_gouge(skin: Skin, centre_mm: Array, rng: Generator) -> Array:
    """Add a cavity of exposed flesh, as caused by a harvester."""
    depth_mm = _compute_patch_depth_mm(skin, centre_mm, rng.uniform(9, 16), rng)
    mask = add_exposed_flesh(skin, depth_mm, rng)
    tear_noise = skin.generate_noise(3.5, rng)
    skin.multiply_colour(mask * apply_linear_ramp(tear_noise, 0.2, 1.6), jitter_colour((0.6, 0.66, 0.76), rng))
    skin.relief_mm += 0.4 * mask * tear_noise - 2.5 * apply_linear_ramp(depth_mm, 0, 3)
    return mask


BLEMISH_GENERATORS: dict[str, DefectGenerator] = {
    "common_scab": add_common_scab,
    "black_scurf": add_black_scurf,
    "black_dot": add_black_dot,
    "greening": add_greening,
    "rot": add_rot,
}
WOUND_GENERATORS: dict[str, DefectGenerator] = {"crack": add_crack, "gouge": add_gouge}
DEFECT_GENERATORS = BLEMISH_GENERATORS | WOUND_GENERATORS
