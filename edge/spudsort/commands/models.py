"""`spudsort models`, and `spudsort export`, which writes stored samples as a training data set."""

import json
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.common import create_app, show_progress_bar
from spudsort.commands.options import JsonFlag, SiteFileOption, StateDirectoryOption
from spudsort.commands.records import INSTALLED_SITE_FILE
from spudsort.state_directory import DEFAULT_STATE_DIRECTORY, SETTINGS_FILE_NAME

app = create_app("Install and select models. A running sorter applies a change immediately.")
ModelNameArgument = Annotated[str, typer.Argument(metavar="NAME", help="A model name from `spudsort models list`.")]


def _execute_and_list_models(state_directory: Path, site_file: Path, command_name: str, **fields: object) -> None:
    from spudsort.daemon.model_commands import execute_command

    execute_command(state_directory, site_file, command_name, **fields)
    list_models(state_directory)


@app.command("list")
def list_models(state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY, as_json: JsonFlag = False) -> None:
    """List the models, the default, and the varieties that use each model. `*` marks the active model."""
    from spudsort.daemon.model_registry import ModelRegistry
    from spudsort.daemon.operator_settings_file import load_operator_settings
    from spudsort.state_directory import require_readable_directory

    require_readable_directory(state_directory)
    rows = ModelRegistry(state_directory).describe_models(load_operator_settings(state_directory / SETTINGS_FILE_NAME))
    if as_json:
        typer.echo(json.dumps({"models": rows}))
        return
    for row in rows:
        varieties_text = "".join(
            f"; for {variety_name} with {recipe or 'the site'}'s recipe"
            for variety_name, recipe in row["varieties"].items()
        )
        default_text = "; the default" if row["default"] else ""
        typer.echo(f"{'*' if row['chosen'] else ' '} {row['name']:<26} {row['about']}{default_text}{varieties_text}")


@app.command("install")
def install_model(
    model_directory: Annotated[Path, typer.Argument(metavar="DIR", help="A model directory.")],
    model_name: Annotated[
        str | None, typer.Option("--name", help="The model's name. [default: the directory's name]")
    ] = None,
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
) -> None:
    """Validate a model directory and copy it into the state directory. Does not activate the model."""
    from spudsort.daemon.model_registry import ModelRegistry
    from spudsort.inference.model_files import read_model_bundle

    model_name = ModelRegistry(state_directory).install_model(
        read_model_bundle(model_directory), model_directory.resolve().name if model_name is None else model_name
    )
    typer.echo(f"Installed. To sort with it: spudsort models use {model_name}")


@app.command("use")
def use_model(
    model_name: ModelNameArgument,
    site_file: SiteFileOption = INSTALLED_SITE_FILE,
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
) -> None:
    """Validate a model against this machine and its recipe, activate it, and make it the default."""
    _execute_and_list_models(state_directory, site_file, "use-model", name=model_name)


@app.command("rollback")
def roll_back_model(
    site_file: SiteFileOption = INSTALLED_SITE_FILE,
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
    variety_name: Annotated[
        str | None, typer.Option("--variety", metavar="NAME", help="Undo the last change to this variety.")
    ] = None,
) -> None:
    """Undo the last change of the open lot's model or, if there is none, the last change of any model."""
    _execute_and_list_models(
        state_directory, site_file, "roll-back", **({} if variety_name is None else {"variety": variety_name})
    )


@app.command("remove")
def remove_model(
    model_name: ModelNameArgument,
    site_file: SiteFileOption = INSTALLED_SITE_FILE,
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
) -> None:
    """Delete an installed model that is not in use."""
    _execute_and_list_models(state_directory, site_file, "remove-model", name=model_name)


@app.command("variety")
def configure_variety(
    variety_name: Annotated[str, typer.Argument(metavar="NAME", help="The variety's name, as entered for a lot.")],
    model_name: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="[default: the active model]")
    ] = None,
    recipe_name: Annotated[
        str | None, typer.Option("--recipe", metavar="NAME", help="[default: the active recipe]")
    ] = None,
    should_forget: Annotated[
        bool, typer.Option("--forget", help="Delete the variety's model and recipe assignment.")
    ] = False,
    site_file: SiteFileOption = INSTALLED_SITE_FILE,
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
) -> None:
    """Set the model and recipe that are loaded when a lot of a variety starts."""
    if should_forget:
        _execute_and_list_models(state_directory, site_file, "forget-variety", variety=variety_name)
    else:
        _execute_and_list_models(
            state_directory, site_file, "pair-variety", variety=variety_name, model=model_name, recipe=recipe_name
        )


def export_dataset(
    output_directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new directory for the data set.")],
    state_directory: StateDirectoryOption = DEFAULT_STATE_DIRECTORY,
    as_json: JsonFlag = False,
) -> None:
    """Export the stored sample frames as a pre-labelled data set. The sorter need not be running."""
    from spudsort.samples.export import export_samples

    with show_progress_bar("Exporting") as on_progress:
        counts = export_samples(state_directory, output_directory, on_progress)
    summary = (
        "Wrote {frames} frames with {boxes} boxes, and {crops} crops, of which the operator corrected {corrected}."
    )
    typer.echo(json.dumps(counts) if as_json else summary.format(**counts))
    if counts["damaged"]:
        typer.echo(f"{counts['damaged']} samples could not be read, and were skipped.", err=True)
