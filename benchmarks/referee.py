"""Score the sorter with an external referee: a directory that holds film.py, film_conditions.py and score.py.

    python benchmarks/referee.py REFEREE CUTOUTS CLIPS [--scenes NAME ...] [--encoder] [--seeds 1 2 3 4 5]

Clips are rendered once and cached in CLIPS. Counts are pooled over the seeds; a percentile is their maximum.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

BASE_SCENES = ("steady", "tilted", "dense", "drift", "stop", "empty")  # film_conditions.py renders all other scenes
SUMMED_KEYS = ("tubers", "missed", "extra", "uninspected", "ejected", "pulses", "reverse_pulses")
PERCENTILE_KEYS = ("position_p95_mm", "length_p95_mm", "width_p95_mm")
WEIGHT_KEYS = {
    "hit_pct": "ejected",
    "collateral_pct": "kept",
    "bad_removed_pct": "bad",
    "good_lost_pct": "good",
    "open_mm_per_eject": "ejected",
}


def run_python(*arguments: object) -> str:
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def score_clip(args: argparse.Namespace, scene: str, seed: int) -> tuple[dict[str, float], set[str]]:
    """Return the referee's metrics for one clip, and the names of the faults that the sorter raised."""
    clip = args.clips / f"{scene}{'+encoder' * args.encoder}-{seed}"
    if not (clip / "truth.json").exists():
        script = "film.py" if scene in BASE_SCENES and not args.encoder else "film_conditions.py"
        run_python(args.referee / script, scene, args.cutouts, clip, "--seed", seed, *["--encoder"] * args.encoder)
    model_options = ["--models", args.models] if args.models else []
    output = run_python(
        "-m", "spudsort", "replay", clip / "belt.avi", "--site", clip / "site.yaml", "--json", *model_options
    )
    (clip / "result.json").write_text(output)
    result = json.loads(output)
    scores = json.loads(run_python(args.referee / "score.py", clip / "truth.json", clip / "result.json"))
    bad_count = sum(tuber["label"] == "bad" for tuber in json.loads((clip / "truth.json").read_text())["tubers"])
    metrics = {key: value or 0 for key, value in scores.items()}
    metrics |= {"bad": bad_count, "good": scores["tubers"] - bad_count, "kept": scores["tubers"] - scores["ejected"]}
    metrics |= {key: result[key] for key in ("cpu_s", "frames", "uninspected")}
    return metrics, {fault["name"] for fault in result["faults"]}


def pool_metrics(clips: list[dict[str, float]]) -> dict[str, float]:
    def sum_metric(key: str) -> float:
        return sum(clip[key] for clip in clips)

    def average_metric(key: str, weight_key: str) -> float:
        return round(sum(clip[key] * clip[weight_key] for clip in clips) / max(sum_metric(weight_key), 1), 2)

    return (
        {key: sum_metric(key) for key in SUMMED_KEYS}
        | {key: max(clip[key] for clip in clips) for key in PERCENTILE_KEYS}
        | {key: average_metric(key, weight_key) for key, weight_key in WEIGHT_KEYS.items()}
        | {"cpu_ms_per_frame": round(1000 * sum_metric("cpu_s") / sum_metric("frames"), 2)}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("referee", "cutouts", "clips"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--scenes", nargs="+", default=BASE_SCENES)
    parser.add_argument("--encoder", action="store_true", help="add a single-channel encoder")
    parser.add_argument("--models", type=Path)
    args = parser.parse_args()
    for scene in args.scenes:
        metrics, faults = zip(*(score_clip(args, scene, seed) for seed in args.seeds), strict=True)
        fault_counts = {name: sum(name in names for names in faults) for name in sorted(set().union(*faults))}
        print(json.dumps({"scene": scene, **pool_metrics(list(metrics)), "clips_with_fault": fault_counts}), flush=True)


if __name__ == "__main__":
    main()
