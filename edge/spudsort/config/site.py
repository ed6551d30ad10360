"""The schema of site.yaml. Unknown keys are rejected, so that a misspelt key never falls back to a default."""

import math
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from spudsort.config.base import CaseInsensitive, StrictModel
from spudsort.labels import WASTE
from spudsort.valves.scheduler import PulseLimits

Millimetres = Annotated[float, Field(ge=-100_000, le=100_000)]
Pixels = Annotated[float, Field(ge=-100_000, le=100_000)]
Milliseconds = Annotated[float, Field(ge=0, le=200)]
Pin = Annotated[int, Field(ge=0, le=1023)]
HostName = Annotated[str, CaseInsensitive, Field(pattern=r"^[a-z0-9_]([a-z0-9_.-]{0,251}[a-z0-9])?$")]
SideLengthPx = Annotated[int, Field(ge=64, le=16_384)]
GainRow = Annotated[tuple[Annotated[float, Field(ge=0.2, le=5)], ...], Field(min_length=1, max_length=32)]
GainGrid = Annotated[tuple[GainRow, ...], Field(min_length=1, max_length=32)]

SCENE_NAMES = ("flat", "rolling", "rollers", "flight", "stop", "dense", "seed", "bakers", "heaps")
BANK_NAME_PATTERN = r"^\w[\w -]{0,39}$"
MAX_MM_PER_COUNT = 2  # with a coarser encoder, the count between two frames gives no usable speed
MAX_LATENCY_MS = 150
MIN_FPS = 5
THICKNESS_PER_WIDTH = 0.85
LANDMARK_GRID_SIZE = 15  # samples per edge; this size needs no Base64 padding


class CalibrationPoint(StrictModel):
    """One point of the belt plane, in image coordinates and in belt coordinates."""

    px: tuple[Pixels, Pixels]
    mm: tuple[Millimetres, Millimetres]


class Lens(StrictModel):
    focal_px: float = Field(ge=50, le=100_000)
    centre_px: tuple[Pixels, Pixels]
    distortion: tuple[float, float, float, float, float]  # OpenCV's k1, k2, p1, p2, k3


class Landmark(StrictModel):
    """A square greyscale patch of the machine's structure, recorded at calibration to detect a camera shift."""

    px: tuple[Annotated[int, Field(ge=0, le=16_384)], Annotated[int, Field(ge=0, le=16_384)]]  # its top left corner
    step_px: int = Field(ge=1, le=32)  # the edge length of each sample
    grey: str = Field(pattern=f"^[A-Za-z0-9+/]{{{LANDMARK_GRID_SIZE**2 * 4 // 3}}}$")  # row-major samples, in Base64


class Geometry(StrictModel):
    camera_mm: tuple[Millimetres, Millimetres, Annotated[float, Field(ge=150, le=10_000)]]
    points: tuple[CalibrationPoint, ...] = Field(min_length=4, max_length=500)
    lens: Lens | None = None
    landmarks: tuple[Landmark, ...] = Field(default=(), max_length=64)


class FlatField(StrictModel):
    """The gains of each colour channel, on a uniform grid that spans the image from corner to corner."""

    blue: GainGrid
    green: GainGrid
    red: GainGrid


class CameraConfig(StrictModel):
    source: Annotated[Literal["picamera2", "v4l2", "gstreamer", "emulator"], CaseInsensitive] = "picamera2"
    device: int = Field(default=0, ge=0)  # picamera2's camera number, N of /dev/videoN, or Jetson's sensor-id
    pipeline: str | None = None  # GStreamer elements, instead of those for a Jetson's CSI camera
    scene: Annotated[str, CaseInsensitive] = Field(default="flat", pattern=f"^({'|'.join(SCENE_NAMES)})$")
    size_px: tuple[SideLengthPx, SideLengthPx] | None = None
    fps: float = Field(default=30, ge=MIN_FPS, le=1000)
    exposure_us: int = Field(default=800, ge=10, le=100_000)
    gain: float = Field(default=1, ge=0, le=1000)
    colour_gains: tuple[PositiveFloat, PositiveFloat] = (2.0, 1.8)  # red and blue, for picamera2
    white_balance_k: int = Field(default=5000, ge=2000, le=10_000)  # for V4L2
    focus_dioptres: float = Field(default=1.1, ge=0, le=20)  # for a motorized lens
    correction: FlatField | None = None
    stamp_delay_ms: Milliseconds = 0  # from the end of exposure until the driver timestamps the frame
    latency_ms: float = Field(default=30, ge=0, le=MAX_LATENCY_MS)  # until a frame's shots reach the valves


