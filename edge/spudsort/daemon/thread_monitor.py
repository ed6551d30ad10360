"""Detect when any thread of the daemon ends with an exception, so that the main loop can raise a fault."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class ThreadMonitor:
    def __init__(self) -> None:
        self.failure: str | None = None  # describes the first failure; only a restart recreates the thread

    @contextmanager
    def watch_threads(self) -> Iterator[None]:
        """Replace `threading.excepthook` for the duration of the context."""
        previous_hook = threading.excepthook
        threading.excepthook = self._record_failure
        try:
            yield
        finally:
            threading.excepthook = previous_hook

    def _record_failure(self, event: threading.ExceptHookArgs) -> None:
        thread_name = event.thread.name if event.thread else "unknown"
        description = f"the {thread_name} thread ended with {event.exc_type.__name__}"
        self.failure = self.failure or description
        log.error("Thread failure: %s", description, exc_info=event.exc_value)
