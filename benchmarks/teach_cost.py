"""Teach from referee clips, and measure the accuracy gain, the cost of training and the taught model's CPU time.

    python benchmarks/teach_cost.py REFEREE CUTOUTS CLIPS

The cut-out files are split in two: one half is rendered as a training clip per class, the other as a mixed test clip.
"""

import argparse
import csv
import json
import resource
import time
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import cv2
from referee import run_python

from spudsort.inference.model import load_model
from spudsort.inference.model_files import write_model_bundle
from spudsort.media.video import Video
from spudsort.replay import create_runner
from spudsort.teaching import from_videos
from spudsort.teaching.cross_validation import TeachingResult, train_and_cross_validate
from spudsort.teaching.examples import GOOD_CLASS, REJECTS_CLASS


def render_clip(
    args: argparse.Namespace, clip_name: str, good_files: list[str], bad_files: list[str], duration_s: float
) -> Path:
    """Render a clip from the cut-outs `good_files` and `bad_files`, unless it exists. Return its directory."""
    directory = Path(args.clips, clip_name)
    if not (directory / "truth.json").exists():
        directory.mkdir(parents=True, exist_ok=True)
        rows = [
            f"{(args.cutouts / file).resolve()},{label}"
            for label, files in (("good", good_files), ("bad", bad_files))
            for file in files
        ]
        (directory / "labels.csv").write_text("\n".join(["file,label", *rows]))
        run_python(args.referee / "film.py", "steady", directory, directory, "--seconds", duration_s)
    return directory


def time_training(*args: Any, **kwargs: Any) -> TeachingResult:
    """Call `train_and_cross_validate`, and print its duration and the process's peak memory."""
    started_s = time.monotonic()
    started_cpu_s = time.process_time()
    result = train_and_cross_validate(*args, **kwargs)
    timings = {"wall_s": round(time.monotonic() - started_s, 2), "cpu_s": round(time.process_time() - started_cpu_s, 2)}
    print(json.dumps({"training": timings, "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024}))
    return result


def score_replay(referee_directory: Path, clip_directory: Path, model_directory: Path | None) -> dict[str, float]:
    options = ["--site", clip_directory / "site.yaml", "--json"]
    if model_directory:
        options += ["--models", model_directory]
    result_path = clip_directory / "result.json"
    result_path.write_text(run_python("-m", "spudsort", "replay", clip_directory / "belt.avi", *options))
    metrics = json.loads(run_python(referee_directory / "score.py", clip_directory / "truth.json", result_path))
    return {key: metrics[key] for key in ("tubers", "bad_removed_pct", "good_lost_pct")}


def compare_cpu_per_tuber(clip_directory: Path, taught_directory: Path) -> dict[str, float]:
    """Interleave the built-in and the taught model frame by frame, so that background load affects both equally."""
    video = Video(clip_directory / "belt.avi")
    site_file = clip_directory / "site.yaml"
    runners = [create_runner(video, site_file, directory, thread_count=1) for directory in (None, taught_directory)]
    for frame_index, frame in enumerate(video.iter_frames()):
        for runner in runners if frame_index % 2 else reversed(runners):
            runner.process_frame(frame.image, frame.exposed_at_s)
    builtin_ms, taught_ms = (round(1000 * runner.cpu_s / len(runner.tubers), 2) for runner in runners)
    overhead_pct = round(100 * taught_ms / builtin_ms - 100, 1)
    return {"builtin_ms": builtin_ms, "taught_ms": taught_ms, "overhead_pct": overhead_pct}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("referee", "cutouts", "clips"):
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    cv2.setNumThreads(1)
    rows = list(csv.DictReader((args.cutouts / "labels.csv").read_text().splitlines()))
    good_files, bad_files = ([row["file"] for row in rows if row["label"] == label] for label in ("good", "bad"))
    training_videos = [
        (class_name, render_clip(args, class_name, files, files, duration_s=2) / "belt.avi")
        for class_name, files in ((GOOD_CLASS, good_files[::2]), (REJECTS_CLASS, bad_files[::2]))
    ]
    test_clip_directory = render_clip(args, "mixed", good_files[1::2], bad_files[1::2], duration_s=8)
    with TemporaryDirectory() as scratch_directory:
        output_directory = Path(scratch_directory, "output")
        with patch.object(from_videos, "train_and_cross_validate", time_training):
            result = from_videos.teach_from_videos(
                videos=training_videos,
                site_file=test_clip_directory / "site.yaml",
                model_directory=None,
                output_directory=output_directory,
                loss_pct=None,
                open_progress=lambda label: nullcontext(lambda progress: None),
            )
        print(json.dumps(result.to_dict()))
        for name, model_directory in (("builtin", None), ("taught", output_directory)):
            print(json.dumps({name: score_replay(args.referee, test_clip_directory, model_directory)}))
        # `output_directory` has the taught head only if it is an improvement, but the timing always needs the head.
        taught_directory = Path(scratch_directory, "taught")
        write_model_bundle(from_videos.build_taught_bundle(load_model(), result), taught_directory)
        print(json.dumps(compare_cpu_per_tuber(test_clip_directory, taught_directory)))


if __name__ == "__main__":
    main()
