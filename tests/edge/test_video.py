"""Frame times, orientation and truncation of video files."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from fake_belt import SITE_TEXT

from spudsort.errors import InputError
from spudsort.media.video import Video
from spudsort.site_loader import load_site_for_video

FRAME_COUNT = 40
CONSTANT_TIMES_S = [index / 30 for index in range(FRAME_COUNT)]
GAPPED_TIMES_S = [index / 30 for index in range(FRAME_COUNT) if index not in (5, 6, 7, 20)]


def make_image(index, size_px=(96, 64)):
    """Return a noise image, with `index` encoded as the brightness of the top left corner."""
    image = np.random.default_rng(index).integers(0, 60, (size_px[1], size_px[0], 3), np.uint8)
    image[:16, :16] = 40 + 5 * index
    return image


def read_index(image):
    return round((image[4:12, 4:12].mean() - 40) / 5)


def write_video(
    path,
    times_s=CONSTANT_TIMES_S,
    *,
    codec="libx264",
    rate=30,
    time_base=Fraction(1, 30_000),
    audio_s=0,
    rotation=0,
    size_px=(96, 64),
    pixel_format="yuv420p",
    **open_options,
):
    with av.open(path if isinstance(path, io.IOBase) else str(path), "w", **open_options) as container:
        options = {"x265-params": "log-level=none:pools=none"} if codec == "libx265" else {}
        stream = container.add_stream(codec, rate, options=options)
        stream.codec_context.width, stream.codec_context.height = size_px
        stream.codec_context.pix_fmt = "yuvj420p" if codec == "mjpeg" else pixel_format
        stream.time_base = stream.codec_context.time_base = time_base
        if rotation:
            stream.set_display_rotation(rotation)
        audio = container.add_stream("pcm_s16le", 8000, layout="mono") if audio_s else None
        for index, time_s in enumerate(times_s):
            frame = av.VideoFrame.from_ndarray(make_image(index, size_px), "bgr24")
            frame.pts = round(time_s / time_base)
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        for second in range(audio_s):
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
            samples.sample_rate = 8000
            samples.pts = 8000 * second
            container.mux(audio.encode(samples))
    return path


def read_times(video):
    return [frame.exposed_at_s for frame in video.iter_frames()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain.mp4", {}),
        ("milliseconds.mkv", {}),
        ("plain.avi", {"codec": "mjpeg", "time_base": Fraction(1, 30)}),
        ("header-says-600.avi", {"time_base": Fraction(1, 600)}),
        ("longer-audio.mkv", {"audio_s": 5}),
        ("longer-audio.mov", {"audio_s": 5}),
        ("hevc.mov", {"codec": "libx265", "pixel_format": "yuv420p10le"}),
        ("transport.ts", {}),
    ],
)
def test_constant_rate_frame_is_exposed_at_index_over_fps(tmp_path, name, options):
    video = Video(write_video(tmp_path / name, **options))
    frames = list(video.iter_frames())
    assert [frame.exposed_at_s for frame in frames] == CONSTANT_TIMES_S
    assert [read_index(frame.image) for frame in frames] == pytest.approx(range(FRAME_COUNT), abs=1)
    assert (video.fps, video.size_px, video.error_message) == (30, (96, 64), None)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi"])
@pytest.mark.parametrize("start_s", [0, 7])
def test_dropped_frames_leave_gaps_and_time_starts_at_zero(tmp_path, name, start_s):
    codec = "mjpeg" if name == "a.avi" else "libx264"
    start_s = 0 if name == "a.avi" else start_s  # AVI has no start time
    times_s = [start_s + time_s for time_s in GAPPED_TIMES_S]
    video = Video(write_video(tmp_path / name, times_s, codec=codec, time_base=Fraction(1, 30)))
    assert read_times(video) == GAPPED_TIMES_S
    assert (video.fps, video.error_message) == (30, None)


def test_irregular_timestamps_are_preserved_and_override_the_header_rate(tmp_path):
    times_s = np.cumsum([0, *np.random.default_rng(0).uniform(0.04, 0.06, 30)])
    video = Video(write_video(tmp_path / "a.mkv", times_s, rate=120))
    assert read_times(video) == pytest.approx(times_s, abs=0.0016)
    assert video.fps == pytest.approx(20, rel=0.1)
    assert video.error_message is None


def test_frame_with_duplicate_timestamp_is_skipped(tmp_path):
    times_s = [0, 0.04, 0.08, 0.0801, 0.12, 0.16]  # Matroska rounds two of these to 80 ms
    video = Video(write_video(tmp_path / "a.mkv", times_s, codec="mjpeg", rate=25))
    assert read_times(video) == [0, 0.04, 0.08, 0.12, 0.16]
    assert video.error_message is None


def test_time_continues_across_concatenated_files(tmp_path):
    path = write_video(tmp_path / "a.ts")
    path.write_bytes(path.read_bytes() * 2)
    assert read_times(Video(path)) == [index / 30 for index in range(2 * FRAME_COUNT)]


@pytest.mark.parametrize("rotation", [90, 180, -90])
def test_rotation_tag_is_applied(tmp_path, rotation):
    video = Video(write_video(tmp_path / "a.mp4", rotation=rotation))
    image = list(video.iter_frames())[30].image
    assert image.shape[1::-1] == video.size_px == ((96, 64) if rotation == 180 else (64, 96))
    assert read_index(np.rot90(image, -rotation // 90)) == pytest.approx(30, abs=1)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.avi", {"codec": "mjpeg", "time_base": Fraction(1, 30)}),
        ("a.avi", {"time_base": Fraction(1, 600)}),
        ("a.mp4", {"codec": "mjpeg", "options": {"movflags": "faststart"}}),
        ("a.mp4", {"options": {"movflags": "faststart"}}),
        ("a.mkv", {"codec": "mjpeg"}),
        ("a.mkv", {}),
    ],
)
def test_truncated_file_gives_its_complete_frames_and_is_reported(tmp_path, name, options):
    path = write_video(tmp_path / name, size_px=(192, 128), **options)
    expected = {frame.exposed_at_s: frame.image for frame in Video(path).iter_frames()}
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 6 // 10])
    video = Video(path)
    frames = list(video.iter_frames())
    assert 5 < len(frames) < FRAME_COUNT
    assert all(np.array_equal(frame.image, expected[frame.exposed_at_s]) for frame in frames[:-2])
    assert f"{name}: is truncated after {len(frames)} frames" in video.error_message


def test_undecodable_frame_is_skipped_and_reported(tmp_path):
    path = write_video(tmp_path / "a.avi", codec="mjpeg", time_base=Fraction(1, 30))
    with av.open(str(path)) as container:
        payload = [bytes(packet) for packet in container.demux()][10]
    path.write_bytes(path.read_bytes().replace(payload, bytes(len(payload))))
    video = Video(path)
    assert read_times(video) == CONSTANT_TIMES_S[:10] + CONSTANT_TIMES_S[11:]
    assert "1 of its 40 frames cannot be decoded" in video.error_message


@pytest.mark.parametrize(("name", "codec"), [("a.h264", "libx264"), ("a.mjpeg", "mjpeg")])
def test_raw_stream_requires_the_frame_rate_in_the_site_file(tmp_path, name, codec):
    path = write_video(tmp_path / name, [0, 0.1, 0.2], codec=codec, size_px=(1280, 960))
    site_file = tmp_path / "site.yaml"
    site_file.write_text(SITE_TEXT)
    with pytest.raises(InputError, match=r"no timestamps.*camera\.fps.*--fps"):
        load_site_for_video(site_file, Video(path))
    site_file.write_text(SITE_TEXT + "camera: {fps: 50}\n")
    video = Video(path)
    assert load_site_for_video(site_file, video).camera.fps == 50
    assert read_times(video) == [0, 0.02, 0.04]
    assert (video.estimated_frame_count, video.error_message) == (3, None)


def test_tag_that_is_not_utf8_is_ignored(tmp_path):
    path = write_video(tmp_path / "a.avi", codec="mjpeg", time_base=Fraction(1, 30))
    assert b"Lavf" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert read_times(Video(path)) == CONSTANT_TIMES_S


def test_fps_argument_overrides_timestamps(tmp_path):
    assert read_times(Video(write_video(tmp_path / "a.mp4", [0, 0.1, 0.5]), fps=100)) == [0, 0.01, 0.02]


def test_recorded_times_apply_to_a_raw_stream_and_counts_may_decrease(tmp_path):
    path = write_video(tmp_path / "a.h264", [0, 0.1, 0.2])
    (tmp_path / "a.frames.csv").write_text("exposed_at_s,encoder_count\n0,5\n0.05,1\n0.1,-3\n")
    video = Video(path)
    assert [(frame.exposed_at_s, frame.encoder_count) for frame in video.iter_frames()] == [
        (0, 5),
        (0.05, 1),
        (0.1, -3),
    ]
    assert video.fps == 20


def test_path_with_a_protocol_prefix_is_a_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "b.mkv", [0, 0.1])
    path = write_video(tmp_path / "a.mkv").rename(tmp_path / "file:b.mkv")
    assert len(read_times(Video(path.relative_to(tmp_path)))) == FRAME_COUNT


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("list.avi", "ffconcat version 1.0\nfile a.ts\n"),
        ("list.m3u8", "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\na.ts\n#EXT-X-ENDLIST\n"),
    ],
)
def test_playlist_opens_no_other_file(tmp_path, name, text):
    write_video(tmp_path / "a.ts")
    (tmp_path / name).write_text(text)
    with av.open(str(tmp_path / name)) as container:  # the playlist is valid
        assert next(container.decode(video=0)).width == 96
    with pytest.raises(InputError, match="no frame"):
        Video(tmp_path / name)
