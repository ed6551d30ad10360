"""`spudsort-tools evaluate`."""

import json
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.options import JsonFlag
from spudsort.errors import InputError
from spudsort_tools.commands import common


class Split(str, Enum):
    TEST = "test"
    VAL = "val"
    TRAIN = "train"
    ALL = "all"


def evaluate_model(
    model_path: Annotated[Path, typer.Argument(metavar="MODEL", help="A model directory, or a built-in model's name.")],
    dataset_path: common.DatasetArgument = None,
    image_directory: common.ImageDirectoryOption = None,
    cutout_directory: common.CutoutDirectoryOption = None,
    comparison_model_path: Annotated[
        Path | None, typer.Option("--beside", metavar="MODEL", help="A second model to compare with the first.")
    ] = None,
    report_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="The HTML report. A .json file with the same stem is also written."),
    ] = None,
    split: Annotated[Split | None, typer.Option(help="Default: test, or val if there is no test split.")] = None,
    image_size_px: Annotated[
        int | None,
        typer.Option(
            "--size",
            min=64,
            max=1280,
            callback=common.validate_input_size,
            help="The image size in pixels. Default: the size used in training.",
        ),
    ] = None,
    test_scene_count: common.TestSceneCountOption = 500,
    seed: common.SeedOption = 0,
    as_json: JsonFlag = False,
) -> None:
    """Evaluate a model's int8 detector on labelled photos or synthetic scenes, and show its most confident errors."""
    common.require_single_source(dataset_path, cutout_directory)
    common.require_libraries("faster_coco_eval", "matplotlib")
    from spudsort.files import translate_write_errors, write_file_atomically
    from spudsort.inference.model_files import read_model_bundle
    from spudsort_tools.evaluation.detector import evaluate_detector
    from spudsort_tools.training import data

    if report_path is None and not as_json:
        report_path = Path("evaluation.html")
    if report_path and report_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"{report_path}: is not an HTML file name. Pass an --out that ends in .html.")
    for output_path in (report_path, report_path.with_suffix(".json")) if report_path else ():
        common.require_new_path(output_path, "--out")
    bundles = [read_model_bundle(path) for path in (model_path, comparison_model_path) if path]
    if dataset_path:
        dataset = common.load_dataset(dataset_path, image_directory)
        evaluation_sets = [
            data.build_model_evaluation_set(bundle.spec, dataset, split and split.value, image_size_px)
            for bundle in bundles
        ]
    elif cutout_directory:
        for bundle in bundles:
            data.require_synthetic_classes(bundle.spec.classes, bundle.path.parent)
        test_set = data.load_synthetic_test_set(
            cutout_directory, test_scene_count, image_size_px or data.SYNTHETIC_TEST_SIZE_PX, seed
        )
        evaluation_sets = [test_set] * len(bundles)
    evaluations = list(map(evaluate_detector, bundles, evaluation_sets))
    metrics_per_model = [evaluation.to_metrics() for evaluation in evaluations]
    if report_path:
        from spudsort_tools.evaluation.html_report import write_html_report

        write_html_report(evaluations, report_path)
        with translate_write_errors(json_path := report_path.with_suffix(".json")):
            write_file_atomically(json_path, json.dumps({"models": metrics_per_model}) + "\n")
    if as_json:
        typer.echo(json.dumps({"models": metrics_per_model}))
        return
    for metrics in metrics_per_model:
        typer.echo("{model}, on {exam}: mAP50 {map50}, mAP50-95 {map50_95}, {missed_pct}% missed".format(**metrics))
    typer.echo(f"Wrote {report_path}")
