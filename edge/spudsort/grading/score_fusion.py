"""Aggregate the detector's and the inspector's outputs for one tuber into its evidence."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from spudsort.arrays import Array
from spudsort.grading.detection_summary import DetectionSummary
from spudsort.grading.evidence import Evidence
from spudsort.grading.margin_fusion import (
    DETECTOR_LIMITS,
    INSPECTOR_LIMITS,
    FusionLimits,
    compute_peak_scores,
    fuse_margins,
)
from spudsort.grading.recipe import PILE_OVERLAP_FRACTION
from spudsort.inference.inspector import SINGLE_DEFECT_LOG_ODDS, compute_defect_log_odds, compute_log_odds
from spudsort.inference.inspector_spec import InspectorSpec
from spudsort.inference.model import Model
from spudsort.inference.taught_head import InspectionFeatures, TaughtHead
from spudsort.labels import NORMAL, UNNAMED
from spudsort.vision.inspection import Inspection
from spudsort.vision.tuber_size import estimate_mesh_mm, estimate_weight_g

MIN_AREA_FRACTION = 0.0005  # of the skin; a smaller area is reported as none
MIN_NAMED_PROBABILITY = 0.25  # below this for every defect, a taught head's reason is UNNAMED
SECONDARY_FRACTION = 0.99  # of the overall probability, which keeps the top defect first among the reasons


@dataclass(frozen=True, slots=True)
class DefectScores:
    overall_margin: float  # of any defect
    margins: dict[str, float]  # of each defect, from its own output
    top_defect: str  # the most probable

    def to_probabilities(self) -> dict[str, float]:
        """Give each defect its own probability, at most the overall one.

        The networks detect a defect more reliably than they classify it, so `top_defect` gets the overall probability.
        """
        overall_probability = _compute_probability(self.overall_margin)
        max_probability = SECONDARY_FRACTION * overall_probability
        probabilities = {
            name: min(_compute_probability(margin), max_probability) for name, margin in self.margins.items()
        }
        return probabilities | {self.top_defect: overall_probability}


def build_evidence(
    summary: DetectionSummary, inspections: Sequence[Inspection], model: Model, *, is_rotating: bool
) -> Evidence:
    """Build a tuber's evidence from the detector's `summary` and the tuber's `inspections`.

    The inspections of a still tuber show the same side, and are averaged. With `is_rotating`, they are fused.
    """
    length_mm = summary.length_mm
    width_mm = summary.width_mm
    solidity = 0.0
    probabilities: dict[str, float] = {}
    area_fractions: dict[str, float] = {}
    serious_defects: tuple[str, ...] = ()
    if model.inspector is None:
        probabilities = score_detections(summary, model.detector.spec.classes).to_probabilities()
    elif inspections:
        spec = model.inspector.spec
        if model.taught_head:
            scores = _score_with_head(
                summary, inspections, spec, model.taught_head, model.taught_defects, is_rotating=is_rotating
            )
        else:
            scores = score_inspections(summary, inspections, spec, is_rotating=is_rotating)
        probabilities = scores.to_probabilities()
        area_fractions = _average_area_fractions(inspections, spec)
        if model.taught_head:
            area_fractions = _drop_accepted_areas(area_fractions, probabilities, spec, model.taught_head)
        serious_defects = _find_serious_defects(inspections, area_fractions, spec, is_rotating=is_rotating)
        length_mm = fmean(inspection.length_mm for inspection in inspections)
        width_mm = (max if is_rotating else fmean)([inspection.width_mm for inspection in inspections])
        solidity = min(inspection.solidity for inspection in inspections)
    # Rounded here, so that the live verdict and the stored evidence have the same short values.
    return Evidence(
        observation_count=summary.observation_count,
        inspection_count=len(inspections),
        overlap_fraction=round(summary.overlap_fraction, 3),
        length_mm=round(length_mm, 2),
        width_mm=round(width_mm, 2),
        mesh_mm=round(estimate_mesh_mm(width_mm), 2),
        weight_g=round(estimate_weight_g(length_mm, width_mm), 2),
        solidity=round(solidity, 3),
        probabilities={name: round(probability, 5) for name, probability in probabilities.items()},
        area_fractions={name: round(fraction, 4) for name, fraction in area_fractions.items()},
        serious_defects=serious_defects,
    )


def compute_inspection_margins(
    summary: DetectionSummary, inspections: Sequence[Inspection], spec: InspectorSpec, *, is_rotating: bool
) -> Array:
    """Return the margin of each of `inspections`: the inspector's and the detector's, weighted by `spec`."""
    inspector_margins = np.array([inspection.output.defect_margin for inspection in inspections])
    detector_margins = np.array(
        [inspection.detector_margin if is_rotating else summary.mean_margin for inspection in inspections]
    )
    return (1 - spec.detector_weight) * inspector_margins + spec.detector_weight * detector_margins


def score_detections(
    summary: DetectionSummary, classes: Sequence[str], limits: FusionLimits = DETECTOR_LIMITS
) -> DefectScores:
    """Score a tuber for a model with no inspector. Each observation in `summary` is fused like an inspection."""
    margins = dict(zip(classes, map(compute_log_odds, summary.probabilities.tolist()), strict=True))
    del margins[NORMAL]
    overall_margin = float(fuse_margins(summary.mean_margin, summary.max_margin, summary.observation_count, limits))
    return DefectScores(overall_margin, margins, top_defect=max(margins, key=margins.__getitem__))


def score_inspections(
    summary: DetectionSummary,
    inspections: Sequence[Inspection],
    spec: InspectorSpec,
    *,
    is_rotating: bool,
    limits: FusionLimits = INSPECTOR_LIMITS,
) -> DefectScores:
    """Score a tuber from one or more `inspections`, for a model with no taught head."""
    inspection_margins = compute_inspection_margins(summary, inspections, spec, is_rotating=is_rotating)
    inspector_margins, defect_log_odds = _stack_defect_outputs(inspections, spec)
    # Neighbours in a pile raise the output of every defect.
    threshold = 0 if summary.overlap_fraction > PILE_OVERLAP_FRACTION else SINGLE_DEFECT_LOG_ODDS
    mean_margins = np.minimum(defect_log_odds - threshold, inspector_margins).mean(axis=0)
    peak_scores = compute_peak_scores(inspector_margins, defect_log_odds).max(axis=0)
    fused_count = len(inspections) if is_rotating else 1
    margins = fuse_margins(mean_margins, peak_scores, fused_count, limits)
    probabilities = np.array([inspection.output.probabilities for inspection in inspections])
    ranking = probabilities.max(axis=0) if is_rotating else probabilities.mean(axis=0)
    return DefectScores(
        overall_margin=float(fuse_margins(inspection_margins.mean(), peak_scores.max(), fused_count, limits)),
        margins=dict(zip(spec.defects, margins.tolist(), strict=True)),
        top_defect=spec.defects[int(ranking.argmax())],
    )


def _score_with_head(
    summary: DetectionSummary,
    inspections: Sequence[Inspection],
    spec: InspectorSpec,
    head: TaughtHead,
    taught_defects: Sequence[str],
    *,
    is_rotating: bool,
) -> DefectScores:
    """The thresholds of `head` were fitted to the peak margins of the site's rotating tubers, so no fusion applies."""
    pool_inspections = np.max if is_rotating else np.mean
    network_margins = compute_inspection_margins(summary, inspections, spec, is_rotating=is_rotating)
    inspection_margins, head_log_odds = head.score_inspections(
        InspectionFeatures.from_outputs([inspection.output for inspection in inspections], network_margins)
    )
    ranking = _merge_defects(
        (*spec.defects, *taught_defects), pool_inspections(1 / (1 + np.exp(-head_log_odds)), axis=0)
    )
    ranking = {UNNAMED: MIN_NAMED_PROBABILITY} | ranking
    head_log_odds[:, : len(spec.defects)] = _stack_defect_outputs(inspections, spec)[1] - head.defect_thresholds
    margins = _merge_defects((*spec.defects, *taught_defects), pool_inspections(head_log_odds, axis=0))
    return DefectScores(
        overall_margin=float(pool_inspections(inspection_margins)),
        margins={UNNAMED: compute_log_odds(MIN_NAMED_PROBABILITY)} | margins,
        top_defect=max(ranking, key=ranking.__getitem__),
    )


