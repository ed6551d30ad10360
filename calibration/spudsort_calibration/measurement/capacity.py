"""Estimate the maximum belt speed and throughput of this computer and layout, and the bottleneck of each."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from spudsort.config.site import Site
from spudsort.emulator.camera_renderer import CameraRenderer, generate_belt_loop_texture
from spudsort.emulator.object_factory import SyntheticObject, make_synthetic_object
from spudsort.emulator.raycast import make_rotation_matrix
from spudsort.emulator.scenarios import Scenario
from spudsort.errors import InputError
from spudsort.geometry.visible_range import TYPICAL_LENGTH_MM, compute_lead_time_s
from spudsort.inference.model import load_model
from spudsort.replay_runner import ReplayRunner
from spudsort.sorting.shot_planner import ALONG_TOLERANCE_MM, CORE_FRACTION
from spudsort.sorting.sorter import Sorter
from spudsort_calibration.measurement.exposure import MAX_BLUR_MM

USABLE_CPU_FRACTION = 0.8  # of one core; the daemon reduces its detection passes at 0.9
DETECTIONS_PER_TUBER = 2
BELT_MM2_PER_TUBER = 12_000  # at a higher density, more than a quarter of the tubers touch
NOMINAL_LOAD_FRACTION = 0.5  # of that density; the speed limit must leave CPU time for this load
REJECT_FRACTION = 0.2
VALVES_PER_REJECT = 1.6
BENCHMARK_TRAVEL_PER_FRAME_MM = 70
BENCHMARK_ROW_PITCH_MM = 120
BENCHMARK_ROW_COUNT = 3
BENCHMARK_COLUMN_COUNT = 5
EMPTY_FRAME_COUNT = 7
LOADED_FRAME_COUNT = 14  # enough for the last row to cross the detection region
MAX_SPEED_MM_S = 6000
READOUT_MS = 15  # assumed time from mid-exposure until the frame is in memory


@dataclass(frozen=True, slots=True)
class ProcessingCosts:
    """Single-threaded CPU time per frame, per detection pass and per tuber."""

    frame_s: float
    detection_s: float
    tuber_s: float
    max_frame_s: float
    detection_range_mm: tuple[float, float]


@dataclass(frozen=True, slots=True)
class CapacityLimit:
    """One upper bound on the belt speed or the throughput. `cause` is also a key and a value in `--json` output."""

    value: float
    cause: str
    remedy: str


def measure_processing_costs(site: Site) -> ProcessingCosts:
    """Time the sorter on synthetic frames from the camera of `site`: first of an empty belt, then of a loaded one."""
    rng = np.random.default_rng(0)
    fps = site.camera.fps
    benchmark_belt = site.belt.model_copy(update={"speed_mm_s": BENCHMARK_TRAVEL_PER_FRAME_MM * fps})
    benchmark_site = site.model_copy(update={"belt": benchmark_belt})
    model = load_model(site.models)
    cv2.setNumThreads(1)  # as in the service
    sorter = Sorter(site, model)
    region = sorter.region
    size_px = site.camera.size_px or sorter.camera.estimate_image_size_px()
    belt_texture = generate_belt_loop_texture(Scenario(), rng)
    renderer = CameraRenderer(site.geometry, size_px, belt_texture, has_rollers=site.belt.rollers is not None, rng=rng)
    positions_mm = [
        (region.start_mm + row * BENCHMARK_ROW_PITCH_MM, (column + 0.5) * site.belt.width_mm / BENCHMARK_COLUMN_COUNT)
        for row in range(-BENCHMARK_ROW_COUNT, 0)
        for column in range(BENCHMARK_COLUMN_COUNT)
    ]

    def time_frames(tubers: Sequence[SyntheticObject]) -> tuple[list[float], list[bool], int]:
        """Return each frame's CPU time, whether each frame ran detection, and the number of graded tubers."""
        runner = ReplayRunner(benchmark_site, model)
        cpu_times_s = []
        detection_flags = []
        for frame_index in range(LOADED_FRAME_COUNT if tubers else EMPTY_FRAME_COUNT):
            travel_mm = frame_index * BENCHMARK_TRAVEL_PER_FRAME_MM
            posed_objects = [
                (tuber, make_rotation_matrix((0, 0, 1), y_mm), np.array([x_mm + travel_mm, y_mm, tuber.size_mm[2] / 2]))
                for tuber, (x_mm, y_mm) in zip(tubers, positions_mm, strict=False)
            ]
            frame = renderer.render_frame(travel_mm, 0, posed_objects)
            previous_detection_count = runner.detection_count
            started_s = time.process_time()
            runner.process_frame(frame, frame_index / fps)
            cpu_times_s.append(time.process_time() - started_s)
            detection_flags.append(runner.detection_count > previous_detection_count)
        return cpu_times_s[1:], detection_flags[1:], len(runner.tubers)  # the first frame warms the caches

    empty_times_s, empty_flags, _ = time_frames([])
    detection_frame_s = float(np.median(np.compress(empty_flags, empty_times_s)))
    frame_s = 0 if all(empty_flags) else float(np.median(np.compress(np.logical_not(empty_flags), empty_times_s)))
    kinds = ("sound", "sound", "sound", "sound", "cut", "sound")
    synthetic_tubers = [make_synthetic_object(kind, 65, rng) for kind in kinds] * len(positions_mm)
    loaded_times_s, loaded_flags, tuber_count = time_frames(synthetic_tubers)
    if not tuber_count:
        raise InputError("The model detected none of the synthetic tubers, so it cannot be timed. Check `models`.")
    baseline_s = sum(detection_frame_s if ran_detection else frame_s for ran_detection in loaded_flags)
    return ProcessingCosts(
        frame_s=frame_s,
        detection_s=detection_frame_s - frame_s,
        tuber_s=max(sum(loaded_times_s) - baseline_s, 0) / tuber_count,
        max_frame_s=max(loaded_times_s),
        detection_range_mm=(region.start_mm, region.end_mm),
    )


