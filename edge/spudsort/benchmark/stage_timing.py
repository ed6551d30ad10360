"""Measure the sorter's time per stage on a video, with frames arriving at the camera's rate."""

import resource
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from spudsort.cameras.base import Frame
from spudsort.config.site import Site
from spudsort.errors import InputError
from spudsort.inference.model import Model, load_site_model
from spudsort.media.video import Video
from spudsort.replay_runner import ReplayRunner
from spudsort.site_loader import load_site_for_video

TOTAL_STAGE = "all"


@dataclass(frozen=True, slots=True)
class Timings:
    """The measurements of one run. Times cover the first to the last graded tuber, to exclude an empty belt."""

    model_name: str
    thread_count: int
    frame_count: int
    dropped_frame_count: int  # frames that arrived while the sorter was busy
    detection_count: int
    tuber_count: int
    tubers_per_s: float
    stage_ms_per_frame: dict[str, float]
    cpu_ms_per_frame: float
    cpu_load_pct: float  # of one core, at the video's frame rate
    latency_ms: dict[str, float]  # from a frame in memory to its shots in the scheduler
    peak_memory_mb: float

    def to_dict(self) -> dict[str, Any]:
        """Return the fields under their `--json` keys."""
        return {
            "model": self.model_name,
            "threads": self.thread_count,
            "frames": self.frame_count,
            "dropped_frames": self.dropped_frame_count,
            "looks": self.detection_count,
            "tubers": self.tuber_count,
            "tubers_per_s": self.tubers_per_s,
            "stage_ms_per_frame": self.stage_ms_per_frame,
            "cpu_ms_per_frame": self.cpu_ms_per_frame,
            "cpu_share_pct": self.cpu_load_pct,
            "latency_ms": self.latency_ms,
            "peak_memory_mb": self.peak_memory_mb,
        }


class TimedReplayRunner(ReplayRunner):
    """Replays at full speed, with a simulated clock that determines the frames dropped in real time."""

    def __init__(self, site: Site, model: Model) -> None:
        super().__init__(site, model, self._time_stage)
        self.dropped_frame_count = 0
        self.stage_times_s: list[Counter[str]] = []  # CPU time by stage, for each frame
        self.latencies_s: list[float] = []
        self.exposure_times_s: list[float] = []
        self.decision_frame_indices: list[int] = []  # the frame in which each tuber was graded
        self._idle_at_s = -np.inf
        self._clock_offset_s = -np.inf  # simulated time minus `time.perf_counter()`
        self._busy_s = 0.0  # the duration of the previous frame, from which the budget policy computes the load

    def submit_frame(self, frame: Frame) -> None:
        """Process and time `frame`, or drop it if the sorter is busy until after the next exposure."""
        if self._idle_at_s > frame.exposed_at_s + 1 / self.sorter.site.camera.fps:
            self.dropped_frame_count += 1
            return
        self.stage_times_s.append(Counter())
        self.exposure_times_s.append(frame.exposed_at_s)
        started_at_s = max(self._idle_at_s, frame.exposed_at_s)
        self._clock_offset_s = started_at_s - time.perf_counter()
        with self._time_stage(TOTAL_STAGE):
            self._process_frame_at(frame, started_at_s, busy_s=self._busy_s)
        self._idle_at_s = time.perf_counter() + self._clock_offset_s
        self._busy_s = self._idle_at_s - started_at_s
        self.latencies_s.append(self._idle_at_s - frame.exposed_at_s)
        self.decision_frame_indices += [self.frame_count - 1] * (len(self.tubers) - len(self.decision_frame_indices))

    def _compute_shot_arrival_s(self, exposed_at_s: float) -> float:
        return max(super()._compute_shot_arrival_s(exposed_at_s), time.perf_counter() + self._clock_offset_s)

    @contextmanager
    def _time_stage(self, stage: str) -> Iterator[None]:
        started_s = time.process_time()
        yield
        self.stage_times_s[-1].update({stage: time.process_time() - started_s})


def measure_stage_times(
    video_path: Path, site_file: Path, model_directory: Path | None, thread_count: int
) -> tuple[Timings, TimedReplayRunner]:
    """Replay `video_path`, and return the timings and the finished runner."""
    video = Video(video_path)
    site = load_site_for_video(site_file, video)
    runner = TimedReplayRunner(site, load_site_model(site, model_directory, thread_count))
    for frame in video.iter_frames():
        runner.submit_frame(frame)
    if video.error_message:
        raise InputError(video.error_message)
    runner.finish_replay()

    measured_frames = (
        slice(runner.decision_frame_indices[0], runner.decision_frame_indices[-1] + 1)
        if runner.decision_frame_indices
        else slice(None)
    )
    measured_frame_count = len(runner.stage_times_s[measured_frames])
    duration_s = float(np.ptp(runner.exposure_times_s[measured_frames])) + 1 / video.fps
    stage_totals_s = sum(runner.stage_times_s[measured_frames], Counter[str]())
    total_s = stage_totals_s.pop(TOTAL_STAGE, 0)
    quantiles_ms = (1000 * np.percentile(runner.latencies_s[measured_frames], (50, 99, 100))).round(2).tolist()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Timings(
        model_name=runner.sorter.model.name,
        thread_count=thread_count,
        frame_count=runner.frame_count,
        dropped_frame_count=runner.dropped_frame_count,
        detection_count=runner.detection_count,
        tuber_count=len(runner.tubers),
        tubers_per_s=round(len(runner.decision_frame_indices) / duration_s, 1),
        stage_ms_per_frame={
            stage: round(1000 * stage_s / measured_frame_count, 3) for stage, stage_s in stage_totals_s.items()
        },
        cpu_ms_per_frame=round(1000 * total_s / measured_frame_count, 2),
        cpu_load_pct=round(100 * total_s / duration_s, 1),
        latency_ms=dict(zip(("median", "p99", "max"), quantiles_ms, strict=True)),
        peak_memory_mb=round(peak_bytes / 1e6, 1),
    ), runner
