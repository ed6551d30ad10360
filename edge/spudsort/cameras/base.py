"""The interface that every camera back end implements."""

from dataclasses import dataclass
from typing import Protocol

from spudsort.arrays import Image
from spudsort.config.site import CameraConfig

READ_TIMEOUT_S = 1.0
MAX_TIMESTAMP_AGE_S = 1.0


class CameraError(Exception):
    """The camera cannot be opened, or a read timed out."""


@dataclass(frozen=True, slots=True)
class Frame:
    image: Image
    exposed_at_s: float  # the midpoint of the exposure, on the monotonic clock
    encoder_count: float | None = None  # set only by a recording that stores the count


class Camera(Protocol):
    def read(self) -> Frame | None:
        """Block until the next frame. Returns None at the end of a video."""

    def close(self) -> None: ...


def compute_mid_exposure_s(timestamp_s: float, now_s: float, config: CameraConfig) -> float:
    """Return the midpoint of the exposure, given the driver's `timestamp_s` and the arrival time `now_s`.

    A `timestamp_s` that is not on the monotonic clock is replaced by `now_s` minus one frame period.
    """
    if not 0 <= now_s - timestamp_s < MAX_TIMESTAMP_AGE_S:
        timestamp_s = now_s - 1 / config.fps
    return timestamp_s - config.stamp_delay_ms / 1000 - config.exposure_us / 2e6
