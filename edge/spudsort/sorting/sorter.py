"""The sorting pipeline: each frame yields the belt state, graded tubers and shots.

The sorter has no thread, clock, file or pin, so replay, the emulator and the benchmark run the same code as the daemon.
"""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from spudsort.arrays import Array, Image
from spudsort.config.site import Ejector, Site
from spudsort.geometry.camera_model import CameraModel
from spudsort.geometry.visible_range import TYPICAL_LENGTH_MM, compute_visible_range
from spudsort.grading.evidence import Evidence
from spudsort.grading.recipe import Verdict
from spudsort.grading.recipe_loader import load_recipe
from spudsort.grading.score_fusion import build_evidence
from spudsort.inference.model import Model
from spudsort.labels import FOREIGN
from spudsort.sorting.detection_scheduler import GRADING_PASS_COUNT, LOCALIZATION_PASS_COUNT, DetectionScheduler
from spudsort.sorting.fate import Fate
from spudsort.sorting.inspection_scheduler import InspectionScheduler
from spudsort.sorting.shot_planner import can_eject, plan_shots
from spudsort.tracking.belt_estimator import BeltEstimator
from spudsort.tracking.belt_monitor import BeltMonitor
from spudsort.tracking.obstruction_map import ObstructionMap
from spudsort.tracking.track import Motion, Track
from spudsort.tracking.tracker import Tracker
from spudsort.tracking.travel_monitor import SensorState
from spudsort.tracking.visual_odometer import VisualOdometer
from spudsort.valves.shot import BeltState, Shot
from spudsort.vision.crop import UNIT_SQUARE
from spudsort.vision.detection_region import DetectionRegion, Observation

# Relative to the scale at which the detector grades. With an inspector, the detector only localizes, at half the cost.
LOCALIZATION_SCALE = 0.7
# The mean score over the detection passes that should have shown a track. A lower score indicates a false positive.
MIN_PRESENCE_SCORE = 0.4
CONFIDENT_PRESENCE_SCORE = 0.7

StageTimer = Callable[[str], AbstractContextManager[object]]


class ComputeBudget(Enum):
    """The amount of inference that the caller allows for one frame."""

    FULL = auto()
    REDUCED = auto()  # one detection pass and one inspection per tuber
    NONE = auto()  # belt estimation only


@dataclass(frozen=True, slots=True)
class GradedTuber:
    tuber_id: int
    x_mm: float  # of the centre, at the last observation
    motion: Motion
    observation: Observation  # the most recent
    evidence: Evidence
    verdict: Verdict
    fate: Fate  # as planned; `ShotLedger` corrects it if a shot does not fire
    image: Image | None = None  # the crop with the highest defect margin


@dataclass(frozen=True, slots=True)
class TrackOverlay:
    contour_px: Array
    verdict: Verdict | None  # provisional until the track is finalized; None before the first inspection


@dataclass(frozen=True, slots=True)
class FrameResult:
    belt: BeltState
    tubers: list[GradedTuber]
    shots: list[Shot]
    ran_detection: bool = False
    unobserved_mm: float = 0  # belt travel that no detection pass covered
    finalized_tracks: tuple[Track, ...] = ()  # the tracks of `tubers`, with all their inspections


@dataclass(frozen=True, slots=True)
class PreparedModel:
    """A model with the detection region and the inspection scheduler that were built for one site."""

    model: Model
    region: DetectionRegion
    inspection_scheduler: InspectionScheduler | None


