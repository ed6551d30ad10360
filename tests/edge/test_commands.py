"""The `spudsort` commands, run as subprocesses."""

import itertools
import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest
from fake_belt import SITE_TEXT, run_spudsort
from PIL import Image

from spudsort.media.video import Video


@pytest.fixture(scope="module")
def replay_result(clip):
    process = run_spudsort(
        "replay", clip / "belt.avi", "--site", clip / "site.yaml", "--json", "--annotate", clip / "annotated.mp4"
    )
    assert (process.returncode, process.stderr) == (0, "")
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def photo(clip):
    return next(itertools.islice(Video(clip / "belt.avi").iter_frames(), 40, None)).image[100:860, 200:1100]


def assert_input_error(process, *expected_fragments):
    assert process.returncode == 2
    assert "Traceback" not in process.stderr
    assert all(fragment in process.stderr for fragment in expected_fragments), process.stderr


def test_replay_reports_each_tuber_and_pulse(replay_result):
    assert len(replay_result["tubers"]) == 30
    assert replay_result["tubers"][0].keys() >= {"t_s", "x_mm", "y_mm", "length_mm", "width_mm", "grade", "ejected"}
    assert len(replay_result["pulses"]) >= sum(tuber["ejected"] for tuber in replay_result["tubers"]) > 5
    assert replay_result["cpu_s"] > 0


def test_replay_writes_an_annotated_video(clip, replay_result):
    annotated = Video(clip / "annotated.mp4")
    original = Video(clip / "belt.avi")
    assert annotated.estimated_frame_count == replay_result["frames"]
    assert cv2.absdiff(next(annotated.iter_frames()).image, next(original.iter_frames()).image).max() > 100


def test_truncated_video_gives_the_same_pulses_up_to_the_truncation(clip, replay_result, tmp_path):
    content = (clip / "belt.avi").read_bytes()
    (tmp_path / "cut.avi").write_bytes(content[: len(content) * 2 // 3])
    process = run_spudsort("replay", tmp_path / "cut.avi", "--site", clip / "site.yaml", "--json")
    assert_input_error(process, "cut.avi", "is truncated")
    result = json.loads(process.stdout)
    early_pulses = [pulse for pulse in replay_result["pulses"] if pulse["off_s"] < result["frames"] / 30]
    assert early_pulses
    assert all(pulse in result["pulses"] for pulse in early_pulses)


@pytest.mark.parametrize(
    ("content", "expected_message"), [(None, "no such video"), (b"", "is empty"), (b"plain text", "no frame")]
)
def test_invalid_video_is_rejected(clip, tmp_path, content, expected_message):
    if content is not None:
        (tmp_path / "belt.avi").write_bytes(content)
    process = run_spudsort("replay", tmp_path / "belt.avi", "--site", clip / "site.yaml", "--json")
    assert_input_error(process, "belt.avi", expected_message)
    assert (process.stdout, len(process.stderr.splitlines())) == ("", 1)


def test_replay_does_not_overwrite_its_input(clip, tmp_path):
    video_path = shutil.copy(clip / "belt.avi", tmp_path)
    assert_input_error(
        run_spudsort("replay", video_path, "--site", clip / "site.yaml", "--annotate", video_path), "another name"
    )
    assert (tmp_path / "belt.avi").read_bytes() == (clip / "belt.avi").read_bytes()


def test_check_accepts_a_valid_site_and_rejects_an_invalid_site_or_model(tmp_path):
    site_file = tmp_path / "site.yaml"
    site_file.write_text(SITE_TEXT)
    assert json.loads(run_spudsort("check", "--site", site_file, "--json").stdout)["ejectors"] == 2
    site_file.write_text(SITE_TEXT + "models: mine\n")
    assert_input_error(run_spudsort("check", "--site", site_file), str(tmp_path / "mine"), "not a model directory")
    site_file.write_text(SITE_TEXT.replace("pin: 11", "pin: 9"))
    assert_input_error(run_spudsort("check", "--site", site_file), "site.yaml, line 11")


def test_grade_boxes_are_independent_of_format_orientation_and_size(photo, tmp_path):
    image = Image.fromarray(photo[..., ::-1])
    exif_tags = Image.Exif()
    exif_tags[0x0112] = 6  # orientation: rotate 90° clockwise
    (tmp_path / "in/更多").mkdir(parents=True)
    image.save(tmp_path / "in/a.png")
    image.rotate(90, expand=True).save(tmp_path / "in/b.JPG", exif=exif_tags, quality=95)
    image.resize((3600, 3040)).save(tmp_path / "in/更多/a.jpg", "PNG", compress_level=1)
    process = run_spudsort("grade", tmp_path / "in", "--json", "--annotate", tmp_path / "out")
    reference_boxes, rotated_boxes, large_boxes = (
        np.array([tuber["box"] for tuber in result["tubers"]]) for result in json.loads(process.stdout)
    )
    reference_boxes = reference_boxes[reference_boxes.min(axis=1) > 20]  # exclude boxes at the image border
    assert len(reference_boxes) >= 5
    for boxes in (rotated_boxes, large_boxes / 4):
        assert np.abs(reference_boxes[:, None] - boxes).max(axis=2).min(axis=1).max() < 8
    annotated_names = sorted(str(path.relative_to(tmp_path / "out")) for path in (tmp_path / "out").rglob("*.jpg"))
    assert annotated_names == ["a.graded.jpg", "b.graded.jpg", "更多/a.graded.jpg"]


def test_grade_reports_each_invalid_photo_and_grades_the_valid_photos(photo, tmp_path):
    cv2.imwrite(str(tmp_path / "good.jpg"), photo)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:9000])
    Image.new("1", (12_000, 12_000)).save(tmp_path / "huge.png")
    Image.new("RGB", (1, 900)).save(tmp_path / "one_pixel_wide.png")
    process = run_spudsort("grade", tmp_path, tmp_path / "absent.jpg", "--json")
    assert_input_error(
        process, "cut.jpg: cannot be read", "huge.png: is over the limit", "absent.jpg: there is no such"
    )
    assert [bool(result["tubers"]) for result in json.loads(process.stdout)] == [True, False]


