"""Train a detector, and write its best weights, training curves and run record to a directory."""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import keras
import numpy as np
from keras import layers

from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort_tools.evaluation.evaluation_set import EvaluationSample
from spudsort_tools.evaluation.float_inference import evaluate_in_float
from spudsort_tools.networks import mobilenet, weights, yolo
from spudsort_tools.networks.detector_config import DetectorConfig, normalize_pixels
from spudsort_tools.networks.enums import Architecture
from spudsort_tools.training import batch_norm_folding, checkpoint
from spudsort_tools.training.checkpoint import HistoryEntry, TrainingState
from spudsort_tools.training.data import TrainingData
from spudsort_tools.training.data_loader import open_detector_batches
from spudsort_tools.training.distillation import HintLoss, Teacher
from spudsort_tools.training.fit_loop import TrainingProgress, fit_model
from spudsort_tools.training.frozen_batch_norm import fuse_frozen_norms
from spudsort_tools.training.initialization import initialize_network, load_trained_network
from spudsort_tools.training.loss_curves import plot_training_curves
from spudsort_tools.training.loss_model import DetectionLossModel
from spudsort_tools.training.run_config import (
    CHECKPOINT_FILE,
    WEIGHTS_FILE,
    DetectorTrainingConfig,
    RunRecord,
    read_run_record,
)

CHECKPOINT_INTERVAL_S = 60
MAX_VALIDATION_COUNT = 10
MIN_VALIDATION_INTERVAL_STEPS = 100
REPORT_INTERVAL_STEPS = 10
CALIBRATION_BATCH_COUNT = 6
CALIBRATION_BATCH_SIZE = 8
ADAM_LEARNING_RATE = 0.002
MUON_LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.03
BACKBONE_LEARNING_RATE_RATIO = 0.2


@dataclass(frozen=True, slots=True)
class TrainingJob:
    """The inputs of one run. Without `initial_weights_path`, the network is initialized from the teacher, if any."""

    training_data: TrainingData
    detector_config: DetectorConfig
    training_config: DetectorTrainingConfig
    initial_weights_path: Path | None = None
    teacher_path: Path | None = None


class LayerwiseAdamW(keras.optimizers.AdamW):
    """AdamW with a lower learning rate for the backbone than for the neck and heads.

    This preserves the pretrained features of real surfaces, which cannot be relearned from synthetic scenes.
    """

    def build(self, variables: list[keras.Variable]) -> None:
        super().build(variables)
        self._learning_rate_ratios = [
            1 if variable.path.startswith(("neck", "head")) else BACKBONE_LEARNING_RATE_RATIO for variable in variables
        ]

    def update_step(
        self, gradient: mobilenet.Tensor, variable: keras.Variable, learning_rate: mobilenet.Tensor
    ) -> None:
        learning_rate_ratio = self._learning_rate_ratios[self._get_variable_index(variable)]
        super().update_step(gradient, variable, learning_rate * learning_rate_ratio)


def train_detector(
    job: TrainingJob,
    output_directory: Path,
    report_progress: Callable[[TrainingProgress, float | None], None],
    *,
    resume: bool = False,
) -> RunRecord:
    """Run `job`, write the results to `output_directory` and return the run record.

    `report_progress` receives the progress and the validation mAP50, which is None if validation did not run. With
    `resume`, training continues from the checkpoint in `output_directory`, whose settings must match `job`.
    """
    config = job.training_config
    checkpoint_path = output_directory / CHECKPOINT_FILE
    settings = config.model_dump(mode="json") | job.detector_config.model_dump(mode="json", by_alias=True)
    settings |= job.training_data.metadata
    settings["start"] = job.initial_weights_path and job.initial_weights_path.name
    settings["teacher"] = job.teacher_path and job.teacher_path.name
    state = checkpoint.read_training_state(checkpoint_path) if resume else TrainingState(settings=settings)
    if changed_keys := [key for key in settings if settings[key] != state.settings.get(key)]:
        raise InputError(
            f"{output_directory}: the run was started with {changed_keys[0]}={state.settings.get(changed_keys[0])}. "
            "Resume with the same settings."
        )
    step_count = state.history[-1].step_count if state.history else 0
    scene_source = job.training_data.scene_source
    with open_detector_batches(scene_source, config.loader, job.detector_config.decoding, step_count) as batches:
        trainer = _DetectorTrainer(job, output_directory, state)
        if resume:
            checkpoint.restore_checkpoint(trainer.loss_model, checkpoint_path)
        fit_model(
            trainer.loss_model,
            (trainer.build_inputs(*batch) for batch in batches),
            max_minutes=config.max_minutes or math.inf,
            max_steps=config.max_steps,
            peak_learning_rate=trainer.learning_rate,
            report_interval_steps=REPORT_INTERVAL_STEPS,
            report_progress=lambda progress: report_progress(progress, trainer.validate_and_checkpoint(progress).map50),
            initial_progress=TrainingProgress(
                step_count=step_count,
                completed_fraction=state.completed_fraction,
                loss=math.nan,
                elapsed_s=state.elapsed_s,
            ),
        )
    checkpoint_path.unlink(missing_ok=True)
    return read_run_record(output_directory / WEIGHTS_FILE)


