"""Run the sorter on the emulated conveyor and score the result, or record the conveyor as a video."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import yaml

from spudsort.arrays import Image
from spudsort.emulator.conveyor import EmulatedConveyor
from spudsort.emulator.layout import FRAME_SIZE_PX
from spudsort.emulator.overview_image import render_overview
from spudsort.emulator.scenarios import Scenario
from spudsort.emulator.scoring import SortingMetrics, compute_sorting_metrics
from spudsort.emulator.trajectories import Trajectory
from spudsort.errors import InputError
from spudsort.files import translate_write_errors, write_file_atomically
from spudsort.inference.model import Model
from spudsort.media.video import open_video_writer
from spudsort.replay_runner import ReplayRunner

VIDEO_FILE_NAME = "belt.avi"
SITE_FILE_NAME = "site.yaml"


@dataclass(frozen=True, slots=True)
class DemoResult:
    metrics: SortingMetrics
    runner: ReplayRunner
    overview_image: Image


def run_demo(
    scenario: Scenario, tuber_count: int, seed: int, model: Model, on_progress: Callable[[float], None] = lambda _: None
) -> DemoResult:
    """Sort `tuber_count` objects of `scenario` with `model`. `on_progress` receives the completed fraction."""
    conveyor = EmulatedConveyor(scenario, tuber_count, seed)
    runner = ReplayRunner(conveyor.site, model)
    # The overview shows the frame with the most objects, preferring frames with an open valve.
    best_rank = (-1, -1)
    overview_objects = conveyor.active_objects
    overview_at_s = 0.0
    for frame, at_s in conveyor.iter_frames():
        runner.process_frame(frame, at_s)
        on_progress(len(runner.tubers) / tuber_count)
        rank = (len(runner.get_recently_open_pins()) > 0, len(conveyor.active_objects))
        if rank > best_rank:
            best_rank = rank
            overview_objects = list(conveyor.active_objects)
            overview_at_s = at_s + 1 / conveyor.site.camera.fps
    runner.finish_replay()
    metrics = compute_sorting_metrics(scenario, conveyor.site, conveyor.trajectories, runner.tubers, runner.pulses)
    return DemoResult(metrics, runner, render_overview(conveyor, overview_objects, overview_at_s, runner))


def record_clip(scenario: Scenario, tuber_count: int, seed: int, output_directory: Path) -> list[Trajectory]:
    """Write the video and site file for `spudsort replay` to `output_directory`. Returns the ground truth."""
    if existing_names := [name for name in (VIDEO_FILE_NAME, SITE_FILE_NAME) if (output_directory / name).exists()]:
        raise InputError(
            f"{output_directory / existing_names[0]}: exists already. Choose another directory, or remove the file."
        )
    conveyor = EmulatedConveyor(scenario, tuber_count, seed)
    with open_video_writer(output_directory / VIDEO_FILE_NAME, conveyor.site.camera.fps, FRAME_SIZE_PX) as write_frame:
        for frame, _ in conveyor.iter_frames():
            write_frame(frame)
    site_settings = conveyor.site.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    with translate_write_errors(output_directory / SITE_FILE_NAME):
        write_file_atomically(
            output_directory / SITE_FILE_NAME, yaml.safe_dump(site_settings, default_flow_style=None, sort_keys=False)
        )
    return conveyor.trajectories
