"""Measure the false-reject rate of rotating tubers against their inspection count, on photographed good tubers.

python benchmarks/false_rejects.py CUTOUTS [--figure docs/images/false-rejects.png] [--sweep]

CUTOUTS is a cut-out directory with the sources `hybrid` and `bogura`, on which no built-in model was trained. Nearby
photos in a sequence mostly show one tuber, and are used as its inspections. The labels do not identify tubers, so some
sets of inspections mix two. `--sweep` prints the table from which the `FusionLimits` values were chosen.
"""

import argparse
import csv
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import cycle, groupby, product
from pathlib import Path

import cv2
import numpy as np

from spudsort.arrays import Image
from spudsort.grading.detection_summary import DetectionSummary
from spudsort.grading.margin_fusion import DETECTOR_LIMITS, INSPECTOR_LIMITS, FusionLimits
from spudsort.grading.score_fusion import compute_inspection_margins, score_detections, score_inspections
from spudsort.inference.model import Model, load_model
from spudsort.sorting.sorter import LOCALIZATION_SCALE
from spudsort.vision.crop import UNIT_SQUARE, crop_square
from spudsort.vision.detection_region import Observation
from spudsort.vision.inspection import Inspection

# The photo index stride between inspections, by source. Adjacent photos of `hybrid` show almost the same side.
PHOTO_STRIDES = {"hybrid": 2, "bogura": 1}
INSPECTION_COUNTS = (1, 2, 3, 4, 5, 6)
SWEEP_INSPECTION_COUNT = 4
SCENE_MM = 128
PX_PER_MM = 2
ROLLER_PITCH_MM = 76
MAX_BLUR_MM = 2.5


@dataclass(frozen=True, slots=True)
class PhotoResult:
    summary: DetectionSummary
    inspection: Inspection


