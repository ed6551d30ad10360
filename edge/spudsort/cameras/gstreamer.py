"""A GStreamer pipeline, by default a Jetson's CSI camera. Uses PyGObject, as the OpenCV wheels lack GStreamer."""

import time
from fractions import Fraction

import cv2
import gi
import numpy as np

from spudsort.cameras.base import READ_TIMEOUT_S, CameraError, Frame, compute_mid_exposure_s
from spudsort.config.site import CameraConfig

gi.require_version("Gst", "1.0")
from gi.repository import Gst  # noqa: E402

FIRST_FRAME_TIMEOUT_S = 5.0  # Argus takes several seconds to start
DAYLIGHT_WHITE_BALANCE_MODE = 5  # a fixed Argus preset; the default mode is automatic
SINK_ELEMENTS = "videoconvert ! video/x-raw,format=BGRx ! appsink name=sorter max-buffers=1 drop=true sync=false"


def build_jetson_elements(config: CameraConfig) -> str:
    """Return the source elements for a Jetson's CSI camera, with fixed exposure, gain and white balance."""
    width_px, height_px = config.size_px or (0, 0)
    exposure_ns = 1000 * config.exposure_us
    gain = max(config.gain, 1)
    frame_rate = Fraction(config.fps).limit_denominator(1001)
    return (
        f'nvarguscamerasrc sensor-id={config.device} exposuretimerange="{exposure_ns} {exposure_ns}" '
        f'gainrange="{gain:g} {gain:g}" ispdigitalgainrange="1 1" aelock=true '
        f"wbmode={DAYLIGHT_WHITE_BALANCE_MODE} awblock=true "
        f"! video/x-raw(memory:NVMM),width={width_px},height={height_px},"
        f"framerate={frame_rate.numerator}/{frame_rate.denominator} "
        "! nvvidconv ! video/x-raw,format=BGRx"
    )


class GstreamerCamera:
    def __init__(self, config: CameraConfig) -> None:
        Gst.init(None)
        self._config = config
        self._timeout_s = FIRST_FRAME_TIMEOUT_S
        self._pipeline = Gst.parse_launch(f"{config.pipeline or build_jetson_elements(config)} ! {SINK_ELEMENTS}")
        self._pipeline.use_clock(Gst.SystemClock.obtain())  # GStreamer's system clock is the monotonic clock
        self._sink = self._pipeline.get_by_name("sorter")
        self._pipeline.set_state(Gst.State.PLAYING)

    def read(self) -> Frame:
        sample = self._sink.emit("try-pull-sample", int(self._timeout_s * Gst.SECOND))
        if sample is None:
            if bus_message := self._pipeline.get_bus().pop_filtered(Gst.MessageType.ERROR):
                raise CameraError(bus_message.parse_error()[0].message)
            raise CameraError(f"no frame was received within {self._timeout_s:g} s")
        self._timeout_s = READ_TIMEOUT_S
        buffer = sample.get_buffer()
        caps = sample.get_caps().get_structure(0)
        pixel_bytes = np.frombuffer(buffer.extract_dup(0, buffer.get_size()), np.uint8)
        padded_image = pixel_bytes.reshape(caps.get_value("height"), -1, 4)
        running_time_ns = sample.get_segment().to_running_time(Gst.Format.TIME, buffer.pts)
        timestamp_s = (self._pipeline.get_base_time() + running_time_ns) / 1e9
        image = cv2.cvtColor(padded_image[:, : caps.get_value("width")], cv2.COLOR_BGRA2BGR)
        return Frame(image, compute_mid_exposure_s(timestamp_s, time.monotonic(), self._config))

    def close(self) -> None:
        self._pipeline.set_state(Gst.State.NULL)
