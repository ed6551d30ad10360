"""Export the daemon's `RuntimeStats` as Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from spudsort.daemon.runtime_stats import RuntimeStats, get_status
from spudsort.faults import FAULT_DEFINITIONS


def build_metrics_registry(stats: RuntimeStats) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_RuntimeStatsCollector(stats))
    ProcessCollector(registry=registry)
    return registry


class _RuntimeStatsCollector(Collector):
    def __init__(self, stats: RuntimeStats) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        stats = self._stats
        for name, help_text, label, counts in (
            ("tubers", "Tubers graded", "grade", stats.tuber_counts.items()),
            ("pulses", "Valve pulses", "pin", stats.pulse_counts.items()),
            ("rejects", "Tubers that the recipe rejected", "bank", stats.reject_counts.items()),
        ):
            family = CounterMetricFamily(f"spudsort_{name}", help_text, labels=[label])
            for key, count in counts:
                family.add_metric([str(key)], count)
            yield family
        for name, help_text, total in (
            ("ejections_planned", "Tubers for which shots were sent to the valves", stats.planned_ejection_count),
            ("late_tubers", "Rejects missed because a shot was late or its valve was too hot", stats.late_count),
            ("unreached_tubers", "Rejects out of reach of every enabled valve", stats.unreached_count),
            ("weight_grams", "Estimated weight of the graded tubers", stats.weight_g),
            ("discarded_tubers", "Rejects whose pending shots a pause or fault discarded", stats.discarded_count),
            ("unseen_belt_meters", "Belt travel not covered by any detection pass", stats.uninspected_mm / 1000),
            ("unseen_tubers", "Estimated tubers on belt with no detection pass", stats.estimated_uninspected_count),
            ("frames", "Frames processed", stats.frame_count),
            ("dropped_frames", "Frames lost or skipped", stats.dropped_frame_count),
            (
                "lost_encoder_edges",
                "Encoder edges that the kernel counted but dropped from its buffer",
                stats.lost_encoder_edge_count,
            ),
        ):
            yield CounterMetricFamily(f"spudsort_{name}", help_text, total)
        for name, help_text, value in (
            ("sorting", "1 while sorting", get_status(stats)["state"] == "sorting"),
            ("paused", "1 while paused by the operator", stats.is_paused),
            ("dead_valves", "Valves that the operator has marked as dead", len(stats.dead_pins)),
            ("feed_permitted", "1 while the line may feed", stats.is_feed_permitted),
            ("belt_speed_meters_per_second", "Measured speed, negative in reverse", stats.speed_mm_s / 1000),
            ("load_ratio", "Fraction of time spent processing frames", stats.load),
            ("temperature_celsius", "Temperature of the hottest thermal zone", stats.temperature_c),
            ("valves_real_time", "1 if the valve process has real-time priority", stats.has_real_time_priority),
            ("worst_edge_lateness_seconds", "Maximum lateness of a valve edge since startup", stats.max_lateness_s),
        ):
            if value is not None:
                yield GaugeMetricFamily(f"spudsort_{name}", help_text, value)
        fault_family = GaugeMetricFamily("spudsort_fault", "1 while the fault is active", labels=["name"])
        active_faults = stats.faults
        for name in FAULT_DEFINITIONS:
            fault_family.add_metric([name], any(fault.name == name for fault in active_faults))
        yield fault_family
