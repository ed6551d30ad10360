"""`spudsort replay` with and without a site file, on a small video and a fake detector."""

import json

import cv2
import numpy as np
import pytest
import yaml
from fake_belt import SIZE_PX, Block, FakeBelt, FakeDetector, FakeInspector, make_graded_tuber, make_site
from typer.testing import CliRunner

from spudsort import contact_sheet, replay
from spudsort.cli import app
from spudsort.errors import InputError
from spudsort.inference import model
from spudsort.inference.model import Model
from spudsort.media.video import Video
from spudsort.media.video_encoder import open_timestamped_writer
from spudsort.replay_runner import FaultEvent
from spudsort.valves.shot import BeltState

TIMES_S = [index / 30 for index in range(60) if index not in (20, 21, 40)]
BLOCKS = [Block(-340 - 130 * index, 100 + 200 * (index % 3), is_defective=index in (1, 4)) for index in range(6)]


def write_video(path, images, times_s):
    with open_timestamped_writer(path, 30, images[0].shape[1::-1]) as write_frame:
        for image, time_s in zip(images, times_s, strict=True):
            write_frame(image, time_s)
    return path


@pytest.fixture(scope="module")
def images():
    belt = FakeBelt(BLOCKS)
    return [belt.render_frame(time_s) for time_s in TIMES_S]


@pytest.fixture(scope="module")
def video_path(tmp_path_factory, images):
    return write_video(tmp_path_factory.mktemp("replay") / "belt.avi", images, TIMES_S)


@pytest.fixture
def site_file(tmp_path):
    path = tmp_path / "site.yaml"
    path.write_text(yaml.safe_dump(make_site().model_dump(mode="json", exclude_defaults=True)))
    return path


@pytest.fixture(autouse=True)
def install_fake_model(monkeypatch):
    """Patch both bindings: `model` loads for a site file, and `replay` loads for an estimated site."""
    for module in (model, replay):
        monkeypatch.setattr(module, "load_model", lambda *_: Model(FakeDetector(), FakeInspector()))


def run_replay(*arguments):
    return CliRunner().invoke(app, ["replay", *map(str, arguments)])


def count_thumbnails(sheet, channel):
    """Count the thumbnails in the contact sheet `sheet` whose dominant colour is `channel`."""
    mask = cv2.inRange(cv2.subtract(sheet[..., channel], sheet[..., 0]), 200, 255)
    return int((cv2.connectedComponentsWithStats(mask)[2][1:, cv2.CC_STAT_AREA] > 3000).sum())


