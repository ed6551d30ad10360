"""The daemon's sorting thread: collect each frame with the other inputs, process it, and publish the status."""

import threading
import time
from collections.abc import Callable
from typing import Any

from spudsort.cameras.base import Frame
from spudsort.cameras.capture_thread import CaptureThread
from spudsort.daemon.control_socket import FrameStream
from spudsort.daemon.devices import DeviceFactory, EncoderReader
from spudsort.daemon.frame_processor import FrameProcessor
from spudsort.daemon.health_monitor import LoopInputs
from spudsort.daemon.preview_buffer import PreviewBuffer
from spudsort.daemon.runtime_stats import get_status
from spudsort.daemon.settings_store import SettingsStore
from spudsort.daemon.systemd import SystemdNotifier
from spudsort.hardware.board_sensors import read_board_status
from spudsort.sorting.sorter import GradedTuber

FRAME_TIMEOUT_S = 0.05
CAMERA_REOPEN_INTERVAL_S = 5.0  # while the camera's image is frozen
CAMERA_HUNG_TIMEOUT_S = 30.0
PERIODIC_TASK_INTERVAL_S = 2.0
STATUS_TIMEOUT_S = 1.0  # the maximum wait for the loop to publish the effect of a command


class MainLoop:
    def __init__(
        self,
        *,
        device_factory: DeviceFactory,
        capture_thread: CaptureThread,
        encoder_reader: EncoderReader,
        frame_processor: FrameProcessor,
        store: SettingsStore,
        preview_buffer: PreviewBuffer,
        frame_stream: FrameStream,
        systemd_notifier: SystemdNotifier,
        get_thread_failure: Callable[[], str | None],
        is_stopping: Callable[[], bool],
    ) -> None:
        self._device_factory = device_factory
        self._capture_thread = capture_thread
        self._encoder_reader = encoder_reader
        self._frame_processor = frame_processor
        self._store = store
        self._preview_buffer = preview_buffer
        self._frame_stream = frame_stream
        self._systemd_notifier = systemd_notifier
        self._get_thread_failure = get_thread_failure
        self._is_stopping = is_stopping
        self._board_status = read_board_status()
        self._reopen_at_s = 0.0
        self._status_published = threading.Condition()

    def run_until_stopped(self, on_tubers: Callable[[list[GradedTuber]], None]) -> None:
        """Sort until `is_stopping` or the last frame. `on_tubers` receives the tubers that each iteration changed."""
        threading.Thread(target=self._run_periodic_tasks, name="periodic-tasks", daemon=True).start()
        busy_s = 0.0
        while not self._is_stopping():
            has_ended = self._capture_thread.has_ended  # read first, so that the last frame is not lost
            frame = self._capture_thread.get_latest_frame(FRAME_TIMEOUT_S)
            now_s = time.monotonic()
            if has_ended and frame is None:
                return
            on_tubers(self._process_frame(frame, now_s, busy_s))
            with self._status_published:
                self._status_published.notify_all()
            self._supervise_camera(frame, now_s)
            busy_s = time.monotonic() - now_s

    def get_status(self) -> dict[str, Any]:
        return get_status(self._frame_processor.stats) | {"paused": self._store.pause_flag.is_paused}

    def wait_for_status(self) -> dict[str, Any]:
        """Return the status after an iteration that starts after this call, or after `STATUS_TIMEOUT_S`."""
        called_at_s = time.monotonic()
        with self._status_published:
            self._status_published.wait_for(
                lambda: self._frame_processor.stats.updated_at_s > called_at_s, STATUS_TIMEOUT_S
            )
        return self.get_status()

    def _process_frame(self, frame: Frame | None, now_s: float, busy_s: float) -> list[GradedTuber]:
        encoder_count = self._encoder_reader.read_count(frame, now_s)
        self._store.apply_pending_settings(self._frame_processor.apply_settings)
        inputs = LoopInputs(
            now_s=now_s,
            frame=frame,
            encoder_count=encoder_count,
            camera_error=self._capture_thread.error_message,
            encoder_error=self._encoder_reader.error_message,
            board_status=self._board_status,
            busy_s=busy_s,
            is_paused=self._store.pause_flag.is_paused,
            thread_failure=self._get_thread_failure(),
        )
        tubers = self._frame_processor.process_frame(inputs)
        stats = self._frame_processor.stats
        stats.dropped_frame_count = self._capture_thread.dropped_frame_count
        stats.lost_encoder_edge_count = self._encoder_reader.lost_edge_count
        if frame is not None:
            metadata = {"exposed_at_s": frame.exposed_at_s, "count": encoder_count, "shape": frame.image.shape}
            self._frame_stream.submit_frame(metadata | {"fps": self._device_factory.site.camera.fps}, frame.image)
            self._preview_buffer.submit_frame(
                frame.image, now_s, stats.load, ran_detection=self._frame_processor.detected_at_s == now_s
            )
        return tubers

    def _supervise_camera(self, frame: Frame | None, now_s: float) -> None:
        fault_names = {fault.name for fault in self._frame_processor.stats.faults}
        if "picture_frozen" in fault_names and now_s > self._reopen_at_s and not self._device_factory.is_dry_run:
            self._reopen_at_s = now_s + CAMERA_REOPEN_INTERVAL_S
            self._capture_thread.request_reopen()
        # A camera that is being retried needs no restart. A hung camera does, so the watchdog is left to expire.
        is_retrying = (
            "camera_lost" in fault_names and now_s - self._capture_thread.last_activity_at_s < CAMERA_HUNG_TIMEOUT_S
        )
        if frame is not None or is_retrying:
            self._systemd_notifier.ping_watchdog(now_s)

    def _run_periodic_tasks(self) -> None:
        while not self._is_stopping():
            time.sleep(PERIODIC_TASK_INTERVAL_S)
            self._board_status = read_board_status()
            self._store.retry_save()
