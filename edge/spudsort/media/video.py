"""Read and write video files."""

import itertools
import math
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import av
import cv2
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from spudsort.arrays import Image
from spudsort.cameras.base import Frame
from spudsort.errors import InputError
from spudsort.files import read_csv_rows, translate_write_errors

MAX_FRAME_PIXELS = 36_000_000  # 8K video has 33 million
CODECS = {".avi": "MJPG", ".mp4": "mp4v"}
FRAME_TIMES_HEADER = ("exposed_at_s", "encoder_count")
MAX_FRAME_TIMES_BYTES = 20_000_000
PROBE_PACKET_COUNT = 120
READ_BUFFER_BYTES = 1 << 18
MAX_ROUNDING_S = Fraction(1, 1000)  # Matroska and FLV store timestamps in milliseconds
MAX_BACKWARD_STEP_S = 0.5  # a larger step is a restart of the clock, as in concatenated files
DURATION_TOLERANCE_S = 0.3  # for a container's duration, which includes padding and the last frame's display time
STREAMED_AVI_FRAME_COUNT = 1 << 30  # FFmpeg's placeholder in an AVI that was written to a pipe
DEMUX_ERRORS = (av.FFmpegError, OSError, IndexError)  # PyAV 17 raises IndexError if corrupt data adds a stream
UNDECODABLE_MESSAGE = "contains no frame that can be decoded. The file is truncated or is not a video. Record it again."


class DecodedFrame(NamedTuple):
    frame: av.VideoFrame
    frame_index: int
    timestamp: int | None  # in units of the stream's time base


