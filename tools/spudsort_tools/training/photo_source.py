"""Training scenes from a data set's photos, augmented by translation, flips, scaling and colour jitter."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Image
from spudsort.errors import InputError
from spudsort.inference.boxes import compute_areas
from spudsort_tools.dataset.box_correction import sort_box_corners
from spudsort_tools.dataset.dataset import Example
from spudsort_tools.dataset.images import load_resized_image
from spudsort_tools.synthesis.scenes import MIN_DETECTABLE_VISIBILITY, OCCLUDED, UNGRADED, Scene
from spudsort_tools.training.scene_sources import OVERSAMPLING_FACTOR

PADDING_BGR = (114, 114, 114)  # fills the square around a photo
ZOOM_RANGE = (0.65, 1.25)  # the sorter downscales the belt image when an inspector does the grading
MAX_TRANSLATION_FRACTION = 0.1  # of the image size, in addition to the size difference between photo and square
LOG_BRIGHTNESS_STD = 0.18
LOG_CHANNEL_GAIN_STD = 0.03  # small, because colour indicates defects such as greening
MIN_GRADABLE_VISIBILITY = 0.7


@dataclass(frozen=True, slots=True)
class PhotoSceneSource:
    """A `SceneSource` that augments `examples` in shuffled epochs. Unreadable photos are reported and skipped."""

    examples: Sequence[Example]

    def make_scene_generator(self, base_size_px: int, rng: Generator) -> Callable[[int], Scene]:
        shuffled_examples = self._iter_shuffled_examples(rng)
        paths = {example.path for example in self.examples}
        unreadable_paths: set[str] = set()

        def generate_scene(image_size_px: int) -> Scene:
            while len(unreadable_paths) < len(paths):
                if (example := next(shuffled_examples)).path not in unreadable_paths:
                    try:
                        image = load_resized_image(example.path, round(image_size_px * rng.uniform(*ZOOM_RANGE)))
                        return _augment_photo(image, example, image_size_px, rng)
                    except InputError as error:
                        unreadable_paths.add(example.path)
                        print(error, file=sys.stderr)
            raise InputError("None of the training photos can be read. Restore the files, then use --resume.")

        return generate_scene

    def oversample_classes(self, labels: Collection[int]) -> "PhotoSceneSource":
        matching_examples = [
            example for example in self.examples if np.isin(example.labels[~example.crowd_flags], list(labels)).any()
        ]
        return PhotoSceneSource([*self.examples, *matching_examples * (OVERSAMPLING_FACTOR - 1)])

    def _iter_shuffled_examples(self, rng: Generator) -> Iterator[Example]:
        while True:
            yield from (self.examples[index] for index in rng.permutation(len(self.examples)))


def _augment_photo(image: Image, example: Example, image_size_px: int, rng: Generator) -> Scene:
    photo_size_px = np.array(image.shape[1::-1])
    flip_signs = rng.choice([-1, 1], 2)
    max_offset_px = np.abs(image_size_px - photo_size_px) / 2 + MAX_TRANSLATION_FRACTION * image_size_px
    offset_px = np.round((image_size_px - flip_signs * photo_size_px) / 2 + rng.uniform(-max_offset_px, max_offset_px))
    channel_gains = np.exp(rng.normal(0, LOG_BRIGHTNESS_STD) + rng.normal(0, LOG_CHANNEL_GAIN_STD, 3))
    jittered_image = cv2.transform(image, np.diag(channel_gains))
    # Box coordinates refer to pixel edges and the warp to pixel indices, so a flipped axis differs by one pixel.
    warp_matrix = np.c_[np.diag(flip_signs), offset_px - (flip_signs < 0)]
    warped_image = cv2.warpAffine(
        jittered_image, warp_matrix, (image_size_px, image_size_px), flags=cv2.INTER_NEAREST, borderValue=PADDING_BGR
    )
    box_scale = flip_signs * photo_size_px / example.size
    unclipped_boxes = sort_box_corners(example.boxes * np.tile(box_scale, 2) + np.tile(offset_px, 2))
    boxes = unclipped_boxes.clip(0, image_size_px).astype(np.float32)
    visibility = compute_areas(boxes) / compute_areas(unclipped_boxes)
    labels = np.where(visibility < MIN_GRADABLE_VISIBILITY, UNGRADED, example.labels)
    labels[(visibility < MIN_DETECTABLE_VISIBILITY) | example.crowd_flags] = OCCLUDED
    return Scene(warped_image, boxes[visibility > 0], labels[visibility > 0])
