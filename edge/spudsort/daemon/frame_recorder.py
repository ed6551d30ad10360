"""Record a running sorter's frames. The calling process encodes and writes them, so the sorter is not slowed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from spudsort.daemon.control_socket import open_connection, read_response
from spudsort.errors import InputError
from spudsort.files import sync_directory, sync_path, translate_write_errors
from spudsort.media.video import FRAME_TIMES_HEADER, get_frame_times_path, open_video_writer


def record_frames(
    state_directory: Path, path: Path, duration_s: float, report_progress: Callable[[float], None] = lambda _: None
) -> int:
    """Write `duration_s` of video to `path`, and each frame's time and encoder count to a CSV file next to it.

    Ctrl-C ends the recording early. `report_progress` receives a fraction from 0 to 1. Returns the frame count.
    """
    if existing_paths := [file for file in (path, get_frame_times_path(path)) if file.exists()]:
        raise InputError(f"{existing_paths[0]}: exists already. Choose another name.")
    frame_count = 0
    with open_connection(state_directory, "frames") as stream:
        first_metadata = metadata = read_response(stream)
        height_px, width_px, _ = first_metadata["shape"]
        with (
            _sync_on_exit(path, get_frame_times_path(path)),
            open_video_writer(path, first_metadata["fps"], (width_px, height_px)) as write_frame,
            translate_write_errors(get_frame_times_path(path)),
            get_frame_times_path(path).open("w", buffering=1, encoding="utf-8") as times_file,
            suppress(KeyboardInterrupt),
        ):
            times_file.write(",".join(FRAME_TIMES_HEADER) + "\n")
            while (at_s := metadata["exposed_at_s"] - first_metadata["exposed_at_s"]) < duration_s:
                pixels = stream.read(height_px * width_px * 3)
                if len(pixels) == height_px * width_px * 3:
                    times_file.write(f"{at_s:.6f},{'' if metadata['count'] is None else round(metadata['count'], 2)}\n")
                    write_frame(np.frombuffer(pixels, np.uint8).reshape(height_px, width_px, 3))
                    frame_count += 1
                report_progress(at_s / duration_s)
                metadata = read_response(stream)
    return frame_count


@contextmanager
def _sync_on_exit(*paths: Path) -> Iterator[None]:
    """Flush `paths` to the disk, also after an error.

    A recording is written in place and not renamed at its end, so that an interruption loses no frames.
    """
    try:
        yield
    finally:
        for path in filter(Path.is_file, paths):
            with translate_write_errors(path):
                sync_path(path)
                sync_directory(path.parent)
