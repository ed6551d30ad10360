"""Compute average precision with the COCO evaluator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from spudsort.arrays import Array
from spudsort.inference.yolo_decoder import Detections
from spudsort_tools.evaluation.evaluation_set import GroundTruth

MIN_EVALUATION_SCORE = 0.05
MIN_CLASS_PROBABILITY = 0.01


@dataclass(frozen=True, slots=True)
class Accuracy:
    """Precision curves and average precision in percent, for the classes that have ground-truth boxes."""

    precision: dict[str, Array]  # by class: 10 IoU thresholds from 0.5 to 0.95 × 101 recall levels

    @property
    def ap50(self) -> dict[str, float]:
        return {name: float(curves[0].mean()) for name, curves in self.precision.items()}

    @property
    def map50(self) -> float:
        return float(np.mean([*self.ap50.values()] or 0))

    @property
    def map50_95(self) -> float:
        return float(np.mean([*self.precision.values()] or 0))

    def to_metrics(self) -> dict[str, Any]:
        return {
            "map50": round(self.map50, 2),
            "map50_95": round(self.map50_95, 2),
            "ap50": {name: round(ap, 2) for name, ap in self.ap50.items()},
            "ap50_95": {name: round(float(curves.mean()), 2) for name, curves in self.precision.items()},
        }


def compute_average_precision(
    detections_per_image: Sequence[Detections], ground_truths: Sequence[GroundTruth], classes: Sequence[str]
) -> Accuracy:
    """Evaluate `detections_per_image` against `ground_truths`, whose labels index `classes`.

    As is standard for YOLO, each box is ranked in every class, by its score times that class's probability.
    """
    annotations = []
    predictions = []
    for image_id, (ground_truth, detections) in enumerate(zip(ground_truths, detections_per_image, strict=True)):
        for box, label, is_ignored in zip(
            ground_truth.boxes, ground_truth.labels.tolist(), ground_truth.ignored.tolist(), strict=True
        ):
            class_indices = [label] if label >= 0 else range(len(classes))
            annotations += [
                _make_coco_record(image_id, box, index) | {"iscrowd": int(is_ignored)} for index in class_indices
            ]
        for box, score, probabilities in zip(
            detections.boxes, detections.scores, detections.probabilities, strict=True
        ):
            class_indices = np.flatnonzero(probabilities >= MIN_CLASS_PROBABILITY).tolist()
            predictions += [
                _make_coco_record(image_id, box, index) | {"score": float(score * probabilities[index])}
                for index in class_indices
            ]
    present_labels = sorted(
        {label for ground_truth in ground_truths for label in ground_truth.labels[~ground_truth.ignored].tolist()}
    )
    if not predictions or not present_labels:
        return Accuracy({classes[label]: np.zeros((10, 101)) for label in present_labels})

    coco = COCO(
        {
            "images": [{"id": image_id} for image_id in range(len(ground_truths))],
            "categories": [{"id": index, "name": name} for index, name in enumerate(classes)],
            "annotations": [record | {"id": index + 1} for index, record in enumerate(annotations)],
        }
    )
    evaluator = COCOeval_faster(coco, coco.loadRes(predictions), "bbox", print_function=lambda *_: None)
    evaluator.evaluate()
    evaluator.accumulate()
    return Accuracy({classes[label]: 100 * evaluator.eval["precision"][:, :, label, 0, -1] for label in present_labels})


def _make_coco_record(image_id: int, box: Array, label: int) -> dict[str, object]:
    x, y, width, height = np.r_[box[:2], box[2:] - box[:2]].tolist()
    return {"image_id": image_id, "category_id": label, "bbox": [x, y, width, height], "area": width * height}