class Video:
    """A video file, whose first frame is at time 0.

    Frame times come from the first of: the `fps` argument, a `NAME.frames.csv` beside the file, the file's timestamps.
    """

    def __init__(self, path: Path, fps: float | None = None) -> None:
        """With `fps`, frame i is exposed at i / fps, regardless of the file's timestamps."""
        if not path.is_file():
            raise InputError(f"{path}: there is no such video. Check the path.")
        if path.stat().st_size == 0:
            raise InputError(f"{path}: is empty. Record or copy the video again.")
        self.path = path
        self.error_message: str | None = None  # set once `iter_frames` finds the file truncated or corrupt
        self._fixed_fps = fps
        self._recorded_times = (
            _read_frame_times(get_frame_times_path(path)) if get_frame_times_path(path).exists() else None
        )
        with _open_container(path) as container:
            stream = container.streams.video[0]
            self._time_base = _to_fraction(stream.time_base) or Fraction(1)
            self._stream_fps = _measure_frame_rate(container)
            duration_s = _get_stream_duration_s(stream) or (container.duration or 0) / av.time_base
        # An estimate for progress bars; 0 if the file states no duration.
        self.estimated_frame_count = round(duration_s * (self._stream_fps or 0))
        with _open_container(path) as container:
            first_frame = next(_Decoder(container).decode_frames(), None)
        if first_frame is None:
            raise InputError(f"{path}: {UNDECODABLE_MESSAGE}")
        self._coded_size_px = (first_frame.frame.width, first_frame.frame.height)
        self._quarter_turns = round(first_frame.frame.rotation / 90) % 4  # counterclockwise, from the display matrix
        self.size_px = (
            (first_frame.frame.height, first_frame.frame.width) if self._quarter_turns % 2 else self._coded_size_px
        )
        self.estimated_frame_count = self.estimated_frame_count or _count_packets(path)

    @property
    def has_frame_rate(self) -> bool:
        """False for a raw stream, until `set_frame_rate` is called."""
        return self._find_frame_rate() is not None

    @property
    def fps(self) -> float:
        """The typical frame rate. Raises `InputError` unless `has_frame_rate`."""
        fps = self._find_frame_rate()
        if fps is None:
            raise InputError(
                f"{self.path}: has no timestamps, so its frame rate is unknown. "
                "State it as camera.fps in the site file, or give `spudsort replay` the option --fps."
            )
        return fps

    def set_frame_rate(self, fps: float) -> None:
        """Expose frame i at i / `fps`."""
        self._fixed_fps = fps

    def iter_frames(self) -> Iterator[Frame]:
        """Decode the file from its start. Times increase strictly: a frame that repeats a timestamp is skipped."""
        frame_count = 0
        time_s = 0.0
        reformatter = VideoReformatter()
        with _open_container(self.path) as container:
            decoder = _Decoder(container)
            for decoded, time_s, encoder_count in self._assign_times(decoder.decode_frames()):
                frame_count += 1
                yield Frame(self._convert_to_image(decoded.frame, reformatter), time_s, encoder_count)
            if self.error_message:
                return
            if decoder.is_truncated(1 / self.fps):
                extent = f"{frame_count} frames ({time_s:.1f} s)"
                self.error_message = (
                    f"{self.path}: is truncated after {extent}. Copy or record it again to sort the rest."
                )
            elif decoder.error_count:
                extent = f"{decoder.error_count} of its {frame_count + decoder.error_count} frames"
                self.error_message = f"{self.path}: is corrupt: {extent} cannot be decoded. Copy or record it again."

    def _find_frame_rate(self) -> float | None:
        if self._fixed_fps or self._stream_fps:
            return self._fixed_fps or float(self._stream_fps or 0)
        intervals_s = [later[0] - earlier[0] for earlier, later in itertools.pairwise(self._recorded_times or [])]
        return 1 / statistics.median(intervals_s) if intervals_s else None

    def _assign_times(self, frames: Iterator[DecodedFrame]) -> Iterator[tuple[DecodedFrame, float, float | None]]:
        """Yield each frame with its exposure time and its encoder count."""
        fps = self.fps
        if self._recorded_times is not None:
            for decoded in frames:
                index = decoded.frame_index
                if index >= len(self._recorded_times):
                    remedy = "Copy it again, or remove it."
                    self.error_message = (
                        f"{get_frame_times_path(self.path)}: is truncated after {index} frames. {remedy}"
                    )
                    return
                time_s, encoder_count = self._recorded_times[index]
                yield decoded, index / fps if self._fixed_fps else time_s, encoder_count
        elif self._stream_fps and not self._fixed_fps:
            for decoded, time_s in _convert_timestamps(frames, self._time_base, self._stream_fps):
                yield decoded, time_s, None
        else:
            for decoded in frames:
                yield decoded, decoded.frame_index / fps, None

    def _convert_to_image(self, frame: av.VideoFrame, reformatter: VideoReformatter) -> Image:
        width, height = self._coded_size_px
        pixels = np.asarray(reformatter.reformat(frame, width, height, "bgr24", threads=1).to_ndarray(), np.uint8)
        if self._quarter_turns:
            rotations = (cv2.ROTATE_90_COUNTERCLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_CLOCKWISE)
            return np.asarray(cv2.rotate(pixels, rotations[self._quarter_turns - 1]), np.uint8)
        return np.ascontiguousarray(pixels)


