"""The camera of a dry run: a video or the emulator, played in real time."""

import time
from collections.abc import Iterator
from dataclasses import replace

from spudsort.cameras.base import Frame


class PacedCamera:
    """Delivers each frame at its exposure time. `origin_s` is the frames' time zero on the monotonic clock."""

    def __init__(self, frames: Iterator[Frame], origin_s: float) -> None:
        self._frames = frames
        self._origin_s = origin_s

    def read(self) -> Frame | None:
        frame = next(self._frames, None)
        if frame is None:
            return None
        frame = replace(frame, exposed_at_s=self._origin_s + frame.exposed_at_s)
        time.sleep(max(frame.exposed_at_s - time.monotonic(), 0))
        return frame

    def close(self) -> None:
        """Do nothing, as there is no device to release."""
