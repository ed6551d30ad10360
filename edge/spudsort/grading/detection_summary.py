"""Running statistics of the detector's observations of one tuber, in constant memory."""

from dataclasses import dataclass

from spudsort.arrays import Array
from spudsort.inference.inspector import compute_log_odds
from spudsort.inference.manifest import DetectorSpec
from spudsort.labels import NORMAL
from spudsort.vision.detection_region import Observation


def compute_defect_margin(probabilities: Array, spec: DetectorSpec) -> float:
    """Return the log-odds of any defect in the class `probabilities`, minus the log-odds of `spec.eject_above`."""
    return compute_log_odds(1 - float(probabilities[spec.classes.index(NORMAL)])) - compute_log_odds(spec.eject_above)


@dataclass(frozen=True, slots=True)
class DetectionSummary:
    """The margins are defect margins, as `compute_defect_margin` returns them. The sizes are means."""

    observation_count: int
    mean_score: float  # objectness
    last_margin: float
    mean_margin: float
    max_margin: float
    probabilities: Array  # of each class, in the observation with `max_margin`
    length_mm: float
    width_mm: float
    overlap_fraction: float  # with other tubers; a mean, as a single detection pass may miss a neighbour

    @classmethod
    def from_observation(cls, observation: Observation, spec: DetectorSpec) -> "DetectionSummary":
        margin = compute_defect_margin(observation.probabilities, spec)
        return cls(
            observation_count=1,
            mean_score=observation.score,
            last_margin=margin,
            mean_margin=margin,
            max_margin=margin,
            probabilities=observation.probabilities,
            length_mm=observation.length_mm,
            width_mm=observation.width_mm,
            overlap_fraction=observation.overlap_fraction,
        )

    def merge_with(self, newer: "DetectionSummary") -> "DetectionSummary":
        """Return the summary of this summary's observations followed by those of `newer`."""
        observation_count = self.observation_count + newer.observation_count
        weight = newer.observation_count / observation_count
        return DetectionSummary(
            observation_count=observation_count,
            mean_score=self.mean_score + weight * (newer.mean_score - self.mean_score),
            last_margin=newer.last_margin,
            mean_margin=self.mean_margin + weight * (newer.mean_margin - self.mean_margin),
            max_margin=max(self.max_margin, newer.max_margin),
            probabilities=newer.probabilities if newer.max_margin > self.max_margin else self.probabilities,
            length_mm=self.length_mm + weight * (newer.length_mm - self.length_mm),
            width_mm=self.width_mm + weight * (newer.width_mm - self.width_mm),
            overlap_fraction=self.overlap_fraction + weight * (newer.overlap_fraction - self.overlap_fraction),
        )
