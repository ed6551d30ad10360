"""MobileNetV3-Large without its classifier, and a loader for its ImageNet weights.

Layers have timm's names, with "_" in place of ".", so that the published weights load by name.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from keras import Model, layers
from safetensors.numpy import load_file

from spudsort_tools.networks.detector_config import DEFAULT_INPUT_SPEC

Tensor = Any

IMAGENET_REPOSITORY = "timm/mobilenetv3_large_100.ra_in1k"
IMAGENET_MEAN_RGB = np.array([123.675, 116.28, 103.53])
IMAGENET_STD_RGB = np.array([58.395, 57.12, 57.375])


class BlockSpec(NamedTuple):
    """One inverted residual block. `squeeze_channels` is 0 for a block without squeeze-and-excite."""

    kernel_size: int
    expanded_channels: int
    output_channels: int
    stride: int = 1
    squeeze_channels: int = 0


STAGES = (
    (BlockSpec(kernel_size=3, expanded_channels=16, output_channels=16),),
    (
        BlockSpec(kernel_size=3, expanded_channels=64, output_channels=24, stride=2),
        BlockSpec(kernel_size=3, expanded_channels=72, output_channels=24),
    ),
    (
        BlockSpec(kernel_size=5, expanded_channels=72, output_channels=40, stride=2, squeeze_channels=24),
        BlockSpec(kernel_size=5, expanded_channels=120, output_channels=40, squeeze_channels=32),
        BlockSpec(kernel_size=5, expanded_channels=120, output_channels=40, squeeze_channels=32),
    ),
    (
        BlockSpec(kernel_size=3, expanded_channels=240, output_channels=80, stride=2),
        BlockSpec(kernel_size=3, expanded_channels=200, output_channels=80),
        BlockSpec(kernel_size=3, expanded_channels=184, output_channels=80),
        BlockSpec(kernel_size=3, expanded_channels=184, output_channels=80),
    ),
    (
        BlockSpec(kernel_size=3, expanded_channels=480, output_channels=112, squeeze_channels=120),
        BlockSpec(kernel_size=3, expanded_channels=672, output_channels=112, squeeze_channels=168),
    ),
    (
        BlockSpec(kernel_size=5, expanded_channels=672, output_channels=160, stride=2, squeeze_channels=168),
        BlockSpec(kernel_size=5, expanded_channels=960, output_channels=160, squeeze_channels=240),
        BlockSpec(kernel_size=5, expanded_channels=960, output_channels=160, squeeze_channels=240),
    ),
)
FIRST_LATE_STAGE = 2  # index of the stage at stride 8, also in the Darknet backbones
# These layers extract edges and colours. They are slow to train, and their pretrained weights need no change.
EARLY_LAYER_PREFIXES = ("conv_stem", "bn1", "blocks_0", "blocks_1")
LAYER_PREFIXES = ("blocks", *EARLY_LAYER_PREFIXES)


def apply_conv_batch_norm(x: Tensor, convolution: layers.Layer, batch_norm_name: str, activation: str | None) -> Tensor:
    """Apply `convolution`, a new batch norm layer and, unless it is None, `activation`."""
    x = layers.BatchNormalization(epsilon=1e-5, momentum=0.97, name=batch_norm_name)(convolution(x))
    return layers.Activation(activation, name=f"{batch_norm_name}_{activation}")(x) if activation else x


def make_pointwise_conv(channel_count: int, name: str) -> layers.Layer:
    return layers.Conv2D(channel_count, 1, use_bias=False, name=name)


def make_depthwise_conv(kernel_size: int, stride: int, name: str) -> layers.Layer:
    return layers.DepthwiseConv2D(kernel_size, stride, "same", use_bias=False, name=name)


def scale_channel_count(channel_count: int, width: float) -> int:
    """Multiply `channel_count` by `width` and round to a multiple of 8, which SIMD kernels process efficiently."""
    return max(8, 8 * round(channel_count * width / 8))


def scale_block_count(block_count: int, stage_index: int, depth: float) -> int:
    """Multiply a late stage's `block_count` by `depth`, rounding up. Early stages are not scaled."""
    return block_count if stage_index < FIRST_LATE_STAGE else math.ceil(block_count * depth)


