"""Preview images over SSH: at low resolution in the terminal, and at full resolution as JPEG files."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike
from rich.color import Color
from rich.console import Console
from rich.style import Style
from rich.text import Text

from spudsort.arrays import Array, Image
from spudsort.geometry.camera_model import CameraModel
from spudsort.media.images import write_photo

MAX_COLUMN_COUNT = 100
GRID_PITCH_MM = 100
GREEN_BGR = (80, 230, 80)
YELLOW_BGR = (40, 220, 250)
MAGENTA_BGR = (230, 80, 230)

Polyline = tuple[Array, tuple[int, int, int]]  # the vertices in frame pixels, and the BGR colour


class ImagePreview:
    """Shows images on `console` if it is a colour terminal, and writes them to `output_directory` unless it is None."""

    def __init__(self, console: Console, output_directory: Path | None) -> None:
        self._console = console
        self._output_directory = output_directory

    def show_image(self, name: str, image: Image, polylines: Sequence[Polyline] = ()) -> None:
        """Show `image` with `polylines` overlaid. `name` is the stem of the output file."""
        if self._console.is_terminal and self._console.color_system:
            self._console.print(render_as_text(image, min(self._console.width, MAX_COLUMN_COUNT), polylines))
        if self._output_directory:
            path = self._output_directory / f"{name}.jpg"
            write_photo(path, _draw_polylines(image.copy(), polylines, scale=1, thickness=2))
            self._console.print(f"Full resolution: {path.resolve()}", style="dim", soft_wrap=True)


def render_as_text(image: Image, column_count: int, polylines: Sequence[Polyline] = ()) -> Text:
    """Render `image` as coloured half-block characters, each of which shows two vertically adjacent pixels."""
    scale = column_count / image.shape[1]
    row_count = max(round(scale * image.shape[0] / 2), 1)
    thumbnail = cv2.resize(image, (column_count, 2 * row_count), interpolation=cv2.INTER_AREA)
    thumbnail = _draw_polylines(thumbnail, polylines, scale=scale, thickness=1)
    text = Text(no_wrap=True)
    for upper_row, lower_row in thumbnail[..., ::-1].reshape(row_count, 2, column_count, 3).tolist():
        for upper_rgb, lower_rgb in zip(upper_row, lower_row, strict=True):
            text.append("▀", Style(color=Color.from_rgb(*upper_rgb), bgcolor=Color.from_rgb(*lower_rgb)))
        text.append("\n")
    text.rstrip()
    return text


def build_convex_hull(points_px: Array, colour: tuple[int, int, int]) -> Polyline:
    hull_px = cv2.convexHull(points_px.astype(np.float32)).reshape(-1, 2)
    return np.vstack([hull_px, hull_px[:1]]), colour


def build_belt_grid(camera: CameraModel, centre_x_mm: float, width_mm: float) -> list[Polyline]:
    """Return a grid on the belt around `centre_x_mm`, with yellow belt edges and an arrow that points downstream."""

    def project_segment(start_mm: ArrayLike, end_mm: ArrayLike) -> Array:
        return camera.project_points(np.linspace(np.asarray(start_mm), np.asarray(end_mm), 40), 0)

    x_mm = [GRID_PITCH_MM * (round(centre_x_mm / GRID_PITCH_MM) + index) for index in range(-5, 6)]
    grid = [(project_segment((x, 0), (x, width_mm)), GREEN_BGR) for x in x_mm]
    for y in (*np.arange(GRID_PITCH_MM, width_mm - 10, GRID_PITCH_MM), 0, width_mm):
        grid.append((project_segment((x_mm[0], y), (x_mm[-1], y)), GREEN_BGR if 0 < y < width_mm else YELLOW_BGR))
    tip_mm = np.array([centre_x_mm + 150, width_mm / 2 + GRID_PITCH_MM / 2])
    arrow_offsets_mm = ((300, 0), (50, 30), (50, -30))
    return grid + [(project_segment(tip_mm, tip_mm - offset_mm), MAGENTA_BGR) for offset_mm in arrow_offsets_mm]


def _draw_polylines(image: Image, polylines: Sequence[Polyline], scale: float, thickness: int) -> Image:
    for points_px, colour in polylines:
        points_px = (points_px[(np.abs(points_px) < 20_000).all(axis=1)] + 0.5) * scale - 0.5
        vertices = (16 * points_px).round().astype(np.int32)  # fixed point, with 4 fractional bits
        cv2.polylines(
            image, [vertices], isClosed=False, color=colour, thickness=thickness, lineType=cv2.LINE_AA, shift=4
        )
    return image
