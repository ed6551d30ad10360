"""Encode video whose frames have their own timestamps."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
from av.video.reformatter import VideoReformatter

from spudsort.arrays import Image
from spudsort.files import replace_atomically, translate_write_errors

MP4_TIME_BASE = Fraction(1, 90_000)
BT601_COLOUR_SPACE = 6  # FFmpeg's AVCOL_SPC_SMPTE170M, which its BGR conversion uses; players guess BT.709 for HD


class Codec(NamedTuple):
    name: str
    pixel_format: str
    options: dict[str, str]


CODECS = {
    ".avi": Codec("mjpeg", "yuvj420p", {"qmin": "3", "qmax": "3"}),
    ".mp4": Codec("libx264", "yuv420p", {"preset": "superfast", "crf": "23", "bf": "0"}),
}


@contextmanager
def open_timestamped_writer(
    path: Path, fps: float, size_px: tuple[int, int]
) -> Iterator[Callable[[Image, float], None]]:
    """Yield a function that writes an image at a time in seconds. `path` appears only once the video is complete.

    The suffix of `path` must be in `CODECS`. AVI timestamps are limited to multiples of 1 / `fps`.
    """
    suffix = path.suffix.lower()
    codec = CODECS[suffix]
    frame_rate = Fraction(fps).limit_denominator(1001)
    time_base = 1 / frame_rate if suffix == ".avi" else MP4_TIME_BASE
    width_px, height_px = (length_px // 2 * 2 for length_px in size_px)  # chroma subsampling needs even dimensions
    reformatter = VideoReformatter()
    last_timestamp = -1

    def write_frame(image: Image, time_s: float) -> None:
        nonlocal last_timestamp
        timestamp = round(time_s / time_base)
        if timestamp > last_timestamp:
            last_timestamp = timestamp
            frame = av.VideoFrame.from_ndarray(image[:height_px, :width_px], "bgr24")
            frame = reformatter.reformat(frame, format=codec.pixel_format, threads=1)
            frame.pts = timestamp
            frame.time_base = time_base
            assert isinstance(stream, av.VideoStream)
            container.mux(stream.encode(frame))

    with translate_write_errors(path), replace_atomically(path) as temporary_path:
        try:
            with av.open(str(temporary_path.absolute()), "w", suffix[1:]) as container:
                stream = container.add_stream(codec.name, frame_rate, options=codec.options)
                assert isinstance(stream, av.VideoStream)
                stream.time_base = time_base
                stream.codec_context.time_base = time_base
                stream.codec_context.width = width_px
                stream.codec_context.height = height_px
                stream.codec_context.pix_fmt = codec.pixel_format
                stream.codec_context.colorspace = BT601_COLOUR_SPACE
                stream.codec_context.thread_count = 1  # no encoder thread may add to the sorter's CPU time
                container.start_encoding()
                yield write_frame
                container.mux(stream.encode())
        except av.FFmpegError as error:
            raise OSError(errno.EIO, error.strerror) from error
