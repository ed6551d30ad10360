"""Remove channels from a group, and refit its consumers to reconstruct their outputs from the remaining channels.

The method is Hassibi and Stork's Optimal Brain Surgeon, applied to whole channels. The curvature is factored into one
matrix for a consumer's inputs and one for its outputs.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from spudsort.arrays import Array
from spudsort_tools.networks.losses import flatten_heads
from spudsort_tools.networks.mobilenet import Tensor
from spudsort_tools.pruning.channel_groups import ChannelGroup

DAMPING_FRACTION = 0.002  # of the mean variance; leaves the weights unchanged in directions that no sample covers


@dataclass(frozen=True, slots=True)
class ConsumerStatistics:
    """The input statistics of a 1×1 convolution, with each cell weighted by its influence on the detections."""

    input_mean: Array
    input_covariance: Array
    output_curvature: Array  # output channels × output channels


def collect_statistics(
    network: keras.Model, groups: Sequence[ChannelGroup], batches: Iterable[Array], values_per_anchor: int
) -> dict[str, ConsumerStatistics]:
    """Return the statistics of every consumer of `groups`, by layer name, over `batches` of normalized images."""
    consumers = [consumer for group in groups for consumer in group.consumers]
    consumer_inputs = [consumer.input for consumer in consumers]
    consumer_outputs = [consumer.output for consumer in consumers]
    probe_model = keras.Model(network.input, [network.outputs, consumer_inputs, consumer_outputs])

    def compute_moments(images: Tensor) -> list[tuple[Tensor, ...]]:
        with tf.GradientTape() as tape:
            heads, inputs, outputs = probe_model(images)
            logits = flatten_heads(heads, values_per_anchor)
            noise = tf.stop_gradient(tf.random.normal(tf.shape(logits)) * tf.sqrt(tf.sigmoid(logits[..., 4:5])))
            random_projection = tf.reduce_sum(logits * noise)
        moments = []
        for x, gradient in zip(inputs, tape.gradient(random_projection, outputs), strict=True):
            x, gradient = (tf.reshape(tensor, (-1, tensor.shape[-1])) for tensor in (x, gradient))
            cell_weights = tf.norm(gradient, axis=1, keepdims=True)
            weighted_inputs = cell_weights * x
            input_products = tf.matmul(weighted_inputs, x, transpose_a=True)
            gradient_products = tf.matmul(gradient, gradient, transpose_a=True)
            moments.append(
                (tf.reduce_sum(cell_weights), tf.reduce_sum(weighted_inputs, axis=0), input_products, gradient_products)
            )
        return moments

    totals_by_consumer = [[np.zeros(())] * 4 for _ in consumers]
    for batch_moments in map(tf.function(compute_moments), batches):
        for totals, moments in zip(totals_by_consumer, batch_moments, strict=True):
            totals[:] = (total + np.asarray(moment, np.float64) for total, moment in zip(totals, moments, strict=True))
    statistics = {}
    for consumer, totals in zip(consumers, totals_by_consumer, strict=True):
        total_weight, first_moment, second_moment, output_curvature = totals
        mean = first_moment / (total_weight + 1e-30)
        covariance = second_moment / (total_weight + 1e-30) - np.outer(mean, mean)
        covariance += (DAMPING_FRACTION * covariance.diagonal().mean() + 1e-9) * np.eye(len(mean))
        statistics[consumer.name] = ConsumerStatistics(mean, covariance, output_curvature)
    return statistics


def rank_channels(group: ChannelGroup, statistics: Mapping[str, ConsumerStatistics]) -> tuple[Array, Array]:
    """Return the channel indices of `group`, most important first, and the saliency (removal error) of each."""
    precision_matrices = [np.linalg.inv(statistics[consumer.name].input_covariance) for consumer in group.consumers]
    kernels = []
    for consumer in group.consumers:
        eigenvalues, eigenvectors = np.linalg.eigh(statistics[consumer.name].output_curvature)
        kernels.append(consumer.get_weights()[0][0, 0] @ (eigenvectors * np.sqrt(eigenvalues.clip(0))))
    remaining_channels = np.arange(group.channel_count)
    removal_order = []
    removal_saliencies = []
    while len(remaining_channels):
        saliencies = sum(
            np.square(kernel[remaining_channels]).sum(axis=1) / precision_matrix.diagonal()[remaining_channels]
            for kernel, precision_matrix in zip(kernels, precision_matrices, strict=True)
        )
        channel = remaining_channels[np.argmin(saliencies)]
        removal_order.append(channel)
        removal_saliencies.append(np.min(saliencies))
        remaining_channels = remaining_channels[remaining_channels != channel]
        for kernel, precision_matrix in zip(kernels, precision_matrices, strict=True):
            coefficients = precision_matrix[channel] / precision_matrix[channel, channel]
            kernel -= np.outer(coefficients, kernel[channel])
            precision_matrix -= np.outer(coefficients, precision_matrix[channel])
    return np.array(removal_order[::-1]), np.array(removal_saliencies[::-1])


def refit_consumers(
    network: keras.Model, retained_channels: Mapping[ChannelGroup, Array], statistics: Mapping[str, ConsumerStatistics]
) -> dict[str, list[Array]]:
    """Return all weights by layer name, in their original shapes, refitted to read only `retained_channels`."""
    weights = {layer.name: layer.get_weights() for layer in network.layers}
    batch_norm_names = {
        id(layer.input): layer.name for layer in network.layers if isinstance(layer, layers.BatchNormalization)
    }
    for group, channels in retained_channels.items():
        for consumer in group.consumers:
            covariance = statistics[consumer.name].input_covariance
            kernel = weights[consumer.name][0][0, 0]
            refitted_kernel = np.zeros_like(kernel)
            refitted_kernel[channels] = np.linalg.solve(
                covariance[np.ix_(channels, channels)], covariance[channels] @ kernel
            )
            bias_correction = statistics[consumer.name].input_mean @ (kernel - refitted_kernel)
            kernel[:] = refitted_kernel
            if consumer.use_bias:
                weights[consumer.name][1] += bias_correction
            else:
                weights[batch_norm_names[id(consumer.output)]][2] -= bias_correction
    return weights


def slice_weights(
    weights: Mapping[str, list[Array]], retained_channels: Mapping[ChannelGroup, Array]
) -> dict[str, list[Array]]:
    """Return a copy of `weights` (by layer name) that contains only the `retained_channels` of each group."""
    sliced_weights = dict(weights)
    for group, channels in retained_channels.items():
        for layer in (*group.producers, *group.channelwise_layers):
            axis = 2 if isinstance(layer, layers.DepthwiseConv2D) else -1
            sliced_weights[layer.name] = [array.take(channels, axis) for array in sliced_weights[layer.name]]
        for layer in group.consumers:
            kernel, *optional_bias = sliced_weights[layer.name]
            sliced_weights[layer.name] = [kernel.take(channels, 2), *optional_bias]
    return sliced_weights
