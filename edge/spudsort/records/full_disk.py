"""Disk space reserved for the recorder's last write, and markers for the records that were lost despite it."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from spudsort.files import sync_directory

RESERVE_BYTES = 16_000_000  # the 10,000 rows and 300 thumbnails that a `WriteBatch` can hold
MARKER_PATTERN = re.compile(r"\.lost-(\d+)-totals-(\d+)-rows-([\d-]+)$")


class SpaceReserve:
    """A preallocated file of `size_bytes` beside `database_path`, which is deleted to free space at shutdown."""

    def __init__(self, database_path: Path, size_bytes: int) -> None:
        self._path = database_path.with_suffix(".reserve")
        self._size_bytes = size_bytes
        self._is_allocated = False

    def allocate_space(self) -> None:
        """Allocate the file, unless it exists already or would take over half of the free space."""
        if self._is_allocated:
            return
        self.release_space()  # a killed process leaves its file behind
        try:
            file_system = os.statvfs(self._path.parent)
            if file_system.f_bavail * file_system.f_frsize >= 2 * self._size_bytes:
                with self._path.open("xb") as file:
                    os.posix_fallocate(file.fileno(), 0, self._size_bytes)
                self._is_allocated = True
        except OSError:
            self.release_space()

    def release_space(self) -> None:
        self._is_allocated = False
        with suppress(OSError):
            self._path.unlink()


def write_loss_marker(
    database_path: Path, *, uncounted_tuber_count: int, missing_row_count: int, wall_time_s: float
) -> None:
    """Record a loss in the name of an empty file, which needs no data block and so fits on a full disk."""
    timestamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(wall_time_s))
    with suppress(OSError):  # on a read-only disk, the log is the only record
        Path(f"{database_path}.lost-{uncounted_tuber_count}-totals-{missing_row_count}-rows-{timestamp}").touch()
        sync_directory(database_path.parent)


def read_loss_markers(database_path: Path) -> dict[Path, str]:
    """Return the operator's notice for each marker that `write_loss_marker` left beside `database_path`."""
    notices = {}
    for path in sorted(database_path.parent.glob(f"{database_path.name}.lost-*")):
        if match := MARKER_PATTERN.search(path.name):
            loss = describe_loss(uncounted_tuber_count=int(match[1]), missing_row_count=int(match[2]))
            notices[path] = f"The records could not be written at the shutdown of {match[3]}: {loss}."
    return notices


def describe_loss(*, uncounted_tuber_count: int, missing_row_count: int) -> str:
    if uncounted_tuber_count:
        return f"{uncounted_tuber_count} tubers are missing from the lot totals"
    return f"{missing_row_count} tubers are counted in the lot totals, but their rows and thumbnails are lost"
