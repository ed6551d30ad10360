"""Format the text output of `spudsort replay`."""

from collections import Counter

import numpy as np

from spudsort.replay_runner import ReplayRunner
from spudsort.site_estimation import EstimatedSite

SIZE_PERCENTILES = (5, 50, 95)
SIZE_LABELS = {"length_mm": "length, mm", "width_mm": "width, mm", "mesh_mm": "mesh, mm", "weight_g": "weight, g"}


def format_summary(runner: ReplayRunner, duration_s: float, estimate: EstimatedSite | None = None) -> str:
    """Summarize a finished `runner`. With an `estimate` the ejectors are virtual, so pulses are omitted."""
    travel_m = runner.belt_state.position_mm / 1000
    lines = [f"{len(runner.tubers)} tubers in {runner.frame_count} frames and {travel_m:.1f} m of belt"]
    lines += _format_grades(runner)
    if estimate:
        lines.append(f"{sum(tuber.verdict.reject for tuber in runner.tubers)} rejected by the recipe")
    else:
        lines.append(f"{runner.ejected_count} ejected with {len(runner.pulses)} pulses, {runner.late_count} late")
        if runner.unfired_shot_count:
            lines.append(f"{runner.unfired_shot_count} shots were still pending when the video ended")
    if runner.unobserved_mm:
        lines.append(f"{runner.unobserved_mm:.0f} mm of belt was not observed: the frames are too far apart")
    if runner.tubers:
        lines += ["", *_format_sizes(runner), "", _format_throughput(runner, duration_s)]
    if estimate:
        skew = f" ({estimate.skew_deg:+.0f}° clockwise)" if estimate.skew_deg else ""
        speed = f"{estimate.site.belt.speed_mm_s:.0f} mm/s, measured from the {estimate.motion_source}"
        lines.append(f"The belt runs {estimate.direction}{skew} in the frame at {speed}")
    for fault in runner.faults:
        lines.append(f"Fault {fault.name} at {fault.at_s:.1f} s: {fault.detail}. {fault.remedy}")
    return "\n".join(lines)


def _format_grades(runner: ReplayRunner) -> list[str]:
    lines = []
    for grade, tuber_count in Counter(tuber.verdict.grade for tuber in runner.tubers).most_common():
        verdicts = (tuber.verdict for tuber in runner.tubers if tuber.verdict.grade == grade)
        reasons = Counter(verdict.reasons[0] for verdict in verdicts if verdict.reasons and verdict.reasons[0] != grade)
        detail = ", ".join(f"{reason} {count}" for reason, count in reasons.most_common())
        lines.append(f"  {grade:<12}{tuber_count:>7}{tuber_count / len(runner.tubers):>6.0%}  {detail}".rstrip())
    return lines


def _format_sizes(runner: ReplayRunner) -> list[str]:
    lines = [f"  {'':<12}{'5%':>7}{'median':>8}{'95%':>7}"]
    for name, label in SIZE_LABELS.items():
        sizes = [getattr(tuber.evidence, name) for tuber in runner.tubers]
        low, median, high = np.percentile(sizes, SIZE_PERCENTILES)
        lines.append(f"  {label:<12}{low:>7.0f}{median:>8.0f}{high:>7.0f}")
    return lines


def _format_throughput(runner: ReplayRunner, duration_s: float) -> str:
    weight_kg = sum(tuber.evidence.weight_g for tuber in runner.tubers) / 1000
    rates = f"{len(runner.tubers) / duration_s:.1f} tubers/s, {3.6 * weight_kg / duration_s:.2f} t/h"
    return f"About {weight_kg:.1f} kg in {duration_s:.1f} s: {rates}"
