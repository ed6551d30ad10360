"""Sources of training scenes. They are pickled to worker processes, so this module imports no training library."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.labels import CLASSES
from spudsort_tools.dataset.cutouts import Cutout
from spudsort_tools.synthesis.scenes import Scene, generate_training_scenes
from spudsort_tools.synthesis.sprites import GRADE_WEIGHTS, SpriteFactory

REUSE_BUFFER_SIZE = 128  # in scenes
OVERSAMPLING_FACTOR = 3


class SceneSource(Protocol):
    def make_scene_generator(self, base_size_px: int, rng: Generator) -> Callable[[int], Scene]:
        """Return a function from an image size to a new scene. `base_size_px` is the size at the nominal scale."""

    def oversample_classes(self, labels: Collection[int]) -> "SceneSource":
        """Return a copy that samples the classes `labels` `OVERSAMPLING_FACTOR` times as often."""


@dataclass(frozen=True, slots=True)
class SyntheticSceneSource:
    """A `SceneSource` that renders scenes from `cutouts`."""

    cutouts: Sequence[Cutout]
    oversampled_classes: Collection[str] = ()

    def make_scene_generator(self, base_size_px: int, rng: Generator) -> Callable[[int], Scene]:
        grade_weights = {
            grade: weight * (OVERSAMPLING_FACTOR if grade in self.oversampled_classes else 1)
            for grade, weight in GRADE_WEIGHTS.items()
        }
        sprite_factory = SpriteFactory(self.cutouts, grade_weights=grade_weights)
        scenes = _interleave_transposed_copies(generate_training_scenes(sprite_factory, base_size_px, rng), rng)
        return lambda image_size_px: _resize_scene(next(scenes), image_size_px)

    def oversample_classes(self, labels: Collection[int]) -> "SyntheticSceneSource":
        return SyntheticSceneSource(self.cutouts, [CLASSES[label] for label in labels])


def _interleave_transposed_copies(scenes: Iterator[Scene], rng: Generator) -> Iterator[Scene]:
    """Yield each scene, and later its transpose, because rendering takes a third of the training time."""
    buffered_scenes = []
    for scene in scenes:
        yield scene
        buffered_scenes.append(scene)
        if len(buffered_scenes) > REUSE_BUFFER_SIZE:
            reused_scene = buffered_scenes.pop(rng.integers(len(buffered_scenes)))
            yield Scene(cv2.transpose(reused_scene.image), reused_scene.boxes[:, [1, 0, 3, 2]], reused_scene.labels)


def _resize_scene(scene: Scene, image_size_px: int) -> Scene:
    image = cv2.resize(scene.image, (image_size_px, image_size_px))
    return Scene(image, scene.boxes * np.float32(image_size_px / len(scene.image)), scene.labels)
