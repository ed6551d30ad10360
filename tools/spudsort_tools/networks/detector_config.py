"""A detector's architecture, input and output. Imports no training library, so that worker processes can use it."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import ConfigDict, Field

from spudsort.arrays import Array
from spudsort.config.base import StrictModel
from spudsort.inference.manifest import DecodingSpec, InputSpec, YoloHeadSpec
from spudsort.labels import CLASSES
from spudsort_tools.networks.enums import Architecture
from spudsort_tools.synthesis.scenes import PX_PER_MM

# With an offset of 128, each pixel value maps to exactly one int8 code, so quantizing the input is lossless.
DEFAULT_INPUT_SPEC = InputSpec(channels="bgr", offset=128, divisor=64, px_per_mm=PX_PER_MM)

DEFAULT_DECODING = DecodingSpec(
    heads=(
        YoloHeadSpec(stride_px=8, anchors_px=((22, 22), (28, 42), (42, 28))),
        YoloHeadSpec(stride_px=16, anchors_px=((50, 50), (48, 84), (84, 48))),
        YoloHeadSpec(stride_px=32, anchors_px=((94, 94), (100, 160), (160, 100))),
    ),
    centre_scale=2.5,  # lets a cell predict a centre in an adjacent cell, which triples the positive samples
    size_scale=0.25,  # sizes share an int8 tensor with the logits; unscaled, one quantization step would be 6%
)


class DetectorConfig(StrictModel):
    """The settings needed to rebuild a detector network and decode its heads. Aliases are the keys in weights.json."""

    model_config = ConfigDict(populate_by_name=True)

    architecture: Architecture = Field(
        default=Architecture.MOBILENET, validation_alias="network", serialization_alias="network"
    )
    width: float = Field(default=1, ge=0.05, le=2)  # channel multiplier
    neck_width: float = Field(default=1, ge=0.1, le=4)  # channel multiplier of the neck, in addition to `width`
    depth: float = Field(default=1, ge=0.1, le=1)  # fraction of each stage's blocks that is built, from stride 8 on
    # The output channel count of each pruned convolution, by layer name.
    channels: dict[str, Annotated[int, Field(ge=1, le=4096)]] = Field(default_factory=dict)
    classes: tuple[str, ...] = CLASSES
    input: InputSpec = DEFAULT_INPUT_SPEC
    decoding: DecodingSpec = DEFAULT_DECODING

    def has_compatible_heads(self, other: "DetectorConfig") -> bool:
        """Return whether each head's leading channels have the same meaning as the matching head of `other`."""
        anchors_match = all(
            head.anchors_px[: len(other_head.anchors_px)] == other_head.anchors_px
            for head, other_head in zip(self.decoding.heads, other.decoding.heads, strict=False)
        )
        classes_match = self.classes == other.classes and self.decoding.class_output == other.decoding.class_output
        return anchors_match and classes_match


def build_head_specs(anchors_px: Sequence[Sequence[float]], head_count: int) -> tuple[YoloHeadSpec, ...]:
    """Assign `anchors_px`, in ascending size, to `head_count` heads: three per head, and the remainder to the last."""
    anchor_groups = [anchors_px[3 * i : None if i == head_count - 1 else 3 * i + 3] for i in range(head_count)]
    return tuple(
        YoloHeadSpec.model_validate({"stride_px": 8 << head_index, "anchors_px": anchor_group})
        for head_index, anchor_group in enumerate(anchor_groups)
    )


def normalize_pixels(pixels: Array, input_spec: InputSpec = DEFAULT_INPUT_SPEC) -> Array:
    """Convert OpenCV's BGR `pixels` to the float network input that `input_spec` describes."""
    reordered_pixels = pixels if input_spec.channels == "bgr" else pixels[..., ::-1]
    return (reordered_pixels.astype(np.float32) - input_spec.offset) / input_spec.divisor
