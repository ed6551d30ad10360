"""Resample a frame to a top-down image at a fixed scale: columns run along the belt, and rows across it."""

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.geometry.camera_model import CameraModel

MAX_PX_PER_SAMPLE = 2.5  # above this ratio, bilinear interpolation skips pixels and fine skin texture aliases


class Rectifier:
    """The output has `shape` (rows, columns) at `px_per_mm`, and its origin is `corner_mm`, at height `z_mm`."""

    def __init__(
        self, camera: CameraModel, corner_mm: tuple[float, float], shape: tuple[int, int], px_per_mm: float, z_mm: float
    ) -> None:
        self.corner_mm = np.array(corner_mm)
        self.shape = shape
        self.px_per_mm = px_per_mm
        self.z_mm = z_mm
        centres_px = np.dstack(np.meshgrid(np.arange(shape[1]), np.arange(shape[0]))) + 0.5
        source_px = camera.project_points(self.corner_mm + centres_px / px_per_mm, z_mm)
        px_per_sample = np.nanmedian(np.linalg.norm(np.diff(source_px[::8], axis=1), axis=2))
        self._pyramid_level = max(int(np.ceil(np.log2(px_per_sample / MAX_PX_PER_SAMPLE))), 0)
        source_px = (source_px + 0.5) / 2**self._pyramid_level - 0.5
        source_px = np.nan_to_num(source_px, nan=-1).clip(-1, 30_000).astype(np.float32)
        # Fixed-point maps make `cv2.remap` about 25% faster.
        self._integer_map, self._fraction_map = cv2.convertMaps(source_px[..., 0], source_px[..., 1], cv2.CV_16SC2)

    def __call__(self, frame: Image) -> Image:
        for _ in range(self._pyramid_level):
            frame = cv2.resize(frame, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
        return cv2.remap(
            frame, self._integer_map, self._fraction_map, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
        )

    def to_mm(self, boxes_px: Array) -> Array:
        return boxes_px / self.px_per_mm + np.tile(self.corner_mm, 2)

    def to_px(self, boxes_mm: Array) -> Array:
        return (boxes_mm - np.tile(self.corner_mm, 2)) * self.px_per_mm
