"""The backend that reads frames from photo files or a video file."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import NoReturn

import cv2
import numpy as np

from spudsort.cameras.base import Frame
from spudsort.config.site import CameraConfig, Site
from spudsort.errors import InputError
from spudsort.media.images import find_photos, read_photo
from spudsort.media.video import Video
from spudsort_calibration.backends.base import SceneRequest

MAX_PHOTO_COUNT = 200


class RecordedBackend:
    """Implements `Backend` with either `photo_paths` (files or directories) or `video_path`. Has no valves."""

    is_recorded = True
    is_simulated = False

    def __init__(self, photo_paths: Sequence[Path], video_path: Path | None) -> None:
        self._photo_paths = [photo_path for path in photo_paths for photo_path in find_photos(path)]
        self._video_path = video_path
        if len(self._photo_paths) > MAX_PHOTO_COUNT:
            raise InputError(
                f"{len(self._photo_paths)} photos were given, and the limit is {MAX_PHOTO_COUNT}. About 12 are enough."
            )
        if photo_paths and video_path:
            raise InputError("Give photos or --video, not both.")

    def capture_frames(self, settings: CameraConfig, scene: SceneRequest, y_fraction: float = 0.5) -> Iterator[Frame]:
        """Yield the recorded frames, which must all have one size. Photos get timestamps one second apart."""
        expected_size_px = settings.size_px
        size_source = "camera.size_px"
        for path, frame in self._read_frames(settings, scene):
            size_px = frame.image.shape[1::-1]
            if not expected_size_px:
                expected_size_px = size_px
                size_source = str(path)
            if size_px != expected_size_px:
                mismatch = "is {}×{}, but {} is {}×{}".format(*size_px, size_source, *expected_size_px)
                raise InputError(f"{path}: {mismatch}. Use images from the sorter's camera, all of one size.")
            yield frame

    def open_encoder(self, chip: str | None, pin: int) -> AbstractContextManager[object]:
        """Do nothing: a video's encoder counts come from its sidecar file."""
        return nullcontext()

    def get_simulated_answer(self, question_name: str) -> None:
        return None

    def _raise_unsupported(self, *_args: Site | float, **_kwargs: Site | float) -> NoReturn:
        raise InputError("This step cannot use photos or a video. Run it on the machine, or with --practice.")

    list_cameras = list_gpio_chips = open_valves = get_time_s = wait_for = _raise_unsupported

    def _read_frames(self, settings: CameraConfig, scene: SceneRequest) -> Iterator[tuple[Path, Frame]]:
        for index, path in enumerate(self._photo_paths):
            photo = read_photo(path)  # downscales a large photo, but calibration needs the original resolution
            yield path, Frame(photo.image if photo.scale == 1 else np.asarray(cv2.imread(str(path))), index)
        if self._video_path:
            video = Video(self._video_path)
            # Only the belt's speed depends on true frame times, so other steps accept the default camera.fps.
            if not video.has_frame_rate and (scene is not SceneRequest.BELT or "fps" in settings.model_fields_set):
                video.set_frame_rate(settings.fps)
            yield from ((video.path, frame) for frame in video.iter_frames())
            if video.error_message:
                raise InputError(video.error_message)