class _Decoder:
    """Decodes a container's first video stream, and tracks how much of the file was readable."""

    def __init__(self, container: InputContainer) -> None:
        self.error_count = 0
        self._container = container
        self._stream = container.streams.video[0]
        # No decoder thread may run while the sorter measures its own CPU time.
        self._stream.codec_context.thread_count = 1
        self._packet_count = 0
        self._stream_end_s = 0.0
        self._container_end_s = 0.0
        self._has_partial_packet = False

    def decode_frames(self) -> Iterator[DecodedFrame]:
        """Yield frames in display order, and skip packets that cannot be decoded."""
        pending_packets: deque[tuple[int, int | None]] = deque()  # index and decoding timestamp
        has_started = False
        packet_index = -1
        for packet in itertools.chain(self._read_packets(), [None]):  # None flushes the decoder
            is_displayed = packet is not None and not packet.is_discard
            packet_index += is_displayed
            try:
                frames = self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                self.error_count += has_started  # a stream may legitimately begin before its first keyframe
                continue
            if packet is not None and is_displayed:
                pending_packets.append((packet_index, packet.dts))
            for frame in frames:
                has_started = True
                index, dts = pending_packets.popleft() if pending_packets else (packet_index, None)
                yield DecodedFrame(frame, index, dts if _is_avi(self._container) else frame.pts)

    def is_truncated(self, frame_interval_s: float) -> bool:
        """Whether the packets ended before the length in the header. Valid once `decode_frames` is exhausted."""
        if self._has_partial_packet:
            return True
        if duration_s := _get_stream_duration_s(self._stream):
            start_s = (self._stream.start_time or 0) * (self._stream.time_base or 0)
            missing_s = start_s + duration_s - self._stream_end_s
            return self._packet_count < self._stream.frames and missing_s > 1.5 * frame_interval_s
        if _is_avi(self._container):
            return False
        # The container's duration is that of its longest stream, which may be audio.
        missing_s = (self._container.duration or 0) / av.time_base - self._container_end_s
        return missing_s > max(DURATION_TOLERANCE_S, 1.5 * frame_interval_s)

    def _read_packets(self) -> Iterator["av.Packet[Any]"]:
        """Yield the video packets, except for an incomplete last packet."""
        previous_packet = None
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                timestamp = _get_packet_timestamp(self._container, packet) or 0
                end_s = float((timestamp + (packet.duration or 0)) * (packet.time_base or 0))
                self._container_end_s = max(self._container_end_s, end_s)
                if packet.stream_index != self._stream.index:
                    continue
                self._stream_end_s = max(self._stream_end_s, end_s)
                self._packet_count += 1
                if previous_packet is not None:
                    yield previous_packet
                previous_packet = packet
        except DEMUX_ERRORS:
            self._has_partial_packet = True
        if previous_packet is not None and previous_packet.is_corrupt:
            self._has_partial_packet = True
        elif previous_packet is not None:
            yield previous_packet


@contextmanager
def _open_container(path: Path) -> Iterator[InputContainer]:
    """Open `path` as a file object with no protocol allowed, so neither its name nor a playlist in it opens a URL."""
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("rb"))
        except OSError as error:
            raise InputError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error
        try:
            container = _open_file_object(file)
        except (av.FFmpegError, OSError) as error:
            raise InputError(f"{path}: {UNDECODABLE_MESSAGE}") from error
        stack.enter_context(container)
        if not container.streams.video or container.streams.video[0].codec_context is None:
            raise InputError(f"{path}: {UNDECODABLE_MESSAGE}")
        codec = container.streams.video[0].codec_context
        if codec.width * codec.height > MAX_FRAME_PIXELS:
            limit = f"over the limit of {MAX_FRAME_PIXELS // 10**6} million pixels"
            raise InputError(f"{path}: its frames are {codec.width}×{codec.height}, {limit}. Record at a smaller size.")
        yield container


def _open_file_object(file: BinaryIO) -> InputContainer:
    options: dict[str, Any] = {"container_options": {"protocol_whitelist": "none"}, "buffer_size": READ_BUFFER_BYTES}
    try:
        return av.open(file, "r", **options)
    except UnicodeDecodeError:  # PyAV 17, the last for Python 3.10, requires UTF-8 tags unless given this option
        file.seek(0)
        options["metadata_errors"] = "replace"
        return av.open(file, "r", **options)


def _to_fraction(ratio: "av.AVRational | Fraction | None") -> Fraction | None:
    return Fraction(ratio.numerator, ratio.denominator) if ratio else None


def _is_avi(container: InputContainer) -> bool:
    return container.format.name == "avi"


def _get_packet_timestamp(container: InputContainer, packet: "av.Packet[Any]") -> int | None:
    """AVI stores only decoding timestamps; FFmpeg's presentation timestamps for it are guesses."""
    return packet.dts if _is_avi(container) else packet.pts


def _get_stream_duration_s(stream: av.VideoStream) -> float:
    """The duration that the header states for `stream` itself, as AVI and MP4 do, or 0."""
    if stream.frames in (0, STREAMED_AVI_FRAME_COUNT):
        return 0
    # FFmpeg shortens the `duration` of a truncated AVI, whose `frames` counts ticks of the time base.
    tick_count = stream.frames if stream.container.format.name == "avi" else stream.duration
    return float((tick_count or 0) * (stream.time_base or 0))


def _count_packets(path: Path) -> int:
    packet_count = 0
    with _open_container(path) as container, suppress(*DEMUX_ERRORS):
        for packet in container.demux(video=0):
            packet_count += packet.size > 0
    return max(packet_count, 1)


