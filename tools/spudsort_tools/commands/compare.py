"""`spudsort-tools compare`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.common import create_app
from spudsort.commands.options import JsonFlag
from spudsort_tools.commands import common
from spudsort_tools.networks.enums import Architecture, BoxLoss

app = create_app("Reproduce the papers' comparisons, with the same batches and step count for every network.")

PAPER_IMAGE_SIZES_PX = (320, 416, 544, 608)

OutputDirectoryOption = Annotated[
    Path, typer.Option("--out", metavar="DIR", help="The directory for the runs. Pass it again to resume them.")
]
StepCountOption = Annotated[int, typer.Option("--steps", min=1, help="Training steps per network.")]
WidthOption = Annotated[
    float, typer.Option("--width", min=0.05, max=2, help="The Darknets' width multiplier. MobileNetV3 uses 1.")
]
ImageSizeOption = Annotated[
    int,
    typer.Option(
        "--size", min=64, max=1280, callback=common.validate_input_size, help="The training image size in pixels."
    ),
]


@app.command("losses")
def compare_losses(
    cutout_directory: Annotated[
        Path, typer.Option("--cutouts", metavar="DIR", help="Cut-outs for the synthetic training scenes.")
    ],
    test_cutout_directory: Annotated[
        Path, typer.Option("--test-cutouts", metavar="DIR", help="Held-out cut-outs for the test scenes.")
    ],
    output_directory: OutputDirectoryOption,
    step_count: StepCountOption = 2000,
    batch_size: common.BatchSizeOption = 16,
    image_size_px: ImageSizeOption = 256,
    darknet_width: WidthOption = 0.25,
    test_scene_count: common.TestSceneCountOption = 500,
    worker_count: common.WorkerCountOption = 1,
    seed: common.SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Wang et al. (2023): Darknet-53 or MobileNetV3, with squared error or CIoU, on synthetic potato scenes."""
    common.require_libraries("keras")
    from spudsort_tools.training import data

    experiment = data.load_synthetic_experiment(cutout_directory, test_cutout_directory, test_scene_count, seed)
    from spudsort_tools.paper_comparisons import ComparisonVariant, compare_variants, format_results_table
    from spudsort_tools.training.data_loader import LoaderConfig
    from spudsort_tools.training.run_config import DetectorTrainingConfig

    variants = [
        ComparisonVariant(architecture, box_loss, width)
        for architecture, width in ((Architecture.YOLOV3, darknet_width), (Architecture.MOBILENET, 1))
        for box_loss in reversed(BoxLoss)
    ]
    loader = LoaderConfig(image_size_px=image_size_px, batch_size=batch_size, worker_count=worker_count, seed=seed)
    training_config = DetectorTrainingConfig(loader=loader, max_steps=step_count)
    evaluation_sets = {data.SYNTHETIC_TEST_SIZE_PX: experiment.evaluation_set}
    rows = compare_variants(
        variants, experiment.training_data, training_config, evaluation_sets, output_directory, common.print_progress
    )
    typer.echo(json.dumps(rows) if as_json else format_results_table(rows))


@app.command("dense")
def compare_dense_architectures(
    dataset_path: Annotated[Path, typer.Argument(metavar="DATASET", help="Labelled photos, as VOC, YOLO or COCO.")],
    output_directory: OutputDirectoryOption,
    image_directory: common.ImageDirectoryOption = None,
    step_count: StepCountOption = 2000,
    batch_size: common.BatchSizeOption = 16,
    image_size_px: ImageSizeOption = 416,
    multi_scale: Annotated[bool, typer.Option(help="Change the image size every ten batches.")] = True,
    darknet_width: WidthOption = 0.25,
    worker_count: common.WorkerCountOption = 1,
    seed: common.SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Wang and Liu (2021): YOLO-Dense against YOLOv3 and MobileNetV3-YOLOv3, evaluated at 320 to 608 pixels."""
    common.require_libraries("keras")
    from spudsort_tools.training import data

    dataset = common.load_dataset(dataset_path, image_directory)
    training_data = data.load_photo_data(dataset, image_size_px)
    evaluation_sets = {
        size_px: data.build_photo_evaluation_set(data.select_split_examples(dataset, None), size_px)
        for size_px in PAPER_IMAGE_SIZES_PX
    }
    from spudsort_tools.paper_comparisons import ComparisonVariant, compare_variants, format_results_table
    from spudsort_tools.training.data_loader import LoaderConfig
    from spudsort_tools.training.run_config import DetectorTrainingConfig

    variants = [
        ComparisonVariant(architecture, BoxLoss.CIOU, 1 if architecture is Architecture.MOBILENET else darknet_width)
        for architecture in reversed(Architecture)
    ]
    loader = LoaderConfig(
        image_size_px=image_size_px,
        batch_size=batch_size,
        worker_count=worker_count,
        seed=seed,
        multi_scale=multi_scale,
    )
    training_config = DetectorTrainingConfig(loader=loader, max_steps=step_count)
    rows = compare_variants(
        variants, training_data, training_config, evaluation_sets, output_directory, common.print_progress
    )
    typer.echo(json.dumps(rows) if as_json else format_results_table(rows))
