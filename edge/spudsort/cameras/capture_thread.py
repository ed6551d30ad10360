"""Read a camera continuously on a thread, buffer only the latest frame, and reopen the camera after an error."""

import threading
import time
from collections.abc import Callable
from contextlib import closing

from spudsort.cameras.base import Camera, CameraError, Frame
from spudsort.config.site import CameraConfig

REOPEN_DELAY_S = 1.0


def open_camera(config: CameraConfig) -> Camera:
    """Open the back end that `config.source` names. Its library is imported only here, as each is optional."""
    if config.size_px is None:  # a camera scales to any requested size, which would invalidate geometry.points
        raise CameraError("camera.size_px is not set; set it to the image size at which geometry.points were measured")
    if config.source == "picamera2":
        from spudsort.cameras.picamera import PiCamera

        return PiCamera(config)
    if config.source == "v4l2":
        from spudsort.cameras.v4l2 import V4l2Camera

        return V4l2Camera(config)
    from spudsort.cameras.gstreamer import GstreamerCamera

    return GstreamerCamera(config)


class CaptureThread:
    """Starts on construction. `camera_factory` is called on the thread, at startup and for each reopening."""

    def __init__(self, camera_factory: Callable[[], Camera], config: CameraConfig) -> None:
        self.dropped_frame_count = 0  # dropped by the camera, or overwritten in the buffer by a newer frame
        self.error_message: str | None = None
        self.has_ended = False
        self.last_activity_at_s = time.monotonic()  # a driver can hang in the kernel, where no timeout applies
        self._camera_factory = camera_factory
        self._config = config
        self._latest_frame: Frame | None = None
        self._last_exposed_at_s: float | None = None  # of the last frame that `get_latest_frame` returned
        self._frame_available = threading.Condition()
        self._close_requested = threading.Event()
        self._reopen_requested = threading.Event()
        self._thread = threading.Thread(target=self._run_capture_loop, name="camera", daemon=True)
        self._thread.start()

    def get_latest_frame(self, timeout_s: float) -> Frame | None:
        """Remove and return the buffered frame. Returns None if no frame arrives within `timeout_s`."""
        with self._frame_available:
            self._frame_available.wait_for(lambda: self._latest_frame is not None, timeout_s)
            frame = self._latest_frame
            self._latest_frame = None
        if frame is not None:
            if self._last_exposed_at_s is not None:
                period_count = round((frame.exposed_at_s - self._last_exposed_at_s) * self._config.fps)
                self.dropped_frame_count += max(period_count - 1, 0)
            self._last_exposed_at_s = frame.exposed_at_s
        return frame

    def request_reopen(self) -> None:
        self._reopen_requested.set()

    def close(self) -> None:
        self._close_requested.set()
        self._thread.join(2)

    def _run_capture_loop(self) -> None:
        while not self.has_ended and not self._close_requested.is_set():
            try:
                with closing(self._camera_factory()) as camera:
                    self._read_frames(camera)
            except Exception as error:  # an import error and any driver exception have the same effect: no frames
                self.error_message = str(error) or type(error).__name__
                self.last_activity_at_s = time.monotonic()
                self._close_requested.wait(REOPEN_DELAY_S)

    def _read_frames(self, camera: Camera) -> None:
        self._reopen_requested.clear()
        while not self._close_requested.is_set() and not self._reopen_requested.is_set():
            if (frame := camera.read()) is None:
                self.has_ended = True
                return
            height_px, width_px = frame.image.shape[:2]
            if (width_px, height_px) != self._config.size_px:
                raise CameraError(
                    f"frames are {width_px}×{height_px}, but camera.size_px is {list(self._config.size_px or ())}"
                )
            with self._frame_available:
                self._latest_frame = frame
                self.error_message = None
                self.last_activity_at_s = time.monotonic()
                self._frame_available.notify()
