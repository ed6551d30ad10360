"""`spudsort check`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from spudsort.commands.options import JsonFlag, ModelDirectoryOption, RecipeOption
from spudsort.errors import InputError


def check_files(
    site_file: Annotated[Path | None, typer.Option("--site", metavar="FILE", help="The machine's site.yaml.")] = None,
    model_directory: ModelDirectoryOption = None,
    recipe_file: RecipeOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Check a site file, a model and a recipe, and print the recipe's rules. Exits with 0 if all are valid, else 2.

    Without --site, the recipe's banks are not checked.
    """
    from spudsort.configuration_check import check_configuration

    if not (site_file or model_directory or recipe_file):
        raise InputError("There is nothing to check. Give --site, --recipe or --models.")
    result = check_configuration(site_file=site_file, model_directory=model_directory, recipe_file=recipe_file)
    if as_json:
        typer.echo(json.dumps(result))
        return
    if site_file:
        _print_site_summary(site_file, result)
    typer.echo(f"The model is {result['model']} (network: {result['network']}).")
    typer.echo(f"The recipe is {result['recipe']}:")
    name_width = max(map(len, result["rules"]))
    for name, description in result["rules"].items():
        typer.echo(f"  {name:<{name_width}}  {description}")
    if not site_file:
        typer.echo("The recipe is valid. Add --site to check that the machine has its banks.")
    for warning in result["warnings"]:
        typer.echo(f"Warning: {warning}")


def _print_site_summary(site_file: Path, result: dict[str, Any]) -> None:
    typer.echo(f"{site_file} is valid. Ejectors: {result['ejectors']}. Warnings: {len(result['warnings'])}.")
    typer.echo("The detection region runs from x = {} to {} mm.".format(*result["watched_mm"]))
    if (spare_pins := result["spare_pins"]) is not None:
        typer.echo(f"{len(spare_pins)} unused pins are low at boot: {spare_pins}")
