"""The sorter's pause flag. It does no I/O and shares no lock with code that does, so a pause never waits for a disk."""

import threading

from spudsort.errors import InputError


class PauseFlag:
    """The sorting thread reads `is_paused` once per frame. Any thread may change it."""

    def __init__(self, *, is_paused: bool) -> None:
        self.is_paused = is_paused
        self.lock_reason: str | None = None
        self._mutex = threading.Lock()

    def set_paused(self, *, is_paused: bool) -> bool:
        """Returns whether the value changed. Raises `InputError` for a resume while the pause is locked."""
        with self._mutex:
            if not is_paused:
                self.require_unlocked()
            has_changed = is_paused != self.is_paused
            self.is_paused = is_paused
        return has_changed

    def lock_pause(self, reason: str) -> bool:
        """Pause, and reject a resume with `reason` until `unlock_pause`. Returns whether the sorter was running."""
        with self._mutex:
            self.lock_reason = reason
        return self.set_paused(is_paused=True)

    def unlock_pause(self) -> None:
        """Allow a resume. The sorter stays paused."""
        self.lock_reason = None

    def require_unlocked(self) -> None:
        if reason := self.lock_reason:
            raise InputError(reason)
