"""Run the three commands as a user does, on synthetic inputs. Only the console scripts' entry points are imported."""

import base64
import json
import os
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from spudsort.cli import app as sorter_app
from spudsort_calibration.cli import app as calibration_app
from spudsort_tools.cli import app as tools_app

APPS = {"spudsort": sorter_app, "spudsort-calibrate": calibration_app, "spudsort-tools": tools_app}
FIXTURES = Path(__file__).parent / "fixtures"
SITE = FIXTURES / "site.yaml"
TAUGHT_MODEL = FIXTURES / "state" / "models" / "taught"
PASSWORD = "correct horse"
TRAINING_OPTIONS = "--network yolo-dense --width 0.05 --depth 0.1 --heads 2 --size 64 --batch 4 --steps 20"

YELLOW_BGR = (100, 170, 200)
GREEN_BGR = (60, 170, 100)
BROWN_BGR = (60, 105, 140)
FRAME_SIZE_PX = (416, 256)
FPS = 15
TRAVEL_PER_FRAME_PX = 20
TUBER_PITCH_PX = 140

# The keys of these objects are data, such as grades or class names, and are compared as "*".
DATA_KEYED_OBJECTS = {
    *("fed_by_grade", "removed_by_grade", "grades", "reasons", "sizes_mm", "outlets", "hand_counts", "adjusted"),
    *("varieties", "classes", "ap50", "ap50_95", "chances", "shares", "skin_pct", "channels"),
}

slow = pytest.mark.skipif(not os.environ.get("SPUDSORT_SLOW_TESTS"), reason="set SPUDSORT_SLOW_TESTS=1 to run it")


def run_command(command, *arguments, expected_status=0, stdin=None):
    """Run `command`, split on whitespace and followed by `arguments`, in this process. Return the result."""
    program, *command_arguments = command.split()
    result = CliRunner().invoke(
        APPS[program], [*command_arguments, *map(str, arguments)], input=stdin, catch_exceptions=False
    )
    assert result.exit_code == expected_status, result.output
    return result


def run_json_command(command, *arguments, expected_status=0):
    return json.loads(run_command(command, *arguments, "--json", expected_status=expected_status).stdout)


def list_key_paths(document, prefix="", *, data_keyed=False):
    """Yield the dotted path of every key in a JSON `document`, with `[]` for the items of a list."""
    if isinstance(document, list):
        for item in document:
            yield from list_key_paths(item, f"{prefix}[]")
    elif isinstance(document, dict):
        for key, value in document.items():
            path = f"{prefix}.{'*' if data_keyed else key}".removeprefix(".")
            if not data_keyed:
                yield path
            yield from list_key_paths(value, path, data_keyed=key in DATA_KEYED_OBJECTS)


def assert_released_names(snapshot_name, actual_names):
    """Assert that `actual_names` has every line of a snapshot. SPUDSORT_RECORD=1 writes one that does not exist."""
    path = FIXTURES / "names" / f"{snapshot_name}.txt"
    actual_names = set(actual_names)
    if os.environ.get("SPUDSORT_RECORD") and not path.exists():
        path.write_text("".join(f"{name}\n" for name in sorted(actual_names)))
    expected_names = set(path.read_text().splitlines())
    assert expected_names
    assert sorted(expected_names - actual_names) == [], f"these released names of {path.name} are missing"


def assert_released_keys(snapshot_name, document):
    assert_released_names(snapshot_name, list_key_paths(document))