class Sorter:
    """Detect, track, inspect and grade tubers. The caller may replace `recipe` and `dead_pins` between frames.

    `stage_timer` is called with the name of each pipeline stage, and returns a context manager that wraps the stage.
    """

    def __init__(self, site: Site, model: Model, stage_timer: StageTimer = nullcontext) -> None:
        self.site = site
        self.banks = tuple(dict.fromkeys(ejector.bank for ejector in site.ejectors))
        self.recipe = load_recipe(site.recipe, model.defects, self.banks)
        self.dead_pins: frozenset[int] = frozenset()
        self.camera = CameraModel(site.geometry)
        self.prepared_model = self.prepare_model(model)
        region = self.region
        odometer = VisualOdometer(self.camera, region.start_mm, region.end_mm, site.belt.width_mm)
        obstructions = ObstructionMap(self.camera, region, site.belt.width_mm)
        self._stage_timer = stage_timer
        self._belt_estimator = BeltEstimator(site, odometer)
        self._belt_monitor = BeltMonitor()
        self._tracker = Tracker(region, model.detector.spec, obstructions, can_roll=site.belt.rollers is None)
        self._detection_scheduler = DetectionScheduler(site)
        self._frame: Image | None = None  # the latest frame, if it is usable for inference
        self._last_detection_state: BeltState | None = None
        # The belt position at the last detection pass, plus the unobserved travel that has been reported since.
        self._accounted_position_mm: float | None = None
        self._tuber_ids = itertools.count(1)

    def prepare_model(self, model: Model) -> PreparedModel:
        """Build the detection region for `model`. Slow, but safe on a worker thread: the sorter is not modified."""
        site = self.site
        spec = model.detector.spec
        size_px = site.camera.size_px or self.camera.estimate_image_size_px()
        visible_range = compute_visible_range(site, self.camera, size_px)
        px_per_mm = spec.input.px_per_mm * (LOCALIZATION_SCALE if model.inspector else 1)
        region = DetectionRegion(self.camera, site, visible_range, px_per_mm, spec.stride_px)
        # Warm-up: the interpreter allocates tensors on first use of each input size, which must not delay a real frame.
        model.detector.detect_objects(np.zeros((*region.rectifier.shape, 3), np.uint8))
        scheduler = InspectionScheduler(site, self.camera, region, model.inspector) if model.inspector else None
        return PreparedModel(model, region, scheduler)

    def swap_model(self, prepared_model: PreparedModel) -> None:
        """Activate `prepared_model` between frames. Ungraded tracks are re-inspected if the inspector changes."""
        old_model, new_model = self.model, prepared_model.model
        class_mapping = np.array(
            [
                [old_class == new_class for old_class in old_model.detector.spec.classes]
                for new_class in new_model.detector.spec.classes
            ]
        )
        is_same_inspector = (
            old_model.inspector and new_model.inspector and old_model.inspector.spec == new_model.inspector.spec
        )
        for track in self.tracks:
            track.summary = replace(track.summary, probabilities=class_mapping @ track.summary.probabilities)
            if not track.verdict and not is_same_inspector:
                track.inspections = []
                track.inspected_at_mm = -np.inf
        self.prepared_model = prepared_model
        self._tracker.region = prepared_model.region
        self._tracker.spec = new_model.detector.spec

    @property
    def model(self) -> Model:
        return self.prepared_model.model

    @property
    def region(self) -> DetectionRegion:
        return self.prepared_model.region

    @property
    def tracks(self) -> list[Track]:
        return self._tracker.tracks

    @property
    def belt(self) -> BeltState:
        return self._belt_estimator.state

    @property
    def load_fraction(self) -> float:
        """The fraction of the detection region that the boxes of the tracked tubers cover."""
        region_area_mm2 = (self.region.end_mm - self.region.start_mm) * self.site.belt.width_mm
        return sum(track.observation.along_mm * track.observation.across_mm for track in self.tracks) / region_area_mm2

    @property
    def encoder_state(self) -> SensorState:
        return self._belt_estimator.encoder_monitor.state

    @property
    def position_error_message(self) -> str | None:
        return self._belt_monitor.position_error_message

    @property
    def direction_error_message(self) -> str | None:
        return self._belt_monitor.direction_error_message

    def process_frame(
        self,
        frame: Image | None,
        exposed_at_s: float,
        encoder_count: float | None = None,
        budget: ComputeBudget = ComputeBudget.FULL,
    ) -> FrameResult:
        """Run the pipeline on `frame`, within `budget`. `encoder_count` is the count at `exposed_at_s`.

        If `frame` is None, the belt estimate advances to `exposed_at_s` and no inference runs.
        """
        if exposed_at_s <= self.belt.at_s:
            raise ValueError(
                f"exposed_at_s must increase, but a frame at {exposed_at_s} s came after a frame at {self.belt.at_s} s"
            )
        self._detection_scheduler.record_frame_gap(exposed_at_s - self.belt.at_s)
        with self._stage_timer("follow belt"):
            estimator = self._belt_estimator
            previous_position_mm = self.belt.position_mm
            estimator.advance_state(frame, exposed_at_s, self._compute_masked_boxes_mm(exposed_at_s), encoder_count)
            self._tracker.restore_returned_tracks(self.belt)
            if frame is not None:
                # Unmeasured travel may not have happened, and would mark the tubers on a stopped belt as fixed.
                travel_mm = self.belt.position_mm - previous_position_mm if estimator.is_travel_measured else 0
                self._tracker.obstructions.update_cells(frame, travel_mm)
        unobserved_mm = self._account_unobserved_travel()
        is_detection_due = self._is_detection_due(ComputeBudget.NONE if frame is None else budget)
        if is_detection_due and frame is not None:
            self._run_detection(frame)
        self._frame = None if budget is ComputeBudget.NONE else frame
        with self._stage_timer("inspect"):
            self._inspect_tracks(is_budget_reduced=budget is ComputeBudget.REDUCED)
        with self._stage_timer("grade and plan"):
            belt = self.belt
            due_tracks = [
                track
                for track in self.tracks
                if belt.is_advancing
                and not (track.verdict or track.is_provisional)
                and self._detection_scheduler.is_decision_due(track, self.region, belt)
            ]
            tubers, shots = self._finalize_tracks(due_tracks)
            self._tracker.retire_tracks(belt)
            self._belt_monitor.check_belt_state(belt, shots, is_observed=self._frame is not None)
        return FrameResult(
            belt=belt,
            tubers=tubers,
            shots=shots,
            ran_detection=is_detection_due,
            unobserved_mm=unobserved_mm,
            finalized_tracks=tuple(track for track in due_tracks if track.verdict),
        )

    def finalize_remaining_tracks(self) -> FrameResult:
        """Grade every ungraded track, after the last frame of the input."""
        self._inspect_tracks(is_budget_reduced=True, is_end_of_input=True)
        due_tracks = [track for track in self.tracks if not track.verdict]
        tubers, shots = self._finalize_tracks(due_tracks)
        return FrameResult(
            belt=self.belt,
            tubers=tubers,
            shots=shots,
            finalized_tracks=tuple(track for track in due_tracks if track.verdict),
        )

    def get_overlays(self) -> list[TrackOverlay]:
        """Return the contour in frame pixels and the current verdict of each confirmed track."""
        overlays = []
        for track in filter(self._is_confirmed, self.tracks):
            observation = track.observation
            if track.inspections:
                contour_mm = track.inspections[-1].contour_mm
            else:
                contour_mm = UNIT_SQUARE * (observation.along_mm, observation.across_mm)
            centre_mm = track.motion.predict_position_mm(self.belt)
            contour_px = self.camera.project_points(contour_mm + centre_mm, observation.height_mm)
            can_grade = bool(track.inspections) or not self.prepared_model.inspection_scheduler
            verdict = track.verdict or (self.recipe.grade_evidence(self._build_evidence(track)) if can_grade else None)
            if np.isfinite(contour_px).all():
                overlays.append(TrackOverlay(contour_px, verdict))
        return overlays

    def _compute_masked_boxes_mm(self, at_s: float) -> Array:
        """Return the belt-plane boxes that tubers may occlude at `at_s`: each track, and both ends of the region."""
        region = self.region
        position_mm = self.belt.position_mm + self._belt_estimator.predict_travel_mm(at_s)
        belt = BeltState(position_mm, self.belt.speed_mm_s, at_s)
        centres_mm = np.reshape([track.motion.predict_position_mm(belt) for track in self.tracks], (-1, 2))
        observations = [track.observation for track in self.tracks]
        sizes_mm = np.reshape([(observation.along_mm, observation.across_mm) for observation in observations], (-1, 2))
        heights_mm = np.reshape([observation.height_mm for observation in observations], (-1, 1))
        corners_mm = np.stack([centres_mm - sizes_mm / 2, centres_mm + sizes_mm / 2], axis=1)
        track_boxes_mm = self.camera.change_height(corners_mm, heights_mm, 0).reshape(-1, 4)

        max_length_mm = sizes_mm[:, 0].max(initial=TYPICAL_LENGTH_MM)
        entry_length_mm = max(belt.position_mm - (self._last_detection_state or belt).position_mm, 0) + max_length_mm
        entry_box_mm = (region.start_mm, 0, region.start_mm + entry_length_mm, self.site.belt.width_mm)
        exit_box_mm = (region.end_mm - max_length_mm / 2, 0, region.end_mm, self.site.belt.width_mm)
        return np.vstack([track_boxes_mm, entry_box_mm, exit_box_mm])

    def _account_unobserved_travel(self) -> float:
        """Return the belt travel in millimetres that no detection pass covered and no earlier call reported."""
        if self._accounted_position_mm is None:
            self._accounted_position_mm = self.belt.position_mm
        covered_mm = self.region.end_mm - self.region.start_mm - TYPICAL_LENGTH_MM
        unobserved_mm = max(self.belt.position_mm - self._accounted_position_mm - covered_mm, 0)
        self._accounted_position_mm += unobserved_mm
        return unobserved_mm

    def _is_detection_due(self, budget: ComputeBudget) -> bool:
        last_state = self._last_detection_state
        if budget is ComputeBudget.NONE or last_state is None:
            return budget is not ComputeBudget.NONE
        has_restarted = self.belt.is_advancing and not last_state.is_advancing
        if (
            has_restarted
            or (self.tracks and self._belt_estimator.needs_track_shift)
            or self._detection_scheduler.is_detection_required(self.region, self.belt, last_state)
        ):
            return True
        if budget is ComputeBudget.REDUCED:
            return False
        if self._tracker.obstructions.has_obstruction:  # a tuber may be fully visible for only one or two frames
            return True
        pass_count = LOCALIZATION_PASS_COUNT if self.prepared_model.inspection_scheduler else GRADING_PASS_COUNT
        return self._detection_scheduler.is_detection_useful(
            self.region, self.belt, last_state, self.tracks, pass_count
        )

    def _run_detection(self, frame: Image) -> None:
        with self._stage_timer("rectify"):
            rectified_image = self.region.rectify_frame(frame)
        with self._stage_timer("detect"):
            detections = self.model.detector.detect_objects(rectified_image)
        with self._stage_timer("track"):
            observations = self.region.to_observations(detections)
            # Tubers that appear fixed in the image still show that the belt has stopped while its encoder counts.
            shift = self._tracker.find_shift(observations, self.belt, self._belt_estimator.get_shift_limits())
            uncorrected_position_mm = self.belt.position_mm
            self._belt_estimator.apply_track_shift(shift)
            if self._belt_estimator.is_travel_measured:
                self._tracker.obstructions.discount_travel(self.belt.position_mm - uncorrected_position_mm)
            is_fixed = self._tracker.obstructions.is_fixed
            self._tracker.update_tracks(list(itertools.filterfalse(is_fixed, observations)), self.belt)
        self._last_detection_state = self.belt
        self._accounted_position_mm = self.belt.position_mm

    def _inspect_tracks(self, *, is_budget_reduced: bool, is_end_of_input: bool = False) -> None:
        if (scheduler := self.prepared_model.inspection_scheduler) is None or self._frame is None:
            return
        belt = self.belt
        for track in self.tracks:
            # Over a stopped belt a hand may be in the crop, and the tuber can be inspected after the restart.
            if (
                track.verdict
                or track.is_duplicate
                or not (belt.is_advancing or track.is_provisional or is_end_of_input)
            ):
                continue
            is_last_frame = not track.inspections and (
                is_end_of_input or self._detection_scheduler.is_leaving(track, self.region, belt)
            )
            if not is_last_frame and self._tracker.is_obstructed(track, belt):
                continue
            # Next to an obstruction, the first unobstructed frame may also be the last.
            is_last_frame |= (
                not track.inspections
                and not track.empty_crop_count
                and self._tracker.obstructions.is_lane_obstructed(track.observation)
            )
            if scheduler.should_inspect(track, belt, is_last_frame=is_last_frame, is_budget_reduced=is_budget_reduced):
                scheduler.inspect_track(self._frame, track, belt)
                self._tracker.mark_duplicate(track)

    def _is_confirmed(self, track: Track) -> bool:
        """Whether `track` is a real object, and not a false positive of the detector."""
        if not track.verdict and self._tracker.is_spurious(track, self.belt):
            return False
        summary = track.summary
        presence_score = summary.mean_score * summary.observation_count / (summary.observation_count + track.miss_count)
        if track.empty_crop_count and not track.inspections:
            # The inspector found no tuber. A low score or a `FOREIGN` class then indicates a stain or fold in the belt.
            top_class = self.model.detector.spec.classes[int(summary.probabilities.argmax())]
            return presence_score >= CONFIDENT_PRESENCE_SCORE and top_class != FOREIGN
        return presence_score >= MIN_PRESENCE_SCORE

    def _build_evidence(self, track: Track) -> Evidence:
        return build_evidence(track.summary, track.inspections, self.model, is_rotating=track.is_rotating)

    def _get_enabled_ejectors(self, bank: str | None) -> list[Ejector]:
        return [ejector for ejector in self.site.ejectors if ejector.bank == bank and ejector.pin not in self.dead_pins]

    def _finalize_tracks(self, tracks: list[Track]) -> tuple[list[GradedTuber], list[Shot]]:
        """Grade each confirmed track in `tracks` with the active recipe, and plan shots for the rejects."""
        belt = self.belt
        arrival_s = belt.at_s + self.site.camera.latency_ms / 1000  # of the shots, at the valve process
        tubers = []
        shots = []
        for track in filter(self._is_confirmed, tracks):
            tuber_id = next(self._tuber_ids)
            motion = track.motion
            observation = track.observation
            evidence = self._build_evidence(track)
            verdict = self.recipe.grade_evidence(evidence)
            track.verdict = verdict
            ejectors = self._get_enabled_ejectors(verdict.bank)
            planned_shots = plan_shots(motion, observation, belt, self.site, ejectors, tuber_id) if ejectors else []
            is_late = any(shot.is_late(belt, arrival_s) for shot in planned_shots)
            if not is_late:
                shots += planned_shots
            if not verdict.reject:
                fate = Fate.PASSED
            elif not planned_shots or not can_eject(ejectors, motion.y_mm, observation.across_mm):
                fate = Fate.UNREACHED
            else:
                fate = Fate.LATE if is_late else Fate.EJECTED
            outputs = (inspection.output for inspection in track.inspections)
            max_margin_output = max(outputs, key=lambda output: output.defect_margin, default=None)
            tubers.append(
                GradedTuber(
                    tuber_id=tuber_id,
                    x_mm=motion.belt_offset_mm + track.observed_belt_state.position_mm,
                    motion=motion,
                    observation=observation,
                    evidence=evidence,
                    verdict=verdict,
                    fate=fate,
                    image=max_margin_output.crop if max_margin_output else None,
                )
            )
        return tubers, shots
