"""The layout of the state directory, and the locks that give one daemon exclusive use of it and of the hardware."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from spudsort.errors import InputError

DEFAULT_STATE_DIRECTORY = Path("/var/lib/spudsort")
DATABASE_FILE_NAME = "records.sqlite"
SOCKET_FILE_NAME = "control.sock"
GUARD_TOKEN_FILE_NAME = "guard.clear"
PASSWORD_FILE_NAME = "password"
SETTINGS_FILE_NAME = "choices.json"
RECIPES_DIRECTORY_NAME = "recipes"
MODELS_DIRECTORY_NAME = "models"
SAMPLES_DIRECTORY_NAME = "samples"
# An abstract socket needs no disk, and is released when its process exits.
HARDWARE_LOCK_ADDRESS = "\0spudsort-camera-and-pins"
STOP_SERVICE_REMEDY = "Stop it first: sudo systemctl stop spudsort"


def list_user_recipes(state_directory: Path) -> list[Path]:
    files = (state_directory / RECIPES_DIRECTORY_NAME).glob("[!.]*")
    return sorted(file for file in files if file.suffix.lower() in (".yaml", ".yml") and file.is_file())


def list_installed_models(state_directory: Path) -> list[Path]:
    return sorted(
        directory for directory in (state_directory / MODELS_DIRECTORY_NAME).glob("[!.]*") if directory.is_dir()
    )


def require_readable_directory(state_directory: Path) -> None:
    if not (state_directory.is_dir() and os.access(state_directory, os.R_OK | os.X_OK)):
        raise InputError(
            f"{state_directory}: is not a readable state directory. Use sudo, or give the directory with --state."
        )


def require_state_directory(state_directory: Path) -> None:
    """Raise `InputError` unless `state_directory` exists, and is empty or holds a file that a sorter writes."""
    require_readable_directory(state_directory)
    names = {path.name for path in state_directory.glob("[!.]*")}
    sorter_names = {
        DATABASE_FILE_NAME,
        SOCKET_FILE_NAME,
        GUARD_TOKEN_FILE_NAME,
        PASSWORD_FILE_NAME,
        SETTINGS_FILE_NAME,
        RECIPES_DIRECTORY_NAME,
        MODELS_DIRECTORY_NAME,
        SAMPLES_DIRECTORY_NAME,
    }
    if names and names.isdisjoint(sorter_names):
        raise InputError(
            f"{state_directory}: is not a state directory, as it holds other files and no {DATABASE_FILE_NAME}. "
            f"Give --state the directory that spudsort run uses (default: {DEFAULT_STATE_DIRECTORY})."
        )


@contextmanager
def lock_path(path: Path) -> Iterator[None]:
    """Hold an exclusive lock on the file or directory `path`. This also works on a full or read-only disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"{path}: cannot be opened ({error.strerror}). Check the path and its permissions.") from error
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"{path}: is in use by a running sorter. {STOP_SERVICE_REMEDY}") from error
        yield
    finally:
        os.close(descriptor)


@contextmanager
def lock_hardware() -> Iterator[None]:
    """Hold the system-wide lock on the camera and the pins."""
    with socket.socket(socket.AF_UNIX) as lock:
        try:
            lock.bind(HARDWARE_LOCK_ADDRESS)
        except OSError as error:
            raise InputError(f"The camera and pins are in use by a running sorter. {STOP_SERVICE_REMEDY}") from error
        yield


@contextmanager
def open_socket_address(state_directory: Path) -> Iterator[str]:
    """Yield a short alias of the control socket's path, since a socket address is limited to 107 bytes."""
    descriptor = os.open(state_directory, os.O_PATH)
    try:
        yield f"/proc/self/fd/{descriptor}/{SOCKET_FILE_NAME}"
    finally:
        os.close(descriptor)
