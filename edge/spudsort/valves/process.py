"""The valve process. It owns the pins, and closes every valve when the sorter times out or exits.

The process imports no numpy or OpenCV. After startup, its only blocking call is `select` on its socket.
"""

import gc
import os
import select
import signal
import socket
import sys
import time
from contextlib import closing

from spudsort.hardware.pins import PinError, open_pins
from spudsort.valves.controller import ValveController
from spudsort.valves.messages import ValveConfig, receive_message, send_message

REAL_TIME_PRIORITY = 40  # below the kernel's interrupt threads, which run at 50
POLL_INTERVAL_S = 0.005  # bounds the latency of detecting an open guard
STATUS_INTERVAL_S = 0.025


def run_valve_loop(connection: socket.socket) -> None:
    """Read a `ValveConfig` from `connection`, then drive the pins until the peer disconnects or a signal arrives."""
    config = receive_message(connection)
    if not isinstance(config, ValveConfig):
        return
    received_signals: list[int] = []
    for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGABRT, signal.SIGQUIT):
        signal.signal(signal_number, lambda received_signal, _frame: received_signals.append(received_signal))
    os.chdir("/dev/shm")  # on import, lgpio creates a FIFO in the working directory; the SD card may not be writable
    try:
        pins = open_pins(config.pins)
    except PinError as error:
        send_message(connection, error)
        return
    with closing(pins):
        controller = ValveController(config, pins, time.monotonic)
        has_real_time_priority = _request_real_time_priority()
        next_status_at_s = 0.0
        gc.freeze()  # a full garbage collection then has almost no objects to traverse
        while not received_signals:
            next_edge_s = controller.update_outputs()
            if time.monotonic() >= next_status_at_s:
                status = controller.pop_status()
                next_status_at_s = time.monotonic() + STATUS_INTERVAL_S
                status.has_real_time_priority = has_real_time_priority
                send_message(connection, status)
            timeout_s = min(max(next_edge_s - time.monotonic(), 0), POLL_INTERVAL_S)
            if select.select([connection], [], [], timeout_s)[0]:
                if (message := receive_message(connection)) is None:
                    break
                controller.handle_message(message)
    send_message(connection, controller.pop_status())


def _request_real_time_priority() -> bool:
    try:
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(REAL_TIME_PRIORITY))
    except PermissionError:
        return False
    return True


if __name__ == "__main__":
    run_valve_loop(socket.socket(fileno=int(sys.argv[1])))
