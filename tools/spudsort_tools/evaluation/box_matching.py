"""Match detections to ground-truth boxes one-to-one, and count the results."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spudsort.arrays import Array
from spudsort.grading.detection_summary import compute_defect_margin
from spudsort.inference.boxes import compute_areas, compute_intersection_areas, compute_iou
from spudsort.inference.detector import DEFAULT_MIN_SCORE
from spudsort.inference.manifest import DetectorSpec
from spudsort.inference.yolo_decoder import Detections
from spudsort_tools.evaluation.evaluation_set import GroundTruth

MIN_MATCH_IOU = 0.5
BACKGROUND_LABEL = -1


@dataclass(frozen=True, slots=True)
class BoxMatch:
    box: Array
    label: int  # BACKGROUND_LABEL for a false positive
    probabilities: Array | None  # None for a missed box
    score: float

    @property
    def predicted_label(self) -> int:
        return BACKGROUND_LABEL if self.probabilities is None else int(self.probabilities.argmax())


def match_boxes(detections: Detections, ground_truth: GroundTruth) -> list[BoxMatch]:
    """Return one match per ground-truth box, in order, and then one per false positive. Matching is class-agnostic."""
    detections = detections[np.argsort(-detections.scores, kind="stable")]
    detections = detections[detections.scores >= DEFAULT_MIN_SCORE]
    boxes = ground_truth.boxes[~ground_truth.ignored]
    labels = ground_truth.labels[~ground_truth.ignored].tolist()
    matches = [
        BoxMatch(box=box, label=label, probabilities=None, score=0) for box, label in zip(boxes, labels, strict=True)
    ]
    iou_matrix = compute_iou(detections.boxes, boxes)
    ignored_boxes = ground_truth.boxes[ground_truth.ignored]
    ignored_areas = compute_intersection_areas(detections.boxes, ignored_boxes).max(axis=1, initial=0)
    is_ignored = ignored_areas >= MIN_MATCH_IOU * compute_areas(detections.boxes)
    for index, (ious, probabilities, score) in enumerate(
        zip(iou_matrix, detections.probabilities, detections.scores.tolist(), strict=True)
    ):
        if ious.max(initial=0) >= MIN_MATCH_IOU:
            best_index = int(ious.argmax())
            matches[best_index] = BoxMatch(
                box=boxes[best_index], label=labels[best_index], probabilities=probabilities, score=score
            )
            iou_matrix[:, best_index] = 0
        elif not is_ignored[index]:
            matches.append(
                BoxMatch(box=detections.boxes[index], label=BACKGROUND_LABEL, probabilities=probabilities, score=score)
            )
    return matches


def compute_confusion_matrix(matches: Sequence[BoxMatch], class_count: int) -> Array:
    """Count `matches` by true label (rows) and predicted label (columns). The last row and column are background."""
    matrix = np.zeros((class_count + 1, class_count + 1), int)
    for match in matches:
        matrix[match.label, match.predicted_label] += 1
    return matrix


def compute_ejection_decisions(
    detections_per_image: Sequence[Detections], ground_truths: Sequence[GroundTruth], spec: DetectorSpec
) -> Array:
    """Return whether each ground-truth box would be ejected under `spec`. A missed box is not ejected."""
    matches = (match for pair in zip(detections_per_image, ground_truths, strict=True) for match in match_boxes(*pair))
    return np.array(
        [
            match.probabilities is not None and compute_defect_margin(match.probabilities, spec) > 0
            for match in matches
            if match.label != BACKGROUND_LABEL
        ]
    )
