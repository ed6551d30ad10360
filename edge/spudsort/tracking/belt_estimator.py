"""Estimate the belt's position, speed and position uncertainty from the encoder, the belt surface and the tubers.

Each frame's travel is either measured or assumed. Assumed travel adds its worst-case error to `BeltState.drift_mm`,
and a shot fires only while the drift since its tuber was last observed is small.
"""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from spudsort.arrays import Array, Image
from spudsort.config.site import Site
from spudsort.tracking.speed_filter import MAX_ACCELERATION_MM_S2, MIN_NOISE_MM, SpeedFilter
from spudsort.tracking.tracker import MAX_ROLL_SPEED_MM_S, ShiftLimits, TrackShift
from spudsort.tracking.travel_monitor import TravelMonitor
from spudsort.tracking.visual_odometer import SurfaceMatch, VisualOdometer
from spudsort.valves.shot import MIN_MOVING_SPEED_MM_S, BeltState

MAX_FRAME_GAP_S = 0.5  # after a longer gap, two frames may not overlap
MAX_SPEED_RATIO = 2  # of the nominal speed; bounds the search while the speed is unknown
MAX_BRIDGED_GAP_S = 0.2  # equal speeds before and after a shorter gap imply a constant speed during the gap
AGREEMENT_MM = 3
AGREEMENT_FRACTION = 0.1
MIN_ABRUPT_CORRELATION = 0.3  # for a match beyond the acceleration limit, as when the belt jams
TRACK_TOLERANCE_MM = 8  # of the shift of a few boxes
TRACK_NOISE_MM = 2.5
ROLLER_NOISE_MM = 5  # the surface mixes the travel of the chain with the spin of the rollers
DIRECTION_SPEED_MM_S = 100  # above this, tuber displacement shows the direction despite box noise
OVERRIDE_TRACK_COUNT = 4
OVERRIDE_TRACK_FRACTION = 0.8


class _TravelSource(Enum):
    """The source of one frame's travel."""

    ENCODER = auto()
    SURFACE = auto()
    UNVERIFIED = auto()  # a reading that is ambiguous or implausible
    PREDICTION = auto()

    @property
    def is_measurement(self) -> bool:
        return self in (_TravelSource.ENCODER, _TravelSource.SURFACE)


@dataclass(frozen=True, slots=True)
class _SurfaceReading:
    travel_mm: float
    is_resolved: bool = False  # no other match is reachable within the acceleration limit
    is_unique: bool = False  # the belt matches at no other shift at all


