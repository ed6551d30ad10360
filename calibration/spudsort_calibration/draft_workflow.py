"""Open the site draft for a wizard run, and offer to save it at the end."""

import os
from pathlib import Path

from spudsort.errors import InputError
from spudsort.files import rename_with_timestamp
from spudsort_calibration import SERVICE_SITE_PATH
from spudsort_calibration.prompter import Prompter
from spudsort_calibration.site_draft import SiteDraft
from spudsort_calibration.steps import OPTIONAL_STEPS, STEP_NAMES, STEP_PREREQUISITES
from spudsort_calibration.summary import summarize_site
from spudsort_calibration.wizard_options import WizardOptions

SIMULATION_DIRECTORY = Path("spudsort-practice")
MAX_DIFF_LINES = 20


def open_draft(options: WizardOptions, prompter: Prompter, step_name: str | None) -> SiteDraft:
    """Return the draft for `step_name`, or for all steps if it is None. Checks the step's prerequisites."""
    path = options.site_path or (SIMULATION_DIRECTORY / "site.yaml" if options.simulate else SERVICE_SITE_PATH)
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not (options.has_recorded_input or step_name == "verdict" or os.access(directory, os.W_OK)):
        raise InputError(f"{directory}: is not writable. Run this with sudo, or give another file with --site.")
    draft = SiteDraft(path, STEP_NAMES)
    if draft.is_stale:
        prompter.print_warning(f"{path} has changed since {draft.draft_path.name} was created; ignoring the draft.")
    can_resume = draft.is_resumed and step_name is None
    if can_resume and not prompter.ask_yes_no("resume", "Resume the previous run?", default=True):
        draft = SiteDraft(path, STEP_NAMES, ignore_draft_file=True)
    try:
        site = draft.partial_site
    except InputError as error:
        if step_name is not None:
            raise
        prompter.print_warning(str(error))
        question = "Start from an empty file? The old file will be backed up."
        if not prompter.ask_yes_no("start-empty", question, default=False):
            raise InputError(f"Correct {path}, and run this command again.") from error
        draft.clear_settings()
        site = draft.partial_site
    if options.simulate and site.ejectors and site.camera.source != "emulator":
        raise InputError(f"{path}: describes a real machine, and --practice would overwrite it. Omit --site.")
    if step_name is None and not draft.is_resumed:
        draft.invalidate_steps(*STEP_NAMES)
    for optional_step in OPTIONAL_STEPS if step_name else ():
        draft.finish_step(optional_step)
    if missing_steps := [name for name in STEP_PREREQUISITES.get(step_name or "", ()) if name in draft.pending_steps]:
        cause = f"{draft.draft_path}: is unfinished" if draft.is_resumed else f"{path}: there is no such file"
        alternative = "delete the draft" if draft.is_resumed else "check the path"
        raise InputError(f"{cause}. First run 'spudsort-calibrate {missing_steps[0]}', or {alternative}.")
    return draft


def offer_to_save(prompter: Prompter, draft: SiteDraft) -> bool:
    """Save `draft` to the site file if it is complete and the technician consents. Return whether the file changed."""
    if draft.pending_steps:
        if prompter.is_interactive or prompter.assume_yes or draft.is_resumed or not draft.site_path.exists():
            draft.save_draft()
            prompter.print_message(
                f"Saved the draft to {draft.draft_path}. Remaining steps: {', '.join(draft.pending_steps)}."
            )
        else:
            prompter.print_message("Nothing was written. To save the draft, add --yes.")
        return False
    if not (diff_lines := draft.compute_diff()):
        prompter.print_message(f"Nothing in {draft.site_path} needs to change.")
        if draft.draft_path.exists() and not draft.is_stale:
            draft.save_site_file()
        return False
    _print_changes(prompter, draft, diff_lines)
    if prompter.is_interactive:
        draft.save_draft()
    if not prompter.ask_consent("save", f"Save these settings to {draft.site_path}?"):
        if prompter.is_interactive:
            # The rename prevents the next run from resuming a declined draft.
            hint = f"The declined settings are in {rename_with_timestamp(draft.draft_path, 'declined').name}."
        else:
            hint = "To save the settings, add --yes."
        prompter.print_message(f"{draft.site_path} is unchanged. {hint}")
        return False
    draft.load_site(check_wiring=False)
    backup_path = draft.save_site_file()
    prompter.print_message(f"Saved {draft.site_path}." + (f" The backup is {backup_path.name}." if backup_path else ""))
    return True


def _print_changes(prompter: Prompter, draft: SiteDraft, diff_lines: list[str]) -> None:
    """Print a diff of up to `MAX_DIFF_LINES` lines in full, and a summary of the new settings for a longer one."""
    if len(diff_lines) <= MAX_DIFF_LINES:
        for line in diff_lines:
            prompter.console.print(line, style={"+": "green", "-": "red"}.get(line[0], "dim"), no_wrap=True)
        return
    prompter.print_message(f"Settings for {draft.site_path}:", "bold")
    for line in summarize_site(draft.partial_site):
        prompter.print_message(line)
    if prompter.is_interactive:
        prompter.print_message(f"The complete file is {draft.draft_path}.")
