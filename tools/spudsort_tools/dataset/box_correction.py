"""Map boxes onto the upright image when a label file declares a size that differs from the image's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from spudsort.arrays import Array

SIZE_TOLERANCE = 0.01  # as a fraction of the image size: tools round, and boxes are dragged slightly past the border
# For each EXIF orientation that transposes the image: whether x and y are flipped after they are swapped.
FLIPS_BY_ORIENTATION = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


@dataclass(frozen=True, slots=True)
class SizeMismatch:
    """Images with an equal mismatch had the same preprocessing, so their boxes are corrected together."""

    declared_size: tuple[float, float]
    actual_size: tuple[int, int]
    exif_orientation: int

    def correct_boxes(self, boxes_per_image: Sequence[Array]) -> str:
        """Correct `boxes_per_image` in place, and return a description of the correction."""
        declared_size = np.array(self.declared_size)
        actual_size = np.array(self.actual_size)
        max_corner = np.vstack([np.zeros((1, 4)), *boxes_per_image]).max(axis=0)[2:] / (1 + SIZE_TOLERANCE)
        fits_declared = (max_corner <= declared_size).all()
        fits_actual = (max_corner <= actual_size).all()
        is_transposed = self.exif_orientation in FLIPS_BY_ORIENTATION and self.declared_size == self.actual_size[::-1]
        if fits_declared and is_transposed:
            flips = np.tile(FLIPS_BY_ORIENTATION[self.exif_orientation], 2)
            for boxes in boxes_per_image:
                transposed = boxes[:, [1, 0, 3, 2]]
                boxes[:] = sort_box_corners(np.where(flips, np.tile(actual_size, 2) - transposed, transposed))
            return "rotated to the EXIF orientation"
        scale_x, scale_y = actual_size / declared_size
        if fits_declared and (not fits_actual or (scale_x > 1 and abs(scale_x / scale_y - 1) < SIZE_TOLERANCE)):
            for boxes in boxes_per_image:
                boxes *= [scale_x, scale_y, scale_x, scale_y]
            return "scaled to the image size"
        return "used unchanged"


def sort_box_corners(boxes: Array) -> Array:
    """Return `boxes` with x0 <= x1 and y0 <= y1."""
    return np.sort(boxes.reshape(-1, 2, 2), axis=1).reshape(-1, 4)
