"""Validate the options of `spudsort run`, acquire the locks, and start the service."""

import json
import logging
import socket
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from spudsort.config.site import WebConfig
from spudsort.daemon.devices import DeviceFactory, validate_dry_run_options
from spudsort.errors import InputError
from spudsort.files import translate_write_errors, write_file_atomically
from spudsort.inference.model import load_site_model
from spudsort.media.video import Video
from spudsort.replay import serialize_tubers
from spudsort.service import Service
from spudsort.site_loader import load_site, load_site_for_video
from spudsort.sorting.sorter import Sorter
from spudsort.state_directory import DEFAULT_STATE_DIRECTORY, lock_path
from spudsort.web import server


@dataclass(frozen=True, slots=True)
class LaunchOptions:
    site_file: Path
    state_directory: Path | None
    port: int | None
    model_directory: Path | None
    thread_count: int
    video_file: Path | None
    pin_log: Path | None
    result_file: Path | None


def launch_daemon(options: LaunchOptions) -> None:
    video = Video(options.video_file) if options.video_file else None
    device_factory = DeviceFactory(
        load_site_for_video(options.site_file, video) if video else load_site(options.site_file, check_wiring=True),
        video,
        options.pin_log,
    )
    validate_dry_run_options(device_factory, options.result_file)
    service = run_service(
        device_factory,
        options.state_directory,
        options.port,
        options.model_directory,
        options.thread_count,
        site_file=options.site_file,
    )
    if options.result_file:
        result = {"tubers": serialize_tubers(service.tubers.values(), service.origin_s)}
        with translate_write_errors(options.result_file):
            write_file_atomically(options.result_file, json.dumps(result))
    if video and video.error_message:
        raise InputError(video.error_message)


def run_service(
    device_factory: DeviceFactory,
    state_directory: Path | None,
    port: int | None,
    model_directory: Path | None,
    thread_count: int,
    *,
    site_file: Path | None = None,
) -> Service:
    """Run the service until it stops, and return it.

    `state_directory` defaults to `DEFAULT_STATE_DIRECTORY`, or to a temporary directory in a dry run. `port` defaults
    to the site's `web.port`. `model_directory`, if given, overrides the operator's selection.
    """
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    with ExitStack() as stack:
        host = device_factory.site.web.host
        if state_directory is None and device_factory.is_dry_run:
            # A dry run must not write to the machine's records. It has no password, so it listens on loopback only.
            state_directory = Path(stack.enter_context(TemporaryDirectory()))
            host = WebConfig().host
        state_directory = state_directory or DEFAULT_STATE_DIRECTORY
        with translate_write_errors(state_directory):
            state_directory.mkdir(exist_ok=True)
        stack.enter_context(lock_path(state_directory))
        stack.enter_context(device_factory.acquire_locks())
        listener = stack.enter_context(_open_web_listener(device_factory, host, port, state_directory))
        sorter = Sorter(device_factory.site, load_site_model(device_factory.site, model_directory, thread_count))
        service = Service(
            device_factory,
            sorter,
            state_directory,
            thread_count,
            is_pinned=model_directory is not None,
            site_file=site_file,
        )
        service.run_until_stopped(listener)
    return service


def _open_web_listener(
    device_factory: DeviceFactory, host: str, port: int | None, state_directory: Path
) -> socket.socket:
    try:
        return server.open_listener(host, device_factory.site.web.port if port is None else port, state_directory)
    except InputError:
        if port is None and device_factory.is_dry_run:  # the real sorter may be using the configured port
            return server.open_listener(host, 0, state_directory)
        raise