def assert_contains(actual, expected, path="document"):
    """Assert that two JSON values are equal, except that objects in `actual` may have more keys."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}[{index}]")
    else:
        assert actual == expected, path


def read_json(path):
    return json.loads(path.read_text())


def wait_until(condition, timeout_s=60):
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, f"the condition was still false after {timeout_s} s"
        time.sleep(0.02)
    return result


def render_belt(colours, seed=0):
    """Return an image of a dark belt with empty ends, and a textured ellipse for each of `colours`, in two lanes."""
    rng = np.random.default_rng(seed)
    width_px, height_px = FRAME_SIZE_PX
    length_px = 2 * width_px + TUBER_PITCH_PX * (len(colours) // 2 + 4)
    image = np.full((height_px, length_px, 3), 36, np.uint8)
    for index, colour in enumerate(colours):
        centre_px = (length_px - width_px - 50 - TUBER_PITCH_PX * index // 2, 68 + 120 * (index % 2))
        cv2.ellipse(image, centre_px, (34, 28), 0, 0, 360, (colour * rng.uniform(0.94, 1.06)).tolist(), -1)
    texture = cv2.resize(rng.uniform(0.8, 1.2, (height_px // 4, length_px // 4)), (length_px, height_px))
    return cv2.convertScaleAbs(image * texture[..., None])


def write_video(path, belt_image, repeat_count=1):
    """Write a video in which `belt_image` passes the camera of SITE `repeat_count` times. Return `path`."""
    width_px = FRAME_SIZE_PX[0]
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), FPS, FRAME_SIZE_PX)
    for left_px in repeat_count * list(range(belt_image.shape[1] - width_px, 0, -TRAVEL_PER_FRAME_PX)):
        writer.write(np.ascontiguousarray(belt_image[:, left_px : left_px + width_px]))
    writer.release()
    return path


def write_teaching_videos(directory):
    """Write videos of good tubers, with one mislabelled, and of rot. Return the `teach` options for them."""
    good_video = write_video(directory / "good.avi", render_belt(np.array([YELLOW_BGR] * 43 + [BROWN_BGR]), seed=1))
    rot_video = write_video(directory / "rot.avi", render_belt(np.array([BROWN_BGR] * 44), seed=2))
    return ["--site", SITE, "--good", good_video, "--bad", f"rot={rot_video}"]


def write_dataset(directory, image_count=30):
    """Write a YOLO data set of 64-pixel images, each with a green square (normal) and a red one (rot)."""
    rng = np.random.RandomState(0)  # its stream is frozen across numpy versions
    directory.mkdir()
    (directory / "classes.txt").write_text("normal\nrot\n")
    for image_index in range(image_count):
        image = np.zeros((64, 64, 3), np.uint8)
        image[..., 0] = rng.randint(256, size=(8, 8)).repeat(8, 0).repeat(8, 1)
        labels = []
        for class_index, cell_index in enumerate(rng.choice(16, 2, replace=False)):
            row, column = divmod(cell_index, 4)
            image[16 * row : 16 * row + 16, 16 * column : 16 * column + 16, 1 + class_index] = 200
            labels.append(f"{class_index} {(column + 0.5) / 4} {(row + 0.5) / 4} 0.25 0.25\n")
        cv2.imwrite(str(directory / f"{image_index}.png"), image)
        (directory / f"{image_index}.txt").write_text("".join(labels))
    return directory


def send_request(port, path, body=None, password=PASSWORD):
    """GET `path` from the daemon on loopback `port`, or POST `body` as JSON. Return the status and the text."""
    credentials = base64.b64encode(f"operator:{password}".encode()).decode()
    headers = {"Authorization": f"Basic {credentials}", "Content-Type": "application/json"}
    with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET" if body is None else "POST", path, body and json.dumps(body), headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


@contextmanager
def start_dry_run(state_directory, video, *arguments):
    """Run `spudsort run --video` in a child process. Yield its HTTP port."""
    log_path = state_directory.with_name("daemon.log")
    options = ["--site", SITE, "--state", state_directory, "--video", video, "--port", 0, *arguments]
    with log_path.open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", "spudsort", "run", *map(str, options)], stderr=log)
    try:
        wait_until(lambda: process.poll() is not None or (state_directory / "control.sock").exists())
        assert process.poll() is None, log_path.read_text()
        yield int(wait_until(lambda: re.search(r"http://127\.0\.0\.1:(\d+)\n", log_path.read_text()))[1])
        process.terminate()
        assert process.wait(60) == 0, log_path.read_text()
    finally:
        process.kill()
        process.wait()
