"""Composite sprites onto a background, separated, touching or overlapping, and label them by visibility."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array, Image
from spudsort.labels import CLASSES, IMBALANCE
from spudsort_tools.synthesis.backgrounds import add_clutter, make_background
from spudsort_tools.synthesis.photometric_augmentation import apply_camera_effects
from spudsort_tools.synthesis.sprites import Sprite, SpriteFactory

PX_PER_MM = 1.0  # the scale of synthetic scenes, and therefore of the rectified frames that the detector receives
LENGTH_RANGE_MM = (22, 190)  # slightly wider than from 25 mm seed potatoes to 180 mm baking potatoes
EMPTY_SCENE_PROBABILITY = 0.06
MIN_GRADABLE_VISIBILITY = 0.85  # with a smaller visible fraction, the defect may be occluded
MIN_DETECTABLE_VISIBILITY = 0.35

UNGRADED = -1  # must be detected, as any class
OCCLUDED = -2  # excluded from the loss and from metrics


@dataclass(frozen=True, slots=True)
class Scene:
    image: Image
    boxes: Array  # x0, y0, x1, y1, clipped to the image
    labels: Array  # class indices, UNGRADED or OCCLUDED


def generate_test_scenes(sprite_factory: SpriteFactory, size_px: int, rng: Generator) -> Iterator[Scene]:
    """Yield square scenes indefinitely. No sprite is reused, which is slow but keeps the scenes independent."""
    sprites = (sprite_factory.make_sprite(rng) for _ in iter(int, 1))
    while True:
        yield compose_scene(make_background(size_px, rng), sprites, rng)


def generate_training_scenes(
    sprite_factory: SpriteFactory, size_px: int, rng: Generator, *, pool_size: int = 400
) -> Iterator[Scene]:
    """Yield square scenes indefinitely, reusing backgrounds and a gradually replaced pool of `pool_size` sprites."""
    sprites = [sprite_factory.make_sprite(rng) for _ in range(pool_size // 4)]
    backgrounds = [make_background(size_px * 3 // 2, rng) for _ in range(pool_size // 40)]
    sampled_sprites = (sprites[rng.integers(len(sprites))] for _ in iter(int, 1))
    while True:
        if rng.random() < 0.4:
            sprites = [*sprites[-pool_size:], sprite_factory.make_sprite(rng)]
        if rng.random() < 0.05:
            backgrounds = [*backgrounds[-pool_size // 10 :], make_background(size_px * 3 // 2, rng)]
        y, x = rng.integers(size_px // 2, size=2)
        background = backgrounds[rng.integers(len(backgrounds))][y : y + size_px, x : x + size_px]
        yield compose_scene(cv2.rotate(background, int(rng.integers(3))), sampled_sprites, rng)


def compose_scene(image: Image, sprites: Iterator[Sprite], rng: Generator) -> Scene:
    """Composite a random number of `sprites` onto the background `image`, which must be square and is modified."""
    add_clutter(image, rng)
    size_px = len(image)
    median_length_px = PX_PER_MM * np.clip(rng.lognormal(np.log(76), 0.4), 30, 165)
    density = 0 if rng.random() < EMPTY_SCENE_PROBABILITY else rng.uniform(0.25, 1.0)
    max_overlap_fraction = rng.choice([0.0, 0.03, 0.2, 0.7], p=[0.3, 0.42, 0.2, 0.08])
    shadow = (rng.uniform(0, 0.65), rng.normal(0, 0.035, 2))
    instance_map = np.zeros((size_px, size_px), np.uint8)  # the 1-based index of the topmost sprite at each pixel
    placements: list[tuple[Sprite, Array, int]] = []  # sprite, box and area in pixels
    attempt_count = min(int(np.ceil(density * 1.2 * (size_px / median_length_px) ** 2)), size_px * size_px // 2400)
    for _ in range(attempt_count):
        sprite = next(sprites)
        length_px = np.clip(median_length_px * rng.lognormal(0, 0.22), *np.multiply(LENGTH_RANGE_MM, PX_PER_MM))
        if sprite.grade == IMBALANCE:  # so that neither length nor width alone predicts this class
            length_px = min(length_px * rng.uniform(1, 1.5), LENGTH_RANGE_MM[1] * PX_PER_MM)
        patch, box = _transform_sprite(sprite, length_px, rng)
        sprite_mask = patch[..., 3] > 127
        top_left = _find_free_position(instance_map, sprite_mask, max_overlap_fraction, rng)
        if top_left is not None:
            patch_slices, image_slices = _compute_overlap_slices(top_left, sprite_mask.shape, size_px)
            paste_sprite(image[image_slices], patch, patch_slices, shadow)
            placements.append((sprite, box + np.tile(top_left, 2), int(np.count_nonzero(sprite_mask))))
            instance_map[image_slices][sprite_mask[patch_slices]] = len(placements)

    visible_areas_px = np.bincount(instance_map.ravel(), minlength=len(placements) + 1)[1:]
    labels = [
        _get_label(sprite, visible_area_px / area_px)
        for (sprite, _, area_px), visible_area_px in zip(placements, visible_areas_px, strict=True)
    ]
    boxes = np.reshape([box for _, box, _ in placements], (-1, 4)).clip(0, size_px).astype(np.float32)
    return Scene(apply_camera_effects(image, rng), boxes, np.array(labels, int))


def _get_label(sprite: Sprite, visible_fraction: float) -> int:
    if visible_fraction < MIN_DETECTABLE_VISIBILITY:
        return OCCLUDED
    if sprite.grade is None or visible_fraction < MIN_GRADABLE_VISIBILITY:
        return UNGRADED
    return CLASSES.index(sprite.grade)


def _transform_sprite(sprite: Sprite, length_px: float, rng: Generator) -> tuple[Array, Array]:
    """Rotate, flip, scale and tint `sprite`. Return a patch with a margin for the shadow, and the box in that patch."""
    scale = length_px / sprite.length_px
    flip_and_stretch = np.diag([rng.choice([-1, 1]), rng.uniform(0.95, 1.05)])
    linear_map = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), scale)[:, :2] @ flip_and_stretch
    vertices = sprite.convex_hull @ linear_map.T
    min_corner = vertices.min(axis=0)
    max_corner = vertices.max(axis=0)
    margin_px = 3 + 0.09 * length_px + rng.random(2)
    source_bgra = sprite.bgra
    downsampling_factor = 1
    while scale * downsampling_factor < rng.uniform(0.3, 0.55):  # the threshold is random because cameras alias too
        source_bgra = cv2.pyrDown(source_bgra)
        downsampling_factor *= 2
    patch_size = (max_corner - min_corner + 2 * margin_px).astype(int).tolist()
    patch = cv2.warpAffine(source_bgra, np.c_[linear_map * downsampling_factor, margin_px - min_corner], patch_size)
    tint = np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.02, 3))
    edge_offset_px = 0.5 + scale / 2  # from the centres of the outermost pixels to their outer edges
    box = np.r_[margin_px + 1 - edge_offset_px, margin_px + max_corner - min_corner + edge_offset_px]
    return cv2.transform(patch, np.diag([*tint, 1])), box


def _compute_overlap_slices(
    top_left: Array, patch_shape: Sequence[int], image_size_px: int
) -> tuple[tuple[slice, slice], tuple[slice, slice]]:
    """Return the intersection of the image and a patch at `top_left`: as slices of the patch, then of the image."""
    x, y = top_left.tolist()
    x0, y0 = max(x, 0), max(y, 0)
    x1, y1 = min(x + patch_shape[1], image_size_px), min(y + patch_shape[0], image_size_px)
    return (slice(y0 - y, y1 - y), slice(x0 - x, x1 - x)), (slice(y0, y1), slice(x0, x1))


def _find_free_position(
    instance_map: Array, sprite_mask: Array, max_overlap_fraction: float, rng: Generator
) -> Array | None:
    """Return a top-left position for `sprite_mask` within `max_overlap_fraction`, or None if all attempts fail."""
    image_size_px = len(instance_map)
    patch_size = np.array(sprite_mask.shape[::-1])
    max_overlap_px = max_overlap_fraction * np.count_nonzero(sprite_mask)

    def is_free(position: Array) -> bool:
        patch_slices, image_slices = _compute_overlap_slices(position, sprite_mask.shape, image_size_px)
        return bool(np.count_nonzero(instance_map[image_slices][sprite_mask[patch_slices]]) <= max_overlap_px)

    for _ in range(6):
        inset_px = rng.choice([-0.2, 0.35, 0.35]) * patch_size.clip(0, image_size_px)
        top_left = (rng.uniform(inset_px, image_size_px - inset_px) - patch_size / 2).astype(int)
        if not is_free(top_left):
            continue
        step_px = np.sign(image_size_px / 2 - top_left - patch_size / 2).astype(int) * rng.integers(1, 4, 2)
        for _ in range(12 if max_overlap_fraction else 0):  # move towards the centre until a neighbour blocks
            if not is_free(top_left + step_px):
                break
            top_left = top_left + step_px
        return top_left
    return None


def paste_sprite(
    destination: Image, patch: Array, patch_slices: tuple[slice, slice], shadow: tuple[float, Array]
) -> None:
    """Composite `patch_slices` of the premultiplied BGRA `patch` onto `destination` in place, with a drop shadow.

    `shadow` is the shadow's opacity, and its (x, y) offset as a fraction of the patch size.
    """
    shadow_opacity, shadow_offset = shadow
    alpha = cv2.extractChannel(patch, 3)
    patch_size_px = max(alpha.shape)
    translation = np.c_[np.eye(2), shadow_offset.clip(-0.04, 0.04) * patch_size_px]
    shadow_mask = cv2.blur(cv2.warpAffine(alpha, translation, alpha.shape[::-1]), (patch_size_px // 8 + 1,) * 2)
    illumination = cv2.convertScaleAbs(shadow_mask, alpha=-shadow_opacity, beta=255)
    background_weight = cv2.multiply(illumination, 255 - alpha, scale=1 / 255)[patch_slices]
    background = cv2.multiply(destination, cv2.cvtColor(background_weight, cv2.COLOR_GRAY2BGR), scale=1 / 255)
    destination[:] = cv2.add(background, cv2.cvtColor(patch[patch_slices], cv2.COLOR_BGRA2BGR))
