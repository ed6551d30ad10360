"""Training data and evaluation sets, from a data set's photos or from synthetic scenes rendered from cut-outs."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from pydantic import JsonValue

from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort.grading.photo import TYPICAL_TUBER_SIZE_MM
from spudsort.inference.manifest import DetectorSpec
from spudsort.labels import CLASSES, NORMAL
from spudsort_tools.dataset.cutouts import Cutout, read_cutouts
from spudsort_tools.dataset.dataset import DataSet, Example
from spudsort_tools.dataset.images import load_resized_image
from spudsort_tools.dataset.splits import SPLITS, TEST, TRAIN, VAL
from spudsort_tools.evaluation.evaluation_set import EvaluationSample, EvaluationSet, GroundTruth
from spudsort_tools.synthesis.scenes import PX_PER_MM, generate_test_scenes
from spudsort_tools.synthesis.sprites import SpriteFactory
from spudsort_tools.training.photo_source import PADDING_BGR, PhotoSceneSource
from spudsort_tools.training.scene_sources import SceneSource, SyntheticSceneSource

SYNTHETIC_SIZE_PX = 256
SYNTHETIC_TEST_SIZE_PX = 416
DEFAULT_PHOTO_SIZE_PX = 416
# Random number streams that no training worker uses.
TEST_STREAM = 2**32
VALIDATION_STREAM = 2**33
SAMPLE_STREAM = 2**34
VALIDATION_SCENE_COUNT = 80
MAX_VALIDATION_IMAGE_COUNT = 200
MAX_CACHED_PIXEL_COUNT = 100_000_000
PX_PER_MM_LIMITS = (0.1, 4)  # the range that a manifest accepts
# Keys in a model's `training` metadata.
PHOTO_SIZE_KEY = "photo_side_px"
KEPT_CLASS_KEY = "kept_class"
# The smallest evaluation set for the accuracy gate. With fewer boxes, one changed decision exceeds the 2% limit.
MIN_GATE_IMAGE_COUNT = 20
MIN_GATE_BOX_COUNT = 50


@dataclass(frozen=True, slots=True)
class TrainingData:
    """A source of training scenes and its validation set. `metadata` is stored in the run record."""

    classes: tuple[str, ...]
    scene_source: SceneSource
    validation_set: EvaluationSet
    metadata: dict[str, JsonValue]
    px_per_mm: float = PX_PER_MM
    box_sizes_px: Array | None = None  # for fitting anchors; None for synthetic data

    def load_validation_samples(self) -> list[EvaluationSample]:
        return list(itertools.islice(self.validation_set.iter_samples(), MAX_VALIDATION_IMAGE_COUNT))

    def oversample_classes(self, class_names: Sequence[str]) -> "TrainingData":
        """Return a copy that oversamples `class_names` (case-insensitive). The validation set is unchanged."""
        if not class_names:
            return self
        labels_by_name = {name.casefold(): label for label, name in enumerate(self.classes)}
        if unknown_names := [name for name in class_names if name.casefold() not in labels_by_name]:
            raise InputError(f"--stress {unknown_names[0]}: unknown class. Choose from {', '.join(self.classes)}.")
        labels = sorted({labels_by_name[name.casefold()] for name in class_names})
        oversampled_names: JsonValue = [self.classes[label] for label in labels]
        return replace(
            self,
            scene_source=self.scene_source.oversample_classes(labels),
            metadata=self.metadata | {"stressed": oversampled_names},
        )

    def iter_image_batches(self, image_size_px: int, batch_size: int, seed: int) -> Iterator[Array]:
        """Yield batches of BGR training images indefinitely."""
        rng = np.random.default_rng([seed, SAMPLE_STREAM])
        generate_scene = self.scene_source.make_scene_generator(image_size_px, rng)
        while True:
            yield np.stack([generate_scene(image_size_px).image for _ in range(batch_size)])


@dataclass(frozen=True, slots=True)
class ExperimentData:
    """Data for calibration or training, its image size, and a disjoint evaluation set."""

    training_data: TrainingData
    image_size_px: int
    evaluation_set: EvaluationSet


def load_photo_data(dataset: DataSet, image_size_px: int, box_mm: float | None = None) -> TrainingData:
    """Return the training and validation splits of `dataset`, with each photo's longer edge at `image_size_px`.

    `box_mm`, the real length of a typical box, determines the `px_per_mm` at which the sorter presents the belt.
    """
    training_examples = dataset.get_examples(TRAIN)
    validation_examples = dataset.get_examples(VAL)
    if not (validation_examples and any(len(example.rows) for example in training_examples)):
        raise InputError(
            f"{dataset.path}: has too few distinct photos for both a training and a validation split. Add more photos."
        )
    box_sizes_px = compute_relative_box_sizes(training_examples) * image_size_px
    median_box_px = np.median(box_sizes_px.max(axis=1))
    px_per_mm = round(float(np.clip(median_box_px / (box_mm or TYPICAL_TUBER_SIZE_MM), *PX_PER_MM_LIMITS)), 3)
    shuffled_indices = np.random.default_rng(0).permutation(len(validation_examples))
    shuffled_examples = [validation_examples[index] for index in shuffled_indices]
    return TrainingData(
        classes=dataset.classes,
        scene_source=PhotoSceneSource(training_examples),
        validation_set=build_photo_evaluation_set(shuffled_examples, image_size_px),
        metadata={"photos": len(training_examples), PHOTO_SIZE_KEY: image_size_px},
        px_per_mm=px_per_mm,
        box_sizes_px=box_sizes_px,
    )


def compute_relative_box_sizes(examples: Sequence[Example]) -> Array:
    """Return the width and height of each non-crowd box, as fractions of its photo's longer edge."""
    return np.vstack(
        [
            (example.boxes[:, 2:] - example.boxes[:, :2])[~example.crowd_flags] / max(example.size)
            for example in examples
        ]
    )


