"""The result of running the inspector on one tuber in one frame."""

from dataclasses import dataclass

from spudsort.arrays import Array
from spudsort.inference.inspector import InspectorOutput


@dataclass(frozen=True, slots=True)
class Inspection:
    output: InspectorOutput
    detector_margin: float  # the defect margin of the track's latest observation
    contour_mm: Array  # uncorrected for the viewing angle, relative to the centre of the tuber's box
    length_mm: float
    width_mm: float
    solidity: float
    stretched_output: InspectorOutput | None = None  # of a long tuber, stretched to a typical aspect ratio

    @property
    def skin_output(self) -> InspectorOutput:
        """The output that gives the probabilities and area fractions of the skin defects."""
        return self.stretched_output or self.output
