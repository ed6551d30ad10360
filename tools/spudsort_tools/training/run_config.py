"""A training run's hyperparameters, and the run record (weights.json) that is stored next to its weights."""

from pathlib import Path

from pydantic import ConfigDict, Field, JsonValue, SerializerFunctionWrapHandler, ValidationError, model_serializer

from spudsort.config.base import StrictModel
from spudsort.errors import InputError
from spudsort.files import read_text, translate_write_errors, write_file_atomically
from spudsort.inference.model_files import BUILTIN_MODELS_DIRECTORY
from spudsort_tools.networks.detector_config import DetectorConfig
from spudsort_tools.networks.enums import BoxLoss
from spudsort_tools.training.data_loader import LoaderConfig

WEIGHTS_FILE = "weights.npz"
CHECKPOINT_FILE = "checkpoint.npz"
BUILTIN_WEIGHTS_DIRECTORY = BUILTIN_MODELS_DIRECTORY.parent / "float"  # exists only in a source checkout
MAX_RECORD_BYTES = 1_000_000
RUN_DIRECTORY_REMEDY = "Pass a directory written by `train`."
# The keys in weights.json and checkpoint.npz, by field name, where the two differ.
_STORED_KEYS = {"loader": "feed", "max_minutes": "minutes", "max_steps": "steps"}
_STORED_LOADER_KEYS = {"image_size_px": "side_px", "batch_size": "batch", "worker_count": "workers"}


class DetectorTrainingConfig(StrictModel):
    """The hyperparameters of a run. Training ends at `max_minutes` or `max_steps`, whichever is reached first."""

    loader: LoaderConfig
    max_minutes: float | None = None
    max_steps: int | None = None
    learning_rate: float | None = None  # None selects the architecture's default
    box_loss: BoxLoss = BoxLoss.CIOU
    freeze_early: bool = True
    bfloat16: bool = False

    @model_serializer(mode="wrap")
    def _apply_stored_keys(self, serialize_fields: SerializerFunctionWrapHandler) -> dict[str, JsonValue]:
        """Make every `model_dump` use the stored keys, so that the result compares equal to a released record."""
        record = {_STORED_KEYS.get(name, name): value for name, value in serialize_fields(self).items()}
        record["feed"] = {_STORED_LOADER_KEYS.get(name, name): value for name, value in record["feed"].items()}
        return record


class RunRecord(StrictModel):
    """A trained network's config and `training` metadata. Aliases are the keys in the JSON file."""

    model_config = ConfigDict(populate_by_name=True)

    detector_config: DetectorConfig = Field(
        default=DetectorConfig(), validation_alias="design", serialization_alias="design"
    )
    training: dict[str, JsonValue]

    def write_json(self, weights_path: Path) -> None:
        """Write the record next to `weights_path`, with the same stem and the suffix .json."""
        record_path = weights_path.with_suffix(".json")
        with translate_write_errors(record_path):
            write_file_atomically(record_path, self.model_dump_json(indent=2, by_alias=True) + "\n")


def check_output_directory(output_directory: Path, *, resume: bool) -> None:
    """Raise InputError if `resume` finds no checkpoint, or if a new run would overwrite an existing run."""
    has_checkpoint = (output_directory / CHECKPOINT_FILE).exists()
    if resume and not has_checkpoint:
        raise InputError(f"{output_directory}: contains no {CHECKPOINT_FILE} to resume from. Omit --resume.")
    if has_checkpoint and not resume:
        raise InputError(
            f"{output_directory}: contains an interrupted run. Continue it with --resume, or choose another directory."
        )
    if not resume and (output_directory / WEIGHTS_FILE).exists():
        raise InputError(f"{output_directory}: already contains trained weights. Choose another directory with --out.")


def locate_weights(path: Path) -> Path:
    """Resolve `path` (a run directory, a weights file or the name of a built-in model) to a weights file."""
    weights_path = path / WEIGHTS_FILE if path.is_dir() else path
    if not weights_path.is_file() and len(path.parts) == 1:
        weights_path = BUILTIN_WEIGHTS_DIRECTORY / f"{path.name.lower()}.npz"
    if not weights_path.is_file():
        raise InputError(
            f"{path}: contains no float weights. Pass a directory written by `train`, or a file in models/float."
        )
    return weights_path


def is_imagenet_weights(weights_path: Path) -> bool:
    return weights_path.suffix.lower() == ".safetensors"


def read_run_record(weights_path: Path) -> RunRecord:
    """Read the record next to `weights_path`. Raise InputError if either file is missing or the record is invalid."""
    record_path = weights_path.with_suffix(".json")
    if not (weights_path.is_file() and record_path.is_file()):
        raise InputError(f"{weights_path}: this file or its {record_path.name} is missing. {RUN_DIRECTORY_REMEDY}")
    try:
        return RunRecord.model_validate_json(read_text(record_path, MAX_RECORD_BYTES))
    except ValidationError as error:
        first_error = error.errors()[0]
        key_path = ".".join(map(str, first_error["loc"])) or "the file"
        raise InputError(
            f"{record_path}: {key_path} is invalid ({first_error['msg']}). {RUN_DIRECTORY_REMEDY}"
        ) from error
