"""Enumerate this computer's cameras and GPIO chips."""

import os
from importlib.util import find_spec
from pathlib import Path

import cv2

from spudsort_calibration.backends.base import CameraInfo

VIDEO_DEVICE_DIRECTORY = Path("/sys/class/video4linux")
DEFAULT_SIZE_PX = (1280, 960)
JETSON_SIZE_PX = (1280, 720)
MAX_WIDTH_PX = 2400  # a higher resolution only costs CPU time


def list_cameras() -> list[CameraInfo]:
    """Return the connected cameras. Opens each camera briefly, so the sorter must not be running."""
    cameras = _list_pi_cameras()
    jetson_index = 0
    for node in sorted(VIDEO_DEVICE_DIRECTORY.glob("video*"), key=lambda path: int(path.name.removeprefix("video"))):
        name = (node / "name").read_text("utf-8").strip()
        device = int(node.name.removeprefix("video"))
        if name.startswith("vi-output"):
            cameras.append(CameraInfo(name=name, source="gstreamer", device=jetson_index, size_px=JETSON_SIZE_PX))
            jetson_index += 1
        # Skips the nodes of a Pi's image processor, and a USB camera's metadata node.
        elif "/usb" in str(node.resolve()) and (node / "index").read_text("utf-8").strip() == "0":
            cameras.append(CameraInfo(name=name, source="v4l2", device=device, size_px=_probe_size_px(device)))
    return cameras


def list_gpio_chip_labels() -> list[str]:
    if not find_spec("gpiod"):
        return []
    from spudsort.hardware.gpiod_pins import list_chips

    return list(dict.fromkeys(label for label in list_chips().values() if isinstance(label, str)))


def _list_pi_cameras() -> list[CameraInfo]:
    os.environ.setdefault("LIBCAMERA_LOG_LEVELS", "*:ERROR")
    try:
        from picamera2 import Picamera2
    except ImportError:
        return []
    cameras = []
    for device, properties in enumerate(Picamera2.global_camera_info()):
        if "/usb" in properties["Id"]:  # libcamera also lists USB cameras, but cannot lock their exposure
            continue
        width, height = DEFAULT_SIZE_PX
        try:
            with Picamera2(device) as camera:
                width, height = camera.sensor_resolution
        except RuntimeError:  # another process has the camera open; the first capture reports that error
            pass
        while width > MAX_WIDTH_PX:
            width, height = width // 2, height // 2
        cameras.append(CameraInfo(name=properties["Model"], source="picamera2", device=device, size_px=(width, height)))
    return cameras


def _probe_size_px(device: int) -> tuple[int, int]:
    """Return the frame size nearest to `DEFAULT_SIZE_PX` that the V4L2 camera `device` supports."""
    capture = cv2.VideoCapture(device, cv2.CAP_V4L2)
    capture.set(cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG"))
    property_ids = cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT
    for property_id, requested_px in zip(property_ids, DEFAULT_SIZE_PX, strict=True):
        capture.set(property_id, requested_px)
    width, height = (int(capture.get(property_id)) for property_id in property_ids)
    capture.release()
    return (width, height) if width > 0 else DEFAULT_SIZE_PX
