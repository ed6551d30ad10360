"""Assign a scene's ground-truth boxes to the anchors of each grid cell."""

from functools import cache

import numpy as np

from spudsort.arrays import Array
from spudsort.inference.boxes import compute_iou
from spudsort.inference.manifest import DecodingSpec
from spudsort_tools.synthesis.scenes import OCCLUDED, Scene

MIN_SHAPE_IOU = 0.5  # between a box and an anchor with their centres aligned
MAX_CENTRE_DISTANCE_CELLS = 1.0  # L1 distance between a box's centre and the centre of a cell assigned to it
IGNORE_IOU_THRESHOLD = 0.4  # an unassigned anchor that overlaps a box by more than this gets no objectness loss

# Anchor labels in addition to the labels of a `Scene`.
BACKGROUND = -4
IGNORED = -3
TARGET_COLUMN_COUNT = 7


@cache
def build_anchor_grid(image_size_px: int, decoding: DecodingSpec) -> Array:
    """Return one row per anchor (centre x, centre y, width, height, stride), in the order of the flattened heads."""
    rows = []
    for head in decoding.heads:
        centres_px = np.arange(head.stride_px / 2, image_size_px, head.stride_px)
        rows += [(x, y, *anchor, head.stride_px) for y in centres_px for x in centres_px for anchor in head.anchors_px]
    return np.array(rows, np.float32)


def assign_targets(scene: Scene, decoding: DecodingSpec) -> Array:
    """Return one row per anchor: target box, label (a class, UNGRADED, IGNORED or BACKGROUND) and anchor size.

    Lengths are in cells, relative to the centre of the anchor's cell, so that the loss is independent of image size.
    """
    grid = build_anchor_grid(len(scene.image), decoding)
    targets = np.tile(np.array([0, 0, 1, 1, BACKGROUND, 0, 0], np.float32), (len(grid), 1))
    targets[:, 5:] = grid[:, 2:4] / grid[:, 4:]
    if not len(scene.boxes):
        return targets
    x, y, width, height, stride = grid.T.copy()
    anchor_boxes = np.stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2]).T
    targets[compute_iou(scene.boxes, anchor_boxes).max(axis=0) > IGNORE_IOU_THRESHOLD, 4] = IGNORED

    x0, y0, x1, y1 = scene.boxes.T[..., None]
    intersection = np.minimum(x1 - x0, width) * np.minimum(y1 - y0, height)
    shape_iou = intersection / ((x1 - x0) * (y1 - y0) + width * height - intersection)
    distance_cells = (np.abs((x0 + x1) / 2 - x) + np.abs((y0 + y1) / 2 - y)) / stride
    shape_matches = shape_iou >= np.minimum(shape_iou.max(axis=1, keepdims=True), MIN_SHAPE_IOU)
    is_candidate = shape_matches & (distance_cells <= MAX_CENTRE_DISTANCE_CELLS)
    match_scores = np.where(is_candidate, shape_iou + 2 - distance_cells, 0)
    match_scores[scene.labels == OCCLUDED] *= 0.01

    anchor_indices = np.flatnonzero(match_scores.max(axis=0))
    box_indices = match_scores[:, anchor_indices].argmax(axis=0)
    labels = np.where(scene.labels == OCCLUDED, IGNORED, scene.labels)
    relative_boxes_px = scene.boxes[box_indices] - np.tile(grid[anchor_indices, :2], 2)
    targets[anchor_indices, :4] = relative_boxes_px / grid[anchor_indices, 4:]
    targets[anchor_indices, 4] = labels[box_indices]
    return targets
