"""Measure image quality: focus, the level and colour of plain paper, and the light's uniformity and flicker."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.cameras.base import Frame
from spudsort.config.site import FlatField
from spudsort.errors import InputError

CELL_COUNTS = (64, 48)  # columns and rows of the downsampled image
CORRECTION_GRID_SIZE = (7, 5)  # columns and rows of flat-field gains
PAPER_TOLERANCE = 0.035  # relative brightness difference between neighbouring paper cells
MIN_PAPER_FRACTION = 0.25
MAX_CORRECTION_GAIN = 2.0
FLICKER_BAND_COUNT = 8
MAINS_FREQUENCIES_HZ = (50, 60)


@dataclass(frozen=True, slots=True)
class LightingMeasurement:
    correction: FlatField
    nonuniformity_pct: float  # how much darker the dimmest paper cells are than the brightest
    paper_mask: Array  # true for the cells that show paper


@dataclass(frozen=True, slots=True)
class FlickerMeasurement:
    depth_pct: float
    mains_hz: int | None  # None if no mains frequency explains the flicker


def crop_centre(image: Image) -> Image:
    """Return the central third of `image` in each dimension."""
    height, width = image.shape[:2]
    return image[height // 3 : -height // 3, width // 3 : -width // 3]


def compute_focus_score(image: Image) -> float:
    """Return the peak gradient at the centre of `image`, relative to its contrast. A one-pixel edge scores 100."""
    grey_image = cv2.cvtColor(crop_centre(image), cv2.COLOR_BGR2GRAY)
    gradients = cv2.magnitude(cv2.Sobel(grey_image, cv2.CV_32F, 1, 0), cv2.Sobel(grey_image, cv2.CV_32F, 0, 1))
    low_level, high_level = np.percentile(grey_image, (2, 98))
    return min(25 * float(np.percentile(gradients, 99)) / max(high_level - low_level, 60), 100)


def compute_cell_means(frames: Sequence[Frame]) -> Array:
    """Return the mean BGR level of `frames` in each cell of a `CELL_COUNTS` grid."""
    thumbnails = [cv2.resize(frame.image, CELL_COUNTS, interpolation=cv2.INTER_AREA) for frame in frames]
    return np.mean(thumbnails, axis=0) + 0.5


def compute_peak_level(cells: Array) -> float:
    return float(np.percentile(cells.max(axis=2), 98))


def compute_centre_colour(cells: Array) -> Array:
    return np.median(crop_centre(cells), axis=(0, 1))


def measure_lighting(cells: Array) -> LightingMeasurement:
    """Fit a flat-field correction to the paper in `cells`. Points off the paper use the nearest paper cell's gain."""
    paper_mask = _segment_paper(cells)
    positions = np.argwhere(paper_mask)[:, ::-1] + 0.5
    levels = cells[paper_mask]
    grid_axes = (np.linspace(0, size, count) for size, count in zip(CELL_COUNTS, CORRECTION_GRID_SIZE, strict=True))
    grid_points = np.dstack(np.meshgrid(*grid_axes))
    grid_levels = np.array([[_interpolate_level(point, positions, levels) for point in row] for row in grid_points])
    gains = np.median(levels) / grid_levels
    if not 1 / MAX_CORRECTION_GAIN <= gains.min() <= gains.max() <= MAX_CORRECTION_GAIN:
        raise InputError(
            "The light is too uneven or too strongly coloured to correct. Check that the paper is white or grey, "
            "that every lamp is lit, and that no daylight enters."
        )
    blue, green, red = np.moveaxis(gains, -1, 0).round(3).tolist()
    low_level, high_level = np.percentile(levels.mean(axis=1), (1, 99))
    return LightingMeasurement(
        correction=FlatField(blue=blue, green=green, red=red),
        nonuniformity_pct=float(100 * (1 - low_level / high_level)),
        paper_mask=paper_mask,
    )


def _segment_paper(cells: Array) -> Array:
    """Return a mask of the smooth, bright region around the centre of `cells`."""
    log_levels = np.log(cells.mean(axis=2)).astype(np.float32)
    fill_mask = np.zeros(np.add(log_levels.shape, 2), np.uint8)
    left, top = CELL_COUNTS[0] // 2 - 2, CELL_COUNTS[1] // 2 - 2
    centre_levels = log_levels[top : top + 5, left : left + 5]
    # Seeding at the median cell avoids a seam between two sheets of paper.
    row, column = np.unravel_index(np.abs(centre_levels - np.median(centre_levels)).argmin(), centre_levels.shape)
    seed = int(left + column), int(top + row)
    tolerance = (PAPER_TOLERANCE,)
    smoothed_levels = cv2.medianBlur(log_levels, 3)
    cv2.floodFill(smoothed_levels, fill_mask, seed, (0,), tolerance, tolerance, 4 | cv2.FLOODFILL_MASK_ONLY)
    mask = cv2.erode(fill_mask[1:-1, 1:-1], np.ones((3, 3), np.uint8)) > 0
    if mask.mean() < MIN_PAPER_FRACTION or np.median(cells.max(axis=2)[mask]) < 0.6 * compute_peak_level(cells):
        raise InputError("No plain paper fills the centre of the image. Cover more of the belt with flat paper.")
    return mask


def _interpolate_level(point: Array, positions: Array, levels: Array) -> Array:
    """Return the BGR level at `point`, from a locally weighted plane fit to the `levels` at `positions`."""
    nearest_position = positions[np.linalg.norm(positions - point, axis=1).argmin()]
    offsets = positions - (point if np.linalg.norm(nearest_position - point) < 2 else nearest_position)
    bandwidth = CELL_COUNTS[0] / CORRECTION_GRID_SIZE[0] / 1.5
    weights = np.exp(-(offsets**2).sum(axis=1, keepdims=True) / bandwidth**2)
    return np.linalg.lstsq(weights * np.c_[np.ones(len(positions)), offsets], weights * levels, rcond=None)[0][0]


def measure_flicker(frames: Sequence[Frame]) -> FlickerMeasurement:
    """Measure the brightness modulation over `frames`.

    Horizontal bands are measured separately: a rolling shutter exposes each at a different phase, which cancels the
    flicker in the frame's mean.
    """
    band_images = (cv2.resize(frame.image, (1, FLICKER_BAND_COUNT), interpolation=cv2.INTER_AREA) for frame in frames)
    levels = np.array([band_image.mean(axis=(1, 2)) for band_image in band_images]) + 1
    deviations = levels / levels.mean(axis=0) - 1
    times_s = np.array([frame.exposed_at_s for frame in frames])

    def compute_residual(mains_hz: int) -> float:
        phases = 2 * np.pi * 2 * mains_hz * times_s  # a lamp flickers at twice the mains frequency
        basis = np.c_[np.cos(phases), np.sin(phases)]
        return float(((deviations - basis @ np.linalg.lstsq(basis, deviations, rcond=None)[0]) ** 2).sum())

    best_fit_hz = min(MAINS_FREQUENCIES_HZ, key=compute_residual)
    is_mains_flicker = compute_residual(best_fit_hz) < 0.4 * (deviations**2).sum()
    depth_pct = float(100 * 2**0.5 * np.median(deviations.std(axis=0)))
    return FlickerMeasurement(depth_pct, best_fit_hz if is_mains_flicker else None)
