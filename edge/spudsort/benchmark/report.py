"""Format benchmark results as JSON, tables and a plot."""

import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from spudsort.benchmark.throughput import BenchmarkRun, find_max_sustained_rates
from spudsort.files import replace_atomically, translate_write_errors


def describe_hardware() -> str:
    """Describe this computer. A Pi or Jetson is named in the device tree, and a desktop CPU in /proc/cpuinfo."""
    device_tree_path = Path("/proc/device-tree/model")
    cpuinfo_path = Path("/proc/cpuinfo")
    names = [device_tree_path.read_text("utf-8").rstrip("\0")] if device_tree_path.exists() else []
    names += re.findall(r"^model name\s*: (.+)", cpuinfo_path.read_text("utf-8"), re.M) if cpuinfo_path.exists() else []
    return f"{(*names, platform.processor())[0]}, {os.cpu_count()} cores, {platform.system()} {platform.machine()}"


def build_report(runs: Sequence[BenchmarkRun], valve_jitter: dict[str, float] | None) -> dict[str, Any]:
    """Build the `bench --json` output. `valve_jitter` is the result of `measure_valve_jitter`, if measured."""
    keys = ("model", "threads", "tubers_per_s", "highest_tried")
    scored_runs = [run for run in runs if run.hit_pct is not None]
    return {
        "hardware": describe_hardware(),
        "runs": [run.timings.to_dict() | {"hit_pct": run.hit_pct, "found_pct": run.found_pct} for run in runs],
        "most_sustained": [dict(zip(keys, row, strict=True)) for row in find_max_sustained_rates(scored_runs)],
        "edge_lateness": valve_jitter,
    }


def print_report(report: dict[str, Any]) -> None:
    """Print the output of `build_report` as one table for each model and thread count."""
    console = Console(markup=False, highlight=False, width=max(Console().width, 140))
    console.print(f"{report['hardware']}. Times were measured on this computer, and exclude video decoding.")
    stages = list(dict.fromkeys(stage for run in report["runs"] for stage in run["stage_ms_per_frame"]))
    headings = ("tubers/s", *stages, "all", "% of a core", "latency median", "p99", "max", "MB", "hit %")
    for (model_name, thread_count), config_runs in _group_runs_by_config(report).items():
        title = f"{model_name} on {thread_count} thread(s), ms per frame"
        table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, padding=0)
        for heading in headings:
            table.add_column(heading.replace(" ", "\n", 1), justify="right")
        for run in config_runs:
            times_ms = [*(run["stage_ms_per_frame"].get(stage, 0) for stage in stages), run["cpu_ms_per_frame"]]
            other_metrics = (run["cpu_share_pct"], *run["latency_ms"].values(), run["peak_memory_mb"], run["hit_pct"])
            cells = [f"{time_ms:.2f}" for time_ms in times_ms] + [
                "" if value is None else f"{value:.1f}" for value in other_metrics
            ]
            table.add_row(f"{run['tubers_per_s']:.0f}", *cells)
        console.print(table)
    for row in report["most_sustained"]:
        limit_note = ", the highest rate tested" if row["highest_tried"] else ""
        summary = "{model} on {threads} thread(s) sustains {tubers_per_s:.0f} synthetic tubers/s".format(**row)
        console.print(summary + limit_note)
    if valve_jitter := report["edge_lateness"]:
        priority = "with" if valve_jitter["real_time"] else "without"
        quantiles = "median {median_ms} ms, p99 {p99_ms} ms, max {max_ms} ms".format(**valve_jitter)
        console.print(f"Valve jitter with every core busy, {priority} real-time priority: {quantiles}")


def save_plot(report: dict[str, Any], path: Path) -> None:
    """Plot CPU load against tuber rate from the output of `build_report`, and write the figure to `path`."""
    from matplotlib.figure import Figure

    figure = Figure((6, 4), layout="constrained")
    axes = figure.subplots()
    for (model_name, thread_count), config_runs in _group_runs_by_config(report).items():
        rates, cpu_loads_pct = ([run[key] for run in config_runs] for key in ("tubers_per_s", "cpu_share_pct"))
        axes.plot(rates, cpu_loads_pct, "o-", label=f"{model_name}, {thread_count} thread(s)")
    axes.set(xlim=0, ylim=0, xlabel="tubers per second", ylabel="% of one core", title=report["hardware"])
    axes.legend()
    axes.grid(alpha=0.3)
    with translate_write_errors(path), replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path)


def _group_runs_by_config(report: dict[str, Any]) -> dict[tuple[str, int], list[dict[str, Any]]]:
    runs_by_config: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for run in report["runs"]:
        runs_by_config.setdefault((run["model"], run["threads"]), []).append(run)
    return runs_by_config
