"""Estimate the rates of bad tubers removed and good tubers lost, from a hand count of each outlet."""

import random
from collections.abc import Mapping
from dataclasses import dataclass

from spudsort.labels import KEPT
from spudsort.records.value_types import HandCount

POSTERIOR_SAMPLE_COUNT = 1000


@dataclass(frozen=True, slots=True)
class RateEstimate:
    """A percentage with its 95% interval. The field names are also keys in JSON output."""

    pct: float
    low_pct: float
    high_pct: float


@dataclass(frozen=True, slots=True)
class SortingAccuracy:
    """The ejection rates of bad and of good tubers. The field names are also keys in JSON output."""

    bad_removed: RateEstimate | None  # None if no bad tuber was counted
    good_lost: RateEstimate | None  # None if no good tuber was counted


def estimate_accuracy(outlet_totals: Mapping[str, int], hand_counts: Mapping[str, HandCount]) -> SortingAccuracy | None:
    """Extrapolate `hand_counts` to `outlet_totals`, the number of tubers that went to each outlet.

    Returns None until every outlet that received tubers has a hand count. Each count is scaled to its own outlet, so
    the sample sizes need not be proportional to the totals.
    """
    counts_by_outlet = {
        outlet: hand_counts.get(outlet, HandCount(0, 0))
        for outlet, tuber_count in outlet_totals.items()
        if tuber_count or outlet in hand_counts
    }
    counts = counts_by_outlet.values()
    if not counts or not all(count.good_count + count.bad_count for count in counts):
        return None

    def compute_rates_pct(bad_fractions: list[float]) -> tuple[float, float]:
        bad_totals = {}
        good_totals = {}
        for (outlet, count), bad_fraction in zip(counts_by_outlet.items(), bad_fractions, strict=True):
            unsampled_count = max(outlet_totals[outlet] - count.good_count - count.bad_count, 0)
            bad_totals[outlet] = count.bad_count + unsampled_count * bad_fraction
            good_totals[outlet] = count.good_count + unsampled_count * (1 - bad_fraction)
        return _compute_ejected_pct(bad_totals), _compute_ejected_pct(good_totals)

    rng = random.Random(0)
    point_estimates = compute_rates_pct([count.bad_count / (count.good_count + count.bad_count) for count in counts])
    # Sample each outlet's fraction of bad tubers from its posterior under the Jeffreys prior.
    posterior_samples = [
        compute_rates_pct([rng.betavariate(count.bad_count + 0.5, count.good_count + 0.5) for count in counts])
        for _ in range(POSTERIOR_SAMPLE_COUNT)
    ]
    bad_removed, good_lost = (
        _build_rate_estimate(estimate_pct, sorted(samples_pct))
        for estimate_pct, *samples_pct in zip(point_estimates, *posterior_samples, strict=True)
    )
    return SortingAccuracy(
        bad_removed=bad_removed if any(count.bad_count for count in counts) else None,
        good_lost=good_lost if any(count.good_count for count in counts) else None,
    )


def _compute_ejected_pct(outlet_totals: dict[str, float]) -> float:
    total_count = sum(outlet_totals.values())
    return 100 * (1 - outlet_totals.get(KEPT, 0) / total_count) if total_count else 0


def _build_rate_estimate(estimate_pct: float, sorted_samples_pct: list[float]) -> RateEstimate:
    tail_count = POSTERIOR_SAMPLE_COUNT // 40  # 2.5%
    return RateEstimate(
        pct=round(estimate_pct, 1),
        low_pct=round(min(sorted_samples_pct[tail_count], estimate_pct), 1),
        high_pct=round(max(sorted_samples_pct[-tail_count - 1], estimate_pct), 1),
    )
