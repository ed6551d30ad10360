"""Save frames for labelling: random ones, those with a borderline tuber, and those with an operator's correction.

A saved frame is the rectified detection region, since tubers outside that region have no label. A frame is labelled
once all its tubers are graded, and stays in memory while `RecentTuberBuffer` holds any of them.
"""

import logging
import math
import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from spudsort.arrays import Image
from spudsort.daemon.recent_tubers import MAX_RECENT_TUBERS, RecentTuberBuffer
from spudsort.daemon.settings_resolver import ActiveSettings
from spudsort.daemon.settings_store import SettingsStore
from spudsort.errors import InputError
from spudsort.geometry.rectifier import Rectifier
from spudsort.labels import NORMAL, UNINSPECTED
from spudsort.media.images import encode_jpeg
from spudsort.samples.store import FRAME_FILE_NAME, Sample, SampleLabel, SampleReason, SampleStore, get_crop_file_name
from spudsort.sorting.detection_scheduler import MAX_TUBER_LENGTH_MM
from spudsort.sorting.sorter import FrameResult, GradedTuber, PreparedModel, Sorter
from spudsort.valves.shot import BeltState
from spudsort.vision.crop import UNIT_SQUARE

# Shorter intervals would only add wear to the SD card.
RANDOM_INTERVAL_S = 60  # the mean
BORDERLINE_INTERVAL_S = 20  # the minimum
BORDERLINE_MARGIN = 0.15  # on either side of the threshold probability
OVERLAP_MM = 110  # between frames, so that most tubers are fully visible in one frame
MIN_VISIBLE_FRACTION = 0.2  # of a tuber's box
JPEG_QUALITY = 90
POLL_INTERVAL_S = 0.2
SHUTDOWN_TIMEOUT_S = 1.0

log = logging.getLogger(__name__)


@dataclass(slots=True)
class CandidateFrame:
    """A rectified frame that may be saved, and its labelled tubers by ID."""

    key: str
    jpeg: bytes
    belt: BeltState
    settings: ActiveSettings
    timestamp: str
    rectifier: Rectifier  # at the scale of the model in `settings`
    tubers: dict[int, tuple[GradedTuber, SampleLabel]] = field(default_factory=dict)

    @property
    def centre_mm(self) -> float:
        return float(self.rectifier.corner_mm[0]) + _get_length_mm(self.settings.prepared_model) / 2

    @property
    def labelling_travel_mm(self) -> float:
        """The belt travel after which every tuber in the frame has been graded."""
        return _get_length_mm(self.settings.prepared_model) + MAX_TUBER_LENGTH_MM


