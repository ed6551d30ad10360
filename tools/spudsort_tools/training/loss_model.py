"""Keras models that wrap a network and its loss function, and output the loss."""

from collections.abc import Sequence

import keras
from keras import ops

from spudsort.inference.manifest import DecodingSpec
from spudsort_tools.networks.detector_config import DEFAULT_INPUT_SPEC
from spudsort_tools.networks.enums import BoxLoss
from spudsort_tools.networks.losses import compute_detection_loss, compute_distillation_loss, flatten_heads
from spudsort_tools.networks.mobilenet import Tensor
from spudsort_tools.training.distillation import HintLoss

DISTILLATION_LOSS_WEIGHT = 2.0
INITIAL_HINT_LOSS_WEIGHT = 4.0  # decays to 0 during the run, so that the student can learn its own features


class LossModel(keras.Model):
    """A model whose `call` returns the training loss."""

    def compute_loss(
        self, x: Tensor = None, y: Tensor = None, y_pred: Tensor = None, *_: object, **__: object
    ) -> Tensor:
        return y_pred


class DetectionLossModel(LossModel):
    """The detection loss of `student`, plus the distillation and hint losses if there is a teacher.

    A batch holds BGR pixels, anchor targets and any precomputed teacher outputs. If `teacher` is not None, it computes
    the teacher outputs inside the training step instead.
    """

    def __init__(
        self,
        student: keras.Layer,
        decoding: DecodingSpec,
        box_loss: BoxLoss,
        teacher: keras.Model | None,
        hint_loss: HintLoss | None,
    ) -> None:
        super().__init__(dtype="float32")
        # The order of these three assignments determines the order of the variables in checkpoint.npz.
        self.student = student
        self.teacher = teacher
        self.hint_loss = hint_loss
        self._decoding = decoding
        self._box_loss = box_loss
        # With the Python scalar 0.0 as the initializer, JAX would compile the training step twice.
        self.completed_fraction = keras.Variable("zeros", (), "float32", trainable=False)
        self.built = True

    def call(self, batch: Sequence[Tensor], training: bool = False) -> Tensor:
        pixels, targets, *teacher_outputs = batch
        decoding = self._decoding
        images = (ops.cast(pixels, "float32") - DEFAULT_INPUT_SPEC.offset) / DEFAULT_INPUT_SPEC.divisor
        student_outputs = self.student(images, training=training)
        if self.teacher is not None:
            teacher_outputs = self.teacher(images, training=False)
        head_count = len(decoding.heads)
        heads, features = student_outputs[:head_count], student_outputs[head_count:]
        values_per_anchor = heads[0].shape[-1] // len(decoding.heads[0].anchors_px)
        loss = compute_detection_loss(targets, flatten_heads(heads, values_per_anchor), decoding, self._box_loss)
        if teacher_outputs:
            # A two-head student has extra anchors on its second head. They are trained from the labels only.
            truncated_heads = [
                head[..., : teacher_head.shape[-1]] for head, teacher_head in zip(heads, teacher_outputs, strict=False)
            ]
            teacher_logits = flatten_heads(teacher_outputs[:head_count], values_per_anchor)
            student_logits = flatten_heads(truncated_heads, values_per_anchor)
            loss += DISTILLATION_LOSS_WEIGHT * compute_distillation_loss(teacher_logits, student_logits, decoding)
        if self.hint_loss is not None:
            hint_weight = INITIAL_HINT_LOSS_WEIGHT * (1 - self.completed_fraction) ** 2
            loss += hint_weight * self.hint_loss(teacher_outputs[-len(features) :], features)
        return loss
