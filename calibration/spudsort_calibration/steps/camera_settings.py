"""The `picture` step: set the exposure, white balance, flat-field correction and focus."""

from itertools import islice

from rich.live import Live

from spudsort.cameras.base import Frame
from spudsort.config.site import CameraConfig
from spudsort.errors import InputError
from spudsort_calibration.backends.base import SceneRequest
from spudsort_calibration.measurement.exposure import (
    SATURATION_LEVEL,
    TARGET_LEVEL_BY_PAPER,
    compute_blur_mm,
    tune_exposure,
)
from spudsort_calibration.measurement.lighting import (
    FlickerMeasurement,
    LightingMeasurement,
    compute_cell_means,
    compute_focus_score,
    compute_peak_level,
    crop_centre,
    measure_flicker,
    measure_lighting,
)
from spudsort_calibration.prompter import Prompter
from spudsort_calibration.step_context import StepContext, StepResult

LEVEL_FRAME_COUNT = 3
FLICKER_FRAME_COUNT = 20
MIN_FLICKER_FRAME_COUNT = 10
FLICKER_FPS_RATIO = 0.9  # of camera.fps; at 25 or 30 fps, mains flicker can alias to a constant level
MAX_FLICKER_PCT = 2
MAX_NONUNIFORMITY_PCT = 30
FOCUS_INTERVAL_S = 0.2


def run_step(context: StepContext) -> StepResult:
    prompter = context.prompter
    is_live = not context.backend.is_recorded
    settings = context.draft.partial_site.camera
    if is_live and settings.source == "picamera2":  # some Pi cameras have a focus motor instead of a focus ring
        default_mm = round(1000 / max(settings.focus_dioptres, 0.1))
        question = "About how far is the lens from the belt?"
        height_mm = prompter.ask_number("lens-height", question, (150, 10_000), default_mm)
        context.draft.update_values(camera={"focus_dioptres": round(1000 / height_mm, 2)})
    result = prompter.run_with_retry(lambda: _calibrate_exposure(context), can_retry=is_live)
    return result | {"focus": round(_adjust_focus(context))} if is_live else result


def _calibrate_exposure(context: StepContext) -> StepResult:
    prompter = context.prompter
    site = context.draft.partial_site
    settings = site.camera
    speed_mm_s = site.belt.speed_mm_s

    def capture_paper_frames(trial_settings: CameraConfig, frame_count: int) -> list[Frame]:
        return list(islice(context.backend.capture_frames(trial_settings, SceneRequest.PAPER), frame_count))

    if not context.backend.is_recorded:
        prompter.print_message("Stop the belt. Cover it with plain paper under the camera, and close the hood.")
        paper_colour = prompter.ask_choice("paper", "What colour is the paper?", ("white", "grey"), "white")
        settings, _ = tune_exposure(
            lambda trial_settings: compute_cell_means(capture_paper_frames(trial_settings, LEVEL_FRAME_COUNT)),
            settings,
            speed_mm_s,
            TARGET_LEVEL_BY_PAPER[paper_colour],
        )
    flicker_settings = settings.model_copy(update={"fps": FLICKER_FPS_RATIO * settings.fps})
    frames = capture_paper_frames(flicker_settings, FLICKER_FRAME_COUNT)
    cells = compute_cell_means(frames)
    context.preview.show_image("paper", frames[0].image)
    if compute_peak_level(cells) >= SATURATION_LEVEL:
        raise InputError("The paper is overexposed, so the lighting cannot be measured. Reduce the exposure.")
    lighting = measure_lighting(cells)
    flicker = measure_flicker(frames) if len(frames) >= MIN_FLICKER_FRAME_COUNT else None
    blur_mm = compute_blur_mm(settings, speed_mm_s)
    prompter.print_message(
        f"The exposure is {settings.exposure_us} µs at a gain of {settings.gain:g}: {blur_mm:.1f} mm of blur."
    )
    _check_lighting(prompter, lighting, flicker)
    white_balance_key = "white_balance_k" if settings.source == "v4l2" else "colour_gains"
    calibrated_keys = {"exposure_us", "gain", white_balance_key, "correction"}
    settings = settings.model_copy(update={"correction": lighting.correction})
    context.draft.update_values(camera=settings.model_dump(include=calibrated_keys))
    return {
        "exposure_us": settings.exposure_us,
        "gain": settings.gain,
        "blur_mm": round(blur_mm, 2),
        "uneven_pct": round(lighting.nonuniformity_pct, 1),
        "flicker_pct": round(flicker.depth_pct, 1) if flicker else None,
        "mains_hz": flicker.mains_hz if flicker and flicker.depth_pct > MAX_FLICKER_PCT else None,
    }


def _check_lighting(prompter: Prompter, lighting: LightingMeasurement, flicker: FlickerMeasurement | None) -> None:
    warnings = []
    prompter.print_message(
        f"The dimmest area is {lighting.nonuniformity_pct:.0f}% darker than the brightest. The sorter corrects that."
    )
    if lighting.nonuniformity_pct > MAX_NONUNIFORMITY_PCT:
        warnings.append("The light is so uneven that the dim area will be noisy. Aim a lamp at that area.")
    if flicker and flicker.depth_pct > MAX_FLICKER_PCT:
        cause = f"with the {flicker.mains_hz} Hz mains" if flicker.mains_hz else "possibly from a dimmer or daylight"
        warnings.append(f"The light flickers by {flicker.depth_pct:.0f}%, {cause}. Run the lamps on smooth DC.")
    elif flicker:
        prompter.print_message("The light is steady.")
    if warnings:
        prompter.print_warning(" ".join(warnings))
        if not prompter.ask_yes_no("accept-light", "Grading will be less accurate. Continue anyway?", default=False):
            raise InputError("Correct the lighting first.")


def _adjust_focus(context: StepContext) -> float:
    """Display the focus score while the technician turns the focus ring, and return the final score."""
    prompter = context.prompter
    prompter.wait_for_enter("Remove the paper, and place the printed sheet in the centre of the image.")
    frames = context.backend.capture_frames(context.draft.partial_site.camera, SceneRequest.FOCUS)
    image = next(frames).image
    score = best_score = compute_focus_score(image)
    if prompter.is_interactive:
        prompter.print_message("Turn the focus ring to the highest score, and lock it. Then press Enter.", "bold")
        with Live(console=prompter.console, transient=True, auto_refresh=False) as status_line:
            while not prompter.poll_enter_key(FOCUS_INTERVAL_S):
                image = next(frames).image
                score = compute_focus_score(image)
                best_score = max(best_score, score)
                score_bar = "█" * round(score / 2)
                status_line.update(f"Focus {score:3.0f}, best {best_score:3.0f}  {score_bar}", refresh=True)
    prompter.print_message(f"The focus score is {score:.0f}, and the best was {best_score:.0f}.")
    context.preview.show_image("focus", crop_centre(image))
    return score
