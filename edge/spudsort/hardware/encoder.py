"""Count a belt encoder's edges, with the kernel's timestamps."""

import bisect
import math
import threading
from collections import deque
from collections.abc import Iterable
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING

from spudsort.hardware.quadrature import STEPS_PER_CYCLE, QuadratureDecoder

if TYPE_CHECKING:
    from gpiod import EdgeEvent

KERNEL_BUFFER_EVENTS = 1024  # the kernel's maximum; its default of 16 is 8 ms of a fast belt
READ_INTERVAL_S = 0.01
HISTORY_COUNTS = 8192
MAX_COUNT_PERIOD_S = 0.05  # counts further apart than this have a standstill between them


class EdgeHistory:
    """The count over time of one channel's rising edges.

    The kernel numbers every edge, including those dropped from a full buffer, so a lost edge loses no distance.
    """

    def __init__(self, capacity: int = HISTORY_COUNTS) -> None:
        self.lost_edge_count = 0
        self._samples = deque([(-math.inf, 0.0)], capacity)  # time and count

    def add_events(self, events: Iterable["EdgeEvent"]) -> None:
        for event in events:
            self.lost_edge_count += event.line_seqno - round(self._samples[-1][1]) - 1
            self._samples.append((event.timestamp_ns / 1e9, event.line_seqno))

    def get_count_at(self, at_s: float) -> float:
        """Return the count at `at_s`, interpolated between edges unless a standstill separates them."""
        index = max(bisect.bisect(self._samples, at_s, key=itemgetter(0)), 1)
        before_s, count = self._samples[index - 1]
        if index == len(self._samples) or at_s <= before_s:
            return count
        after_s, next_count = self._samples[index]
        if after_s - before_s > MAX_COUNT_PERIOD_S * abs(next_count - count):
            return count
        return count + (next_count - count) * (at_s - before_s) / (after_s - before_s)


class QuadratureHistory(EdgeHistory):
    """The signed count over time of two channels: one count per full cycle, in steps of a quarter."""

    def __init__(self, pin_a: int, *, level_a: bool, level_b: bool) -> None:
        """`pin_a` is channel A's line offset. `level_a` and `level_b` are the levels before the first event."""
        super().__init__(STEPS_PER_CYCLE * HISTORY_COUNTS)
        self._pin_a = pin_a
        self._decoder = QuadratureDecoder(level_a=level_a, level_b=level_b)

    def add_events(self, events: Iterable["EdgeEvent"]) -> None:
        # Each line has its own interrupt thread, so the kernel may queue the two channels out of order.
        for event in sorted(events, key=attrgetter("global_seqno")):
            if self._decoder.add_edge(
                int(event.line_offset != self._pin_a),
                level=event.event_type is event.Type.RISING_EDGE,
                line_seqno=event.line_seqno,
                global_seqno=event.global_seqno,
            ):
                self._samples.append((event.timestamp_ns / 1e9, self._decoder.step_count / STEPS_PER_CYCLE))
        self.lost_edge_count = self._decoder.lost_edge_count


class Encoder:
    def __init__(self, chip: str | None, pin: int, pin_b: int | None = None) -> None:
        """Claim `pin` (channel A) and `pin_b` on `chip`. Without `pin_b`, travel in either direction counts up."""
        import gpiod
        from gpiod.line import Bias, Clock, Edge, Value

        from spudsort.hardware.gpiod_pins import CONSUMER, find_chip

        pins = [pin] if pin_b is None else [pin, pin_b]
        settings = gpiod.LineSettings(
            edge_detection=Edge.RISING if pin_b is None else Edge.BOTH, bias=Bias.PULL_UP, event_clock=Clock.MONOTONIC
        )
        self._request = gpiod.request_lines(
            str(find_chip(chip)), dict.fromkeys(pins, settings), CONSUMER, KERNEL_BUFFER_EVENTS
        )
        if pin_b is None:
            self._history = EdgeHistory()
        else:
            level_a, level_b = (value is Value.ACTIVE for value in self._request.get_values(pins))
            self._history = QuadratureHistory(pin, level_a=level_a, level_b=level_b)
        self._lock = threading.Lock()
        self._close_requested = threading.Event()
        self._reader = threading.Thread(target=self._run_reader, name="encoder", daemon=True)
        self._reader.start()

    @property
    def lost_edge_count(self) -> int:
        return self._history.lost_edge_count

    def get_count_at(self, at_s: float) -> float:
        with self._lock:
            self._read_events()
            return self._history.get_count_at(at_s)

    def close(self) -> None:
        self._close_requested.set()
        self._reader.join()
        self._request.release()

    def _read_events(self) -> None:
        events: list[EdgeEvent] = []
        while len(events) < KERNEL_BUFFER_EVENTS and self._request.wait_edge_events(0):
            events += self._request.read_edge_events()
        self._history.add_events(events)

    def _run_reader(self) -> None:
        while not self._close_requested.wait(READ_INTERVAL_S):
            with self._lock:
                self._read_events()
