"""Crop a thumbnail for each tuber that has no inspection image, as when the model has only a detector."""

from collections import deque
from dataclasses import replace

import numpy as np

from spudsort.arrays import Image
from spudsort.geometry.camera_model import CameraModel
from spudsort.records.database import THUMBNAIL_SIZE_PX
from spudsort.sorting.sorter import FrameResult, GradedTuber
from spudsort.vision.crop import UNIT_SQUARE, crop_square

MAX_BUFFERED_FRAMES = 3  # of detection passes; a tuber is graded soon after its last observation
CROP_SCALE = 1.25  # the crop's edge length, relative to the tuber's longer side


class ThumbnailCropper:
    def __init__(self, camera: CameraModel) -> None:
        self._camera = camera
        self._detection_frames: deque[tuple[float, Image]] = deque(maxlen=MAX_BUFFERED_FRAMES)

    def attach_thumbnails(self, result: FrameResult, image: Image | None) -> list[GradedTuber]:
        """Return the tubers of `result` with thumbnails where possible. `image` is the frame that gave `result`."""
        if result.ran_detection and image is not None:
            self._detection_frames.append((result.belt.at_s, image))
        return [tuber if tuber.image is not None else self._attach_thumbnail(tuber) for tuber in result.tubers]

    def _attach_thumbnail(self, tuber: GradedTuber) -> GradedTuber:
        observation = tuber.observation
        frame = dict(self._detection_frames).get(tuber.motion.at_s)
        square_mm = UNIT_SQUARE * CROP_SCALE * max(observation.along_mm, observation.across_mm) + (
            observation.x_mm,
            observation.y_mm,
        )
        corners_px = self._camera.project_points(square_mm, observation.height_mm)
        if frame is None or not np.isfinite(corners_px).all():
            return tuber
        return replace(tuber, image=crop_square(frame, corners_px, THUMBNAIL_SIZE_PX))
