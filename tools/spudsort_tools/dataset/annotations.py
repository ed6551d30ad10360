"""The annotations of one image as its label file declares them, before the image is decoded."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

MAX_LABEL_FILE_BYTES = 4_000_000
MAX_NUMBER_MAGNITUDE = 1e12

ProblemCallback = Callable[[str], None]


class BoxAnnotation(NamedTuple):
    class_name: str
    x0: float
    y0: float
    x1: float
    y1: float
    is_crowd: bool = False


@dataclass(frozen=True, slots=True)
class ImageAnnotations:
    label_path: str
    image_names: tuple[str, ...]  # candidate names of the image file, the most reliable first
    boxes: list[BoxAnnotation]
    declared_size: tuple[float, float] = (0, 0)  # width and height; 0 if unknown
    is_normalized: bool = False  # coordinates are fractions of the image size, not pixels


def parse_number(text: object) -> float:
    """Parse `text` as a finite number. Accepts a decimal comma, which some tools write in some locales."""
    try:
        value = float(str(text).replace(",", "."))
    except ValueError:
        value = math.nan
    if not abs(value) < MAX_NUMBER_MAGNITUDE:
        raise ValueError(f"{str(text)[:30]!r} is not a number")
    return value


def parse_declared_size(width: object, height: object) -> tuple[float, float]:
    """Return `width` and `height` as numbers, or (0, 0) if either is invalid."""
    try:
        return parse_number(width), parse_number(height)
    except ValueError:
        return 0, 0
