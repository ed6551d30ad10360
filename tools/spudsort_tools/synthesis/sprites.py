"""Generate tuber sprites with grade labels, from cut-outs, augmented cut-outs and the emulator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from spudsort import labels
from spudsort.arrays import Array, sample_image
from spudsort.emulator import raycast
from spudsort.emulator.object_factory import SyntheticObject, make_synthetic_object, sample_object_kind
from spudsort.emulator.shapes import Shape
from spudsort.emulator.skin_texture import VARIETIES, Skin
from spudsort_tools.dataset.cutouts import Cutout
from spudsort_tools.synthesis import tuber_augmentation

GRADE_WEIGHTS = {
    labels.NORMAL: 0.42,
    labels.PROTRUSION: 0.09,
    labels.DEPRESSION: 0.07,
    labels.IMBALANCE: 0.06,
    labels.INJURY: 0.10,
    labels.BLEMISHED: 0.20,
    labels.FOREIGN: 0.06,
}
EMULATED_PROBABILITY = 0.35
UNCLEAR_PROBABILITY = 0.03
# A defect must change or cover at least these fractions of the tuber's area, or its label would be incorrect.
MIN_CHANGED_FRACTION = 0.035
MIN_MASK_FRACTION = 0.06
RENDER_SIZE_PX = 150
DEFORMATIONS_BY_GRADE = {
    labels.PROTRUSION: tuber_augmentation.add_knobs,
    labels.DEPRESSION: tuber_augmentation.add_notch,
    labels.IMBALANCE: tuber_augmentation.distort_proportions,
}


@dataclass(frozen=True, slots=True)
class Sprite:
    grade: str | None
    bgra: Array  # 8-bit, with premultiplied alpha
    convex_hull: Array  # vertices, as x and y
    length_px: float


class SpriteFactory:
    """Generates random sprites from `cutouts`, with grades sampled in proportion to `grade_weights`.

    If `use_real_defects` is False, only the good cut-outs are used as images, and every defect is synthetic.
    """

    def __init__(
        self,
        cutouts: Sequence[Cutout],
        *,
        use_real_defects: bool = True,
        grade_weights: Mapping[str, float] = GRADE_WEIGHTS,
    ) -> None:
        self._grades = list(grade_weights)
        self._grade_probabilities = np.divide(list(grade_weights.values()), sum(grade_weights.values()))
        self._healthy_cutouts = [cutout for cutout in cutouts if cutout.grade == labels.NORMAL]
        other_cutouts = [cutout for cutout in cutouts if cutout.grade != labels.NORMAL and use_real_defects]
        self._cutouts_by_grade = {
            grade: [cutout for cutout in other_cutouts if cutout.grade == grade] for grade in (None, *labels.CLASSES)
        }
        candidate_colours = [
            *(cutout.mean_bgr for cutout in cutouts if cutout.grade),
            *(np.array(variety.bgr, np.float32) for variety in VARIETIES.values()),
        ]
        self._palette = [bgr for bgr in candidate_colours if bgr[2] > 1.08 * bgr[1]]  # never recolour a skin green

    def make_sprite(self, rng: Generator) -> Sprite:
        if self._cutouts_by_grade[None] and rng.random() < UNCLEAR_PROBABILITY:
            return make_sprite(None, self._sample_augmented_cutout(self._cutouts_by_grade[None], rng))
        grade = str(rng.choice(self._grades, p=self._grade_probabilities))
        while True:
            use_emulator = grade == labels.FOREIGN or rng.random() < EMULATED_PROBABILITY
            bgra = self._render_emulated_tuber(grade, rng) if use_emulator else self._synthesize_from_photos(grade, rng)
            if bgra is not None:
                return make_sprite(grade, bgra)

    def _sample_augmented_cutout(self, cutouts: Sequence[Cutout], rng: Generator) -> Array:
        cutout = cutouts[int(rng.integers(len(cutouts)))]
        bgra = tuber_augmentation.perturb_contour(cutout.bgra.astype(np.float32), rng)
        if rng.random() < 0.45:
            bgra = tuber_augmentation.recolour_skin(bgra, self._palette[rng.integers(len(self._palette))], rng)
        return tuber_augmentation.add_harmless_marks(bgra, rng) if rng.random() < 0.4 else bgra

    def _synthesize_from_photos(self, grade: str, rng: Generator) -> Array | None:
        """Return a BGRA image of a tuber of `grade`, or None if the added defect is not visible."""
        real_cutouts = self._cutouts_by_grade[grade]
        real_probability = min(0.5, len(real_cutouts) / 30)
        if rng.random() < real_probability:
            return self._sample_augmented_cutout(real_cutouts, rng)
        healthy_bgra = self._sample_augmented_cutout(self._healthy_cutouts, rng)
        if grade == labels.NORMAL:
            return healthy_bgra
        if grade in DEFORMATIONS_BY_GRADE:
            return DEFORMATIONS_BY_GRADE[grade](healthy_bgra, rng)
        if rng.random() < real_probability:
            source_bgra = real_cutouts[rng.integers(len(real_cutouts))].bgra
            bgra = tuber_augmentation.transfer_defect(healthy_bgra.copy(), source_bgra, rng)
            min_changed_fraction = 3 * MIN_CHANGED_FRACTION  # the source's shading is also transferred
        else:
            bgra, _ = tuber_augmentation.add_synthetic_defect(healthy_bgra, sample_object_kind(grade, rng), rng)
            min_changed_fraction = MIN_CHANGED_FRACTION
        differences = np.abs(bgra - healthy_bgra)[..., :3].max(axis=2)[tuber_augmentation.get_opaque_mask(bgra)]
        return bgra if (differences > 28).mean() > min_changed_fraction else None

    def _render_emulated_tuber(self, grade: str, rng: Generator) -> Array | None:
        """Return a BGRA image of an emulated object of `grade`, or None if too little of its defect is visible."""

        def generate_photo_skin(shape: Shape, rng: Generator) -> Skin:
            return project_skin(self._sample_augmented_cutout(self._healthy_cutouts, rng), shape)

        synthetic_object = make_synthetic_object(
            sample_object_kind(grade, rng),
            70,
            rng,
            variety=str(rng.choice(list(VARIETIES))),
            row_count=104,
            skin_generator=generate_photo_skin if rng.random() < 0.3 else None,
        )
        roll_rad = rng.normal(0, 0.25) if rng.random() < 0.6 else rng.uniform(-np.pi, np.pi)
        rendering = render_object(synthetic_object, roll_rad, rng)
        if grade != labels.NORMAL and rendering.defect_mask.sum() < MIN_MASK_FRACTION * rendering.alpha.sum():
            return None
        return np.dstack([rendering.colour, 255 * rendering.alpha])


def project_skin(bgra: Array, shape: Shape, *, from_side: bool = False) -> Skin:
    """Texture `shape` with the central region of the tuber in `bgra`, projected from above unless `from_side`."""
    x, y, width, height = cv2.boundingRect(tuber_augmentation.get_opaque_mask(bgra).astype(np.uint8))
    row_coefficients = (0, 0.3 * height) if from_side else (0.3 * height, 0)
    projection = np.array([[0.3 * width, 0, 0, x + width / 2], [0, *row_coefficients, y + height / 2]])
    texture_coordinates = cv2.transform(shape.directions, projection)
    return Skin.from_colour(shape.compute_points_mm(), sample_image(bgra, texture_coordinates)[..., :3])


def render_object(synthetic_object: SyntheticObject, roll_rad: float, rng: Generator) -> raycast.RenderedObject:
    """Render `synthetic_object` from above, rotated by `roll_rad` about its long axis, with random pitch and light."""
    pitch_rotation = raycast.make_rotation_matrix((0, 1, 0), rng.normal(0, 0.25))
    rotation = pitch_rotation @ raycast.make_rotation_matrix((1, 0, 0), roll_rad)
    projected_mm = synthetic_object.surface_points_mm @ rotation[:2].T
    min_corner_mm = projected_mm.min(axis=0) - 4
    max_corner_mm = projected_mm.max(axis=0) + 4
    step_mm = (max_corner_mm - min_corner_mm).max() / RENDER_SIZE_PX
    axis_ranges_mm = zip(min_corner_mm, max_corner_mm, strict=True)
    x, y = np.meshgrid(*(np.arange(start, stop, step_mm, dtype=np.float32) for start, stop in axis_ranges_mm))
    light_direction = np.r_[rng.normal(0, 0.35, 2), 1]
    light = raycast.Light(tuple(light_direction / np.linalg.norm(light_direction)), rng.uniform(0.15, 0.7))
    rays = np.dstack([x, y, np.full_like(x, -900)])
    return raycast.render_object(synthetic_object, rotation, np.array([0, 0, 900.0]), rays, light)


def make_sprite(grade: str | None, bgra: Array) -> Sprite:
    """Crop the float, straight-alpha image `bgra` to the tuber, and convert it to a sprite labelled `grade`."""
    x, y, width, height = cv2.boundingRect((bgra[..., 3] > 8).astype(np.uint8))
    bgra = np.clip(bgra[y : y + height, x : x + width], 0, 255)
    bgra[..., :3] *= bgra[..., 3:] / 255
    opaque_points = cv2.findNonZero(tuber_augmentation.get_opaque_mask(bgra).astype(np.uint8))
    convex_hull = cv2.convexHull(opaque_points).reshape(-1, 2)
    return Sprite(
        grade=grade,
        bgra=bgra.astype(np.uint8),
        convex_hull=convex_hull.astype(np.float32),
        length_px=2 * cv2.minEnclosingCircle(convex_hull)[1],
    )
