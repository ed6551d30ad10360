"""YOLOv3's three-scale neck and heads, built from separable convolutions, on any of the three backbones."""

from collections.abc import Mapping, Sequence
from functools import partial

import keras
import numpy as np
from keras import layers, ops

from spudsort_tools.networks import darknet, mobilenet
from spudsort_tools.networks.detector_config import DetectorConfig
from spudsort_tools.networks.enums import Architecture
from spudsort_tools.networks.mobilenet import (
    Tensor,
    apply_conv_batch_norm,
    make_depthwise_conv,
    make_pointwise_conv,
    scale_channel_count,
)

NECK_CHANNEL_COUNTS = (48, 128, 192)
INITIAL_OBJECTNESS_LOGIT = -5.0  # nearly every cell is background, so this prior avoids a large initial loss


class NearestUpsample(layers.Layer):
    """2× nearest-neighbour upsampling. A separate layer class lets the exporter map it to XNNPACK operators."""

    def call(self, x: Tensor) -> Tensor:
        return ops.repeat(ops.repeat(x, 2, axis=1), 2, axis=2)

    def compute_output_shape(self, shape: tuple[int | None, ...]) -> tuple[int | None, ...]:
        return (shape[0], *(size and 2 * size for size in shape[1:3]), shape[3])


def build_detector(config: DetectorConfig) -> keras.Model:
    """Build a network that maps images from `normalize_pixels` to raw heads, in the order of `config.decoding`."""
    image = keras.Input((None, None, 3))
    heads = config.decoding.heads
    if config.architecture is Architecture.MOBILENET:
        features = mobilenet.build_backbone(image, config.width, config.depth, len(heads))
    else:
        is_dense = config.architecture is Architecture.YOLO_DENSE
        features = darknet.build_backbone(image, config.width, config.depth, len(heads), dense=is_dense)
    neck_width = config.neck_width * config.width / config.architecture.default_width
    anchor_bias = [0, 0, 0, 0, INITIAL_OBJECTNESS_LOGIT, *[0] * len(config.classes)]
    outputs: list[Tensor] = []
    top_down_features = None
    for x, base_channel_count, head in reversed(list(zip(features, NECK_CHANNEL_COUNTS, heads, strict=False))):
        name = f"neck{head.stride_px}"
        channel_count = scale_channel_count(base_channel_count, neck_width)
        if top_down_features is not None:
            route_features = _apply_pointwise_block(top_down_features, channel_count * 3 // 4, f"{name}_route")
            x = layers.Concatenate(name=f"{name}_join")([x, NearestUpsample()(route_features)])
        x = _apply_pointwise_block(x, channel_count, f"{name}_in")
        top_down_features = _apply_separable_block(x, channel_count, 5, f"{name}_a")
        output_channel_count = len(anchor_bias) * len(head.anchors_px)
        head_layer = layers.Conv2D(output_channel_count, 1, dtype="float32", name=f"head{head.stride_px}")
        outputs.insert(0, head_layer(_apply_separable_block(top_down_features, channel_count, 3, f"{name}_b")))
    network = keras.Model(image, outputs)
    if config.channels:
        network = keras.models.clone_model(network, clone_function=partial(_clone_pruned_layer, config.channels))
    for head in heads:
        head_layer = network.get_layer(f"head{head.stride_px}")
        head_layer.set_weights([0.1 * head_layer.get_weights()[0], np.tile(anchor_bias, len(head.anchors_px))])
    return network


def _clone_pruned_layer(channel_counts: Mapping[str, int], layer: layers.Layer) -> layers.Layer:
    overrides = {"filters": channel_counts[layer.name]} if layer.name in channel_counts else {}
    return type(layer).from_config(layer.get_config() | overrides)


def get_hint_features(network: keras.Model) -> dict[str, Tensor]:
    """Return the tensors for feature distillation, by layer name: the backbone outputs and the neck's features."""
    layers_by_name = {layer.name: layer for layer in network.layers}
    backbone_features = {
        name: layers_by_name[name].input[0] for name in ("neck8_join", "neck16_join") if name in layers_by_name
    }
    neck_names = (f"neck{stride}_{block_name}_bn_relu" for block_name in ("in", "b") for stride in (16, 32))
    return backbone_features | {name: layers_by_name[name].output for name in neck_names if name in layers_by_name}


def add_hint_outputs(network: keras.Model, hint_names: Sequence[str]) -> keras.Model:
    """Return a model that shares the layers of `network`, and outputs the features `hint_names` after the heads."""
    return keras.Model(network.input, [*network.outputs, *map(get_hint_features(network).get, hint_names)])


def _apply_pointwise_block(x: Tensor, channel_count: int, name: str) -> Tensor:
    return apply_conv_batch_norm(x, make_pointwise_conv(channel_count, name), f"{name}_bn", "relu")


def _apply_separable_block(x: Tensor, channel_count: int, kernel_size: int, name: str) -> Tensor:
    x = apply_conv_batch_norm(x, make_depthwise_conv(kernel_size, 1, f"{name}_dw"), f"{name}_dw_bn", "relu")
    return _apply_pointwise_block(x, channel_count, name)
