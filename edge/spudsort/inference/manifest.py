"""The manifest's schema for a detector: its input scaling, its output decoding and its training metadata."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, JsonValue, PositiveFloat, field_validator

from spudsort.config.base import StrictModel
from spudsort.labels import NORMAL

UnitFraction = Annotated[float, Field(gt=0, lt=1)]
_STRIDES_BY_TEXT = {str(stride): stride for stride in (4, 8, 16, 32, 64)}  # the YAML loader returns scalars as strings


class InputSpec(StrictModel):
    """The network's input is `(pixel - offset) / divisor`. Its dimensions may be any multiple of the largest stride."""

    channels: Literal["bgr", "rgb"]
    offset: float
    divisor: PositiveFloat
    px_per_mm: float = Field(ge=0.1, le=4)  # the image scale that the network was trained at


class YoloHeadSpec(StrictModel):
    stride_px: Annotated[
        Literal[4, 8, 16, 32, 64], BeforeValidator(lambda value: _STRIDES_BY_TEXT.get(str(value), value))
    ]
    anchors_px: tuple[tuple[PositiveFloat, PositiveFloat], ...] = Field(min_length=1)


class DecodingSpec(StrictModel):
    """Each anchor gives x, y, width, height, objectness, then a logit for each class."""

    heads: tuple[YoloHeadSpec, ...] = Field(min_length=1)
    centre_scale: PositiveFloat  # centre = cell centre + centre_scale × (sigmoid(t) - ½) cells; YOLOv3 has 1
    size_scale: PositiveFloat  # size = anchor × exp(size_scale × t); YOLOv3 has 1
    class_output: Literal["softmax", "logistic"] = "softmax"  # logistic classes are not mutually exclusive


class DetectorSpec(StrictModel):
    """The `detector` section of a manifest."""

    file: str = Field(pattern=r"^[\w-][\w.-]*$")  # a file name in the model directory, never a path
    sha256: str
    network: str
    classes: tuple[str, ...] = Field(min_length=2)
    input: InputSpec
    decoding: DecodingSpec
    eject_above: UnitFraction  # the defect probability at which a tuber is rejected
    accuracy: dict[str, JsonValue] = Field(default_factory=dict)
    training: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("classes")
    @classmethod
    def _require_normal_class(cls, classes: tuple[str, ...]) -> tuple[str, ...]:
        if NORMAL not in classes:
            raise ValueError(f"one class must be {NORMAL!r}")
        return classes

    @property
    def stride_px(self) -> int:
        return max(head.stride_px for head in self.decoding.heads)

    def compute_head_shapes(self, input_shape: tuple[int, int]) -> list[tuple[int, ...]]:
        """Return the shape of each output tensor, for an image of `input_shape` (rows, columns)."""
        row_count, column_count = input_shape
        values_per_anchor = 5 + len(self.classes)
        return [
            (1, row_count // head.stride_px, column_count // head.stride_px, len(head.anchors_px) * values_per_anchor)
            for head in self.decoding.heads
        ]
