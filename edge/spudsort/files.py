"""Size-limited reads, atomic writes, and the translation of I/O errors into `InputError`."""

import csv
import errno
import io
import itertools
import os
import re
import shutil
import stat
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from spudsort.errors import InputError

# Process IDs are comparable only within one host, and a directory may be shared between hosts or containers.
TEMPORARY_PREFIX = f".spudsort-partial-{zlib.crc32(os.uname().nodename.encode()):08x}-"
FILE_DESCRIPTOR_PREFIXES = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
UNSUPPORTED_ERRNOS = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


def read_bytes(path: Path, limit_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(min(limit_bytes, path.stat().st_size or limit_bytes) + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check the path and its permissions.") from error
    if len(data) > limit_bytes:
        raise InputError(f"{path}: is over the limit of {limit_bytes // 1000:,} kB. Check that it is the right file.")
    return data


def read_text(path: Path, limit_bytes: int) -> str:
    try:
        return read_bytes(path, limit_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error


def read_csv_rows(path: Path, columns: Sequence[str], limit_bytes: int) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the cells, by column name, of each non-empty row of the CSV file at `path`.

    The header is the first row that contains all of `columns`. The delimiter may be a comma, a semicolon or a tab.
    """
    text = read_text(path, limit_bytes)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=max(",;\t", key=text.count))
    rows = ([cell.strip() for cell in row] for row in reader if any(map(str.strip, row)))
    try:
        header = next((names for row in rows if set(names := [cell.lower() for cell in row]) >= set(columns)), None)
        if header is None:
            raise InputError(f"{path}: has no header row. Add one that names the columns {', '.join(columns)}.")
        for row in rows:
            if any(row[len(header) :]):
                raise csv.Error("the row has more cells than the header")
            yield reader.line_num, dict.fromkeys(columns, "") | dict(zip(header, row, strict=False))
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: cannot be read ({error}). Save it as plain CSV.") from error


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Create the parent directory of `path`, and convert an `OSError` in the block to `InputError`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Choose another path.") from error


def sync_path(path: Path) -> None:
    """Flush the content of a file, or the entries of a directory, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replace_atomically(path: Path, *, follow_symlinks: bool = True) -> Iterator[Path]:
    """Yield a temporary sibling of `path` with the same suffix, at which the caller creates a file or a directory.

    On success it is fsynced and renamed to `path`, so a power failure leaves the old content or the new. On failure
    it is removed. A replaced file keeps its mode and owner, and a directory replaces only an empty one. With
    `follow_symlinks`, a symlink's target is replaced, and a device, a pipe or `/dev/stdout` is yielded itself.

    Raises `OSError`: wrap the call in `translate_write_errors(path)` to create the parent and raise `InputError`.
    """
    if follow_symlinks and _is_stream(path):
        yield path
        return
    destination = Path(os.path.realpath(path)) if follow_symlinks else path
    with create_temporary_path(destination) as temporary_path:
        yield temporary_path
        if template := _stat_regular_file(destination):
            with _open_descriptor(temporary_path) as descriptor:
                _set_permissions(descriptor, mode=None, template=template)
        _sync_tree(temporary_path)
        _commit_rename(temporary_path, destination)


def write_file_atomically(
    path: Path,
    content: bytes | str,
    *,
    mode: int | None = None,
    inherit_owner: bool = False,
    permissions_from: Path | None = None,
) -> None:
    """Write `content` (text as UTF-8) to `path`, with the guarantees and errors of `replace_atomically`.

    `mode` sets the permission bits regardless of the umask. `inherit_owner` is for the state directory, in which root
    also writes: the file gets the directory's owner, and a symlink at `path` is replaced instead of followed.
    `permissions_from` is a file whose mode and owner are copied, instead of those of the replaced file.
    """
    data = content.encode() if isinstance(content, str) else content
    if not inherit_owner and _is_stream(path):
        path.write_bytes(data)
        return
    destination = path if inherit_owner else Path(os.path.realpath(path))
    with create_temporary_path(destination) as temporary_path:
        descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else mode)
        with os.fdopen(descriptor, "wb") as file:
            template = permissions_from.stat() if permissions_from else _stat_regular_file(destination)
            _set_permissions(file.fileno(), mode=mode, template=template)
            if inherit_owner:
                _set_owner(file.fileno(), destination.parent.stat())
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        _commit_rename(temporary_path, destination)


@contextmanager
def create_temporary_path(sibling: Path) -> Iterator[Path]:
    """Yield an unused hidden path beside `sibling`, with its suffix, and remove whatever is at that path afterwards.

    Temporary paths that a killed process left in the same directory are removed first.
    """
    _remove_stale_temporary_paths(sibling.parent)
    temporary_path = sibling.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}-{os.urandom(4).hex()}{sibling.suffix}")
    try:
        yield temporary_path
    finally:
        _remove_path(temporary_path)


def sync_directory(directory: Path) -> None:
    """Flush the entries of `directory` to the disk, where its file system and its permissions allow that."""
    with _ignore_unsupported():
        sync_path(directory)


def _is_stream(path: Path) -> bool:
    is_special_file = path.exists() and not (path.is_file() or path.is_dir())
    return is_special_file or str(path).startswith(FILE_DESCRIPTOR_PREFIXES)


def _stat_regular_file(path: Path) -> os.stat_result | None:
    return path.lstat() if path.is_file() and not path.is_symlink() else None


@contextmanager
def _ignore_unsupported() -> Iterator[None]:
    """FAT and network file systems reject chmod, chown or a directory's fsync, and only root may change an owner."""
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRNOS:
            raise


@contextmanager
def _open_descriptor(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _set_permissions(descriptor: int, *, mode: int | None, template: os.stat_result | None) -> None:
    """Copy the owner and the permission bits of `template`, if there is one. `mode` overrides the latter."""
    if template is not None:
        _set_owner(descriptor, template)
        mode = stat.S_IMODE(template.st_mode) & 0o777 if mode is None else mode
    if mode is not None:
        with _ignore_unsupported():
            os.fchmod(descriptor, mode)


def _set_owner(descriptor: int, template: os.stat_result) -> None:
    with _ignore_unsupported():
        os.fchown(descriptor, -1, template.st_gid)  # separately, as a member of the group may change this alone
        os.fchown(descriptor, template.st_uid, -1)


def _sync_tree(path: Path) -> None:
    if path.is_symlink():
        return
    if path.is_dir():
        for child in path.iterdir():
            _sync_tree(child)
        sync_directory(path)
    else:
        sync_path(path)


def _commit_rename(source: Path, destination: Path) -> None:
    source.replace(destination)
    sync_directory(destination.parent)


def _remove_stale_temporary_paths(directory: Path) -> None:
    for path in directory.glob(f"{TEMPORARY_PREFIX}*"):
        match = re.match(r"(\d{1,9})-", path.name.removeprefix(TEMPORARY_PREFIX))
        if match and not _is_process_running(int(match[1])):
            _remove_path(path)


def _is_process_running(process_id: int) -> bool:
    try:
        os.kill(process_id, 0)
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


def _remove_path(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def chown_to_directory_owner(path: Path, state_directory: Path) -> None:
    """Give `path` the owner of `state_directory`, so that the daemon can use a file that root created there."""
    directory_stat = state_directory.stat()
    with suppress(PermissionError):  # only root may change a file's owner, and only root needs to
        os.chown(path, -1, directory_stat.st_gid, follow_symlinks=False)
        os.chown(path, directory_stat.st_uid, -1, follow_symlinks=False)


def rename_with_timestamp(path: Path, reason: str, suffixes: tuple[str, ...] = ("",)) -> Path:
    """Append `reason` and a timestamp to the name of `path`, and return that new, unused path.

    Each existing file that is named `path` plus one of `suffixes` is renamed, and keeps its suffix.
    """
    stem = f"{path}.{reason}-{time.strftime('%Y%m%d-%H%M%S')}"
    candidates = (Path(f"{stem}-{index}" if index else stem) for index in itertools.count())
    new_path = next(candidate for candidate in candidates if not candidate.exists())
    for suffix in suffixes:
        if (file := Path(f"{path}{suffix}")).exists():
            file.rename(f"{new_path}{suffix}")
    sync_directory(path.parent)
    return new_path
