"""`spudsort-tools skin`."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spudsort.commands.common import create_app
from spudsort.commands.options import JsonFlag, ModelDirectoryOption
from spudsort_tools.commands import common

if TYPE_CHECKING:
    from spudsort_tools.dataset.skin_photos import SkinSample
    from spudsort_tools.training.fit_loop import TrainingProgress

app = create_app("Train, quantize and evaluate the inspector, which classifies skin defects and segments tubers.")

DIRECTORY_HELP = "cut-outs, or photos in one subdirectory per class. May be repeated."
TrainingDirectoriesOption = Annotated[
    list[Path], typer.Option("--data", metavar="DIR", help=f"Training tubers: {DIRECTORY_HELP}")
]
TestDirectoriesOption = Annotated[
    list[Path], typer.Option("--test", metavar="DIR", help=f"Held-out tubers: {DIRECTORY_HELP}")
]
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="The random seed.")]


def _load_samples(directories: list[Path]) -> "list[SkinSample]":
    from spudsort_tools.dataset.skin_photos import read_skin_samples

    return read_skin_samples(directories, lambda problem: common.print_to_stderr(f"Skipped {problem}"))


def _print_progress(progress: "TrainingProgress") -> None:
    common.print_to_stderr(f"{progress.completed_fraction:4.0%}  loss {progress.loss:.3f}")


@app.command("train")
def train_skin_model(
    training_directories: TrainingDirectoriesOption,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for the weights and the run record.")
    ],
    max_minutes: Annotated[
        float, typer.Option("--minutes", min=0.001, help="The training duration, excluding start-up.")
    ] = 45,
    initial_weights_path: Annotated[
        Path | None,
        typer.Option("--start", exists=True, help="Initial weights: an .npz from an earlier run. Default: ImageNet."),
    ] = None,
    learning_rate: Annotated[float, typer.Option(min=0)] = 0.002,
    batch_size: common.BatchSizeOption = 32,
    worker_count: Annotated[int, typer.Option("--workers", min=1, help="The number of data loader processes.")] = 1,
    freeze_early: common.FreezeEarlyFlag = True,
    seed: SeedOption = 0,
) -> None:
    """Train the inspector on your tubers, augmented with synthetic and transferred defects and emulated tubers."""
    samples = _load_samples(training_directories)
    from spudsort_tools.training.inspector import WEIGHTS_FILE, InspectorTrainingConfig, train_inspector

    config = InspectorTrainingConfig(
        max_minutes=max_minutes,
        learning_rate=learning_rate,
        batch_size=batch_size,
        worker_count=worker_count,
        seed=seed,
        freeze_early=freeze_early,
    )
    train_inspector(samples, output_directory, config, initial_weights_path, _print_progress)
    typer.echo(f"Wrote {output_directory / WEIGHTS_FILE}")


@app.command("quantize")
def quantize_skin_model(
    weights_path: Annotated[Path, typer.Argument(metavar="WEIGHTS", help="The .npz that `skin train` wrote.")],
    training_directories: TrainingDirectoriesOption,
    test_directories: TestDirectoriesOption,
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="The model directory to write.")],
    base_model_directory: Annotated[
        Path | None, typer.Option("--models", metavar="DIR", help="The model directory that supplies the detector.")
    ] = None,
    eject_above: Annotated[
        float, typer.Option(min=0.01, max=0.99, help="The defect probability above which a tuber is ejected.")
    ] = 0.65,
    detector_weight: Annotated[
        float, typer.Option(min=0, max=0.9, help="The detector's weight in the defect probability.")
    ] = 0.3,
    test_crop_count: Annotated[
        int, typer.Option("--test-faces", min=200, max=20_000, help="The number of test crops.")
    ] = 2000,
    max_mean_ap_drop: Annotated[
        float, typer.Option("--mean-drop", min=0, help="The maximum drop in mean AP, in points.")
    ] = 1,
    max_class_ap_drop: Annotated[
        float, typer.Option("--class-drop", min=0, help="The maximum drop in any defect's AP, in points.")
    ] = 3,
    max_changed_pct: Annotated[
        float, typer.Option("--changed-pct", min=0, help="The maximum percentage of ejection decisions that change.")
    ] = 2,
    seed: SeedOption = 0,
) -> None:
    """Write a model directory with an int8 inspector, unless the accuracy drop exceeds the limits."""
    training_samples = _load_samples(training_directories)
    test_samples = _load_samples(test_directories)
    from spudsort_tools.quantization.accuracy_gate import AccuracyLimits
    from spudsort_tools.quantization.inspector import InspectorQuantizationConfig, quantize_inspector

    config = InspectorQuantizationConfig(
        base_model_directory=base_model_directory,
        test_crop_count=test_crop_count,
        seed=seed,
        eject_above=eject_above,
        detector_weight=detector_weight,
        limits=AccuracyLimits(max_mean_ap_drop, max_class_ap_drop, max_changed_pct),
    )
    spec = quantize_inspector(weights_path, training_samples, test_samples, output_directory, config)
    typer.echo(json.dumps(spec.accuracy, indent=2))
    common.print_to_stderr(f"Wrote {output_directory}")


@app.command("evaluate")
def evaluate_skin_model(
    test_directories: TestDirectoriesOption,
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for the metrics, the curve and the error crops.")
    ],
    model_directory: ModelDirectoryOption = None,
    baseline_directories: Annotated[
        list[Path] | None,
        typer.Option("--baseline", metavar="DIR", help="Also fit the paper's patch baseline, on these tubers."),
    ] = None,
    tuber_count: Annotated[
        int, typer.Option("--tubers", min=8, max=10_000, help="The number of emulated tubers, with four views each.")
    ] = 800,
    seed: SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Measure the rejection rates of bad and good tubers, and the paper's eight-class and patch-level metrics."""
    test_samples = _load_samples(test_directories)
    baseline_samples = _load_samples(baseline_directories) if baseline_directories else []
    from spudsort_tools.evaluation.inspector import evaluate_inspector

    results = evaluate_inspector(model_directory, test_samples, baseline_samples, output_directory, tuber_count, seed)
    if as_json:
        typer.echo(json.dumps(results))
        return
    for name, metrics in results.items():
        if "faces" in metrics:
            template = "{}: {faces} crops, {bad_removed_pct}% of bad removed, {good_lost_pct}% of good lost"
        else:
            template = "{}, on synthetic tubers in eight classes: precision {precision}%, recall {recall}%"
        typer.echo(template.format(name, **metrics))
    typer.echo(f"Wrote {output_directory}")
