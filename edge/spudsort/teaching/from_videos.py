"""Teach a model from videos, and write the result as a model directory."""

import filecmp
import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from spudsort.errors import InputError
from spudsort.inference.inspector_spec import TaughtHeadSpec
from spudsort.inference.model import Model, instantiate_model
from spudsort.inference.model_files import ModelBundle, read_model_bundle, require_empty_directory, write_model_bundle
from spudsort.media.video import Video
from spudsort.site_loader import load_site_for_video
from spudsort.teaching.cross_validation import MODEL_UNCHANGED_MESSAGE, TeachingResult, train_and_cross_validate
from spudsort.teaching.examples import MAX_CLASS_COUNT, ExampleSet, collect_video_examples, get_inspector_spec

HEAD_FILE_NAME = "taught.npz"

ProgressFactory = Callable[[str], AbstractContextManager[Callable[[float], None]]]


def build_taught_bundle(model: Model, result: TeachingResult) -> ModelBundle:
    """Bundle `result.head` with the networks of `model`, so that upgrading a built-in model cannot invalidate it."""
    assert model.bundle
    npz_content = result.head.to_npz()
    head_spec = TaughtHeadSpec(
        file=HEAD_FILE_NAME,
        sha256=hashlib.sha256(npz_content).hexdigest(),
        inspector_sha256=get_inspector_spec(model).sha256,
        defects=result.taught_defects,
        accuracy=result.to_dict(),
    )
    return replace(model.bundle, taught_head=(head_spec, npz_content))


def teach_from_videos(
    videos: Sequence[tuple[str, Path]],
    site_file: Path,
    model_directory: Path | None,
    output_directory: Path,
    loss_pct: float | None,
    open_progress: ProgressFactory,
) -> TeachingResult:
    """Teach `model_directory`, or the model of `site_file`, from `videos`: pairs of a class name and a video path.

    `output_directory` gets the taught model if it is an improvement, and otherwise a copy of the base model.
    `loss_pct` is passed to `train_and_cross_validate`. `open_progress` is called with a label for each video.
    """
    labelled_videos = [(class_name, Video(path)) for class_name, path in videos]
    for (_, first_path), (_, second_path) in combinations(videos, 2):
        if filecmp.cmp(first_path, second_path, shallow=False):
            raise InputError(
                f"{second_path}: is the same video as {first_path}. Record each crate separately. "
                f"{MODEL_UNCHANGED_MESSAGE}"
            )
    example_sets = {class_name: ExampleSet(class_name) for class_name, _ in videos}
    if len(example_sets) > MAX_CLASS_COUNT:
        raise InputError(
            f"The videos have {len(example_sets)} classes, over the limit of {MAX_CLASS_COUNT}. Merge some classes."
        )
    sites = [load_site_for_video(site_file, video) for _, video in labelled_videos]
    require_empty_directory(output_directory)
    base_bundle = read_model_bundle(model_directory or sites[0].models)
    model = instantiate_model(base_bundle)
    for (class_name, video), site in zip(labelled_videos, sites, strict=True):
        with open_progress(f"Processing {video.path.name}") as report_progress:
            collect_video_examples(video, site, model, example_sets[class_name], report_progress)
    result = train_and_cross_validate(list(example_sets.values()), model.taught_head, loss_pct)
    write_model_bundle(build_taught_bundle(model, result) if result.is_improvement else base_bundle, output_directory)
    return result
