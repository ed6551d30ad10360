"""`spudsort demo`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from spudsort.commands.common import show_progress_bar
from spudsort.commands.options import (
    JsonFlag,
    ModelDirectoryOption,
    SceneOption,
    SeedOption,
    ThreadCountOption,
    TuberCountOption,
    get_scenario,
)
from spudsort.commands.run import PortOption
from spudsort.emulator.scenarios import Scenario
from spudsort.labels import CLASSES

DEFAULT_IMAGE_PATH = Path("spudsort-demo.jpg")


def run_emulator_demo(
    tuber_count: TuberCountOption = 200,
    seed: SeedOption = 0,
    scene_name: SceneOption = "flat",
    image_path: Annotated[
        Path, typer.Option("--picture", metavar="FILE", help="Output path of the overview image.")
    ] = DEFAULT_IMAGE_PATH,
    clip_directory: Annotated[
        Path | None, typer.Option("--record", metavar="DIR", help="Also save the video and site file.")
    ] = None,
    should_serve: Annotated[
        bool, typer.Option("--serve", help="Serve the operator's page with a looping clip.")
    ] = False,
    port: PortOption = None,
    model_directory: ModelDirectoryOption = None,
    thread_count: ThreadCountOption = 1,
    as_json: JsonFlag = False,
) -> None:
    """Sort synthetic tubers on an emulated belt, and score the result against the ground truth."""
    if should_serve:
        _serve_looping_clip(get_scenario(scene_name), seed, port, model_directory, thread_count)
        return
    from spudsort.emulator.demo import record_clip, run_demo
    from spudsort.inference.model import load_model
    from spudsort.media.images import write_photo

    scenario = get_scenario(scene_name)
    model = load_model(model_directory, thread_count)
    if clip_directory:
        record_clip(scenario, tuber_count, seed, clip_directory)
    with show_progress_bar(f"Sorting {tuber_count} synthetic tubers") as on_progress:
        result = run_demo(scenario, tuber_count, seed, model, on_progress)

    metrics = result.metrics
    percentages = result.metrics.compute_percentages()
    if as_json:
        typer.echo(json.dumps(metrics.to_dict() | percentages | {"late": result.runner.late_count, "source": "drawn"}))
    else:
        typer.echo(f"{metrics.tuber_count} synthetic tubers on the emulated '{scene_name}' line\n")
        typer.echo(f"  {'':<12}{'fed':>6}{'removed':>9}")
        for grade in CLASSES:
            typer.echo(
                f"  {grade:<12}{metrics.fed_by_grade.get(grade, 0):>6}{metrics.removed_by_grade.get(grade, 0):>9}"
            )
        bad_removed_text, good_lost_text, hit_text = (
            f"{percentage:.1f}%" if percentage is not None else "-" for percentage in list(percentages.values())[:3]
        )
        typer.echo(f"\nBad removed {bad_removed_text}, good lost {good_lost_text}, hits {hit_text}.")
        typer.echo(
            f"Missed {metrics.missed_count}, extra {metrics.extra_count}, "
            f"uninspected {metrics.uninspected_count}, late {result.runner.late_count}."
        )
    write_photo(image_path, result.overview_image)
    typer.echo(f"Image saved as {image_path}", err=as_json)


def _serve_looping_clip(
    scenario: Scenario, seed: int, port: int | None, model_directory: Path | None, thread_count: int
) -> None:
    from spudsort.daemon.devices import DeviceFactory
    from spudsort.emulator.frame_sources import LoopingClip
    from spudsort.inference.model_files import read_model_bundle
    from spudsort.launcher import run_service

    read_model_bundle(model_directory)  # reject an invalid model before the slow rendering
    with show_progress_bar("Rendering the belt") as on_progress:
        clip = LoopingClip(scenario, seed, on_progress)
    run_service(DeviceFactory(clip.site, render_frames=clip.iter_frames), None, port, model_directory, thread_count)
