"""`spudsort bench`."""

import itertools
import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.common import show_progress_bar
from spudsort.commands.options import JsonFlag, SceneOption, SeedOption, get_scenario
from spudsort.errors import InputError

DEFAULT_RATES = (10, 25, 50, 100, 150)
DEFAULT_THREAD_COUNTS = (1, 2, 4)


def run_benchmark(
    rates: Annotated[
        list[float] | None,
        typer.Option("--rate", min=1, max=1000, help="Tubers per second. Repeatable. [default: 10 to 150]"),
    ] = None,
    duration_s: Annotated[
        float, typer.Option("--seconds", min=0.1, max=600, help="Duration of each rate's clip and of the valve test.")
    ] = 3,
    scene_name: SceneOption = "dense",
    seed: SeedOption = 0,
    video_path: Annotated[
        Path | None, typer.Option("--video", metavar="FILE", help="Benchmark this video instead. Requires --site.")
    ] = None,
    site_file: Annotated[Path | None, typer.Option("--site", metavar="FILE", help="The site.yaml for --video.")] = None,
    model_directories: Annotated[
        list[Path] | None,
        typer.Option("--models", metavar="DIR", help="A model directory. Repeatable. [default: all built-in]"),
    ] = None,
    thread_counts: Annotated[
        list[int] | None,
        typer.Option("--threads", min=1, max=64, help="Repeatable. [default: 1, 2 and 4, up to the core count]"),
    ] = None,
    plot_path: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Write a .png or .svg plot. Requires matplotlib.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Measure stage times, latency, memory, valve jitter and maximum throughput on this computer."""
    from spudsort.benchmark import report, throughput
    from spudsort.benchmark.valve_jitter import measure_valve_jitter
    from spudsort.inference.model_files import list_builtin_models, read_model_bundle

    if bool(video_path) != bool(site_file):
        raise InputError("--video and --site require each other. Give both, or neither to use the emulator.")
    if plot_path and plot_path.suffix.lower() not in (".png", ".svg"):
        raise InputError(f"{plot_path}: --plot does not support this format. End the name with .png or .svg.")
    if plot_path and not find_spec("matplotlib"):
        raise InputError("--plot requires matplotlib. Install it with: pip install matplotlib")
    resolved_directories = [
        read_model_bundle(directory).path.parent for directory in model_directories or list_builtin_models()
    ]
    thread_counts = thread_counts or [count for count in DEFAULT_THREAD_COUNTS if count <= (os.cpu_count() or 1)]
    configs = list(itertools.product(resolved_directories, thread_counts))
    if video_path and site_file:
        result = report.build_report(throughput.run_video_benchmark(video_path, site_file, configs), None)
    else:
        with show_progress_bar("Rendering and sorting synthetic tubers") as on_progress:
            runs = throughput.run_emulator_benchmark(
                get_scenario(scene_name), rates or DEFAULT_RATES, duration_s, seed, configs, on_progress
            )
        result = report.build_report(runs, measure_valve_jitter(max(duration_s, 1)))
    if as_json:
        typer.echo(json.dumps(result))
    else:
        report.print_report(result)
    if plot_path:
        report.save_plot(result, plot_path)
