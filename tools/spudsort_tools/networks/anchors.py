"""Fit anchors to a data set's boxes: k-means with k-means++ seeding and the distance 1 − IoU."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from numpy.random import Generator

from spudsort.arrays import Array
from spudsort.files import replace_atomically, translate_write_errors
from spudsort.inference.boxes import compute_iou

ANCHOR_COUNT = 9
MAX_PLOTTED_ANCHOR_COUNT = 12
RESTART_COUNT = 4
ITERATION_COUNT = 30
MAX_BOX_COUNT = 3000


def fit_anchors(sizes_px: Array, anchor_count: int, seed: int) -> tuple[Array, float]:
    """Cluster `sizes_px` (rows of width and height) into `anchor_count` anchors.

    Return the anchor sizes in ascending order of area, and the mean IoU of each box with its nearest anchor.
    """
    rng = np.random.default_rng(seed)
    sizes_px = rng.permutation(np.maximum(sizes_px, 1))[:MAX_BOX_COUNT]
    candidates = [_run_kmeans(sizes_px, anchor_count, rng) for _ in range(RESTART_COUNT)]
    mean_ious = [float(_compute_shape_iou(sizes_px, anchors).max(axis=1).mean()) for anchors in candidates]
    best_anchors = candidates[int(np.argmax(mean_ious))]
    return best_anchors[np.argsort(best_anchors.prod(axis=1))].round(1), max(mean_ious)


def plot_anchor_fit(sizes_px: Array, seed: int, path: Path) -> None:
    """Plot the mean IoU against the anchor count, and save the figure to `path`."""
    anchor_counts = range(1, MAX_PLOTTED_ANCHOR_COUNT + 1)
    figure = Figure((5, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(anchor_counts, [fit_anchors(sizes_px, anchor_count, seed)[1] for anchor_count in anchor_counts], "o-")
    axes.axvline(ANCHOR_COUNT, color="grey", linestyle=":")
    axes.set(xlabel="anchor count", ylabel="mean IoU with the nearest anchor", xticks=anchor_counts)
    with translate_write_errors(path), replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path)


def _run_kmeans(sizes_px: Array, anchor_count: int, rng: Generator) -> Array:
    anchors = rng.choice(sizes_px, 1).astype(float)
    while len(anchors) < anchor_count:
        sampling_weights = (1 - _compute_shape_iou(sizes_px, anchors).max(axis=1).astype(float)) ** 2 + 1e-12
        anchors = np.vstack([anchors, rng.choice(sizes_px, p=sampling_weights / sampling_weights.sum())])
    for _ in range(ITERATION_COUNT):
        nearest_indices = _compute_shape_iou(sizes_px, anchors).argmax(axis=1)
        for index in np.unique(nearest_indices):
            anchors[index] = np.median(sizes_px[nearest_indices == index], axis=0)
    return anchors


def _compute_shape_iou(sizes_px: Array, anchors: Array) -> Array:
    return compute_iou(np.hstack([0 * sizes_px, sizes_px]), np.hstack([0 * anchors, anchors]))