def load_photo_experiment(dataset: DataSet, spec: DetectorSpec, box_mm: float | None) -> ExperimentData:
    """Return the data to quantize the detector `spec` with. The evaluation set is the validation and test splits."""
    held_out_examples = dataset.get_examples(VAL, TEST)
    box_count = sum(int((~example.crowd_flags).sum()) for example in held_out_examples)
    if len(held_out_examples) < MIN_GATE_IMAGE_COUNT or box_count < MIN_GATE_BOX_COUNT:
        raise InputError(
            f"{dataset.path}: has {len(held_out_examples)} photos with {box_count} boxes outside its training split, "
            f"too few to verify int8 accuracy. The minimum is {MIN_GATE_IMAGE_COUNT} photos and {MIN_GATE_BOX_COUNT} "
            "boxes. Label more photos."
        )
    image_size_px = _infer_image_size_px(held_out_examples, spec)
    return ExperimentData(
        training_data=load_photo_data(dataset, image_size_px, box_mm),
        image_size_px=image_size_px,
        evaluation_set=build_photo_evaluation_set(held_out_examples, image_size_px),
    )


def select_split_examples(dataset: DataSet, split: str | None) -> list[Example]:
    """Return the examples of `split`, which may be "all". None selects the test split or, if empty, validation."""
    examples = dataset.get_examples(*SPLITS) if split == "all" else dataset.get_examples(split or TEST)
    examples = examples if split or examples else dataset.get_examples(VAL)
    if all(example.crowd_flags.all() for example in examples):
        raise InputError(
            f"{dataset.path}: has no boxes in its {split or TEST} split. Label more photos, or use --split all."
        )
    return examples


def build_model_evaluation_set(
    spec: DetectorSpec, dataset: DataSet, split: str | None, image_size_px: int | None
) -> EvaluationSet:
    """Return `split` of `dataset` with the class indices of `spec`. If None, `image_size_px` is inferred."""
    original_classes = [
        str(spec.training.get(KEPT_CLASS_KEY, name)) if name == NORMAL else name for name in spec.classes
    ]
    classes = spec.classes if dataset.is_compatible_with(spec.classes) else original_classes
    examples = select_split_examples(dataset.remap_classes(classes), split)
    return build_photo_evaluation_set(examples, image_size_px or _infer_image_size_px(examples, spec))


def _infer_image_size_px(examples: Sequence[Example], spec: DetectorSpec) -> int:
    """Return the model's training size if recorded, or else the size that scales the median box to a typical tuber."""
    if isinstance(training_size_px := spec.training.get(PHOTO_SIZE_KEY), int):
        return training_size_px
    median_box_fraction = np.median(compute_relative_box_sizes(examples).max(axis=1))
    return int(np.clip(32 * round(TYPICAL_TUBER_SIZE_MM * spec.input.px_per_mm / median_box_fraction / 32), 64, 1280))


