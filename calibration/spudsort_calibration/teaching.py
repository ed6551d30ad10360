"""Guide the technician through teaching, at the running sorter or from videos, and print the result."""

import base64
import shlex
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from spudsort.commands.common import show_progress_bar
from spudsort.daemon.control_socket import MODEL_LOAD_TIMEOUT_S, send_command
from spudsort.errors import InputError
from spudsort.files import translate_write_errors, write_file_atomically
from spudsort.media.images import encode_jpeg
from spudsort.teaching.examples import GOOD_CLASS, REJECTS_CLASS, normalize_class_name
from spudsort.teaching.from_videos import teach_from_videos
from spudsort_calibration.prompter import Prompter

POLL_INTERVAL_S = 0.5
MAX_LISTED_MISLABELS = 12
MISLABEL_DIRECTORY_NAME = "doubts"


def run_video_teaching(
    prompter: Prompter,
    *,
    good_videos: Sequence[Path],
    reject_videos: Sequence[str],
    site_path: Path,
    model_directory: Path | None,
    output_directory: Path,
    loss_pct: float | None,
) -> dict[str, Any]:
    """Teach the model in `model_directory`, write it to `output_directory`, and return the `--json` report.

    Each of `reject_videos` is VIDEO or DEFECT=VIDEO. `loss_pct` is the target percentage of good tubers to reject.
    """
    videos = [*((GOOD_CLASS, path) for path in good_videos), *map(_parse_reject_video, reject_videos)]
    result = teach_from_videos(videos, site_path, model_directory, output_directory, loss_pct, show_progress_bar)
    entries = [mislabel.to_dict() for mislabel in result.suspected_mislabels]
    for mislabel, entry in zip(result.suspected_mislabels, entries, strict=True):
        jpeg = encode_jpeg(mislabel.example.thumbnail)
        entry["picture"] = _save_thumbnail(output_directory / MISLABEL_DIRECTORY_NAME, entry, jpeg)
    report = result.to_dict() | {"doubts": entries, "doubted": len(entries), "out": str(output_directory)}
    _print_report(prompter, report)
    if result.is_improvement:
        prompter.print_message(
            f"Wrote the taught model to {output_directory}. "
            f"To sort with it: sudo spudsort models install {output_directory}"
        )
    else:
        prompter.print_warning(
            f"The taught model is no better, so it was discarded. {output_directory} holds the base model, unchanged."
        )
    return report


def run_live_teaching(
    prompter: Prompter, state_directory: Path, defects: Sequence[str], variety: str, loss_pct: float | None
) -> None:
    """Have the daemon collect examples of good tubers and of each of `defects`, and train on them.

    An accepted model is installed for `variety`, or as the default if `variety` is empty. The daemon remains paused
    afterwards, whatever the outcome.
    """
    class_names = [GOOD_CLASS, *dict.fromkeys(map(normalize_class_name, defects or [REJECTS_CLASS]))]
    if not prompter.is_interactive:
        raise InputError("Live teaching needs an interactive terminal. Otherwise give --good VIDEO --bad VIDEO.")
    send_command(state_directory, "teach-begin")
    try:
        prompter.print_message(
            "The sorter is paused: the valves stay closed and the feed is off. Load the belt by hand."
        )
        for class_name in class_names:
            _collect_examples(prompter, state_directory, class_name)
        send_command(state_directory, "teach-learn", loss_pct=loss_pct)
        while (status := send_command(state_directory, "teach-standing"))["stage"] == "learning":
            time.sleep(POLL_INTERVAL_S)
        if status["refusal"]:
            raise InputError(status["refusal"])
        report = status["lesson"]
        thumbnail_directory = Path(f"spudsort-{MISLABEL_DIRECTORY_NAME}-{time.strftime('%Y%m%d-%H%M%S')}")
        for entry in report["doubts"]:
            entry["picture"] = _save_thumbnail(thumbnail_directory, entry, base64.b64decode(entry["picture"]))
        _print_report(prompter, report)
        if not report["better"]:
            prompter.print_warning("The taught model is no better, so it was discarded.")
        elif prompter.ask_consent("save", "Sort with the taught model?"):
            model_name = send_command(state_directory, "teach-accept", MODEL_LOAD_TIMEOUT_S, variety=variety)["model"]
            scope = f"for lots of {variety}" if variety else "as the default"
            variety_option = f" --variety {shlex.quote(variety)}" if variety else ""
            prompter.print_message(
                f"The model is installed as {model_name}, and is used {scope}. "
                f"To undo that: sudo spudsort models rollback{variety_option}"
            )
        prompter.print_message("The sorter is still paused. When everyone is clear: sudo spudsort resume")
    finally:
        with suppress(InputError):
            send_command(state_directory, "teach-cancel")


def _print_report(prompter: Prompter, report: dict[str, Any]) -> None:
    example_counts = report["crates"]
    prompter.print_message("Tubers seen: " + ", ".join(f"{count} {name}" for name, count in example_counts.items()))
    if report["distinct_tubers"] < sum(example_counts.values()):
        prompter.print_message(f"Some tubers passed more than once. {report['distinct_tubers']} are distinct.")
    prompter.print_message(f"On held-out tubers, with the 95% confidence interval:\n{'':14}{'before':26}after")
    for metric in ("bad_removed", "good_lost"):
        if report["after"][metric]:
            columns = ("{pct}% ({low_pct} to {high_pct})".format(**report[key][metric]) for key in ("before", "after"))
            prompter.print_message("{:14}{:26}{}".format(metric.replace("_", " "), *columns))
    if not report["after"]["bad_removed"]:
        prompter.print_message(
            f"The model is set to reject {report['chosen_loss_pct']:g}% of good tubers. It was not tested on rejects."
        )
    if report["doubted"]:
        prompter.print_warning(f"These tubers may be mislabelled ({report['doubted']} in total):")
    for entry in report["doubts"][:MAX_LISTED_MISLABELS]:
        prompter.print_message("  {crate}, tuber {number}, {y_mm} mm across the belt: {picture}".format(**entry))


def _parse_reject_video(argument: str) -> tuple[str, Path]:
    """Return the class name and the video path of one `--bad` `argument`."""
    class_name, separator, path = argument.partition("=")
    if not separator or Path(argument).exists() or "/" in class_name:
        return REJECTS_CLASS, Path(argument)
    if normalize_class_name(class_name) == GOOD_CLASS:
        raise InputError(f"--bad {argument}: a class of rejects cannot be called good. Use --good for good tubers.")
    return normalize_class_name(class_name), Path(path).expanduser()


def _collect_examples(prompter: Prompter, state_directory: Path, class_name: str) -> None:
    prompter.wait_for_enter(f"Have the crate of {class_name} ready, and let the belt run empty.")
    send_command(state_directory, "teach-fill", name=class_name)
    skip_hint = "" if class_name == GOOD_CLASS else ", or to skip this crate"
    prompter.print_message(f"Spread the tubers on the belt. Press Enter when the last has passed{skip_hint}.")
    with prompter.console.status("") as status_line:
        while not prompter.poll_enter_key(POLL_INTERVAL_S):
            example_counts = send_command(state_directory, "teach-standing")["crates"]
            status_line.update(f"{example_counts.get(class_name, 0)} tubers")
    send_command(state_directory, "teach-fill", name=None)


def _save_thumbnail(directory: Path, entry: dict[str, Any], jpeg: bytes) -> str:
    """Write the thumbnail of the suspected mislabel `entry` to `directory`, and return its path."""
    path = directory / "{crate}-{number}.jpg".format(**entry)
    with translate_write_errors(path):
        write_file_atomically(path, jpeg)
    return str(path)
