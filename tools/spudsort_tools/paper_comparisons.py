"""Reproduce the papers' comparisons: train several networks on the same batches for the same number of steps."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from spudsort.errors import InputError
from spudsort.files import translate_write_errors, write_file_atomically
from spudsort_tools.evaluation.evaluation_set import EvaluationSet
from spudsort_tools.evaluation.float_inference import evaluate_in_float
from spudsort_tools.networks.enums import Architecture, BoxLoss
from spudsort_tools.training.config_resolution import ConfigOverrides, resolve_detector_config
from spudsort_tools.training.data import TrainingData
from spudsort_tools.training.detector import TrainingJob, train_detector
from spudsort_tools.training.fit_loop import TrainingProgress
from spudsort_tools.training.initialization import load_trained_network
from spudsort_tools.training.run_config import CHECKPOINT_FILE, WEIGHTS_FILE, DetectorTrainingConfig, read_run_record

RESULTS_FILE = "results.json"


@dataclass(frozen=True, slots=True)
class ComparisonVariant:
    architecture: Architecture
    box_loss: BoxLoss
    width: float  # channel width multiplier


def compare_variants(
    variants: Sequence[ComparisonVariant],
    training_data: TrainingData,
    training_config: DetectorTrainingConfig,
    evaluation_sets: Mapping[int, EvaluationSet],
    output_directory: Path,
    report_progress: Callable[[TrainingProgress, float | None], None],
) -> list[dict[str, Any]]:
    """Train each of `variants`, evaluate it in float, and write and return one result row per variant.

    `evaluation_sets` is keyed by image size in pixels. Finished runs in `output_directory` are reused, and an
    interrupted run is resumed.
    """
    rows = []
    for variant in variants:
        run_directory = output_directory / f"{variant.architecture.value}-{variant.box_loss.value}"
        overrides = ConfigOverrides(variant.architecture, variant.width)
        detector_config = resolve_detector_config(overrides, training_data, None, None)
        variant_config = training_config.model_copy(update={"box_loss": variant.box_loss})
        job = TrainingJob(training_data, detector_config, variant_config)
        has_checkpoint = (run_directory / CHECKPOINT_FILE).exists()
        if has_checkpoint or not (run_directory / WEIGHTS_FILE).exists():
            train_detector(job, run_directory, report_progress, resume=has_checkpoint)
        record = read_run_record(run_directory / WEIGHTS_FILE)
        requested_settings = training_data.metadata | variant_config.model_dump(mode="json", exclude_none=True)
        if record.detector_config != detector_config or record.training | requested_settings != record.training:
            raise InputError(
                f"{run_directory}: contains a run with other settings. Choose another directory with --out."
            )
        network = load_trained_network(run_directory / WEIGHTS_FILE)
        metrics_by_size = {
            size_px: evaluate_in_float(network, detector_config, evaluation_set.iter_samples()).to_metrics()
            for size_px, evaluation_set in evaluation_sets.items()
        }
        rows.append(
            {"network": variant.architecture.value, "box_loss": variant.box_loss.value, "width": variant.width}
            | {key: record.training[key] for key in ("start", "steps_done", "seconds")}
            | {"parameters": network.count_params()}
            | {
                key: {size_px: metrics[key] for size_px, metrics in metrics_by_size.items()}
                for key in ("map50", "map50_95")
            }
        )
        keras.utils.clear_session()
    with translate_write_errors(results_path := output_directory / RESULTS_FILE):
        write_file_atomically(results_path, json.dumps(rows, indent=2) + "\n")
    return rows


def format_results_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Format the `rows` from `compare_variants` as a Markdown table."""
    headers = ["network", "box loss", "width", "parameters", "training, s"]
    headers += [f"mAP50 at {size_px}" for size_px in rows[0]["map50"]]
    table = [headers, ["---"] * len(headers)]
    for row in rows:
        table.append(
            [
                row["network"],
                row["box_loss"],
                f"{row['width']:g}",
                f"{row['parameters']:,}",
                f"{row['seconds']:.0f}",
                *(f"{map50:.1f}" for map50 in row["map50"].values()),
            ]
        )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)
