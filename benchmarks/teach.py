"""Measure the error sum (bad tubers missed plus good tubers lost) on held-out tubers, before and after teaching.

    python benchmarks/teach.py synthetic [--scene rollers]
    python benchmarks/teach.py photographed REFEREE CUTOUTS CLIPS [--muddy]

`synthetic` uses a two-coloured variety under greenish lighting; no built-in network was trained on either.
`photographed` has the referee render healthy cut-outs, with and without defect textures from other photographs. Skins
and defects are split into four folds by source image, and each fold is tested after teaching on the other three.
`--muddy` adds synthetic dark soil to every cut-out. Each result is the mean of eight trials with 50 examples per class.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from referee import run_python

from spudsort.arrays import Image
from spudsort.config.site import Site
from spudsort.emulator.conveyor import EmulatedConveyor
from spudsort.emulator.noise import apply_linear_ramp
from spudsort.emulator.scenarios import SCENARIOS
from spudsort.emulator.skin_texture import VARIETIES, Variety
from spudsort.inference.model import load_model
from spudsort.inference.taught_head import TaughtHead
from spudsort.labels import MALFORMATIONS
from spudsort.media.video import Video
from spudsort.site_loader import load_site_for_video
from spudsort.sorting.sorter import Sorter
from spudsort.teaching.cross_validation import train_and_cross_validate
from spudsort.teaching.examples import GOOD_CLASS, REJECTS_CLASS, Example, ExampleSet, get_inspector_spec

EXAMPLES_PER_CLASS = 50
TRIAL_COUNT = 8
FOLD_COUNT = 4
TWO_COLOURED_VARIETY = Variety((120, 170, 200), (80, 60, 120), 0.7, 0.1)
SOIL_BGR = (38, 50, 62)
LIGHTING_GAINS_BGR = {"unchanged": (1, 1, 1), "greenish": (0.7, 0.9, 0.75), "dim and cold": (0.6, 0.48, 0.38)}


class LabelledExamples(NamedTuple):
    good: list[Example]
    bad: list[Example]


class Trial(NamedTuple):
    training: LabelledExamples
    test: LabelledExamples


# Each builds the training classes from the good and the bad examples.
CLASS_BUILDERS: dict[str, Callable[[list[Example], list[Example]], list[ExampleSet]]] = {
    "two classes": lambda good, bad: [ExampleSet(GOOD_CLASS, good), ExampleSet(REJECTS_CLASS, bad)],
    "5% mislabelled": lambda good, bad: [
        ExampleSet(GOOD_CLASS, good[2:] + bad[:3]),
        ExampleSet(REJECTS_CLASS, bad[3:] + good[:2]),
    ],
    "good class only": lambda good, _: [ExampleSet(GOOD_CLASS, good)],
}


def collect_examples(site: Site, frames: Iterable[tuple[Image, float]], lighting: str) -> list[Example]:
    """Sort `frames`, pairs of an image and its exposure time, under `lighting`. Return an example for each tuber."""
    model = load_model()
    spec = get_inspector_spec(model)
    sorter = Sorter(site, model)
    example_set = ExampleSet(GOOD_CLASS)
    gains = np.array([*LIGHTING_GAINS_BGR[lighting], 0], float)
    for image, exposed_at_s in frames:
        example_set.add_examples(sorter.process_frame(cv2.multiply(image, gains), exposed_at_s), spec)
    example_set.add_examples(sorter.finalize_remaining_tracks(), spec)
    return example_set.examples


def collect_synthetic_examples(scene_name: str, tuber_count: int) -> LabelledExamples:
    VARIETIES["two-coloured"] = TWO_COLOURED_VARIETY

    def collect_class(*, defect_fraction: float, seed: int) -> list[Example]:
        scenario = replace(SCENARIOS[scene_name], varieties=("two-coloured",), defect_fraction=defect_fraction)
        conveyor = EmulatedConveyor(scenario, tuber_count, seed)
        return collect_examples(conveyor.site, conveyor.iter_frames(), "greenish")

    return LabelledExamples(collect_class(defect_fraction=0, seed=0), collect_class(defect_fraction=1, seed=1))


def add_defect(skin: Image, defect_images: list[Image], rng: np.random.Generator) -> Image:
    """Transfer one of `defect_images` onto `skin`. Retry until it is clearly visible, as some textures are faint."""
    from spudsort_tools.synthesis.inspector_sprites import MIN_VISIBLE_FRACTION, measure_changed_fraction
    from spudsort_tools.synthesis.texture_transfer import transfer_texture

    while True:
        bgra, mask = transfer_texture(skin.astype(np.float32), defect_images[rng.integers(len(defect_images))], rng)
        if measure_changed_fraction(skin.astype(np.float32), bgra, mask) >= 2 * MIN_VISIBLE_FRACTION:
            return bgra


def add_soil(bgra: Image, rng: np.random.Generator) -> Image:
    from spudsort_tools.synthesis.tuber_augmentation import to_skin

    skin = to_skin(bgra.astype(np.float32))
    noise = skin.generate_noise(9, rng) + 0.5 * skin.generate_noise(3, rng) + 0.3 * skin.generate_noise(1.2, rng)
    skin.blend_colour(0.7 * apply_linear_ramp(noise, 0.5, 1.2), np.array(SOIL_BGR, np.float32))
    return np.dstack([skin.colour, bgra[..., 3]])


def render_folds(referee_directory: Path, cutout_directory: Path, clips_directory: Path, *, has_soil: bool) -> None:
    """Render a clip for each class and fold into `clips_directory`, except those that already exist."""
    from spudsort_tools.dataset.cutouts import read_cutouts

    rng = np.random.default_rng(0)
    cutouts = read_cutouts(cutout_directory)
    healthy_images = [cutout.bgra for cutout in cutouts if cutout.kind == "sound"]
    # Several `terroir` files may show the same tuber, which would leak between folds.
    defect_images = [
        cutout.bgra
        for cutout in cutouts
        if cutout.kind not in ("sound", "", *MALFORMATIONS) and not cutout.name.startswith("terroir")
    ]
    for fold_index in range(FOLD_COUNT):
        good_images = healthy_images[fold_index::FOLD_COUNT]
        bad_images = [add_defect(skin, defect_images[fold_index::FOLD_COUNT], rng) for skin in 6 * good_images]
        for class_name, images in ((GOOD_CLASS, good_images), (REJECTS_CLASS, bad_images)):
            directory = clips_directory / f"{class_name}-{fold_index}"
            if (directory / "truth.json").exists():
                continue
            directory.mkdir(parents=True, exist_ok=True)
            rows = ["file,label"]
            for index, bgra in enumerate(images):
                image = add_soil(bgra, rng) if has_soil else bgra
                cv2.imwrite(str(directory / f"{index}.png"), image.clip(0, 255).astype(np.uint8))
                rows += [f"{index}.png,good", f"{index}.png,bad"]  # film.py samples from both labels
            (directory / "labels.csv").write_text("\n".join(rows))
            options = ["--seconds", 2, "--seed", fold_index]
            run_python(referee_directory / "film.py", "steady", directory, directory, *options)


def collect_fold_examples(clips_directory: Path, fold_index: int, lighting: str) -> LabelledExamples:
    def collect_class(class_name: str) -> list[Example]:
        video = Video(clips_directory / f"{class_name}-{fold_index}/belt.avi")
        site = load_site_for_video(video.path.with_name("site.yaml"), video)
        return collect_examples(site, ((frame.image, frame.exposed_at_s) for frame in video.iter_frames()), lighting)

    return LabelledExamples(collect_class(GOOD_CLASS), collect_class(REJECTS_CLASS))


def compute_rejected_pct(examples: list[Example], head: TaughtHead | None) -> float:
    """Return the percentage of `examples` that `head` rejects, or that the untaught model does if `head` is None."""

    def compute_margin(example: Example) -> float:
        if head is None:
            return example.untaught_margin
        margins, _ = head.score_inspections(example.inspections)
        return float(margins.max() if example.is_rotating else margins.mean())

    return 100 * float(np.mean([compute_margin(example) > 0 for example in examples]))


def sample_trials(pool: LabelledExamples, test_examples: LabelledExamples | None, trial_count: int) -> Iterator[Trial]:
    """Sample each trial's training examples from `pool`. `test_examples` defaults to the remainder of `pool`."""
    for seed in range(trial_count):
        good, bad = ([examples[i] for i in np.random.default_rng(seed).permutation(len(examples))] for examples in pool)
        yield Trial(
            training=LabelledExamples(good[:EXAMPLES_PER_CLASS], bad[:EXAMPLES_PER_CLASS]),
            test=test_examples or LabelledExamples(good[EXAMPLES_PER_CLASS:], bad[EXAMPLES_PER_CLASS:]),
        )


