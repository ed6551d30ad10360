"""The daemon's counters since startup, and its current status."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from spudsort.faults import Fault

STALL_TIMEOUT_S = 2.0


@dataclass(slots=True)
class RuntimeStats:
    """Written by the sorting thread and read by others. Each `Counter` has all its keys from the start."""

    tuber_counts: Counter[str]
    pulse_counts: Counter[int]
    reject_counts: Counter[str]  # by bank
    state: str = "starting"  # or sorting, paused, faulted
    is_paused: bool = False  # also while `state` is faulted
    faults: list[Fault] = field(default_factory=list)
    is_feed_permitted: bool = False
    updated_at_s: float = 0
    weight_g: float = 0
    dead_pins: frozenset[int] = frozenset()
    planned_ejection_count: int = 0
    late_count: int = 0
    unreached_count: int = 0
    discarded_count: int = 0
    uninspected_mm: float = 0
    estimated_uninspected_count: float = 0  # from the last measured tuber density
    frame_count: int = 0
    dropped_frame_count: int = 0
    lost_encoder_edge_count: int = 0
    speed_mm_s: float = 0
    load: float = 0  # processing time as a fraction of the frame interval
    temperature_c: float | None = None
    has_real_time_priority: bool = False
    max_lateness_s: float = 0


def get_status(stats: RuntimeStats) -> dict[str, Any]:
    """Return the JSON object of `/healthz` and `spudsort status`."""
    return {
        "state": "stalled" if time.monotonic() - stats.updated_at_s > STALL_TIMEOUT_S else stats.state,
        "paused": stats.is_paused,
        "faults": [
            {"name": fault.name, "detail": fault.detail, "remedy": fault.remedy, "effect": fault.effect.name.lower()}
            for fault in sorted(stats.faults, key=lambda fault: -fault.effect)
        ],
        "feed_permitted": stats.is_feed_permitted,
        "speed_mm_s": round(stats.speed_mm_s),
        "tubers": stats.tuber_counts.total(),
        "uninspected": stats.tuber_counts["uninspected"] + round(stats.estimated_uninspected_count),
    }
