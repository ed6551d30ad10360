"""The cameras, gpiod and sysfs, against mocks that follow the documented behaviour of the real libraries."""

import importlib
import sys
import time
from types import SimpleNamespace
from unittest import mock

import cv2
import gpiod
import numpy as np
import pytest
from fake_belt import make_site
from gpiod.line import Clock, Direction, Edge, Value

from spudsort.cameras.base import CameraError, Frame, compute_mid_exposure_s
from spudsort.cameras.capture_thread import CaptureThread, open_camera
from spudsort.config.site import CameraConfig, EncoderConfig
from spudsort.daemon.devices import DeviceFactory, EncoderReader
from spudsort.hardware import gpiod_pins
from spudsort.hardware.board_sensors import BoardStatus, read_board_status
from spudsort.hardware.encoder import EdgeHistory, Encoder
from spudsort.hardware.pins import PinError, PinPlan, open_pins

IMAGE = np.zeros((96, 128, 3), np.uint8)


@pytest.fixture
def request_lines(tmp_path, monkeypatch):
    labels = {"gpiochip0": "gpio-brcmstb", "gpiochip4": "pinctrl-rp1", "gpiochip5": "tegra234-gpio"}
    for name in labels:
        (tmp_path / name).touch()

    def open_chip(path):
        chip = mock.MagicMock()
        chip.__enter__.return_value.get_info.return_value.label = labels[path.rsplit("/", 1)[1]]
        return chip

    monkeypatch.setattr(gpiod_pins, "DEVICE_DIRECTORY", tmp_path)
    monkeypatch.setattr(gpiod, "Chip", open_chip)
    request = mock.create_autospec(
        gpiod.request_lines, return_value=mock.create_autospec(gpiod.LineRequest, instance=True)
    )
    monkeypatch.setattr(
        gpiod, "request_lines", lambda path, config, *arguments, **options: request(path, config, *arguments, **options)
    )
    return request


def test_active_low_outputs_are_claimed_inactive_in_one_request_and_released_inactive(request_lines):
    pins = open_pins(PinPlan("gpiod", (9, 10), "tegra234-gpio", active_low=True, guard=5))
    path, config = request_lines.call_args.args
    assert path.endswith("gpiochip5")
    assert {
        (settings.direction, settings.active_low, settings.output_value) for settings in (config[9], config[10])
    } == {(Direction.OUTPUT, True, Value.INACTIVE)}
    assert config[5].direction == Direction.INPUT
    pins.write(9, is_active=True)
    pins.close()
    assert request_lines.return_value.mock_calls == [
        mock.call.set_value(9, Value.ACTIVE),
        mock.call.set_values({9: Value.INACTIVE, 10: Value.INACTIVE}),
        mock.call.release(),
    ]


def test_gpiozero_uses_the_lgpio_factory_on_the_header_chip(request_lines, monkeypatch):
    from gpiozero.pins.mock import MockFactory

    factory = mock.Mock(side_effect=lambda chip: MockFactory())
    monkeypatch.setitem(sys.modules, "gpiozero.pins.lgpio", SimpleNamespace(LGPIOFactory=factory))
    open_pins(PinPlan("gpiozero", (9,))).close()
    factory.assert_called_once_with(chip=4)


def test_missing_chip_or_busy_pin_raises_a_pin_error_with_the_cause(request_lines):
    with pytest.raises(PinError, match="no GPIO chip is labelled other; found: gpio-brcmstb"):
        open_pins(PinPlan("gpiod", (9,), "other"))
    request_lines.side_effect = OSError(16, "Device or resource busy")
    with pytest.raises(PinError, match="busy"):
        open_pins(PinPlan("gpiod", (9,)))


def make_rising_edges(*times_and_counts):
    return [
        gpiod.EdgeEvent(gpiod.EdgeEvent.Type.RISING_EDGE.value, round(at_s * 1e9), 4, count, count)
        for at_s, count in times_and_counts
    ]


