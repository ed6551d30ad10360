"""Simulate random lighting and camera characteristics."""

import cv2
import numpy as np
from numpy.random import Generator

from spudsort.arrays import Image


def apply_camera_effects(image: Image, rng: Generator) -> Image:
    """Return `image` with random white balance, exposure, saturation, gamma, sharpness, noise and compression."""
    size = image.shape[1::-1]
    red_blue_shift = rng.normal(0, 0.07)
    log_exposure = np.clip(rng.normal(-0.06, 0.22), -0.7, 0.35)
    channel_gains = np.exp(log_exposure + np.array([-red_blue_shift, rng.normal(0, 0.02), red_blue_shift]))
    illumination = 1 + rng.uniform(0, 0.12) * rng.standard_normal((3, 3, 1)).clip(-2, 2)
    gain_map_pct = cv2.resize((100 * channel_gains * illumination).clip(0, 255).astype(np.uint8), size)
    image = cv2.multiply(image, gain_map_pct, scale=0.01)

    saturation = np.exp(rng.normal(0, 0.18))
    image = cv2.transform(image, saturation * np.eye(3) + (1 - saturation) * np.array([[0.11, 0.59, 0.3]]))
    black_level = rng.exponential(4)
    tone_curve = black_level + (255 - black_level) * np.linspace(0, 1, 256) ** np.exp(rng.normal(0, 0.14))
    image = cv2.LUT(image, tone_curve.astype(np.uint8))

    filter_selector = rng.random()
    if filter_selector < 0.25:
        image = cv2.GaussianBlur(image, (5, 5), rng.uniform(0.3, 1.0))
    elif filter_selector < 0.4:
        image = cv2.blur(image, (3, 1) if rng.random() < 0.5 else (1, 3))
    elif filter_selector < 0.55:
        sharpening = rng.uniform(0.2, 1)
        image = cv2.addWeighted(image, 1 + sharpening, cv2.blur(image, (3, 3)), -sharpening, 0)

    noise = np.frombuffer(rng.bytes(image.size), np.uint8).reshape(image.shape)
    noise_weight = rng.exponential(0.02)
    image = cv2.addWeighted(image, 1, noise, noise_weight, -127.5 * noise_weight)
    if rng.random() < 0.35:
        jpeg_bytes = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(65, 98))])[1]
        return np.asarray(cv2.imdecode(jpeg_bytes, cv2.IMREAD_COLOR))
    return image
