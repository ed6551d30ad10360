"""Colour and flat-field correction: per-pixel gains that map a uniform sheet to a uniform grey."""

import numpy as np

from spudsort.arrays import Array
from spudsort.config.site import Site
from spudsort.geometry.camera_model import CameraModel


class FlatFieldCorrection:
    def __init__(self, site: Site) -> None:
        self._channel_grids = [np.array(rows) for _, rows in site.camera.correction or ()]
        self._max_px = np.subtract(site.camera.size_px or CameraModel(site.geometry).estimate_image_size_px(), 1)

    def compute_gains(self, points_px: Array) -> Array | None:
        """Return the BGR gains (… × 3) at `points_px` (… × 2), or None if `camera.correction` is not set.

        A point outside the frame is clamped to the border, and a NaN point is replaced by the frame's centre.
        """
        if not self._channel_grids:
            return None
        x, y = np.moveaxis(np.nan_to_num(points_px / self._max_px, nan=0.5).clip(0, 1), -1, 0)
        return np.stack([_interpolate_grid(grid, x, y) for grid in self._channel_grids], axis=-1).astype(np.float32)


def _interpolate_grid(grid: Array, x: Array, y: Array) -> Array:
    """Sample `grid` bilinearly at `x` and `y`, which range from 0 to 1."""
    y_weights, rows = np.modf(y * (grid.shape[0] - 1))
    x_weights, columns = np.modf(x * (grid.shape[1] - 1))
    rows, columns = rows.astype(int), columns.astype(int)
    grid = np.pad(grid, (0, 1), mode="edge")
    upper_values = (1 - x_weights) * grid[rows, columns] + x_weights * grid[rows, columns + 1]
    lower_values = (1 - x_weights) * grid[rows + 1, columns] + x_weights * grid[rows + 1, columns + 1]
    return (1 - y_weights) * upper_values + y_weights * lower_values