def build_photo_evaluation_set(examples: Sequence[Example], image_size_px: int) -> EvaluationSet:
    """Return an evaluation set that loads `examples` lazily, resized and padded to squares of `image_size_px`."""

    def iter_samples() -> Iterator[EvaluationSample]:
        for example in examples:
            image = load_resized_image(example.path, image_size_px)
            boxes = example.boxes * np.tile(np.divide(image.shape[1::-1], example.size), 2)
            bottom_px, right_px = (image_size_px - size_px for size_px in image.shape[:2])
            padded_image = cv2.copyMakeBorder(image, 0, bottom_px, 0, right_px, cv2.BORDER_CONSTANT, value=PADDING_BGR)
            ground_truth = GroundTruth(boxes, example.labels, example.crowd_flags)
            yield EvaluationSample(Path(example.path).name, padded_image, ground_truth)

    return EvaluationSet(f"{len(examples)} photos at {image_size_px} pixels", iter_samples)


def load_synthetic_data(cutout_directory: Path) -> TrainingData:
    """Return training and validation scenes rendered from the cut-outs in `cutout_directory`."""
    cutouts = read_cutouts(cutout_directory)
    return TrainingData(
        classes=CLASSES,
        scene_source=SyntheticSceneSource(cutouts),
        validation_set=_build_synthetic_evaluation_set(
            cutouts, VALIDATION_SCENE_COUNT, SYNTHETIC_TEST_SIZE_PX, [0, VALIDATION_STREAM]
        ),
        metadata={"cutouts": len(cutouts)},
    )


def load_synthetic_experiment(
    training_directory: Path, test_directory: Path, test_scene_count: int, seed: int
) -> ExperimentData:
    """Return synthetic training data and `test_scene_count` test scenes, from two disjoint cut-out directories."""
    if test_scene_count < MIN_GATE_IMAGE_COUNT:
        raise InputError(
            f"--test-scenes is {test_scene_count}, too few to measure accuracy. The minimum is {MIN_GATE_IMAGE_COUNT}."
        )
    test_set = load_synthetic_test_set(
        test_directory, test_scene_count, SYNTHETIC_TEST_SIZE_PX, seed, training_directory=training_directory
    )
    return ExperimentData(load_synthetic_data(training_directory), SYNTHETIC_SIZE_PX, test_set)


def require_synthetic_classes(classes: tuple[str, ...], model_path: Path) -> None:
    """Raise InputError unless `classes`, those of the model at `model_path`, are the classes of synthetic scenes."""
    if classes != CLASSES:
        raise InputError(
            f"{model_path}: has the classes {', '.join(classes)}, but synthetic scenes have {', '.join(CLASSES)}. "
            "Pass the data set that the model was trained on."
        )


def load_synthetic_test_set(
    cutout_directory: Path, scene_count: int, image_size_px: int, seed: int, *, training_directory: Path | None = None
) -> EvaluationSet:
    """Return scenes rendered from `cutout_directory`. Raise InputError if a cut-out is also in `training_directory`."""
    cutouts = read_cutouts(cutout_directory)
    training_cutouts = read_cutouts(training_directory) if training_directory else []
    training_images = {cutout.bgra.tobytes() for cutout in training_cutouts}
    if duplicate_names := [cutout.name for cutout in cutouts if cutout.bgra.tobytes() in training_images]:
        raise InputError(
            f"{cutout_directory / duplicate_names[0]}: is also among the training cut-outs. Test on different tubers."
        )
    return _build_synthetic_evaluation_set(cutouts, scene_count, image_size_px, [seed, TEST_STREAM])


def _build_synthetic_evaluation_set(
    cutouts: list[Cutout], scene_count: int, image_size_px: int, seeds: list[int]
) -> EvaluationSet:
    def render_samples() -> Iterator[EvaluationSample]:
        sprite_factory = SpriteFactory(cutouts, use_real_defects=False)
        scenes = generate_test_scenes(sprite_factory, image_size_px, np.random.default_rng(seeds))
        for scene_id, scene in enumerate(itertools.islice(scenes, scene_count), 1):
            ground_truth = GroundTruth(scene.boxes, scene.labels, scene.labels < 0)
            yield EvaluationSample(f"scene {scene_id}", scene.image, ground_truth)

    get_cached_samples = cache(lambda: list(render_samples()))  # rendering takes longer than inference
    fits_in_cache = scene_count * image_size_px**2 <= MAX_CACHED_PIXEL_COUNT
    # Manifests store this text as `accuracy.exam`, so its wording is fixed.
    description = f"{scene_count} drawn scenes of {image_size_px} pixels"
    return EvaluationSet(description, (lambda: iter(get_cached_samples())) if fits_in_cache else render_samples)
