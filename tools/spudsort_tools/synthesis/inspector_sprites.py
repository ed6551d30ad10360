"""Generate tuber sprites with defect labels and masks, from photos, augmented photos and the emulator."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator

from spudsort import labels
from spudsort.arrays import Array
from spudsort.emulator.object_factory import make_synthetic_object, sample_object_kind
from spudsort.emulator.raycast import RenderedObject
from spudsort.emulator.shapes import Shape
from spudsort.emulator.skin_texture import VARIETIES, Skin
from spudsort_tools.dataset.skin_photos import UNSPECIFIED_DEFECT, SkinSample
from spudsort_tools.inspector_config import DEFECTIVE, LABELS, UNKNOWN
from spudsort_tools.synthesis import texture_transfer, tuber_augmentation
from spudsort_tools.synthesis.defect_textures import GENERATORS_BY_DEFECT
from spudsort_tools.synthesis.sprites import Sprite, make_sprite, render_object

DEFECT_PROBABILITIES = {
    labels.NORMAL: 0.42,
    labels.PROTRUSION: 0.06,
    labels.DEPRESSION: 0.035,
    labels.IMBALANCE: 0.025,
    labels.FOREIGN: 0.03,
    labels.DAMAGED: 0.12,
    labels.GREENING: 0.06,
    labels.BLACK_DOT: 0.03,
    labels.COMMON_SCAB: 0.06,
    labels.BLACK_SCURF: 0.045,
    labels.ROT: 0.085,
    UNSPECIFIED_DEFECT: 0.03,
}
EMULATED_PROBABILITY = 0.25
UNCLEAR_PROBABILITY = 0.02
SECOND_DEFECT_PROBABILITY = 0.1
# A defect whose fraction of the tuber's area is between these two thresholds is labelled UNKNOWN.
MIN_VISIBLE_FRACTION = 0.025
MAX_HIDDEN_FRACTION = 0.002
MIN_VISIBLE_LOG_RATIO = 0.16  # the change in the logarithm of any colour channel at which a pixel visibly differs
SPOT_DEFECTS = (labels.COMMON_SCAB, labels.BLACK_SCURF)
DEFORMATIONS_BY_DEFECT = {
    labels.PROTRUSION: tuber_augmentation.add_knobs,
    labels.DEPRESSION: tuber_augmentation.add_notch,
    labels.IMBALANCE: tuber_augmentation.distort_proportions,
}


@dataclass(frozen=True, slots=True)
class InspectorSprite:
    sprite: Sprite
    labels: dict[str, float]  # 1 or UNKNOWN; an absent label is 0
    masks: dict[str, Array]  # aligned with the sprite, from 0 to 255; a labelled defect may have no mask


def make_inspector_sprite(bgra: Array, defect_labels: dict[str, float], masks: dict[str, Array]) -> InspectorSprite:
    """Crop `bgra` and `masks` (from 0 to 1) to the tuber, and derive the DEFECTIVE label from `defect_labels`."""
    x, y, width, height = cv2.boundingRect((bgra[..., 3] > 8).astype(np.uint8))
    cropped_masks = {
        defect: (mask * bgra[..., 3])[y : y + height, x : x + width].clip(0, 255).astype(np.uint8)
        for defect, mask in masks.items()
    }
    defective_label = 1 if 1 in defect_labels.values() else UNKNOWN if defect_labels else 0
    return InspectorSprite(make_sprite(None, bgra), {DEFECTIVE: defective_label} | defect_labels, cropped_masks)


def make_photo_sprite(sample: SkinSample, bgra: Array | None = None) -> InspectorSprite:
    """Return a sprite with the labels and mask of `sample`. `bgra`, if given, replaces the sample's image."""
    bgra = sample.bgra.astype(np.float32) if bgra is None else bgra
    if sample.defects is None:
        return make_inspector_sprite(bgra, dict.fromkeys(set(LABELS) - {labels.FOREIGN}, UNKNOWN), {})
    masks = {sample.defects[0]: sample.mask / 255} if sample.mask is not None else {}
    return make_inspector_sprite(bgra, _build_partial_labels(sample.defects), masks)


def make_emulated_sprite(defect: str, rendering: RenderedObject) -> InspectorSprite:
    """Return a sprite of `rendering`, labelled according to the visible area of its `defect`."""
    area_fraction = rendering.defect_mask.sum() / rendering.alpha.sum()
    is_hidden = area_fraction < MAX_HIDDEN_FRACTION and defect not in labels.MALFORMATIONS
    label = 1 if area_fraction >= MIN_VISIBLE_FRACTION else UNKNOWN
    defect_labels = {} if is_hidden or defect == labels.NORMAL else {defect: label}
    masks = {defect: rendering.defect_mask} if defect in labels.SKIN_DEFECTS else {}
    return make_inspector_sprite(np.dstack([rendering.colour, 255 * rendering.alpha]), defect_labels, masks)


def sample_emulator_kind(defect: str, rng: Generator) -> str:
    """Return an emulator object kind that has `defect`."""
    grade = labels.get_defect_grade(defect)
    return defect if grade == labels.BLEMISHED else sample_object_kind(grade, rng)