def test_count_is_interpolated_and_includes_lost_edges():
    history = EdgeHistory()
    history.add_events(make_rising_edges((1.000, 1), (1.001, 2), (1.011, 12), (3.0, 13)))
    assert [history.get_count_at(at_s) for at_s in (0.5, 1.0005, 1.006, 2, 4)] == pytest.approx([0, 1.5, 7, 12, 13])
    assert history.lost_edge_count == 9


def test_encoder_requests_monotonic_timestamps_and_the_maximum_buffer_size(request_lines):
    batches = [make_rising_edges((1, 1), (1.001, 2))]
    request_lines.return_value.wait_edge_events.side_effect = lambda _: bool(batches)
    request_lines.return_value.read_edge_events.side_effect = batches.pop
    encoder = Encoder(None, 4)
    assert encoder.get_count_at(2) == 2
    encoder.close()
    _, config, _, buffer_size = request_lines.call_args.args
    assert (config[4].event_clock, buffer_size) == (Clock.MONOTONIC, 1024)


@pytest.mark.parametrize(("pin", "pin_b", "expected_count"), [(4, 5, 0.75), (5, 4, -0.75)])
def test_swapping_the_quadrature_pins_reverses_the_count(request_lines, pin, pin_b, expected_count):
    rising, falling = gpiod.EdgeEvent.Type.RISING_EDGE.value, gpiod.EdgeEvent.Type.FALLING_EDGE.value
    events = [(rising, 1000, 5, 1, 1), (falling, 2000, 4, 2, 1), (falling, 3000, 5, 3, 2)]
    batches = [[gpiod.EdgeEvent(*event) for event in events]]
    request = request_lines.return_value
    request.get_values.side_effect = lambda pins: [{4: Value.ACTIVE, 5: Value.INACTIVE}[pin] for pin in pins]
    request.wait_edge_events.side_effect = lambda _: bool(batches)
    request.read_edge_events.side_effect = batches.pop
    site = make_site().model_copy(update={"encoder": EncoderConfig(pin=pin, pin_b=pin_b, mm_per_count=1)})
    encoder_reader = EncoderReader(DeviceFactory(site))
    assert encoder_reader.read_count(None, 2) == expected_count
    encoder_reader.close()
    config = request_lines.call_args.args[1]
    assert {line: settings.edge_detection for line, settings in config.items()} == {4: Edge.BOTH, 5: Edge.BOTH}


def test_board_status_is_read_from_sysfs(tmp_path):
    assert read_board_status(tmp_path) == BoardStatus(temperature_c=None, under_voltage=False)
    for name, text in {
        "thermal/thermal_zone0/temp": "81500\n",
        "thermal/thermal_zone1/temp": "",
        "hwmon/hwmon2/in0_lcrit_alarm": "1",
    }.items():
        (tmp_path / "class" / name).parent.mkdir(parents=True)
        (tmp_path / "class" / name).write_text(text)
    assert read_board_status(tmp_path) == BoardStatus(temperature_c=81.5, under_voltage=True)


@pytest.mark.parametrize(("timestamp_s", "expected_s"), [(99.99, 99.9896), (0, 99.9496), (1.8e9, 99.9496)])
def test_timestamp_is_converted_to_mid_exposure_unless_it_is_on_another_clock(timestamp_s, expected_s):
    assert compute_mid_exposure_s(timestamp_s, 100, CameraConfig(fps=20)) == pytest.approx(expected_s)


def test_pi_camera_uses_manual_controls_releases_each_request_and_times_out(monkeypatch):
    picamera_module = mock.MagicMock()
    monkeypatch.setitem(sys.modules, "picamera2", picamera_module)
    importlib.reload(importlib.import_module("spudsort.cameras.picamera"))
    device = picamera_module.Picamera2.return_value
    device.camera_controls = {"AfMode": None}
    camera = open_camera(CameraConfig(size_px=(128, 96), gain=0))
    video_config = device.create_video_configuration.call_args.kwargs
    assert video_config["main"] == {"size": (128, 96), "format": "RGB888"}
    expected_controls = {
        "ExposureTime": 800,
        "AnalogueGain": 1,
        "AwbEnable": False,
        "AfMode": 0,
        "FrameDurationLimits": (33333, 33333),
    }
    assert video_config["controls"].items() >= expected_controls.items()

    request = device.capture_request.return_value
    timestamp_ns = time.monotonic_ns()
    request.get_metadata.return_value = {"SensorTimestamp": timestamp_ns}
    assert camera.read().exposed_at_s == pytest.approx(timestamp_ns / 1e9 - 0.0004, abs=1e-6)
    request.release.assert_called_once()
    device.capture_request.assert_called_once_with(wait=1)

    device.capture_request.side_effect = TimeoutError
    with pytest.raises(CameraError, match="no frame"):
        camera.read()
    camera.close()
    assert [call[0] for call in device.mock_calls[-3:]] == ["cancel_all_and_flush", "stop", "close"]


