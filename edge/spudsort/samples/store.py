"""Store samples on disk, one zip file each, within a size quota."""

import random
import shutil
import threading
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from spudsort.files import replace_atomically

SampleReason = Literal["random", "unsure", "wrong"]
FileKey = Annotated[str, Field(pattern=r"^\w[\w-]*$")]  # safe as a file name
METADATA_FILE_NAME = "facts.json"
FRAME_FILE_NAME = "frame.jpg"
SAMPLE_PATTERN = "[!.]*.zip"  # excludes hidden files, which are still being written
MIN_FREE_BYTES = 200_000_000  # disk space left for the records database
BLOCK_BYTES = 4096
SAMPLE_READ_ERRORS = (OSError, ValueError, KeyError, zipfile.BadZipFile, zlib.error)


class SampleLabel(BaseModel):
    """The label of one tuber in a sample. The aliases are the stored keys."""

    model_config = ConfigDict(populate_by_name=True)

    tuber_key: FileKey = Field(validation_alias="tuber", serialization_alias="tuber")
    defect: str  # a defect name, NORMAL or UNINSPECTED
    probability: float = Field(validation_alias="chance", serialization_alias="chance")  # of any defect
    box: tuple[float, float, float, float] | None  # frame pixels: left, top, right, bottom
    corrected: bool = False


class Sample(BaseModel):
    """The metadata file of a sample. The aliases are the stored keys."""

    model_config = ConfigDict(populate_by_name=True)

    reason: SampleReason = Field(validation_alias="why", serialization_alias="why")
    # None if a tuber was corrected after its frame had left the buffer.
    frame_key: FileKey | None = Field(validation_alias="frame", serialization_alias="frame")
    size_px: tuple[int, int]
    timestamp: str = Field(validation_alias="at", serialization_alias="at")
    lot: str
    lot_key: str
    variety: str
    model: str
    source: str
    labels: list[SampleLabel]


def get_crop_file_name(label: SampleLabel) -> str:
    return f"{label.tuber_key}.jpg"


def read_sample(path: Path) -> Sample:
    with zipfile.ZipFile(path) as zip_file:
        return Sample.model_validate_json(zip_file.read(METADATA_FILE_NAME))


class SampleStore:
    """Stores up to `limit_mb` of samples in `directory`.

    At the limit, it evicts a random sample of the `SampleReason` that uses the most space. Random eviction, unlike
    oldest-first, retains some samples from earlier days.
    """

    def __init__(self, directory: Path, limit_mb: float) -> None:
        self._directory = directory
        self._limit_bytes = limit_mb * 1e6
        self._write_lock = threading.Lock()
        self._file_sizes: dict[str, dict[Path, int]] | None = None  # bytes, by reason and path

    def save_sample(self, key: str, sample: Sample, images: Mapping[str, bytes]) -> None:
        """Save `sample` and `images` (JPEGs by file name) as `key`. Raises `OSError` on I/O errors or lack of space."""
        path = self._directory / f"{sample.reason}.{key}.zip"
        with self._write_lock:
            self._directory.mkdir(exist_ok=True)
            if shutil.disk_usage(self._directory).free < MIN_FREE_BYTES:
                raise OSError(0, "the disk is nearly full")
            if self._file_sizes is None:
                self._file_sizes = {}
                for sample_path in self._directory.glob(SAMPLE_PATTERN):
                    self._file_sizes.setdefault(sample_path.name.partition(".")[0], {})[sample_path] = (
                        _get_disk_usage_bytes(sample_path)
                    )
            with replace_atomically(path, follow_symlinks=False) as temporary_path:
                with zipfile.ZipFile(temporary_path, "w") as zip_file:
                    metadata = sample.model_dump_json(by_alias=True).encode()
                    for name, content in {METADATA_FILE_NAME: metadata, **images}.items():
                        zip_file.writestr(zipfile.ZipInfo(name), content)
                size_bytes = _get_disk_usage_bytes(temporary_path)
                self._evict_samples(self._file_sizes, size_bytes)
            self._file_sizes.setdefault(sample.reason, {})[path] = size_bytes

    def _evict_samples(self, file_sizes: dict[str, dict[Path, int]], required_bytes: int) -> None:
        if required_bytes > self._limit_bytes:
            raise OSError(0, f"the sample's {required_bytes} bytes exceed records.samples_mb")
        bytes_by_reason = {reason: sum(sizes_by_path.values()) for reason, sizes_by_path in file_sizes.items()}
        while sum(bytes_by_reason.values()) + required_bytes > self._limit_bytes:
            reason = max(bytes_by_reason, key=bytes_by_reason.__getitem__)
            (sample_path := random.choice(list(file_sizes[reason]))).unlink(missing_ok=True)
            bytes_by_reason[reason] -= file_sizes[reason].pop(sample_path)


def _get_disk_usage_bytes(path: Path) -> int:
    return -(-path.stat().st_size // BLOCK_BYTES) * BLOCK_BYTES
