"""Batches of images and anchor targets for detector training, at a fixed image size or at multiple scales."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from spudsort.arrays import Array
from spudsort.inference.manifest import DecodingSpec
from spudsort_tools.networks.target_assignment import TARGET_COLUMN_COUNT, assign_targets, build_anchor_grid
from spudsort_tools.training.batch_workers import start_batch_workers
from spudsort_tools.training.scene_sources import SceneSource

BATCHES_PER_IMAGE_SIZE = 10


@dataclass(frozen=True, slots=True)
class LoaderConfig:
    """Data loader settings. With `multi_scale`, the image size varies around `image_size_px`."""

    image_size_px: int
    batch_size: int
    worker_count: int
    seed: int
    multi_scale: bool = False

    @property
    def image_sizes_px(self) -> range:
        """The image sizes in use. Multi-scale training at 416 pixels uses 320 to 608, as in Wang and Liu (2021)."""
        reference_sizes_px = (320, 608) if self.multi_scale else (416, 416)
        min_size_px, max_size_px = (self.image_size_px * size_px / 416 for size_px in reference_sizes_px)
        return range(32 * round(min_size_px / 32), 32 * round(max_size_px / 32) + 1, 32)

    def get_image_size_px(self, step: int) -> int:
        """Return the image size at `step`. Workers are read round-robin, and the size changes only between cycles."""
        interval_index = (step - step % self.worker_count) // BATCHES_PER_IMAGE_SIZE
        return int(np.random.default_rng([self.seed, interval_index]).choice(self.image_sizes_px))


@contextmanager
def open_detector_batches(
    scene_source: SceneSource, config: LoaderConfig, decoding: DecodingSpec, first_step: int = 0
) -> Iterator[Iterator[tuple[Array, Array]]]:
    """Start the workers, and yield an infinite iterator of (images, targets).

    `first_step` is mixed into the seed, so that a resumed run does not repeat its earlier scenes.
    """
    first_step -= first_step % config.worker_count
    max_size_px = config.image_sizes_px[-1]
    with start_batch_workers(
        partial(_generate_examples, scene_source, config, decoding, first_step),
        image_shape=(max_size_px, max_size_px, 3),
        target_shape=(len(build_anchor_grid(max_size_px, decoding)), TARGET_COLUMN_COUNT),
        batch_size=config.batch_size,
        worker_count=config.worker_count,
        seed=config.seed + (first_step << 40),
    ) as padded_batches:
        sizes_px = map(config.get_image_size_px, itertools.count(first_step))
        yield (
            (images[:, :size_px, :size_px], targets[:, : len(build_anchor_grid(size_px, decoding))])
            for size_px, (images, targets) in zip(sizes_px, padded_batches, strict=False)
        )


def _generate_examples(
    scene_source: SceneSource, config: LoaderConfig, decoding: DecodingSpec, first_step: int, rng: Generator
) -> Iterator[tuple[Array, Array]]:
    generate_scene = scene_source.make_scene_generator(config.image_size_px, rng)
    for size_px in map(config.get_image_size_px, itertools.count(first_step, config.worker_count)):
        for _ in range(config.batch_size):
            scene = generate_scene(size_px)
            yield scene.image, assign_targets(scene, decoding)
