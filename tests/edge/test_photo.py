"""Confirmation of borderline detections in a photo."""

from pathlib import Path

import numpy as np
import pytest

from spudsort.grading.photo import _detect_and_confirm
from spudsort.inference.model_files import read_model_bundle
from spudsort.inference.yolo_decoder import Detections


class WhitePatchDetector:
    """Detects the white patch, with `upper_score` in the upper half of the image and `lower_score` in the lower."""

    def __init__(self, upper_score, lower_score):
        self.spec = read_model_bundle(Path("mobilenetv3-slim")).spec
        self._scores = (upper_score, lower_score)

    def detect_objects(self, image):
        rows, columns = np.nonzero(image[..., 0] == 255)
        box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        score = self._scores[int(rows.mean() > len(image) / 2)]
        return Detections(np.array([box], float), np.array([score]), np.ones((1, 1)))


@pytest.mark.parametrize(
    ("upright_score", "rotated_score", "expected_count"), [(0.9, 0.3, 1), (0.6, 0.6, 1), (0.6, 0.3, 0), (0.3, 0.9, 0)]
)
def test_borderline_box_requires_confirmation_in_the_rotated_photo(upright_score, rotated_score, expected_count):
    photo = np.zeros((200, 300, 3), np.uint8)
    photo[20:60, 30:100] = 255
    detections = _detect_and_confirm(photo, 300, WhitePatchDetector(upright_score, rotated_score))
    assert detections.boxes.tolist() == [[30, 20, 100, 60]] * expected_count
