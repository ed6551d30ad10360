"""Generate scene backgrounds: belts, rollers, cloth, and distractors that must not be detected."""

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array, Image
from spudsort.emulator.belt_texture import BELT_BGR, compute_roller_profile, generate_belt_texture
from spudsort.emulator.noise import apply_linear_ramp, generate_periodic_noise, generate_solid_noise, jitter_colour
from spudsort.emulator.raycast import make_rotation_matrix


def make_background(size_px: int, rng: Generator) -> Image:
    """Return a square image of a random belt: flat, with rollers, with creases or with stains."""
    colours = np.vstack(
        [*BELT_BGR.values(), BELT_BGR["black"], (22, 22, 22), (58, 50, 50), (235, 232, 228), rng.uniform(20, 200, 3)]
    )
    bgr = jitter_colour(colours[rng.integers(len(colours))], rng, 0.2, 0.08)
    shape = (size_px, size_px)
    image = generate_belt_texture(shape, rng.uniform(0.7, 1.5), bgr, rng.choice([0.05, 0.5, 1.2]) * rng.random(), rng)
    style_selector = rng.random()
    if style_selector < 0.17:
        pitch_px = rng.uniform(35, 95)
        diameter_px = pitch_px * rng.uniform(0.75, 0.95)
        shading = compute_roller_profile(np.arange(size_px, dtype=np.float32), pitch_px, diameter_px)[0][None]
    elif style_selector < 0.45:
        shading = _generate_crease_shading(size_px, rng)
    elif style_selector < 0.55:  # wet patches and stains, about the size of tubers
        contrast = rng.uniform(-0.5, 0.5)
        shading = 1 + contrast * np.clip(rng.uniform(1, 6) * (generate_periodic_noise(shape, 40, rng) - 1), 0, 1)
    else:
        return image
    return np.clip(image * shading[..., None], 0, 255).astype(np.uint8)


def _generate_crease_shading(size_px: int, rng: Generator) -> Array:
    """Shade cloth or a worn belt under side lighting. On a dark background, creases are easily detected as stones."""
    points = np.dstack([*np.meshgrid(*[np.arange(size_px)] * 2), np.zeros((size_px, size_px))]).astype(np.float32)
    height_map = np.zeros((size_px, size_px), np.float32)
    for feature_size_px in (rng.uniform(90, 220), rng.uniform(35, 90), rng.uniform(12, 35)):
        scaling = np.diag([1, rng.uniform(0.15, 0.8), 1])
        stretched_points = cv2.transform(points, scaling @ make_rotation_matrix((0, 0, 1), rng.uniform(0, np.pi)))
        envelope = apply_linear_ramp(generate_solid_noise(points, 150, rng), -0.8, 1)
        amplitude = feature_size_px * rng.uniform(0.2, 1)
        height_map += amplitude * envelope * np.abs(generate_solid_noise(stretched_points, feature_size_px, rng))
    gradient = cv2.Sobel(cv2.GaussianBlur(height_map, (0, 0), rng.uniform(0.8, 3)), -1, 0, 1)
    crease_term = rng.uniform(0.08, 0.35) * gradient / gradient.std()
    log_shading = crease_term + rng.uniform(0, 0.3) * generate_solid_noise(points, 130, rng)
    return np.exp(log_shading.clip(-1.2, 0.9))


def add_clutter(image: Image, rng: Generator) -> None:
    """Draw distractors on `image` in place: rails, seams, washers, coins, debris, labels and colour charts."""
    height, width = image.shape[:2]
    for _ in range(rng.choice([0, 0, 1, 1, 2, 4])):
        is_coloured = rng.random() < 0.5
        bgr = (rng.uniform(0, 255, 3) if is_coloured else jitter_colour((rng.uniform(0, 240),) * 3, rng)).tolist()
        centre = (int(rng.integers(width)), int(rng.integers(height)))
        clutter_type = rng.integers(6)
        if clutter_type == 0:  # a rail
            rail_width_px = int(rng.integers(4, 40))
            np.rot90(image, int(rng.integers(4)))[:rail_width_px] = np.clip(bgr, 0, 255)
        elif clutter_type == 1:  # a seam
            end_offset = rng.normal(0, rng.choice([25, 400]), 2).astype(int)
            thickness = int(rng.integers(1, 5))
            cv2.line(image, (centre - end_offset).tolist(), (centre + end_offset).tolist(), bgr, thickness, cv2.LINE_AA)
        elif clutter_type == 2:  # a washer or coin
            radius_px = int(rng.integers(7, 22))
            metal_bgr = jitter_colour((rng.uniform(150, 245),) * 3, rng, 0.05).tolist()
            cv2.circle(image, centre, radius_px, metal_bgr, -1, cv2.LINE_AA)
            ring_radius_px = int(radius_px * rng.uniform(0.3, 0.95))
            cv2.circle(image, centre, ring_radius_px, [rng.uniform(0.7, 1) * channel for channel in metal_bgr], 1)
        elif clutter_type == 3:  # debris that is too small to eject
            for position in rng.normal(centre, 60, (rng.integers(3, 25), 2)).astype(int).tolist():
                semi_axes = rng.integers(1, 6, 2).tolist()
                soil_bgr = jitter_colour((62, 86, 110), rng, 0.35).tolist()
                cv2.ellipse(image, position, semi_axes, rng.uniform(0, 180), 0, 360, soil_bgr, -1, cv2.LINE_AA)
        else:
            card = _make_printed_card(bgr, rng)
            angle_deg = rng.choice([0, 90, rng.uniform(0, 360)])
            transform = cv2.getRotationMatrix2D((0, 0), angle_deg, rng.uniform(0.4, 1.5))
            transform[:, 2] = centre
            cv2.warpAffine(card, transform, (width, height), image, borderMode=cv2.BORDER_TRANSPARENT)


def _make_printed_card(bgr: list[float], rng: Generator) -> Image:
    """Return a colour chart or a printed label, with a border of the colour `bgr`."""
    height = int(rng.integers(40, 90))
    width = int(rng.integers(60, 130))
    card = np.full((height, width, 3), np.clip(bgr, 0, 255), np.uint8)
    if rng.random() < 0.5:
        cell_px = int(rng.integers(9, 22))
        for y in range(4, height - cell_px, cell_px):
            for x in range(4, width - cell_px, cell_px):
                card[y : y + cell_px - 2, x : x + cell_px - 2] = rng.integers(20, 240, 3)
        return card
    paper_brightness = rng.integers(180, 255)
    card[rng.integers(2, 12) : -rng.integers(2, 16), rng.integers(2, 12) : -rng.integers(2, 25)] = paper_brightness
    for y in range(18, height - 12, 12):
        cv2.putText(card, str(rng.integers(10**7)), (12, y), cv2.FONT_HERSHEY_SIMPLEX, 0.3, (40, 40, 40))
    return card
