"""The `verdict` step: report the maximum belt speed and throughput of this computer and layout."""

from contextlib import suppress

from spudsort.config.site import MAX_LATENCY_MS
from spudsort.errors import InputError
from spudsort_calibration.measurement.capacity import (
    compute_speed_limits,
    compute_throughput_limits,
    estimate_latency_ms,
    find_max_throughput,
    measure_processing_costs,
)
from spudsort_calibration.step_context import StepContext, StepResult


def run_step(context: StepContext) -> StepResult:
    prompter = context.prompter
    site = context.draft.load_site(check_wiring=False)
    costs = measure_processing_costs(site)
    current_speed_mm_s = site.belt.speed_mm_s
    speed_limits = compute_speed_limits(site, costs)
    max_speed, next_speed_limit = speed_limits[:2]
    current_throughput = compute_throughput_limits(site, costs, current_speed_mm_s)[0]
    best_speed_mm_s, max_throughput = find_max_throughput(site, costs, max_speed.value)
    prompter.print_message(
        f"CPU time on synthetic tubers: {1000 * costs.detection_s:.1f} ms per detection pass, "
        f"{1000 * costs.tuber_s:.1f} ms per tuber."
    )
    prompter.print_message(
        f"The maximum belt speed is {max_speed.value / 1000:.2f} m/s. The limit is {max_speed.cause}.", "bold"
    )
    prompter.print_message(
        f"For a higher speed, {max_speed.remedy}. "
        f"The next limit is {next_speed_limit.cause}, at {next_speed_limit.value / 1000:.2f} m/s."
    )
    prompter.print_message(
        f"The maximum throughput is {max_throughput.value:.0f} tubers/s, at {best_speed_mm_s / 1000:.2f} m/s. "
        f"The limit is {max_throughput.cause}.",
        "bold",
    )
    if current_speed_mm_s > max_speed.value:
        prompter.print_warning(f"The belt runs at {current_speed_mm_s / 1000:.2f} m/s, which is too fast. Slow it.")
    else:
        prompter.print_message(
            f"At the current {current_speed_mm_s / 1000:.2f} m/s, the maximum is {current_throughput.value:.0f} "
            f"tubers/s. For more, {current_throughput.remedy}."
        )
    if (latency_ms := min(estimate_latency_ms(costs), MAX_LATENCY_MS)) > site.camera.latency_ms:
        # Validation fails only if the belt is too fast for this latency, which was reported above.
        with suppress(InputError), context.draft.update_or_roll_back(camera={"latency_ms": latency_ms}):
            context.draft.load_site(check_wiring=False)
    costs_s = {"frame": costs.frame_s, "look": costs.detection_s, "tuber": costs.tuber_s}
    return {
        "speed_mm_s": round(max_speed.value),
        "speed_limit": max_speed.cause,
        "tubers_per_s": round(max_throughput.value),
        "tubers_at_mm_s": round(best_speed_mm_s),
        "tubers_limit": max_throughput.cause,
        "tubers_per_s_now": round(current_throughput.value) if current_speed_mm_s <= max_speed.value else 0,
        "speed_limits_mm_s": {limit.cause: round(limit.value) for limit in speed_limits},
        "costs_ms": {key: round(1000 * cost_s, 2) for key, cost_s in costs_s.items()},
    }
