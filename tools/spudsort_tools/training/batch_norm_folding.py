"""Train a network with batch norm folded into its convolutions, which is twice as fast on a CPU.

Batch norm only sets each layer's initial scale. The Muon optimizer then makes every update a fixed fraction of that
scale, which stabilizes training as batch norm would. This suits networks that use only ReLU: the Darknet backbones.
"""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras import layers, ops

from spudsort.arrays import Array
from spudsort_tools.graph.executor import run_node
from spudsort_tools.graph.operations import INPUT_NAME, GraphNode, convert_keras_model
from spudsort_tools.networks.mobilenet import Tensor

MIN_HEAD_KERNEL_SCALE = 0.3
ADAM_LEARNING_RATE_RATIO = 0.3  # for biases and depthwise kernels, which are not matrices


def make_muon_optimizer() -> keras.Optimizer:
    return keras.optimizers.Muon(
        weight_decay=0.04,
        adam_weight_decay=0,
        adam_lr_ratio=ADAM_LEARNING_RATE_RATIO,
        momentum=0.9,
        ns_steps=4,
        rms_rate=1,
        global_clipnorm=10,
    )


class FoldedNetwork(keras.Layer):
    """A trainable copy of `network` with batch norm folded. All layers except the heads compute in `dtype`."""

    def __init__(self, network: keras.Model, dtype: str) -> None:
        super().__init__()
        self.graph = convert_keras_model(network)
        self._hidden_dtype = dtype
        conv_nodes = [node for node in self.graph.nodes if node.weights]
        self._kernel_scales = {node.name: _compute_kernel_scale(node) for node in conv_nodes}
        self.kernels = {
            node.name: keras.Variable(_reshape_kernel_to_matrix(node) / self._kernel_scales[node.name])
            for node in conv_nodes
        }
        self.biases = {node.name: keras.Variable(node.weights[1], dtype="float32") for node in conv_nodes}
        self.built = True

    def call(self, images: Tensor) -> list[Tensor]:
        tensors = {INPUT_NAME: images}
        for node in self.graph.nodes:
            dtype = "float32" if node.name.startswith("head") else self._hidden_dtype
            weights = [ops.cast(weight, dtype) for weight in self.get_node_weights(node)] if node.weights else []
            tensors[node.name] = run_node(node, [ops.cast(tensors[name], dtype) for name in node.inputs], weights)
        return [tensors[name] for name in self.graph.outputs]

    def get_node_weights(self, node: GraphNode) -> tuple[Tensor, Tensor]:
        """Return the current kernel and bias of `node`, in their original shape and scale."""
        kernel = ops.reshape(self.kernels[node.name] * self._kernel_scales[node.name], node.weights[0].shape)
        return kernel, ops.convert_to_tensor(self.biases[node.name])


class BatchNormUnfolder:
    """Writes folded weights back to `network`, with valid batch norm statistics so that it can be trained again."""

    def __init__(self, network: keras.Model) -> None:
        self._network = network
        self._batch_norms = {
            layer.name: layer for layer in network.layers if isinstance(layer, layers.BatchNormalization)
        }
        moments = {name: ops.moments(batch_norm.input, (0, 1, 2)) for name, batch_norm in self._batch_norms.items()}
        self._moments_model = keras.Model(network.input, moments)

    def write_weights(self, folded_network: FoldedNetwork, images: Array) -> None:
        """Copy the weights of `folded_network`, and measure the batch norm statistics on normalized `images`."""
        biases = {}
        for node in (node for node in folded_network.graph.nodes if node.weights):
            kernel, bias = map(ops.convert_to_numpy, folded_network.get_node_weights(node))
            has_batch_norm = f"{node.name}_bn" in self._batch_norms
            self._network.get_layer(node.name).set_weights([kernel] if has_batch_norm else [kernel, bias])
            if has_batch_norm:
                biases[f"{node.name}_bn"] = bias
        self._set_batch_norm_weights(biases, {name: (0 * bias, 0 * bias + 1) for name, bias in biases.items()})
        self._set_batch_norm_weights(biases, self._moments_model.predict_on_batch(images))

    def _set_batch_norm_weights(self, biases: Mapping[str, Array], moments: Mapping[str, Sequence[Array]]) -> None:
        """Set gamma and beta to cancel the normalization by `moments`, so that each layer only adds its bias."""
        for name, batch_norm in self._batch_norms.items():
            mean = moments[name][0]
            variance = np.maximum(moments[name][1], 0)
            batch_norm.set_weights([np.sqrt(variance + batch_norm.epsilon), biases[name] + mean, mean, variance])


def _compute_kernel_scale(node: GraphNode) -> float:
    """Return the kernel's RMS. Heads have a minimum, because their small initial weights would slow their updates."""
    kernel = node.weights[0]
    return max(float(np.sqrt(np.mean(kernel**2))), MIN_HEAD_KERNEL_SCALE * node.name.startswith("head"), 1e-6)


def _reshape_kernel_to_matrix(node: GraphNode) -> Array:
    kernel = node.weights[0]
    return kernel.reshape(-1, kernel.shape[-1]) if node.operation == "conv" else kernel
