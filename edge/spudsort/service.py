"""Build the daemon's objects, and run them until a signal arrives or the input video ends."""

import gc
import logging
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from spudsort.cameras.capture_thread import CaptureThread
from spudsort.daemon import control_socket
from spudsort.daemon.command_handlers import build_command_handlers
from spudsort.daemon.devices import DeviceFactory, EncoderReader
from spudsort.daemon.frame_processor import FrameProcessor
from spudsort.daemon.guard_token import GuardToken
from spudsort.daemon.main_loop import MainLoop
from spudsort.daemon.model_switcher import ModelSwitcher
from spudsort.daemon.preview_buffer import PreviewBuffer
from spudsort.daemon.recent_tubers import RecentTuberBuffer
from spudsort.daemon.sample_collector import SampleCollector
from spudsort.daemon.settings_resolver import SettingsResolver
from spudsort.daemon.settings_store import SettingsStore
from spudsort.daemon.systemd import SystemdNotifier
from spudsort.daemon.teaching_session import TeachingSession
from spudsort.daemon.thread_monitor import ThreadMonitor
from spudsort.faults import Fault, FaultRegistry
from spudsort.hardware.pins import PinPlan
from spudsort.records.recorder import Recorder
from spudsort.sorting.sorter import GradedTuber, Sorter
from spudsort.state_directory import DATABASE_FILE_NAME, SAMPLES_DIRECTORY_NAME
from spudsort.valves.client import ValveClient
from spudsort.valves.failsafe import PinRecord, save_pin_record
from spudsort.valves.messages import ValveConfig
from spudsort.web import server
from spudsort.web.authentication import Authenticator
from spudsort.web.context import WebContext
from spudsort.web.live_view import LiveViewRenderer
from spudsort.web.routes import build_app

FIRST_FRAME_DELAY_S = 0.5  # lets the valve process start before a dry run's first frame
GIL_SWITCH_INTERVAL_S = 0.0005  # each numpy call releases the GIL, and by default may wait 5 ms to reacquire it

log = logging.getLogger(__name__)


