"""Decode the output tensors of a YOLOv3 into one box per object."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.inference.boxes import compute_iou
from spudsort.inference.litert import QuantizedTensor
from spudsort.inference.manifest import DecodingSpec

NMS_IOU_THRESHOLD = 0.5
MERGE_IOU_THRESHOLD = 0.65
MAX_CANDIDATE_COUNT = 4000  # ten times the count for a full belt; bounds the decoding time for any image


@dataclass(frozen=True, slots=True)
class Detections:
    """Each array has one row per detection."""

    boxes: Array  # x0, y0, x1, y1, measured from the outer corner of the image's first pixel
    scores: Array  # objectness: the probability that the box contains an object
    probabilities: Array  # of each class, given that the box contains an object

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: Array) -> "Detections":
        return Detections(self.boxes[rows], self.scores[rows], self.probabilities[rows])


def decode_heads(tensors: Sequence[QuantizedTensor], decoding: DecodingSpec, min_score: float) -> Detections:
    """Decode one of `tensors` per head of `decoding`, and apply non-maximum suppression.

    Only the anchors with an objectness over `min_score` are dequantized, which is a few per thousand.
    """
    min_logit = np.log(min_score / (1 - min_score))
    head_logits = []
    cells = []
    anchors_px = []
    strides_px = []
    for tensor, head in zip(tensors, decoding.heads, strict=True):
        values = tensor.values.reshape(*tensor.values.shape[:2], len(head.anchors_px), -1)
        quantized_threshold = np.float32(min_logit / tensor.scale + tensor.zero_point)
        rows, columns, anchor_indices = np.nonzero(values[..., 4] > quantized_threshold)
        head_logits.append(
            (values[rows, columns, anchor_indices].astype(np.float32) - tensor.zero_point) * tensor.scale
        )
        cells.append(np.c_[columns, rows])
        anchors_px.append(np.array(head.anchors_px)[anchor_indices])
        strides_px.append(np.full((len(rows), 1), head.stride_px))
    logits = np.concatenate(head_logits).clip(-30, 30)
    cell_offsets = decoding.centre_scale * (_apply_sigmoid(logits[:, :2]) - 0.5)
    centres_px = (np.concatenate(cells) + 0.5 + cell_offsets) * np.concatenate(strides_px)
    half_sizes_px = np.concatenate(anchors_px) * np.exp(decoding.size_scale * logits[:, 2:4]) / 2
    boxes = np.hstack([centres_px - half_sizes_px, centres_px + half_sizes_px])
    probabilities = _compute_class_probabilities(logits[:, 5:], decoding)
    return apply_weighted_nms(Detections(boxes, _apply_sigmoid(logits[:, 4]), probabilities))


def _compute_class_probabilities(logits: Array, decoding: DecodingSpec) -> Array:
    """Logistic outputs are normalized only if their sum exceeds 1, so that a high "normal" masks no defect."""
    is_softmax = decoding.class_output == "softmax"
    weights = np.exp(logits) if is_softmax else _apply_sigmoid(logits)
    return weights / np.maximum(weights.sum(axis=1, keepdims=True), 0 if is_softmax else 1)


def apply_weighted_nms(candidates: Detections) -> Detections:
    """Apply class-agnostic non-maximum suppression to `candidates`.

    Each remaining box and its class probabilities become the mean of the candidates that overlap it by more than
    `MERGE_IOU_THRESHOLD`, weighted by their squared scores.
    """
    if not len(candidates):
        return candidates
    candidates = candidates[np.argsort(-candidates.scores, kind="stable")[:MAX_CANDIDATE_COUNT]]
    boxes = candidates.boxes
    boxes_xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    indices = np.ravel(cv2.dnn.NMSBoxes(boxes_xywh.tolist(), candidates.scores.tolist(), 0, NMS_IOU_THRESHOLD))
    weights = (compute_iou(boxes[indices], boxes) > MERGE_IOU_THRESHOLD) * candidates.scores**2
    weights[np.arange(len(indices)), indices] = candidates.scores[indices] ** 2  # an empty box has IoU 0 with itself
    weights /= weights.sum(axis=1, keepdims=True)
    return Detections(weights @ boxes, candidates.scores[indices], weights @ candidates.probabilities)


def _apply_sigmoid(logits: Array) -> Array:
    return 1 / (1 + np.exp(-logits))
