"""Options, argument checks and output functions that the subcommands have in common."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spudsort.errors import InputError

if TYPE_CHECKING:
    from spudsort_tools.dataset.dataset import DataSet
    from spudsort_tools.training.fit_loop import TrainingProgress

DatasetArgument = Annotated[
    Path | None, typer.Argument(metavar="[DATASET]", help="Labelled photos, as VOC, YOLO or COCO.")
]
ImageDirectoryOption = Annotated[
    Path | None,
    typer.Option("--images", metavar="DIR", help="The image directory, if the images are not with their labels."),
]
CutoutDirectoryOption = Annotated[
    Path | None,
    typer.Option("--cutouts", metavar="DIR", help="Synthesize scenes from these RGBA cut-outs, instead of DATASET."),
]
TestCutoutDirectoryOption = Annotated[
    Path | None, typer.Option("--test-cutouts", metavar="DIR", help="Held-out cut-outs for the test scenes.")
]
TestSceneCountOption = Annotated[
    int, typer.Option("--test-scenes", min=1, max=10_000, help="The number of synthetic test scenes.")
]
BoxLengthOption = Annotated[
    float | None,
    typer.Option("--box-mm", min=5, max=500, help="The physical length of a typical box in the photos. Potatoes: 72."),
]
BatchSizeOption = Annotated[int, typer.Option("--batch", min=2, max=1024, help="Images per training step.")]
SeedOption = Annotated[int, typer.Option("--seed", min=0, max=2**31 - 1, help="The random seed.")]
WorkerCountOption = Annotated[
    int, typer.Option("--workers", min=1, max=256, help="The number of data loader processes.")
]
FreezeEarlyFlag = Annotated[
    bool,
    typer.Option("--freeze-early/--no-freeze-early", help="Freeze the MobileNet layers that are slowest to train."),
]


def require_libraries(*module_names: str) -> None:
    """Raise `InputError` unless each of `module_names` is installed."""
    if not all(map(find_spec, module_names)):
        raise InputError("The training libraries are not installed. In the checkout, run: pip install '.[tools]'")


def validate_input_size(size_px: int | None) -> int | None:
    """Return `size_px` if it is None or a multiple of the detector's largest stride."""
    if size_px and size_px % 32:
        raise typer.BadParameter(f"{size_px} is not a multiple of 32")
    return size_px


def require_single_source(dataset_path: Path | None, cutout_directory: Path | None) -> None:
    """Raise `InputError` unless exactly one of `dataset_path` and `cutout_directory` is given."""
    if (dataset_path is None) == (cutout_directory is None):
        raise InputError("Pass either a data set or --cutouts.")


def require_new_path(path: Path, option_name: str) -> None:
    """Raise `InputError` if `path`, the value of `option_name`, exists."""
    if path.exists():
        raise InputError(f"{path}: the file exists already. Remove the file, or pass another path with {option_name}.")


def load_dataset(dataset_path: Path, image_directory: Path | None) -> "DataSet":
    """Read the data set at `dataset_path`, and print its problems to standard error."""
    from spudsort_tools.dataset.loader import read_dataset

    dataset = read_dataset(dataset_path, image_directory)
    for problem in dataset.problems:
        print_to_stderr(problem)
    return dataset


def print_to_stderr(message: str) -> None:
    typer.echo(message, err=True)


def print_progress(progress: "TrainingProgress", map50: float | None = None) -> None:
    """Print one line of training `progress`, with the validation `map50` if it was measured."""
    minutes, seconds = divmod(round(progress.remaining_s), 60)
    line = (
        f"{progress.completed_fraction:4.0%}  step {progress.step_count}  loss {progress.loss:.4f}  "
        f"{minutes}:{seconds:02} left"
    )
    print_to_stderr(line if map50 is None else f"{line}  validation mAP50 {map50:.1f}")
