"""Inspector test data: crops generated as in training, and emulated tubers rendered from four views."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from spudsort import labels
from spudsort.emulator.object_factory import make_synthetic_object
from spudsort.emulator.shapes import Shape
from spudsort.emulator.skin_texture import VARIETIES, Skin
from spudsort_tools.dataset.skin_photos import SkinSample
from spudsort_tools.synthesis.backgrounds import make_background
from spudsort_tools.synthesis.inspector_crops import BACKGROUND_PX, Crop, make_crop
from spudsort_tools.synthesis.inspector_sprites import (
    InspectorSprite,
    InspectorSpriteFactory,
    make_emulated_sprite,
    make_photo_sprite,
    sample_emulator_kind,
)
from spudsort_tools.synthesis.sprites import render_object
from spudsort_tools.synthesis.texture_transfer import project_skin_biplanar

TEST_RNG_STREAM = 2**32  # no training worker uses this stream
CAMERA_CROP_PX = 118  # the crop size of a ware tuber under the emulator's camera
SEVERITY_DEFECTS = (labels.DAMAGED, labels.GREENING)  # classified as light or serious
PAPER_DEFECTS = (
    labels.NORMAL,
    *SEVERITY_DEFECTS,
    *SEVERITY_DEFECTS,
    labels.BLACK_DOT,
    labels.COMMON_SCAB,
    labels.BLACK_SCURF,
)


@dataclass(frozen=True, slots=True)
class MultiViewTuber:
    defect: str
    crops: list[Crop]


class InspectorTestSet:
    """Generates test crops from `samples`. All methods use one random stream, so the call order affects the crops."""

    def __init__(self, samples: Sequence[SkinSample], seed: int) -> None:
        self.samples = [sample for sample in samples if sample.defects is not None]
        self._rng = np.random.default_rng([seed, TEST_RNG_STREAM])
        self._sprite_factory = InspectorSpriteFactory(samples)
        self._backgrounds = [make_background(BACKGROUND_PX, self._rng) for _ in range(24)]
        self._neighbours = [self._sprite_factory.make_sprite(self._rng) for _ in range(24)]

    def make_synthetic_crops(self, crop_count: int) -> list[Crop]:
        """Return crops of the samples, healthy or with synthetic or transferred defects, and of emulated tubers."""
        return [self._make_crop(self._sprite_factory.make_sprite(self._rng)) for _ in range(crop_count)]

    def make_photo_crops(self, crops_per_photo: int) -> list[Crop]:
        """Return crops of each sample with its original skin, in random poses, backgrounds and lighting."""
        sprites = map(make_photo_sprite, self.samples)
        return [self._make_crop(sprite) for sprite in sprites for _ in range(crops_per_photo)]

    def iter_multi_view_tubers(self, tuber_count: int) -> Iterator[MultiViewTuber]:
        """Yield tubers balanced over the classes of Marino et al. Half have a photo texture, half a synthetic one."""
        rng = self._rng
        healthy_images = [sample.bgra.astype(np.float32) for sample in self.samples if not sample.defects]

        def generate_photo_skin(shape: Shape, rng: Generator) -> Skin:
            return project_skin_biplanar(healthy_images[rng.integers(len(healthy_images))], shape)

        for index in range(tuber_count):
            defect = PAPER_DEFECTS[index % len(PAPER_DEFECTS)]
            synthetic_object = make_synthetic_object(
                sample_emulator_kind(defect, rng),
                70,
                rng,
                variety=str(rng.choice(list(VARIETIES))),
                skin_generator=generate_photo_skin if rng.random() < 0.5 else None,
                defect_scale=rng.uniform(0.55, 1.15) if defect in SEVERITY_DEFECTS else 1,
            )
            rolls_rad = rng.uniform(0, 2 * np.pi) + np.pi / 2 * np.arange(4)
            crops = [
                self._make_crop(make_emulated_sprite(defect, render_object(synthetic_object, roll_rad, rng)))
                for roll_rad in rolls_rad
            ]
            yield MultiViewTuber(defect, crops)

    def _make_crop(self, sprite: InspectorSprite) -> Crop:
        rng = self._rng
        neighbours = [self._neighbours[i] for i in rng.integers(len(self._neighbours), size=rng.choice([0, 0, 1, 2]))]
        background = self._backgrounds[rng.integers(len(self._backgrounds))]
        return make_crop(sprite, neighbours, background, rng, CAMERA_CROP_PX)
