"""Images with ground truth, for evaluating a detector."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from spudsort.arrays import Array, Image


@dataclass(frozen=True, slots=True)
class GroundTruth:
    boxes: Array  # x0, y0, x1, y1
    labels: Array  # class indices; negative where the class is unknown
    ignored: Array  # True where a box is excluded from the metrics, such as a crowd or an occluded tuber


@dataclass(frozen=True, slots=True)
class EvaluationSample:
    name: str
    image: Image
    ground_truth: GroundTruth


@dataclass(frozen=True, slots=True)
class EvaluationSet:
    description: str
    iter_samples: Callable[[], Iterator[EvaluationSample]]  # lazily yields the same samples on each call
