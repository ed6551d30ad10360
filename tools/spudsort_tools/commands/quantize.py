"""`spudsort-tools quantize`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from spudsort.commands.options import JsonFlag
from spudsort.errors import InputError
from spudsort_tools.commands import common

BATCH_SIZE = 8


def quantize_model(
    model_path: Annotated[
        Path, typer.Argument(metavar="MODEL", help="The output directory of `train`; or a .keras, .h5 or SavedModel.")
    ],
    output_directory: Annotated[Path, typer.Option("--out", metavar="DIR", help="The model directory to write.")],
    dataset_path: common.DatasetArgument = None,
    image_directory: common.ImageDirectoryOption = None,
    cutout_directory: common.CutoutDirectoryOption = None,
    test_cutout_directory: common.TestCutoutDirectoryOption = None,
    test_scene_count: common.TestSceneCountOption = 500,
    description_path: Annotated[
        Path | None, typer.Option("--describe", metavar="FILE", help="The description of an external model's heads.")
    ] = None,
    box_length_mm: common.BoxLengthOption = None,
    kept_class: Annotated[
        str, typer.Option("--keep", metavar="CLASS", help="The class that the sorter does not eject.")
    ] = "normal",
    eject_above: Annotated[
        float, typer.Option(min=0.01, max=0.99, help="The defect probability above which a tuber is ejected.")
    ] = 0.5,
    fine_tuning_minutes: Annotated[
        float, typer.Option("--minutes", min=0, help="The duration of quantization-aware fine-tuning.")
    ] = 3,
    max_mean_ap_drop: Annotated[
        float, typer.Option("--mean-drop", min=0, help="The maximum drop in mAP50, in points.")
    ] = 1,
    max_class_ap_drop: Annotated[
        float, typer.Option("--class-drop", min=0, help="The maximum drop in any class's AP50, in points.")
    ] = 3,
    max_changed_pct: Annotated[
        float, typer.Option("--changed-pct", min=0, help="The maximum percentage of ejection decisions that change.")
    ] = 2,
    min_map50: Annotated[
        float, typer.Option("--least-map50", min=0, help="The minimum float mAP50 for a meaningful comparison.")
    ] = 10,
    include_inspector: Annotated[
        bool, typer.Option("--inspector/--no-inspector", help="For potato classes, include the built-in inspector.")
    ] = True,
    seed: common.SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Write an int8 model directory, unless its accuracy on held-out images drops too far below the float model's."""
    common.require_single_source(dataset_path, cutout_directory)
    if bool(cutout_directory) != bool(test_cutout_directory):
        raise InputError("--cutouts and --test-cutouts require each other. Pass both, with different tubers in each.")
    os.environ["KERAS_BACKEND"] = "tensorflow"  # the TFLite converter traces TensorFlow operators
    common.require_libraries("keras", "tensorflow")
    from spudsort.inference.model_files import require_empty_directory
    from spudsort_tools.quantization.accuracy_gate import AccuracyLimits
    from spudsort_tools.quantization.model_source import resolve_model_source
    from spudsort_tools.training import data

    require_empty_directory(output_directory)
    source = resolve_model_source(model_path, description_path)
    spec = source.build_spec(kept_class, eject_above)
    if dataset_path:
        dataset = common.load_dataset(dataset_path, image_directory).remap_classes(source.classes)
        experiment = data.load_photo_experiment(dataset, spec, box_length_mm)
    elif cutout_directory and test_cutout_directory:
        data.require_synthetic_classes(source.classes, model_path)
        experiment = data.load_synthetic_experiment(cutout_directory, test_cutout_directory, test_scene_count, seed)
    if box_length_mm or source.is_external:
        input_spec = spec.input.model_copy(update={"px_per_mm": experiment.training_data.px_per_mm})
        spec = spec.model_copy(update={"input": input_spec})
    from spudsort_tools.quantization import detector, external_model

    if source.is_external:
        float_detector = external_model.import_external_model(model_path, spec, experiment.image_size_px)
    else:
        float_detector = detector.load_float_detector(source.path, spec)
    config = detector.DetectorQuantizationConfig(
        fine_tuning_minutes=fine_tuning_minutes,
        limits=AccuracyLimits(max_mean_ap_drop, max_class_ap_drop, max_changed_pct),
        min_map50=min_map50,
        include_inspector=include_inspector,
    )
    batches = experiment.training_data.iter_image_batches(experiment.image_size_px, BATCH_SIZE, seed)
    metrics = detector.quantize_detector(
        float_detector, batches, experiment.evaluation_set, output_directory, config, common.print_progress
    ).accuracy
    typer.echo(json.dumps(metrics) if as_json else f"{_format_metrics(metrics)}\nWrote {output_directory}")


def _format_metrics(metrics: dict[str, Any]) -> str:
    float_metrics = metrics["float"]
    int8_metrics = metrics["int8"]
    xnnpack = metrics["xnnpack"]
    lines = [
        f"AP50 on {metrics['exam']}:",
        "   float    int8",
        *(f"{ap50:8.2f}{int8_metrics['ap50'][name]:8.2f}  {name}" for name, ap50 in float_metrics["ap50"].items()),
        f"{float_metrics['map50']:8.2f}{int8_metrics['map50']:8.2f}  mean",
        f"{metrics['changed_pct']}% of decisions change.",
    ]
    if unchecked_classes := [name for name, box_count in metrics["boxes"].items() if not box_count]:
        lines.append(f"Classes not checked, because they have no boxes: {', '.join(unchecked_classes)}.")
    fallback_operators = ", ".join(xnnpack["operators_left"]) or "no operator"
    lines.append(
        f"XNNPACK runs the model in {xnnpack['partitions']} partition(s), "
        f"and leaves {fallback_operators} to slower fallback kernels."
    )
    return "\n".join(lines)