class Service:
    def __init__(
        self,
        device_factory: DeviceFactory,
        sorter: Sorter,
        state_directory: Path,
        thread_count: int,
        *,
        is_pinned: bool,
        site_file: Path | None = None,
    ) -> None:
        """If `is_pinned`, the model of `sorter` overrides the operator's selection.

        `site_file` is recorded with the pins, so that `close-valves` sees a later correction of the polarity.
        """
        self.tubers: dict[int, GradedTuber] = {}  # by ID; filled only when the frames come from a video
        self.origin_s = 0.0  # a dry run's time zero, on the monotonic clock
        self._device_factory = device_factory
        self._sorter = sorter
        self._state_directory = state_directory
        self._site_file = site_file
        self._resolver = SettingsResolver(
            state_directory, sorter, source=device_factory.source, thread_count=thread_count, is_pinned=is_pinned
        )
        self._thread_monitor = ThreadMonitor()
        self._frame_stream = control_socket.FrameStream()
        self._systemd_notifier = SystemdNotifier()
        self._is_stopping = False

    def run_until_stopped(self, listener: socket.socket) -> None:
        """Serve the web page on `listener`, and sort. The caller must hold the state directory and hardware locks."""
        device_factory = self._device_factory
        site = device_factory.site
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, self._request_stop)
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # until the valve process runs
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)
        preview_buffer = PreviewBuffer(self._sorter)
        live_view = LiveViewRenderer(self._sorter, preview_buffer)
        gc.freeze()
        with self._thread_monitor.watch_threads(), ExitStack() as stack:
            recorder = Recorder(self._state_directory / DATABASE_FILE_NAME, site.records.limit_mb)
            stack.callback(recorder.close)
            store = SettingsStore(self._state_directory, self._resolver, recorder)
            switcher = ModelSwitcher(store, self._resolver)
            teaching_session = TeachingSession(store, switcher)
            recent_tubers = RecentTuberBuffer(time.monotonic())
            sample_collector = SampleCollector(
                self._sorter, store, recent_tubers, self._state_directory / SAMPLES_DIRECTORY_NAME
            )
            stack.enter_context(sample_collector.run_worker_thread())

            self.origin_s = time.monotonic() + FIRST_FRAME_DELAY_S
            pin_plan = device_factory.build_pin_plan(self.origin_s)
            save_pin_record(PinRecord(pin_plan, self._site_file), self._state_directory)
            capture_thread = stack.enter_context(
                closing(CaptureThread(lambda: device_factory.create_camera(self.origin_s), site.camera))
            )
            encoder_reader = stack.enter_context(closing(EncoderReader(device_factory)))
            # The valves close before anything else does, since stopping a camera can hang.
            with self._run_valve_process(pin_plan, recorder) as valves:
                signal.signal(signal.SIGUSR1, lambda *_: valves.request_guard_reset())
                frame_processor = FrameProcessor(
                    self._sorter,
                    valves,
                    recorder,
                    FaultRegistry(partial(_record_fault, recorder)),
                    time.monotonic(),
                    divert_result=teaching_session.collect_examples,
                    sample_result=sample_collector.submit_result,
                    recent_tubers=recent_tubers,
                )
                main_loop = MainLoop(
                    device_factory=device_factory,
                    capture_thread=capture_thread,
                    encoder_reader=encoder_reader,
                    frame_processor=frame_processor,
                    store=store,
                    preview_buffer=preview_buffer,
                    frame_stream=self._frame_stream,
                    systemd_notifier=self._systemd_notifier,
                    get_thread_failure=lambda: self._thread_monitor.failure or recorder.failure,
                    is_stopping=lambda: self._is_stopping,
                )
                commands = build_command_handlers(
                    store=store,
                    switcher=switcher,
                    teaching_session=teaching_session,
                    get_status=main_loop.get_status,
                    wait_for_status=main_loop.wait_for_status,
                    reset_guard=valves.reset_guard,
                )
                web_context = WebContext(
                    site=site,
                    stats=frame_processor.stats,
                    recent_tubers=recent_tubers,
                    live_view=live_view,
                    store=store,
                    resolver=self._resolver,
                    recorder=recorder,
                    commands=commands,
                    teaching_session=teaching_session,
                    sample_collector=sample_collector,
                )
                self._start_servers(stack, listener, web_context)
                self._systemd_notifier.send_notification("READY=1")
                main_loop.run_until_stopped(self._collect_tubers)
                self._systemd_notifier.send_notification("STOPPING=1")
            self._collect_tubers(frame_processor.flush_tubers())

    def _request_stop(self, *_signal_arguments: object) -> None:
        self._is_stopping = True

    @contextmanager
    def _run_valve_process(self, pin_plan: PinPlan, recorder: Recorder) -> Iterator[ValveClient]:
        token = GuardToken(self._state_directory, is_dry_run=self._device_factory.is_dry_run)
        has_guard = pin_plan.guard is not None
        valve_config = ValveConfig(
            pin_plan, self._device_factory.site.valves.limits, guard_latched=has_guard and not token.consume_token()
        )
        with closing(ValveClient(valve_config, on_guard_reset=partial(recorder.add_change, "Guard reset"))) as valves:
            yield valves
        if has_guard and not valves.guard_latched:
            token.save_token()

    def _start_servers(self, stack: ExitStack, listener: socket.socket, web_context: WebContext) -> None:
        try:
            stack.enter_context(
                control_socket.serve_control_socket(self._state_directory, web_context.commands, self._frame_stream)
            )
        except OSError as error:
            log.warning("Other commands cannot reach this sorter, as its control socket cannot be created: %s", error)
        app = build_app(web_context, Authenticator(self._state_directory, required=not server.is_loopback(listener)))
        stack.enter_context(server.serve_app(listener, app))
        log.info("The operator's page is at %s", server.format_url(listener))

    def _collect_tubers(self, tubers: list[GradedTuber]) -> None:
        if self._device_factory.video:
            self.tubers |= {tuber.tuber_id: replace(tuber, image=None) for tuber in tubers}


def _record_fault(recorder: Recorder, fault: Fault, is_raised: bool) -> None:
    recorder.add_fault(fault.name, fault.detail, raised=is_raised)
    if is_raised:
        log.warning("Fault %s: %s. %s", fault.name, fault.detail, fault.remedy)
    else:
        log.info("Fault %s has cleared", fault.name)
