import json

import numpy as np
import pytest

from spudsort.inference.yolo_decoder import Detections
from spudsort_tools.evaluation.average_precision import compute_average_precision
from spudsort_tools.evaluation.box_matching import compute_confusion_matrix, match_boxes
from spudsort_tools.evaluation.evaluation_set import GroundTruth

BOXES = np.float32([[10, 20, 70, 64], [80, 70, 108, 110], [0, 80, 40, 120]])
GROUND_TRUTH = GroundTruth(BOXES, labels=np.array([0, 1, -1]), ignored=np.array([False, False, True]))


@pytest.mark.parametrize(("predicted_labels", "expected_map50"), [([0, 1, 2], 100), ([0, 2, 1], 50)])
def test_map_penalizes_a_wrong_class_and_ignores_an_ungraded_tuber(predicted_labels, expected_map50):
    detections = Detections(BOXES, np.array([0.6, 0.7, 0.9]), np.eye(3)[predicted_labels])
    assert compute_average_precision([detections], [GROUND_TRUTH], "abc").map50 == expected_map50


def test_duplicate_box_is_a_false_positive_and_low_score_box_is_a_miss():
    detections = Detections(BOXES[[0, 0, 1, 2]], np.array([0.6, 0.9, 0.1, 0.9]), np.eye(2)[[0, 1, 1, 0]])
    matrix = compute_confusion_matrix(match_boxes(detections, GROUND_TRUTH), 2)
    assert matrix.tolist() == [[0, 1, 0], [0, 0, 1], [1, 0, 0]]


def test_coco_detections_reproduce_the_published_ap(external_data):
    paths = sorted((external_data / "data/formats/padilla/coco_eval").glob("*/*.json"))
    prediction_document, ground_truth_document = (json.loads(path.read_text()) for path in paths)
    category_ids = [category["id"] for category in ground_truth_document["categories"]]

    def parse_annotations(document, image_id):
        records = [record for record in document["annotations"] if record["image_id"] == image_id]
        boxes = np.reshape([record["bbox"] for record in records], (-1, 2, 2)).cumsum(axis=1).reshape(-1, 4)
        labels = np.array([category_ids.index(record["category_id"]) for record in records], int)
        return boxes, labels, np.array([record.get("score", 0) for record in records])

    ground_truths = []
    detections_per_image = []
    for image_id in sorted(image["id"] for image in ground_truth_document["images"]):
        boxes, labels, _ = parse_annotations(ground_truth_document, image_id)
        ground_truths.append(GroundTruth(boxes, labels, ignored=labels < 0))
        boxes, labels, scores = parse_annotations(prediction_document, image_id)
        detections_per_image.append(Detections(boxes, scores, np.eye(80)[labels]))
    accuracy = compute_average_precision(detections_per_image, ground_truths, list(map(str, category_ids)))
    map75 = np.mean([curves[5] for curves in accuracy.precision.values()])
    assert (accuracy.map50_95, accuracy.map50, map75) == pytest.approx((50.3647, 69.6973, 57.1667), abs=1e-4)
