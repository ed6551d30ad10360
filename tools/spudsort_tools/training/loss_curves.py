"""Plot a run's training loss and validation mAP50."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from spudsort.files import replace_atomically, translate_write_errors
from spudsort_tools.training.checkpoint import HistoryEntry


def plot_training_curves(history: Sequence[HistoryEntry], path: Path) -> None:
    """Save both curves to the image file `path`. `history` must contain at least one validated entry."""
    figure = Figure((10, 4), layout="constrained")
    loss_axes, map50_axes = figure.subplots(1, 2, sharex=True)
    loss_axes.plot([entry.step_count for entry in history], [entry.loss for entry in history])
    loss_axes.set(xlabel="step", ylabel="training loss", yscale="log")
    loss_axes.yaxis.set_minor_locator(LogLocator(subs=(1.5, 2, 3, 5, 7)))
    loss_axes.yaxis.set_major_formatter("{x:g}")
    loss_axes.yaxis.set_minor_formatter("{x:g}")
    validation_points = [(entry.step_count, entry.map50) for entry in history if entry.map50 is not None]
    map50_axes.plot(*zip(*validation_points, strict=True), "o-")
    map50_axes.set(xlabel="step", ylabel="validation mAP50", ylim=(0, 100))
    with translate_write_errors(path), replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path)
