"""Evaluate a model's inspector on held-out tubers, optionally against the paper's patch baseline."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib.figure import Figure

from spudsort.errors import InputError
from spudsort.files import replace_atomically, translate_write_errors, write_file_atomically
from spudsort.inference.model import load_model
from spudsort.media import drawing
from spudsort.media.images import write_photo
from spudsort_tools.dataset.skin_photos import SkinSample
from spudsort_tools.evaluation import inspector_metrics
from spudsort_tools.evaluation.inspector_test_set import InspectorTestSet
from spudsort_tools.evaluation.patch_baseline import PatchBaseline
from spudsort_tools.inspector_config import SIDE_PX
from spudsort_tools.synthesis.inspector_crops import Crop

METRICS_FILE = "figures.json"
CURVE_FILE = "removed-lost.png"
ERRORS_FILE = "mistakes.jpg"
CROPS_PER_PHOTO = 8
BASELINE_TUBER_COUNT = 480
ERROR_GRID_SHAPE = (5, 10)


def evaluate_inspector(
    model_directory: Path | None,
    test_samples: Sequence[SkinSample],
    baseline_samples: Sequence[SkinSample],
    output_directory: Path,
    tuber_count: int,
    seed: int,
) -> dict[str, Any]:
    """Evaluate the inspector in `model_directory`, write the report to `output_directory`, and return the metrics.

    `tuber_count` is the number of emulated tubers for the paper's metrics. If `baseline_samples` is not empty, the
    patch baseline is fitted on those samples and also evaluated.
    """
    if (output_directory / METRICS_FILE).exists():
        raise InputError(f"{output_directory}: already contains an evaluation. Choose another directory with --out.")
    model = load_model(model_directory)
    inspector = model.inspector
    if inspector is None:
        raise InputError(f"{model_directory}: has no inspector. Add one with: spudsort-tools skin quantize")
    test_set = InspectorTestSet(test_samples, seed)
    crops_by_subset = {
        "photographed": test_set.make_photo_crops(CROPS_PER_PHOTO),
        "retouched and drawn": test_set.make_synthetic_crops(2 * tuber_count),
    }
    outputs_by_subset = {
        subset: [inspector.inspect_crop(crop.image) for crop in crops] for subset, crops in crops_by_subset.items()
    }
    results: dict[str, Any] = {}
    figure = Figure((5.5, 4), layout="constrained")
    axes = figure.subplots()
    for subset, crops in crops_by_subset.items():
        outputs = outputs_by_subset[subset]
        bad_removed_pct, good_lost_pct = map(float, inspector_metrics.compute_rejection_rates(outputs, crops))
        results[subset] = {
            "faces": len(crops),
            "bad_removed_pct": round(bad_removed_pct, 1),
            "good_lost_pct": round(good_lost_pct, 1),
            "ap": inspector_metrics.compute_average_precisions(outputs, crops),
        }
        removed_curve, lost_curve = inspector_metrics.compute_rejection_rates(outputs, crops, np.linspace(-9, 9, 300))
        (line,) = axes.plot(lost_curve, removed_curve, label=subset)
        axes.plot(good_lost_pct, bad_removed_pct, "o", color=line.get_color())
    axes.set(xlim=(0, 20), ylim=(70, 100), xlabel="good tubers lost, %", ylabel="bad tubers removed, %")
    axes.legend(title="dots mark a sensitivity of 50", loc="lower right")
    axes.grid(alpha=0.3)

    tubers = list(test_set.iter_multi_view_tubers(tuber_count))
    results["inspector"] = inspector_metrics.compute_paper_metrics(model, inspector, tubers, None)
    if baseline_samples:
        training_set = InspectorTestSet(baseline_samples, seed + 1)
        training_tubers = list(training_set.iter_multi_view_tubers(BASELINE_TUBER_COUNT))
        serious_flags = [inspector_metrics.is_serious(tuber, inspector.spec.serious_above) for tuber in training_tubers]
        baseline = PatchBaseline(training_tubers, serious_flags, seed)
        results["autoencoder and SVMs"] = inspector_metrics.compute_paper_metrics(model, inspector, tubers, baseline)
    with translate_write_errors(output_directory / METRICS_FILE):
        with replace_atomically(output_directory / CURVE_FILE) as temporary_path:
            figure.savefig(temporary_path)
        grids = [_render_error_grid(outputs_by_subset[subset], crops) for subset, crops in crops_by_subset.items()]
        write_photo(output_directory / ERRORS_FILE, np.vstack(grids))
        write_file_atomically(output_directory / METRICS_FILE, json.dumps(results, indent=2) + "\n")
    return results


def _render_error_grid(outputs: inspector_metrics.InspectorOutputs, crops: Sequence[Crop]) -> np.ndarray[Any, Any]:
    """Return a grid of the misclassified `crops`, the most confident errors first."""
    error_signs = [{0: 1, 1: -1}.get(int(crop.labels[0]), 0) for crop in crops]
    error_margins = inspector_metrics.get_defect_margins(outputs) * error_signs
    error_indices = np.argsort(-error_margins)[: np.count_nonzero(error_margins > 0)]
    tiles = np.zeros((ERROR_GRID_SHAPE[0] * ERROR_GRID_SHAPE[1], SIDE_PX, SIDE_PX, 3), np.uint8)
    for tile, index in zip(tiles, error_indices, strict=False):
        tile[:] = crops[index].image
        is_defective = crops[index].labels[0]
        caption = "bad, kept" if is_defective else "good, lost"
        drawing.draw_label(tile, caption, (0, 0), (40, 40, 160 * int(is_defective)), 0.35)
    return cv2.vconcat([cv2.hconcat(list(row)) for row in tiles.reshape(*ERROR_GRID_SHAPE, *tiles.shape[1:])])