def test_demo_scores_the_sort_and_saves_an_image(tmp_path):
    report = json.loads(run_spudsort("demo", "--tubers", 20, "--seed", 3, "--json", cwd=tmp_path).stdout)
    assert report["tubers"] == 20
    assert report["bad_removed_pct"] > 50 > report["good_lost_pct"]
    assert cv2.imread(str(tmp_path / "spudsort-demo.jpg")).std() > 20


def test_cli_modules_import_no_slow_dependency():
    code = (
        "import sys, spudsort.cli, spudsort_tools.cli; print({'numpy', 'cv2', 'pydantic', 'keras'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_replay_uses_recorded_times_and_encoder_counts(clip, replay_result, tmp_path):
    video_path = shutil.copy(clip / "belt.avi", tmp_path)
    site_file = tmp_path / "site.yaml"
    site_file.write_text((clip / "site.yaml").read_text() + "encoder: {pin: 4, mm_per_count: 0.5}\n")
    # The counts give 32.5 mm per frame, and the actual travel is 32 mm.
    rows = "".join(f"{i / 20};{i * 65}\r\n" for i in range(replay_result["frames"]))
    (tmp_path / "belt.frames.csv").write_text("\ufeffExposed_at_s;encoder_count\r\n" + rows, "utf-8")
    slower_result = json.loads(run_spudsort("replay", video_path, "--site", site_file, "--json").stdout)
    assert slower_result["travel_mm"] == 32.5 * (replay_result["frames"] - 1)
    assert slower_result["pulses"][-1]["on_s"] == pytest.approx(1.5 * replay_result["pulses"][-1]["on_s"], abs=0.05)
    (tmp_path / "belt.frames.csv").write_text("exposed_at_s,encoder_count\n0,\n0,\n")
    assert_input_error(
        run_spudsort("replay", video_path, "--site", site_file), "belt.frames.csv, line 3", "times must increase"
    )
