"""`spudsort-tools train`."""

from pathlib import Path
from typing import Annotated

import typer

from spudsort_tools.commands import common
from spudsort_tools.networks.enums import Architecture, BoxLoss, ClassOutput

DEFAULT_MINUTES = 60
WEIGHTS_HELP = "a run's directory, its .npz, or a built-in model's name"


def train_model(
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for the weights, loss curves and run record.")
    ],
    dataset_path: common.DatasetArgument = None,
    image_directory: common.ImageDirectoryOption = None,
    cutout_directory: common.CutoutDirectoryOption = None,
    max_minutes: Annotated[
        float | None,
        typer.Option("--minutes", min=0.001, help="The duration, excluding start-up. Default: 60, without --steps."),
    ] = None,
    max_steps: Annotated[
        int | None, typer.Option("--steps", min=1, help="The number of steps: a budget independent of the hardware.")
    ] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Resume the interrupted run in --out.")] = False,
    initial_weights_path: Annotated[
        Path | None, typer.Option("--start", help=f"Initial weights: {WEIGHTS_HELP}; or timm's .safetensors.")
    ] = None,
    teacher_path: Annotated[
        Path | None, typer.Option("--teacher", help=f"The teacher for distillation: {WEIGHTS_HELP}.")
    ] = None,
    architecture: Annotated[
        Architecture | None, typer.Option("--network", help="The architecture. Default: that of --start, or the first.")
    ] = None,
    width: Annotated[
        float | None,
        typer.Option(min=0.05, max=2, help="The width multiplier, relative to the paper. Default for Darknets: 0.25."),
    ] = None,
    neck_width: Annotated[
        float | None, typer.Option(min=0.1, max=4, help="The neck's width multiplier, applied on top of --width.")
    ] = None,
    depth: Annotated[float | None, typer.Option(min=0.1, max=1, help="The fraction of late blocks to retain.")] = None,
    head_count: Annotated[
        int | None, typer.Option("--heads", min=2, max=3, help="The number of heads. With 2, the largest stride is 16.")
    ] = None,
    box_loss: BoxLoss = BoxLoss.CIOU,
    class_output: Annotated[ClassOutput | None, typer.Option(help="Default: as in the architecture's paper.")] = None,
    image_size_px: Annotated[
        int | None,
        typer.Option(
            "--size",
            min=64,
            max=1280,
            callback=common.validate_input_size,
            help="The image size in pixels. Default: 416 for photos, 256 for synthetic scenes.",
        ),
    ] = None,
    multi_scale: Annotated[
        bool, typer.Option("--multi-scale", help="Change the image size every ten batches.")
    ] = False,
    oversampled_classes: Annotated[
        list[str] | None,
        typer.Option("--stress", metavar="CLASS", help="Oversample this class by a factor of 3. May be repeated."),
    ] = None,
    box_length_mm: common.BoxLengthOption = None,
    batch_size: common.BatchSizeOption = 16,
    worker_count: common.WorkerCountOption = 1,
    learning_rate: Annotated[float | None, typer.Option(min=1e-9, max=1)] = None,
    freeze_early: common.FreezeEarlyFlag = True,
    bfloat16: Annotated[bool, typer.Option("--bfloat16", help="Use mixed precision, for a GPU.")] = False,
    seed: common.SeedOption = 0,
) -> None:
    """Train a detector on labelled photos, or on scenes synthesized from cut-outs and emulated tubers."""
    common.require_single_source(dataset_path, cutout_directory)
    common.require_libraries("keras")
    from spudsort_tools.training import config_resolution, data, run_config
    from spudsort_tools.training.data_loader import LoaderConfig

    run_config.check_output_directory(output_directory, resume=resume)
    initial_weights_path = initial_weights_path and run_config.locate_weights(initial_weights_path)
    teacher_path = teacher_path and run_config.locate_weights(teacher_path)
    image_size_px = image_size_px or (data.SYNTHETIC_SIZE_PX if cutout_directory else data.DEFAULT_PHOTO_SIZE_PX)
    if cutout_directory:
        training_data = data.load_synthetic_data(cutout_directory)
    elif dataset_path:
        dataset = common.load_dataset(dataset_path, image_directory)
        if len(dataset.classes) < 2:
            common.print_to_stderr(
                f"{dataset_path}: has one class. The sorter needs one class to keep and at least one to eject."
            )
        dataset = config_resolution.reindex_to_parent_classes(dataset, initial_weights_path, teacher_path)
        training_data = data.load_photo_data(dataset, image_size_px, box_length_mm)
    training_data = training_data.oversample_classes(oversampled_classes or ())
    overrides = config_resolution.ConfigOverrides(
        architecture=architecture,
        width=width,
        neck_width=neck_width,
        depth=depth,
        head_count=head_count,
        class_output=class_output,
    )
    detector_config = config_resolution.resolve_detector_config(
        overrides, training_data, initial_weights_path, teacher_path, output_directory / "anchors.png"
    )
    training_config = run_config.DetectorTrainingConfig(
        loader=LoaderConfig(
            image_size_px=image_size_px,
            batch_size=batch_size,
            worker_count=worker_count,
            seed=seed,
            multi_scale=multi_scale,
        ),
        max_minutes=max_minutes or (None if max_steps else DEFAULT_MINUTES),
        max_steps=max_steps,
        learning_rate=learning_rate,
        box_loss=box_loss,
        freeze_early=freeze_early,
        bfloat16=bfloat16,
    )
    from spudsort_tools.training.detector import TrainingJob, train_detector

    job = TrainingJob(
        training_data=training_data,
        detector_config=detector_config,
        training_config=training_config,
        initial_weights_path=initial_weights_path,
        teacher_path=teacher_path,
    )
    train_detector(job, output_directory, common.print_progress, resume=resume)
    typer.echo(f"Wrote {output_directory / run_config.WEIGHTS_FILE}")