class Rollers(StrictModel):
    pitch_mm: float = Field(ge=20, le=300)
    diameter_mm: float = Field(ge=15, le=300)
    turn_ratio: float = Field(default=1, ge=0.05, le=10)  # a tuber's surface rotation in mm, per mm of travel


class Belt(StrictModel):
    width_mm: float = Field(ge=100, le=3000)
    speed_mm_s: float = Field(ge=30, le=6000)
    end_mm: Millimetres | None = None  # where tubers leave the belt and enter free flight
    rollers: Rollers | None = None

    def compute_centre_height_mm(self, width_mm: float) -> float:
        """Return the height of the centre and contour of a tuber of `width_mm`. It is lower between rollers."""
        radius_mm = THICKNESS_PER_WIDTH * width_mm / 2
        if self.rollers is None:
            return radius_mm
        roller_radius_mm = self.rollers.diameter_mm / 2
        return (
            math.sqrt(max((roller_radius_mm + radius_mm) ** 2 - (self.rollers.pitch_mm / 2) ** 2, 0)) - roller_radius_mm
        )

    def compute_release_x_mm(self, x_mm: float) -> float:
        """Return the x position up to which the belt carries a tuber on its way to `x_mm`."""
        return x_mm if self.end_mm is None else min(x_mm, self.end_mm)


class Ejector(StrictModel):
    """An ejector acts from `open_ms` after its pin is activated until `close_ms` after the pin is deactivated."""

    pin: Pin
    x_mm: Millimetres
    y_mm: tuple[Millimetres, Millimetres]
    open_ms: Milliseconds = 10
    close_ms: Milliseconds = 8
    bank: Annotated[str, CaseInsensitive] = Field(default=WASTE, pattern=BANK_NAME_PATTERN)  # the outlet that it feeds


class ValvesConfig(StrictModel):
    driver: Annotated[Literal["gpiozero", "gpiod"], CaseInsensitive] = "gpiozero"
    chip: str | None = None  # the GPIO chip's label; by default that of a Raspberry Pi's header
    active_low: bool = False
    longest_pulse_ms: float = Field(default=250, ge=10, le=2000)
    duty_pct: float = Field(default=50, ge=1, le=100)

    @property
    def limits(self) -> PulseLimits:
        return PulseLimits(self.longest_pulse_ms / 1000, self.duty_pct / 100)


class SignalsConfig(StrictModel):
    """Outputs have the valves' polarity. An input is a contact to ground that is closed when there is no fault."""

    heartbeat_pin: Pin | None = None
    feed_permit_pin: Pin | None = None
    air_pin: Pin | None = None
    guard_pin: Pin | None = None


class EncoderConfig(StrictModel):
    pin: Pin  # channel A
    pin_b: Pin | None = None  # channel B of a quadrature encoder; counts are then signed
    mm_per_count: float = Field(gt=0, le=MAX_MM_PER_COUNT)  # travel per full cycle of channel A


class RecordsConfig(StrictModel):
    limit_mb: float = Field(default=1000, ge=1, le=1_000_000)
    samples_mb: float = Field(default=500, ge=0, le=5000)  # of frames stored for labelling


class WebConfig(StrictModel):
    host: str = "127.0.0.1"
    port: int = Field(default=8470, ge=1, le=65_535)
    names: tuple[HostName, ...] = Field(default=(), max_length=32)  # additional allowed host names


class Site(StrictModel):
    format: int = Field(default=1, ge=1, le=1)
    geometry: Geometry
    camera: CameraConfig = CameraConfig()
    belt: Belt
    ejectors: tuple[Ejector, ...] = Field(min_length=1, max_length=256)
    valves: ValvesConfig = ValvesConfig()
    signals: SignalsConfig = SignalsConfig()
    encoder: EncoderConfig | None = None
    records: RecordsConfig = RecordsConfig()
    web: WebConfig = WebConfig()
    models: Path | None = None
    recipe: Path | None = None
