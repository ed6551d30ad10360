"""Run the commissioning steps, and save their results."""

import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import typer

from spudsort.errors import InputError
from spudsort.files import translate_write_errors
from spudsort.state_directory import DEFAULT_STATE_DIRECTORY
from spudsort_calibration import SERVICE_SITE_PATH, input_parsers, systemd_service
from spudsort_calibration.backends.base import Backend
from spudsort_calibration.backends.recorded import RecordedBackend
from spudsort_calibration.draft_workflow import offer_to_save, open_draft
from spudsort_calibration.image_preview import ImagePreview
from spudsort_calibration.prompter import Prompter
from spudsort_calibration.site_draft import SiteDraft
from spudsort_calibration.step_context import StepContext, StepResult
from spudsort_calibration.steps import (
    OPTIONAL_STEPS,
    belt_speed,
    camera_settings,
    capacity,
    ejectors,
    geometry,
    hardware_setup,
    lens,
    web_access,
)
from spudsort_calibration.summary import format_run_command
from spudsort_calibration.wizard_options import WizardOptions

DEFAULT_PREVIEW_DIRECTORY = Path("spudsort-pictures")
INTERRUPTED_EXIT_CODE = 130
STEP_MODULES = {
    "machine": hardware_setup,
    "picture": camera_settings,
    "lens": lens,
    "geometry": geometry,
    "speed": belt_speed,
    "ejectors": ejectors,
    "page": web_access,
    "verdict": capacity,
}


def run_wizard(options: WizardOptions, step_name: str | None = None) -> StepResult:
    """Run the step `step_name`, or all pending steps if it is None. Return the `--json` output."""
    prompter = Prompter(options.answers, assume_yes=options.assume_yes, as_json=options.as_json)
    if options.simulate and options.has_recorded_input:
        raise InputError("--practice cannot be combined with photos or --video.")
    if step_name == "lens" and options.has_recorded_input and options.site_path is None:
        with TemporaryDirectory() as directory:  # without --site, images from any camera are measured but not saved
            temporary_draft = SiteDraft(Path(directory, "site.yaml"), ())
            backend = RecordedBackend(options.photo_paths, options.video_path)
            return _run_step(step_name, _create_context(options, prompter, backend, temporary_draft))
    draft = open_draft(options, prompter, step_name)
    if options.simulate and step_name == "page":
        with translate_write_errors(draft.site_path):
            draft.site_path.parent.mkdir(exist_ok=True)  # the simulation's state directory, which stores the password
    uses_hardware = not (options.simulate or options.has_recorded_input or step_name in OPTIONAL_STEPS)
    was_running = uses_hardware and systemd_service.is_running()
    with _handle_interrupts(draft):
        with ExitStack() as exit_stack:
            if uses_hardware:
                exit_stack.enter_context(systemd_service.acquire_hardware(prompter))
            context = _create_context(options, prompter, _create_backend(options, exit_stack), draft)
            result = _run_step(step_name, context) if step_name else _run_pending_steps(context)
            is_saved = offer_to_save(prompter, draft)
        is_full_run = step_name is None
        configures_service = (
            (is_saved or (is_full_run and draft.site_path.exists()))
            and not options.simulate
            and draft.site_path.resolve() == SERVICE_SITE_PATH
        )
        if was_running and draft.pending_steps:
            prompter.print_warning("The sorter remains stopped until the remaining steps are done.")
        elif was_running or (
            configures_service and systemd_service.get_active_state() and (is_full_run or systemd_service.is_running())
        ):
            systemd_service.offer_to_start(prompter)
        elif draft.site_path.exists() and not draft.pending_steps and (is_saved or is_full_run):
            _print_next_command(prompter, options, draft)
    return result | {"saved": is_saved, "to_do": draft.pending_steps}


def _print_next_command(prompter: Prompter, options: WizardOptions, draft: SiteDraft) -> None:
    if draft.site_path.resolve() == SERVICE_SITE_PATH and systemd_service.get_active_state():
        command = f"sudo systemctl start {systemd_service.UNIT_NAME}"
    else:
        state_directory = options.state_directory or (draft.site_path.parent if options.simulate else None)
        command = format_run_command(draft.site_path, state_directory)
    prompter.print_message(f"Next, start the sorter: {command}")


def _create_backend(options: WizardOptions, exit_stack: ExitStack) -> Backend:
    if options.has_recorded_input:
        return RecordedBackend(options.photo_paths, options.video_path)
    if options.simulate:
        from spudsort_calibration.backends.ground_truth import GroundTruth
        from spudsort_calibration.backends.simulated import SimulatedBackend

        return SimulatedBackend(GroundTruth.from_seed(options.seed), inject_errors=options.inject_errors)
    from spudsort_calibration.backends.hardware import HardwareBackend

    return exit_stack.enter_context(closing(HardwareBackend()))


def _create_context(options: WizardOptions, prompter: Prompter, backend: Backend, draft: SiteDraft) -> StepContext:
    chessboard_shape = None
    if options.chessboard_shape:
        try:
            chessboard_shape = input_parsers.parse_integer_pair(options.chessboard_shape, 3, 40, "9x6")
        except ValueError as error:
            raise InputError(f"--chessboard {options.chessboard_shape}: {error}") from error
    prompter.get_simulated_answer = backend.get_simulated_answer
    site_directory = draft.site_path.parent
    default_preview_directory = site_directory / "pictures" if options.simulate else DEFAULT_PREVIEW_DIRECTORY
    preview_directory = options.preview_directory or (default_preview_directory if prompter.is_interactive else None)
    return StepContext(
        prompter=prompter,
        backend=backend,
        draft=draft,
        preview=ImagePreview(prompter.console, preview_directory),
        state_directory=options.state_directory or (site_directory if options.simulate else DEFAULT_STATE_DIRECTORY),
        chessboard_shape=chessboard_shape,
    )


def _run_step(step_name: str, context: StepContext) -> StepResult:
    context.prompter.console.rule(step_name.capitalize())
    result: StepResult = STEP_MODULES[step_name].run_step(context)
    context.draft.finish_step(step_name)
    return result


def _run_pending_steps(context: StepContext) -> StepResult:
    results = {}
    if "geometry" in context.draft.pending_steps:
        context.prompter.print_message(
            "You need a tape measure, plain paper, potatoes, and a print of: spudsort-calibrate sheet"
        )
    while context.draft.pending_steps:
        step_name = context.draft.pending_steps[0]
        results[step_name] = _run_step(step_name, context)
        context.draft.save_draft()
    return results


@contextmanager
def _handle_interrupts(draft: SiteDraft) -> Iterator[None]:
    """Treat SIGHUP and SIGTERM like Ctrl-C, so that a dropped connection releases the valves and camera in order."""
    signal_numbers = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM)  # a background job inherits SIGINT as ignored
    previous_handlers = {
        signal_number: signal.signal(signal_number, signal.default_int_handler) for signal_number in signal_numbers
    }
    try:
        yield
    except (KeyboardInterrupt, EOFError) as error:
        hint = " Run the command again to resume after the last finished step." if draft.draft_path.exists() else ""
        with suppress(OSError):
            print(f"\nStopped. The valves are closed, and {draft.site_path} is intact.{hint}", file=sys.stderr)
        raise typer.Exit(INTERRUPTED_EXIT_CODE) from error
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
