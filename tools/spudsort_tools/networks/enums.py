"""Architecture and loss options. The values are the names used on the command line and in weights.json."""

from enum import Enum


class Architecture(str, Enum):
    MOBILENET = "mobilenetv3-yolov3"
    YOLO_DENSE = "yolo-dense"
    YOLOV3 = "yolov3"

    @property
    def default_width(self) -> float:
        """The width multiplier at which inference roughly fits the compute budget of a Raspberry Pi."""
        return 1 if self is Architecture.MOBILENET else 0.25


class BoxLoss(str, Enum):
    CIOU = "ciou"
    SQUARED = "squared"


class ClassOutput(str, Enum):
    SOFTMAX = "softmax"
    LOGISTIC = "logistic"
