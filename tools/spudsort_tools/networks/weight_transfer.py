"""Initialize a network from the weights of another, which may differ in width, depth or head count."""

import keras
import numpy as np
from keras import layers

from spudsort.arrays import Array

# For each layer of a MobileNet block, the kernel axis that indexes the block's expanded channels.
EXPANDED_CHANNEL_AXES = {
    "conv_pw": 3,
    "bn1": 0,
    "conv_dw": 2,
    "bn2": 0,
    "se_conv_reduce": 2,
    "se_conv_expand": 3,
    "conv_pwl": 2,
}


def transfer_weights(network: keras.Model, source_network: keras.Model, prefixes: tuple[str, ...]) -> None:
    """Copy into `network` each layer of `source_network` whose name starts with one of `prefixes`.

    Where the shapes differ, only the leading channels that exist in both layers are copied.
    """
    source_weights = {
        layer.name: layer.get_weights() for layer in source_network.layers if layer.name.startswith(prefixes)
    }
    for layer in network.layers:
        is_copied_projection = layer.name.endswith("_conv_pwl") and layer.name in source_weights
        if is_copied_projection and layer.kernel.shape != source_weights[layer.name][0].shape:
            _sort_channels_by_importance(source_weights, layer.name.removesuffix("conv_pwl"))
    for layer in network.layers:
        if layer.name in source_weights:
            layer_weights = layer.get_weights()
            for target_array, source_array in zip(layer_weights, source_weights[layer.name], strict=True):
                common_slices = tuple(map(slice, np.minimum(target_array.shape, source_array.shape)))
                target_array[common_slices] = source_array[common_slices]
            layer.set_weights(layer_weights)


def _sort_channels_by_importance(weights_by_layer: dict[str, list[Array]], block_prefix: str) -> None:
    """Reorder a block's expanded channels in place, so that truncation removes the least important."""
    gamma = weights_by_layer[f"{block_prefix}bn2"][0]
    projection_norms = np.linalg.norm(weights_by_layer[f"{block_prefix}conv_pwl"][0][0, 0], axis=1)
    channel_order = np.argsort(-np.abs(gamma) * projection_norms)
    for suffix, axis in EXPANDED_CHANNEL_AXES.items():
        layer_name = block_prefix + suffix
        if layer_name in weights_by_layer:
            first_array, *other_arrays = weights_by_layer[layer_name]
            if axis == first_array.ndim - 1:
                other_arrays = [array[channel_order] for array in other_arrays]
            weights_by_layer[layer_name] = [first_array.take(channel_order, axis), *other_arrays]


def calibrate_batch_norm(network: keras.Model, images: Array) -> None:
    """Set the moving mean and variance of every batch norm layer to the statistics of `images`."""
    momentums = {layer: layer.momentum for layer in network.layers if isinstance(layer, layers.BatchNormalization)}
    for batch_norm in momentums:
        batch_norm.momentum = 0.0
    network(images, training=True)
    for batch_norm, momentum in momentums.items():
        batch_norm.momentum = momentum
