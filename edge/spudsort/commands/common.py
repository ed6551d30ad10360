"""Error handling, library configuration and progress bars that all commands use."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from spudsort.errors import InputError

INPUT_ERROR_EXIT_CODE = 2


class _ErrorHandlingGroup(TyperGroup):
    """Prints an `InputError` without a traceback, and exits with `INPUT_ERROR_EXIT_CODE`."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            typer.echo(error, err=True)
            raise typer.Exit(INPUT_ERROR_EXIT_CODE) from error


def configure_libraries() -> None:
    """Set environment defaults for OpenBLAS and OpenCV. Must run before numpy or cv2 is imported."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # idle OpenBLAS threads spin, and all matrices are small
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # `InputError` reports an invalid video instead
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"spudsort {version('spudsort')}")
        raise typer.Exit


VersionFlag = Annotated[
    bool,
    typer.Option(
        "--version", callback=_print_version, is_eager=True, expose_value=False, help="Print the version and exit."
    ),
]


def create_app(help_text: str) -> typer.Typer:
    return typer.Typer(
        cls=_ErrorHandlingGroup,
        help=help_text,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
    )


@contextmanager
def show_progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """Yield a callback that takes the completed fraction. The bar is shown only if standard error is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal
    ) as progress_bar:
        task_id = progress_bar.add_task(label, total=1)
        yield lambda fraction: progress_bar.update(task_id, completed=fraction)
