"""Train the inspector, and write its weights and run record to a directory."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import keras
from keras import layers

from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort.files import translate_write_errors, write_file_atomically
from spudsort_tools.dataset.skin_photos import SkinSample
from spudsort_tools.inspector_config import SIDE_PX, TARGET_COUNT
from spudsort_tools.networks import inspector, mobilenet, weights
from spudsort_tools.networks.detector_config import DEFAULT_INPUT_SPEC
from spudsort_tools.synthesis.inspector_crops import generate_training_examples
from spudsort_tools.synthesis.inspector_sprites import InspectorSpriteFactory
from spudsort_tools.training.batch_workers import start_batch_workers
from spudsort_tools.training.detector import prepare_mobilenet
from spudsort_tools.training.fit_loop import TrainingProgress, fit_model
from spudsort_tools.training.initialization import download_imagenet_weights

WEIGHTS_FILE = "weights.npz"
RECORD_FILE = "weights.json"
CHECKPOINT_INTERVAL_S = 120
REPORT_INTERVAL_STEPS = 40
NEW_SPRITE_PROBABILITY = 0.12  # the probability, per crop, that a new sprite is added to the pool


@dataclass(frozen=True, slots=True)
class InspectorTrainingConfig:
    max_minutes: float
    learning_rate: float
    batch_size: int
    worker_count: int
    seed: int
    freeze_early: bool


def open_crop_batches(
    samples: Sequence[SkinSample], batch_size: int, worker_count: int, seed: int
) -> AbstractContextManager[Iterator[tuple[Array, Array]]]:
    """Return a context manager for an infinite iterator of (crops, targets) synthesized from `samples`."""
    return start_batch_workers(
        partial(generate_training_examples, InspectorSpriteFactory(samples), NEW_SPRITE_PROBABILITY),
        image_shape=(SIDE_PX, SIDE_PX, 3),
        target_shape=(TARGET_COUNT,),
        batch_size=batch_size,
        worker_count=worker_count,
        seed=seed,
    )


def train_inspector(
    samples: Sequence[SkinSample],
    output_directory: Path,
    config: InspectorTrainingConfig,
    initial_weights_path: Path | None,
    report_progress: Callable[[TrainingProgress], None],
) -> None:
    """Train the inspector on `samples`, and write the results to `output_directory`.

    `initial_weights_path` is timm's .safetensors file or an .npz file from an earlier run. If it is None, the ImageNet
    weights are downloaded.
    """
    if (output_directory / WEIGHTS_FILE).exists():
        raise InputError(f"{output_directory}: already contains trained weights. Choose another directory with --out.")
    with open_crop_batches(samples, config.batch_size, config.worker_count, config.seed) as batches:
        keras.utils.set_random_seed(config.seed)
        network = inspector.build_inspector()
        _load_initial_weights(network, initial_weights_path)
        saved_at_s = time.monotonic()

        def report_and_checkpoint(progress: TrainingProgress) -> None:
            nonlocal saved_at_s
            report_progress(progress)
            if progress.completed_fraction == 1 or time.monotonic() - saved_at_s > CHECKPOINT_INTERVAL_S:
                saved_at_s = time.monotonic()
                weights.save_weights(network, output_directory / WEIGHTS_FILE)
                record = {
                    "photographs": len(samples),
                    "start": initial_weights_path.name if initial_weights_path else mobilenet.IMAGENET_REPOSITORY,
                    "minutes": config.max_minutes,
                    "learning_rate": config.learning_rate,
                    "batch": config.batch_size,
                    "workers": config.worker_count,
                    "seed": config.seed,
                    "freeze_early": config.freeze_early,
                    "steps": progress.step_count,
                    "share_done": progress.completed_fraction,
                    "loss": progress.loss,
                    "elapsed_s": progress.elapsed_s,
                    "backend": keras.backend.backend(),
                }
                with translate_write_errors(output_directory / RECORD_FILE):
                    write_file_atomically(output_directory / RECORD_FILE, json.dumps(record, indent=2) + "\n")

        fit_model(
            _build_training_model(network, config),
            batches,
            max_minutes=config.max_minutes,
            peak_learning_rate=config.learning_rate,
            report_interval_steps=REPORT_INTERVAL_STEPS,
            report_progress=report_and_checkpoint,
        )


def _load_initial_weights(network: keras.Model, weights_path: Path | None) -> None:
    weights_path = weights_path or download_imagenet_weights()
    if weights_path.suffix == ".safetensors":
        mobilenet.load_imagenet_weights(network, weights_path)
    else:
        weights.load_weights(network, weights_path)


def _build_training_model(network: keras.Model, config: InspectorTrainingConfig) -> keras.Model:
    fused_network, optimizer = prepare_mobilenet(network, pretrained=True, freeze_early=config.freeze_early)
    optimizer.learning_rate.assign(config.learning_rate)
    pixels = keras.Input((SIDE_PX, SIDE_PX, 3), dtype="uint8")
    rescaling = layers.Rescaling(
        1 / DEFAULT_INPUT_SPEC.divisor, -DEFAULT_INPUT_SPEC.offset / DEFAULT_INPUT_SPEC.divisor
    )
    outputs = fused_network(rescaling(pixels))
    training_model = keras.Model(pixels, layers.Lambda(inspector.flatten_outputs)(outputs))
    training_model.compile(optimizer, inspector.compute_inspector_loss)
    return training_model
