"""Load a site file, a model and a recipe as the daemon would, and summarize them."""

from pathlib import Path
from typing import Any

from spudsort.config.pin_validation import find_free_output_pins
from spudsort.grading.recipe import Recipe
from spudsort.grading.recipe_description import describe_recipe
from spudsort.grading.recipe_loader import load_recipe
from spudsort.inference.model import Model, load_model
from spudsort.site_loader import find_uncovered_lanes_mm, load_site
from spudsort.site_warnings import find_site_warnings
from spudsort.sorting.sorter import Sorter


def check_configuration(
    *, site_file: Path | None, model_directory: Path | None, recipe_file: Path | None
) -> dict[str, Any]:
    """Return the result of `spudsort check --json`, or raise InputError for an invalid file.

    `model_directory` and `recipe_file` override those of `site_file`. With no `site_file`, a recipe may name any bank.
    """
    if site_file is None:
        model = load_model(model_directory)
        return _summarize_grading(model, load_recipe(recipe_file, model.defects, None)) | {"warnings": []}
    site = load_site(site_file, check_wiring=True)
    model = load_model(model_directory or site.models)
    sorter = Sorter(site.model_copy(update={"recipe": recipe_file or site.recipe}), model)
    return _summarize_grading(model, sorter.recipe) | {
        "ejectors": len(site.ejectors),
        "watched_mm": [round(sorter.region.start_mm), round(sorter.region.end_mm)],
        "unreached_mm": find_uncovered_lanes_mm(site),
        "spare_pins": find_free_output_pins(site),
        "warnings": find_site_warnings(site),
    }


def _summarize_grading(model: Model, recipe: Recipe) -> dict[str, Any]:
    return {
        "model": model.name,
        "network": model.detector.spec.network,
        "recipe": recipe.name,
        "rules": describe_recipe(recipe, model.defects),
    }
