"""Find the belt's edges: the belt's texture moves with the calibration sheet, while the machine frame is static."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np

from spudsort.arrays import Array, sample_image
from spudsort.geometry.camera_model import CameraModel

ROW_SPACING_MM = 0.5  # across the belt; the sample spacing along the belt is 1 mm
HALF_LENGTH_MM = 240
SHEET_MASK_RADIUS_MM = 190  # larger than the sheet's half-diagonal
MAX_CONTRAST = 4.0  # grey levels; prevents one particle of debris from dominating its row
MIN_Z_SCORE = 4  # of a row's correlation, for the row to count as moving
MIN_STATIC_MARGIN_MM = 6  # of machine frame that must be visible beyond an edge
MAX_GAP_MM = 25  # between two bands of moving rows that both belong to the belt
INNER_BAND_MM = 12


def find_belt_edges(
    camera: CameraModel,
    x_mm: float,
    search_range_mm: tuple[float, float],
    passes: Sequence[tuple[Sequence[Array], Array]],
) -> tuple[float | None, float | None]:
    """Return the lower and upper y of the belt near `x_mm`. An edge not visible within `search_range_mm` is None.

    Each item of `passes` holds the greyscale frames of one pass of the sheet, and the sheet's centre in each frame.
    """
    along_mm = x_mm + np.arange(-HALF_LENGTH_MM, HALF_LENGTH_MM)
    y_mm = np.arange(*search_range_mm, ROW_SPACING_MM)
    grid_mm = np.dstack(np.meshgrid(along_mm, y_mm))
    grid_px = np.nan_to_num(camera.project_points(grid_mm, 0), nan=-1).astype(np.float32)
    frame_size_px = passes[0][0][0].shape[::-1]
    in_frame_mask = ((grid_px >= 0) & (grid_px <= np.subtract(frame_size_px, 1))).all(axis=2)
    product_sums, squared_product_sums, sample_counts = np.zeros((3, len(y_mm)))
    for frames, centres_mm in passes:
        textures = [_apply_high_pass_filter(sample_image(frame, grid_px)) for frame in frames]
        static_texture = np.mean(textures, axis=0)
        background_masks = [
            in_frame_mask & (np.hypot(along_mm - x, (y_mm - y)[:, None]) > SHEET_MASK_RADIUS_MM) for x, y in centres_mm
        ]
        moving_textures = [
            (texture - static_texture) * mask for texture, mask in zip(textures, background_masks, strict=True)
        ]
        for (previous, current), travel_mm in zip(pairwise(moving_textures), np.diff(centres_mm[:, 0]), strict=True):
            if 10 <= (shift := round(travel_mm)) < len(along_mm):
                products = previous[:, :-shift] * current[:, shift:]
                product_sums += products.sum(axis=1)
                squared_product_sums += (products**2).sum(axis=1)
                sample_counts += np.count_nonzero(products, axis=1)
    # The amplitude of the moving texture falls to half at the edge, regardless of blur.
    amplitudes = np.sqrt(np.maximum(product_sums, 0) / np.maximum(sample_counts, 1))
    is_moving = product_sums > MIN_Z_SCORE * np.sqrt(squared_product_sums)
    is_visible = sample_counts > 200
    start_index = int(np.abs(y_mm - np.mean([centres_mm[0, 1] for _, centres_mm in passes])).argmin())
    lower_mm, upper_mm = (
        _find_edge_mm(*(values[start_index::direction] for values in (y_mm, amplitudes, is_moving, is_visible)))
        for direction in (-1, 1)
    )
    return lower_mm, upper_mm


def _apply_high_pass_filter(grey_image: Array) -> Array:
    grey_image = grey_image.astype(np.float32)
    return np.clip(cv2.blur(grey_image, (2, 1)) - cv2.blur(grey_image, (16, 1)), -MAX_CONTRAST, MAX_CONTRAST)


def _find_edge_mm(y_mm: Array, amplitudes: Array, is_moving: Array, is_visible: Array) -> float | None:
    """Return the y of one edge. Each array has a value per row, ordered outwards from a row on the belt."""
    band_row_count = round(INNER_BAND_MM / ROW_SPACING_MM)
    moving_counts = np.convolve(is_moving, np.ones(band_row_count))[: len(is_moving)]
    belt_indices = np.flatnonzero(moving_counts * is_moving >= 0.75 * band_row_count)
    if not len(belt_indices):
        return None
    last_index = belt_indices[np.argmax(np.diff(belt_indices, append=np.inf) > MAX_GAP_MM / ROW_SPACING_MM)]
    margin_index = last_index + round(MIN_STATIC_MARGIN_MM / ROW_SPACING_MM)
    if margin_index >= len(y_mm) or not is_visible[margin_index]:
        return None
    half_amplitude = np.median(amplitudes[max(last_index - band_row_count, 0) : last_index]) / 2
    edge_index = np.flatnonzero(amplitudes[: last_index + 2] >= half_amplitude)[-1]
    return float(y_mm[edge_index] + (y_mm[1] - y_mm[0]) / 2)
