"""Select the range of x in which tubers are detected."""

from dataclasses import dataclass

import numpy as np

from spudsort.config.site import Site
from spudsort.geometry.camera_model import CameraModel

TYPICAL_LENGTH_MM = 70
TYPICAL_WIDTH_MM = 56
MAX_RANGE_LENGTH_MM = 480  # contains a 180 mm tuber in two detection passes; a longer range only adds inference time
STEP_MM = 2


@dataclass(frozen=True, slots=True)
class VisibleRange:
    start_mm: float
    end_mm: float
    visible_length_mm: float  # the length of belt whose whole width is in the field of view
    visible_width_fraction: float  # of `belt.width_mm`


def compute_lead_time_s(site: Site, open_ms: float) -> float:
    """Return the time from a tuber being fully visible to its valve being open: a frame, the latency and `open_ms`."""
    return 1 / site.camera.fps + (site.camera.latency_ms + open_ms) / 1000


def compute_visible_range(site: Site, camera: CameraModel, size_px: tuple[int, int]) -> VisibleRange:
    """Return the range that an image of `size_px` shows at full width, as near the nadir as the lead time allows."""
    nadir_x_mm, _, camera_z_mm = camera.position_mm
    x_mm = nadir_x_mm + np.arange(-3 * camera_z_mm, 3 * camera_z_mm, STEP_MM)
    grid_mm = np.dstack(np.meshgrid(x_mm, np.linspace(0, site.belt.width_mm, 41)))
    grid_px = camera.project_points(grid_mm, site.belt.compute_centre_height_mm(TYPICAL_WIDTH_MM))
    visible_fractions = ((grid_px >= -0.5) & (grid_px <= np.subtract(size_px, 0.5))).all(axis=2).mean(axis=0)
    min_x_mm, max_x_mm = x_mm[visible_fractions >= visible_fractions.max() - 0.05][[0, -1]].tolist()

    lead_mm = site.belt.speed_mm_s * compute_lead_time_s(site, max(ejector.open_ms for ejector in site.ejectors))
    nearest_ejector_x_mm = min(ejector.x_mm for ejector in site.ejectors)
    deadline_x_mm = site.belt.compute_release_x_mm(nearest_ejector_x_mm - lead_mm + TYPICAL_LENGTH_MM / 2)
    preferred_end_mm = min(nadir_x_mm + MAX_RANGE_LENGTH_MM / 2, deadline_x_mm)
    end_mm = min(max(preferred_end_mm, min_x_mm + MAX_RANGE_LENGTH_MM), max_x_mm)
    return VisibleRange(
        start_mm=max(end_mm - MAX_RANGE_LENGTH_MM, min_x_mm),
        end_mm=site.belt.compute_release_x_mm(end_mm),
        visible_length_mm=max_x_mm - min_x_mm,
        visible_width_fraction=float(visible_fractions.max()),
    )
