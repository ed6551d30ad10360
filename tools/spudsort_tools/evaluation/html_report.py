"""Write detector evaluations as one self-contained HTML file."""

import base64
import io
import warnings
from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import rc_context
from matplotlib.figure import Figure

from spudsort.arrays import Image
from spudsort.files import translate_write_errors, write_file_atomically
from spudsort_tools.evaluation.detector import DetectorEvaluation


def write_html_report(evaluations: Sequence[DetectorEvaluation], path: Path) -> None:
    """Write a report to `path`, with one column for each of `evaluations`."""
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "format_percentage": _format_percentage,
        "encode_jpeg_url": _encode_jpeg_url,
        "plot_precision_recall": _plot_precision_recall,
    }
    columns = [(evaluation, evaluation.to_metrics()) for evaluation in evaluations]
    html = environment.get_template("page.html").render(columns=columns)
    with translate_write_errors(path):
        write_file_atomically(path, html.encode(errors="replace"))


def _format_percentage(percentage: float | None) -> str:
    return "–" if percentage is None else f"{percentage:.1f}"


def _encode_jpeg_url(image: Image) -> str:
    return _encode_data_url("jpeg", cv2.imencode(".jpg", image)[1].tobytes())


def _plot_precision_recall(evaluation: DetectorEvaluation) -> str:
    """Return an SVG data URL. Text is not converted to paths, so the browser renders class names in any script."""
    with rc_context({"svg.fonttype": "none", "text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((6.4, 4), layout="constrained")
        axes = figure.subplots()
        for class_name, curves in evaluation.accuracy.precision.items():
            axes.plot(np.arange(101), curves[0], label=class_name)
        axes.set(xlabel="recall, %", ylabel="precision, %", xlim=(0, 100), ylim=(0, 101))
        figure.legend(loc="outside right upper", fontsize="small", frameon=False)
        svg_buffer = io.BytesIO()
        figure.savefig(svg_buffer, format="svg")
    return _encode_data_url("svg+xml", svg_buffer.getvalue())


def _encode_data_url(image_subtype: str, content: bytes) -> str:
    return f"data:image/{image_subtype};base64,{base64.b64encode(content).decode()}"
