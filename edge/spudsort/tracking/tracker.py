"""Associate each detection pass with the tubers that are already tracked."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.grading.detection_summary import DetectionSummary
from spudsort.inference.manifest import DetectorSpec
from spudsort.tracking.obstruction_map import ObstructionMap
from spudsort.tracking.track import Track
from spudsort.valves.shot import BeltState
from spudsort.vision.detection_region import INNER_BOX_FRACTION, DetectionRegion, Observation

MAX_ROLL_SPEED_MM_S = 250
SHIFT_TOLERANCE_MM = 4.0
MIN_SHIFT_SCORE = 0.5
MISSING_TIMEOUT_S = 2.0
MIN_DUPLICATE_OVERLAP = 0.2  # of the detector's boxes
MIN_DUPLICATE_HULL_OVERLAP = 0.5  # of the larger of the inspector's two contours
MIN_PARTIAL_MATCH_COUNT = 3
MAX_EARLIER_MISS_COUNT = 3
MAX_RETURN_MM = 3000  # a graded tuber keeps its identity through this much reverse travel


@dataclass(frozen=True, slots=True)
class TrackShift:
    """The offset of most visible tubers from the positions that the belt estimate predicts."""

    shift_mm: float
    track_count: int
    fraction: float  # of the tracks that should be visible
    drift_mm: float  # `BeltState.drift_mm` when the matched tracks were last observed


@dataclass(frozen=True, slots=True)
class ShiftLimits:
    tolerance_mm: float  # in either direction, if the belt estimate is within its stated uncertainty
    min_mm: float  # at any possible belt speed
    max_mm: float


class Tracker:
    """`region` and `spec` are replaced when the model changes.

    While the belt is stopped or reversed, people reach over it. Existing tracks then accept no observations, and
    new tracks are provisional.
    """

    def __init__(
        self, region: DetectionRegion, spec: DetectorSpec, obstructions: ObstructionMap, *, can_roll: bool
    ) -> None:
        self.tracks: list[Track] = []
        self.region = region
        self.spec = spec
        self.obstructions = obstructions
        self._can_roll = can_roll
        self._pass_positions_mm: deque[float] = deque(maxlen=MAX_EARLIER_MISS_COUNT + 1)  # since the belt last stopped
        self._retired_tracks: deque[Track] = deque()  # graded and past the region, in order of departure

    def retire_tracks(self, belt: BeltState) -> None:
        """Remove the tracks that have left the region downstream. Graded tracks are stored for a belt reversal."""
        if not belt.is_advancing:
            return
        departed_tracks = [
            track for track in self.tracks if track.motion.predict_position_mm(belt)[0] >= self.region.end_mm
        ]
        if departed_tracks:
            self.tracks = [track for track in self.tracks if track not in departed_tracks]
            self._retired_tracks += [track.copy_without_inspections() for track in departed_tracks if track.verdict]
        while self._retired_tracks and self._get_overshoot_mm(self._retired_tracks[0], belt) > MAX_RETURN_MM:
            self._retired_tracks.popleft()

    def restore_returned_tracks(self, belt: BeltState) -> None:
        """Resume tracking the graded tubers that reverse travel has brought back into the region."""
        if not belt.is_advancing:
            returned_tracks = [track for track in self._retired_tracks if self._get_overshoot_mm(track, belt) < 0]
            self._retired_tracks = deque(track for track in self._retired_tracks if track not in returned_tracks)
            self.tracks += returned_tracks

    def find_shift(
        self, observations: Sequence[Observation], belt: BeltState, limits: ShiftLimits
    ) -> TrackShift | None:
        """Find the shift along the belt that aligns the most tracks with an observation of their lane and size.

        Shifts beyond `limits.tolerance_mm` are tried only if none within it explains half of the tracks.
        """
        if not observations or not self.tracks:
            return None
        offsets_mm, size_errors = self._compare_tracks(observations, belt)
        is_similar = (np.abs(offsets_mm[..., 1]) < 2 * SHIFT_TOLERANCE_MM) & (size_errors < 0.25)
        # A false detection on a patterned belt recurs at every pitch.
        is_similar &= np.array([[track.summary.mean_score >= MIN_SHIFT_SCORE] for track in self.tracks])
        is_similar &= (limits.min_mm < offsets_mm[..., 0]) & (offsets_mm[..., 0] < limits.max_mm)
        shifts_mm = offsets_mm[is_similar, 0]
        track_indices = np.nonzero(is_similar)[0]
        if not self._count_visible_tracks(belt, 0):  # nothing can confirm the estimate, so nothing may refute it
            return self._find_shift_cluster(shifts_mm, track_indices, belt, 2 * SHIFT_TOLERANCE_MM)
        near_shift = self._find_shift_cluster(shifts_mm, track_indices, belt, limits.tolerance_mm)
        if near_shift and near_shift.fraction >= 0.5:
            return near_shift
        return self._find_shift_cluster(shifts_mm, track_indices, belt, limits.max_mm - limits.min_mm)

    def update_tracks(self, observations: Sequence[Observation], belt: BeltState) -> None:
        if belt.is_advancing:
            self.tracks = [track for track in self.tracks if not track.is_provisional]
        unmatched_track_indices = set(range(len(self.tracks)))
        unmatched_observation_indices = set(range(len(observations)))
        for track_index, observation_index in self._list_candidate_pairs(observations, belt):
            if track_index in unmatched_track_indices and observation_index in unmatched_observation_indices:
                unmatched_track_indices.remove(track_index)
                unmatched_observation_indices.remove(observation_index)
                self._record_match(self.tracks[track_index], observations[observation_index], belt)
        lost_tracks = [
            self.tracks[index] for index in unmatched_track_indices if not self._record_miss(self.tracks[index], belt)
        ]
        self.tracks = [track for track in self.tracks if track not in lost_tracks]
        for observation in (observations[index] for index in sorted(unmatched_observation_indices)):
            self.tracks.append(self._create_track(observation, belt))
        self._pass_positions_mm.append(belt.position_mm)
        if not belt.is_advancing:
            self._pass_positions_mm.clear()

    def is_spurious(self, track: Track, belt: BeltState) -> bool:
        """Whether `track` was removed by hand, or is a fixed object, a fragment, a duplicate or a one-off."""
        is_fragment = track.is_partial and track.match_count < MIN_PARTIAL_MATCH_COUNT
        is_isolated = track.match_count == 1 and track.earlier_miss_count > MAX_EARLIER_MISS_COUNT
        is_missing = track.missing_since_s is not None
        return is_missing or is_fragment or is_isolated or track.is_duplicate or self._is_fixed(track, belt)

    def mark_duplicate(self, track: Track) -> None:
        """If the inspector found one tuber in the boxes of `track` and another track, mark the less confident one."""
        if track.observation.overlap_fraction < MIN_DUPLICATE_OVERLAP or not track.inspections:
            return
        # In a pile, the crop of a buried tuber shows the one on top of it, so only an isolated pair is compared.
        neighbours = self._find_overlapping_tracks(track)
        if len(neighbours) != 1 or self._find_overlapping_tracks(neighbours[0]) != [track]:
            return
        other = neighbours[0]
        if other.is_duplicate or not other.inspections:
            return
        hulls_mm = [each.compute_hull_mm(track.motion.belt_offset_mm) for each in (track, other)]
        shared_area_mm2, _ = cv2.intersectConvexConvex(hulls_mm[0], hulls_mm[1])
        if shared_area_mm2 >= MIN_DUPLICATE_HULL_OVERLAP * max(map(cv2.contourArea, hulls_mm)):
            is_other_kept = other.verdict is not None or other.summary.mean_score >= track.summary.mean_score
            (track if is_other_kept else other).is_duplicate = True

    def _find_overlapping_tracks(self, track: Track) -> list[Track]:
        """Return the other tracks whose boxes overlap that of `track` by more than touching tubers' boxes do."""

        def is_overlapping(other: Track) -> bool:
            along_mm = INNER_BOX_FRACTION * (track.observation.along_mm + other.observation.along_mm) / 2
            across_mm = INNER_BOX_FRACTION * (track.observation.across_mm + other.observation.across_mm) / 2
            is_near_along = abs(track.motion.belt_offset_mm - other.motion.belt_offset_mm) < along_mm
            return is_near_along and abs(track.motion.y_mm - other.motion.y_mm) < across_mm

        return [other for other in self.tracks if other is not track and is_overlapping(other)]

    def _is_fixed(self, track: Track, belt: BeltState) -> bool:
        """Whether the only observation of `track` has proved to be of something fixed in the image."""
        age_mm = abs(belt.position_mm - track.observed_belt_state.position_mm)
        return track.summary.observation_count == 1 and self.obstructions.is_fixed(track.observation, age_mm)

    def is_obstructed(self, track: Track, belt: BeltState) -> bool:
        return self.obstructions.is_obstructed(*track.motion.predict_position_mm(belt), track.observation)

    def _create_track(self, observation: Observation, belt: BeltState) -> Track:
        track = Track(
            observation, belt, DetectionSummary.from_observation(observation, self.spec), can_roll=self._can_roll
        )
        track.is_partial = self.is_obstructed(track, belt)
        earlier_x_mm = (track.motion.belt_offset_mm + position_mm for position_mm in self._pass_positions_mm)
        track.earlier_miss_count = sum(
            self.region.contains_box(x_mm, observation.along_mm)
            and not self.obstructions.is_obstructed(x_mm, observation.y_mm, observation)
            for x_mm in earlier_x_mm
        )
        return track

    def _record_match(self, track: Track, observation: Observation, belt: BeltState) -> None:
        track.is_matched = True
        track.missing_since_s = None
        if not (belt.is_advancing or track.is_provisional):
            return
        track.match_count += 1
        is_partial = self.obstructions.is_obstructed(observation.x_mm, observation.y_mm, observation)
        if (
            track.is_partial
            and not track.verdict
            and (not is_partial or observation.length_mm > track.observation.length_mm)
        ):
            replacement = self._create_track(observation, belt)  # the new box is more complete
            replacement.match_count = track.match_count
            self.tracks[self.tracks.index(track)] = replacement
        elif not is_partial:
            track.add_observation(observation, belt, DetectionSummary.from_observation(observation, self.spec))

    def _record_miss(self, track: Track, belt: BeltState) -> bool:
        """Record that a detection pass did not show `track`. Returns whether to keep the track."""
        track.is_matched = False
        if track.is_provisional or self._is_fixed(track, belt):
            return False
        is_in_region = self.region.contains_box(
            track.motion.predict_position_mm(belt)[0], track.observation.along_mm + 2 * SHIFT_TOLERANCE_MM
        )
        if not is_in_region or (self.is_obstructed(track, belt) and not track.is_partial):
            return True
        if belt.is_advancing:
            track.miss_count += 1
        elif track.missing_since_s is None:  # the tuber was removed, or a hand occludes it
            track.missing_since_s = belt.at_s
        is_expired = track.missing_since_s is not None and belt.at_s - track.missing_since_s > MISSING_TIMEOUT_S
        return track.verdict is not None or not is_expired

    def _get_overshoot_mm(self, track: Track, belt: BeltState) -> float:
        return track.motion.predict_position_mm(belt)[0] - self.region.end_mm

    def _count_visible_tracks(self, belt: BeltState, shift_mm: float) -> int:
        matched_tracks = (
            track for track in self.tracks if track.is_matched and track.summary.mean_score >= MIN_SHIFT_SCORE
        )
        return sum(
            self.region.contains_box(track.motion.predict_position_mm(belt)[0] + shift_mm, track.observation.along_mm)
            for track in matched_tracks
        )

    def _find_shift_cluster(
        self, shifts_mm: Array, track_indices: Array, belt: BeltState, limit_mm: float
    ) -> TrackShift | None:
        candidates_mm = np.sort(shifts_mm[np.abs(shifts_mm) < limit_mm])
        if not len(candidates_mm):
            return None
        bounds_mm = candidates_mm + np.array([[-SHIFT_TOLERANCE_MM], [SHIFT_TOLERANCE_MM]])
        start_indices, end_indices = np.searchsorted(candidates_mm, bounds_mm)
        # Ties are broken in favour of the smallest shift.
        best_index = np.argmax(end_indices - start_indices - np.abs(candidates_mm) / limit_mm)
        is_member = np.abs(shifts_mm - candidates_mm[best_index]) <= SHIFT_TOLERANCE_MM
        shift_mm = float(np.median(shifts_mm[is_member]))
        track_count = int(is_member.sum())
        visible_count = self._count_visible_tracks(belt, shift_mm)
        if visible_count >= 3 * track_count:  # one match among many tubers is a coincidence
            return None
        return TrackShift(
            shift_mm=shift_mm,
            track_count=track_count,
            fraction=track_count / max(visible_count, track_count),
            drift_mm=min(self.tracks[index].motion.drift_mm for index in track_indices[is_member]),
        )

    def _list_candidate_pairs(self, observations: Sequence[Observation], belt: BeltState) -> list[list[int]]:
        """Return the indices of every track and observation that could be one tuber, most likely first."""
        if not observations or not self.tracks:
            return []
        offsets_mm, size_errors = self._compare_tracks(observations, belt)
        distances_mm = np.linalg.norm(offsets_mm, axis=2)
        widths_mm = np.array([[track.observation.width_mm] for track in self.tracks])
        ages_s = np.array([[belt.at_s - track.motion.at_s] for track in self.tracks])
        roll_mm = MAX_ROLL_SPEED_MM_S * np.minimum(ages_s, 0.15) * (size_errors < 0.3)
        is_candidate = distances_mm < np.maximum(0.5 * widths_mm, 8 + roll_mm)
        costs = (distances_mm + 30 * size_errors)[is_candidate]
        return np.argwhere(is_candidate)[np.argsort(costs, kind="stable")].tolist()

    def _compare_tracks(self, observations: Sequence[Observation], belt: BeltState) -> tuple[Array, Array]:
        """Return the offset and the log size ratio between each track (rows) and each observation (columns)."""
        tracked_boxes_mm = np.array(
            [
                (*track.motion.predict_position_mm(belt), track.observation.along_mm, track.observation.across_mm)
                for track in self.tracks
            ]
        )[:, None]
        observed_boxes_mm = np.array(
            [
                (observation.x_mm, observation.y_mm, observation.along_mm, observation.across_mm)
                for observation in observations
            ]
        )
        offsets_mm = observed_boxes_mm[:, :2] - tracked_boxes_mm[..., :2]
        size_errors = np.abs(np.log(observed_boxes_mm[:, 2:] / tracked_boxes_mm[..., 2:])).max(axis=2)
        return offsets_mm, size_errors