def build_stages(image: Tensor, stage_count: int, *, width: float = 1, depth: float = 1) -> list[Tensor]:
    """Return the outputs of the first `stage_count` stages, whose strides are 2, 4, 8, 16, 16 and 32."""
    stem = layers.Conv2D(scale_channel_count(16, width), 3, 2, "same", use_bias=False, name="conv_stem")
    x = apply_conv_batch_norm(image, stem, "bn1", "hard_silu")
    outputs = []
    for stage_index, blocks in enumerate(STAGES[:stage_count]):
        activation = "relu" if stage_index < 3 else "hard_silu"
        for block_index, block in enumerate(blocks[: scale_block_count(len(blocks), stage_index, depth)]):
            scaled_block = block._replace(
                expanded_channels=scale_channel_count(block.expanded_channels, width),
                output_channels=scale_channel_count(block.output_channels, width),
                squeeze_channels=block.squeeze_channels and scale_channel_count(block.squeeze_channels, width),
            )
            x = _apply_inverted_residual(x, scaled_block, activation, f"blocks_{stage_index}_{block_index}")
        outputs.append(x)
    return outputs


def build_backbone(image: Tensor, width: float, depth: float, head_count: int) -> list[Tensor]:
    """Return one feature map per head, starting at stride 8: 40, 80 and 960 channels for three heads at width 1."""
    if head_count == 2:
        return build_stages(image, 5, width=width, depth=depth)[2::2]
    outputs = build_stages(image, len(STAGES), width=width, depth=depth)
    final_convolution = make_pointwise_conv(scale_channel_count(960, width), "blocks_6_0_conv")
    final_features = apply_conv_batch_norm(outputs[-1], final_convolution, "blocks_6_0_bn1", "hard_silu")
    return [outputs[2], outputs[3], final_features]


def _apply_inverted_residual(block_input: Tensor, block: BlockSpec, activation: str, name: str) -> Tensor:
    batch_norm_names = (f"{name}_bn{index}" for index in (1, 2, 3))
    x = block_input
    has_expansion = block.expanded_channels != block_input.shape[-1]
    if has_expansion:
        expansion = make_pointwise_conv(block.expanded_channels, f"{name}_conv_pw")
        x = apply_conv_batch_norm(x, expansion, next(batch_norm_names), activation)
    depthwise_conv = make_depthwise_conv(block.kernel_size, block.stride, f"{name}_conv_dw")
    x = apply_conv_batch_norm(x, depthwise_conv, next(batch_norm_names), activation)
    if block.squeeze_channels:
        gate = layers.GlobalAveragePooling2D(keepdims=True)(x)
        gate = layers.Conv2D(block.squeeze_channels, 1, activation="relu", name=f"{name}_se_conv_reduce")(gate)
        gate = layers.Conv2D(block.expanded_channels, 1, activation="hard_sigmoid", name=f"{name}_se_conv_expand")(gate)
        x = layers.Multiply()([x, gate])
    projection_name = f"{name}_conv_pwl" if has_expansion else f"{name}_conv_pw"
    projection = make_pointwise_conv(block.output_channels, projection_name)
    x = apply_conv_batch_norm(x, projection, next(batch_norm_names), None)
    has_shortcut = block.stride == 1 and block.output_channels == block_input.shape[-1]
    return layers.Add()([block_input, x]) if has_shortcut else x


def load_imagenet_weights(model: Model, path: Path) -> None:
    """Load timm's safetensors file at `path`, converting the stem from ImageNet's input to `DEFAULT_INPUT_SPEC`."""
    timm_weights = {name.replace(".", "_"): value for name, value in load_file(path).items()}
    stem_kernel = timm_weights["conv_stem_weight"] / IMAGENET_STD_RGB[:, None, None]
    stem_offset = (stem_kernel * (DEFAULT_INPUT_SPEC.offset - IMAGENET_MEAN_RGB)[:, None, None]).sum(axis=(1, 2, 3))
    timm_weights["conv_stem_weight"] = stem_kernel[:, ::-1] * DEFAULT_INPUT_SPEC.divisor
    timm_weights["bn1_running_mean"] = timm_weights["bn1_running_mean"] - stem_offset

    for layer in model.layers:
        if not (layer.weights and layer.name.startswith(LAYER_PREFIXES)):
            continue
        suffixes = ("weight", "bias", "running_mean", "running_var")[: len(layer.weights)]
        layer_weights = [timm_weights[f"{layer.name}_{suffix}"] for suffix in suffixes]
        if layer_weights[0].ndim == 4:
            axis_order = (2, 3, 0, 1) if isinstance(layer, layers.DepthwiseConv2D) else (2, 3, 1, 0)
            layer_weights[0] = layer_weights[0].transpose(axis_order)
        layer.set_weights(layer_weights)
