"""The `speed` step: measure the belt speed and the encoder's millimetres per count."""

from contextlib import nullcontext
from itertools import chain
from typing import Any

from spudsort.config.pin_validation import get_used_pins
from spudsort.config.site import MAX_MM_PER_COUNT
from spudsort.errors import InputError
from spudsort_calibration.backends.base import SceneRequest, limit_frames
from spudsort_calibration.measurement.belt_speed import measure_speed
from spudsort_calibration.measurement.exposure import MAX_BLUR_MM, compute_blur_mm
from spudsort_calibration.step_context import StepContext, StepResult

MEASUREMENT_DURATION_S = 3
TIMEOUT_S = 12
MAX_SPEED_VARIATION_FRACTION = 0.05


def run_step(context: StepContext) -> StepResult:
    return context.prompter.run_with_retry(lambda: _calibrate_speed(context), can_retry=not context.backend.is_recorded)


def _calibrate_speed(context: StepContext) -> StepResult:
    prompter = context.prompter
    backend = context.backend
    site = context.draft.partial_site
    pin = site.encoder.pin if site.encoder else None
    if not backend.is_recorded:
        pin = prompter.ask_optional_pin("encoder-pin", "Which pin is connected to the belt's encoder?", pin)
        if pin is not None and pin in get_used_pins(site.model_copy(update={"encoder": None})):
            raise InputError(f"Pin {pin} is already in use. Connect the encoder to a free pin.")
        prompter.wait_for_enter("Run the belt at its working speed, empty or loaded.")
    with nullcontext() if pin is None else backend.open_encoder(site.valves.chip, pin):
        frames = limit_frames(backend.capture_frames(site.camera, SceneRequest.BELT), TIMEOUT_S)
        first_frame = next(frames)
        camera = context.draft.load_camera_model(first_frame.image.shape[1::-1])
        measurement = measure_speed(chain([first_frame], frames), camera, site.belt.width_mm, MEASUREMENT_DURATION_S)
    speed_mm_s = measurement.speed_mm_s
    min_mm_s, max_mm_s = measurement.range_mm_s
    prompter.print_message(f"The belt runs at {speed_mm_s:.1f} mm/s, between {min_mm_s:.0f} and {max_mm_s:.0f}.")
    if max_mm_s - min_mm_s > MAX_SPEED_VARIATION_FRACTION * speed_mm_s:
        prompter.print_warning("The speed is unsteady. The sorter compensates, but check the belt's tension and drive.")
    if (blur_mm := compute_blur_mm(site.camera, speed_mm_s)) > 1.2 * MAX_BLUR_MM:
        prompter.print_warning(
            f"At that speed the blur is {blur_mm:.1f} mm. Afterwards run: spudsort-calibrate picture"
        )
    mm_per_count = measurement.mm_per_count and float(f"{measurement.mm_per_count:.5g}")
    changes: dict[str, Any] = {"belt": {"speed_mm_s": round(speed_mm_s)}}
    if pin is None:
        changes["encoder"] = None
    elif mm_per_count:
        prompter.print_message(f"The encoder's resolution is {mm_per_count:g} mm per count.")
        if mm_per_count > MAX_MM_PER_COUNT:
            raise InputError(f"The limit is {MAX_MM_PER_COUNT} mm per count. Fit a finer encoder, or use none.")
        changes["encoder"] = {"pin": pin, "mm_per_count": mm_per_count}
    elif not backend.is_recorded:
        raise InputError(f"No counts arrived on pin {pin}. Check the pin number, and the encoder's wheel and cable.")
    context.draft.update_values(**changes)
    return {
        "speed_mm_s": round(speed_mm_s, 1),
        "range_mm_s": [round(min_mm_s), round(max_mm_s)],
        "mm_per_count": mm_per_count,
    }