def render_scene(cutout: Image, rng: np.random.Generator) -> Image:
    """Paste the BGRA `cutout` at the centre of shaded rollers, with random size, exposure, motion blur and noise."""
    size_px = SCENE_MM * PX_PER_MM
    phase = np.arange(size_px) / (ROLLER_PITCH_MM * PX_PER_MM) + rng.random()
    rollers = rng.uniform(30, 150) * (0.2 + 0.8 * np.abs(np.sin(np.pi * phase)))
    scale = rng.uniform(55, 90) * PX_PER_MM / max(cutout.shape)
    cutout = cv2.resize(cutout, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    centre = np.array(cutout.shape[1::-1]) / 2
    transform = cv2.getRotationMatrix2D(centre.tolist(), rng.uniform(0, 360), 1)
    transform[:, 2] += size_px / 2 - centre
    layer = cv2.warpAffine(cutout, transform, (size_px, size_px)).astype(np.float32)
    alpha = layer[..., 3:] / 255
    scene = alpha * layer[..., :3] + (1 - alpha) * rollers[None, :, None]
    blurred = cv2.blur(scene, (1 + int(rng.uniform(0, MAX_BLUR_MM) * PX_PER_MM), 1))
    return (blurred * rng.uniform(0.7, 1.1) + rng.normal(0, 2, scene.shape)).clip(0, 255).astype(np.uint8)


def run_networks(scene: Image, model: Model) -> PhotoResult | None:
    """Run both networks on `scene` at the sorter's scales. Return None if either finds no tuber."""
    detector = model.detector
    inspector = model.inspector
    assert inspector
    stride_px = detector.spec.stride_px
    size_px = round(SCENE_MM * LOCALIZATION_SCALE * detector.spec.input.px_per_mm / stride_px) * stride_px
    detections = detector.detect_objects(cv2.resize(scene, (size_px, size_px), interpolation=cv2.INTER_AREA))
    if not len(detections):
        return None
    index = detections.scores.argmax()
    top_left, bottom_right = detections.boxes[index].reshape(2, 2) * len(scene) / size_px
    crop_size_px = inspector.spec.margin * (bottom_right - top_left).max()
    corners_px = (top_left + bottom_right - 1) / 2 + crop_size_px * UNIT_SQUARE
    output = inspector.inspect_crop(crop_square(scene, corners_px, inspector.spec.side_px))
    if output is None:
        return None
    observation = Observation(
        x_mm=0,
        y_mm=0,
        along_mm=0,
        across_mm=0,
        length_mm=0,
        width_mm=0,
        score=1,
        probabilities=detections.probabilities[index],
        overlap_fraction=0,
    )
    summary = DetectionSummary.from_observation(observation, detector.spec)
    inspection = Inspection(
        output=output,
        detector_margin=summary.last_margin,
        contour_mm=output.contour_px,
        length_mm=0,
        width_mm=0,
        solidity=1,
    )
    return PhotoResult(summary, inspection)


def process_sequences(cutout_directory: Path, label: str, model: Model) -> dict[str, list[list[PhotoResult]]]:
    """Return the results for the cut-outs with `label`: for each source, a list of sequences in capture order."""
    with (cutout_directory / "labels.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["source"] in PHOTO_STRIDES and row["label"] == label]
    rows.sort(key=lambda row: (row["group"], row["file"]))
    rng = np.random.default_rng(0)
    sequences: dict[str, list[list[PhotoResult]]] = {}
    for (source, _), sequence_rows in groupby(rows, key=lambda row: (row["source"], row["group"])):
        results = []
        for row in sequence_rows:
            cutout = cv2.imread(str(cutout_directory / row["file"]), cv2.IMREAD_UNCHANGED)
            assert cutout is not None, f"{row['file']} is not a readable image"
            if result := run_networks(render_scene(cutout, rng), model):
                results.append(result)
        sequences.setdefault(source, []).append(results)
    return sequences


Tuber = Sequence[PhotoResult]


def build_tubers(sequences: Sequence[Sequence[PhotoResult]], inspection_count: int, stride: int) -> list[Tuber]:
    """Return every set of `inspection_count` results that are `stride` apart within one of `sequences`."""
    span = (inspection_count - 1) * stride + 1
    return [
        sequence[start : start + span : stride] for sequence in sequences for start in range(len(sequence) - span + 1)
    ]


def score_tuber(tuber: Tuber, model: Model, rule: str, limits: FusionLimits | None = None) -> float:
    """Return the margin of `tuber` under `rule`, with `limits` or else the sorter's default limits."""
    assert model.inspector
    summary = reduce(DetectionSummary.merge_with, (result.summary for result in tuber))
    inspections = [result.inspection for result in tuber]
    spec = model.inspector.spec
    if rule == "maximum":
        return float(compute_inspection_margins(summary, inspections, spec, is_rotating=True).max())
    if rule == "fused":
        return score_inspections(
            summary, inspections, spec, is_rotating=True, limits=limits or INSPECTOR_LIMITS
        ).overall_margin
    if rule == "detector only, maximum":
        return summary.max_margin
    return score_detections(summary, model.detector.spec.classes, limits or DETECTOR_LIMITS).overall_margin


def compute_rejected_pct(tubers: Sequence[Tuber], compute_margin: Callable[[Tuber], float]) -> float:
    return round(100 * float(np.mean([compute_margin(tuber) > 0 for tuber in tubers])), 1)


def plot_rates(rates: dict[str, dict[str, list[float]]], path: Path) -> None:
    """Plot the false rejects of the full model, with a panel for each source in `rates`."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    for axes, source in zip(figure.subplots(1, len(PHOTO_STRIDES)), PHOTO_STRIDES, strict=True):
        for rule, colour in (("maximum", "0.55"), ("fused", "C0")):
            axes.plot(INSPECTION_COUNTS, rates[source][rule], marker="o", color=colour, label=rule)
        axes.set(
            title=f"{source} (photographed)", xlabel="inspections", ylabel="good tubers rejected, %", ylim=(0, None)
        )
        axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cutout_directory", type=Path, metavar="CUTOUTS")
    parser.add_argument("--figure", type=Path)
    parser.add_argument("--sweep", action="store_true")
    arguments = parser.parse_args()

    model = load_model()
    good_sequences = process_sequences(arguments.cutout_directory, "good", model)
    tubers = {
        source: {count: build_tubers(good_sequences[source], count, stride) for count in INSPECTION_COUNTS}
        for source, stride in PHOTO_STRIDES.items()
    }
    rotten_sequences = process_sequences(arguments.cutout_directory, "bad", model)["bogura"]
    rotten_results = [result for sequence in rotten_sequences for result in sequence]
    tubers["one rotten side"] = {
        count: [[rotten, *good[1:]] for rotten, good in zip(rotten_results, cycle(good_tubers))]
        for count, good_tubers in tubers["bogura"].items()
    }

    rates: dict[str, dict[str, list[float]]] = {name: {} for name in tubers}
    for name, rule in product(tubers, ("maximum", "fused", "detector only, maximum", "detector only, fused")):
        compute_margin = partial(score_tuber, model=model, rule=rule)
        rates[name][rule] = [compute_rejected_pct(tubers[name][count], compute_margin) for count in INSPECTION_COUNTS]
        print(json.dumps({"tubers": name, "rule": rule, "rejected_pct_by_inspection_count": rates[name][rule]}))
    if arguments.figure:
        plot_rates(rates, arguments.figure)
    if arguments.sweep:
        for rule, mean_limit, peak_limit in product(
            ("fused", "detector only, fused"), (0, 0.7), (2.4, 3.0, 3.6, 4.2, 4.8)
        ):
            compute_margin = partial(score_tuber, model=model, rule=rule, limits=FusionLimits(mean_limit, peak_limit))
            rejected_pct = {
                name: compute_rejected_pct(tubers[name][SWEEP_INSPECTION_COUNT], compute_margin) for name in tubers
            }
            print(json.dumps({"rule": rule, "mean_limit": mean_limit, "peak_limit": peak_limit} | rejected_pct))


if __name__ == "__main__":
    main()
