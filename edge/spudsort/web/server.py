"""Open the HTTP listening socket, and serve the application on a dedicated thread."""

import ipaddress
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import uvicorn
from starlette.types import ASGIApp

from spudsort.errors import InputError
from spudsort.web.password import is_valid_hash, read_password_hash

MAX_CONNECTIONS = 200  # a browser opens up to six
DEAD_PEER_TIMEOUT_S = 30


def open_listener(host: str, port: int, state_directory: Path) -> socket.socket:
    """Listen on `host` and `port`. A non-loopback `host` requires a password in `state_directory`."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host} port {port} ({error.strerror}). Choose another with --port."
        ) from error
    if not is_loopback(listener) and not is_valid_hash(read_password_hash(state_directory) or ""):
        listener.close()
        raise InputError(
            f"Listening on {host} exposes the page to the network, which requires a password. "
            f"Set one: sudo spudsort password --state {state_directory}"
        )
    # Accepted sockets inherit these options, so a client that disconnects or stops reading frees its slot.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, DEAD_PEER_TIMEOUT_S)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * DEAD_PEER_TIMEOUT_S)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def format_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = f"{socket.gethostname()}.local"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def serve_app(listener: socket.socket, app: ASGIApp) -> Iterator[None]:
    """Serve `app` on `listener` until the block exits."""
    config = uvicorn.Config(
        app,
        log_config=None,
        log_level="error",
        lifespan="off",
        ws="none",
        proxy_headers=False,  # else a local client could evade the sign-in rate limit with X-Forwarded-For
        server_header=False,
        limit_concurrency=MAX_CONNECTIONS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="web", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join(1)
