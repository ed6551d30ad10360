"""A Raspberry Pi camera, through picamera2."""

import time

from picamera2 import Picamera2

from spudsort.cameras.base import READ_TIMEOUT_S, CameraError, Frame, compute_mid_exposure_s
from spudsort.config.site import CameraConfig

MANUAL_FOCUS_MODE = 0


class PiCamera:
    def __init__(self, config: CameraConfig) -> None:
        self._config = config
        self._camera = camera = Picamera2(config.device)
        controls = {
            "ExposureTime": config.exposure_us,
            "AnalogueGain": max(config.gain, 1.0),  # 0 would select automatic gain
            "AwbEnable": False,
            "ColourGains": config.colour_gains,
            "FrameDurationLimits": (round(1e6 / config.fps),) * 2,
        }
        if "AfMode" in camera.camera_controls:
            controls |= {"AfMode": MANUAL_FOCUS_MODE, "LensPosition": config.focus_dioptres}
        stream_config = {"size": config.size_px, "format": "RGB888"}  # picamera2's RGB888 is BGR in memory
        try:
            camera.configure(camera.create_video_configuration(main=stream_config, controls=controls, queue=False))
            camera.start()
        except BaseException:
            camera.close()
            raise

    def read(self) -> Frame:
        try:
            # Without a timeout, an unplugged camera blocks indefinitely.
            request = self._camera.capture_request(wait=READ_TIMEOUT_S)
        except TimeoutError as error:
            raise CameraError(f"no frame was received within {READ_TIMEOUT_S:g} s") from error
        try:
            timestamp_s = request.get_metadata()["SensorTimestamp"] / 1e9  # the end of the first row's exposure
            return Frame(
                request.make_array("main"), compute_mid_exposure_s(timestamp_s, time.monotonic(), self._config)
            )
        finally:
            request.release()

    def close(self) -> None:
        self._camera.cancel_all_and_flush()  # a capture that timed out is still queued, and would block `stop`
        self._camera.stop()
        self._camera.close()
