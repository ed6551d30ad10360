"""Time Spudsort and the peer model, interleaved on the same frames, and score both on the same scenes.

    python benchmarks/peers/race.py TEST_CUTOUTS WORK CLIP... [--threads 1] [--models DIR]...

WORK is prepare.py's output directory. Each CLIP is a directory with a belt.avi and a site.yaml. Times are CPU time.
"""

import argparse
import itertools
import json
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from peer import EXPORT_OPTIONS, FRAME_SHAPE_PX, SCENE_SHAPE_PX, import_yolo, limit_threads

from spudsort.arrays import Image
from spudsort.benchmark.report import describe_hardware
from spudsort.cameras.base import Frame
from spudsort.inference.detector import LiteRtDetector
from spudsort.inference.model_files import list_builtin_models, read_model_bundle
from spudsort.inference.yolo_decoder import Detections
from spudsort.labels import CLASSES
from spudsort.media.video import Video
from spudsort.replay import create_runner
from spudsort.replay_runner import ReplayRunner
from spudsort_tools.evaluation.average_precision import MIN_EVALUATION_SCORE, compute_average_precision
from spudsort_tools.training.data import load_synthetic_test_set

BATCH_FRAME_COUNT = 10  # long enough to warm each model's caches, and short enough for a constant background load
PEER_FRAME_STRIDES = (1, 2, 3)

Workload = Callable[[Any], object]
DetectFunction = Callable[[Image], Detections]
IndexedFrame = tuple[int, Frame]


def time_interleaved(workloads: Mapping[str, Workload], inputs: Iterator[Any]) -> dict[str, list[float]]:
    """Run every workload on each batch of `inputs`. Return the CPU milliseconds of each call after the first batch."""
    durations_ms: dict[str, list[float]] = {name: [] for name in workloads}
    while batch := list(itertools.islice(inputs, BATCH_FRAME_COUNT)):
        for (name, run_workload), frame in itertools.product(workloads.items(), batch):
            started_s = time.process_time()
            run_workload(frame)
            durations_ms[name].append(1000 * (time.process_time() - started_s))
    return {name: values[BATCH_FRAME_COUNT:] for name, values in durations_ms.items()}  # the first batch loads models


def detect_with_peer(peer_model: Any, image: Image) -> Detections:
    rows = peer_model.predict(image, imgsz=SCENE_SHAPE_PX, conf=0.001, verbose=False)[0].boxes.data.numpy()
    rows = rows[rows[:, 5] < len(CLASSES)]
    return Detections(rows[:, :4], rows[:, 4], np.eye(len(CLASSES))[rows[:, 5].astype(int)])


def select_top_class(detections: Detections) -> Detections:
    """Zero all but the highest class probability of each box, as the peer's `predict` returns only one class."""
    is_top_class = detections.probabilities == detections.probabilities.max(axis=1, keepdims=True)
    return Detections(detections.boxes, detections.scores, detections.probabilities * is_top_class)


def measure_map50(detectors: dict[str, DetectFunction], cutout_directory: Path, scene_count: int) -> dict[str, float]:
    scenes = list(load_synthetic_test_set(cutout_directory, scene_count, SCENE_SHAPE_PX[0], 0).iter_samples())
    ground_truths = [scene.ground_truth for scene in scenes]
    map50_by_name = {}
    for name, detect_objects in detectors.items():
        detections = [select_top_class(detect_objects(scene.image)) for scene in scenes]
        map50_by_name[name] = round(compute_average_precision(detections, ground_truths, CLASSES).map50, 1)
    return map50_by_name


def sort_frame(runner: ReplayRunner, indexed_frame: IndexedFrame) -> None:
    _, frame = indexed_frame
    runner.process_frame(frame.image, frame.exposed_at_s)


def track_with_peer(peer_model: Any, frame_stride: int, track_ids: set[int], indexed_frame: IndexedFrame) -> None:
    """Run the peer's tracker on one frame in `frame_stride`, and add the resulting ids to `track_ids`."""
    frame_index, frame = indexed_frame
    if frame_index % frame_stride == 0:
        options = {"tracker": "bytetrack.yaml", "agnostic_nms": True, "persist": True, "verbose": False}
        box_ids = peer_model.track(frame.image, imgsz=FRAME_SHAPE_PX, **options)[0].boxes.id
        track_ids.update([] if box_ids is None else box_ids.tolist())


