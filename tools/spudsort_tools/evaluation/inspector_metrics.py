"""Compute accuracy metrics from inspector outputs."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score

from spudsort import labels
from spudsort.arrays import Array
from spudsort.grading.detection_summary import DetectionSummary
from spudsort.grading.recipe import Recipe
from spudsort.grading.score_fusion import build_evidence
from spudsort.inference.inspector import Inspector, InspectorOutput
from spudsort.inference.model import Model
from spudsort.vision.inspection import Inspection
from spudsort_tools.evaluation import patch_features
from spudsort_tools.evaluation.inspector_test_set import SEVERITY_DEFECTS, MultiViewTuber
from spudsort_tools.evaluation.patch_baseline import PatchBaseline
from spudsort_tools.inspector_config import LABELS, MAPS
from spudsort_tools.synthesis.inspector_crops import Crop

EMPTY_CROP_MARGIN = -20.0  # the defect margin if the inspector finds no tuber in a crop: the sorter would not eject
InspectorOutputs = Sequence[InspectorOutput | None]


def get_defect_margins(outputs: InspectorOutputs) -> Array:
    return np.array([output.defect_margin if output else EMPTY_CROP_MARGIN for output in outputs])


def compute_average_precisions(outputs: InspectorOutputs, crops: Sequence[Crop]) -> dict[str, float]:
    """Return the AP in percent of each label that is positive in any of `crops`. Unknown labels are excluded."""
    true_labels = np.array([crop.labels for crop in crops])
    probabilities = [output.probabilities if output else np.zeros(len(LABELS) - 1) for output in outputs]
    all_scores = np.c_[get_defect_margins(outputs), probabilities]
    return {
        name: round(100 * average_precision_score(targets[targets >= 0], scores[targets >= 0]), 2)
        for name, targets, scores in zip(LABELS, true_labels.T, all_scores.T, strict=True)
        if (targets == 1).any()
    }


def compute_rejection_rates(
    outputs: InspectorOutputs, crops: Sequence[Crop], thresholds: Array | float = 0
) -> tuple[Array, Array]:
    """Return the percentages of defective and of healthy `crops` whose defect margin exceeds each of `thresholds`."""
    true_labels = np.array([crop.labels[0] for crop in crops])
    is_rejected = np.greater.outer(get_defect_margins(outputs), thresholds)
    defective_pct, healthy_pct = (
        100 * is_rejected[true_labels == label].sum(axis=0) / max((true_labels == label).sum(), 1) for label in (1, 0)
    )
    return defective_pct, healthy_pct


def is_serious(tuber: MultiViewTuber, area_thresholds: Mapping[str, float]) -> bool:
    """Return whether the defect's true area fraction exceeds its entry in `area_thresholds` in any view of `tuber`."""
    if tuber.defect not in area_thresholds:
        return False
    map_index = MAPS.index(tuber.defect)
    max_area_fraction = max(crop.maps[..., map_index].sum() / crop.maps[..., 0].sum() for crop in tuber.crops)
    return bool(max_area_fraction > area_thresholds[tuber.defect])


