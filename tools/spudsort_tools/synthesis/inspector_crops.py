"""Composite a sprite and its neighbours onto a background, framed like the sorter's inspection crops."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array, Image
from spudsort_tools.inspector_config import CROP_MARGIN, LABELS, MAP_PX, MAPS, SIDE_PX, UNKNOWN
from spudsort_tools.synthesis.backgrounds import add_clutter, make_background
from spudsort_tools.synthesis.inspector_sprites import InspectorSprite, InspectorSpriteFactory
from spudsort_tools.synthesis.photometric_augmentation import apply_camera_effects
from spudsort_tools.synthesis.scenes import paste_sprite

EMPTY_CROP_PROBABILITY = 0.04  # the detector sometimes detects a crease or a stain as a stone
BACKGROUND_PX = 320
CROP_SHAPE = (SIDE_PX, SIDE_PX)


@dataclass(frozen=True, slots=True)
class Crop:
    image: Image
    labels: Array  # for each of LABELS: 0, 1 or UNKNOWN
    maps: Array  # one channel for each of MAPS, at the image's size, from 0 to 255
    known_maps: Array  # for each of MAPS, whether the channel is valid ground truth

    def encode_targets(self) -> Array:
        """Return the flat training target: the labels, then the maps at `MAP_PX`, with UNKNOWN for invalid maps."""
        map_size = (MAP_PX, MAP_PX)
        first_maps = cv2.resize(self.maps[..., :4], map_size, interpolation=cv2.INTER_AREA)
        other_maps = cv2.resize(self.maps[..., 4:], map_size, interpolation=cv2.INTER_AREA)
        normalized_maps = np.dstack([first_maps, other_maps]) / np.float32(255)
        return np.r_[self.labels, np.where(self.known_maps, normalized_maps, UNKNOWN).ravel()]


def generate_training_examples(
    sprite_factory: InspectorSpriteFactory, new_sprite_probability: float, rng: Generator
) -> Iterator[tuple[Array, Array]]:
    """Yield crop images and their targets indefinitely.

    A sprite takes ten times as long to generate as a crop, so sprites are reused from a pool. Each crop adds a sprite
    to the pool with `new_sprite_probability`.
    """
    sprites = [sprite_factory.make_sprite(rng) for _ in range(150)]
    backgrounds = [make_background(BACKGROUND_PX, rng) for _ in range(12)]
    while True:
        if rng.random() < new_sprite_probability:
            sprites = [*sprites[-1500:], sprite_factory.make_sprite(rng)]
        if rng.random() < 0.01:
            backgrounds = [*backgrounds[-80:], make_background(BACKGROUND_PX, rng)]
        neighbour_count = rng.choice([0, 0, 0, 1, 1, 2, 3])
        subject, *neighbours = (sprites[i] for i in rng.integers(len(sprites), size=1 + neighbour_count))
        background = backgrounds[rng.integers(len(backgrounds))]
        crop = make_crop(None if rng.random() < EMPTY_CROP_PROBABILITY else subject, neighbours, background, rng)
        yield crop.image, crop.encode_targets()


def make_crop(
    subject: InspectorSprite | None,
    neighbours: Sequence[InspectorSprite],
    background: Image,
    rng: Generator,
    camera_crop_px: int | None = None,
) -> Crop:
    """Return a labelled crop centred on `subject`, or with no tuber at its centre if `subject` is None.

    `camera_crop_px` is the crop's size in camera pixels, which is below `SIDE_PX` for a small tuber. None samples it.
    """
    region_px = int(rng.integers(50, 140 if subject else BACKGROUND_PX))
    y, x = rng.integers(BACKGROUND_PX - region_px + 1, size=2)
    image = cv2.resize(cv2.rotate(background[y : y + region_px, x : x + region_px], int(rng.integers(3))), CROP_SHAPE)
    if rng.random() < (0.25 if subject else 0.7):
        add_clutter(image, rng)
    shadow = (rng.uniform(0, 0.65), rng.normal(0, 0.035, 2))

    def composite_sprite(inspector_sprite: InspectorSprite, affine_transform: Array) -> Array:
        """Draw `inspector_sprite` on `image`, and return its transformed alpha channel."""
        patch = cv2.warpAffine(inspector_sprite.sprite.bgra, affine_transform, CROP_SHAPE)
        tint = np.exp(rng.normal(0, 0.1) + rng.normal(0, 0.02, 3))
        paste_sprite(image, cv2.transform(patch, np.diag([*tint, 1])), (slice(None), slice(None)), shadow)
        return patch[..., 3]

    if subject:
        transform, convex_hull = _sample_transform(subject, SIDE_PX / CROP_MARGIN * rng.lognormal(0, 0.05), rng)
    else:
        transform = np.eye(2, 3)
        convex_hull = np.eye(2) * 45
    centre = SIDE_PX / 2 + rng.normal(0, 2.5, 2)
    placed_neighbours = []
    for neighbour in neighbours:
        neighbour_size_px = SIDE_PX / CROP_MARGIN * rng.lognormal(0, 0.2)
        neighbour_transform, neighbour_hull = _sample_transform(neighbour, neighbour_size_px, rng)
        angle_rad = rng.uniform(0, 2 * np.pi)
        direction = np.array([np.cos(angle_rad), np.sin(angle_rad)])
        contact_distance_px = np.abs(convex_hull @ direction).max() - (neighbour_hull @ direction).min()
        neighbour_transform[:, 2] += centre + contact_distance_px * rng.uniform(0.85, 1.06) * direction
        placed_neighbours.append((neighbour, neighbour_transform))
    occluder_count = int(rng.random() < 0.3)
    for neighbour, neighbour_transform in placed_neighbours[occluder_count:]:
        composite_sprite(neighbour, neighbour_transform)
    labels = np.full(len(LABELS), UNKNOWN, np.float32)
    known_maps = np.ones(len(MAPS), bool)
    maps = np.zeros((*CROP_SHAPE, len(MAPS)), np.uint8)
    if subject:
        transform[:, 2] += centre
        maps[..., 0] = composite_sprite(subject, transform)
        labels[:] = [subject.labels.get(name, 0) for name in LABELS]
        known_maps[1:] = [name in subject.masks or name not in subject.labels for name in MAPS[1:]]
        for name, mask in subject.masks.items():
            if name in MAPS:
                maps[..., MAPS.index(name)] = cv2.warpAffine(mask, transform, CROP_SHAPE)
    for neighbour, neighbour_transform in placed_neighbours[:occluder_count]:
        composite_sprite(neighbour, neighbour_transform)
    camera_image = cv2.resize(image, (camera_crop_px or int(np.clip(rng.normal(135, 42), 40, SIDE_PX)),) * 2)
    crop_image = cv2.resize(apply_camera_effects(camera_image, rng), CROP_SHAPE)
    return Crop(image=crop_image, labels=labels, maps=maps, known_maps=known_maps)


def _sample_transform(inspector_sprite: InspectorSprite, box_size_px: float, rng: Generator) -> tuple[Array, Array]:
    """Return a random rotation, flip and scale that centre the sprite's box on the origin, and the transformed hull."""
    linear_map = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 1)[:, :2]
    linear_map = linear_map @ np.diag([rng.choice([-1, 1]), rng.uniform(0.93, 1.07)])
    vertices = inspector_sprite.sprite.convex_hull @ linear_map.T
    min_corner = vertices.min(axis=0)
    max_corner = vertices.max(axis=0)
    box_centre = (min_corner + max_corner) / 2
    scale = box_size_px / (max_corner - min_corner).max()
    return scale * np.c_[linear_map, -box_centre], scale * (vertices - box_centre)
