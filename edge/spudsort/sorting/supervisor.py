"""Run the sorter under the image checks and the compute budget, and raise the faults that follow from frames alone.

The supervisor has no thread or clock. The daemon and replay both call it, so equal frames give equal results.
"""

from collections import deque
from dataclasses import dataclass

from spudsort.arrays import Image
from spudsort.cameras.base import Frame
from spudsort.faults import FaultEffect, FaultRegistry
from spudsort.sorting.compute_budget import BudgetPolicy
from spudsort.sorting.shot_ledger import ShotLedger
from spudsort.sorting.sorter import ComputeBudget, FrameResult, Sorter
from spudsort.vision.camera_shift import CameraShiftMonitor
from spudsort.vision.image_quality import ImageQualityMonitor, RepeatDetector

FRAME_TIMEOUT_S = 0.5
FROZEN_TIMEOUT_S = 1.0
CAMERA_STARTUP_S = 5.0
IMAGE_FAULT_HOLD_S = 0.5
REVERSAL_HOLD_S = 2.0
OVERLOAD_HOLD_S = 5.0
MAX_LAG_S = 0.3
MAX_LATE_COUNT = 5
LATE_WINDOW_S = 10.0
BUDGETS_ASCENDING = (ComputeBudget.NONE, ComputeBudget.REDUCED, ComputeBudget.FULL)


@dataclass(frozen=True, slots=True)
class SupervisedFrame:
    result: FrameResult | None  # None if the sorter did not advance, as during a short wait for a frame
    image: Image | None  # None if there was no frame, or it was dark or repeated


class Supervisor:
    def __init__(self, sorter: Sorter, faults: FaultRegistry, now_s: float) -> None:
        self.ledger = ShotLedger()
        self.budget_policy = BudgetPolicy()
        self._sorter = sorter
        self._faults = faults
        site = sorter.site
        self._image_quality = ImageQualityMonitor(
            sorter.camera, sorter.region.start_mm, sorter.region.end_mm, site.belt.width_mm
        )
        self._repeat_detector = RepeatDetector()
        # The emulator renders through the site's own geometry, so its camera cannot shift.
        self._camera_shift = CameraShiftMonitor(() if site.camera.source == "emulator" else site.geometry.landmarks)
        self._frame_arrived_at_s = now_s + CAMERA_STARTUP_S
        self._frame_changed_at_s = now_s + CAMERA_STARTUP_S
        self._late_times_s: deque[float] = deque(maxlen=MAX_LATE_COUNT)
        self._checked_late_count = 0

    @property
    def can_fire(self) -> bool:
        """Whether the active faults allow the valves to open."""
        return self._faults.max_effect < FaultEffect.STOP

    def process_frame(
        self,
        frame: Frame | None,
        now_s: float,
        *,
        encoder_count: float | None = None,
        camera_error: str | None = None,
        encoder_error: str | None = None,
        busy_s: float = 0,
        overheated: bool = False,
        max_budget: ComputeBudget = ComputeBudget.FULL,
    ) -> SupervisedFrame:
        """Run one iteration at `now_s`. `frame` is None if the camera read timed out.

        `encoder_count` is the count at the frame's exposure, or at `now_s` with no frame. `busy_s` is the duration of
        the previous iteration. `max_budget` caps the budget that the policy selects.
        """
        image = None if frame is None else self._check_image(frame, now_s)
        is_camera_lost = frame is None and bool(camera_error or now_s - self._frame_arrived_at_s >= FRAME_TIMEOUT_S)
        budget = self.budget_policy.select_budget(
            now_s, busy_s=busy_s, overheated=overheated, obstructed=self._image_quality.is_obstructed
        )
        at_s = frame.exposed_at_s if frame else now_s
        result = None
        if (frame is not None or is_camera_lost) and at_s > self._sorter.belt.at_s:
            result = self._sorter.process_frame(
                image, at_s, encoder_count, min(budget, max_budget, key=BUDGETS_ASCENDING.index)
            )
        self._check_camera(now_s, (camera_error or "no frames are being received") if is_camera_lost else None)
        self._check_belt(now_s, encoder_error)
        self._check_overload(now_s, result if image is not None else None)
        self._check_late_shots(now_s)
        return SupervisedFrame(result, image)

    def _check_image(self, frame: Frame, now_s: float) -> Image | None:
        """Return the image of `frame`, or None if it is dark or repeated."""
        quality = self._image_quality
        self._frame_arrived_at_s = now_s
        quality.check_frame(frame.image, frame.exposed_at_s, self._sorter.belt.position_mm, self._sorter.load_fraction)
        # Dark frames may all be pure black, which is no evidence of a frozen camera.
        if not quality.is_dark and self._repeat_detector.is_stale(frame.image, frame.exposed_at_s):
            return None
        self._frame_changed_at_s = now_s
        if not (quality.is_dark or quality.is_obstructed):
            self._camera_shift.check_frame(frame.image, frame.exposed_at_s)
        return None if quality.is_dark else frame.image

    def _check_camera(self, now_s: float, camera_error: str | None) -> None:
        self._faults.update_fault("camera_lost", camera_error, now_s, IMAGE_FAULT_HOLD_S)
        is_frozen = self._frame_arrived_at_s - self._frame_changed_at_s > FROZEN_TIMEOUT_S
        for name, is_present, detail in (
            ("picture_frozen", is_frozen and not camera_error, "the camera is repeating the same frame"),
            ("too_dark", self._image_quality.is_dark and not camera_error, "the image is nearly black"),
            ("lens_fouled", self._image_quality.is_obstructed, "25% or more of the image has lost its texture"),
            ("camera_moved", self._camera_shift.is_shifted, "geometry.landmarks have shifted in the image"),
        ):
            self._faults.update_fault(name, detail if is_present else None, now_s, IMAGE_FAULT_HOLD_S)

    def _check_belt(self, now_s: float, encoder_error: str | None) -> None:
        sorter = self._sorter
        self._faults.update_fault("belt_position_lost", sorter.position_error_message, now_s)
        self._faults.update_fault("belt_reversed", sorter.direction_error_message, now_s, REVERSAL_HOLD_S)
        dead_detail = "the encoder count is not changing" if sorter.encoder_state == "dead" else None
        self._faults.update_fault("encoder_dead", encoder_error or dead_detail, now_s)
        slip_detail = "the encoder count disagrees with the belt travel that the camera measures"
        self._faults.update_fault("encoder_slip", slip_detail if sorter.encoder_state == "slipping" else None, now_s)

    def _check_overload(self, now_s: float, result: FrameResult | None) -> None:
        """`result` is None for an iteration with no usable image."""
        is_overloaded = (
            result is not None and self.can_fire and (result.unobserved_mm > 0 or now_s - result.belt.at_s > MAX_LAG_S)
        )
        detail = "frame processing is too slow for the belt speed"
        self._faults.update_fault("overload", detail if is_overloaded else None, now_s, OVERLOAD_HOLD_S)

    def _check_late_shots(self, now_s: float) -> None:
        new_late_count = self.ledger.late_count - self._checked_late_count
        self._checked_late_count = self.ledger.late_count
        self._late_times_s.extend([now_s] * new_late_count)
        is_limit_exceeded = len(self._late_times_s) == MAX_LATE_COUNT and now_s - self._late_times_s[0] < LATE_WINDOW_S
        detail = f"{MAX_LATE_COUNT} or more rejects were missed in {LATE_WINDOW_S:g} s"
        self._faults.update_fault("late_shots", detail if is_limit_exceeded else None, now_s)
