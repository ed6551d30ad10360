"""Select the minimum set of ejectors for a rejected tuber, and the range of belt positions for each shot."""

from collections.abc import Sequence

from spudsort.config.site import Ejector, Site
from spudsort.tracking.track import MAX_EXTRAPOLATION_S, Motion
from spudsort.valves.shot import BeltState, Shot, Valve
from spudsort.vision.detection_region import Observation

# The core is the central fraction of a tuber's box on each axis. An impulse outside the core only spins the tuber, and
# hits its neighbours.
CORE_FRACTION = 0.5
FALLBACK_CORE_FRACTION = 0.85
MIN_COVERED_FRACTION = 0.58  # of the core's width; 0.5 ejects the tuber, and the rest allows for an undersized box
ALONG_TOLERANCE_MM = 6.0
# The larger of these two applies, because the centre of a large tuber is measured less accurately.
ACROSS_TOLERANCE_MM = 2.0
ACROSS_TOLERANCE_FRACTION = 0.045
ROLL_SPEED_FACTORS = (0.45, 1.1)  # the min and max ratio of a tuber's future roll speed to the measured roll speed

Span = tuple[float, float]


def can_eject(ejectors: Sequence[Ejector], y_mm: float, across_mm: float) -> bool:
    """Whether `ejectors` cover at least half of the core of a tuber that is centred at `y_mm` and `across_mm` wide."""
    half_width_mm = CORE_FRACTION * across_mm / 2
    core_span = (y_mm - half_width_mm, y_mm + half_width_mm)
    return (
        _compute_union_length_mm([_intersect_spans(ejector.y_mm, core_span) for ejector in ejectors]) >= half_width_mm
    )


def plan_shots(
    motion: Motion,
    observation: Observation,
    belt: BeltState,
    site: Site,
    ejectors: Sequence[Ejector],
    tuber_id: int = 0,
) -> list[Shot]:
    """Return one shot for each of the fewest `ejectors` that eject the tuber with `motion` and `observation`.

    If `ejectors` do not cover the core, as at a dead valve, the core is widened to `FALLBACK_CORE_FRACTION`.
    """
    is_core_covered = can_eject(ejectors, motion.y_mm, observation.across_mm)
    half_width_mm = (CORE_FRACTION if is_core_covered else FALLBACK_CORE_FRACTION) * observation.across_mm / 2
    tolerance_mm = max(ACROSS_TOLERANCE_MM, ACROSS_TOLERANCE_FRACTION * observation.across_mm)
    speed_mm_s = max(belt.speed_mm_s + motion.along_mm_s, 0.1 * site.belt.speed_mm_s)

    def compute_roll_time_s(ejector: Ejector) -> float:
        roll_time_s = belt.at_s - motion.at_s + (ejector.x_mm - motion.predict_position_mm(belt)[0]) / speed_mm_s
        return min(max(roll_time_s, 0), MAX_EXTRAPOLATION_S)

    def predict_core_spans(ejector: Ejector) -> list[Span]:
        """Return the two extreme y spans that the core may have when it reaches `ejector`."""
        min_y_mm, max_y_mm = sorted(
            motion.y_mm + factor * motion.across_mm_s * compute_roll_time_s(ejector) for factor in ROLL_SPEED_FACTORS
        )
        centres_mm = (min_y_mm - tolerance_mm, max_y_mm + tolerance_mm)
        return [(centre_mm - half_width_mm, centre_mm + half_width_mm) for centre_mm in centres_mm]

    covered_spans = {
        ejector: [_intersect_spans(ejector.y_mm, core_span) for core_span in predict_core_spans(ejector)]
        for ejector in ejectors
    }
    shots = []
    for ejector in select_ejectors(covered_spans, 2 * half_width_mm):
        # The belt positions between which the tuber's centre may pass the ejector.
        min_position_mm, max_position_mm = sorted(
            ejector.x_mm - motion.belt_offset_mm - factor * motion.along_mm_s * compute_roll_time_s(ejector)
            for factor in ROLL_SPEED_FACTORS
        )
        mean_position_mm = (min_position_mm + max_position_mm) / 2
        core_length_mm = CORE_FRACTION * observation.along_mm
        flight_mm = ejector.x_mm - site.belt.compute_release_x_mm(ejector.x_mm)
        shots.append(
            Shot(
                valve=Valve(ejector.pin, ejector.open_ms / 1000, ejector.close_ms / 1000),
                start_mm=min_position_mm - core_length_mm / 2 - ALONG_TOLERANCE_MM,
                latest_mm=mean_position_mm - core_length_mm / 4,
                end_mm=max_position_mm + core_length_mm / 2 + ALONG_TOLERANCE_MM,
                launch_mm=mean_position_mm - flight_mm if flight_mm else None,
                tuber_id=tuber_id,
                drift_mm=motion.drift_mm,
            )
        )
    return shots


def select_ejectors(covered_spans: dict[Ejector, list[Span]], core_width_mm: float) -> list[Ejector]:
    """Select ejectors greedily until they cover `MIN_COVERED_FRACTION` of `core_width_mm` at each core position.

    `covered_spans` maps each ejector to the span that it covers at each possible position of the core.
    """
    selected: list[Ejector] = []
    candidates = [
        ejector for ejector, spans in covered_spans.items() if any(end_mm > start_mm for start_mm, end_mm in spans)
    ]

    def score_coverage(ejectors: Sequence[Ejector]) -> tuple[float, float]:
        """Return the covered length, capped at the target for each core position, and uncapped to break ties."""
        spans_by_position = zip(*(covered_spans[ejector] for ejector in ejectors), strict=True)
        lengths_mm = [_compute_union_length_mm(spans) for spans in spans_by_position]
        return sum(min(length_mm, MIN_COVERED_FRACTION * core_width_mm) for length_mm in lengths_mm), sum(lengths_mm)

    while candidates:
        best_ejector = max(candidates, key=lambda ejector: score_coverage([*selected, ejector]))
        if selected and score_coverage([*selected, best_ejector])[0] <= score_coverage(selected)[0] + 1e-9:
            break
        candidates.remove(best_ejector)
        selected.append(best_ejector)
    return selected


def _intersect_spans(span: Span, other_span: Span) -> Span:
    return max(span[0], other_span[0]), min(span[1], other_span[1])


def _compute_union_length_mm(spans: Sequence[Span]) -> float:
    total_mm = 0.0
    previous_end_mm = float("-inf")
    for start_mm, end_mm in sorted(spans):
        if end_mm > max(start_mm, previous_end_mm):
            total_mm = total_mm + end_mm - max(start_mm, previous_end_mm)
            previous_end_mm = end_mm
    return total_mm
