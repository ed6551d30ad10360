"""Find recipes by name."""

from pathlib import Path

BUILTIN_RECIPES_DIRECTORY = Path(__file__).parent / "recipes"


def locate_recipe(path: Path, base_directory: Path = Path()) -> Path:
    """Resolve `path` against `base_directory`. A bare name that is not a file there may select a built-in recipe."""
    local_file = base_directory / path.expanduser()
    builtin_file = BUILTIN_RECIPES_DIRECTORY / f"{path.name.lower()}.yaml"
    return builtin_file if len(path.parts) == 1 and not local_file.is_file() and builtin_file.is_file() else local_file
