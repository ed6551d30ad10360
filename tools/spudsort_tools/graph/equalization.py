"""Equalize the magnitudes of a tensor's channels, which share one int8 scale but differ by a factor of over 20.

The next layer amplifies the low-magnitude channels most, so their rounding dominates the network's quantization error.
Equalization does not change the function that the graph computes.
"""

import itertools
from dataclasses import replace

import numpy as np
from keras import ops

from spudsort.arrays import Array
from spudsort_tools.graph.executor import run_float_graph
from spudsort_tools.graph.operations import SWISH_SHIFT, Graph, GraphNode, rescale_node

MAX_RELU_GAIN = 16
MAX_SWISH_GAIN = 32
NEGATIVE_RANGE_FRACTION = 0.4  # the negative range of an h-swish's input, as a fraction of its positive range
HEADROOM_FACTOR = 1.25  # allows for values outside the calibration range


def equalize_swishes(graph: Graph, images: Array, *, first_only: bool = False) -> Graph:
    """Equalize each h-swish that feeds a depthwise convolution, and divide that kernel by the gains.

    With ImageNet weights, some of these channels span less than one quantization step. The gains are measured on
    `images`. `first_only` equalizes only the first h-swish, which matters most; the others together add up to 10% to
    the inference time.
    """
    tensors = run_float_graph(graph, images)
    replacements = {node.name: [node] for node in graph.nodes}
    for gate, swish in itertools.pairwise(graph.nodes):
        consumers = [node for node in graph.nodes if swish.name in node.inputs]
        feeds_depthwise = any(consumer.operation == "depthwise" for consumer in consumers)
        if gate.operation != "shift" or swish.name in graph.outputs or not feeds_depthwise:
            continue
        (producer_name,) = gate.inputs
        gains, clip_min = _compute_swish_gains(ops.convert_to_numpy(tensors[producer_name]))
        replacements[producer_name][0] = replace(rescale_node(replacements[producer_name][0], gains), clip_min=clip_min)
        # The gate needs the unscaled values. A 1×1 depthwise convolution rescales and shifts them in one pass.
        gate_weights = (1 / gains).reshape(1, 1, -1, 1), np.full_like(gains, SWISH_SHIFT)
        replacements[gate.name] = [replace(gate, operation="depthwise", weights=gate_weights)]
        unscaled_swish = GraphNode(
            name=f"{swish.name}_unscaled", operation="scale", inputs=(swish.name,), channel_factors=1 / gains
        )
        for consumer in (replacements[node.name][0] for node in consumers):
            if consumer.weights:
                replacements[consumer.name][0] = _divide_kernel_by_gains(consumer, gains)
            else:  # for example, a skip connection
                inputs = tuple(unscaled_swish.name if name == swish.name else name for name in consumer.inputs)
                replacements[swish.name][1:] = [unscaled_swish]
                replacements[consumer.name][0] = replace(consumer, inputs=inputs)
        if first_only:
            break
    return replace(graph, nodes=tuple(itertools.chain(*replacements.values())))


def _compute_swish_gains(activations: Array) -> tuple[Array, float]:
    """Return the gain of each channel, and the minimum value that the scaled tensor must represent.

    A channel's gate is 0 where its unscaled value is below -SWISH_SHIFT, so lower values may be clipped.
    """
    channel_minima, channel_maxima = np.percentile(activations, [0.01, 99.99], axis=(0, 1, 2))
    negative_range = max(SWISH_SHIFT, NEGATIVE_RANGE_FRACTION * float(channel_maxima.max()))
    max_gains = np.minimum(
        negative_range / np.clip(-HEADROOM_FACTOR * channel_minima, 1e-6, SWISH_SHIFT),
        channel_maxima.max() / np.maximum(HEADROOM_FACTOR * channel_maxima, 1e-6),
    )
    # Each inverse gain is a multiple of 1/255, so that it is exact as an int8 constant.
    return (255 / np.ceil(255 / max_gains.clip(1, MAX_SWISH_GAIN))).astype(np.float32), -negative_range


def _divide_kernel_by_gains(consumer: GraphNode, gains: Array) -> GraphNode:
    return replace(consumer, weights=(consumer.weights[0] / gains[:, None], consumer.weights[1]))


def equalize_relus(graph: Graph, images: Array) -> Graph:
    """Equalize each ReLU that feeds only convolutions, with gains measured on `images`.

    ReLU commutes with a positive gain, so dividing the consumers' kernels by the gains cancels them.
    """
    tensors = run_float_graph(graph, images)
    nodes_by_name = {node.name: node for node in graph.nodes}
    for node in graph.nodes:
        consumers = [candidate for candidate in nodes_by_name.values() if node.name in candidate.inputs]
        is_hidden_relu = (
            node.weights and (node.clip_min, node.clip_max) == (0, np.inf) and node.name not in graph.outputs
        )
        if not (is_hidden_relu and all(consumer.weights for consumer in consumers)):
            continue
        activations = ops.convert_to_numpy(tensors[node.name])[:, ::2, ::2]
        channel_maxima = np.percentile(activations, 99.9, axis=(0, 1, 2)) + 1e-6
        gains = np.minimum(channel_maxima.max() / channel_maxima, MAX_RELU_GAIN).astype(np.float32)
        # A depthwise kernel has one scale per input channel. In other kernels, the gains increase the rounding error.
        gains **= 1 if all(consumer.operation == "depthwise" for consumer in consumers) else 0.5
        nodes_by_name[node.name] = rescale_node(nodes_by_name[node.name], gains)
        for consumer in consumers:
            nodes_by_name[consumer.name] = _divide_kernel_by_gains(consumer, gains)
    return replace(graph, nodes=tuple(nodes_by_name.values()))
