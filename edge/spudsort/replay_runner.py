"""Drive the supervisor and the shot scheduler from timestamped frames, and collect the results."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from spudsort.arrays import Image
from spudsort.cameras.base import Frame
from spudsort.config.site import Site
from spudsort.faults import Fault, FaultRegistry
from spudsort.inference.model import Model
from spudsort.labels import UNINSPECTED
from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import ComputeBudget, FrameResult, GradedTuber, Sorter, StageTimer
from spudsort.sorting.supervisor import FRAME_TIMEOUT_S, Supervisor
from spudsort.valves.scheduler import PinEdge, ShotScheduler
from spudsort.valves.shot import BeltState

FRAME_POLL_S = 0.05  # the daemon's iteration interval while no frame arrives


@dataclass(frozen=True, slots=True)
class Pulse:
    pin: int
    on_s: float
    off_s: float


class FaultEvent(NamedTuple):
    """A fault that the daemon would have raised, at `at_s` on the frames' clock."""

    name: str
    detail: str
    remedy: str
    at_s: float


class ReplayRunner:
    """Sort frames as the daemon would on an idle computer, so the results depend on the frames alone.

    A frame's shots reach the valves `camera.latency_ms` after its exposure. A fault that stops the daemon's valves
    stops them here too.
    """

    def __init__(self, site: Site, model: Model, stage_timer: StageTimer = nullcontext) -> None:
        self.sorter = Sorter(site, model, stage_timer)
        self.belt_state = BeltState(0, 0, 0)
        self.tubers: list[GradedTuber] = []
        self.pulses: list[Pulse] = []
        self.faults: list[FaultEvent] = []
        self.frame_count = 0
        self.detection_count = 0
        self.unobserved_mm = 0.0  # belt travel that no frame covered
        self.cpu_s = 0.0
        self.unfired_shot_count = 0  # shots still pending after the last frame
        self.on_tuber: Callable[[GradedTuber], None] = lambda _: None  # receives each new tuber, with its image
        self._stage_timer = stage_timer
        self._scheduler = ShotScheduler(site.valves.limits)
        self._supervisor = Supervisor(self.sorter, FaultRegistry(self._record_fault), 0)
        self._tuber_indices: dict[int, int] = {}  # by tuber_id
        self._now_s = 0.0
        self._last_frame_at_s: float | None = None
        self._last_encoder_count: float | None = None
        self._on_since_s: dict[int, float] = {}

    @property
    def late_count(self) -> int:
        return sum(tuber.fate is Fate.LATE for tuber in self.tubers)

    @property
    def ejected_count(self) -> int:
        return sum(tuber.fate is Fate.EJECTED for tuber in self.tubers)

    @property
    def uninspected_count(self) -> int:
        return sum(tuber.verdict.grade == UNINSPECTED for tuber in self.tubers)

    def process_frame(
        self,
        frame: Image,
        exposed_at_s: float,
        encoder_count: float | None = None,
        max_budget: ComputeBudget = ComputeBudget.FULL,
    ) -> None:
        """Sort `frame`. `encoder_count` is the count at `exposed_at_s`, and `max_budget` caps the compute budget."""
        self._process_frame_at(Frame(frame, exposed_at_s, encoder_count), exposed_at_s, busy_s=0, max_budget=max_budget)

    def finish_replay(self) -> None:
        """End the replay. The belt position is unknown after the last frame, so pending shots stay unfired."""
        frame_result = self.sorter.finalize_remaining_tracks()
        self._record_frame_result(frame_result, sent=False)
        self._advance_scheduler(self._compute_shot_arrival_s(self.belt_state.at_s) + 1 / self.sorter.site.camera.fps)
        self.unfired_shot_count = self._disarm_valves() + len(frame_result.shots)
        self.pulses.sort(key=lambda pulse: pulse.on_s)

    def get_recently_open_pins(self) -> set[int]:
        """Return the pins that are on, or that have been on since the last frame."""
        recent_pulses = self.pulses[-len(self.sorter.site.ejectors) :]
        return {*self._on_since_s, *(pulse.pin for pulse in recent_pulses if pulse.off_s > self.belt_state.at_s)}

    def _compute_shot_arrival_s(self, exposed_at_s: float) -> float:
        return exposed_at_s + self.sorter.site.camera.latency_ms / 1000

    def _process_frame_at(
        self, frame: Frame, now_s: float, *, busy_s: float, max_budget: ComputeBudget = ComputeBudget.FULL
    ) -> None:
        """Process `frame` at `now_s`. `busy_s` is the duration of the previous iteration."""
        if frame.exposed_at_s <= self.belt_state.at_s and self.frame_count:
            raise ValueError(f"a frame exposed at {frame.exposed_at_s} s came after one at {self.belt_state.at_s} s")
        started_s = time.process_time()
        self._simulate_frame_timeout(frame, busy_s)
        self._run_iteration(frame, now_s, encoder_count=frame.encoder_count, busy_s=busy_s, max_budget=max_budget)
        self._last_frame_at_s = now_s
        self._last_encoder_count = frame.encoder_count
        self.frame_count += 1
        self.cpu_s += time.process_time() - started_s

    def _simulate_frame_timeout(self, next_frame: Frame, busy_s: float) -> None:
        """Run the first and last of the iterations in which the daemon would time out before `next_frame`."""
        if self._last_frame_at_s is None:
            return
        # The daemon waits for a frame only after `busy_s`, so a slow iteration is not a timeout.
        first_s = self._last_frame_at_s + max(FRAME_TIMEOUT_S, busy_s + FRAME_POLL_S) + FRAME_POLL_S / 2
        last_s = next_frame.exposed_at_s - FRAME_POLL_S / 2
        if first_s >= last_s:
            return
        for now_s in (first_s, last_s):
            encoder_count = None
            if self._last_encoder_count is not None and next_frame.encoder_count is not None:
                fraction = (now_s - self.belt_state.at_s) / (next_frame.exposed_at_s - self.belt_state.at_s)
                self._last_encoder_count += fraction * (next_frame.encoder_count - self._last_encoder_count)
                encoder_count = self._last_encoder_count
            self._run_iteration(None, now_s, encoder_count=encoder_count, busy_s=0, max_budget=ComputeBudget.NONE)

    def _run_iteration(
        self,
        frame: Frame | None,
        now_s: float,
        *,
        encoder_count: float | None,
        busy_s: float,
        max_budget: ComputeBudget,
    ) -> None:
        self._now_s = now_s
        frame_result = self._supervisor.process_frame(
            frame, now_s, encoder_count=encoder_count, busy_s=busy_s, max_budget=max_budget
        ).result
        if frame_result is None:
            return
        with self._stage_timer("schedule"):
            is_armed = self._supervisor.can_fire
            self._advance_scheduler(self._compute_shot_arrival_s(frame_result.belt.at_s))
            if not is_armed:
                self._disarm_valves()
            self._record_frame_result(frame_result, sent=is_armed)
            self._scheduler.update_schedule(frame_result.belt, frame_result.shots if is_armed else ())

    def _record_fault(self, fault: Fault, is_raised: bool) -> None:
        if is_raised:
            self.faults.append(FaultEvent(name=fault.name, detail=fault.detail, remedy=fault.remedy, at_s=self._now_s))

    def _record_frame_result(self, frame_result: FrameResult, *, sent: bool) -> None:
        for tuber in self._supervisor.ledger.register_tubers(frame_result.tubers, frame_result.shots, sent=sent):
            self.on_tuber(tuber)
            self._tuber_indices[tuber.tuber_id] = len(self.tubers)
            self.tubers.append(replace(tuber, image=None))  # the images of a long video would fill memory
        self.belt_state = frame_result.belt
        self.detection_count += frame_result.ran_detection
        self.unobserved_mm += frame_result.unobserved_mm

    def _advance_scheduler(self, until_s: float) -> None:
        self._record_edges(self._scheduler.advance_time(until_s))
        missed_tubers = self._supervisor.ledger.resolve_shots(
            fired=[shot.tuber_id for shot in self._scheduler.pop_started_shots()],
            dropped=[shot.tuber_id for shot in self._scheduler.pop_dropped_shots()],
            discarded=[shot.tuber_id for shot in self._scheduler.pop_abandoned_shots()],
        )
        self._correct_tubers(missed_tubers)

    def _disarm_valves(self) -> int:
        """Close every valve and discard the pending shots. Returns their count."""
        edges, unfired_shots = self._scheduler.close_all_valves()
        self._record_edges(edges)
        self._correct_tubers(self._supervisor.ledger.discard_pending_shots())
        return len(unfired_shots)

    def _correct_tubers(self, missed_tubers: list[GradedTuber]) -> None:
        for tuber in missed_tubers:
            self.tubers[self._tuber_indices[tuber.tuber_id]] = replace(tuber, image=None)

    def _record_edges(self, edges: list[PinEdge]) -> None:
        for edge in edges:
            if edge.on:
                self._on_since_s[edge.pin] = edge.at_s
            else:
                self.pulses.append(Pulse(edge.pin, self._on_since_s.pop(edge.pin), edge.at_s))
