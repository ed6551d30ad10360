"""The daemon's devices: the real camera, pins and encoder, or their simulated replacements in a dry run."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from spudsort import state_directory
from spudsort.cameras.base import Camera, Frame
from spudsort.cameras.capture_thread import open_camera
from spudsort.config.pin_validation import build_pin_plan
from spudsort.config.site import Site
from spudsort.daemon.paced_camera import PacedCamera
from spudsort.emulator.frame_sources import iter_emulated_frames
from spudsort.errors import InputError
from spudsort.files import translate_write_errors
from spudsort.hardware.encoder import Encoder
from spudsort.hardware.pins import PinError, PinPlan
from spudsort.media.video import Video

ENCODER_RETRY_INTERVAL_S = 5.0


@dataclass(frozen=True, slots=True)
class DeviceFactory:
    """Selects the camera and the pins for `site`. `video` or `render_frames` replaces the camera in a dry run."""

    site: Site
    video: Video | None = None
    pin_log: Path | None = None
    render_frames: Callable[[float], Iterator[Frame]] | None = None  # synthetic frames, from their time zero

    @property
    def is_dry_run(self) -> bool:
        """True if the frames are recorded or synthetic. Such frames must never drive real valves."""
        return bool(self.video or self.render_frames) or self.site.camera.source == "emulator"

    @property
    def source(self) -> str:
        return "video" if self.video else "emulator" if self.is_dry_run else "camera"

    @contextmanager
    def acquire_locks(self) -> Iterator[None]:
        """Hold the hardware lock, unless this is a dry run, and the lock on `pin_log`."""
        with ExitStack() as locks:
            if not self.is_dry_run:
                locks.enter_context(state_directory.lock_hardware())
            if self.pin_log:
                with translate_write_errors(self.pin_log):
                    self.pin_log.open("ab").close()
                locks.enter_context(state_directory.lock_path(self.pin_log))
            yield

    def build_pin_plan(self, origin_s: float) -> PinPlan:
        """Return the site's pins, with the log driver in a dry run. `origin_s` is the pin log's time zero."""
        plan = build_pin_plan(self.site)
        if self.pin_log:
            return replace(plan, driver="log", log=str(self.pin_log.resolve()), log_origin_s=origin_s)
        return replace(plan, driver="log") if self.is_dry_run else plan

    def create_camera(self, origin_s: float) -> Camera:
        """Open the frame source. `origin_s` is a dry run's time zero on the monotonic clock."""
        if self.video:
            return PacedCamera(self.video.iter_frames(), origin_s)
        if self.render_frames:
            return PacedCamera(self.render_frames(origin_s), origin_s)
        if self.is_dry_run:
            return PacedCamera(iter_emulated_frames(self.site, origin_s), origin_s)
        return open_camera(self.site.camera)


class EncoderReader:
    """Reads the encoder count in each loop iteration, and retries an encoder whose pins cannot be claimed."""

    def __init__(self, device_factory: DeviceFactory) -> None:
        self.error_message: str | None = None
        self.lost_edge_count = 0
        self._site = device_factory.site
        self._encoder: Encoder | None = None
        self._retry_at_s = math.inf if device_factory.is_dry_run else -math.inf

    def read_count(self, frame: Frame | None, now_s: float) -> float | None:
        """Return the count at the exposure of `frame`, or at `now_s`. With no encoder, return the frame's own count."""
        if self._encoder is None and self._site.encoder and now_s >= self._retry_at_s:
            try:
                self._encoder = Encoder(self._site.valves.chip, self._site.encoder.pin, self._site.encoder.pin_b)
                self.error_message = None
            except (OSError, ValueError, PinError) as error:
                self.error_message = f"a pin cannot be claimed ({error})"
                self._retry_at_s = now_s + ENCODER_RETRY_INTERVAL_S
        if self._encoder is None:
            return frame.encoder_count if frame else None
        self.lost_edge_count = self._encoder.lost_edge_count
        return self._encoder.get_count_at(frame.exposed_at_s if frame else now_s)

    def close(self) -> None:
        if self._encoder:
            with suppress(OSError):
                self._encoder.close()


def validate_dry_run_options(device_factory: DeviceFactory, result_file: Path | None) -> None:
    """Raise `InputError` for an invalid combination of `--video`, `--pin-log` and `--result`."""
    if device_factory.pin_log and not device_factory.is_dry_run:
        raise InputError("--pin-log is for a dry run. Add --video, or set camera.source to emulator.")
    if result_file and not device_factory.video:
        raise InputError("--result is written when a video ends. Add --video.")
    for output_file in (result_file, device_factory.pin_log):
        if (
            device_factory.video
            and output_file
            and output_file.exists()
            and output_file.samefile(device_factory.video.path)
        ):
            raise InputError(f"{output_file}: is the input video. Give the output another name.")
