"""The inspector network: MobileNetV3-Large up to stride 16, a small segmentation decoder and a pooled label head."""

import keras
from keras import layers, ops

from spudsort.labels import DAMAGED, GREENING
from spudsort_tools.inspector_config import LABELS, MAP_PX, MAPS
from spudsort_tools.networks.mobilenet import (
    Tensor,
    apply_conv_batch_norm,
    build_stages,
    make_depthwise_conv,
    make_pointwise_conv,
)
from spudsort_tools.networks.yolo import NearestUpsample

ARCHITECTURE_NAME = "mobilenetv3-inspector"
EMBEDDING_SIZE = 256
LABEL_SMOOTHING = 0.01
LABEL_LOSS_WEIGHTS = (2.0, *[0.7] * (len(LABELS) - 1))
# Damage and greening are graded by area, so their maps have the largest weight.
MAP_LOSS_WEIGHTS = (8.0, *(20.0 if name in (DAMAGED, GREENING) else 5.0 for name in MAPS[1:]))


def build_inspector() -> keras.Model:
    """Build the network. Its outputs are the label logits, the map logits and two generic backbone feature maps."""
    image = keras.Input((None, None, 3))
    _, stride4_features, stride8_features, early_stride16_features, late_stride16_features = build_stages(image, 5)
    context = _apply_separable_block(_apply_pointwise_block(late_stride16_features, 64, "neck16_in"), 64, 5, "neck16")
    x = context
    for skip_features, channel_count, name in ((stride8_features, 32, "neck8"), (stride4_features, 16, "neck4")):
        upsampled = NearestUpsample()(_apply_pointwise_block(x, channel_count, f"{name}_route"))
        x = layers.Concatenate()([skip_features, upsampled])
        x = _apply_separable_block(_apply_pointwise_block(x, channel_count, f"{name}_in"), channel_count, 3, name)
    map_logits = layers.Conv2D(len(MAPS), 1, dtype="float32", name="head_maps")(x)

    # The gate reads the features that predict the contour, so that pooling excludes an adjacent tuber's defects.
    gate = layers.Conv2D(EMBEDDING_SIZE, 1, activation="hard_sigmoid", name="neck_gate")(context)
    features = _apply_pointwise_block(late_stride16_features, EMBEDDING_SIZE, "neck_features")
    embedding = layers.GlobalAveragePooling2D(keepdims=True)(layers.Multiply()([features, gate]))
    hidden_features = layers.Conv2D(96, 1, activation="relu", name="head_hidden")(embedding)
    label_logits = layers.Conv2D(len(LABELS), 1, dtype="float32", name="head_labels")(hidden_features)
    return keras.Model(image, [label_logits, map_logits, early_stride16_features, late_stride16_features])


def _apply_pointwise_block(x: Tensor, channel_count: int, name: str) -> Tensor:
    return apply_conv_batch_norm(x, make_pointwise_conv(channel_count, name), f"{name}_bn", "relu")


def _apply_separable_block(x: Tensor, channel_count: int, kernel_size: int, name: str) -> Tensor:
    x = apply_conv_batch_norm(x, make_depthwise_conv(kernel_size, 1, f"{name}_dw"), f"{name}_dw_bn", "relu")
    return _apply_pointwise_block(x, channel_count, name)


def flatten_outputs(outputs: list[Tensor]) -> Tensor:
    """Concatenate the label and map logits in the order of `Crop.encode_targets`."""
    return ops.concatenate([ops.reshape(output, (ops.shape(output)[0], -1)) for output in outputs[:2]], axis=1)


def compute_inspector_loss(targets: Tensor, logits: Tensor) -> Tensor:
    """Return the weighted binary cross-entropy of `logits`. Negative `targets` are unknown and contribute no loss."""
    label_count = len(LABELS)
    smoothed_labels = targets[:, :label_count] * (1 - 2 * LABEL_SMOOTHING) + LABEL_SMOOTHING
    smoothed_targets = ops.concatenate([smoothed_labels, targets[:, label_count:]], axis=1)
    cross_entropy = ops.cast(targets >= 0, "float32") * (ops.softplus(logits) - smoothed_targets * logits)
    map_losses = ops.mean(ops.reshape(cross_entropy[:, label_count:], (-1, MAP_PX * MAP_PX, len(MAPS))), axis=1)
    loss_weights = ops.convert_to_tensor([*LABEL_LOSS_WEIGHTS, *MAP_LOSS_WEIGHTS])
    output_losses = ops.concatenate([cross_entropy[:, :label_count], map_losses], axis=1)
    return ops.mean(ops.sum(loss_weights * output_losses, axis=1))
