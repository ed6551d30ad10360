"""Resolve the MODEL argument of `quantize`: weights from `train`, or an external model with a description file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import Field, JsonValue, PositiveFloat, field_validator

from spudsort.config.base import StrictModel
from spudsort.config.yaml_loader import YamlDocument
from spudsort.errors import InputError
from spudsort.inference.manifest import DecodingSpec, DetectorSpec, InputSpec, YoloHeadSpec
from spudsort.labels import NORMAL
from spudsort_tools.training.data import KEPT_CLASS_KEY, PHOTO_SIZE_KEY
from spudsort_tools.training.run_config import locate_weights, read_run_record

NETWORK_FILE = "detector.tflite"
EXTERNAL_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5")


class _ExternalModelDescription(StrictModel):
    """The schema of the --describe file. The defaults match the published YOLOv3."""

    classes: tuple[str, ...] = Field(min_length=1)
    heads: tuple[YoloHeadSpec, ...] = Field(min_length=1)
    size: int = Field(default=416, ge=64, le=1280, multiple_of=32)
    channels: Literal["bgr", "rgb"] = "rgb"
    offset: float = 0
    divisor: PositiveFloat = 255
    class_output: Literal["softmax", "logistic"] = "logistic"
    centre_scale: PositiveFloat = 1
    size_scale: PositiveFloat = 1

    @field_validator("channels", "class_output", mode="before")
    @classmethod
    def _normalize_case(cls, value: object) -> str:
        return str(value).lower()


@dataclass(frozen=True, slots=True)
class ModelSource:
    """The path of a float model, and the metadata that its manifest needs."""

    path: Path
    is_external: bool
    architecture_name: str
    classes: tuple[str, ...]
    input_spec: InputSpec
    decoding: DecodingSpec
    training: dict[str, JsonValue]

    def build_spec(self, requested_kept_class: str, eject_above: float) -> DetectorSpec:
        """Build the detector spec. `requested_kept_class` is renamed to "normal", the class that is not ejected."""
        kept_class = next((name for name in self.classes if name.casefold() == requested_kept_class.casefold()), None)
        ejected_classes = [name for name in self.classes if name != kept_class]
        if kept_class is None or not ejected_classes or NORMAL in ejected_classes:
            raise InputError(
                f"{self.path}: has the classes {', '.join(self.classes)}. The sorter keeps one class and ejects the "
                f"others. Select the class to keep with --keep; if a class is named {NORMAL}, it must be that class."
            )
        return DetectorSpec(
            file=NETWORK_FILE,
            sha256="",
            network=self.architecture_name,
            classes=tuple(NORMAL if name == kept_class else name for name in self.classes),
            input=self.input_spec,
            decoding=self.decoding,
            eject_above=eject_above,
            training=self.training | ({} if kept_class == NORMAL else {KEPT_CLASS_KEY: kept_class}),
        )


def resolve_model_source(model_path: Path, description_path: Path | None) -> ModelSource:
    """Read the metadata of `model_path`. An external model requires `description_path`; a training run rejects it."""
    if model_path.suffix.lower() not in EXTERNAL_MODEL_SUFFIXES and not (model_path / "saved_model.pb").is_file():
        weights_path = locate_weights(model_path)
        record = read_run_record(weights_path)
        if description_path:
            raise InputError(f"{model_path}: was written by `train` and includes its description. Omit --describe.")
        config = record.detector_config
        scaling_factors: dict[str, JsonValue] = {
            "width": config.width,
            "neck_width": config.neck_width,
            "depth": config.depth,
        }
        return ModelSource(
            path=weights_path,
            is_external=False,
            architecture_name=config.architecture.value,
            classes=config.classes,
            input_spec=config.input,
            decoding=config.decoding,
            training=scaling_factors | record.training,
        )
    if description_path is None:
        raise InputError(
            f"{model_path}: is an external model. Pass a file that lists its classes and anchors with --describe."
        )
    description = YamlDocument(description_path).validate_schema(_ExternalModelDescription)
    return ModelSource(
        path=model_path,
        is_external=True,
        architecture_name=model_path.stem,
        classes=description.classes,
        input_spec=InputSpec(
            channels=description.channels, offset=description.offset, divisor=description.divisor, px_per_mm=1
        ),
        decoding=DecodingSpec.model_validate(description.model_dump(include=set(DecodingSpec.model_fields))),
        training={"source": model_path.name, PHOTO_SIZE_KEY: description.size},
    )