def _measure_frame_rate(container: InputContainer) -> Fraction | None:
    """The rate of the first packets' timestamps, or None if they have none. Consumes those packets."""
    name = container.format.name
    # For raw streams and image sequences FFmpeg invents timestamps at 25 frames/s.
    if container.format.flags & av.format.Flags.no_timestamps.value or name == "image2" or name.endswith("_pipe"):
        return None
    stream = container.streams.video[0]
    timestamps = []
    with suppress(*DEMUX_ERRORS):
        for packet in itertools.islice(container.demux(stream), PROBE_PACKET_COUNT):
            if (timestamp := _get_packet_timestamp(container, packet)) is not None:
                timestamps.append(timestamp)
    intervals = [later - earlier for earlier, later in itertools.pairwise(sorted(set(timestamps)))]
    time_base = _to_fraction(stream.time_base)
    if not intervals or time_base is None:
        return _to_fraction(stream.guessed_rate) if len(timestamps) == 1 else None
    interval_s = statistics.median_low(intervals) * time_base
    for stated_fps in map(_to_fraction, (stream.guessed_rate, stream.average_rate)):
        if stated_fps and abs(1 / stated_fps - interval_s) < MAX_ROUNDING_S:
            return stated_fps
    return 1 / interval_s


def _convert_timestamps(
    frames: Iterator[DecodedFrame], time_base: Fraction, fps: Fraction
) -> Iterator[tuple[DecodedFrame, float]]:
    """Yield frames with strictly increasing times from 0. A time within rounding error of i / `fps` snaps to it."""
    origin_s = None
    previous_s = -1 / fps
    for decoded in frames:
        time_s = previous_s + 1 / fps
        if decoded.timestamp is not None:
            timestamp_s = decoded.timestamp * time_base
            if origin_s is None or timestamp_s - origin_s < previous_s - MAX_BACKWARD_STEP_S:
                origin_s = timestamp_s - time_s
            time_s = timestamp_s - origin_s
        nearest_s = round(time_s * fps) / fps
        if abs(time_s - nearest_s) <= min(time_base, MAX_ROUNDING_S):
            time_s = nearest_s
        if time_s > previous_s:
            previous_s = time_s
            yield decoded, float(time_s)


def get_frame_times_path(video_path: Path) -> Path:
    """Return the path of the CSV file with the exposure times and encoder counts of `video_path`."""
    return video_path.with_suffix(".frames.csv")


def _read_frame_times(path: Path) -> list[tuple[float, float | None]]:
    times: list[tuple[float, float | None]] = []
    for line_number, row in read_csv_rows(path, FRAME_TIMES_HEADER, MAX_FRAME_TIMES_BYTES):
        try:
            at_s = float(row["exposed_at_s"])
            encoder_count = float(row["encoder_count"]) if row["encoder_count"] else None
            if not math.isfinite(at_s + (encoder_count or 0)) or (times and at_s <= times[-1][0]):
                raise ValueError("times must increase")
        except ValueError as error:
            remedy = "Use plain numbers with a decimal point, or the file as it was recorded."
            raise InputError(f"{path}, line {line_number}: cannot be used ({error}). {remedy}") from error
        times.append((at_s, encoder_count))
    if not times:
        raise InputError(f"{path}: contains no frame times. Copy it again, or remove it.")
    return times


@contextmanager
def open_video_writer(path: Path, fps: float, size_px: tuple[int, int]) -> Iterator[Callable[[Image], object]]:
    """Yield a function that appends an image of `size_px` (width, height) to a constant-rate video at `path`."""
    codec = CODECS.get(path.suffix.lower())
    if codec is None:
        raise InputError(f"{path}: cannot be written in that format. End the name with {' or '.join(CODECS)}.")
    with translate_write_errors(path):
        path.touch()
    writer = cv2.VideoWriter(str(path.resolve()), cv2.CAP_FFMPEG, cv2.VideoWriter.fourcc(*codec), fps, size_px)
    if not writer.isOpened():
        raise InputError(f"{path}: cannot be written. Choose another path or format.")
    try:
        yield writer.write
    finally:
        writer.release()
