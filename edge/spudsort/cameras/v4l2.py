"""A USB or other Video4Linux camera, through OpenCV."""

import os
import time

import cv2

from spudsort.cameras.base import READ_TIMEOUT_S, CameraError, Frame, compute_mid_exposure_s
from spudsort.config.site import CameraConfig

MANUAL_EXPOSURE_MODE = 1
EXPOSURE_UNIT_US = 100


class V4l2Camera:
    def __init__(self, config: CameraConfig) -> None:
        os.environ["OPENCV_VIDEOIO_V4L_SELECT_TIMEOUT"] = f"{READ_TIMEOUT_S:.0f}"  # OpenCV's default is 10 s
        self._config = config
        self._capture = capture = cv2.VideoCapture(config.device, cv2.CAP_V4L2)
        if not capture.isOpened():
            raise CameraError(f"/dev/video{config.device} cannot be opened")
        width_px, height_px = config.size_px or (0, 0)
        exposure_units = max(round(config.exposure_us / EXPOSURE_UNIT_US), 1)
        for control, value in (
            (cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG")),  # USB 2 lacks the bandwidth for raw frames
            (cv2.CAP_PROP_FRAME_WIDTH, width_px),
            (cv2.CAP_PROP_FRAME_HEIGHT, height_px),
            (cv2.CAP_PROP_FPS, config.fps),
            (cv2.CAP_PROP_BUFFERSIZE, 2),
            (cv2.CAP_PROP_AUTO_EXPOSURE, MANUAL_EXPOSURE_MODE),
            (cv2.CAP_PROP_EXPOSURE, exposure_units),
            (cv2.CAP_PROP_GAIN, config.gain),
            (cv2.CAP_PROP_AUTO_WB, 0),
            (cv2.CAP_PROP_WB_TEMPERATURE, config.white_balance_k),
            (cv2.CAP_PROP_AUTOFOCUS, 0),
        ):
            capture.set(control, value)
        is_manual_mode = (
            capture.get(cv2.CAP_PROP_AUTO_EXPOSURE) == MANUAL_EXPOSURE_MODE and capture.get(cv2.CAP_PROP_AUTO_WB) <= 0
        )
        if not is_manual_mode or abs(capture.get(cv2.CAP_PROP_EXPOSURE) - exposure_units) > 1:
            capture.release()
            raise CameraError(
                f"the camera would not hold camera.exposure_us={config.exposure_us} and a fixed white balance"
            )

    def read(self) -> Frame:
        has_frame, image = self._capture.read()
        if not has_frame:
            raise CameraError(f"no frame was received within {READ_TIMEOUT_S:g} s")
        timestamp_s = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
        return Frame(image, compute_mid_exposure_s(timestamp_s, time.monotonic(), self._config))

    def close(self) -> None:
        self._capture.release()
