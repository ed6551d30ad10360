"""YOLO decoding, non-maximum suppression and the validation of model directories."""

import hashlib
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spudsort.errors import InputError
from spudsort.inference.boxes import compute_iou
from spudsort.inference.detector import LiteRtDetector
from spudsort.inference.litert import QuantizedTensor
from spudsort.inference.manifest import DecodingSpec, YoloHeadSpec
from spudsort.inference.model_files import DEFAULT_MODEL_DIRECTORY, read_model_bundle
from spudsort.inference.yolo_decoder import Detections, apply_weighted_nms, decode_heads


@pytest.mark.parametrize("shape", [(64, 64), (640, 480), (416, 416)])
def test_xnnpack_runs_the_default_detector_as_one_partition(detector, shape):
    assert len(detector.detect_objects(np.zeros((*shape, 3), np.uint8))) == 0
    assert detector.get_xnnpack_coverage() == (1, [])


def test_quantized_head_is_decoded_with_the_yolov3_formulas():
    values = np.full((2, 3, 7), -100, np.int8)
    values[1, 2] = [10, 10, 17, 10, 50, 10, 30]
    decoding = DecodingSpec(heads=[YoloHeadSpec(stride_px=32, anchors_px=[(40, 20)])], centre_scale=1, size_scale=1)
    detections = decode_heads([QuantizedTensor(values, 0.1, 10)], decoding, 0.25)
    half_width_px = 20 * np.exp(0.7)
    assert detections.boxes.ravel() == pytest.approx([80 - half_width_px, 38, 80 + half_width_px, 58], abs=1e-4)
    assert detections.scores == pytest.approx([0.982], abs=1e-3)
    assert detections.probabilities.ravel() == pytest.approx([0.119, 0.881], abs=1e-3)


def test_duplicates_are_suppressed_across_classes_and_touching_tubers_are_not():
    boxes = np.array([[0, 0, 60, 60], [2, 0, 62, 60], [55, 0, 115, 60.0]])
    detections = apply_weighted_nms(Detections(boxes, np.array([0.9, 0.9, 0.5]), np.eye(2)[[0, 1, 0]]))
    assert detections.boxes.tolist() == [[1, 0, 61, 60], [55, 0, 115, 60]]
    assert detections.probabilities.tolist() == [[0.5, 0.5], [1, 0]]


@given(st.lists(st.tuples(*[st.integers(0, 200)] * 2, *[st.integers(10, 80)] * 2), min_size=1, max_size=30))
def test_every_candidate_overlaps_an_output_box(boxes_xywh):
    boxes = np.array([(x, y, x + width, y + height) for x, y, width, height in boxes_xywh], float)
    detections = apply_weighted_nms(Detections(boxes, np.linspace(0.3, 0.9, len(boxes)), np.full((len(boxes), 2), 0.5)))
    assert compute_iou(boxes, detections.boxes).max(axis=1).min() > 0.3
    assert detections.probabilities.sum(axis=1) == pytest.approx(1)


def edit_manifest(directory, top_level_changes=(), **detector_changes):
    manifest = json.loads((directory / "manifest.json").read_text())
    manifest["detector"] |= detector_changes
    (directory / "manifest.json").write_text(json.dumps(manifest | dict(top_level_changes)))


def replace_network(directory, content):
    (directory / "detector.tflite").write_bytes(content)
    edit_manifest(directory, sha256=hashlib.sha256(content).hexdigest())


@pytest.mark.parametrize(
    ("corrupt_model", "expected_message"),
    [
        (lambda directory: (directory / "manifest.json").unlink(), "is not a model directory"),
        (lambda directory: (directory / "manifest.json").write_text("{"), "Invalid JSON"),
        (lambda directory: (directory / "detector.tflite").unlink(), "cannot be read"),
        (lambda directory: (directory / "detector.tflite").write_bytes(b"x"), "corrupt or replaced"),
        (lambda directory: replace_network(directory, b"no flatbuffer"), "is not the int8 detector"),
        (lambda directory: replace_network(directory, b""), "is not the int8 detector"),
        (
            lambda directory: replace_network(directory, (directory / "detector.tflite").read_bytes()[:100_000]),
            "is not the int8 detector",
        ),
        (lambda directory: edit_manifest(directory, classes=["normal", "bad"]), "its outputs have shapes"),
        (lambda directory: edit_manifest(directory, classes=["cat", "dog"]), "one class must be 'normal'"),
        (lambda directory: edit_manifest(directory, file="../detector.tflite"), "detector.file is invalid"),
        (lambda directory: edit_manifest(directory, top_level_changes={"format": 2}), "Upgrade Spudsort"),
    ],
)
def test_corrupt_model_directory_raises_input_error(tmp_path, corrupt_model, expected_message):
    directory = shutil.copytree(DEFAULT_MODEL_DIRECTORY, tmp_path / "model")
    corrupt_model(directory)
    with pytest.raises(InputError, match=expected_message):
        LiteRtDetector(read_model_bundle(directory))
