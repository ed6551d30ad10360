"""The papers' detection losses: CIoU or squared error for boxes, and cross-entropy for objectness and classes."""

import math
from collections.abc import Sequence

from keras import ops

from spudsort.inference.manifest import DecodingSpec
from spudsort_tools.networks.enums import BoxLoss
from spudsort_tools.networks.mobilenet import Tensor
from spudsort_tools.networks.target_assignment import IGNORED
from spudsort_tools.synthesis.scenes import UNGRADED

BOX_LOSS_WEIGHT = 3.0
CLASS_LOSS_WEIGHT = 2.0  # classifying tubers is harder than detecting them
LABEL_SMOOTHING = 0.02  # keeps the logits within the range of an int8 head
EPSILON = 1e-7


def flatten_heads(heads: Sequence[Tensor], values_per_anchor: int) -> Tensor:
    """Concatenate `heads` to the shape batch × anchors × `values_per_anchor`, in the order of `build_anchor_grid`."""
    return ops.concatenate([ops.reshape(head, (ops.shape(head)[0], -1, values_per_anchor)) for head in heads], axis=1)


def compute_ciou(first_boxes: Tensor, second_boxes: Tensor) -> Tensor:
    """Return the complete IoU of boxes given as x0, y0, x1, y1 on the last axis."""
    first_min, first_max = first_boxes[..., :2], first_boxes[..., 2:]
    second_min, second_max = second_boxes[..., :2], second_boxes[..., 2:]
    first_size = first_max - first_min
    second_size = second_max - second_min
    intersection = ops.prod(ops.relu(ops.minimum(first_max, second_max) - ops.maximum(first_min, second_min)), axis=-1)
    iou = intersection / (ops.prod(first_size, axis=-1) + ops.prod(second_size, axis=-1) - intersection + EPSILON)
    squared_distance = ops.sum(ops.square(first_min + first_max - second_min - second_max), axis=-1) / 4
    enclosing_size = ops.maximum(first_max, second_max) - ops.minimum(first_min, second_min)
    squared_diagonal = ops.sum(ops.square(enclosing_size), axis=-1)
    first_angle = ops.arctan(first_size[..., 0] / (first_size[..., 1] + EPSILON))
    second_angle = ops.arctan(second_size[..., 0] / (second_size[..., 1] + EPSILON))
    aspect_penalty = 4 / math.pi**2 * ops.square(first_angle - second_angle)
    distance_iou = iou - squared_distance / (squared_diagonal + EPSILON)
    return distance_iou - ops.stop_gradient(aspect_penalty / (1 - iou + aspect_penalty + EPSILON)) * aspect_penalty


def compute_detection_loss(targets: Tensor, predictions: Tensor, decoding: DecodingSpec, box_loss: BoxLoss) -> Tensor:
    """Return the loss per positive anchor. `targets` come from `assign_targets`, `predictions` from `flatten_heads`."""
    target_boxes = targets[..., :4]
    labels = targets[..., 4]
    anchor_sizes = targets[..., 5:]
    positive_mask = ops.cast(labels >= UNGRADED, "float32")
    graded_mask = ops.cast(labels >= 0, "float32")
    centres = decoding.centre_scale * (ops.sigmoid(predictions[..., :2]) - 0.5)
    log_size_ratios = decoding.size_scale * ops.clip(predictions[..., 2:4], -16, 16)
    if box_loss is BoxLoss.CIOU:
        half_sizes = anchor_sizes * ops.exp(log_size_ratios) / 2
        predicted_boxes = ops.concatenate([centres - half_sizes, centres + half_sizes], axis=-1)
        box_losses = 1 - compute_ciou(predicted_boxes, target_boxes)
    else:
        target_min, target_max = target_boxes[..., :2], target_boxes[..., 2:]
        centre_errors = ops.square(centres - (target_min + target_max) / 2)
        size_errors = ops.square(log_size_ratios - ops.log((target_max - target_min) / anchor_sizes + EPSILON))
        box_losses = ops.sum(centre_errors + size_errors, axis=-1)

    objectness_mask = ops.cast(labels != IGNORED, "float32")
    objectness_losses = objectness_mask * compute_binary_cross_entropy(positive_mask, predictions[..., 4])

    class_logits = predictions[..., 5:]
    class_count = predictions.shape[-1] - 5
    one_hot_labels = ops.one_hot(ops.cast(ops.relu(labels), "int32"), class_count)
    class_targets = one_hot_labels * (1 - LABEL_SMOOTHING) + LABEL_SMOOTHING / class_count
    if decoding.class_output == "softmax":
        class_losses = -class_targets * ops.log_softmax(class_logits)
    else:
        class_losses = compute_binary_cross_entropy(class_targets, class_logits)
    anchor_losses = (
        BOX_LOSS_WEIGHT * positive_mask * box_losses
        + objectness_losses
        + CLASS_LOSS_WEIGHT * graded_mask * ops.sum(class_losses, axis=-1)
    )
    return ops.sum(anchor_losses) / (ops.sum(positive_mask) + 1)


def compute_distillation_loss(teacher_logits: Tensor, student_logits: Tensor, decoding: DecodingSpec) -> Tensor:
    """Return the objectness divergence of all anchors, plus box and class errors weighted by teacher objectness."""
    teacher_probabilities = ops.sigmoid(teacher_logits[..., 4:])
    cross_entropy = compute_binary_cross_entropy(teacher_probabilities, student_logits[..., 4:])
    binary_divergences = cross_entropy - compute_binary_cross_entropy(teacher_probabilities, teacher_logits[..., 4:])
    box_losses = ops.mean(ops.square(student_logits[..., :4] - teacher_logits[..., :4]), axis=-1)
    if decoding.class_output == "softmax":
        teacher_log_probabilities = ops.log_softmax(teacher_logits[..., 5:])
        class_divergences = ops.exp(teacher_log_probabilities) * (
            teacher_log_probabilities - ops.log_softmax(student_logits[..., 5:])
        )
    else:
        class_divergences = binary_divergences[..., 1:]
    objectness = teacher_probabilities[..., 0]
    anchor_losses = binary_divergences[..., 0] + objectness * (box_losses + ops.sum(class_divergences, axis=-1))
    return ops.sum(anchor_losses) / (ops.sum(objectness) + 1)


def compute_binary_cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    return ops.softplus(logits) - targets * logits
