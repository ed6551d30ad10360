"""Train a taught head, and measure its accuracy by cross-validation, on tubers that were held out of training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort.inference.taught_head import TaughtHead
from spudsort.records.hand_count_accuracy import RateEstimate, SortingAccuracy
from spudsort.teaching.duplicates import assign_tuber_ids
from spudsort.teaching.examples import GOOD_CLASS, REJECTS_CLASS, Example, ExampleSet
from spudsort.teaching.svm import TAIL_FRACTION, find_mislabelled, fit_taught_head
from spudsort.teaching.training_set import FOLD_COUNT, TrainingSet

MIN_TUBER_COUNT = 20  # of good tubers, and of all rejects together
MIN_NAMED_DEFECT_COUNT = 10  # of tubers in each reject class
DEFAULT_LOSS_PCT = 2.0
MIN_LOSS_PCT = 0.1
MAX_LOSS_PCT = 100 * TAIL_FRACTION
Z_95 = 1.96
Z_SIGNIFICANCE = 2.3  # standard errors by which the area under the ROC curve must exceed 0.5
SUSPECTED_MISLABEL_MARGIN = 1.0  # the log-odds by which an example is misclassified
SWAPPED_ERROR_SUM = 1.5  # the false-accept rate plus the false-reject rate; a random classifier gives 1
MODEL_UNCHANGED_MESSAGE = "The active model is unchanged."


@dataclass(frozen=True, slots=True)
class SuspectedMislabel:
    """An example whose cross-validated margin contradicts its class."""

    class_name: str
    example_number: int  # within its class, from 1
    example: Example

    def to_dict(self) -> dict[str, Any]:
        return {
            "crate": self.class_name,
            "number": self.example_number,
            "t_s": round(self.example.at_s, 2),
            "y_mm": round(self.example.y_mm),
        }


@dataclass(frozen=True, slots=True)
class TeachingResult:
    head: TaughtHead
    taught_defects: tuple[str, ...]
    example_counts: dict[str, int]  # by class name
    distinct_tuber_count: int  # duplicates count once
    loss_pct: float | None  # the target false-reject rate
    accuracy_before: SortingAccuracy  # of the active model
    accuracy_after: SortingAccuracy  # cross-validated
    is_improvement: bool
    suspected_mislabels: list[SuspectedMislabel]  # the largest absolute margin first

    def to_dict(self) -> dict[str, Any]:
        """Return the metrics that the manifest stores and `--json` prints."""
        return {
            "crates": self.example_counts,
            "distinct_tubers": self.distinct_tuber_count,
            "chosen_loss_pct": self.loss_pct,
            "before": _serialize_accuracy(self.accuracy_before),
            "after": _serialize_accuracy(self.accuracy_after),
            "better": self.is_improvement,
        }


def _serialize_accuracy(accuracy: SortingAccuracy) -> dict[str, Any]:
    return {"bad_removed": _serialize_rate(accuracy.bad_removed), "good_lost": _serialize_rate(accuracy.good_lost)}


def _serialize_rate(rate: RateEstimate | None) -> dict[str, float] | None:
    return None if rate is None else {"pct": rate.pct, "low_pct": rate.low_pct, "high_pct": rate.high_pct}


def validate_loss_pct(loss_pct: float | None) -> None:
    if loss_pct is not None and not MIN_LOSS_PCT <= loss_pct <= MAX_LOSS_PCT:
        raise InputError(
            f"The loss of good tubers is {loss_pct:g}%, and must be from {MIN_LOSS_PCT:g} to {MAX_LOSS_PCT:g}%."
        )


def train_and_cross_validate(
    example_sets: Sequence[ExampleSet], active_head: TaughtHead | None, loss_pct: float | None = None
) -> TeachingResult:
    """Fit a head to `example_sets`, and compare it with `active_head`, or with the untaught networks if that is None.

    `loss_pct` is the percentage of good tubers to reject. With None, both classes have equal weight, or
    `DEFAULT_LOSS_PCT` applies if there are only good examples. Raises InputError if the examples are too few, or if
    their classes are swapped or not separable.
    """
    validate_loss_pct(loss_pct)
    _validate_example_counts(example_sets)
    taught_defects = tuple(
        example_set.name for example_set in example_sets if example_set.name not in (GOOD_CLASS, REJECTS_CLASS)
    )
    candidates = [
        SuspectedMislabel(example_set.name, example_number, example)
        for example_set in example_sets
        for example_number, example in enumerate(example_set.examples, 1)
    ]
    examples = [candidate.example for candidate in candidates]
    class_names = [candidate.class_name for candidate in candidates]
    training_set = TrainingSet.from_examples(
        inspections=[example.inspections for example in examples],
        is_rotating=np.array([example.is_rotating for example in examples]),
        is_reject=np.array([class_name != GOOD_CLASS for class_name in class_names]),
        defect_labels=np.array([[class_name == name for name in taught_defects] for class_name in class_names], bool),
        tuber_ids=assign_tuber_ids([example.fingerprint for example in examples]),
    )
    _validate_distinct_tubers(training_set)
    if is_default_loss := loss_pct is None and not training_set.is_reject.any():
        loss_pct = DEFAULT_LOSS_PCT
    loss_fraction = None if loss_pct is None else loss_pct / 100

    if active_head:
        margins_before = training_set.pool_inspections(active_head.score_inspections(training_set.inspections)[0])
    else:
        margins_before = np.array([example.untaught_margin for example in examples])
    margins_after = np.zeros(len(examples))
    for is_held_out in training_set.iter_folds():
        test_set = training_set[is_held_out]
        fold_head = fit_taught_head(training_set[~is_held_out], loss_fraction)
        margins_after[is_held_out] = test_set.pool_inspections(fold_head.score_inspections(test_set.inspections)[0])
    if training_set.is_reject.any():
        _validate_separability(training_set, margins_after)
    is_suspected = find_mislabelled(training_set, margins_after, SUSPECTED_MISLABEL_MARGIN)
    suspected_indices = sorted(np.flatnonzero(is_suspected), key=lambda index: -abs(margins_after[index]))
    return TeachingResult(
        head=fit_taught_head(training_set, loss_fraction),
        taught_defects=taught_defects,
        example_counts={example_set.name: len(example_set.examples) for example_set in example_sets},
        distinct_tuber_count=len(set(training_set.tuber_ids)),
        loss_pct=loss_pct,
        accuracy_before=_measure_accuracy(training_set, margins_before),
        accuracy_after=_measure_accuracy(training_set, margins_after),
        is_improvement=_is_improvement(
            training_set, margins_before, margins_after, loss_fraction, is_default_loss=is_default_loss
        ),
        suspected_mislabels=[candidates[index] for index in suspected_indices],
    )


def _validate_example_counts(example_sets: Sequence[ExampleSet]) -> None:
    good_sets = [example_set for example_set in example_sets if example_set.name == GOOD_CLASS]
    reject_sets = [example_set for example_set in example_sets if example_set.name != GOOD_CLASS]
    requirements = [("the good crate", good_sets, MIN_TUBER_COUNT)]
    if reject_sets:
        requirements.append(("the rejects", reject_sets, MIN_TUBER_COUNT))
    for example_set in reject_sets:
        requirements.append((f"the crate of {example_set.name}", [example_set], MIN_NAMED_DEFECT_COUNT))
    for description, group, min_count in requirements:
        if (example_count := sum(len(example_set.examples) for example_set in group)) < min_count:
            skipped_count = sum(example_set.skipped_count for example_set in group)
            skipped_clause = f", excluding {skipped_count} that were piled or not inspected" if skipped_count else ""
            raise InputError(
                f"Too few tubers in {description}: {example_count}{skipped_clause}. The minimum is {min_count}, and 50 "
                f"are recommended. {MODEL_UNCHANGED_MESSAGE}"
            )


def _validate_distinct_tubers(training_set: TrainingSet) -> None:
    good_ids = set(training_set.tuber_ids[~training_set.is_reject])
    reject_ids = set(training_set.tuber_ids[training_set.is_reject])
    if 2 * len(good_ids & reject_ids) > min(len(good_ids), len(reject_ids)):
        raise InputError(
            "The crates cannot be distinguished: the same tubers are in both. Run two different crates. "
            f"{MODEL_UNCHANGED_MESSAGE}"
        )
    if (distinct_count := min(len(good_ids), len(reject_ids or good_ids))) < FOLD_COUNT:
        raise InputError(
            f"Too few tubers: one crate has only {distinct_count} distinct tubers, and the others are duplicates. "
            f"Use 50 different tubers. {MODEL_UNCHANGED_MESSAGE}"
        )


def _validate_separability(training_set: TrainingSet, margins: Array) -> None:
    """Raise InputError if the classes seem swapped, or if the cross-validated `margins` do not separate them."""
    network_margins = training_set.pool_inspections(training_set.inspections.defect_margins)
    if _compute_error_sum(training_set, network_margins > 0) > SWAPPED_ERROR_SUM:
        raise InputError(
            "The good crate has far more detected defects than the rejects. Check whether the crates were swapped. "
            f"{MODEL_UNCHANGED_MESSAGE}"
        )
    is_reject = training_set.is_reject
    good_weights = training_set.weights[~is_reject]
    reject_weights = training_set.weights[is_reject]
    good_count = good_weights.sum()
    reject_count = reject_weights.sum()
    # The area under the ROC curve is the probability that a reject outranks a good tuber, so it needs no threshold.
    pairwise_ranks = (np.sign(margins[is_reject, None] - margins[~is_reject]) + 1) / 2
    roc_auc = reject_weights @ pairwise_ranks @ good_weights / (good_count * reject_count)
    standard_error = math.sqrt((good_count + reject_count + 1) / (12 * good_count * reject_count))
    if roc_auc < 0.5 + min(max(Z_SIGNIFICANCE * standard_error, 0.15), 0.25):
        raise InputError(
            "The crates cannot be distinguished by their images. Remove the borderline tubers, and turn the defects "
            f"towards the camera. {MODEL_UNCHANGED_MESSAGE}"
        )


def _compute_rate(training_set: TrainingSet, class_mask: Array, is_ejected: Array) -> float:
    """Return the weighted fraction of the examples in `class_mask` for which `is_ejected` is true."""
    return float(np.average(is_ejected[class_mask], weights=training_set.weights[class_mask]))


def _compute_error_sum(training_set: TrainingSet, is_ejected: Array) -> float:
    """Return the false-reject rate plus the false-accept rate."""
    false_reject_rate = _compute_rate(training_set, ~training_set.is_reject, is_ejected)
    return false_reject_rate + 1 - _compute_rate(training_set, training_set.is_reject, is_ejected)


def _is_improvement(
    training_set: TrainingSet,
    margins_before: Array,
    margins_after: Array,
    loss_fraction: float | None,
    *,
    is_default_loss: bool,
) -> bool:
    # A threshold that is fitted to good tubers alone is imprecise. Unless the user set a loss, it replaces the active
    # threshold only if that one loses significantly more than DEFAULT_LOSS_PCT.
    if is_default_loss:
        good_lost = _measure_accuracy(training_set, margins_before).good_lost
        if good_lost and good_lost.low_pct <= DEFAULT_LOSS_PCT:
            return False
    if loss_fraction is not None:
        deviation_before, deviation_after = (
            abs(_compute_rate(training_set, ~training_set.is_reject, margins > 0) - loss_fraction)
            for margins in (margins_before, margins_after)
        )
        if deviation_after < deviation_before or not training_set.is_reject.any():
            return deviation_after < deviation_before
    error_sum_before = _compute_error_sum(training_set, margins_before > 0)
    return _compute_error_sum(training_set, margins_after > 0) < error_sum_before - 1e-9


def _measure_accuracy(training_set: TrainingSet, margins: Array) -> SortingAccuracy:
    return SortingAccuracy(
        bad_removed=_estimate_ejection_rate(training_set, training_set.is_reject, margins),
        good_lost=_estimate_ejection_rate(training_set, ~training_set.is_reject, margins),
    )


def _estimate_ejection_rate(training_set: TrainingSet, class_mask: Array, margins: Array) -> RateEstimate | None:
    """Return the rate of positive `margins` in `class_mask`, with its 95% Wilson interval. None for an empty class."""
    if not class_mask.any():
        return None
    rate = _compute_rate(training_set, class_mask, margins > 0)
    correction = Z_95**2 / float(training_set.weights[class_mask].sum())
    centre = rate + correction / 2
    half_width = math.sqrt(max(correction * rate * (1 - rate), 0) + correction**2 / 4)
    lower_bound = max(centre - half_width, 0) / (1 + correction)
    upper_bound = (centre + half_width) / (1 + correction)
    return RateEstimate(round(100 * rate, 1), round(100 * lower_bound, 1), round(100 * upper_bound, 1))