def compute_paper_metrics(
    model: Model, inspector: Inspector, tubers: Sequence[MultiViewTuber], baseline: PatchBaseline | None
) -> dict[str, Any]:
    """Return tuber-level precision and recall over the paper's eight classes, and patch errors on defective crops.

    If `baseline` is given, it replaces the inspector's defect maps. `inspector` is the first stage in both cases.
    """
    counts = Counter[tuple[str, str]]()
    baseline_times_s = []
    for tuber in tubers:
        outputs = [inspector.inspect_crop(crop.image) for crop in tuber.crops]
        predicted_classes = _predict_classes(model, [output for output in outputs if output], baseline)
        true_class = _format_class_name(tuber.defect, serious=is_serious(tuber, inspector.spec.serious_above))
        counts[true_class, "true"] += 1
        for class_name in predicted_classes or {_format_class_name(labels.NORMAL, serious=False)}:
            counts[class_name, "predicted"] += 1
            counts[class_name, "correct"] += class_name == true_class

        for crop, output in zip(tuber.crops, outputs, strict=True):
            if tuber.defect in SEVERITY_DEFECTS and output and crop.labels[LABELS.index(tuber.defect)] == 1:
                map_index = MAPS.index(tuber.defect)
                started_s = time.process_time()
                if baseline:
                    is_flagged = baseline.score_patches(tuber.defect, crop.image, output.maps[..., 0]) > 0
                    baseline_times_s.append(time.process_time() - started_s)
                else:
                    is_flagged = patch_features.find_defective_patches(output.maps[..., map_index])
                is_skin = patch_features.find_skin_patches(crop.maps[..., 0])
                is_defective = patch_features.find_defective_patches(crop.maps[..., map_index])
                for patch_class, mask in (("healthy", is_skin & ~is_defective), ("defective", is_skin & is_defective)):
                    counts[tuber.defect, patch_class] += int(mask.sum())
                    counts[tuber.defect, f"{patch_class} flagged"] += int(is_flagged[mask].sum())
    metrics = _summarize_counts(counts)
    if baseline_times_s:
        metrics["extra_ms_per_face"] = round(1000 * float(np.mean(baseline_times_s)), 1)
    return metrics


def _predict_classes(model: Model, outputs: list[InspectorOutput], baseline: PatchBaseline | None) -> set[str]:
    """Return the sorter's rejection reasons for `outputs` under the default recipe, with no detector contribution."""
    inspections = [
        Inspection(
            output=output,
            detector_margin=output.defect_margin,
            contour_mm=output.contour_px,
            length_mm=0,
            width_mm=0,
            solidity=1,
        )
        for output in outputs
    ]
    neutral_summary = DetectionSummary(
        observation_count=1,
        mean_score=1,
        last_margin=0,
        mean_margin=0,
        max_margin=0,
        probabilities=np.zeros(0),
        length_mm=0,
        width_mm=0,
        overlap_fraction=0,
    )
    evidence = build_evidence(neutral_summary, inspections, model, is_rotating=True)
    predicted_classes = set()
    for defect in Recipe("default").grade_evidence(evidence).reasons:
        is_serious_defect = defect in evidence.serious_defects
        if baseline and defect in SEVERITY_DEFECTS:
            defect_index = LABELS.index(defect) - 1
            top_output = max(outputs, key=lambda output: output.probabilities[defect_index])
            other_positives = (
                output for output in outputs if output is not top_output and output.probabilities[defect_index] > 0.5
            )
            max_extent = max(
                baseline.measure_extent(defect, output.crop, output.maps[..., 0])
                for output in (top_output, *other_positives)
            )
            is_serious_defect = baseline.is_serious(defect, max_extent)
        predicted_classes.add(_format_class_name(defect, serious=is_serious_defect))
    return predicted_classes


def _format_class_name(defect: str, *, serious: bool) -> str:
    if defect in SEVERITY_DEFECTS:
        return f"{defect}, {'serious' if serious else 'light'}"
    return "healthy" if defect == labels.NORMAL else defect


def _summarize_counts(counts: Counter[tuple[str, str]]) -> dict[str, Any]:
    def compute_percentage(name: str, numerator_key: str, denominator_key: str) -> float:
        return round(100 * counts[name, numerator_key] / max(counts[name, denominator_key], 1), 1)

    class_metrics = {
        class_name: {
            "tubers": tuber_count,
            "precision": compute_percentage(class_name, "correct", "predicted"),
            "recall": compute_percentage(class_name, "correct", "true"),
        }
        for (class_name, counter_key), tuber_count in sorted(counts.items())
        if counter_key == "true"
    }
    macro_averages = {
        key: round(float(np.mean([metrics[key] for metrics in class_metrics.values()])), 1)
        for key in ("precision", "recall")
    }
    patch_error_rates = {
        defect: {
            "false_alarms_pct": compute_percentage(defect, "healthy flagged", "healthy"),
            "misses_pct": round(100 - compute_percentage(defect, "defective flagged", "defective"), 1),
        }
        for defect in SEVERITY_DEFECTS
    }
    return macro_averages | {"classes": class_metrics, "patches": patch_error_rates}
