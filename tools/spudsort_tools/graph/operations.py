"""Convert a Keras network to a graph of the primitive operations that XNNPACK runs in int8.

Batch norm is folded into its convolution. XNNPACK has no int8 h-swish or hard sigmoid, but an int8 tensor saturates at
the limits of its range, which provides a clamp at no cost:

    hard_sigmoid(x) = clamp(x/6 + ½, 0, 1)
    h-swish(x)      = u × clamp(u + 3/√6, 0, √6),  where u = x/√6

The scaling of x is folded into the kernel that produces x, so no other layer changes.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

import keras
import numpy as np
from keras import layers

from spudsort.arrays import Array
from spudsort_tools.networks.yolo import NearestUpsample

Operation = Literal[
    "conv",
    "depthwise",
    "shift",
    "scale",
    "add",
    "multiply",
    "mean",
    "concatenate",
    "upsample",
    "pad",
    "max_pool",
    "leaky_relu",
    "sigmoid",
]

INPUT_NAME = "image"
SQRT_6 = math.sqrt(6)
SWISH_SHIFT = 3 / SQRT_6
_WEIGHTLESS_OPERATIONS: dict[type, Operation] = {
    layers.Add: "add",
    layers.Multiply: "multiply",
    layers.GlobalAveragePooling2D: "mean",
    layers.Concatenate: "concatenate",
    NearestUpsample: "upsample",
}


@dataclass(frozen=True, slots=True)
class GraphNode:
    """One operation. `inputs` holds the names of earlier nodes, or INPUT_NAME."""

    name: str
    operation: Operation
    inputs: tuple[str, ...]
    weights: tuple[Array, ...] = ()  # kernel and bias
    stride: int = 1
    channel_factors: Array | None = None  # for "scale"
    clip_min: float = -math.inf  # lower outputs may be clipped to this value; if it is 0 (a ReLU), they must be
    clip_max: float = math.inf  # higher outputs are clipped; if finite, this is the maximum of the int8 range
    # Only external models use the remaining fields.
    padding: str = "same"
    pad_widths: tuple[tuple[int, int], ...] = ()  # for "pad": (top, bottom), (left, right)
    pool_size: int = 1  # for "max_pool"
    negative_slope: float = 0  # for "leaky_relu"


@dataclass(frozen=True, slots=True)
class Graph:
    """`nodes` in execution order, and the names of the nodes that are the `outputs`."""

    nodes: tuple[GraphNode, ...]
    outputs: tuple[str, ...]


def convert_keras_model(model: keras.Model) -> Graph:
    """Return a graph equivalent to `model`, with batch norm and activations folded into the convolutions."""
    nodes: dict[str, GraphNode] = {}
    producer_names = {id(model.inputs[0]): INPUT_NAME}
    for layer in model.layers[1:]:
        inputs = tuple(producer_names[id(tensor)] for tensor in keras.tree.flatten(layer.input))
        name = layer.name
        if isinstance(layer, layers.Conv2D | layers.DepthwiseConv2D):
            kernel, *optional_bias = layer.get_weights()
            bias = optional_bias[0] if optional_bias else np.zeros(layer.output.shape[-1], np.float32)
            operation: Operation = "conv" if isinstance(layer, layers.Conv2D) else "depthwise"
            nodes[name] = GraphNode(
                name=name, operation=operation, inputs=inputs, weights=(kernel, bias), stride=layer.strides[0]
            )
            name = apply_activation(nodes, name, layer.activation.__name__)
        elif isinstance(layer, layers.BatchNormalization):
            gamma, beta, mean, variance = layer.get_weights()
            gain = gamma / np.sqrt(variance + layer.epsilon)
            name = inputs[0]
            nodes[name] = rescale_node(nodes[name], gain, beta - gain * mean)
        elif isinstance(layer, layers.Activation):
            name = apply_activation(nodes, inputs[0], layer.activation.__name__)
        else:
            nodes[name] = GraphNode(name, _WEIGHTLESS_OPERATIONS[type(layer)], inputs)
        producer_names[id(layer.output)] = name
    return Graph(tuple(nodes.values()), tuple(producer_names[id(tensor)] for tensor in model.outputs))


def rescale_node(node: GraphNode, gain: Array | float, offset: Array | float = 0) -> GraphNode:
    """Return a copy of the convolution `node` whose output is multiplied by `gain` and shifted by `offset`."""
    kernel, bias = node.weights
    kernel_gain = np.reshape(gain, (-1, 1) if node.operation == "depthwise" else -1).astype(np.float32)
    return replace(node, weights=(kernel * kernel_gain, bias * gain + offset))


def apply_activation(nodes: dict[str, GraphNode], name: str, activation: str) -> str:
    """Apply `activation` to the convolution `nodes[name]`, in place. Return the name of the node with the result."""
    if activation == "relu":
        nodes[name] = replace(nodes[name], clip_min=0)
    elif activation == "relu6":
        nodes[name] = replace(nodes[name], clip_min=0, clip_max=6)
    elif activation == "hard_sigmoid":
        nodes[name] = replace(rescale_node(nodes[name], 1 / 6, 0.5), clip_min=0, clip_max=1)
    elif activation == "hard_silu":
        nodes[name] = replace(rescale_node(nodes[name], 1 / SQRT_6), clip_min=-SWISH_SHIFT)
        gate_name = f"{name}_gate"
        product_name = f"{name}_swish"
        nodes[gate_name] = GraphNode(name=gate_name, operation="shift", inputs=(name,), clip_min=0, clip_max=SQRT_6)
        nodes[product_name] = GraphNode(product_name, "multiply", (name, gate_name))
        return product_name
    elif activation != "linear":
        raise ValueError(f"{name}: the activation {activation} is not supported in int8")
    return name
