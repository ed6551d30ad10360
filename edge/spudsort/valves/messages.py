"""The messages between the sorter and the valve process, sent over a socket pair that is private to the two."""

import math
import pickle
import socket
from dataclasses import dataclass, field

from spudsort.hardware.pins import PinPlan
from spudsort.valves.scheduler import PulseLimits
from spudsort.valves.shot import BeltState, Shot

MAX_MESSAGE_BYTES = 200_000


@dataclass(frozen=True, slots=True)
class ValveConfig:
    pins: PinPlan
    limits: PulseLimits
    guard_latched: bool = True  # the latch's initial state; ignored without a guard pin


@dataclass(frozen=True, slots=True)
class ValveCommand:
    armed: bool
    feed_permitted: bool
    belt: BeltState
    shots: tuple[Shot, ...] = ()


@dataclass(frozen=True, slots=True)
class KeepAlive:
    """Sent periodically to show that the sorter process is running."""


@dataclass(frozen=True, slots=True)
class ResetGuard:
    """An operator's explicit request to release the guard's latch."""

    request_id: int = 0  # increases with each request; `ValveStatus` echoes it
    expires_at_s: float = math.inf  # a request that arrives later is rejected, as its sender has stopped waiting


@dataclass(slots=True)
class ValveStatus:
    """The state of the inputs, and the events since the previous status."""

    air_lost: bool = False
    guard_open: bool = False
    guard_latched: bool = False
    answered_reset_id: int = 0  # of the last ResetGuard that was received
    accepted_reset_id: int = 0  # of the last ResetGuard that was accepted
    has_real_time_priority: bool = False
    fired_pins: list[int] = field(default_factory=list)
    lateness_s: list[float] = field(default_factory=list)  # of each edge
    fired_tuber_ids: list[int] = field(default_factory=list)
    late_tuber_ids: list[int] = field(default_factory=list)
    discarded_tuber_ids: list[int] = field(default_factory=list)  # disarmed or abandoned before firing


def send_message(connection: socket.socket, message: object) -> bool:
    """Send `message` without blocking, because the peer may be hung. Returns False if the send failed."""
    try:
        connection.send(pickle.dumps(message), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


def receive_message(connection: socket.socket) -> object:
    """Return the next message, or None if the peer has closed the connection."""
    try:
        payload = connection.recv(MAX_MESSAGE_BYTES)
    except OSError:
        return None
    return pickle.loads(payload) if payload else None
