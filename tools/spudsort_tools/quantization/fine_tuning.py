"""Quantization-aware fine-tuning: distil the float graph into the quantized graph."""

import itertools
from collections.abc import Callable, Iterator
from statistics import fmean

import keras

from spudsort.arrays import Array
from spudsort.inference.manifest import DecodingSpec
from spudsort_tools.graph.executor import ActivationRanges, FakeQuantModel, FloatGraphModel
from spudsort_tools.graph.operations import Graph
from spudsort_tools.networks.losses import compute_distillation_loss, flatten_heads
from spudsort_tools.networks.mobilenet import Tensor
from spudsort_tools.training.fit_loop import TrainingProgress, fit_model
from spudsort_tools.training.loss_model import LossModel

LEARNING_RATE = 4e-4  # relative to each channel's magnitude
VALIDATION_BATCH_COUNT = 6


class QuantizationDistiller(LossModel):
    """Computes the distillation loss between `float_graph` and `quantized_graph`, fake-quantized to `ranges`."""

    def __init__(
        self, float_graph: Graph, quantized_graph: Graph, ranges: ActivationRanges, decoding: DecodingSpec
    ) -> None:
        super().__init__()
        self.teacher = FloatGraphModel(float_graph)
        self.student = FakeQuantModel(quantized_graph, ranges)
        self._decoding = decoding
        self.built = True

    def call(self, images: Tensor) -> Tensor:
        teacher_heads = self.teacher(images)
        student_heads = self.student(images)
        values_per_anchor = teacher_heads[0].shape[-1] // len(self._decoding.heads[0].anchors_px)
        teacher_logits = flatten_heads(teacher_heads, values_per_anchor)
        student_logits = flatten_heads(student_heads, values_per_anchor)
        return compute_distillation_loss(teacher_logits, student_logits, self._decoding)


def fine_tune_graph(
    float_graph: Graph,
    quantized_graph: Graph,
    ranges: ActivationRanges,
    decoding: DecodingSpec,
    batches: Iterator[Array],
    max_minutes: float,
    report_progress: Callable[[TrainingProgress], None],
) -> Graph:
    """Train `quantized_graph` to match `float_graph` on `batches` of normalized images, for `max_minutes`.

    Return the tuned graph if its loss on held-out batches is lower, and otherwise `quantized_graph` itself.
    """
    distiller = QuantizationDistiller(float_graph, quantized_graph, ranges, decoding)
    validation_batches = list(itertools.islice(batches, VALIDATION_BATCH_COUNT))
    distiller.compile(keras.optimizers.Adam(global_clipnorm=1))

    def compute_validation_loss() -> float:
        return fmean(float(distiller.predict_on_batch(images)) for images in validation_batches)

    initial_loss = compute_validation_loss()
    fit_model(
        distiller,
        zip(batches),
        max_minutes=max_minutes,
        peak_learning_rate=LEARNING_RATE,
        report_interval_steps=4,
        report_progress=report_progress,
    )
    return distiller.student.build_tuned_graph() if compute_validation_loss() < initial_loss else quantized_graph
