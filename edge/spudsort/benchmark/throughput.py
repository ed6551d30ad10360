"""Find the maximum tuber rate that each model and thread count sustains on the emulated conveyor."""

import itertools
import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from spudsort.benchmark.stage_timing import Timings, measure_stage_times
from spudsort.emulator.demo import SITE_FILE_NAME, VIDEO_FILE_NAME, record_clip
from spudsort.emulator.scenarios import Scenario
from spudsort.emulator.scoring import compute_sorting_metrics
from spudsort.emulator.trajectories import Trajectory

MIN_HIT_PCT = 99
MIN_FOUND_PCT = 99

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class BenchmarkRun:
    """The result of one run. `hit_pct` and `found_pct` are None for a user's video, which has no ground truth."""

    timings: Timings
    hit_pct: float | None = None  # of all rejects, including late rejects
    found_pct: float | None = None

    @property
    def is_sustained(self) -> bool:
        return (self.hit_pct or 0) >= MIN_HIT_PCT and (self.found_pct or 0) >= MIN_FOUND_PCT


BenchmarkConfig = tuple[Path | None, int]  # model directory and thread count


def run_emulator_benchmark(
    scenario: Scenario,
    rates: Sequence[float],
    duration_s: float,
    seed: int,
    configs: Sequence[BenchmarkConfig],
    on_progress: Callable[[float], None],
) -> list[BenchmarkRun]:
    """Record `duration_s` of `scenario` at each of `rates` (tubers/s), and replay the clip with each of `configs`."""
    runs: list[BenchmarkRun] = []
    for rate in sorted(rates):
        rate_scenario = replace(scenario, tubers_per_s=rate)
        with TemporaryDirectory() as directory_name:
            trajectories = _run_in_subprocess(
                record_clip, rate_scenario, max(round(rate * duration_s), 1), seed, Path(directory_name)
            )
            for config in configs:
                runs.append(
                    _run_in_subprocess(_measure_scored_run, Path(directory_name), rate_scenario, trajectories, config)
                )
                on_progress(len(runs) / len(rates) / len(configs))
    return runs


def run_video_benchmark(video_path: Path, site_file: Path, configs: Sequence[BenchmarkConfig]) -> list[BenchmarkRun]:
    """Time the replay of `video_path` with each of `configs`."""
    return [_run_in_subprocess(_measure_unscored_run, video_path, site_file, config) for config in configs]


def find_max_sustained_rates(runs: Sequence[BenchmarkRun]) -> list[tuple[str, int, float, bool]]:
    """Return (model name, thread count, highest rate before the first failure, whether all rates passed) rows."""
    rows = []
    for model_name, thread_count in dict.fromkeys((run.timings.model_name, run.timings.thread_count) for run in runs):
        config_runs = [
            run for run in runs if (run.timings.model_name, run.timings.thread_count) == (model_name, thread_count)
        ]
        sustained_rates = [
            run.timings.tubers_per_s for run in itertools.takewhile(lambda run: run.is_sustained, config_runs)
        ]
        rows.append(
            (model_name, thread_count, max(sustained_rates, default=0), len(sustained_rates) == len(config_runs))
        )
    return rows


def _run_in_subprocess(job: Callable[..., Result], *arguments: object) -> Result:
    """Run `job` in a new process, so that its peak memory excludes that of other jobs."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(job, *arguments).result()


def _measure_unscored_run(video_path: Path, site_file: Path, config: BenchmarkConfig) -> BenchmarkRun:
    return BenchmarkRun(measure_stage_times(video_path, site_file, *config)[0])


def _measure_scored_run(
    clip_directory: Path, scenario: Scenario, trajectories: list[Trajectory], config: BenchmarkConfig
) -> BenchmarkRun:
    timings, runner = measure_stage_times(clip_directory / VIDEO_FILE_NAME, clip_directory / SITE_FILE_NAME, *config)
    metrics = compute_sorting_metrics(scenario, runner.sorter.site, trajectories, runner.tubers, runner.pulses)
    reject_count = metrics.targeted_count + runner.late_count
    hit_pct = round(100 * metrics.hit_count / reject_count, 1) if reject_count else 100.0
    return BenchmarkRun(timings, hit_pct, round(100 * (1 - metrics.missed_count / metrics.tuber_count), 1))