def _build_partial_labels(defects: tuple[str, ...]) -> dict[str, float]:
    """A photo's label names only its most visible `defects`, so defects that may co-occur are labelled UNKNOWN."""
    if not defects:
        return {}
    possible_defects = [*labels.MALFORMATIONS, labels.GREENING]
    if not set(defects) <= {*SPOT_DEFECTS, labels.BLACK_DOT, labels.GREENING}:
        possible_defects += labels.SKIN_DEFECTS if UNSPECIFIED_DEFECT in defects else (labels.DAMAGED, labels.ROT)
    positive_labels = {DEFECTIVE if defect == UNSPECIFIED_DEFECT else defect: 1 for defect in defects}
    return dict.fromkeys(possible_defects, UNKNOWN) | positive_labels


class InspectorSpriteFactory:
    """Generates random sprites from `samples`, which must include at least one healthy tuber."""

    def __init__(self, samples: Sequence[SkinSample]) -> None:
        self._healthy_samples = [sample for sample in samples if sample.defects == ()]
        self._unclear_samples = [sample for sample in samples if sample.defects is None]
        self._samples_by_defect = {
            defect: [sample for sample in samples if defect in (sample.defects or ())]
            for defect in DEFECT_PROBABILITIES
        }
        # Defective tubers whose shape and colour are normal, so that a new skin texture makes them healthy.
        excluded_defects = {*DEFORMATIONS_BY_DEFECT, labels.FOREIGN, labels.GREENING}
        self._retexturable_samples = [
            sample
            for sample in samples
            if sample.defects
            and excluded_defects.isdisjoint(sample.defects)
            and _is_skin_colour(_compute_mean_bgr(sample))
            and _is_convex(sample)
        ]
        healthy_colours = np.array([_compute_mean_bgr(sample) for sample in self._healthy_samples])
        # Tubers from one photo session have similar colours and add little diversity, so dense colours weigh less.
        densities = np.exp(-np.square(healthy_colours[:, None] - healthy_colours).sum(axis=2) / 25**2).sum(axis=1)
        weights = densities**-0.7
        self._healthy_probabilities = weights / weights.sum()
        candidate_colours = [
            *(_compute_mean_bgr(sample) for sample in self._retexturable_samples),
            *(np.array(variety.bgr, np.float32) for variety in VARIETIES.values()),
            *healthy_colours[::3],
        ]
        self._palette = [bgr for bgr in candidate_colours if _is_skin_colour(bgr)]

    def make_sprite(self, rng: Generator) -> InspectorSprite:
        if self._unclear_samples and rng.random() < UNCLEAR_PROBABILITY:
            return make_photo_sprite(self._unclear_samples[rng.integers(len(self._unclear_samples))])
        while True:
            defect = str(rng.choice(list(DEFECT_PROBABILITIES), p=list(DEFECT_PROBABILITIES.values())))
            if defect == UNSPECIFIED_DEFECT and not self._samples_by_defect[UNSPECIFIED_DEFECT]:
                continue
            if defect == labels.FOREIGN or (defect != UNSPECIFIED_DEFECT and rng.random() < EMULATED_PROBABILITY):
                return self._render_emulated_tuber(defect, rng)
            for _ in range(3):
                if sprite := self._synthesize_from_photos(defect, rng):
                    return sprite

    def _render_emulated_tuber(self, defect: str, rng: Generator) -> InspectorSprite:
        def generate_photo_skin(shape: Shape, rng: Generator) -> Skin:
            return texture_transfer.project_skin_biplanar(self._make_healthy_image(rng), shape)

        synthetic_object = make_synthetic_object(
            sample_emulator_kind(defect, rng),
            70,
            rng,
            variety=str(rng.choice(list(VARIETIES))),
            row_count=120,
            skin_generator=generate_photo_skin if rng.random() < 0.35 else None,
            defect_scale=rng.uniform(0.5, 1.15) if defect in (labels.DAMAGED, labels.GREENING) else 1,
        )
        roll_rad = rng.normal(0, 0.25 if rng.random() < 0.5 else 1.1)
        return make_emulated_sprite(defect, render_object(synthetic_object, roll_rad, rng))

    def _sample_healthy_photo(self, rng: Generator) -> Array:
        index = rng.choice(len(self._healthy_samples), p=self._healthy_probabilities)
        return self._healthy_samples[index].bgra.astype(np.float32)

    def _make_healthy_image(self, rng: Generator) -> Array:
        texture_selector = rng.random()
        bgra = self._sample_healthy_photo(rng)
        if texture_selector < 0.3 and self._retexturable_samples:
            target_sample = self._retexturable_samples[rng.integers(len(self._retexturable_samples))]
            bgra = texture_transfer.replace_skin_texture(target_sample.bgra.astype(np.float32), bgra, rng)
        elif texture_selector < 0.42:  # healthy tubers need transfer seams too, or a seam would indicate a defect
            bgra = texture_transfer.replace_skin_texture(bgra, bgra, rng)
            bgra, _ = texture_transfer.transfer_texture(bgra, self._sample_healthy_photo(rng), rng, may_shrink=False)
        bgra = self._randomize_colour(tuber_augmentation.perturb_contour(bgra, rng), rng)
        mark_selector = rng.random()
        if mark_selector < 0.25:
            return tuber_augmentation.add_harmless_marks(bgra, rng)
        if mark_selector < 0.42:
            return texture_transfer.add_soil_or_scuffs(bgra, rng)
        return bgra

    def _randomize_colour(self, bgra: Array, rng: Generator) -> Array:
        if rng.random() < 0.4:
            return tuber_augmentation.recolour_skin(bgra, self._palette[rng.integers(len(self._palette))], rng)
        return bgra

    def _synthesize_from_photos(self, defect: str, rng: Generator) -> InspectorSprite | None:
        """Return a sprite with a real, transferred or synthetic `defect`, or None if the defect is not visible."""
        real_samples = self._samples_by_defect[defect]
        method_selector = rng.random()
        real_probability = 1 if defect == UNSPECIFIED_DEFECT else min(0.8, len(real_samples) / 26)
        sample = real_samples[rng.integers(len(real_samples))] if method_selector < real_probability else None
        is_transferable = defect not in (*DEFORMATIONS_BY_DEFECT, labels.GREENING)
        if sample and (method_selector < 0.55 * real_probability or not is_transferable):
            return self._augment_photo(sample, rng)
        bgra = self._make_healthy_image(rng)
        defect_labels: dict[str, float] = {}
        masks: dict[str, Array] = {}
        if sample:
            previous_bgra = bgra
            bgra, mask = texture_transfer.transfer_texture(bgra, sample.bgra, rng)
            if measure_changed_fraction(previous_bgra, bgra, mask) < 2 * MIN_VISIBLE_FRACTION:
                return None
            defect_labels = _build_partial_labels(sample.defects or ())
            masks = {defect: mask} if defect in SPOT_DEFECTS else {}
        elif defect in DEFORMATIONS_BY_DEFECT:
            bgra = DEFORMATIONS_BY_DEFECT[defect](bgra, rng)
            defect_labels = {defect: 1}
        synthetic_defects = [defect] if defect in GENERATORS_BY_DEFECT and not sample else []
        if defect != labels.NORMAL and rng.random() < SECOND_DEFECT_PROBABILITY:
            synthetic_defects.append(str(rng.choice([name for name in GENERATORS_BY_DEFECT if name != defect])))
        for name in synthetic_defects:
            generator = GENERATORS_BY_DEFECT[name][rng.integers(len(GENERATORS_BY_DEFECT[name]))]
            previous_bgra = bgra
            bgra, masks[name] = tuber_augmentation.add_synthetic_defect(bgra, generator, rng, rng.uniform(0.65, 1.2))
            if measure_changed_fraction(previous_bgra, bgra, masks[name]) < MIN_VISIBLE_FRACTION:
                return None
            defect_labels[name] = 1
        bgra = texture_transfer.randomize_lighting(bgra, rng) if rng.random() < 0.5 else bgra
        return make_inspector_sprite(bgra, defect_labels, masks)

    def _augment_photo(self, sample: SkinSample, rng: Generator) -> InspectorSprite:
        bgra = sample.bgra.astype(np.float32)
        defects = sample.defects or ()
        if sample.mask is None:
            bgra = tuber_augmentation.perturb_contour(bgra, rng)
        spot_masks = {
            defect: texture_transfer.estimate_spot_mask(bgra)
            for defect in defects
            if defect in SPOT_DEFECTS and sample.mask is None
        }
        bgra = bgra if labels.GREENING in defects else self._randomize_colour(bgra, rng)
        bgra = texture_transfer.randomize_lighting(bgra, rng) if rng.random() < 0.5 else bgra
        if spot_masks:
            return make_inspector_sprite(bgra, _build_partial_labels(defects), spot_masks)
        return make_photo_sprite(sample, bgra)