def test_view_width_replaces_the_site_file(tmp_path, images):
    path = write_video(tmp_path / "up.mp4", [np.rot90(image).copy() for image in images], TIMES_S)
    result = run_replay(path, "--view-width-mm", SIZE_PX[1], "--json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert [tuber["ejected"] for tuber in report["tubers"]] == [block.is_defective for block in BLOCKS]
    assert [tuber["width_mm"] for tuber in report["tubers"]] == pytest.approx([56] * 6, abs=3)
    assert report["motion"] == {
        "direction": "up",
        "skew_deg": 0,
        "speed_mm_s": pytest.approx(1000, rel=0.02),
        "source": "tubers",
    }
    assert report["faults"] == []


def test_summary_without_a_site_accepts_any_bank(tmp_path, video_path):
    recipe_file = tmp_path / "recipe.yaml"
    recipe_file.write_text("defects: {damaged: {bank: feed}}\n")
    result = run_replay(video_path, "--view-width-mm", SIZE_PX[1], "--rollers", "--recipe", recipe_file)
    assert result.exit_code == 0, result.output
    summary = " ".join(result.stdout.split())
    for expected in (
        "6 tubers in 57 frames",
        "normal 4 67%",
        "injury 2 33%",
        "2 rejected",
        "3.0 tubers/s",
        "runs right",
    ):
        assert expected in summary
    assert "pulses" not in summary


@pytest.mark.parametrize(("inspector", "suffix"), [(FakeInspector(), ".mp4"), (None, ".avi")])
def test_outputs_preserve_frame_times_and_show_every_tuber(
    tmp_path, video_path, site_file, monkeypatch, inspector, suffix
):
    monkeypatch.setattr(model, "load_model", lambda *_: Model(FakeDetector(), inspector))
    annotated_path = tmp_path / "output" / f"annotated{suffix}"
    sheet_path = tmp_path / "output" / "sheet.png"
    result = run_replay(video_path, "--site", site_file, "--annotate", annotated_path, "--contact-sheet", sheet_path)
    assert result.exit_code == 0, result.output
    assert [frame.exposed_at_s for frame in Video(annotated_path).iter_frames()] == TIMES_S
    sheet = cv2.imread(str(sheet_path))
    assert (count_thumbnails(sheet, 1), count_thumbnails(sheet, 2)) == (4, 2)
    assert set(sheet_path.parent.iterdir()) == {annotated_path, sheet_path}


def test_contact_sheet_samples_the_whole_video_in_bounded_memory():
    sheet = contact_sheet.ContactSheet()
    for tuber_id in range(2000):
        sheet.add_tuber(make_graded_tuber(tuber_id))
    assert [len(sample) for sample in sheet.samples.values()] == [contact_sheet.MAX_THUMBNAILS_PER_GRADE] * 2
    assert all(700 < np.mean([tuber.tuber_id for tuber in sample]) < 1300 for sample in sheet.samples.values())


def test_writer_accepts_odd_dimensions_and_an_interrupt_preserves_the_old_file(tmp_path):
    path = write_video(tmp_path / "a.mp4", [np.full((65, 97, 3), (40, 90, 200), np.uint8)] * 2, [0, 0.5])
    content = path.read_bytes()
    image = next(Video(path).iter_frames()).image
    assert image.shape == (64, 96, 3)
    assert image[30, 30] == pytest.approx((40, 90, 200), abs=4)
    with pytest.raises(KeyboardInterrupt), open_timestamped_writer(path, 30, (64, 64)):
        raise KeyboardInterrupt
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], content)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "Give --site FILE, or --view-width-mm"),
        ("--site a.yaml --view-width-mm 600", "not both"),
        ("--site a.yaml --rollers", "belt.rollers"),
        ("--view-width-mm 0.6", "from 100 to 3000"),
        ("--view-width-mm nan", "from 100 to 3000"),
        ("--view-width-mm 600 --fps 0", "--fps: is 0"),
        ("--view-width-mm 600 --annotate a.gif", ".avi or .mp4"),
        ("--view-width-mm 600 --contact-sheet a.pdf", ".png"),
    ],
)
def test_invalid_options_exit_with_code_2(video_path, arguments, expected):
    result = run_replay(video_path, *arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected in result.stderr


def test_video_without_motion_exits_with_code_2(tmp_path, images):
    result = run_replay(write_video(tmp_path / "a.avi", [images[18]] * 20, TIMES_S[:20]), "--view-width-mm", 600)
    assert result.exit_code == 2
    assert "a.avi: no motion" in result.stderr


@pytest.mark.parametrize(
    ("fault_name", "travel_mm", "is_error"),
    [("belt_reversed", -900, True), ("belt_reversed", 900, False), ("belt_position_lost", -900, False)],
)
def test_only_net_reverse_travel_is_an_error(video_path, site_file, fault_name, travel_mm, is_error):
    runner = FakeBelt([]).runner
    runner.belt_state = BeltState(travel_mm, 0, 1)
    runner.faults.append(FaultEvent(name=fault_name, detail="detail", remedy="remedy", at_s=0.5))
    assert replay.serialize_result(runner)["faults"] == [
        {"name": fault_name, "detail": "detail", "remedy": "remedy", "at_s": 0.5}
    ]
    if is_error:
        with pytest.raises(InputError, match=r"site\.yaml: geometry\.points.*x must increase downstream"):
            replay.check_result(Video(video_path), runner, site_file)
    else:
        replay.check_result(Video(video_path), runner, site_file)
