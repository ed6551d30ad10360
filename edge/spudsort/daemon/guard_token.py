"""Preserve a released guard latch across a clean restart only.

The token file exists only while no daemon runs. A daemon deletes it, durably, before it starts the valve process, and
writes it back when it stops with the latch released. A power cut or a crash therefore always leaves the guard latched,
and no disk write is needed when the guard opens.
"""

import logging
from pathlib import Path

from spudsort.files import sync_directory, write_file_atomically
from spudsort.state_directory import GUARD_TOKEN_FILE_NAME

DRY_RUN_GUARD_TOKEN = "guard.dry-run.clear"

log = logging.getLogger(__name__)


class GuardToken:
    def __init__(self, state_directory: Path, *, is_dry_run: bool) -> None:
        """A dry run restores the machine's token if that existed, but a reset in a dry run never creates it."""
        self._path = state_directory / GUARD_TOKEN_FILE_NAME
        if is_dry_run and not self._path.exists():
            self._path = state_directory / DRY_RUN_GUARD_TOKEN

    def consume_token(self) -> bool:
        """Delete the token. Returns True if it existed and is durably deleted, so the latch may start released."""
        try:
            self._path.unlink()
            sync_directory(self._path.parent)
        except OSError:
            return False
        return True

    def save_token(self) -> None:
        """Write the token. Call only after the valve process has exited with the latch released."""
        try:
            write_file_atomically(self._path, b"", inherit_owner=True)
        except OSError as error:
            log.warning("%s: cannot be written (%s), so the next start needs a reset.", self._path, error.strerror)
