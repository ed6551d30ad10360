"""Run a graph in keras.ops, in float or with simulated int8 rounding and clipping, for calibration and fine-tuning."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import keras
import numpy as np
from keras import ops

from spudsort_tools.graph.operations import INPUT_NAME, SWISH_SHIFT, Graph, GraphNode
from spudsort_tools.networks.mobilenet import Tensor

ActivationRanges = Mapping[str, tuple[float, float]]
STDS_PER_RANGE = 10  # the approximate width of an activation range, in standard deviations


def run_node(node: GraphNode, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Return the output of `node` before range clipping. ReLU is applied here, as the range may extend below 0."""
    output = _apply_operation(node, inputs, weights)
    return ops.relu(output) if node.clip_min == 0 else output


def _apply_operation(node: GraphNode, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    x = inputs[0]
    match node.operation:
        case "conv":
            return ops.conv(x, weights[0], node.stride, node.padding) + weights[1]
        case "depthwise":
            return ops.depthwise_conv(x, weights[0], node.stride, node.padding) + weights[1]
        case "shift":
            return x + SWISH_SHIFT
        case "scale":
            return x * node.channel_factors
        case "add":
            return x + inputs[1]
        case "multiply":
            return x * inputs[1]
        case "mean":
            return ops.mean(x, (1, 2), keepdims=True)
        case "concatenate":
            return ops.concatenate(inputs, axis=-1)
        case "upsample":
            return ops.repeat(ops.repeat(x, 2, axis=1), 2, axis=2)
        case "pad":
            return ops.pad(x, ((0, 0), *node.pad_widths, (0, 0)))
        case "max_pool":
            return ops.max_pool(x, node.pool_size, node.stride, node.padding)
        case "leaky_relu":
            return ops.leaky_relu(x, node.negative_slope)
        case "sigmoid":
            return ops.sigmoid(x)


def run_float_graph(graph: Graph, images: Tensor) -> dict[str, Tensor]:
    """Run `graph` in float on normalized `images`. Return the input and every node's output, by name."""
    tensors = {INPUT_NAME: images}
    for node in graph.nodes:
        output = run_node(node, [tensors[name] for name in node.inputs], node.weights)
        needs_clipping = node.clip_min not in (0, -math.inf) or node.clip_max < math.inf
        tensors[node.name] = ops.clip(output, node.clip_min, node.clip_max) if needs_clipping else output
    return tensors


class FloatGraphModel(keras.Model):
    """A Keras model that runs `graph` in float and returns its outputs."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self._graph = graph
        self.built = True

    def call(self, images: Tensor) -> list[Tensor]:
        tensors = run_float_graph(self._graph, images)
        return [tensors[name] for name in self._graph.outputs]


def _fake_quantize(x: Tensor, step_size: Tensor) -> Tensor:
    """Round `x` to a multiple of `step_size`, with a straight-through gradient."""
    return x + ops.stop_gradient(ops.round(x / step_size) * step_size - x)


def fake_quantize_kernel(node: GraphNode, kernel: Tensor) -> Tensor:
    """Round `kernel` to symmetric int8 levels, with one scale per output channel of `node`."""
    return _fake_quantize(kernel, ops.max(ops.abs(kernel), _get_reduction_axes(node), keepdims=True) / 127 + 1e-12)


def _get_reduction_axes(node: GraphNode) -> tuple[int, ...]:
    """Return every kernel axis except the one that indexes the output channels."""
    return (0, 1, 2) if node.operation == "conv" else (0, 1, 3)


class FakeQuantModel(keras.Model):
    """A Keras model that runs `graph` with simulated int8 errors in `ranges`, for quantization-aware training."""

    def __init__(self, graph: Graph, ranges: ActivationRanges) -> None:
        super().__init__()
        self._graph = graph
        self._ranges = ranges
        self.weight_deltas = [
            [keras.Variable(0 * weight, dtype="float32") for weight in node.weights] for node in graph.nodes
        ]
        self.built = True

    def call(self, images: Tensor) -> list[Tensor]:
        tensors = {INPUT_NAME: images}
        for node, weights in self._iter_tuned_weights():
            if weights:
                weights = [fake_quantize_kernel(node, weights[0]), weights[1]]
            range_min, range_max = self._ranges[node.name]
            output = run_node(node, [tensors[name] for name in node.inputs], weights)
            tensors[node.name] = _fake_quantize(ops.clip(output, range_min, range_max), (range_max - range_min) / 255)
        return [tensors[name] for name in self._graph.outputs]

    def build_tuned_graph(self) -> Graph:
        """Return a copy of the graph with the trained deltas added to its weights."""
        nodes = (
            replace(node, weights=tuple(map(ops.convert_to_numpy, weights)))
            for node, weights in self._iter_tuned_weights()
        )
        return replace(self._graph, nodes=tuple(nodes))

    def _iter_tuned_weights(self) -> Iterator[tuple[GraphNode, list[Tensor]]]:
        """Scale each delta by its channel's magnitude, because magnitudes vary widely once batch norm is folded."""
        for node, deltas in zip(self._graph.nodes, self.weight_deltas, strict=True):
            scales = []
            if deltas:
                range_min, range_max = self._ranges[node.name]
                kernel_rms = np.sqrt(np.mean(node.weights[0] ** 2, _get_reduction_axes(node), keepdims=True))
                scales = [kernel_rms, (range_max - range_min) / STDS_PER_RANGE]
            weights = [
                delta * scale + weight for weight, scale, delta in zip(node.weights, scales, deltas, strict=True)
            ]
            yield node, weights
