"""Commands that control a running sorter, and `spudsort password`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.common import show_progress_bar
from spudsort.commands.options import JsonFlag, StateDirectoryOption
from spudsort.state_directory import DEFAULT_STATE_DIRECTORY, require_state_directory


def _send_and_print(state_directory: Path, command_name: str, *, as_json: bool) -> None:
    from spudsort.daemon.control_socket import send_command

    response = send_command(state_directory, command_name)
    if as_json:
        typer.echo(json.dumps(response))
        return
    if response.get("paused") and response["state"] != "paused":
        response["state"] += " and paused"
    typer.echo("{state}: {tubers} tubers, {uninspected} uninspected, belt at {speed_mm_s} mm/s".format(**response))
    for fault in response["faults"]:
        typer.echo("  {name}: {detail}. {remedy}".format(**fault))


def show_status(state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY, as_json: JsonFlag = False) -> None:
    """Show the running sorter's state, and any faults with their remedies."""
    _send_and_print(state_directory, "status", as_json=as_json)


def pause_sorting(state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY, as_json: JsonFlag = False) -> None:
    """Close the valves and deactivate the feed permit until `spudsort resume`."""
    _send_and_print(state_directory, "pause", as_json=as_json)


def resume_sorting(state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY, as_json: JsonFlag = False) -> None:
    """Resume sorting after a pause."""
    _send_and_print(state_directory, "resume", as_json=as_json)


def reset_guard_latch(
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY, as_json: JsonFlag = False
) -> None:
    """Release the guard's latch. The valves may fire immediately: make sure that everyone is clear."""
    _send_and_print(state_directory, "reset", as_json=as_json)


def record_video(
    video_path: Annotated[Path, typer.Argument(metavar="VIDEO", help="The .avi or .mp4 to write.")],
    duration_s: Annotated[float, typer.Option("--seconds", min=0.1, max=3600, help="Duration of the recording.")] = 10,
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
) -> None:
    """Save the running sorter's frames, with their times and encoder counts, for replay."""
    from spudsort.daemon import frame_recorder

    with show_progress_bar("Recording") as on_progress:
        frame_count = frame_recorder.record_frames(state_directory, video_path, duration_s, on_progress)
    typer.echo(f"Wrote {frame_count} frames to {video_path}")


def change_password(
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
    should_remove: Annotated[
        bool, typer.Option("--remove", help="Remove the password, which restricts the page to loopback.")
    ] = False,
) -> None:
    """Set the operator page's password, from a prompt or from standard input."""
    from spudsort.web.password import remove_password, set_password

    require_state_directory(state_directory)
    if should_remove:
        remove_password(state_directory)
    elif sys.stdin.isatty():
        set_password(state_directory, typer.prompt("New password", hide_input=True, confirmation_prompt=True))
    else:
        set_password(state_directory, sys.stdin.readline(1000).rstrip("\r\n"))
    typer.echo(f"The password in {state_directory} is {'removed' if should_remove else 'set'}.")