def estimate_latency_ms(costs: ProcessingCosts) -> int:
    """Return the worst-case time from exposure to decision, rounded up to 10 ms."""
    return 10 * math.ceil((READOUT_MS + 1000 * costs.max_frame_s) / 10)


def compute_speed_limits(site: Site, costs: ProcessingCosts) -> list[CapacityLimit]:
    """Return the limits on the belt speed in mm/s, in ascending order."""
    fps = site.camera.fps
    start_mm, _ = costs.detection_range_mm
    excess_latency_s = max(estimate_latency_ms(costs) - site.camera.latency_ms, 0) / 1000
    distance_limit_mm_s = min(
        (ejector.x_mm - start_mm - 1.5 * TYPICAL_LENGTH_MM)
        / (compute_lead_time_s(site, ejector.open_ms) + excess_latency_s)
        for ejector in site.ejectors
    )
    close_s = max(*(ejector.close_ms for ejector in site.ejectors), 1) / 1000
    free_cpu_fraction = USABLE_CPU_FRACTION - fps * costs.frame_s
    tubers_per_mm = NOMINAL_LOAD_FRACTION * site.belt.width_mm / BELT_MM2_PER_TUBER
    spacing_mm = _compute_detection_spacing_mm(costs)
    cpu_s_per_mm = costs.detection_s / spacing_mm + costs.tuber_s * tubers_per_mm
    blur_limit_mm_s = MAX_BLUR_MM * 1e6 / site.camera.exposure_us
    limits = [
        CapacityLimit(blur_limit_mm_s, "blur", "add light, and run the picture step for that speed"),
        CapacityLimit(fps * spacing_mm, "the frame rate", "raise camera.fps, or widen the field of view"),
        CapacityLimit(distance_limit_mm_s, "the distance to the ejectors", "move the ejectors downstream"),
        CapacityLimit(TYPICAL_LENGTH_MM / close_s, "the valves' closing time", "fit faster valves"),
        CapacityLimit(free_cpu_fraction / cpu_s_per_mm, "the computer", "use a faster computer or model"),
        CapacityLimit(MAX_SPEED_MM_S, "what site.yaml allows", "no change is needed"),
    ]
    return _clamp_and_sort_limits(limits)


def compute_throughput_limits(site: Site, costs: ProcessingCosts, speed_mm_s: float) -> list[CapacityLimit]:
    """Return the limits on the throughput at `speed_mm_s` in tubers per second, in ascending order."""
    detections_per_s = min(speed_mm_s / _compute_detection_spacing_mm(costs), site.camera.fps)
    free_cpu_fraction = USABLE_CPU_FRACTION - site.camera.fps * costs.frame_s - detections_per_s * costs.detection_s
    open_s = (CORE_FRACTION * TYPICAL_LENGTH_MM + 2 * ALONG_TOLERANCE_MM) / max(speed_mm_s, 1)
    pulse_s = max(max(open_s - ejector.close_ms / 1000, 0) + ejector.open_ms / 1000 for ejector in site.ejectors)
    banks = [ejector.bank for ejector in site.ejectors]
    lane_count = min(banks.count(bank) for bank in set(banks))
    rejects_per_s = lane_count * site.valves.limits.max_duty_cycle / (pulse_s * VALVES_PER_REJECT)
    density_limit_per_s = speed_mm_s * site.belt.width_mm / BELT_MM2_PER_TUBER
    limits = [
        CapacityLimit(density_limit_per_s, "room on the belt", "run the belt faster, up to the speed limit"),
        CapacityLimit(free_cpu_fraction / max(costs.tuber_s, 1e-5), "the computer", "use a faster computer or model"),
        CapacityLimit(rejects_per_s / REJECT_FRACTION, "the valves' duty", "fit more valves, or higher-duty valves"),
    ]
    return _clamp_and_sort_limits(limits)


def find_max_throughput(site: Site, costs: ProcessingCosts, max_speed_mm_s: float) -> tuple[float, CapacityLimit]:
    """Return the speed up to `max_speed_mm_s` that maximizes the throughput, and the throughput limit at that speed.

    The best speed can be below `max_speed_mm_s`, because detection passes compete with tubers for CPU time.
    """
    speeds_mm_s = np.linspace(0, max_speed_mm_s, 101).tolist()
    limits = [compute_throughput_limits(site, costs, speed_mm_s)[0] for speed_mm_s in speeds_mm_s]
    best_index = max(range(len(limits)), key=lambda index: limits[index].value)
    # The bottleneck is the limit that applies at a slightly higher speed.
    bottleneck = limits[min(best_index + 1, len(limits) - 1)]
    return speeds_mm_s[best_index], replace(bottleneck, value=limits[best_index].value)


def _compute_detection_spacing_mm(costs: ProcessingCosts) -> float:
    start_mm, end_mm = costs.detection_range_mm
    return (end_mm - start_mm - TYPICAL_LENGTH_MM) / DETECTIONS_PER_TUBER


def _clamp_and_sort_limits(limits: list[CapacityLimit]) -> list[CapacityLimit]:
    return sorted((replace(limit, value=max(limit.value, 0)) for limit in limits), key=lambda limit: limit.value)
