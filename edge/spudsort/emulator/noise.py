"""Smooth random fields for generating skins, shapes and belts."""

from functools import cache

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from spudsort.arrays import Array

TILE_SIZE_PX = 256
FEATURE_SIZE_PX = 4.0  # of the noise in the tile
LAYER_SHIFT_PX = 37


@cache
def _get_noise_tile() -> Array:
    """Return seamlessly periodic, low-pass filtered white noise of unit variance."""
    frequency = np.fft.fftfreq(TILE_SIZE_PX)
    low_pass_filter = np.exp(-3.5 * FEATURE_SIZE_PX**2 * np.add.outer(frequency**2, frequency**2))
    tile = np.fft.ifft2(
        np.fft.fft2(np.random.default_rng(0).standard_normal(low_pass_filter.shape)) * low_pass_filter
    ).real
    return (tile / tile.std()).astype(np.float32)


def sample_rotation_matrix(rng: Generator) -> Array:
    axis = rng.standard_normal(3)
    return cv2.Rodrigues(axis / np.linalg.norm(axis) * rng.uniform(0, np.pi))[0]


def generate_solid_noise(points: Array, feature_size: float, rng: Generator) -> Array:
    """Sample unit-variance noise at `points` (rows × columns × 3). `feature_size` is in the units of `points`.

    Space is divided into thin layers, each with its own offset into the tile, so a curved surface has no seam or pole.
    """
    axes = sample_rotation_matrix(rng) / feature_size * np.array([[FEATURE_SIZE_PX], [FEATURE_SIZE_PX], [1.4]])
    x, y, depth = cv2.split(cv2.transform(points, np.c_[axes, rng.uniform(0, (TILE_SIZE_PX, TILE_SIZE_PX, 1))]))
    layer_index = np.floor(depth)
    x = x + LAYER_SHIFT_PX * layer_index
    phase = (depth - layer_index) * (np.pi / 2)
    lower_layer_noise, upper_layer_noise = (
        cv2.remap(_get_noise_tile(), x + shift, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)
        for shift in (0, LAYER_SHIFT_PX)
    )
    return lower_layer_noise * np.cos(phase) + upper_layer_noise * np.sin(phase)


def generate_periodic_noise(
    shape: tuple[int, int], feature_size_px: float | tuple[float, float], rng: Generator
) -> Array:
    """Generate 2D noise of approximately unit variance, whose last column wraps to its first."""
    row_count, column_count = np.maximum(np.divide(shape, feature_size_px), 2).astype(int)
    cells = rng.standard_normal((row_count, column_count), np.float32)
    padding_px = round(2 * shape[1] / column_count)
    padded_size_px = (shape[1] + 2 * padding_px, shape[0])
    padded_noise = cv2.resize(
        np.hstack([cells[:, -2:], cells, cells[:, :2]]), padded_size_px, interpolation=cv2.INTER_CUBIC
    )
    return padded_noise[:, padding_px : padding_px + shape[1]]


def apply_linear_ramp(values: Array, start: float, end: float) -> Array:
    """Map `values` linearly from 0 at `start` to 1 at `end`, and clip the result to [0, 1]."""
    return np.clip((values - float(start)) / float(end - start), 0, 1)


def jitter_colour(bgr: ArrayLike, rng: Generator, brightness_std: float = 0.12, hue_std: float = 0.04) -> Array:
    """Sample a colour near `bgr`. `brightness_std` and `hue_std` apply to the logarithm of each channel.

    As in natural colours, the blue-red axis varies more than the green-magenta axis.
    """
    log_gain = (
        rng.normal(0, brightness_std) + rng.normal(0, hue_std) * np.array([-1, 0, 1]) + rng.normal(0, hue_std / 3, 3)
    )
    return (np.asarray(bgr) * np.exp(log_gain)).astype(np.float32)