def measure_changed_fraction(bgra_before: Array, bgra_after: Array, mask: Array) -> float:
    """Return the fraction of the tuber that is inside `mask` and visibly changed.

    An invisible defect, such as black scurf on a black skin, must not be labelled.
    """
    ratio = (bgra_after[..., :3].clip(0) + 20) / (bgra_before[..., :3].clip(0) + 20)
    is_changed = (np.abs(np.log(ratio)).max(axis=2) > MIN_VISIBLE_LOG_RATIO) & (mask > 0.5)
    return float(is_changed[tuber_augmentation.get_opaque_mask(bgra_after)].mean())


def _compute_mean_bgr(sample: SkinSample) -> Array:
    return np.array(cv2.mean(sample.bgra, (sample.bgra[..., 3] > 200).astype(np.uint8))[:3], np.float32)


def _is_convex(sample: SkinSample) -> bool:
    tuber_mask = tuber_augmentation.get_opaque_mask(sample.bgra).astype(np.uint8)
    return bool(tuber_mask.sum() > 0.98 * cv2.contourArea(cv2.convexHull(cv2.findNonZero(tuber_mask))))


def _is_skin_colour(bgr: Array) -> bool:
    return bool(bgr[2] > 1.1 * bgr[1])  # a healthy tuber must not be recoloured green or grey
