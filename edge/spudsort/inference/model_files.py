"""Read and write model directories. Reading validates the manifest and each file's checksum."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

import spudsort_models
from spudsort.config.base import StrictModel
from spudsort.errors import InputError
from spudsort.files import read_bytes, read_text, replace_atomically, translate_write_errors
from spudsort.inference.inspector_spec import InspectorSpec, TaughtHeadSpec
from spudsort.inference.manifest import DetectorSpec

MANIFEST_FILE_NAME = "manifest.json"
BUILTIN_MODELS_DIRECTORY = Path(spudsort_models.__file__).parent
DEFAULT_MODEL_DIRECTORY = BUILTIN_MODELS_DIRECTORY / "mobilenetv3-slim"
MAX_MANIFEST_BYTES = 1_000_000
MAX_NETWORK_BYTES = 256_000_000
INVALID_MODEL_REMEDY = "Copy the whole model directory again, or create one with spudsort-tools quantize."


class Manifest(StrictModel):
    """The schema of manifest.json."""

    format: Literal[1]
    detector: DetectorSpec
    inspector: InspectorSpec | None = None
    taught: TaughtHeadSpec | None = None


@dataclass(frozen=True, slots=True)
class ModelBundle:
    """A model directory in memory. `spec`, `flatbuffer` and `path` are those of the detector."""

    spec: DetectorSpec
    flatbuffer: bytes
    path: Path  # for error messages
    inspector: tuple[InspectorSpec, bytes] | None = None
    taught_head: tuple[TaughtHeadSpec, bytes] | None = None

    @property
    def file_contents(self) -> dict[str, bytes]:
        """The content of each file in the model directory, by file name."""
        manifest = Manifest(
            format=1,
            detector=self.spec,
            inspector=self.inspector and self.inspector[0],
            taught=self.taught_head and self.taught_head[0],
        )
        contents = {self.spec.file: self.flatbuffer}
        for component in (self.inspector, self.taught_head):
            contents |= {component[0].file: component[1]} if component else {}
        return contents | {MANIFEST_FILE_NAME: f"{manifest.model_dump_json(indent=2)}\n".encode()}

    @property
    def file_names(self) -> tuple[str, ...]:
        return tuple(self.file_contents)


def list_builtin_models() -> list[Path]:
    """Return the directory of each built-in model, with the default model first."""
    directories = (path.parent for path in BUILTIN_MODELS_DIRECTORY.glob(f"*/{MANIFEST_FILE_NAME}"))
    return sorted(directories, key=lambda directory: (directory != DEFAULT_MODEL_DIRECTORY, directory))


def locate_model(path: Path, base_directory: Path = Path()) -> Path:
    """Resolve `path` against `base_directory`. A bare name that does not exist there may select a built-in model."""
    local_directory = base_directory / path.expanduser()
    builtin_directory = BUILTIN_MODELS_DIRECTORY / path.name.lower()
    if len(path.parts) == 1 and not local_directory.exists() and (builtin_directory / MANIFEST_FILE_NAME).is_file():
        return builtin_directory
    return local_directory


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST_FILE_NAME
    if not path.is_file():
        raise InputError(
            f"{directory}: is not a model directory, as it has no {MANIFEST_FILE_NAME}. {INVALID_MODEL_REMEDY}"
        )
    try:
        return Manifest.model_validate_json(read_text(path, MAX_MANIFEST_BYTES))
    except ValidationError as error:
        first_error = error.errors()[0]
        if first_error["loc"] == ("format",) and isinstance(first_error["input"], int):
            raise InputError(
                f"{path}: has format {first_error['input']}, and this version reads format 1. Upgrade Spudsort."
            ) from error
        key_path = ".".join(map(str, first_error["loc"])) or "the file"
        raise InputError(f"{path}: {key_path} is invalid ({first_error['msg']}). {INVALID_MODEL_REMEDY}") from error


def read_model_bundle(directory: Path | None = None) -> ModelBundle:
    """Read and verify `directory`, which may be a built-in model's name. None selects the default model."""
    directory = locate_model(directory or DEFAULT_MODEL_DIRECTORY)
    manifest = read_manifest(directory)
    inspector_spec = manifest.inspector
    head_spec = manifest.taught
    if head_spec and head_spec.inspector_sha256.lower() != (inspector_spec and inspector_spec.sha256.lower()):
        raise InputError(
            f"{directory / head_spec.file}: was taught on another inspector, as taught.inspector_sha256 does not match "
            "inspector.sha256. Teach the model again."
        )
    inspector = (inspector_spec, _read_verified_file(directory, inspector_spec)) if inspector_spec else None
    taught_head = (head_spec, _read_verified_file(directory, head_spec)) if head_spec else None
    return ModelBundle(
        spec=manifest.detector,
        flatbuffer=_read_verified_file(directory, manifest.detector),
        path=directory / manifest.detector.file,
        inspector=inspector,
        taught_head=taught_head,
    )


def require_empty_directory(directory: Path) -> None:
    """Raise InputError unless `directory` is empty or absent. Creates its parent."""
    with translate_write_errors(directory):
        if directory.exists() and any(directory.iterdir()):
            raise InputError(f"{directory}: exists already, and was not modified. Choose another name.")


def write_model_bundle(bundle: ModelBundle, directory: Path) -> None:
    """Write `bundle` to `directory`, which must be empty or absent. The write is atomic, even if the power fails."""
    require_empty_directory(directory)
    with translate_write_errors(directory), replace_atomically(directory) as temporary_directory:
        temporary_directory.mkdir()
        for file_name, content in bundle.file_contents.items():
            (temporary_directory / file_name).write_bytes(content)


def _read_verified_file(directory: Path, spec: DetectorSpec | InspectorSpec | TaughtHeadSpec) -> bytes:
    path = directory / spec.file
    content = read_bytes(path, MAX_NETWORK_BYTES)
    if hashlib.sha256(content).hexdigest() != spec.sha256.lower():
        raise InputError(
            f"{path}: is corrupt or replaced, as its checksum does not match the manifest's sha256. "
            f"{INVALID_MODEL_REMEDY}"
        )
    return content
