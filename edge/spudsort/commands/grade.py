"""`spudsort grade`."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.common import show_progress_bar
from spudsort.commands.options import JsonFlag, ModelDirectoryOption, RecipeOption, ThreadCountOption
from spudsort.errors import InputError


def grade_photos(
    image_paths: Annotated[list[Path], typer.Argument(metavar="IMAGE...", help="Photos, or directories of them.")],
    model_directory: ModelDirectoryOption = None,
    recipe_file: RecipeOption = None,
    thread_count: ThreadCountOption = 1,
    output_directory: Annotated[
        Path | None, typer.Option("--annotate", metavar="DIR", help="Output directory for annotated copies.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Detect and grade the tubers in photos."""
    from spudsort.grading.recipe_loader import load_recipe
    from spudsort.inference.model import load_model
    from spudsort.photo_grading import grade_photo_files

    model = load_model(model_directory, thread_count)
    recipe = load_recipe(recipe_file, model.defects, None)
    with show_progress_bar("Grading") as on_progress:
        results, error_messages = grade_photo_files(image_paths, model, recipe, output_directory, on_progress)

    if as_json:
        typer.echo(json.dumps([result.to_dict() for result in results]))
    else:
        for result in results:
            grade_counts = Counter(verdict.grade for verdict in result.verdicts).most_common()
            typer.echo(
                f"{result.path}: " + (", ".join(f"{count} {grade}" for grade, count in grade_counts) or "no tubers")
            )
    if error_messages:
        raise InputError("\n".join(error_messages))
