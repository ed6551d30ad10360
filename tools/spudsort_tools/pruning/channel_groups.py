"""Find the channel groups that can be pruned independently, and estimate a network's inference cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import keras
from keras import layers

# Writing and reading one activation takes about as long as this many multiply-adds. Depthwise layers spend most of
# their time on this memory traffic.
MULTIPLY_ADDS_PER_ACTIVATION = 12


@dataclass(slots=True, eq=False)
class ChannelGroup:
    """Channels that `producers` output, `channelwise_layers` process without mixing, and `consumers` read."""

    producers: list[layers.Conv2D]
    channelwise_layers: list[layers.Layer] = field(default_factory=list)
    consumers: list[layers.Conv2D] = field(default_factory=list)
    is_fixed: bool = False

    @property
    def name(self) -> str:
        return self.producers[0].name

    @property
    def channel_count(self) -> int:
        return self.producers[0].filters


def find_channel_groups(network: keras.Model) -> list[ChannelGroup]:
    """Return the prunable groups of `network`.

    A group is not prunable if it is added, concatenated, read by a kernel larger than 1×1, or a network output.
    """
    groups_by_tensor_id = {id(network.inputs[0]): ChannelGroup([], is_fixed=True)}
    for layer in network.layers[1:]:
        group, *other_groups = (groups_by_tensor_id[id(tensor)] for tensor in keras.tree.flatten(layer.input))
        if isinstance(layer, layers.Conv2D):
            group.consumers.append(layer)
            group.is_fixed |= layer.kernel_size != (1, 1)
            group = ChannelGroup([layer])
        elif isinstance(layer, layers.Add | layers.Concatenate):
            for input_group in (group, *other_groups):
                input_group.is_fixed = True
            group = ChannelGroup([], is_fixed=True)
        else:
            group.channelwise_layers.append(layer)
            for gate_group in other_groups:  # a squeeze-and-excite gate has one channel per channel of `group`
                group.producers += gate_group.producers
                gate_group.is_fixed = True
        groups_by_tensor_id[id(layer.output)] = group
    for tensor in network.outputs:
        groups_by_tensor_id[id(tensor)].is_fixed = True
    return [group for group in dict.fromkeys(groups_by_tensor_id.values()) if not group.is_fixed]


class CostModel:
    """The multiply-adds and activations of `network` per input pixel. Layers that run once per image count as 0."""

    def __init__(self, network: keras.Model) -> None:
        image_size_px = 64
        compute_layers = network.layers[1:]
        probe_model = keras.Model(network.input, [layer.output for layer in compute_layers])
        layer_outputs = probe_model(keras.Input((image_size_px, image_size_px, 3)))
        self._multiply_adds_by_layer = {}
        self._activations_by_layer = {}
        for layer, output in zip(compute_layers, layer_outputs, strict=True):
            _, row_count, column_count, channel_count = output.shape
            cells_per_pixel = row_count * column_count / image_size_px**2 * (row_count > 1)
            self._multiply_adds_by_layer[layer] = (
                cells_per_pixel * math.prod(layer.kernel.shape) if hasattr(layer, "kernel") else 0
            )
            self._activations_by_layer[layer] = cells_per_pixel * channel_count * _count_int8_operations(layer)
        self.multiply_adds = sum(self._multiply_adds_by_layer.values())
        self.activation_count = sum(self._activations_by_layer.values())

    def estimate_cost(self, channel_counts: Mapping[ChannelGroup, int]) -> float:
        """Return the cost in multiply-adds, including memory traffic, after pruning the groups to `channel_counts`."""
        multiply_adds = dict(self._multiply_adds_by_layer)
        activations = dict(self._activations_by_layer)
        for group, channel_count in channel_counts.items():
            for layer in (*group.producers, *group.channelwise_layers):
                activations[layer] *= channel_count / group.channel_count
            for layer in (*group.producers, *group.channelwise_layers, *group.consumers):
                multiply_adds[layer] *= channel_count / group.channel_count
        return sum(multiply_adds.values()) + MULTIPLY_ADDS_PER_ACTIVATION * sum(activations.values())

    def estimate_channel_cost(self, group: ChannelGroup) -> float:
        """Return the cost saved by removing one channel of `group`."""
        return (self.estimate_cost({}) - self.estimate_cost({group: 0})) / group.channel_count


def _count_int8_operations(layer: layers.Layer) -> int:
    """Batch norm and ReLU fold into their convolution and count as 0. An h-swish is an add and a multiply."""
    if isinstance(layer, layers.Activation):
        return 2 * (layer.activation.__name__ == "hard_silu")
    return not isinstance(layer, layers.BatchNormalization)