class BeltEstimator:
    """Call `advance_state` for each frame, and `apply_track_shift` after each detection pass."""

    def __init__(self, site: Site, odometer: VisualOdometer) -> None:
        self.state = BeltState(0, site.belt.speed_mm_s, -math.inf)
        self.encoder_monitor = TravelMonitor()
        self._surface_monitor = TravelMonitor()
        self._odometer = odometer
        self._has_rollers = site.belt.rollers is not None
        self._speed_filter = SpeedFilter(site.belt.speed_mm_s, ROLLER_NOISE_MM if self._has_rollers else MIN_NOISE_MM)
        self._encoder = site.encoder
        self._latency_s = site.camera.latency_ms / 1000
        self._max_speed_mm_s = MAX_SPEED_RATIO * site.belt.speed_mm_s
        self._speed_uncertainty_mm_s = self._max_speed_mm_s

        self._previous_state = self.state
        self._last_measured_state = self.state
        self._source = _TravelSource.PREDICTION
        self._surface: _SurfaceReading | None = None
        self._last_count: float | None = None
        self._unchecked_count_mm: float | None = (
            None  # a faulty encoder's travel in this frame, for the tubers to check
        )
        self._direction = 1.0  # of a single-channel encoder
        self._is_direction_assumed = False
        self._surface_agrees = False  # with the encoder's distance, in the previous frame

        self._last_detection_state = self.state
        self._surface_travel_mm = 0.0  # since the last detection pass; NaN if any frame had no resolved reading
        self._is_surface_unique = True  # in every frame since the last detection pass

    @property
    def needs_track_shift(self) -> bool:
        """Whether the tracks are the only source of the belt position in this frame."""
        return not self.is_travel_measured or self._is_direction_assumed

    @property
    def is_travel_measured(self) -> bool:
        """Whether the encoder or the surface supplied this frame's travel."""
        return self._source.is_measurement

    def predict_travel_mm(self, at_s: float) -> float:
        interval_s = 0 if math.isinf(self.state.at_s) else at_s - self.state.at_s
        return self._speed_filter.predict_speed_mm_s(interval_s / 2) * interval_s

    def get_shift_limits(self) -> ShiftLimits:
        """Return how far the tracks may be from their predicted positions."""
        last_state = self._last_detection_state
        state = self.state
        travel_mm = state.position_mm - last_state.position_mm
        uncertainty_mm = max(state.drift_mm - last_state.drift_mm, 2 * abs(travel_mm) * self._is_direction_assumed)
        max_travel_mm = max(self._max_speed_mm_s * min(state.at_s - last_state.at_s, MAX_FRAME_GAP_S), abs(travel_mm))
        return ShiftLimits(
            tolerance_mm=TRACK_TOLERANCE_MM + uncertainty_mm,
            min_mm=-max_travel_mm - travel_mm - TRACK_TOLERANCE_MM,
            max_mm=max_travel_mm - travel_mm + TRACK_TOLERANCE_MM,
        )

    def advance_state(
        self, frame: Image | None, at_s: float, masked_boxes_mm: Array, encoder_count: float | None
    ) -> None:
        """Advance `state` to `at_s`. `masked_boxes_mm` cover the tubers in `frame`."""
        self._commit_frame()
        is_first_frame = math.isinf(self.state.at_s)
        interval_s = 0 if is_first_frame else at_s - self.state.at_s
        expected_mm = self.predict_travel_mm(at_s)
        speed_range_mm_s = self._speed_uncertainty_mm_s + MAX_ACCELERATION_MM_S2 * interval_s
        tolerance_mm = self._speed_filter.noise_mm + min(speed_range_mm_s, 2 * self._max_speed_mm_s) * interval_s

        max_travel_mm = max(self._max_speed_mm_s * interval_s, abs(expected_mm))

        if interval_s > MAX_FRAME_GAP_S:
            self._odometer.clear_key_frames()
        matches = (
            [] if frame is None else self._odometer.find_matches(frame, masked_boxes_mm, expected_mm, tolerance_mm)
        )
        self._surface = surface = self._select_match(matches, expected_mm, tolerance_mm, max_travel_mm)
        counted_mm = self._read_encoder_mm(encoder_count)
        self._previous_state = self.state
        if is_first_frame:
            self.state = replace(self.state, at_s=at_s)
            self._previous_state = self.state
            return

        self._source, travel_mm = self._fuse_readings(matches, counted_mm, expected_mm, tolerance_mm)
        self._surface_travel_mm += surface.travel_mm if surface and surface.is_resolved else math.nan
        self._is_surface_unique &= bool(surface and surface.is_unique)
        # A faulty encoder must not recover by agreeing with travel that is only assumed.
        is_check_deferred = not (self.encoder_monitor.is_healthy or self._source.is_measurement)
        self._unchecked_count_mm = counted_mm if is_check_deferred else None
        if counted_mm is not None and not is_check_deferred:
            is_checked = surface is not None and surface.is_unique and self._surface_monitor.is_healthy
            self.encoder_monitor.add_travel(counted_mm, surface.travel_mm if surface and is_checked else travel_mm)

        self.state = replace(self.state, position_mm=self.state.position_mm + travel_mm, at_s=at_s)
        if self._source.is_measurement:
            self._accept_travel(error_mm=abs(travel_mm - expected_mm))
        else:
            self._assume_travel(travel_mm, expected_mm, interval_s)

    def apply_track_shift(self, shift: TrackShift | None) -> None:
        """Correct `state` with the `shift` that aligns the known tubers with a detection pass. `shift` may be None."""
        if shift is not None:
            self._correct_state(shift)
        self._last_detection_state = self.state
        self._surface_travel_mm = 0.0
        self._is_surface_unique = True

    def _commit_frame(self) -> None:
        """Commit the previous frame's travel to the odometer, including any correction by the tracks."""
        interval_s = 0 if math.isinf(self.state.at_s) else self.state.at_s - self._previous_state.at_s
        travel_mm = self.state.position_mm - self._previous_state.position_mm
        surface = self._surface
        is_matched = surface is not None and surface.is_resolved
        self._odometer.commit_travel(
            surface.travel_mm if surface and is_matched else travel_mm, interval_s, is_matched=is_matched
        )

    def _select_match(
        self, matches: list[SurfaceMatch], expected_mm: float, tolerance_mm: float, max_travel_mm: float
    ) -> _SurfaceReading | None:
        belt_matches = [match for match in matches if not match.is_zero_shift]
        reachable_matches = [match for match in belt_matches if abs(match.travel_mm - expected_mm) <= tolerance_mm]
        if len(belt_matches) == 1:
            (match,) = belt_matches
            is_confident = match.correlation >= MIN_ABRUPT_CORRELATION and abs(match.travel_mm) <= max_travel_mm
            if reachable_matches or is_confident:
                # The roller surface moves at a different speed, so it must not override an encoder or the tubers.
                return _SurfaceReading(match.travel_mm, is_resolved=True, is_unique=not self._has_rollers)

        nearest_match = min(reachable_matches, key=lambda match: abs(match.travel_mm - expected_mm), default=None)
        if nearest_match is not None:
            # A speed change of exactly one pitch per frame is possible at a low frame rate, but improbable.
            is_unchanged = abs(nearest_match.travel_mm - expected_mm) <= 2 * self._speed_filter.noise_mm
            if len(reachable_matches) == 1 or (is_unchanged and not self._speed_uncertainty_mm_s):
                return _SurfaceReading(nearest_match.travel_mm, is_resolved=True)

        # If nothing in the image moves and nothing has shown the belt to move, it is probably stopped.
        if math.isinf(self._last_measured_state.at_s) or abs(self.state.speed_mm_s) < MIN_MOVING_SPEED_MM_S:
            max_correlation = max((match.correlation for match in matches), default=0)
            for match in matches:
                if match.is_zero_shift and match.correlation >= 0.95 * max_correlation:
                    return _SurfaceReading(match.travel_mm)
        return None if nearest_match is None else _SurfaceReading(nearest_match.travel_mm)

    def _read_encoder_mm(self, count: float | None) -> float | None:
        """Return the signed travel since the previous count. Without a second channel, the camera gives the sign."""
        last_count = self._last_count
        self._last_count = count
        if self._encoder is None or count is None or last_count is None:
            self._is_direction_assumed = False
            return None
        counted_mm = (count - last_count) * self._encoder.mm_per_count
        if self._encoder.pin_b is not None:
            return counted_mm
        self._update_direction(counted_mm, self._encoder.mm_per_count)
        return self._direction * counted_mm

    def _update_direction(self, counted_mm: float, resolution_mm: float) -> None:
        """The direction can change only at a standstill. From there it is forwards, unless the camera shows reverse."""
        surface = self._surface
        if surface and surface.is_unique:
            self._direction = math.copysign(1, surface.travel_mm)
            self._is_direction_assumed = False
        elif self._is_direction_assumed or abs(self.state.speed_mm_s) < MIN_MOVING_SPEED_MM_S:
            is_tracked = self._is_direction_assumed and self._surface_agrees
            self._surface_agrees = False
            self._direction = 1.0
            if surface and surface.is_resolved:
                error_mm = abs(abs(surface.travel_mm) - counted_mm)
                if error_mm <= resolution_mm + self._speed_filter.noise_mm / 2:
                    self._direction = math.copysign(1, surface.travel_mm)
                    self._surface_agrees = True
            self._is_direction_assumed = not (is_tracked and self._surface_agrees and counted_mm > TRACK_TOLERANCE_MM)

    def _fuse_readings(
        self, matches: list[SurfaceMatch], counted_mm: float | None, expected_mm: float, tolerance_mm: float
    ) -> tuple[_TravelSource, float]:
        surface = self._surface if self._surface_monitor.is_healthy else None
        if self._encoder and counted_mm is not None and self.encoder_monitor.is_healthy:
            resolution_mm = self._encoder.mm_per_count
            agreement_mm = AGREEMENT_MM + resolution_mm + AGREEMENT_FRACTION * abs(counted_mm)
            is_confirmed = any(
                abs(match.travel_mm - counted_mm) <= agreement_mm for match in matches if not match.is_zero_shift
            )
            is_plausible = abs(counted_mm - expected_mm) <= tolerance_mm + resolution_mm
            # The surface overrides at once: shots would miss before the monitor reported the encoder as dead.
            if surface and not is_confirmed and (surface.is_unique or (surface.is_resolved and not is_plausible)):
                return _TravelSource.SURFACE, surface.travel_mm
            # Near standstill a single channel counts vibration as travel.
            if surface and surface.is_unique and self._encoder.pin_b is None and abs(counted_mm) <= AGREEMENT_MM:
                return _TravelSource.SURFACE, surface.travel_mm
            return _TravelSource.ENCODER if is_confirmed or is_plausible else _TravelSource.UNVERIFIED, counted_mm
        if surface is None:
            return _TravelSource.PREDICTION, expected_mm
        return _TravelSource.SURFACE if surface.is_resolved else _TravelSource.UNVERIFIED, surface.travel_mm

    def _accept_travel(self, error_mm: float) -> None:
        """Finish a frame whose travel was measured. `error_mm` is its difference from the prediction."""
        previous_state = self._previous_state
        measured_state = self._last_measured_state
        gap_s = previous_state.at_s - measured_state.at_s
        if gap_s > MAX_BRIDGED_GAP_S or math.isinf(self._speed_filter.last_sample_at_s):
            self._speed_filter.discard_samples(previous_state.speed_mm_s)
            self._speed_filter.add_sample(previous_state.at_s, previous_state.position_mm)
        elif gap_s > 0:
            gap_error_mm = error_mm * gap_s / (self.state.at_s - previous_state.at_s) / 2
            self.state = replace(self.state, drift_mm=min(self.state.drift_mm, measured_state.drift_mm + gap_error_mm))
        self._record_position()

    def _assume_travel(self, travel_mm: float, expected_mm: float, interval_s: float) -> None:
        """Finish a frame whose travel was not measured, and add its worst-case error to the drift."""
        speed_change_mm_s = MAX_ACCELERATION_MM_S2 * interval_s
        self._speed_uncertainty_mm_s += 2 * abs(self._speed_filter.acceleration_mm_s2) * interval_s
        max_error_mm_s = self._max_speed_mm_s + abs(self.state.speed_mm_s)
        error_mm = min(self._speed_uncertainty_mm_s + speed_change_mm_s / 2, max_error_mm_s) * interval_s
        self._speed_uncertainty_mm_s = min(self._speed_uncertainty_mm_s + speed_change_mm_s, max_error_mm_s)
        if self._source is _TravelSource.UNVERIFIED:
            is_stopped = abs(travel_mm) < self._speed_filter.noise_mm
            self._speed_filter.assume_speed(0 if is_stopped else travel_mm / interval_s)
        else:
            self._speed_filter.assume_speed(self._speed_filter.predict_speed_mm_s(interval_s))
        self.state = replace(
            self.state,
            speed_mm_s=self._speed_filter.speed_mm_s,
            drift_mm=self.state.drift_mm + max(error_mm, abs(travel_mm - expected_mm)),
        )

    def _record_position(self, error_mm: float = 0) -> None:
        """Feed the measured `state.position_mm` to the speed filter, and publish the speed to aim with."""
        speed_filter = self._speed_filter
        speed_filter.add_sample(self.state.at_s, self.state.position_mm, error_mm)
        # The scheduler extrapolates this state until the next state arrives, and must not do so into a reversal.
        horizon_s = self._latency_s + min(self.state.at_s - self._previous_state.at_s, MAX_BRIDGED_GAP_S)
        is_stopping = speed_filter.predict_speed_mm_s(horizon_s) == 0
        # Acceleration may end at any moment, so only braking is extrapolated.
        speed_mm_s = min(speed_filter.speed_mm_s, speed_filter.predict_speed_mm_s(horizon_s / 2), key=abs)
        self.state = replace(self.state, speed_mm_s=0 if is_stopping else speed_mm_s)
        self._speed_uncertainty_mm_s = 0.0
        self._last_measured_state = self.state

    def _correct_state(self, shift: TrackShift) -> None:
        last_state = self._last_detection_state
        travel_mm = self.state.position_mm - last_state.position_mm
        is_within_limit = abs(shift.shift_mm) <= self.get_shift_limits().tolerance_mm + max(
            last_state.drift_mm - shift.drift_mm, 0
        )
        is_override = not is_within_limit and self._can_override(shift, travel_mm)
        is_majority = shift.track_count >= (1 if self._has_rollers else 2) and shift.fraction >= OVERRIDE_TRACK_FRACTION
        # Tracks are not updated over a stopped belt, so a small shift would be counted again in every pass.
        is_new_shift = last_state.is_advancing or abs(shift.shift_mm) > TRACK_TOLERANCE_MM
        if is_override or (is_majority and is_new_shift):
            self._check_sensors(shift.shift_mm, travel_mm, is_override=is_override)

        if is_override:
            self._odometer.clear_key_frames()
            self._surface = None
            self._speed_filter.discard_samples(self.state.speed_mm_s)
            self._measure_by_tracks(shift)
        elif is_within_limit and self.needs_track_shift:
            # Boxes are coarser than the surface, so they only confirm a match that they agree with.
            is_confirmation = self._source is _TravelSource.UNVERIFIED and abs(shift.shift_mm) <= TRACK_NOISE_MM
            self._measure_by_tracks(replace(shift, shift_mm=0) if is_confirmation else shift)
        elif (is_within_limit and shift.drift_mm < self.state.drift_mm) or (
            self._has_rollers and abs(shift.shift_mm) < 2.5 * TRACK_TOLERANCE_MM  # between rollers, tubers cannot slide
        ):
            self._speed_filter.shift_positions(shift.shift_mm)
            position_mm = self.state.position_mm + shift.shift_mm
            self.state = replace(self.state, position_mm=position_mm, drift_mm=shift.drift_mm)
            self._previous_state = replace(
                self._previous_state, position_mm=self._previous_state.position_mm + shift.shift_mm
            )
            self._last_measured_state = self.state

    def _can_override(self, shift: TrackShift, travel_mm: float) -> bool:
        """Whether `shift` overrides the measured `travel_mm`. One or two tubers may simply be rolling."""
        if shift.fraction < OVERRIDE_TRACK_FRACTION:
            return False
        if shift.track_count >= OVERRIDE_TRACK_COUNT:
            return True
        interval_s = self.state.at_s - self._last_detection_state.at_s
        if self._is_surface_unique or abs(shift.shift_mm) <= TRACK_TOLERANCE_MM + MAX_ROLL_SPEED_MM_S * interval_s:
            return False
        is_encoder_counting = self._source is _TravelSource.ENCODER and abs(travel_mm) > TRACK_TOLERANCE_MM
        return not is_encoder_counting

    def _check_sensors(self, shift_mm: float, travel_mm: float, *, is_override: bool) -> None:
        # An override on a periodic surface corrects the choice of match, and does not invalidate the matches.
        if not math.isnan(self._surface_travel_mm) and (self._is_surface_unique or not is_override):
            self._surface_monitor.add_travel(self._surface_travel_mm, travel_mm + shift_mm)
        if self._unchecked_count_mm is not None:
            frame_travel_mm = self.state.position_mm - self._previous_state.position_mm
            self.encoder_monitor.add_travel(self._unchecked_count_mm, frame_travel_mm + shift_mm)
        elif self._last_count is not None and not self._is_surface_unique and not self._is_direction_assumed:
            self.encoder_monitor.add_travel(0, shift_mm)

    def _measure_by_tracks(self, shift: TrackShift) -> None:
        last_state = self._last_detection_state
        if self._speed_filter.last_sample_at_s < last_state.at_s:
            self._speed_filter.discard_samples(self.state.speed_mm_s)
            self._speed_filter.add_sample(last_state.at_s, last_state.position_mm)
        self.state = replace(self.state, position_mm=self.state.position_mm + shift.shift_mm, drift_mm=shift.drift_mm)
        self._record_position(TRACK_NOISE_MM)
        if abs(shift.shift_mm) > TRACK_TOLERANCE_MM and shift.track_count < OVERRIDE_TRACK_COUNT:
            # A few tubers can match by coincidence, so the speed stays uncertain until the next pass agrees.
            self._speed_uncertainty_mm_s = self._max_speed_mm_s
        if self._is_direction_assumed and abs(self._speed_filter.speed_mm_s) > DIRECTION_SPEED_MM_S:
            self._direction = math.copysign(1, self._speed_filter.speed_mm_s)
            self._is_direction_assumed = False
