"""The manifest's schema for an inspector and for a taught head."""

from typing import Annotated

from pydantic import Field, JsonValue, PositiveInt, model_validator

from spudsort.config.base import StrictModel
from spudsort.inference.manifest import InputSpec, UnitFraction

DEFECT_NAME_PATTERN = r"^[a-z][a-z0-9_]{0,29}$"


class InspectorSpec(StrictModel):
    """The `inspector` section of a manifest.

    The network's outputs are the logits of any defect and of each of `defects`, the masks of the tuber and of each of
    `mapped`, and the feature maps.
    """

    file: str = Field(pattern=r"^[\w-][\w.-]*$")
    sha256: str
    network: str
    input: InputSpec
    side_px: int = Field(ge=32, le=512)
    margin: float = Field(ge=1, le=2)  # the crop's edge length, divided by the longer edge of the tuber's box
    map_px: int = Field(ge=8, le=512)
    feature_px: int = Field(ge=1, le=512)
    features: tuple[PositiveInt, ...] = Field(min_length=1)  # the channel count of each feature map
    defects: tuple[str, ...] = Field(min_length=1)
    mapped: tuple[str, ...]
    eject_above: UnitFraction  # the defect probability at which a tuber is rejected
    detector_weight: float = Field(ge=0, lt=1)  # the detector's weight in the defect margin
    serious_above: dict[str, UnitFraction]  # the fraction of the visible skin at which a defect is serious
    accuracy: dict[str, JsonValue] = Field(default_factory=dict)
    training: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _validate_defect_names(self) -> "InspectorSpec":
        if not set(self.serious_above) <= set(self.mapped) <= set(self.defects):
            raise ValueError("the keys of serious_above must be in mapped, and the items of mapped must be in defects")
        return self

    @property
    def output_shapes(self) -> list[tuple[int, ...]]:
        map_shape = (1, self.map_px, self.map_px, 1 + len(self.mapped))
        feature_shapes = ((1, self.feature_px, self.feature_px, channel_count) for channel_count in self.features)
        return [(1, 1, 1, 1 + len(self.defects)), map_shape, *feature_shapes]


class TaughtHeadSpec(StrictModel):
    """The `taught` section of a manifest."""

    file: str = Field(pattern=r"^[\w-][\w.-]*$")
    sha256: str
    inspector_sha256: str  # the head is valid only for this inspector's features
    defects: tuple[
        Annotated[str, Field(pattern=DEFECT_NAME_PATTERN)], ...
    ] = ()  # the named defect classes of its training set
    accuracy: dict[str, JsonValue] = Field(default_factory=dict)