@pytest.mark.parametrize(
    "stuck_controls", [{}, {cv2.CAP_PROP_AUTO_EXPOSURE: 3}, {cv2.CAP_PROP_EXPOSURE: 156}, {cv2.CAP_PROP_AUTO_WB: 1}]
)
def test_v4l2_camera_is_rejected_unless_it_applies_its_settings(monkeypatch, stuck_controls):
    controls = {cv2.CAP_PROP_POS_MSEC: 1000 * time.monotonic()}
    capture = mock.Mock(set=controls.__setitem__, get=lambda key: (controls | stuck_controls)[key])
    capture.read.side_effect = [(True, IMAGE), (False, None)]
    monkeypatch.setattr(cv2, "VideoCapture", lambda *_: capture)
    settings = CameraConfig(source="v4l2", size_px=(128, 96), stamp_delay_ms=5)
    if stuck_controls:
        with pytest.raises(CameraError, match="would not hold"):
            open_camera(settings)
        return
    camera = open_camera(settings)
    assert controls[cv2.CAP_PROP_EXPOSURE] == 8
    assert camera.read().exposed_at_s == pytest.approx(controls[cv2.CAP_PROP_POS_MSEC] / 1000 - 0.0054, abs=1e-6)
    with pytest.raises(CameraError, match="no frame"):
        camera.read()


def test_gstreamer_camera_returns_bgr_frames_on_the_monotonic_clock_and_raises_at_the_end():
    pytest.importorskip(
        "gi", reason="PyGObject comes from the system's packages, which this environment does not include"
    )
    source = "videotestsrc is-live=true pattern=red num-buffers=4 ! video/x-raw,width=130,height=96,framerate=10/1"
    camera = open_camera(CameraConfig(source="gstreamer", pipeline=source, size_px=(130, 96)))
    first_frame, second_frame = camera.read(), camera.read()
    assert first_frame.image.shape == (96, 130, 3)
    assert first_frame.image[0, 0] == pytest.approx((0, 0, 255), abs=3)
    assert second_frame.exposed_at_s - first_frame.exposed_at_s == pytest.approx(0.1, abs=1e-4)
    assert 0 < time.monotonic() - second_frame.exposed_at_s < 0.5
    with pytest.raises(CameraError, match="no frame"):
        list(iter(camera.read, None))
    camera.close()


def test_capture_thread_reopens_a_failed_camera_returns_the_latest_frame_and_counts_dropped_frames():
    def make_frames(*indices):
        return [Frame(IMAGE, index / 30) for index in indices]

    failing_camera = mock.Mock()
    finite_camera = mock.Mock()
    failing_camera.read.side_effect = [*make_frames(0), CameraError("unplugged")]
    finite_camera.read.side_effect = [*make_frames(5, 6, 7), None]
    capture_thread = CaptureThread(
        mock.Mock(side_effect=[failing_camera, finite_camera]), CameraConfig(size_px=(128, 96))
    )
    assert capture_thread.get_latest_frame(5).exposed_at_s == 0
    assert (capture_thread.get_latest_frame(0.3), capture_thread.error_message) == (None, "unplugged")
    capture_thread._thread.join(5)
    assert capture_thread.get_latest_frame(0).exposed_at_s == 7 / 30
    assert (capture_thread.dropped_frame_count, capture_thread.error_message, capture_thread.has_ended) == (
        6,
        None,
        True,
    )
    failing_camera.close.assert_called_once()
