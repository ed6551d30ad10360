"""Evaluate a model bundle's detector with the sorter's inference code."""

import heapq
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.inference.detector import LiteRtDetector
from spudsort.inference.model_files import ModelBundle
from spudsort_tools.dataset.contact_sheet import draw_box
from spudsort_tools.evaluation.average_precision import MIN_EVALUATION_SCORE, Accuracy, compute_average_precision
from spudsort_tools.evaluation.box_matching import BoxMatch, compute_confusion_matrix, match_boxes
from spudsort_tools.evaluation.evaluation_set import EvaluationSample, EvaluationSet

MAX_ERROR_COUNT = 24
ERROR_CROP_PX = 192
ERROR_CROP_MARGIN = 1.6
ERROR_BOX_BGR = (60, 60, 255)
MISSED_BOX_CONFIDENCE = 0.75  # a missed box has no score, and is ranked as a fairly confident error


@dataclass(frozen=True, slots=True)
class DetectionError:
    """A false positive, missed box or misclassification, with a crop for the report."""

    sample_name: str
    true_class: str
    predicted_class: str
    confidence: float
    crop: Image


@dataclass(frozen=True, slots=True)
class DetectorEvaluation:
    model_name: str
    set_description: str
    classes: tuple[str, ...]
    accuracy: Accuracy
    confusion_matrix: Array
    errors: list[DetectionError]

    def to_metrics(self) -> dict[str, Any]:
        """Return the report's JSON. Rates are in percent, and None where the denominator is 0."""
        matrix = self.confusion_matrix
        correct_counts = np.diag(matrix)[:-1]
        true_counts = matrix[:-1].sum(1)
        predicted_counts = matrix.sum(0)[:-1]
        ap_metrics = self.accuracy.to_metrics()
        class_metrics = {
            name: {
                "boxes": int(true_counts[index]),
                "precision": _compute_percentage(correct_counts[index], predicted_counts[index]),
                "recall": _compute_percentage(correct_counts[index], true_counts[index]),
                "ap50": ap_metrics["ap50"].get(name),
                "ap50_95": ap_metrics["ap50_95"].get(name),
            }
            for index, name in enumerate(self.classes)
        }
        return {
            "model": self.model_name,
            "exam": self.set_description,
            "map50": ap_metrics["map50"],
            "map50_95": ap_metrics["map50_95"],
            "precision": _compute_percentage(correct_counts.sum(), predicted_counts.sum()),
            "recall": _compute_percentage(correct_counts.sum(), true_counts.sum()),
            "false_pct": _compute_percentage(matrix[-1].sum(), predicted_counts.sum()),
            "missed_pct": _compute_percentage(matrix[:, -1].sum(), true_counts.sum()),
            "misnamed_pct": _compute_percentage(matrix[:-1, :-1].sum() - correct_counts.sum(), true_counts.sum()),
            "classes": class_metrics,
            "confusion": matrix.tolist(),
            "pr_curves": {name: curves[0].round(2).tolist() for name, curves in self.accuracy.precision.items()},
            "mistakes": [
                {"image": error.sample_name, "labelled": error.true_class, "called": error.predicted_class}
                for error in self.errors
            ],
        }


def evaluate_detector(bundle: ModelBundle, evaluation_set: EvaluationSet) -> DetectorEvaluation:
    """Run the detector of `bundle` on `evaluation_set`, and collect its metrics and its most confident errors."""
    detector = LiteRtDetector(bundle, min_score=MIN_EVALUATION_SCORE)
    classes = bundle.spec.classes
    detections_per_image = []
    ground_truths = []
    confusion_matrix = compute_confusion_matrix([], len(classes))
    errors: list[DetectionError] = []
    for sample in evaluation_set.iter_samples():
        detections_per_image.append(detector.detect_objects(sample.image))
        ground_truths.append(sample.ground_truth)
        matches = match_boxes(detections_per_image[-1], sample.ground_truth)
        confusion_matrix += compute_confusion_matrix(matches, len(classes))
        incorrect_matches = (match for match in matches if match.predicted_label != match.label)
        errors += [
            _build_detection_error(sample, match, (*classes, "nothing"))
            for match in heapq.nlargest(2, incorrect_matches, key=_get_confidence)
        ]
        errors = heapq.nlargest(MAX_ERROR_COUNT, errors, key=lambda error: error.confidence)
    return DetectorEvaluation(
        model_name=bundle.path.parent.resolve().name,
        set_description=evaluation_set.description,
        classes=classes,
        accuracy=compute_average_precision(detections_per_image, ground_truths, classes),
        confusion_matrix=confusion_matrix,
        errors=errors,
    )


def _get_confidence(match: BoxMatch) -> float:
    return MISSED_BOX_CONFIDENCE if match.probabilities is None else match.score * float(match.probabilities.max())


def _build_detection_error(sample: EvaluationSample, match: BoxMatch, class_names: tuple[str, ...]) -> DetectionError:
    min_corner, max_corner = match.box.reshape(2, 2)
    scale = ERROR_CROP_PX / (ERROR_CROP_MARGIN * max((max_corner - min_corner).max(), 8))
    offset = ERROR_CROP_PX / 2 - scale * (min_corner + max_corner) / 2
    crop = cv2.warpAffine(sample.image, np.c_[scale * np.eye(2), offset], (ERROR_CROP_PX, ERROR_CROP_PX))
    draw_box(crop, scale * match.box + np.tile(offset, 2), ERROR_BOX_BGR)
    return DetectionError(
        sample_name=sample.name,
        true_class=class_names[match.label],
        predicted_class=class_names[match.predicted_label],
        confidence=_get_confidence(match),
        crop=crop,
    )


def _compute_percentage(numerator: int, denominator: int) -> float | None:
    return round(100 * float(numerator / denominator), 2) if denominator else None