def build_cross_validation_trials(folds: list[LabelledExamples]) -> list[Trial]:
    trials: list[Trial] = []
    for test_fold in folds:
        training_folds = [fold for fold in folds if fold is not test_fold]
        pool = LabelledExamples(
            good=[example for fold in training_folds for example in fold.good],
            bad=[example for fold in training_folds for example in fold.bad],
        )
        trials += sample_trials(pool, test_fold, TRIAL_COUNT // FOLD_COUNT)
    return trials


def run_trial(example_sets: list[ExampleSet], test_examples: LabelledExamples) -> dict[str, float]:
    """Teach from `example_sets`. Return the timings, and the error rates on `test_examples` before and after."""
    started_s = time.monotonic()
    started_cpu_s = time.process_time()
    result = train_and_cross_validate(example_sets, None)
    metrics = {
        "wall_s": time.monotonic() - started_s,
        "cpu_s": time.process_time() - started_cpu_s,
        "improved": result.is_improvement,
        "suspected_mislabels": len(result.suspected_mislabels),
        "distinct_tubers": result.distinct_tuber_count,
    }
    for stage, head in (("before", None), ("after", result.head if result.is_improvement else None)):
        missed_pct = 100 - compute_rejected_pct(test_examples.bad, head)
        lost_pct = compute_rejected_pct(test_examples.good, head)
        metrics |= {f"{stage}_missed": missed_pct, f"{stage}_lost": lost_pct, f"{stage}_sum": missed_pct + lost_pct}
    estimate = result.accuracy_after
    assert estimate.good_lost
    estimated_missed_pct = 100 - estimate.bad_removed.pct if estimate.bad_removed else 0
    return metrics | {"estimated_sum": estimated_missed_pct + estimate.good_lost.pct}


def print_mean_metrics(dataset_name: str, trials: list[Trial]) -> None:
    for builder_name, build_classes in CLASS_BUILDERS.items():
        rows = [run_trial(build_classes(*trial.training), trial.test) for trial in trials]
        summary = {key: round(float(np.mean([row[key] for row in rows])), 1) for key in rows[0]}
        summary["max_after_sum"] = round(max(row["after_sum"] for row in rows), 1)
        print(json.dumps({"dataset": dataset_name, "training": builder_name} | summary), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=("synthetic", "photographed"))
    parser.add_argument("directories", type=Path, nargs="*")
    parser.add_argument("--scene", choices=SCENARIOS, default="flat")
    parser.add_argument("--tubers", type=int, default=130, help="tubers per class in synthetic mode")
    parser.add_argument("--muddy", action="store_true")
    args = parser.parse_args()
    cv2.setNumThreads(1)
    if args.mode == "synthetic":
        pool = collect_synthetic_examples(args.scene, args.tubers)
        print_mean_metrics(f"synthetic, {args.scene}", list(sample_trials(pool, None, TRIAL_COUNT)))
        return
    referee_directory, cutout_directory, clips_directory = args.directories
    dataset_name = "photographed"
    lightings = list(LIGHTING_GAINS_BGR)
    if args.muddy:
        dataset_name = "muddy"
        lightings = ["unchanged"]
        clips_directory /= "muddy"
    render_folds(referee_directory, cutout_directory, clips_directory, has_soil=args.muddy)
    for lighting in lightings:
        folds = [collect_fold_examples(clips_directory, fold_index, lighting) for fold_index in range(FOLD_COUNT)]
        print_mean_metrics(f"{dataset_name}, {lighting}", build_cross_validation_trials(folds))


if __name__ == "__main__":
    main()