def time_pipelines(
    clip_directory: Path, model_directories: list[Path], load_peer: Callable[[], Any], thread_count: int
) -> dict[str, Any]:
    """Return the CPU time per frame and the tuber count of each Spudsort model and of the peer's tracker."""
    video = Video(clip_directory / "belt.avi")
    runners = {
        directory.name: create_runner(video, clip_directory / "site.yaml", directory, thread_count)
        for directory in model_directories
    }
    workloads: dict[str, Workload] = {name: partial(sort_frame, runner) for name, runner in runners.items()}
    track_ids: dict[str, set[int]] = {}
    for frame_stride in PEER_FRAME_STRIDES:
        name = f"peer, one frame in {frame_stride}"
        workloads[name] = partial(track_with_peer, load_peer(), frame_stride, track_ids.setdefault(name, set()))
    durations_ms = time_interleaved(workloads, enumerate(video.iter_frames()))
    tuber_counts = {name: len(runner.tubers) for name, runner in runners.items()}
    tuber_counts |= {name: len(ids) for name, ids in track_ids.items()}
    return {
        name: {"ms_per_frame": round(statistics.fmean(values), 2), "tubers": tuber_counts[name]}
        for name, values in durations_ms.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cutouts", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--scenes", type=int, default=200, help="number of scenes for mAP50")
    parser.add_argument("--models", type=Path, action="append")
    args = parser.parse_args()
    hardware = describe_hardware()
    yolo_class = import_yolo(args.work)
    limit_threads(args.threads)
    cv2.setNumThreads(args.threads)
    export_paths = json.loads((args.work / "formats.json").read_text())
    format_names = [name for name in EXPORT_OPTIONS if f"{name} {FRAME_SHAPE_PX[0]}" in export_paths]
    model_directories = args.models or list_builtin_models()
    training_record = json.loads((args.work / "training.json").read_text())
    print(json.dumps({"hardware": hardware, "threads": args.threads} | training_record))

    def load_peer(format_name: str, input_shape_px: tuple[int, int]) -> Any:
        return yolo_class(export_paths[f"{format_name} {input_shape_px[0]}"], task="detect")

    workloads: dict[str, Workload] = {
        directory.name: LiteRtDetector(read_model_bundle(directory), thread_count=args.threads).detect_objects
        for directory in model_directories
    }
    for name in format_names:
        workloads[name] = partial(load_peer(name, FRAME_SHAPE_PX).predict, imgsz=FRAME_SHAPE_PX, verbose=False)
    frames = itertools.islice(Video(args.clips[0] / "belt.avi").iter_frames(), 30, 180)
    durations_ms = time_interleaved(workloads, (cv2.resize(frame.image, FRAME_SHAPE_PX[::-1]) for frame in frames))
    call_ms = {name: round(statistics.median(values), 2) for name, values in durations_ms.items()}
    print(json.dumps({"call_ms": call_ms}), flush=True)

    fastest_format = min(format_names, key=call_ms.__getitem__)
    load_fastest_peer = partial(load_peer, fastest_format, FRAME_SHAPE_PX)
    for clip_directory in args.clips:
        timings = time_pipelines(clip_directory, model_directories, load_fastest_peer, args.threads)
        print(json.dumps({"clip": clip_directory.name, "peer": fastest_format} | timings), flush=True)

    detectors: dict[str, DetectFunction] = {
        directory.name: LiteRtDetector(read_model_bundle(directory), min_score=MIN_EVALUATION_SCORE).detect_objects
        for directory in model_directories
    }
    detectors |= {name: partial(detect_with_peer, load_peer(name, SCENE_SHAPE_PX)) for name in format_names}
    print(json.dumps({"map50": measure_map50(detectors, args.cutouts, args.scenes)}))


if __name__ == "__main__":
    main()
