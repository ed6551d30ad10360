"""Resolve a run's detector config from the command-line overrides, the training data and the parent model.

The parent model is the run that is fine-tuned or, if there is none, the teacher.
"""

from dataclasses import dataclass
from pathlib import Path

from spudsort.errors import InputError
from spudsort_tools.dataset.dataset import DataSet
from spudsort_tools.networks.anchors import ANCHOR_COUNT, fit_anchors, plot_anchor_fit
from spudsort_tools.networks.detector_config import (
    DEFAULT_DECODING,
    DEFAULT_INPUT_SPEC,
    DetectorConfig,
    build_head_specs,
)
from spudsort_tools.networks.enums import Architecture, ClassOutput
from spudsort_tools.training.data import TrainingData
from spudsort_tools.training.run_config import is_imagenet_weights, read_run_record


@dataclass(frozen=True, slots=True)
class ConfigOverrides:
    """Command-line overrides. A field that is None takes the parent model's value, or else the default."""

    architecture: Architecture | None = None
    width: float | None = None
    neck_width: float | None = None
    depth: float | None = None
    head_count: int | None = None
    class_output: ClassOutput | None = None


def _load_parent_config(initial_weights_path: Path | None, teacher_path: Path | None) -> DetectorConfig | None:
    is_fine_tuning = initial_weights_path and not is_imagenet_weights(initial_weights_path)
    parent_path = initial_weights_path if is_fine_tuning else teacher_path
    return read_run_record(parent_path).detector_config if parent_path else None


def reindex_to_parent_classes(
    dataset: DataSet, initial_weights_path: Path | None, teacher_path: Path | None
) -> DataSet:
    """Use the parent model's class indices if it has every class of `dataset`, so that its heads can be reused."""
    parent_config = _load_parent_config(initial_weights_path, teacher_path)
    if parent_config and dataset.is_compatible_with(parent_config.classes):
        return dataset.remap_classes(parent_config.classes)
    return dataset


def resolve_detector_config(
    overrides: ConfigOverrides,
    training_data: TrainingData,
    initial_weights_path: Path | None,
    teacher_path: Path | None,
    anchor_plot_path: Path | None = None,
) -> DetectorConfig:
    """Return the config of the network to train. Raise InputError if its heads are incompatible with the teacher's.

    For photo data, anchors are fitted to the boxes and plotted to `anchor_plot_path`, unless the parent model has the
    same classes and its heads are reused.
    """
    parent_config = _load_parent_config(initial_weights_path, teacher_path)
    architecture = overrides.architecture or (parent_config.architecture if parent_config else Architecture.MOBILENET)
    if parent_config and parent_config.architecture is architecture:
        base_config = parent_config
    else:
        base_config = DetectorConfig(architecture=architecture, width=architecture.default_width)

    decoding = DEFAULT_DECODING
    reuses_heads = False
    if parent_config and parent_config.classes == training_data.classes:
        decoding = parent_config.decoding
        reuses_heads = True
    elif architecture is not Architecture.MOBILENET:
        decoding = decoding.model_copy(update={"class_output": ClassOutput.LOGISTIC.value})
    anchors = [anchor for head in decoding.heads for anchor in head.anchors_px]
    if training_data.box_sizes_px is not None and not reuses_heads:
        anchors = fit_anchors(training_data.box_sizes_px, ANCHOR_COUNT, seed=0)[0].tolist()
        if anchor_plot_path:
            plot_anchor_fit(training_data.box_sizes_px, seed=0, path=anchor_plot_path)
    heads = build_head_specs(anchors, overrides.head_count or len(base_config.decoding.heads))
    class_output = overrides.class_output.value if overrides.class_output else decoding.class_output
    config = DetectorConfig(
        architecture=architecture,
        width=overrides.width or base_config.width,
        neck_width=overrides.neck_width or base_config.neck_width,
        depth=overrides.depth or base_config.depth,
        channels={} if overrides.width or overrides.neck_width else base_config.channels,
        classes=training_data.classes,
        input=DEFAULT_INPUT_SPEC.model_copy(update={"px_per_mm": training_data.px_per_mm}),
        decoding=decoding.model_copy(update={"heads": heads, "class_output": class_output}),
    )
    teacher_config = read_run_record(teacher_path).detector_config if teacher_path else config
    teacher_head_count = len(teacher_config.decoding.heads)
    if not config.has_compatible_heads(teacher_config) or len(heads) > teacher_head_count:
        raise InputError(
            f"{teacher_path}: the teacher has {teacher_head_count} heads and the "
            f"{teacher_config.decoding.class_output} classes {', '.join(teacher_config.classes)}. "
            "The student must have the same classes and anchors, and no more heads."
        )
    return config