def _merge_defects(names: Sequence[str], scores: Array) -> dict[str, float]:
    """A taught defect may have the same name as one of the inspector's. Return the higher of their `scores`."""
    merged: dict[str, float] = {}
    for name, score in zip(names, scores.tolist(), strict=True):
        merged[name] = max(score, merged.get(name, score))
    return merged


def _stack_defect_outputs(inspections: Sequence[Inspection], spec: InspectorSpec) -> tuple[Array, Array]:
    """Return the inspector's margin, and the defect's log-odds, for each inspection (row) and defect (column)."""
    is_skin_defect = np.array([name in spec.mapped for name in spec.defects])
    margins = [
        np.where(is_skin_defect, inspection.skin_output.defect_margin, inspection.output.defect_margin)
        for inspection in inspections
    ]
    probabilities = [
        np.where(is_skin_defect, inspection.skin_output.probabilities, inspection.output.probabilities)
        for inspection in inspections
    ]
    return np.array(margins), compute_defect_log_odds(np.array(probabilities))


def _average_area_fractions(inspections: Sequence[Inspection], spec: InspectorSpec) -> dict[str, float]:
    mean_fractions = np.mean([inspection.skin_output.area_fractions for inspection in inspections], axis=0)
    return {
        name: fraction
        for name, fraction in zip(spec.mapped, mean_fractions.tolist(), strict=True)
        if fraction >= MIN_AREA_FRACTION
    }


def _drop_accepted_areas(
    area_fractions: dict[str, float], probabilities: dict[str, float], spec: InspectorSpec, head: TaughtHead
) -> dict[str, float]:
    """Drop the area of a defect that the good examples triggered (as netted skin does scab), unless it is probable."""
    accepted_defects = {
        name for name, threshold in zip(spec.defects, head.defect_thresholds, strict=True) if threshold > 0
    }
    return {
        name: fraction
        for name, fraction in area_fractions.items()
        if name not in accepted_defects or probabilities[name] > 0.5
    }


def _find_serious_defects(
    inspections: Sequence[Inspection], area_fractions: dict[str, float], spec: InspectorSpec, *, is_rotating: bool
) -> tuple[str, ...]:
    """A defect is serious if its area is over `spec.serious_above`: on average, or in an inspection that rejects."""
    peak_scores = compute_peak_scores(*_stack_defect_outputs(inspections, spec))
    is_decisive = fuse_margins(-np.inf, peak_scores, len(inspections), INSPECTOR_LIMITS) > 0
    serious_defects = []
    for name in filter(area_fractions.__contains__, spec.serious_above):
        fraction = area_fractions[name]
        if is_rotating and len(inspections) > 1:
            inspection_fractions = np.array(
                [inspection.skin_output.area_fractions[spec.mapped.index(name)] for inspection in inspections]
            )
            fraction = inspection_fractions[is_decisive[:, spec.defects.index(name)]].max(initial=fraction)
        if fraction > spec.serious_above[name]:
            serious_defects.append(name)
    return tuple(serious_defects)


def _compute_probability(margin: float) -> float:
    return 1 / (1 + math.exp(-margin))
