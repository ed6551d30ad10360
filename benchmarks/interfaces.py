"""Time each command and HTTP route on a small input and on an input ten times as large.

    python benchmarks/interfaces.py SCRATCH [start] [sorter] [records] [pages] [tools]

The inputs are generated once and cached in SCRATCH. Times are wall-clock seconds, and include process start-up.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from urllib.request import urlopen

import cv2
from big_lot import record_lot
from toolchain import DISABLED_GATE_OPTIONS, generate_dataset

from spudsort.arrays import Image
from spudsort.emulator.demo import record_clip
from spudsort.emulator.layout import FRAME_SIZE_PX
from spudsort.emulator.scenarios import SCENARIOS
from spudsort.media.video import Video, open_video_writer
from spudsort.samples.store import FRAME_FILE_NAME, Sample, SampleLabel, SampleStore, get_crop_file_name
from spudsort.state_directory import SAMPLES_DIRECTORY_NAME

INPUT_SCALES = (1, 10)
LOOP_FRAME_COUNT = 450
SEED = 41
# Input sizes at a scale of 1.
CLIP_TUBER_COUNT = 30
PHOTO_COUNT = 2
RECORD_COUNT = 50_000
SAMPLE_COUNT = 100
DATASET_IMAGE_COUNT = 200

PAGE_PATHS = ("", "healthz", "metrics", "api/now", "api/belt", "api/machine", "api/recipes", "api/teaching", "api/lots")
REPORT_PATHS = ("lots/1.html", "lots/1.csv", "lots/1.json")

Timing = tuple[str, float]  # a label and a duration in seconds


def write_samples(samples_directory: Path, frame: Image, sample_count: int) -> None:
    store = SampleStore(samples_directory, 1000)
    jpeg = cv2.imencode(".jpg", frame[::2, ::2])[1].tobytes()
    metadata = dict.fromkeys(("timestamp", "lot", "lot_key", "variety", "model", "source"), "synthetic")
    for frame_key in map(str, range(sample_count)):
        labels = [
            SampleLabel(tuber_key=f"{frame_key}-{i}", defect="normal", probability=0, box=(i, i, 60, 60))
            for i in range(10)
        ]
        sample = Sample(reason="random", frame_key=frame_key, size_px=(640, 480), labels=labels, **metadata)
        crops = {get_crop_file_name(label): jpeg[:4000] for label in labels}
        store.save_sample(frame_key, sample, {FRAME_FILE_NAME: jpeg} | crops)


def generate_inputs(directory: Path, scale: int) -> None:
    for name, defect_fraction in (("good", 0), ("bad", 1)):
        scenario = replace(SCENARIOS["dense"], defect_fraction=defect_fraction)
        record_clip(scenario, CLIP_TUBER_COUNT * scale, SEED + defect_fraction, directory / name)
    video = Video(directory / "bad/belt.avi")
    images = [frame.image for frame in islice(video.iter_frames(), 12, 12 + PHOTO_COUNT * scale)]
    (directory / "photos").mkdir()
    for index, image in enumerate(images):
        cv2.imwrite(str(directory / f"photos/{index}.jpg"), image)
    with open_video_writer(directory / "two_frames.avi", 30, FRAME_SIZE_PX) as write_frame:
        for image in images[:2]:
            write_frame(image)
    record_lot(directory / "state", RECORD_COUNT * scale)
    write_samples(directory / "state" / SAMPLES_DIRECTORY_NAME, images[0], SAMPLE_COUNT * scale)
    generate_dataset(directory / "dataset", DATASET_IMAGE_COUNT * scale)


def time_command(command_line: str, working_directory: Path, repeat_count: int = 1) -> Timing:
    """Return the median duration of `command_line`, labelled with its text before the first option or path."""
    program, *arguments = command_line.split()
    command = [str(Path(sys.executable).with_name(program)), *arguments]
    durations_s = []
    for _ in range(repeat_count):
        started_s = time.monotonic()
        # Only `spudsort password` reads the input.
        process = subprocess.run(command, cwd=working_directory, input=b"benchmark password", capture_output=True)
        if process.returncode:
            raise SystemExit(f"{command_line} exited with status {process.returncode}: {process.stderr.decode()}")
        durations_s.append(time.monotonic() - started_s)
    return re.split(r" (?:--(?!help)|\S*/)", command_line)[0], statistics.median(durations_s)


@contextmanager
def start_dry_run(working_directory: Path) -> Iterator[str]:
    """Start the daemon on a video, wait until /healthz succeeds, and yield the base URL."""
    arguments = "run --port 0 --state state --site good/site.yaml --video ../loop.avi --pin-log out/pins"
    command = [sys.executable, "-m", "spudsort", *arguments.split()]
    with subprocess.Popen(command, cwd=working_directory, stderr=subprocess.PIPE, text=True) as daemon:
        assert daemon.stderr
        base_url = next(match[0] for line in daemon.stderr if (match := re.search(r"http://\S+:\d+", line)))
        while daemon.poll() is None:
            with suppress(OSError):
                urlopen(f"{base_url}/healthz").close()
                break
            time.sleep(0.02)
        yield base_url
        daemon.terminate()


def time_startup(directory: Path) -> Iterator[Timing]:
    for program in ("spudsort", "spudsort-calibrate", "spudsort-tools"):
        yield time_command(f"{program} --help", directory, repeat_count=5)
    _, replay_s = time_command("spudsort replay ./two_frames.avi --site bad/site.yaml", directory, repeat_count=3)
    yield "spudsort replay, two frames", replay_s
    started_s = time.monotonic()
    with start_dry_run(directory):
        yield "spudsort run, until healthy", time.monotonic() - started_s


def time_sorter_commands(directory: Path) -> Iterator[Timing]:
    site_option = "--site good/site.yaml"
    state_option = "--state out/state"
    demo_tuber_count = CLIP_TUBER_COUNT // 3 * int(directory.name)  # the directory's name is its scale
    for command_line in (
        f"spudsort demo --scene dense --seed {SEED} --tubers {demo_tuber_count} --picture out/demo.jpg",
        f"spudsort replay bad/belt.avi {site_option}",
        "spudsort grade photos/",
        f"spudsort bench --video bad/belt.avi {site_option} --threads 1 --models yolo-dense",
        f"spudsort check {site_option}",
        f"spudsort-calibrate speed --video good/belt.avi {site_option} --json",
        f"spudsort-calibrate teach --good good/belt.avi --bad bad/belt.avi {site_option} --out out/taught",
        "spudsort-calibrate sheet out/sheet.pdf",
        f"spudsort models install out/taught {state_option}",
        f"spudsort models use taught {site_option} {state_option}",
        f"spudsort models rollback {site_option} {state_option}",
        f"spudsort models variety Agria {site_option} {state_option}",
        f"spudsort models remove taught {site_option} {state_option}",
        f"spudsort models list {state_option}",
        f"spudsort password {state_option}",
        f"spudsort close-valves {state_option}",
    ):
        yield time_command(command_line, directory)


def time_record_commands(directory: Path) -> Iterator[Timing]:
    for command_line in (
        "spudsort report --state state --out out/report.html",
        "spudsort export out/samples --state state",
        "spudsort backup out/backup.zip --site good/site.yaml --state state",
        "spudsort restore out/backup.zip --site out/restored/site.yaml --state out/restored/state",
        "spudsort-calibrate support out/support.zip --site good/site.yaml --state state",
    ):
        yield time_command(command_line, directory)


def time_daemon_requests(directory: Path) -> Iterator[Timing]:
    with start_dry_run(directory) as base_url:
        for path in (*PAGE_PATHS, *REPORT_PATHS):
            started_s = time.monotonic()
            with urlopen(f"{base_url}/{path}") as response:
                response.read()
            yield f"/{path}", time.monotonic() - started_s
        for command_name in ("status", "pause", "resume", "reset"):
            yield time_command(f"spudsort {command_name} --state state", directory)


def time_tool_commands(directory: Path) -> Iterator[Timing]:
    """Train a minimal network for two steps, with the accuracy gate disabled, to isolate the cost of the data set."""
    training_options = "--network yolo-dense --width 0.1 --depth 0.1 --size 96 --steps 2"
    for command_line in (
        "spudsort-tools dataset check dataset/yolo",
        f"spudsort-tools train dataset/yolo --out out/run {training_options}",
        "spudsort-tools prune out/run dataset/yolo --out out/pruned --work 0.95",
        f"spudsort-tools quantize out/run dataset/yolo --out out/model {DISABLED_GATE_OPTIONS} --no-inspector",
        "spudsort-tools evaluate out/model dataset/yolo --out out/model.html",
    ):
        yield time_command(command_line, directory)


def main() -> None:
    suites = {
        "start": time_startup,
        "sorter": time_sorter_commands,
        "records": time_record_commands,
        "pages": time_daemon_requests,
        "tools": time_tool_commands,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("suites", nargs="+", choices=suites)
    args = parser.parse_args()
    input_directories = {scale: args.scratch.resolve() / str(scale) for scale in INPUT_SCALES}
    for scale, directory in input_directories.items():
        if not (directory / "dataset/coco/labels.json").exists():
            shutil.rmtree(directory, ignore_errors=True)
            generate_inputs(directory, scale)
    loop_path = args.scratch / "loop.avi"
    if not loop_path.exists():
        images = [frame.image for frame in Video(input_directories[1] / "good/belt.avi").iter_frames()]
        with open_video_writer(loop_path, 30, FRAME_SIZE_PX) as write_frame:
            for image in islice(cycle(images), LOOP_FRAME_COUNT):
                write_frame(image)
    for name in args.suites:
        timings_by_scale = []
        for directory in input_directories.values():
            shutil.rmtree(directory / "out", ignore_errors=True)
            (directory / "out/state").mkdir(parents=True)
            timings_by_scale.append(dict(suites[name](directory)))
        for label in timings_by_scale[0]:
            durations_s = [round(timings[label], 3) for timings in timings_by_scale]
            print(json.dumps({"operation": label, "seconds": durations_s}), flush=True)


if __name__ == "__main__":
    main()
