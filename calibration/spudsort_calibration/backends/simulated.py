"""The backend for `--practice`: a simulated machine with a virtual clock, which renders frames on demand."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import count, repeat

import numpy as np

from spudsort.arrays import Array, Image
from spudsort.cameras.base import Frame
from spudsort.config.pin_validation import build_pin_plan
from spudsort.config.site import CameraConfig, Site
from spudsort.emulator.layout import BELT_WIDTH_MM, EJECTOR_PINS, FRAME_SIZE_PX
from spudsort.emulator.object_factory import SyntheticObject, make_synthetic_object
from spudsort.emulator.raycast import make_rotation_matrix
from spudsort.hardware.pins import PI_CHIPS
from spudsort.valves.client import ValveConnection
from spudsort.valves.messages import ValveConfig
from spudsort_calibration.backends.base import CameraInfo, SceneRequest
from spudsort_calibration.backends.ground_truth import ENCODER_PIN, NOMINAL_SPEED_MM_S, GroundTruth
from spudsort_calibration.backends.simulated_camera import SimulatedCamera
from spudsort_calibration.backends.simulated_valves import SimulatedValves
from spudsort_calibration.calibration_sheet import RULER_LENGTH_MM

BOARD_VIEW_INTERVAL_S = 0.4  # between rendered frames of a hand-held board
BOARD_VIEW_OFFSETS = [(x, y) for x in (0, -1, 1) for y in (0, -1, 1)]
PLACEMENT_STD_MM = 4
TUBER_SHAPE_COUNT = 4
DECISION_X_MM = 300  # the sorter has graded a tuber before it passes this x
MOVING_SCENES = (SceneRequest.BELT, SceneRequest.BOARD_PASS, SceneRequest.TUBER)


class _TechnicianError(Enum):
    BOARD_MISSING = auto()
    BOARD_NOT_TILTED = auto()
    BELT_STOPPED = auto()


@dataclass(frozen=True, slots=True)
class _PlacedTuber:
    belt_offset_mm: float
    y_mm: float
    size_mm: Array


class SimulatedBackend:
    """Implements `Backend` for the machine that `ground_truth` describes.

    With `inject_errors`, the simulated technician first omits the board, then holds it level, and leaves the belt
    stopped on the first attempt at the geometry and speed steps.
    """

    is_recorded = False
    is_simulated = True

    def __init__(self, ground_truth: GroundTruth, *, inject_errors: bool = False) -> None:
        self._ground_truth = ground_truth
        self._true_site = ground_truth.site
        self._rng = np.random.default_rng([ground_truth.seed, 2])
        self._pending_errors: dict[SceneRequest, list[_TechnicianError]] = {}
        if inject_errors:
            self._pending_errors = {
                SceneRequest.BOARD_VIEWS: [_TechnicianError.BOARD_MISSING, _TechnicianError.BOARD_NOT_TILTED],
                SceneRequest.BOARD_PASS: [_TechnicianError.BELT_STOPPED],
                SceneRequest.BELT: [_TechnicianError.BELT_STOPPED],
            }
        self._now_s = 0.0
        self._defocus_px = 2.4
        self._is_encoder_open = False
        self._valves: SimulatedValves | None = None
        self._tuber: _PlacedTuber | None = None
        self._distance_answer_count = 0

    @cached_property
    def _camera(self) -> SimulatedCamera:
        return SimulatedCamera(self._ground_truth)

    @cached_property
    def _synthetic_tubers(self) -> list[SyntheticObject]:
        lengths_mm = np.linspace(58, 80, TUBER_SHAPE_COUNT)
        return [make_synthetic_object("sound", length_mm, self._rng) for length_mm in lengths_mm]

    @property
    def _travel_mm(self) -> float:
        return self._ground_truth.speed_mm_s * self._now_s

    def list_cameras(self) -> list[CameraInfo]:
        return [CameraInfo(name="the simulated camera", source="emulator", device=0, size_px=FRAME_SIZE_PX)]

    def list_gpio_chips(self) -> list[str]:
        return [PI_CHIPS[0]]

    def capture_frames(self, settings: CameraConfig, scene: SceneRequest, y_fraction: float = 0.5) -> Iterator[Frame]:
        error = self._pending_errors[scene].pop(0) if self._pending_errors.get(scene) else None
        self._tuber = None
        is_moving = scene in MOVING_SCENES and error is not _TechnicianError.BELT_STOPPED
        belt_centre_mm = np.array([0, BELT_WIDTH_MM / 2, 0])
        renderers: dict[SceneRequest, Callable[[], Iterator[Image]]] = {
            SceneRequest.BELT: lambda: self._render_empty_belt(is_moving=is_moving),
            SceneRequest.PAPER: lambda: repeat(self._camera.render_paper(0)),
            SceneRequest.FOCUS: lambda: repeat(self._camera.render_sheet(0, np.eye(3), belt_centre_mm)),
            SceneRequest.BOARD_VIEWS: lambda: (
                self._render_empty_belt(is_moving=False)
                if error is _TechnicianError.BOARD_MISSING
                else self._render_board_views(is_level=error is _TechnicianError.BOARD_NOT_TILTED)
            ),
            SceneRequest.BOARD_PASS: lambda: self._render_board_pass(y_fraction, is_moving=is_moving),
            SceneRequest.TUBER: lambda: self._render_tuber_pass(y_fraction),
        }
        scene_images = renderers[scene]()
        while True:
            self.wait_for(self._get_frame_interval_s(scene, has_error=error is not None) or 1 / settings.fps)
            defocus_px = 0.0
            if scene is SceneRequest.FOCUS:  # simulates the technician turning the focus ring
                defocus_px = self._defocus_px = max(self._defocus_px - 0.4, 0)
            speed_mm_s = self._ground_truth.speed_mm_s * is_moving
            image = self._camera.capture_image(next(scene_images), settings, speed_mm_s, self._now_s, defocus_px)
            encoder_count = self._travel_mm * is_moving // self._ground_truth.mm_per_count
            yield Frame(image, self._now_s, encoder_count if self._is_encoder_open else None)

    @contextmanager
    def open_encoder(self, chip: str | None, pin: int) -> Iterator[None]:
        self._is_encoder_open = pin == ENCODER_PIN
        yield
        self._is_encoder_open = False

    @contextmanager
    def open_valves(self, site: Site) -> Iterator[ValveConnection]:
        config = ValveConfig(build_pin_plan(site), site.valves.limits)
        self._valves = SimulatedValves(self._true_site.ejectors, config, self._now_s)
        yield self._valves
        self._valves = None

    def get_time_s(self) -> float:
        return self._now_s

    def wait_for(self, duration_s: float) -> None:
        self._now_s += duration_s
        if self._valves:
            self._valves.run_until(self._now_s)

    def get_simulated_answer(self, question_name: str) -> str | None:
        bank_positions_mm = sorted({ejector.x_mm for ejector in self._true_site.ejectors})
        lane_count = len(EJECTOR_PINS) // len(bank_positions_mm)
        if question_name == "nozzle" and self._valves:
            pulses = self._valves.pop_air_pulses()
            return str(self._true_site.ejectors.index(pulses[-1][0]) % lane_count + 1 if pulses else 0)
        if question_name == "hit" and self._valves and self._tuber:
            is_ejected = self._valves.check_ejection(
                self._tuber.belt_offset_mm, self._tuber.y_mm, self._tuber.size_mm, self._ground_truth.speed_mm_s
            )
            return "yes" if is_ejected else "no"
        if question_name == "distance":
            x_mm = bank_positions_mm[self._distance_answer_count % len(bank_positions_mm)]
            self._distance_answer_count += 1
            return f"{x_mm - self._true_site.geometry.camera_mm[0] + self._ground_truth.tape_error_mm:.0f}"
        return {
            "width": f"{BELT_WIDTH_MM}",
            "speed": f"{NOMINAL_SPEED_MM_S / 1000:g}",
            "pins": "9-13, 16-26" if len(bank_positions_mm) == 1 else None,
            "polarity": "high",
            "ruler": f"{RULER_LENGTH_MM}",
            "encoder-pin": f"{ENCODER_PIN}",
        }.get(question_name)

    def _get_frame_interval_s(self, scene: SceneRequest, *, has_error: bool) -> float | None:
        """Return the time to the next frame, or None for the full frame rate. Drops frames that no step needs."""
        if scene is SceneRequest.BOARD_VIEWS or (has_error and scene is SceneRequest.BOARD_PASS):
            return BOARD_VIEW_INTERVAL_S * (1 + 4 * has_error)
        if scene is SceneRequest.TUBER and self._tuber and self._tuber.belt_offset_mm + self._travel_mm > DECISION_X_MM:
            return 0.2
        if has_error:
            return BOARD_VIEW_INTERVAL_S
        return None if scene in (SceneRequest.PAPER, SceneRequest.FOCUS) else 1 / 15

    def _render_empty_belt(self, *, is_moving: bool) -> Iterator[Image]:
        while True:
            yield self._camera.render_belt(self._travel_mm * is_moving)

    def _render_board_views(self, *, is_level: bool) -> Iterator[Image]:
        for view_index in count():
            offset = BOARD_VIEW_OFFSETS[view_index % len(BOARD_VIEW_OFFSETS)]
            centre_px = np.multiply(FRAME_SIZE_PX, 0.5 + 0.3 * np.array(offset))
            height_mm = 0 if is_level else self._rng.uniform(130, 260)
            azimuth_rad = 0 if is_level else 2.4 * view_index
            tilt_rad = 0 if is_level else self._rng.uniform(0.3, 0.5)
            tilt_matrix = make_rotation_matrix((np.cos(azimuth_rad), np.sin(azimuth_rad), 0), tilt_rad)
            rotation = tilt_matrix @ make_rotation_matrix((0, 0, 1), self._rng.normal(0, 0.3))
            centre_mm = np.r_[self._camera.model.to_plane(centre_px, height_mm), height_mm]
            yield from repeat(self._camera.render_sheet(0, rotation, centre_mm), 2)

    def _render_board_pass(self, y_fraction: float, *, is_moving: bool) -> Iterator[Image]:
        rotation = make_rotation_matrix((0, 0, 1), self._rng.normal(0, 0.08))
        y_mm = y_fraction * BELT_WIDTH_MM + self._rng.normal(0, 8)
        belt_offset_mm = self._camera.view_start_mm - 50 - self._travel_mm if is_moving else 0
        while True:
            travel_mm = self._travel_mm * is_moving
            yield self._camera.render_sheet(travel_mm, rotation, np.array([belt_offset_mm + travel_mm, y_mm, 0]))

    def _render_tuber_pass(self, y_fraction: float) -> Iterator[Image]:
        tuber = self._synthetic_tubers[self._rng.integers(TUBER_SHAPE_COUNT)]
        rotation = make_rotation_matrix((0, 0, 1), self._rng.uniform(0, np.pi))
        surface_mm = tuber.surface_points_mm @ rotation.T
        belt_offset_mm = self._camera.view_start_mm - self._travel_mm - self._rng.uniform(0, 60)
        y_mm = y_fraction * BELT_WIDTH_MM + self._rng.normal(0, PLACEMENT_STD_MM)
        y_mm = float(np.clip(y_mm, 28, BELT_WIDTH_MM - 28))
        self._tuber = _PlacedTuber(belt_offset_mm, y_mm, np.ptp(surface_mm, axis=0))
        box_centre_mm = (surface_mm.min(axis=0) + surface_mm.max(axis=0)) / 2
        origin_mm = (belt_offset_mm, y_mm, self._tuber.size_mm[2] / 2) - box_centre_mm
        while True:
            position_mm = np.add(origin_mm, (self._travel_mm, 0, 0))
            yield self._camera.render_belt(self._travel_mm, [(tuber, rotation, position_mm)])
