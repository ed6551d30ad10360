"""The Unix socket in the state directory, through which other commands reach a running daemon.

A request is one line: a command name and a JSON object. The response is one line of JSON. The `frames` command instead
returns a line of JSON and the raw pixels for each frame.
"""

import json
import os
import queue
import socket
import socketserver
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedReader
from pathlib import Path
from typing import Any

from spudsort.errors import InputError
from spudsort.files import chown_to_directory_owner
from spudsort.state_directory import SOCKET_FILE_NAME, open_socket_address

DEFAULT_TIMEOUT_S = 5.0
MODEL_LOAD_TIMEOUT_S = 60.0  # for a request that may load a model
MAX_REQUEST_BYTES = 8000
FALLBACK_DIRECTORY = Path("/dev/shm")  # in memory, so writable when the SD card is read-only or full
MAX_QUEUED_FRAMES = 8  # a client that falls further behind loses frames, so that the sorter never blocks

StreamedFrame = tuple[dict[str, Any], Any]  # a frame's metadata and pixels
CommandHandler = Callable[[bytes], dict[str, Any]]


class NotRunningError(InputError):
    """No daemon listens on the state directory's control socket."""

    pass


class FrameStream:
    """Streams the camera's frames to at most one client."""

    def __init__(self) -> None:
        self._queue: queue.Queue[StreamedFrame] | None = None
        self._client_lock = threading.Lock()

    def submit_frame(self, metadata: dict[str, Any], pixels: Any) -> None:
        """Queue a frame for the connected client, if there is one. Never blocks."""
        if (frame_queue := self._queue) is not None:
            with suppress(queue.Full):
                frame_queue.put_nowait((metadata, pixels))

    def stream_frames(self, write_bytes: Callable[[Any], object]) -> None:
        """Pass each queued frame to `write_bytes`, until that raises or the camera stops delivering frames."""
        if not self._client_lock.acquire(blocking=False):
            write_bytes(_encode_line({"error": "Another recording is in progress. Wait for it to end."}))
            return
        self._queue = frame_queue = queue.Queue[StreamedFrame](MAX_QUEUED_FRAMES)
        try:
            while True:
                metadata, pixels = frame_queue.get(timeout=DEFAULT_TIMEOUT_S / 2)
                write_bytes(_encode_line(metadata))
                write_bytes(pixels.tobytes())
        except queue.Empty:
            write_bytes(_encode_line({"error": "The camera delivers no frames. See: spudsort status"}))
        finally:
            self._queue = None
            self._client_lock.release()


@contextmanager
def serve_control_socket(
    state_directory: Path, commands: Mapping[str, CommandHandler], frame_stream: FrameStream
) -> Iterator[None]:
    """Serve `commands` and `frame_stream` on background threads for the duration of the context."""

    class RequestHandler(socketserver.StreamRequestHandler):
        timeout = DEFAULT_TIMEOUT_S

        def handle(self) -> None:
            with suppress(OSError):  # the client disconnected
                name_bytes, _, request_json = self.rfile.readline(MAX_REQUEST_BYTES).strip().partition(b" ")
                command_name = name_bytes.decode(errors="replace")
                if command_name == "frames":
                    frame_stream.stream_frames(self.wfile.write)
                else:
                    self.wfile.write(_encode_line(_dispatch_command(commands, command_name, request_json or b"{}")))

    with (
        socketserver.ThreadingUnixStreamServer("", RequestHandler, bind_and_activate=False) as server,
        ExitStack() as stack,
    ):
        try:
            _bind_socket(
                server.socket,
                state_directory / SOCKET_FILE_NAME,
                stack.enter_context(open_socket_address(state_directory)),
            )
        except OSError:
            path = _get_fallback_path(state_directory)
            _bind_socket(server.socket, path, str(path))
            stack.callback(path.unlink, missing_ok=True)
            chown_to_directory_owner(path, state_directory)
        server.server_activate()
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.2,), name="control", daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@contextmanager
def open_connection(
    state_directory: Path, command_name: str, request_json: bytes = b"", timeout_s: float = DEFAULT_TIMEOUT_S
) -> Iterator[BufferedReader]:
    """Send `command_name` with `request_json` to the daemon, and yield the stream of its response."""
    with ExitStack() as stack:
        client = stack.enter_context(socket.socket(socket.AF_UNIX))
        client.settimeout(timeout_s)
        try:
            _connect_socket(client, state_directory)
            client.sendall(b"%s %s\n" % (command_name.encode(), request_json))
        except PermissionError as error:
            raise InputError(
                f"{state_directory}: access to the control socket is denied. Use sudo, or join the group spudsort."
            ) from error
        except OSError as error:
            raise NotRunningError(
                f"{state_directory}: no sorter is running there. Start it, or give its state directory with --state."
            ) from error
        yield stack.enter_context(client.makefile("rb"))


def read_response(stream: BufferedReader) -> dict[str, Any]:
    """Read one line of JSON from `stream`. Raises `InputError` for an error response or a lost connection."""
    try:
        response = json.loads(stream.readline())
    except (OSError, ValueError) as error:
        raise InputError("The sorter stopped responding. See: journalctl -u spudsort") from error
    if "error" in response:
        raise InputError(response["error"])
    return response


def send_command(
    state_directory: Path, command_name: str, timeout_s: float = DEFAULT_TIMEOUT_S, /, **fields: object
) -> dict[str, Any]:
    """Send `command_name` with the request `fields`, and return the response. May raise `NotRunningError`."""
    with open_connection(state_directory, command_name, encode_request(fields), timeout_s) as stream:
        return read_response(stream)


def encode_request(fields: Mapping[str, object]) -> bytes:
    return json.dumps(fields).encode()


def _get_fallback_path(state_directory: Path) -> Path:
    """Return the socket's path for a read-only `state_directory`. Every alias of the directory gives the same path."""
    directory_stat = state_directory.stat()
    return FALLBACK_DIRECTORY / f"spudsort-{directory_stat.st_dev}-{directory_stat.st_ino}.sock"


def _bind_socket(listener: socket.socket, path: Path, address: str) -> None:
    path.unlink(missing_ok=True)
    listener.bind(address)
    path.chmod(0o660)


def _connect_socket(client: socket.socket, state_directory: Path) -> None:
    try:
        with open_socket_address(state_directory) as address:
            client.connect(address)
    except (FileNotFoundError, ConnectionRefusedError):
        path = _get_fallback_path(state_directory)
        # Any user can create a file in FALLBACK_DIRECTORY.
        if path.lstat().st_uid not in (0, os.geteuid(), state_directory.stat().st_uid):
            raise
        client.connect(str(path))


def _dispatch_command(commands: Mapping[str, CommandHandler], command_name: str, request_json: bytes) -> dict[str, Any]:
    if command_name not in commands:
        return {"error": f"The sorter has no command {command_name!r}."}
    try:
        return commands[command_name](request_json)
    except InputError as error:
        return {"error": str(error)}


def _encode_line(response: dict[str, Any]) -> bytes:
    return json.dumps(response).encode() + b"\n"
