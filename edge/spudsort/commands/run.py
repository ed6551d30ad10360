"""`spudsort run`, and `spudsort close-valves`, which deactivates the outputs after the daemon has exited."""

from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.options import ModelDirectoryOption, SiteFileOption, StateDirectoryOption, ThreadCountOption
from spudsort.errors import InputError
from spudsort.state_directory import DEFAULT_STATE_DIRECTORY

PortOption = Annotated[
    int | None, typer.Option("--port", min=0, max=65_535, help="TCP port of the operator's page and /metrics.")
]


def run_daemon(
    site_file: SiteFileOption,
    state_directory: Annotated[
        Path | None,
        typer.Option(
            "--state", metavar="DIR", help="The state directory. [default: /var/lib/spudsort; temporary for a dry run]"
        ),
    ] = None,
    port: PortOption = None,
    model_directory: ModelDirectoryOption = None,
    thread_count: ThreadCountOption = 1,
    video_file: Annotated[
        Path | None, typer.Option("--video", metavar="FILE", help="Dry run: play this video in real time.")
    ] = None,
    pin_log: Annotated[
        Path | None, typer.Option("--pin-log", metavar="FILE", help="Dry run: append each pin edge to this file.")
    ] = None,
    result_file: Annotated[
        Path | None, typer.Option("--result", metavar="FILE", help="Dry run: write the graded tubers to this file.")
    ] = None,
) -> None:
    """Run the sorter until it is stopped. With --video it is a dry run, which drives no pin."""
    from spudsort import launcher

    options = launcher.LaunchOptions(
        site_file=site_file,
        state_directory=state_directory,
        port=port,
        model_directory=model_directory,
        thread_count=thread_count,
        video_file=video_file,
        pin_log=pin_log,
        result_file=result_file,
    )
    launcher.launch_daemon(options)


def close_valves(
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
    site_file: Annotated[
        Path | None,
        typer.Option(
            "--site", metavar="FILE", help="The site file, whose polarity applies. By default, the last run's."
        ),
    ] = None,
) -> None:
    """Deactivate the site's outputs and the last run's outputs. Works with an invalid or missing site file."""
    from spudsort.daemon.output_deactivation import deactivate_known_outputs

    result = deactivate_known_outputs(state_directory, site_file)
    for warning in result.warnings:
        typer.echo(warning, err=True)
    if result.errors:
        causes = "; ".join(dict.fromkeys(result.errors))
        raise InputError(f"The valves could not be closed ({causes}). If no sorter is running, cut their power.")
    if not result.driven_plans:
        typer.echo(
            f"No pins are known, so none has been driven: {state_directory} records no run on real pins. Give --site."
        )
        return
    typer.echo("The valves are closed.")
    for plan in result.driven_plans:
        level = "high" if plan.active_low else "low"
        typer.echo(f"Driven {level}: pins {', '.join(map(str, plan.outputs))}")
