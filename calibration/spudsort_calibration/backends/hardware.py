"""The backend for a real camera, encoder and valves."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from spudsort.cameras.base import Frame
from spudsort.cameras.capture_thread import CaptureThread, open_camera
from spudsort.config.pin_validation import build_pin_plan
from spudsort.config.site import CameraConfig, Site
from spudsort.errors import InputError
from spudsort.hardware.encoder import Encoder
from spudsort.hardware.pins import PinError
from spudsort.valves.client import ValveClient, ValveConnection
from spudsort.valves.messages import ValveConfig
from spudsort_calibration.backends import device_discovery
from spudsort_calibration.backends.base import CameraInfo, SceneRequest

FRAME_TIMEOUT_S = 8.0
POLL_INTERVAL_S = 0.2
WARM_UP_S = 0.3  # a sensor applies new controls only after several frames


class HardwareBackend:
    """Implements `Backend` with real devices. The caller must hold the hardware lock."""

    is_recorded = False
    is_simulated = False

    def __init__(self) -> None:
        self._settings: CameraConfig | None = None
        self._capture_thread: CaptureThread | None = None
        self._encoder: Encoder | None = None

    def list_cameras(self) -> list[CameraInfo]:
        self.close()
        return device_discovery.list_cameras()

    def list_gpio_chips(self) -> list[str]:
        return device_discovery.list_gpio_chip_labels()

    def capture_frames(self, settings: CameraConfig, scene: SceneRequest, y_fraction: float = 0.5) -> Iterator[Frame]:
        if settings.source == "emulator":
            raise InputError(
                "camera.source is emulator. Add --practice, or choose a camera: spudsort-calibrate machine"
            )
        if self._capture_thread is None or self._settings != settings:
            self.close()
            self._settings = settings
            self._capture_thread = CaptureThread(lambda: open_camera(settings), settings)
            self._read_frame(self._capture_thread)
            time.sleep(WARM_UP_S)
        capture_thread = self._capture_thread
        while True:
            frame = self._read_frame(capture_thread)
            if self._encoder:
                frame = replace(frame, encoder_count=self._encoder.get_count_at(frame.exposed_at_s))
            yield frame

    @contextmanager
    def open_encoder(self, chip: str | None, pin: int) -> Iterator[None]:
        try:
            encoder = Encoder(chip, pin)
        except (OSError, ValueError, PinError) as error:
            raise InputError(f"Encoder pin {pin} cannot be claimed ({error}). Check the pin number.") from error
        with closing(encoder):
            self._encoder = encoder
            try:
                yield
            finally:
                self._encoder = None

    @contextmanager
    def open_valves(self, site: Site) -> Iterator[ValveConnection]:
        """Start the sorter's valve process, which limits every pulse and closes all valves if this process dies."""
        with closing(ValveClient(ValveConfig(build_pin_plan(site), site.valves.limits))) as valve_client:
            yield valve_client

    def get_time_s(self) -> float:
        return time.monotonic()

    def wait_for(self, duration_s: float) -> None:
        time.sleep(duration_s)

    def get_simulated_answer(self, question_name: str) -> None:
        return None

    def close(self) -> None:
        if self._capture_thread:
            self._capture_thread.close()
            self._capture_thread = None

    def _read_frame(self, capture_thread: CaptureThread) -> Frame:
        for _ in range(round(FRAME_TIMEOUT_S / POLL_INTERVAL_S)):
            if frame := capture_thread.get_latest_frame(POLL_INTERVAL_S):
                return frame
            if capture_thread.error_message:
                break
        cause = capture_thread.error_message or f"timed out after {FRAME_TIMEOUT_S:g} s"
        self.close()
        raise InputError(f"The camera delivers no frames ({cause}). Check its cable, then: spudsort-calibrate health")
