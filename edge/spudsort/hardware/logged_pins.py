"""The pins of a dry run: each edge appends a line of `seconds pin level` to a file."""

import time
from pathlib import Path

TAIL_BYTES = 64_000


class LoggedPins:
    """Like real pins, logged pins retain their level after a process exits, until the next process claims them."""

    def __init__(self, path: Path, origin_s: float) -> None:
        self._origin_s = origin_s
        self._file = path.open("ab", buffering=0)
        self._active_pins = _read_active_pins(path) if path.is_file() else set()
        self._deactivate_pins()

    def write(self, pin: int, is_active: bool) -> None:
        if is_active != (pin in self._active_pins):
            self._active_pins ^= {pin}
            self._file.write(f"{time.monotonic() - self._origin_s:.6f} {pin} {is_active:d}\n".encode())

    def is_closed(self, pin: int) -> bool:
        return True

    def close(self) -> None:
        self._deactivate_pins()
        self._file.close()

    def _deactivate_pins(self) -> None:
        for pin in sorted(self._active_pins):
            self.write(pin, is_active=False)


def _read_active_pins(path: Path) -> set[int]:
    """Return the pins whose last level in the log at `path` is active."""
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - TAIL_BYTES, 0))
        rows = [line.split() for line in file]
    levels = {int(row[1]): row[2] for row in rows if len(row) == 3 and row[1].isdigit()}
    return {pin for pin, level in levels.items() if level == b"1"}
