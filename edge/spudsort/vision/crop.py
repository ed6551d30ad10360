"""Crop one tuber from a full-resolution frame, as a rectified square."""

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.geometry.rectifier import MAX_PX_PER_SAMPLE

UNIT_SQUARE = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)], np.float32)


def crop_square(
    frame: Image, corners_px: Array, side_px: int, background_colour: tuple[float, ...] | None = None
) -> Image:
    """Warp the quadrilateral `corners_px`, in the order of `UNIT_SQUARE`, to an image of `side_px` × `side_px`.

    Pixels outside `frame` are filled with `background_colour`, or replicate the frame's border if that is None.
    """
    px_per_sample = np.ptp(corners_px, axis=0).max() / side_px
    pyramid_level = max(int(np.ceil(np.log2(px_per_sample / MAX_PX_PER_SAMPLE + 1e-9))), 0)
    if pyramid_level:
        x0, y0 = np.clip(corners_px.min(axis=0), 0, np.subtract(frame.shape[1::-1], 1)).astype(int)
        x1, y1 = np.maximum(corners_px.max(axis=0), (x0, y0)).astype(int) + 2
        frame = frame[y0:y1, x0:x1]
        corners_px = (corners_px - (x0, y0)) / 2**pyramid_level
        for _ in range(pyramid_level):
            frame = cv2.pyrDown(frame)
    crop_to_frame = cv2.getPerspectiveTransform((UNIT_SQUARE + 0.5) * side_px - 0.5, corners_px.astype(np.float32))
    border_mode = cv2.BORDER_CONSTANT if background_colour else cv2.BORDER_REPLICATE
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    border_colour = background_colour or (0,)
    return cv2.warpPerspective(frame, crop_to_frame, (side_px, side_px), None, flags, border_mode, border_colour)


def normalize_crop_points(points_px: Array, side_px: int) -> Array:
    """Convert `points_px` in a crop to offsets from the crop's centre, as fractions of `side_px`."""
    return (points_px + 0.5) / side_px - 0.5
