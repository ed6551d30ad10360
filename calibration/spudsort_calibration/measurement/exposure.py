"""Find the exposure, gain and white balance at which plain paper is neutral grey at a target level."""

import math
from collections.abc import Callable

import numpy as np

from spudsort.arrays import Array
from spudsort.config.site import CameraConfig
from spudsort.errors import InputError
from spudsort_calibration.measurement.lighting import compute_centre_colour, compute_peak_level

TARGET_BLUR_MM = 1.0
MAX_BLUR_MM = 2.0
TARGET_LEVEL_BY_PAPER = {"white": 232, "grey": 120}  # grey is a photographer's 18% card
LEVEL_TOLERANCE = 0.03
COLOUR_TOLERANCE = 0.02
MAX_LEVEL_ERROR = 0.15
GAMMA = 2.2
SATURATION_LEVEL = 252
MAX_ITERATIONS = 10
MIN_EXPOSURE_US = 30
MAX_GAIN = 8  # at higher gain, noise masks skin defects
V4L2_MAX_GAIN = 255  # V4L2 gain is in camera-specific units
V4L2_EXPOSURE_STEP_US = 100
V4L2_WHITE_BALANCE_RANGE_K = (2800, 6500)


def compute_blur_mm(settings: CameraConfig, speed_mm_s: float) -> float:
    return settings.exposure_us * speed_mm_s / 1e6


def tune_exposure(
    capture_cells: Callable[[CameraConfig], Array], settings: CameraConfig, speed_mm_s: float, target_level: float
) -> tuple[CameraConfig, Array]:
    """Adjust `settings` until the paper's peak level is `target_level`, with limited motion blur at `speed_mm_s`.

    `capture_cells` returns the cell means of the image at the given settings. Returns the final settings and the cell
    means captured with them.
    """
    response_exponent = 1 / GAMMA
    previous_exposure = None
    previous_level = 0.0
    settings = _allocate_exposure(TARGET_BLUR_MM * 1e6 / speed_mm_s, settings, speed_mm_s)
    for remaining_iterations in reversed(range(MAX_ITERATIONS)):
        cells = capture_cells(settings)
        total_exposure = settings.exposure_us * settings.gain
        level = compute_peak_level(cells)
        level_error = math.log(level / target_level)
        if previous_exposure is not None:
            exposure_change = math.log(total_exposure / previous_exposure)
            if abs(exposure_change) > 0.2 and max(level, previous_level) < SATURATION_LEVEL:
                response_exponent = float(np.clip(math.log(level / previous_level) / exposure_change, 0.1, 1))
        previous_exposure = total_exposure
        previous_level = level
        next_settings = settings
        if abs(level_error) > LEVEL_TOLERANCE:
            if level >= SATURATION_LEVEL:
                factor = 0.4
            else:
                factor = float(np.clip(math.exp(-level_error / response_exponent), 0.25, 4))
            next_settings = _allocate_exposure(total_exposure * factor, next_settings, speed_mm_s)
        if level < SATURATION_LEVEL:
            next_settings = _adjust_white_balance(next_settings, compute_centre_colour(cells))
        if next_settings == settings or not remaining_iterations:
            break
        settings = next_settings
    if level_error < -MAX_LEVEL_ERROR:
        raise InputError(
            f"The image is too dark, even with {compute_blur_mm(settings, speed_mm_s):.1f} mm of blur and maximum "
            "gain. Check that the paper is in view and the lens cap is off. Then open the iris, or add light."
        )
    if level_error > MAX_LEVEL_ERROR or level >= SATURATION_LEVEL:
        raise InputError(f"The image is too bright at the minimum exposure, {settings.exposure_us} µs. Close the iris.")
    return settings, cells


def _allocate_exposure(total_exposure: float, settings: CameraConfig, speed_mm_s: float) -> CameraConfig:
    """Split `total_exposure`, in microseconds × gain, between exposure time and gain.

    Raises the exposure time up to `TARGET_BLUR_MM`, then the gain, and last the exposure time up to `MAX_BLUR_MM`.
    """
    max_gain = V4L2_MAX_GAIN if settings.source == "v4l2" else MAX_GAIN
    step_us = V4L2_EXPOSURE_STEP_US if settings.source == "v4l2" else 10
    target_us, max_us = (
        min(blur_mm * 1e6 / speed_mm_s, 0.9e6 / settings.fps, 100_000) for blur_mm in (TARGET_BLUR_MM, MAX_BLUR_MM)
    )
    exposure_us = min(max(min(total_exposure, target_us), total_exposure / max_gain), max_us)
    exposure_us = max(int(exposure_us / step_us + 1e-6) * step_us, MIN_EXPOSURE_US, step_us)
    gain = round(min(max(total_exposure / exposure_us, 1), max_gain), 2)
    return settings.model_copy(update={"exposure_us": exposure_us, "gain": gain})


def _adjust_white_balance(settings: CameraConfig, paper_bgr: Array) -> CameraConfig:
    """Return `settings` with a white balance that moves `paper_bgr` towards grey.

    GStreamer's white balance is a fixed preset. The flat-field correction removes any remaining colour cast.
    """
    blue, green, red = paper_bgr.tolist()
    if settings.source == "v4l2" and abs(math.log(blue / red)) > 2 * COLOUR_TOLERANCE:
        temperature_k = np.clip(settings.white_balance_k * blue / red, *V4L2_WHITE_BALANCE_RANGE_K)
        return settings.model_copy(update={"white_balance_k": int(round(temperature_k, -1))})
    green_ratios = green / np.array([red, blue])
    if settings.source in ("picamera2", "emulator") and np.abs(np.log(green_ratios)).max() > COLOUR_TOLERANCE:
        # The exponent is below GAMMA because the camera applies a colour matrix after these gains.
        gains = np.clip(settings.colour_gains * green_ratios**1.6, 0.5, 6)
        return settings.model_copy(update={"colour_gains": tuple(gains.round(2).tolist())})
    return settings
