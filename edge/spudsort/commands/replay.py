"""`spudsort replay`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.common import show_progress_bar
from spudsort.commands.options import JsonFlag, ModelDirectoryOption, RecipeOption, ThreadCountOption
from spudsort.errors import InputError

VIEW_WIDTH_RANGE_MM = (100, 3000)
FPS_RANGE = (5, 1000)


def run_replay(
    video_path: Annotated[Path, typer.Argument(metavar="VIDEO", help="A video of the belt, from a fixed camera.")],
    site_file: Annotated[
        Path | None, typer.Option("--site", metavar="FILE", help="The site.yaml that describes the camera.")
    ] = None,
    view_width_mm: Annotated[
        float | None,
        typer.Option(
            "--view-width-mm",
            metavar="N",
            help="Instead of --site: the width of the view across the direction of travel, for an overhead camera.",
        ),
    ] = None,
    has_rollers: Annotated[bool, typer.Option("--rollers", help="With --view-width-mm: a roller conveyor.")] = False,
    fps: Annotated[
        float | None,
        typer.Option("--fps", metavar="N", help="The actual frame rate. Overrides the video's timestamps."),
    ] = None,
    model_directory: ModelDirectoryOption = None,
    recipe_file: RecipeOption = None,
    thread_count: ThreadCountOption = 1,
    annotated_path: Annotated[
        Path | None, typer.Option("--annotate", metavar="FILE", help="Write an annotated .avi or .mp4.")
    ] = None,
    contact_sheet_path: Annotated[
        Path | None,
        typer.Option("--contact-sheet", metavar="FILE", help="Write a .jpg or .png of the tubers by grade."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Sort a recorded video, and report every tuber and valve pulse."""
    _check_site_options(site_file, view_width_mm, has_rollers=has_rollers)
    _check_range("--view-width-mm", view_width_mm, VIEW_WIDTH_RANGE_MM, "Give the width in millimetres.")
    _check_range("--fps", fps, FPS_RANGE, "Give the camera's frames per second.")
    from spudsort import replay
    from spudsort.media.video import Video
    from spudsort.replay_summary import format_summary

    video = Video(video_path, fps)
    replay.check_output_paths(video, annotated_path, contact_sheet_path)
    estimate = None
    if site_file:
        runner = replay.create_runner(video, site_file, model_directory, thread_count, recipe_file=recipe_file)
    else:
        assert view_width_mm is not None
        runner, estimate = replay.create_runner_without_site(
            video,
            view_width_mm,
            has_rollers=has_rollers,
            model_directory=model_directory,
            thread_count=thread_count,
            recipe_file=recipe_file,
        )
    with show_progress_bar("Sorting") as on_progress:
        duration_s = replay.replay_video(
            video,
            runner,
            annotated_path,
            on_progress,
            contact_sheet_path=contact_sheet_path,
            show_valves=estimate is None,
        )

    if as_json:
        typer.echo(json.dumps(replay.serialize_result(runner, estimate)))
    else:
        typer.echo(format_summary(runner, duration_s, estimate))
    replay.check_result(video, runner, site_file)


def _check_site_options(site_file: Path | None, view_width_mm: float | None, *, has_rollers: bool) -> None:
    if site_file is None and view_width_mm is None:
        raise InputError(
            "Give --site FILE, or --view-width-mm N with the width of the view across the direction of travel."
        )
    if site_file is not None and view_width_mm is not None:
        raise InputError("Give --site or --view-width-mm, not both: the site file already states the scale.")
    if site_file is not None and has_rollers:
        raise InputError(f"--rollers applies only with --view-width-mm. State belt.rollers in {site_file} instead.")


def _check_range(option_name: str, value: float | None, limits: tuple[int, int], remedy: str) -> None:
    """Unlike Typer's `min` and `max`, this rejects NaN."""
    if value is not None and not limits[0] <= value <= limits[1]:
        raise InputError(f"{option_name}: is {value:g}, and must be from {limits[0]} to {limits[1]}. {remedy}")
