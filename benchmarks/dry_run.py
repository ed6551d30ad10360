"""Run the daemon in real time on a referee's clips, and score its pin log.

    python benchmarks/dry_run.py REFEREE CLIP... [--threads N] [--viewers N] [--state DIR]

Each CLIP is a directory that benchmarks/referee.py has rendered. Pin log times are relative to the start of the video.
`--viewers` adds HTTP clients that send the operator page's requests; the first of them never reads its responses.
`--state` takes a state directory from benchmarks/big_lot.py, and adds a client that fetches its report every second.
"""

import argparse
import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

FetchPath = Callable[[str], bytes]


def read_pulses(pin_log_path: Path) -> list[dict[str, float]]:
    on_since_s = {}
    pulses = []
    for at_s, pin, level in map(str.split, pin_log_path.read_text().splitlines()):
        if level == "1":
            on_since_s[pin] = float(at_s)
        else:
            pulses.append({"pin": int(pin), "on_s": on_since_s.pop(pin), "off_s": float(at_s)})
    return pulses


def read_peak_memory_mb(pid: int) -> float:
    """Return the sum of the peak resident set sizes of process `pid` and its descendants."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    tasks = Path(f"/proc/{pid}/task").iterdir()
    child_pids = [int(child_pid) for task in tasks for child_pid in (task / "children").read_text().split()]
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6 + sum(map(read_peak_memory_mb, child_pids))


def poll_daemon(port: int, interval_s: float, send_requests: Callable[[FetchPath, int], object]) -> list[float]:
    """Call `send_requests` every `interval_s` until the connection closes. Return the duration of each call."""

    def fetch_path(path: str) -> bytes:
        connection.request("GET", path)
        response = connection.getresponse()
        assert response.status == 200, f"GET {path} returned status {response.status}"
        return response.read()

    durations_s = []
    with closing(HTTPConnection("127.0.0.1", port)) as connection, suppress(OSError, HTTPException):
        for iteration in count():
            started_s = time.monotonic()
            send_requests(fetch_path, iteration)
            durations_s.append(time.monotonic() - started_s)
            time.sleep(max(interval_s - durations_s[-1], 0))
    return durations_s


def run_page_client(port: int) -> list[float]:
    """Poll the live view and the status as the operator page does, and fetch each reject's thumbnail once."""
    fetched_paths = set()

    def send_requests(fetch_path: FetchPath, iteration: int) -> None:
        fetch_path("/api/belt")
        if iteration % 4 == 0:
            for reject in json.loads(fetch_path("/api/now"))["rejects"]:
                thumbnail_path = reject["picture"]
                if thumbnail_path and thumbnail_path not in fetched_paths:
                    fetched_paths.add(thumbnail_path)
                    fetch_path(thumbnail_path)

    return poll_daemon(port, 0.1, send_requests)


def run_stalled_client(port: int) -> None:
    """Request the live view repeatedly without reading any response."""
    with socket.socket() as client_socket, suppress(OSError):
        client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2000)
        client_socket.connect(("127.0.0.1", port))
        while True:
            client_socket.sendall(b"GET /api/belt HTTP/1.1\r\nHost: localhost\r\n\r\n")
            time.sleep(0.1)


def score_dry_run(args: argparse.Namespace, clip_directory: Path, scratch_directory: Path) -> dict[str, object]:
    pin_log_path = scratch_directory / "pins.log"
    result_path = scratch_directory / "result.json"
    options = ["--port", 0, "--threads", args.threads, "--state", args.state or scratch_directory]
    options += ["--site", clip_directory / "site.yaml", "--video", clip_directory / "belt.avi"]
    options += ["--pin-log", pin_log_path, "--result", result_path]
    command = [sys.executable, "-m", "spudsort", "run", *map(str, options)]
    memory_mb = 0.0
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon, ThreadPoolExecutor(100) as pool:
        assert daemon.stderr
        port = next(int(match[1]) for line in daemon.stderr if (match := re.search(r"http://.*:(\d+)$", line)))
        pool.submit(sys.stderr.writelines, daemon.stderr)
        if args.viewers:
            pool.submit(run_stalled_client, port)
        page_clients = [pool.submit(run_page_client, port) for _ in range(args.viewers - 1)]
        report_client: Future[list[float]] | None = None
        if args.state:
            report_client = pool.submit(poll_daemon, port, 1, lambda fetch_path, _: fetch_path("/lots/1.html"))
        while daemon.poll() is None:
            with suppress(OSError, KeyError):  # the process may exit while /proc is being read
                memory_mb = max(memory_mb, read_peak_memory_mb(daemon.pid))
            time.sleep(0.5)
    result_path.write_text(json.dumps(json.loads(result_path.read_text()) | {"pulses": read_pulses(pin_log_path)}))
    score_command = [sys.executable, args.referee / "score.py", clip_directory / "truth.json", result_path]
    metrics = {
        "clip": clip_directory.name,
        "memory_mb": round(memory_mb),
        "live_view_requests": sum(len(client.result()) for client in page_clients),
    }
    if report_client:
        durations_s = report_client.result()
        metrics |= {"reports": len(durations_s), "max_report_s": round(max(durations_s), 3)}
    return metrics | json.loads(subprocess.check_output(score_command))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("referee", type=Path)
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--threads", default="1")
    parser.add_argument("--viewers", type=int, default=0)
    parser.add_argument("--state", type=Path)
    args = parser.parse_args()
    for clip_directory in args.clips:
        with TemporaryDirectory() as scratch_directory:
            print(json.dumps(score_dry_run(args, clip_directory, Path(scratch_directory))), flush=True)


if __name__ == "__main__":
    main()
