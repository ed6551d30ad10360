"""One iteration of the daemon: sort a frame, check the machine's health, and send the valve command.

The caller supplies the frames and the time, so this module has no thread or clock.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TypeVar

from spudsort.arrays import Image
from spudsort.daemon.frame_snapshots import ThumbnailCropper
from spudsort.daemon.health_monitor import HealthMonitor, LoopInputs
from spudsort.daemon.recent_tubers import RecentTuberBuffer
from spudsort.daemon.runtime_stats import RuntimeStats
from spudsort.daemon.settings_resolver import ActiveSettings
from spudsort.faults import FaultEffect, FaultRegistry
from spudsort.records.recorder import Recorder
from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import FrameResult, GradedTuber, Sorter
from spudsort.sorting.supervisor import Supervisor
from spudsort.valves.client import ValveConnection
from spudsort.valves.messages import ValveCommand, ValveStatus

MAX_DENSITY_WINDOW_MM = 5000
# Without an encoder, unobserved travel is extrapolated for at most this time. Otherwise, switching off the lamps and
# the belt together would add to the uninspected count indefinitely.
MAX_EXTRAPOLATION_S = 300

Key = TypeVar("Key")


class FrameProcessor:
    def __init__(
        self,
        sorter: Sorter,
        valves: ValveConnection,
        recorder: Recorder,
        faults: FaultRegistry,
        now_s: float,
        *,
        divert_result: Callable[[FrameResult], bool] = lambda _: False,
        sample_result: Callable[[FrameResult, Image | None], None] = lambda *_: None,
        recent_tubers: RecentTuberBuffer | None = None,
    ) -> None:
        """`divert_result` returns True for a disarmed result whose tubers belong in no lot and are not recorded.

        `sample_result` receives each recorded result with its image. `recent_tubers` buffers the recorded tubers for
        the web page.
        """
        self._sorter = sorter
        self._valves = valves
        self._recorder = recorder
        self._faults = faults
        pins = [ejector.pin for ejector in sorter.site.ejectors]
        self.stats = RuntimeStats(
            tuber_counts=_make_zero_counter(sorter.model.grades),
            pulse_counts=_make_zero_counter(pins),
            reject_counts=_make_zero_counter(sorter.banks),
        )
        self.recent_tubers = recent_tubers or RecentTuberBuffer(now_s)
        self._thumbnail_cropper = ThumbnailCropper(sorter.camera)
        self._health_monitor = HealthMonitor(faults)
        self._supervisor = Supervisor(sorter, faults, now_s)
        self._ledger = self._supervisor.ledger
        self._last_iteration_at_s = self.detected_at_s = now_s
        self._valve_status = ValveStatus()
        self._tubers_per_mm = 0.0
        self._inspected_travel_mm = 0.0
        self._changed_tubers: list[GradedTuber] = []
        self.divert_result = divert_result
        self.sample_result = sample_result

    def apply_settings(self, settings: ActiveSettings) -> None:
        """Apply `settings`. Call between frames, so that a tuber is graded, ejected and recorded under one value."""
        if settings.prepared_model is not self._sorter.prepared_model:
            self._sorter.swap_model(settings.prepared_model)
            self.stats.tuber_counts = Counter(
                {**_make_zero_counter(self._sorter.model.grades), **self.stats.tuber_counts}
            )
        self._sorter.recipe = settings.recipe
        self._sorter.dead_pins = self.stats.dead_pins = settings.operator_settings.dead_pins
        self._health_monitor.update_valve_coverage(self._sorter)
        self._recorder.set_context(settings.operator_settings.lot, settings.grading_config)

    def process_frame(self, inputs: LoopInputs) -> list[GradedTuber]:
        """Return the tubers graded in this iteration, and corrected copies of earlier ones whose ejection failed."""
        self._read_valve_statuses()
        self._health_monitor.check_valves(inputs.now_s, self._valves.fault, self._valve_status)
        self._health_monitor.check_computer(inputs, self._recorder.error_message)
        previous_position_mm = self._sorter.belt.position_mm
        supervised_frame = self._supervisor.process_frame(
            inputs.frame,
            inputs.now_s,
            encoder_count=inputs.encoder_count,
            camera_error=inputs.camera_error,
            encoder_error=inputs.encoder_error,
            busy_s=inputs.busy_s,
            overheated=self._health_monitor.is_overheated,
        )
        result = supervised_frame.result
        image = supervised_frame.image
        self.stats.frame_count += result is not None and image is not None
        is_armed = self._valves.is_ready and not inputs.is_paused and self._supervisor.can_fire
        is_feed_permitted = is_armed and self._faults.max_effect < FaultEffect.HOLD_FEED and self.stats.frame_count > 0
        if result is not None:
            command = ValveCommand(
                armed=is_armed, feed_permitted=is_feed_permitted, belt=result.belt, shots=tuple(result.shots) * is_armed
            )
            was_sent = self._valves.send_message(command)
            if is_armed or not self.divert_result(result):
                self._record_tubers(result, image, was_sent=was_sent and is_armed)
                self.sample_result(result, image)
            if result.ran_detection:
                self.detected_at_s = inputs.now_s
            if inputs.encoder_count is not None or inputs.now_s - self.detected_at_s < MAX_EXTRAPOLATION_S:
                self._count_uninspected_tubers(
                    result, result.belt.position_mm - previous_position_mm, has_image=image is not None
                )
        self._update_stats(inputs, is_feed_permitted=is_feed_permitted)
        return self._pop_changed_tubers()

    def flush_tubers(self) -> list[GradedTuber]:
        """Record the tubers still in the field of view as not ejected, and return the tubers that changed."""
        self._read_valve_statuses()
        self._correct_records(self._ledger.discard_pending_shots())
        self._record_tubers(self._sorter.finalize_remaining_tracks(), None, was_sent=False)
        return self._pop_changed_tubers()

    def _pop_changed_tubers(self) -> list[GradedTuber]:
        changed_tubers = self._changed_tubers
        self._changed_tubers = []
        return changed_tubers

    def _read_valve_statuses(self) -> None:
        for valve_status in self._valves.pop_statuses():
            self._valve_status = valve_status
            self.stats.pulse_counts.update(valve_status.fired_pins)
            self.stats.max_lateness_s = max([self.stats.max_lateness_s, *valve_status.lateness_s])
            missed_tubers = self._ledger.resolve_shots(
                fired=valve_status.fired_tuber_ids,
                dropped=valve_status.late_tuber_ids,
                discarded=valve_status.discarded_tuber_ids,
            )
            self._correct_records(missed_tubers)
        if not self._valves.is_ready:
            self._correct_records(self._ledger.discard_pending_shots())

    def _correct_records(self, missed_tubers: list[GradedTuber]) -> None:
        for tuber in missed_tubers:
            self.stats.discarded_count += tuber.fate is Fate.UNFIRED
            self._recorder.mark_not_ejected(tuber)
        self._changed_tubers += missed_tubers

    def _record_tubers(self, result: FrameResult, image: Image | None, *, was_sent: bool) -> None:
        """`was_sent` is whether the shots of `result` reached an armed valve process."""
        tubers = self._ledger.register_tubers(
            self._thumbnail_cropper.attach_thumbnails(result, image), result.shots, sent=was_sent
        )
        for tuber in tubers:
            self.stats.tuber_counts[tuber.verdict.grade] += 1
            self.stats.weight_g += tuber.evidence.weight_g
            self.stats.unreached_count += tuber.fate is Fate.UNREACHED
            if tuber.verdict.bank:
                self.stats.reject_counts[tuber.verdict.bank] += 1
            self.stats.planned_ejection_count += tuber.fate is Fate.EJECTED
        self._recorder.add_tubers(tubers)
        self.recent_tubers.add_tubers(tubers, self._last_iteration_at_s)
        self._changed_tubers += tubers

    def _count_uninspected_tubers(self, result: FrameResult, travel_mm: float, *, has_image: bool) -> None:
        """Estimate the tuber count on unobserved belt, from a moving average of the density on inspected belt."""
        if result.unobserved_mm:
            estimated_count = result.unobserved_mm * self._tubers_per_mm
            self.stats.uninspected_mm += result.unobserved_mm
            self.stats.estimated_uninspected_count += estimated_count
            self._recorder.add_unseen_belt(result.unobserved_mm, estimated_count)
        elif has_image:
            forward_mm = max(travel_mm, 0)  # reverse travel brings no new tubers
            self._inspected_travel_mm += forward_mm
            window_mm = min(max(self._inspected_travel_mm, 500), MAX_DENSITY_WINDOW_MM)
            self._tubers_per_mm += (len(result.tubers) - self._tubers_per_mm * min(forward_mm, window_mm)) / window_mm

    def _update_stats(self, inputs: LoopInputs, *, is_feed_permitted: bool) -> None:
        stats = self.stats
        self._last_iteration_at_s = inputs.now_s
        stats.load = self._supervisor.budget_policy.load
        stats.late_count = self._ledger.late_count
        run_state = "paused" if inputs.is_paused else "sorting" if stats.frame_count else "starting"
        stats.is_paused = inputs.is_paused
        stats.state = "faulted" if self._faults.max_effect >= FaultEffect.HOLD_FEED else run_state
        stats.faults = self._faults.active_faults
        stats.is_feed_permitted = is_feed_permitted
        stats.has_real_time_priority = self._valve_status.has_real_time_priority
        stats.speed_mm_s = self._sorter.belt.speed_mm_s if stats.frame_count else 0
        stats.temperature_c = inputs.board_status.temperature_c
        stats.updated_at_s = inputs.now_s


def _make_zero_counter(keys: Iterable[Key]) -> Counter[Key]:
    return Counter(dict.fromkeys(keys, 0))
