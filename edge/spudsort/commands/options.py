"""Options that several commands use."""

from pathlib import Path
from typing import Annotated

import typer

from spudsort.emulator.scenarios import SCENARIOS, Scenario
from spudsort.errors import InputError

SiteFileOption = Annotated[Path, typer.Option("--site", metavar="FILE", help="The machine's site.yaml.")]
ModelDirectoryOption = Annotated[
    Path | None, typer.Option("--models", metavar="DIR", help="A model directory, instead of the default model.")
]
RecipeOption = Annotated[
    Path | None,
    typer.Option(
        "--recipe", metavar="FILE", help="A recipe file, or a built-in recipe: default, table, seed, processing."
    ),
]
StateDirectoryOption = Annotated[Path, typer.Option("--state", metavar="DIR", help="The sorter's state directory.")]
ThreadCountOption = Annotated[int, typer.Option("--threads", min=1, max=64, help="Number of detector threads.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on standard output.")]
TuberCountOption = Annotated[int, typer.Option("--tubers", min=1, max=100_000, help="Number of tubers to feed.")]
SeedOption = Annotated[int, typer.Option("--seed", min=0, help="Random seed of the synthetic tubers.")]
SceneOption = Annotated[
    str, typer.Option("--scene", metavar="NAME", help=f"The emulator scenario: {', '.join(SCENARIOS)}.")
]


def get_scenario(name: str) -> Scenario:
    if name.lower() not in SCENARIOS:
        raise InputError(f"--scene: there is no scene {name!r}. Use one of: {', '.join(SCENARIOS)}.")
    return SCENARIOS[name.lower()]
