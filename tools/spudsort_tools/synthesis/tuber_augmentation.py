"""Augment a tuber photo: another variety's colour, a synthetic or transferred defect, or a deformed contour.

Images are float BGRA with straight alpha, and all channels are from 0 to 255.
"""

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array
from spudsort.emulator.defect_textures import DEFECT_GENERATORS, DefectGenerator, add_exposed_flesh
from spudsort.emulator.noise import apply_linear_ramp, generate_periodic_noise, jitter_colour
from spudsort.emulator.shapes import REFERENCE_RADIUS_MM
from spudsort.emulator.skin_texture import SOIL_BGR, Skin

LUMA_WEIGHTS = np.array([[0.11, 0.59, 0.3]])


def get_opaque_mask(bgra: Array) -> Array:
    return bgra[..., 3] > 127


def _make_pixel_grid(shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return each pixel's row and column."""
    grid: Array = np.indices(shape, np.float32)
    return grid[0], grid[1]


def _make_centred_grid(bgra: Array) -> tuple[Array, Array, float]:
    """Return each pixel's x and y offset from the tuber's centroid, and the radius of a disc of the tuber's area."""
    moments = cv2.moments(get_opaque_mask(bgra).astype(np.uint8), binaryImage=True)
    y, x = _make_pixel_grid(bgra.shape[:2])
    area_px = moments["m00"]
    return x - moments["m10"] / area_px, y - moments["m01"] / area_px, (area_px / np.pi) ** 0.5


def _remap_image(bgra: Array, x: Array, y: Array) -> Array:
    return cv2.remap(bgra, x.astype(np.float32), y.astype(np.float32), cv2.INTER_LINEAR)


def _sample_contour_point(bgra: Array, rng: Generator) -> Array:
    contours, _ = cv2.findContours(get_opaque_mask(bgra).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    contour = max(contours, key=len)
    return contour[rng.integers(len(contour)), 0].astype(np.float32)


def compute_local_mean(values: Array, weights: Array, sigma_px: float) -> Array:
    """Return the Gaussian-weighted local mean of the multi-channel image `values`, with per-pixel `weights`."""
    downscaled = cv2.resize(np.dstack([values * weights[..., None], weights]), None, fx=0.25, fy=0.25)
    blurred = cv2.resize(cv2.GaussianBlur(downscaled, (0, 0), sigma_px / 4), weights.shape[::-1])
    return blurred[..., :-1] / (blurred[..., -1:] + 1e-4)


def recolour_skin(bgra: Array, target_bgr: Array, rng: Generator) -> Array:
    """Shift `bgra` in place towards `target_bgr`, keeping its luma pattern, so that colour does not predict grade."""
    luma = cv2.transform(bgra[..., :3], LUMA_WEIGHTS) + 4
    relative_luma = (luma / luma[get_opaque_mask(bgra)].mean())[..., None]
    exponents = np.array([1.15, 1, 0.85], np.float32) * rng.uniform(0.75, 1.1)  # darker skin is redder
    recoloured = target_bgr * relative_luma**exponents
    bgra[..., :3] += rng.uniform(0.5, 1) * (recoloured - bgra[..., :3])
    return bgra


def perturb_contour(bgra: Array, rng: Generator) -> Array:
    """Return `bgra` with an elastic deformation that is too small to count as a malformation."""
    bgra = np.pad(bgra, ((8, 8), (8, 8), (0, 0)))
    y, x = _make_pixel_grid(bgra.shape[:2])
    map_x, map_y = (axis + rng.uniform(0, 3) * generate_periodic_noise(x.shape, 50, rng) for axis in (x, y))
    return _remap_image(bgra, map_x, map_y)


def to_skin(bgra: Array) -> Skin:
    """Convert `bgra` to a `Skin`, modelling the tuber as the upper half of a rounded solid."""
    x, y, radius_px = _make_centred_grid(bgra)
    distance_px = cv2.distanceTransform(get_opaque_mask(bgra).astype(np.uint8), cv2.DIST_L2, 3)
    relative_distance = cv2.blur(distance_px, (9, 9)) / distance_px.max()
    z = 0.75 * np.sqrt(np.maximum(relative_distance * (2 - relative_distance), 0))
    return Skin.from_colour(np.dstack([x / radius_px, y / radius_px, z]) * REFERENCE_RADIUS_MM, bgra[..., :3])


def add_harmless_marks(bgra: Array, rng: Generator) -> Array:
    """Return `bgra` with soil, scuffs, specks, or a shadow and a highlight. None of these is a defect."""
    skin = to_skin(bgra)
    mark_type = rng.integers(4)
    if mark_type == 0:
        noise = skin.generate_noise(rng.uniform(8, 22), rng) + 0.5 * skin.generate_noise(2, rng)
        soil_mask = apply_linear_ramp(noise, 0, 2)
        skin.blend_colour(soil_mask * rng.uniform(0.3, 0.7), jitter_colour(SOIL_BGR, rng))
    elif mark_type == 1:
        noise = skin.generate_noise(rng.uniform(5, 11), rng) + 0.5 * skin.generate_noise(2, rng)
        scuff_mask = apply_linear_ramp(noise, 1.2, 1.6)
        skin.blend_colour(scuff_mask * rng.uniform(0.3, 0.8), jitter_colour((92, 136, 178), rng))
    elif mark_type == 2:
        speck_mask = apply_linear_ramp(skin.generate_noise(rng.uniform(1.5, 3), rng), rng.uniform(2.1, 2.6), 2.9)
        skin.multiply_colour(speck_mask, jitter_colour((0.5, 0.55, 0.62), rng))
    else:
        light_direction = np.r_[rng.normal(0, 0.7, 2), 0.6]
        unit_direction = light_direction[None] / np.linalg.norm(light_direction)
        incidence = cv2.transform(skin.points_mm, unit_direction) / REFERENCE_RADIUS_MM
        skin.multiply_colour(apply_linear_ramp(incidence, 0.7, -0.5), rng.uniform(0.35, 0.8))
        highlight = apply_linear_ramp(incidence, 0.6, 0.95) ** 2 * rng.uniform(0, 0.35)
        skin.blend_colour(highlight, jitter_colour((235, 235, 235), rng, 0.03))
    return np.dstack([skin.colour, bgra[..., 3]])


def add_synthetic_defect(
    bgra: Array, kind: str | DefectGenerator, rng: Generator, defect_scale: float = 1
) -> tuple[Array, Array]:
    """Render a wound or blemish on `bgra`, at `defect_scale` times its default size. Return the image and its mask.

    `kind` is an emulator defect kind or a generator function.
    """
    skin = to_skin(bgra)
    alpha = bgra[..., 3]
    skin.points_mm /= defect_scale
    x, y, z = cv2.split(skin.points_mm)
    top_points_mm = skin.points_mm[z > 0.75 * z.max()]
    centre_mm = top_points_mm[rng.integers(len(top_points_mm))]
    # The generators assume a light, evenly lit skin, so the photo's shading is removed first and restored afterwards.
    local_luma = compute_local_mean(cv2.transform(skin.colour, LUMA_WEIGHTS)[..., None], alpha / 255, 16)
    shading = np.clip(local_luma / 150, 0.25, 1.25) ** 0.8
    skin.colour /= shading
    if kind == "cut":
        is_opaque = get_opaque_mask(bgra)
        angle_rad = rng.uniform(0, 2 * np.pi)
        radial_mm = x * float(np.cos(angle_rad)) + y * float(np.sin(angle_rad))
        plane_height_mm = radial_mm * rng.uniform(0.2, 1) + z
        cut_height_mm = np.quantile(plane_height_mm[is_opaque], rng.uniform(0.5, 0.82))
        mask = add_exposed_flesh(skin, 1.5 * (plane_height_mm - cut_height_mm), rng)
        alpha = alpha * apply_linear_ramp(radial_mm / radial_mm[is_opaque].max() - rng.uniform(0.7, 1.1), 0.01, -0.01)
    else:
        mask = (DEFECT_GENERATORS[kind] if isinstance(kind, str) else kind)(skin, centre_mm, rng)
    gradient = cv2.Sobel(skin.relief_mm, -1, 1, 0) * rng.normal(0, 0.1) + cv2.Sobel(skin.relief_mm, -1, 0, 1) * 0.1
    return np.dstack([skin.colour * shading * np.clip(1 + gradient, 0.5, 1.3)[..., None], alpha]), mask


def compute_boundary_distance(bgra: Array) -> Array:
    """Return each pixel's distance in pixels to the tuber's boundary, and 0 outside the tuber."""
    return cv2.distanceTransform(np.pad(get_opaque_mask(bgra), 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]


def estimate_healthy_colour(bgra: Array, sigma_px: float = 36) -> Array:
    """Estimate each pixel's colour without defects, assuming that the brighter half of the tuber is healthy."""
    luma = cv2.transform(bgra[..., :3], LUMA_WEIGHTS)
    is_opaque = get_opaque_mask(bgra)
    is_healthy = (luma >= np.median(luma[is_opaque])) & is_opaque
    return compute_local_mean(bgra[..., :3], is_healthy.astype(np.float32), sigma_px)


def compute_colour_ratio(bgra: Array) -> Array:
    """Return each pixel's colour divided by its estimated healthy colour."""
    ratio = (bgra[..., :3] + 6) / (estimate_healthy_colour(bgra) + 6)
    luma_ratio = cv2.transform(ratio, LUMA_WEIGHTS)[..., None]
    # The ratio of two saturated hues is an unrealistic colour, so each channel is clipped near the luma ratio.
    return np.minimum(np.clip(ratio, 0.7 * luma_ratio, 1.3 * luma_ratio), 1.5)


def transfer_defect(target: Array, source: Array, rng: Generator) -> Array:
    """Transfer the real defect in `source` to `target` in place, by multiplying by the source's colour ratio."""
    source = cv2.resize(np.rot90(source, int(rng.integers(4))).astype(np.float32), target.shape[1::-1])
    coverage = apply_linear_ramp(compute_boundary_distance(source), 3, 12)[..., None]
    target[..., :3] *= 1 + coverage * (compute_colour_ratio(source) ** rng.uniform(0.9, 1.3) - 1)
    return target


def add_knobs(bgra: Array, rng: Generator) -> Array:
    """Return `bgra` with protrusions: scaled-down copies of the tuber on its contour, or pointed warps of it."""
    source = bgra
    _, _, radius_px = _make_centred_grid(bgra)
    bgra = np.pad(bgra, ((48, 48), (48, 48), (0, 0)))
    padded_source = bgra.copy()
    x, y, _ = _make_centred_grid(padded_source)
    rows, columns = _make_pixel_grid(x.shape)
    for _ in range(rng.choice([1, 1, 2, 3])):
        contour_point = _sample_contour_point(padded_source, rng)
        column, row = map(int, contour_point)
        direction = np.array([x[row, column], y[row, column]])
        direction /= np.linalg.norm(direction)
        size_px = radius_px * rng.uniform(0.22, 0.55)
        if rng.random() < 0.3:
            tip = contour_point + direction * size_px
            tangential_px = (columns - tip[0]) * direction[1] - (rows - tip[1]) * direction[0]
            radial_px = (columns - tip[0]) * direction[0] + (rows - tip[1]) * direction[1]
            falloff = np.exp(-((tangential_px / (0.8 * size_px)) ** 2))
            displacement_px = 1.1 * size_px * falloff * apply_linear_ramp(radial_px, -3 * size_px, 0)
            bgra = _remap_image(bgra, columns - displacement_px * direction[0], rows - displacement_px * direction[1])
            continue
        source_centre = (source.shape[1] / 2, source.shape[0] / 2)
        transform = cv2.getRotationMatrix2D(source_centre, rng.uniform(0, 360), size_px / radius_px)
        transform[:, 2] += contour_point + direction * size_px * rng.uniform(0, 0.5) - source_centre
        knob = cv2.warpAffine(cv2.blur(source, (2, 2)), transform, x.shape[::-1])
        tuber_alpha = bgra[..., 3] / 255
        knob_alpha = knob[..., 3] / 255
        union_alpha = np.maximum(tuber_alpha, knob_alpha)
        smoothed_alpha = apply_linear_ramp(cv2.GaussianBlur(union_alpha, (0, 0), 1.2), 0.25, 0.65)
        seam_sigma_px = rng.uniform(1.5, 5)
        seam = cv2.GaussianBlur(tuber_alpha if rng.random() < 0.5 else 1 - knob_alpha, (0, 0), seam_sigma_px)
        tuber_term = tuber_alpha * (seam + 1e-3)
        tuber_weight = tuber_term / (tuber_term + knob_alpha * (1.001 - seam) + 1e-6)
        seam_shading = 1 - rng.uniform(0, 0.45) * 4 * seam * (1 - seam) * cv2.blur(tuber_alpha * knob_alpha, (7, 7))
        colour = (knob[..., :3] + tuber_weight[..., None] * (bgra[..., :3] - knob[..., :3])) * seam_shading[..., None]
        bgra = np.dstack([colour, 255 * np.minimum(smoothed_alpha, union_alpha)])
    return bgra


def add_notch(bgra: Array, rng: Generator) -> Array:
    """Return `bgra` with a shaded indentation in its contour."""
    x, y, radius_px = _make_centred_grid(bgra)
    column, row = map(int, _sample_contour_point(bgra, rng))
    notch_x, notch_y = x[row, column], y[row, column]
    distance_px = np.hypot(notch_x, notch_y)
    radial_px = (x * notch_x + y * notch_y) / distance_px
    tangential_px = (x * notch_y - y * notch_x) / distance_px
    tangential_falloff = np.exp(-((tangential_px / (radius_px * rng.uniform(0.22, 0.45))) ** 2))
    radial_falloff = apply_linear_ramp(radial_px, distance_px - 1.3 * radius_px, distance_px - 0.5 * radius_px)
    displacement_px = radius_px * rng.uniform(0.35, 0.6) * tangential_falloff * radial_falloff
    rows, columns = _make_pixel_grid(x.shape)
    map_x = columns + displacement_px * notch_x / distance_px
    map_y = rows + displacement_px * notch_y / distance_px
    bgra = _remap_image(bgra, map_x, map_y)
    shading = 1 - rng.uniform(0.1, 0.5) * tangential_falloff * displacement_px / displacement_px.max()
    bgra[..., :3] *= shading[..., None]
    return bgra


def distort_proportions(bgra: Array, rng: Generator) -> Array:
    """Return `bgra` warped to an elongated, dumb-bell or bottle shape."""
    opaque_points = cv2.findNonZero(get_opaque_mask(bgra).astype(np.uint8))
    (centre_x, centre_y), (length_px, width_px), angle_deg = cv2.minAreaRect(opaque_points)
    if length_px < width_px:
        length_px, width_px = width_px, length_px
        angle_deg += 90
    shape_type = rng.integers(3)
    aspect_ratio = rng.uniform(2.7, 3.5) if shape_type == 0 else rng.uniform(1.7, 2.4)
    lateral, axial = np.meshgrid(np.linspace(-0.6, 0.6, int(200 / aspect_ratio)), np.linspace(-0.6, 0.6, 200))
    if shape_type == 1:  # dumb-bell
        lateral /= 1 - rng.uniform(0.3, 0.45) * np.exp(-(((axial - rng.uniform(-0.08, 0.08)) / 0.14) ** 2))
    elif shape_type == 2:  # bottle
        lateral /= 1 - rng.uniform(0.45, 0.58) * apply_linear_ramp(axial, -0.08, 0.15)
    cos, sin = np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))
    axial_px = axial * length_px
    lateral_px = lateral * width_px
    map_x = centre_x + axial_px * cos - lateral_px * sin
    map_y = centre_y + axial_px * sin + lateral_px * cos
    return _remap_image(bgra, map_x, map_y)
