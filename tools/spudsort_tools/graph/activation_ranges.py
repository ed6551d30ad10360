"""Calibrate each tensor's int8 range.

MobileNetV3's activations have long tails, so a min-max range would leave most quantization levels unused.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from keras import ops

from spudsort.arrays import Array
from spudsort_tools.graph.executor import ActivationRanges, run_float_graph
from spudsort_tools.graph.operations import Graph

SAMPLES_PER_BATCH = 20_000
MAX_LOGIT = 9.0  # beyond ±9, a probability is 0 or 1 to about four decimal places
SIGMOID_RANGE = (0, 255 / 256)  # required by LiteRT
CANDIDATE_RANGE_FRACTIONS = np.geomspace(0.08, 1, 20)


def calibrate_ranges(graph: Graph, batches: Iterable[Array]) -> ActivationRanges:
    """Return the int8 range of each node, measured on `batches` of normalized images. Outputs are treated as logits."""
    rng = np.random.default_rng(0)
    samples = defaultdict(list)
    for images in batches:
        for name, tensor in run_float_graph(graph, images).items():
            samples[name].append(rng.choice(ops.convert_to_numpy(tensor).ravel(), SAMPLES_PER_BATCH))

    ranges = {}
    for node in graph.nodes:
        if node.name in graph.outputs:
            ranges[node.name] = _align_zero_point(-MAX_LOGIT, MAX_LOGIT)
        elif node.operation == "sigmoid":
            ranges[node.name] = SIGMOID_RANGE
        elif math.isfinite(node.clip_max):
            ranges[node.name] = _align_zero_point(node.clip_min, node.clip_max)
        else:
            ranges[node.name] = find_min_error_range(np.concatenate(samples[node.name]), node.clip_min)
    # XNNPACK concatenates and rearranges int8 tensors only if the inputs and the output have the same scale.
    for node in reversed(graph.nodes):
        if node.operation in ("concatenate", "upsample", "pad", "max_pool"):
            ranges |= dict.fromkeys(node.inputs, ranges[node.name])
    return ranges


def find_min_error_range(values: Array, clip_min: float) -> tuple[float, float]:
    """Return the range with the smallest squared clipping and rounding error. A finite `clip_min` fixes its minimum."""
    minima = np.array([clip_min]) if math.isfinite(clip_min) else min(values.min(), 0) * CANDIDATE_RANGE_FRACTIONS
    maxima = max(values.max(), 1e-3) * CANDIDATE_RANGE_FRACTIONS
    lower_clipping_errors = np.array([np.mean(np.minimum(values - minimum, 0) ** 2) for minimum in minima])
    upper_clipping_errors = np.array([np.mean(np.maximum(values - maximum, 0) ** 2) for maximum in maxima])
    rounding_errors = ((maxima - minima[:, None]) / 255) ** 2 / 12
    total_errors = lower_clipping_errors[:, None] + upper_clipping_errors + rounding_errors
    minimum_index, maximum_index = np.unravel_index(total_errors.argmin(), total_errors.shape)
    return _align_zero_point(float(minima[minimum_index]), float(maxima[maximum_index]))


def _align_zero_point(range_min: float, range_max: float) -> tuple[float, float]:
    """Shift the range down until 0 is exactly one of its 256 levels, as int8 quantization requires."""
    step_size = (range_max - range_min) / 255
    aligned_min = -step_size * math.ceil(-range_min / step_size)
    return aligned_min, aligned_min + 255 * step_size
