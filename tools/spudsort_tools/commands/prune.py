"""`spudsort-tools prune`."""

import itertools
import json
import os
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.options import JsonFlag
from spudsort_tools.commands import common

BATCH_SIZE = 8


def prune_model(
    model_path: Annotated[
        Path, typer.Argument(metavar="MODEL", help="The output directory of `train`, or a built-in model's name.")
    ],
    output_directory: Annotated[
        Path, typer.Option("--out", metavar="DIR", help="The directory for the pruned weights, for `train --start`.")
    ],
    dataset_path: common.DatasetArgument = None,
    image_directory: common.ImageDirectoryOption = None,
    cutout_directory: common.CutoutDirectoryOption = None,
    cost_fraction: Annotated[
        float, typer.Option("--work", min=0.05, max=1, help="The fraction of the network's compute cost to retain.")
    ] = 0.5,
    image_count: Annotated[
        int, typer.Option("--pictures", min=BATCH_SIZE, max=100_000, help="The number of images for ranking channels.")
    ] = 480,
    seed: common.SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Remove the channels with the lowest importance per cost. Then fine-tune, with the original as --teacher."""
    common.require_single_source(dataset_path, cutout_directory)
    os.environ["KERAS_BACKEND"] = "tensorflow"  # Keras has no backend-independent gradient API
    common.require_libraries("keras", "tensorflow")
    from spudsort_tools.training import data, run_config

    run_config.check_output_directory(output_directory, resume=False)
    weights_path = run_config.locate_weights(model_path)
    record = run_config.read_run_record(weights_path)
    if dataset_path:
        image_size_px = int(str(record.training.get(data.PHOTO_SIZE_KEY, data.DEFAULT_PHOTO_SIZE_PX)))
        dataset = common.load_dataset(dataset_path, image_directory).remap_classes(record.detector_config.classes)
        training_data = data.load_photo_data(dataset, image_size_px)
    elif cutout_directory:
        data.require_synthetic_classes(record.detector_config.classes, model_path)
        image_size_px = data.SYNTHETIC_SIZE_PX
        training_data = data.load_synthetic_data(cutout_directory)
    import keras

    from spudsort_tools.pruning.prune import prune_detector

    keras.utils.set_random_seed(seed)
    batch_count = image_count // BATCH_SIZE
    batches = itertools.islice(training_data.iter_image_batches(image_size_px, BATCH_SIZE, seed), batch_count)
    metrics = prune_detector(weights_path, cost_fraction, batches, training_data, output_directory)
    changes = metrics["channels"] | {name: [value, metrics["after"][name]] for name, value in metrics["before"].items()}
    lines = [
        f"{'before':>10}{'after':>10}",
        *(f"{before:>10}{after:>10}  {name}" for name, (before, after) in changes.items()),
        f"Wrote {output_directory / run_config.WEIGHTS_FILE}",
    ]
    typer.echo(json.dumps(metrics) if as_json else "\n".join(lines))