class SampleCollector:
    """`submit_result` only queues data, on the sorting thread. `process_pending_frames` does the work on another."""

    def __init__(
        self, sorter: Sorter, settings_store: SettingsStore, recent_tubers: RecentTuberBuffer, samples_directory: Path
    ) -> None:
        self._camera = sorter.camera
        self._belt_width_mm = sorter.site.belt.width_mm
        self._settings_store = settings_store
        self._recent_tubers = recent_tubers
        self._store = SampleStore(samples_directory, sorter.site.records.samples_mb)
        self._is_enabled = sorter.site.records.samples_mb > 0
        self._cached_rectifier: tuple[PreparedModel, Rectifier] | None = None
        self._run_id = f"{time.strftime('%Y%m%d')}-{secrets.token_hex(3)}"
        self._pending_frames: deque[tuple[Image, BeltState, ActiveSettings]] = deque(maxlen=4)
        self._tubers: deque[GradedTuber] = deque(maxlen=MAX_RECENT_TUBERS)
        self._belt = sorter.belt
        self._last_capture_mm = -math.inf
        self._last_unobserved_mm = -math.inf
        self._unlabelled_frames: deque[CandidateFrame] = deque()  # until their tubers are graded
        self._labelled_frames: list[CandidateFrame] = []
        self._corrections: dict[int, str] = {}  # the corrected class, by tuber ID
        self._due_at_s: dict[SampleReason, float] = {"random": -math.inf, "unsure": -math.inf}
        self._lock = threading.Lock()
        self._has_write_error = False

    def submit_result(self, result: FrameResult, image: Image | None) -> None:
        if self._is_enabled:
            self._tubers += result.tubers
            settings = self._settings_store.settings
            length_mm = _get_length_mm(settings.prepared_model)
            spacing_mm = max(length_mm - OVERLAP_MM, length_mm / 2)
            next_travel_mm = min(result.belt.position_mm - self._belt.position_mm, spacing_mm)
            if image is not None and result.belt.position_mm + next_travel_mm > self._last_capture_mm + spacing_mm:
                self._pending_frames.append((image, result.belt, settings))
                self._last_capture_mm = result.belt.position_mm
            if result.unobserved_mm:  # frames near this position may contain tubers that will never be labelled
                self._last_unobserved_mm = result.belt.position_mm
            self._belt = result.belt

    @contextmanager
    def run_worker_thread(self) -> Iterator[None]:
        def run_worker() -> None:
            while not stop_requested.wait(POLL_INTERVAL_S):
                self.process_pending_frames()

        stop_requested = threading.Event()
        thread = threading.Thread(target=run_worker, name="samples", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_requested.set()
            thread.join(SHUTDOWN_TIMEOUT_S)

    def process_pending_frames(self) -> None:
        """Encode the queued frames, then label and possibly save those whose tubers have all been graded."""
        with self._lock:
            position_mm = self._belt.position_mm  # read first, so that every tuber graded by then is queued
            while self._pending_frames:
                image, belt, settings = self._pending_frames.popleft()
                key = f"{self._run_id}-{round(belt.position_mm):09d}"
                timestamp = time.strftime("%Y-%m-%dT%H:%M:%S%z")
                rectifier = self._get_rectifier(settings.prepared_model)
                jpeg = encode_jpeg(rectifier(image), JPEG_QUALITY)
                self._unlabelled_frames.append(
                    CandidateFrame(
                        key=key, jpeg=jpeg, belt=belt, settings=settings, timestamp=timestamp, rectifier=rectifier
                    )
                )
            while (
                self._unlabelled_frames
                and position_mm - self._unlabelled_frames[0].belt.position_mm
                > self._unlabelled_frames[0].labelling_travel_mm
            ):
                self._finalize_frame(self._unlabelled_frames.popleft())

    def correct_label(self, tuber_id: int, defect: str) -> None:
        """Save a sample that labels the tuber `tuber_id` as `defect`. Raises `InputError` on failure."""
        if defect not in (class_names := (NORMAL, *self._settings_store.model.defects)):
            raise InputError(f"The model has no such defect: {defect!r}. Use one of: {', '.join(class_names)}.")
        if (tuber := self._recent_tubers.find_tuber(tuber_id)) is None:
            raise InputError(f"Tuber {tuber_id} is no longer in the image buffer (capacity={MAX_RECENT_TUBERS}).")
        with self._lock:
            self._corrections[tuber_id] = defect
            try:
                self._save_correction(tuber)
            except OSError as error:
                raise InputError(f"The correction cannot be saved ({error.strerror}).") from error

    def _get_rectifier(self, prepared_model: PreparedModel) -> Rectifier:
        """Return the rectifier for the detection region and the `px_per_mm` of `prepared_model`."""
        if self._cached_rectifier is None or self._cached_rectifier[0] is not prepared_model:
            region = prepared_model.region
            px_per_mm = prepared_model.model.detector.spec.input.px_per_mm
            shape = round(self._belt_width_mm * px_per_mm), round(_get_length_mm(prepared_model) * px_per_mm)
            rectifier = Rectifier(self._camera, (region.start_mm, 0), shape, px_per_mm, region.rectifier.z_mm)
            self._cached_rectifier = prepared_model, rectifier
        return self._cached_rectifier[1]

    def _finalize_frame(self, candidate: CandidateFrame) -> None:
        tubers = [
            tuber
            for tuber in list(self._tubers)
            if abs(tuber.motion.belt_offset_mm + candidate.belt.position_mm - candidate.centre_mm)
            < candidate.labelling_travel_mm
        ]
        labels = ((tuber, self._build_label(tuber, candidate)) for tuber in tubers)
        candidate.tubers = {tuber.tuber_id: (replace(tuber, image=None), label) for tuber, label in labels if label.box}
        if (
            not candidate.tubers
            or abs(self._last_unobserved_mm - candidate.belt.position_mm) < 2 * candidate.labelling_travel_mm
        ):
            return
        buffered_ids = {
            tuber.tuber_id for tuber in self._recent_tubers.get_tubers() + self._recent_tubers.get_rejects()
        }
        self._labelled_frames = [
            frame for frame in (*self._labelled_frames, candidate) if not buffered_ids.isdisjoint(frame.tubers)
        ]
        self._corrections = {
            tuber_id: defect for tuber_id, defect in self._corrections.items() if tuber_id in buffered_ids
        }
        at_s = candidate.belt.at_s
        try:
            for tuber_id in candidate.tubers.keys() & self._corrections.keys():
                self._save_correction(self._recent_tubers.find_tuber(tuber_id) or candidate.tubers[tuber_id][0])
            if at_s >= self._due_at_s["random"]:
                self._due_at_s["random"] = at_s + random.uniform(0, 2 * RANDOM_INTERVAL_S)
                self._save_sample("random", candidate.key, candidate)
            elif at_s >= self._due_at_s["unsure"] and any(
                abs(label.probability - 0.5) < BORDERLINE_MARGIN for _, label in candidate.tubers.values()
            ):
                self._due_at_s["unsure"] = at_s + BORDERLINE_INTERVAL_S
                self._save_sample("unsure", candidate.key, candidate)
        except OSError as error:
            if not self._has_write_error:
                log.warning("Frames for labelling cannot be saved: %s", error.strerror)
            self._has_write_error = True

    def _build_label(self, tuber: GradedTuber, candidate: CandidateFrame | None) -> SampleLabel:
        """Return the label of `tuber`, with a box if enough of the tuber is visible in `candidate`."""
        observation = tuber.observation
        probabilities = tuber.evidence.probabilities
        box = None
        if candidate:
            centre_mm = tuber.motion.predict_position_mm(candidate.belt)
            corners_mm = UNIT_SQUARE[::2] * (observation.along_mm, observation.across_mm) + centre_mm
            full_box_px = candidate.rectifier.to_px(
                self._camera.change_height(corners_mm, observation.height_mm, candidate.rectifier.z_mm).ravel()
            )
            visible_box_px = full_box_px.clip(0, np.tile(candidate.rectifier.shape[::-1], 2))
            if (visible_box_px[2:] - visible_box_px[:2]).prod() > MIN_VISIBLE_FRACTION * (
                full_box_px[2:] - full_box_px[:2]
            ).prod():
                box = visible_box_px.round(1).tolist()
        default_class = UNINSPECTED if tuber.verdict.grade == UNINSPECTED else NORMAL
        # A size is also a reason for rejection, but is not a class.
        defect = next((reason for reason in tuber.verdict.reasons if reason in probabilities), default_class)
        return SampleLabel(
            tuber_key=f"{self._run_id}-{tuber.tuber_id}",
            defect=defect,
            probability=max(probabilities.values(), default=0),
            box=box,
        )

    def _save_correction(self, tuber: GradedTuber) -> None:
        tuber_id = tuber.tuber_id
        settings = self._settings_store.settings
        crop_only_candidate = CandidateFrame(
            key="",
            jpeg=b"",
            belt=self._belt,
            settings=settings,
            timestamp=time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            rectifier=self._get_rectifier(settings.prepared_model),
        )
        crop_only_candidate.tubers[tuber_id] = tuber, self._build_label(tuber, None)
        candidates = (candidate for candidate in self._labelled_frames if tuber_id in candidate.tubers)
        candidate = min(
            candidates,
            key=lambda frame: abs(tuber.motion.predict_position_mm(frame.belt)[0] - frame.centre_mm),
            default=crop_only_candidate,
        )
        self._save_sample("wrong", f"{self._run_id}-{tuber_id}", candidate)

    def _save_sample(self, reason: SampleReason, key: str, candidate: CandidateFrame) -> None:
        images = {FRAME_FILE_NAME: candidate.jpeg} if candidate.jpeg else {}
        labels = []
        for tuber_id, (_, label) in candidate.tubers.items():
            corrected_defect = self._corrections.get(tuber_id)
            labels.append(
                label.model_copy(update={"defect": corrected_defect, "corrected": True}) if corrected_defect else label
            )
            if (tuber := self._recent_tubers.find_tuber(tuber_id)) and tuber.image is not None:
                images[get_crop_file_name(label)] = encode_jpeg(tuber.image, JPEG_QUALITY)
        lot = candidate.settings.operator_settings.lot
        grading_config = candidate.settings.grading_config
        date = candidate.timestamp[:10]
        sample = Sample(
            reason=reason,
            frame_key=candidate.key or None,
            size_px=candidate.rectifier.shape[::-1],
            timestamp=candidate.timestamp,
            lot=lot.name if lot else date,
            lot_key=lot.key if lot else date,
            variety=lot.variety if lot else "",
            model=grading_config.model,
            source=grading_config.source,
            labels=labels,
        )
        self._store.save_sample(key, sample, images)
        self._has_write_error = False


def _get_length_mm(prepared_model: PreparedModel) -> float:
    return prepared_model.region.end_mm - prepared_model.region.start_mm
