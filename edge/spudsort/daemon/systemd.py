"""Send readiness notifications and watchdog pings to systemd."""

import os
import socket
from contextlib import suppress


class SystemdNotifier:
    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")  # removed, so that the valve process does not inherit it
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._watchdog_interval_s = int(os.environ.get("WATCHDOG_USEC", "0")) / 1e6 / 4
        self._last_ping_at_s = float("-inf")

    def send_notification(self, message: str) -> None:
        if self._address:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(BlockingIOError):
                notify_socket.sendto(message.encode(), socket.MSG_DONTWAIT, self._address)

    def ping_watchdog(self, now_s: float) -> None:
        """Send a ping if a quarter of the watchdog's timeout has passed since the last ping."""
        if self._watchdog_interval_s and now_s - self._last_ping_at_s >= self._watchdog_interval_s:
            self._last_ping_at_s = now_s
            self.send_notification("WATCHDOG=1")
