"""The interface between the wizard's steps and their source of frames, encoder counts and valves."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from spudsort.cameras.base import Frame
from spudsort.config.site import CameraConfig, Site
from spudsort.valves.client import ValveConnection


class SceneRequest(Enum):
    """The scene that the technician was asked to set up under the camera. The simulated backend renders it."""

    BELT = auto()
    PAPER = auto()
    FOCUS = auto()
    BOARD_VIEWS = auto()
    BOARD_PASS = auto()
    TUBER = auto()


@dataclass(frozen=True, slots=True)
class CameraInfo:
    name: str
    source: str
    device: int
    size_px: tuple[int, int]  # the recommended frame size


class Backend(Protocol):
    is_recorded: bool  # if true, camera settings have no effect and a retry returns the same frames
    is_simulated: bool

    def list_cameras(self) -> list[CameraInfo]: ...

    def list_gpio_chips(self) -> list[str]: ...

    def capture_frames(self, settings: CameraConfig, scene: SceneRequest, y_fraction: float = 0.5) -> Iterator[Frame]:
        """Yield frames of `scene`. `y_fraction` is the object's requested position, as a fraction of the belt width."""

    def open_encoder(self, chip: str | None, pin: int) -> AbstractContextManager[object]:
        """Return a context in which frames carry the count of the encoder on `pin`."""

    def open_valves(self, site: Site) -> AbstractContextManager[ValveConnection]: ...

    def get_time_s(self) -> float: ...

    def wait_for(self, duration_s: float) -> None: ...

    def get_simulated_answer(self, question_name: str) -> str | None:
        """Return the answer that an observer of the simulated machine would give, or None if there is none."""


def limit_frames(frames: Iterable[Frame], duration_s: float, min_interval_s: float = 0) -> Iterator[Frame]:
    """Yield the `frames` exposed within `duration_s` of the first, at least `min_interval_s` apart."""
    start_s = None
    next_due_s = None
    for frame in frames:
        start_s = frame.exposed_at_s if start_s is None else start_s
        if frame.exposed_at_s - start_s > duration_s:
            return
        if next_due_s is None or frame.exposed_at_s >= next_due_s:
            next_due_s = frame.exposed_at_s + min_interval_s
            yield frame
