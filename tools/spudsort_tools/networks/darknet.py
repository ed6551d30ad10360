"""Darknet-53, and the variant of Wang and Liu (2021) in which the last three stages are densely connected."""

from keras import layers

from spudsort_tools.networks.mobilenet import (
    FIRST_LATE_STAGE,
    Tensor,
    apply_conv_batch_norm,
    scale_block_count,
    scale_channel_count,
)

STAGES = ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4))  # channel count and unit count, at strides 2 to 32
GROWTH_FRACTION = 0.25  # dense growth rate as a fraction of the stage's channels; the paper gives no value


def build_backbone(image: Tensor, width: float, depth: float, head_count: int, *, dense: bool) -> list[Tensor]:
    """Return one feature map per head, starting at stride 8.

    `width` scales the channel counts and `depth` the unit counts of the late stages. With `dense`, the late stages
    concatenate their units' outputs instead of adding them.
    """
    x = _apply_conv_block(image, scale_channel_count(32, width), 3, "dark_stem")
    outputs = []
    for stage_index, (channel_count, unit_count) in enumerate(STAGES[: FIRST_LATE_STAGE + head_count]):
        x = _apply_conv_block(x, scale_channel_count(channel_count, width), 3, f"dark_{stage_index}_down", stride=2)
        for unit_index in range(scale_block_count(unit_count, stage_index, depth)):
            name = f"dark_{stage_index}_{unit_index}"
            bottleneck = _apply_conv_block(x, scale_channel_count(channel_count // 2, width), 1, f"{name}_a")
            if dense and stage_index >= FIRST_LATE_STAGE:
                growth_rate = scale_channel_count(channel_count, width * GROWTH_FRACTION)
                new_features = _apply_conv_block(bottleneck, growth_rate, 3, f"{name}_b")
                x = layers.Concatenate(name=f"{name}_join")([x, new_features])
            else:
                residual = _apply_conv_block(bottleneck, x.shape[-1], 3, f"{name}_b")
                x = layers.Add(name=f"{name}_add")([x, residual])
        outputs.append(x)
    return outputs[FIRST_LATE_STAGE:]


def _apply_conv_block(x: Tensor, channel_count: int, kernel_size: int, name: str, *, stride: int = 1) -> Tensor:
    """Apply batch norm and ReLU once, directly after the convolution, so that both fold into it at no cost."""
    convolution = layers.Conv2D(channel_count, kernel_size, stride, "same", use_bias=False, name=name)
    return apply_conv_batch_norm(x, convolution, f"{name}_bn", "relu")
