"""Array type aliases, and image sampling at arbitrary coordinates."""

from typing import Any

import cv2
from numpy.typing import NDArray

Array = NDArray[Any]
Image = NDArray[Any]  # rows × columns × (blue, green, red), from 0 to 255


def sample_image(image: Array, coordinates: Array, border: int = cv2.BORDER_CONSTANT) -> Array:
    """Interpolate `image` at each (x, y) in `coordinates`. `border` is an OpenCV border mode."""
    # OpenCV's type stubs require a second map, but with an empty one `remap` returns uninitialized memory.
    return cv2.remap(image, coordinates, None, cv2.INTER_LINEAR, borderMode=border)