class _DetectorTrainer:
    def __init__(self, job: TrainingJob, output_directory: Path, state: TrainingState) -> None:
        self._job = job
        self._output_directory = output_directory
        self._state = state
        self._checkpoint_saved_at_s = -math.inf
        config = job.training_config
        image_batches = job.training_data.iter_image_batches(
            config.loader.image_size_px, CALIBRATION_BATCH_SIZE, config.loader.seed
        )
        calibration_batches = list(itertools.islice(image_batches, CALIBRATION_BATCH_COUNT))
        self._calibration_images = np.concatenate(calibration_batches[:2])
        keras.utils.set_random_seed(config.loader.seed)
        is_mobilenet = job.detector_config.architecture is Architecture.MOBILENET
        keras.config.set_dtype_policy("mixed_bfloat16" if config.bfloat16 and is_mobilenet else "float32")
        try:
            initialized_network = initialize_network(
                job.detector_config, job.initial_weights_path or job.teacher_path, self._calibration_images
            )
        finally:
            keras.config.set_dtype_policy("float32")
        self._network = initialized_network.network
        self._provenance = initialized_network.provenance
        self._teacher = None
        self._unfolder = None
        student = self._network
        hint_loss = None
        if job.teacher_path:
            # A pruned student already has the teacher's features, so it needs no hint loss.
            hint_features = {} if job.detector_config.channels else yolo.get_hint_features(student)
            self._teacher = Teacher(load_trained_network(job.teacher_path), list(hint_features), calibration_batches)
            student = yolo.add_hint_outputs(student, list(hint_features))
            hint_loss = HintLoss(self._teacher, hint_features) if hint_features else None
        if is_mobilenet:
            student, optimizer = prepare_mobilenet(
                student, pretrained=initialized_network.has_pretrained_backbone, freeze_early=config.freeze_early
            )
        else:
            student = batch_norm_folding.FoldedNetwork(student, "bfloat16" if config.bfloat16 else "float32")
            optimizer = batch_norm_folding.make_muon_optimizer()
            self._unfolder = batch_norm_folding.BatchNormUnfolder(self._network)
        self.learning_rate = config.learning_rate or (ADAM_LEARNING_RATE if is_mobilenet else MUON_LEARNING_RATE)
        self.loss_model = DetectionLossModel(
            student=student,
            decoding=job.detector_config.decoding,
            box_loss=config.box_loss,
            teacher=self._teacher.in_graph_model if self._teacher else None,
            hint_loss=hint_loss,
        )
        self.loss_model.compile(optimizer)
        optimizer.build(self.loss_model.trainable_variables)

    def build_inputs(self, images: Array, targets: Array) -> tuple[tuple[Array, ...]]:
        teacher_outputs = self._teacher.precompute_outputs(images) if self._teacher else ()
        return ((images, targets, *teacher_outputs),)

    def validate_and_checkpoint(self, progress: TrainingProgress) -> HistoryEntry:
        """Append `progress` to the history, and run the validation and the checkpoint if they are due."""
        if not math.isfinite(progress.loss):
            raise InputError(
                f"{self._output_directory}: training diverged by step {progress.step_count}. Lower --learning-rate."
            )
        self.loss_model.completed_fraction.assign(progress.completed_fraction)
        should_validate = self._is_validation_due(progress)
        entry = HistoryEntry(
            step_count=progress.step_count,
            loss=progress.loss,
            map50=self._compute_validation_map50() if should_validate else None,
        )
        self._state = TrainingState(
            settings=self._state.settings,
            completed_fraction=progress.completed_fraction,
            elapsed_s=progress.elapsed_s,
            history=(*self._state.history, entry),
        )
        if should_validate:
            self._save_results(entry)
        if should_validate or time.monotonic() - self._checkpoint_saved_at_s > CHECKPOINT_INTERVAL_S:
            checkpoint.save_checkpoint(self.loss_model, self._state, self._output_directory / CHECKPOINT_FILE)
            self._checkpoint_saved_at_s = time.monotonic()
        return entry

    def _is_validation_due(self, progress: TrainingProgress) -> bool:
        validated_steps = (entry.step_count for entry in self._state.history if entry.map50 is not None)
        steps_since_validation = progress.step_count - max(validated_steps, default=0)
        interval_index = int(MAX_VALIDATION_COUNT * progress.completed_fraction)
        previous_interval_index = int(MAX_VALIDATION_COUNT * self._state.completed_fraction)
        return progress.completed_fraction >= 1 or (
            interval_index > previous_interval_index and steps_since_validation >= MIN_VALIDATION_INTERVAL_STEPS
        )

    @cached_property
    def _validation_samples(self) -> list[EvaluationSample]:
        return self._job.training_data.load_validation_samples()

    def _compute_validation_map50(self) -> float:
        if self._unfolder:
            self._unfolder.write_weights(self.loss_model.student, normalize_pixels(self._calibration_images))
        return round(evaluate_in_float(self._network, self._job.detector_config, self._validation_samples).map50, 2)

    def _save_results(self, entry: HistoryEntry) -> None:
        """Write the run record and the curves, and also the weights if `entry` has the best mAP50 so far."""
        job = self._job
        best_entry = self._state.best_entry or entry
        metadata = job.training_data.metadata | job.training_config.model_dump(mode="json", exclude_none=True)
        metadata |= {
            "learning_rate": self.learning_rate,
            "start": self._provenance,
            "backend": keras.backend.backend(),
            "steps_done": entry.step_count,
            "seconds": round(self._state.elapsed_s, 1),
            "best": best_entry.model_dump(by_alias=True),
        }
        if job.teacher_path:
            metadata["teacher"] = read_run_record(job.teacher_path).detector_config.architecture.value
        weights_path = self._output_directory / WEIGHTS_FILE
        RunRecord(detector_config=job.detector_config, training=metadata).write_json(weights_path)
        if best_entry is entry:
            weights.save_weights(self._network, weights_path)
        plot_training_curves(self._state.history, self._output_directory / "curves.png")


def prepare_mobilenet(
    network: keras.Model, *, pretrained: bool, freeze_early: bool
) -> tuple[keras.Model, keras.Optimizer]:
    """Return a training model that shares the weights of `network`, and its optimizer.

    A `pretrained` backbone gets a lower learning rate. With `freeze_early` as well, the early layers and all of the
    backbone's batch norm and depthwise layers are frozen.
    """
    for layer in network.layers if pretrained and freeze_early else ():
        # On a CPU, the gradients of the depthwise kernels (3% of the weights) would take 20% of the step time.
        is_expensive = isinstance(layer, layers.BatchNormalization | layers.DepthwiseConv2D)
        frozen_prefixes = mobilenet.LAYER_PREFIXES if is_expensive else mobilenet.EARLY_LAYER_PREFIXES
        layer.trainable = not layer.name.startswith(frozen_prefixes)
    optimizer_class = LayerwiseAdamW if pretrained else keras.optimizers.AdamW
    optimizer = optimizer_class(weight_decay=WEIGHT_DECAY, global_clipnorm=10)
    optimizer.exclude_from_weight_decay(var_names=["bias", "beta", "gamma"])
    return fuse_frozen_norms(network), optimizer
