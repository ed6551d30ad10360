"""Start and supervise the valve process, exchange messages with it, and deactivate the outputs if it exits."""

import itertools
import logging
import select
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from spudsort.errors import InputError
from spudsort.hardware.pins import PinError
from spudsort.valves.failsafe import deactivate_outputs
from spudsort.valves.messages import KeepAlive, ResetGuard, ValveConfig, ValveStatus, receive_message, send_message

KEEP_ALIVE_INTERVAL_S = 0.04
STARTUP_TIMEOUT_S = 10.0
RESPONSE_TIMEOUT_S = 0.16
RESTART_DELAY_S = 1.0
EXIT_TIMEOUT_S = 2.0  # for the process to exit after closing its socket; the pins are already released
PROCESS_EXITED_FAULT = "valve_process", "the valve process exited"
RESET_EXPIRY_S = 1.0
RESET_TIMEOUT_S = 2.0  # longer than RESET_EXPIRY_S, so a request that timed out can no longer be accepted

log = logging.getLogger(__name__)


class ValveConnection(Protocol):
    is_ready: bool
    fault: tuple[str, str] | None  # the fault's name and detail

    def send_message(self, message: object) -> bool: ...

    def pop_statuses(self) -> list[ValveStatus]: ...


class ValveClient:
    def __init__(self, config: ValveConfig, *, on_guard_reset: Callable[[], None] = lambda: None) -> None:
        """`on_guard_reset` is called on the supervisor thread for each reset that the valve process accepts."""
        self.fault: tuple[str, str] | None = "valve_process", "the valve process has not started"
        self.is_ready = False
        self.guard_latched = config.guard_latched  # as last reported; a restarted valve process starts with it
        self._config = config
        self._on_guard_reset = on_guard_reset
        self._reset_ids = itertools.count(1)
        self._answered_reset_id = 0
        self._accepted_reset_id = 0
        self._reset_answered = threading.Condition()
        self._statuses: deque[ValveStatus] = deque(maxlen=1000)
        self._socket: socket.socket | None = None
        self._startup_finished = threading.Event()
        self._close_requested = threading.Event()
        self._supervisor_thread = threading.Thread(target=self._supervise_process, name="valves", daemon=True)
        self._supervisor_thread.start()
        self._startup_finished.wait(STARTUP_TIMEOUT_S)

    def send_message(self, message: object) -> bool:
        connection = self._socket
        return self.is_ready and connection is not None and send_message(connection, message)

    def pop_statuses(self) -> list[ValveStatus]:
        return [self._statuses.popleft() for _ in range(len(self._statuses))]

    def request_guard_reset(self) -> int | None:
        """Send a reset without blocking, for signal handlers. Returns the request ID, or None if the send failed."""
        request = ResetGuard(next(self._reset_ids), time.monotonic() + RESET_EXPIRY_S)
        return request.request_id if self.send_message(request) else None

    def reset_guard(self) -> None:
        """Release the guard's latch. Raises `InputError` unless the valve process confirms it."""
        with self._reset_answered:
            request_id = self.request_guard_reset()
            if request_id is None or not self._reset_answered.wait_for(
                lambda: self._answered_reset_id >= request_id, RESET_TIMEOUT_S
            ):
                raise InputError("The valve process did not confirm the reset. See: spudsort status")
            if self._accepted_reset_id < request_id:
                raise InputError("The guard is still open. Close it, then reset.")

    def close(self) -> None:
        self._close_requested.set()
        self._supervisor_thread.join()

    def _supervise_process(self) -> None:
        while not self._close_requested.is_set():
            try:
                self._run_process()
            except OSError as error:
                self.fault = "valve_process", f"the valve process cannot be started ({error})"
            self._startup_finished.set()
            self._close_requested.wait(RESTART_DELAY_S)

    def _run_process(self) -> None:
        parent_socket, child_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with parent_socket:
            with child_socket:
                command = [sys.executable, "-m", "spudsort.valves.process", str(child_socket.fileno())]
                # A new session prevents a terminal's Ctrl-Z from suspending the valve process too.
                child = subprocess.Popen(command, pass_fds=[child_socket.fileno()], cwd="/", start_new_session=True)
            self._socket = parent_socket
            fault = "valve_process", "the supervisor thread failed"
            try:
                fault = self._exchange_messages(parent_socket)
            finally:
                self._stop_process(child, fault)

    def _stop_process(self, child: subprocess.Popen[bytes], fault: tuple[str, str]) -> None:
        was_ready = self.is_ready
        self.is_ready = False
        self._socket = None
        if self._close_requested.is_set() and fault == PROCESS_EXITED_FAULT:
            with suppress(subprocess.TimeoutExpired):
                child.wait(EXIT_TIMEOUT_S)
        child.kill()
        if child.wait() != 0 or not self._close_requested.is_set():
            self.guard_latched |= was_ready  # the guard may have opened after the last status
            self._handle_process_failure(fault)

    def _exchange_messages(self, connection: socket.socket) -> tuple[str, str]:
        """Exchange messages until the process exits or times out. Returns the fault's name and detail."""
        send_message(connection, replace(self._config, guard_latched=self.guard_latched))
        # Count `select` timeouts and not elapsed time, so that suspending this process does not time out the child.
        timeout_count = 0
        next_keep_alive_at_s = 0.0
        while timeout_count * KEEP_ALIVE_INTERVAL_S < (RESPONSE_TIMEOUT_S if self.is_ready else STARTUP_TIMEOUT_S):
            if self._close_requested.is_set():
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_WR)  # on EOF, the child closes every valve and exits
            elif self.is_ready and time.monotonic() >= next_keep_alive_at_s:
                next_keep_alive_at_s = time.monotonic() + KEEP_ALIVE_INTERVAL_S / 2
                send_message(connection, KeepAlive())
            if not select.select([connection], [], [], KEEP_ALIVE_INTERVAL_S)[0]:
                timeout_count += 1
                continue
            message = receive_message(connection)
            timeout_count = 0
            if isinstance(message, PinError):
                return "pins_unavailable", str(message)
            if not isinstance(message, ValveStatus):
                return PROCESS_EXITED_FAULT
            self._statuses.append(message)
            self._update_guard_state(message)
            self.is_ready = True
            self.fault = None
            self._startup_finished.set()
        return "valve_process", "the valve process timed out, and was killed"

    def _update_guard_state(self, status: ValveStatus) -> None:
        self.guard_latched = status.guard_latched
        with self._reset_answered:
            if status.accepted_reset_id > self._accepted_reset_id:
                self._accepted_reset_id = status.accepted_reset_id
                self._on_guard_reset()
            if status.answered_reset_id > self._answered_reset_id:
                self._answered_reset_id = status.answered_reset_id
                self._reset_answered.notify_all()

    def _handle_process_failure(self, fault: tuple[str, str]) -> None:
        name, detail = fault
        if name == "valve_process":
            try:
                deactivate_outputs(self._config.pins)
                detail += "; the pins have been made safe"
            except PinError as error:
                detail += f"; THE PINS COULD NOT BE MADE SAFE ({error})"
            log.error("Valve process failure: %s", detail)
        self.fault = name, detail
