"""Calibrate simulated machines through a terminal, with one answer in ten wrong, and sort with each saved site.

python benchmarks/commissioning.py [MACHINE_COUNT] [TUBER_COUNT]
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from spudsort.inference.model import load_model
from spudsort.site_loader import load_site
from spudsort_calibration.backends.ground_truth import GroundTruth

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
from scripted_technician import (
    ScriptedTechnician,
    answer_prompts,
    compute_max_position_error_mm,
    compute_origin_shift_mm,
    simulate_sorting,
    spawn_wizard,
)


def main(machine_count: int = 6, tuber_count: int = 150) -> None:
    for seed in range(machine_count):
        ground_truth = GroundTruth.from_seed(seed)
        technician = ScriptedTechnician(seed)
        with TemporaryDirectory() as working_directory:
            wizard = spawn_wizard("--practice", "--seed", seed, cwd=working_directory)
            transcript = answer_prompts(wizard, technician)
            if wizard.exitstatus:
                sys.exit(transcript[-2000:])
            site = load_site(Path(working_directory, "spudsort-practice", "site.yaml"))
        sorting_score = simulate_sorting(site, ground_truth, load_model(), tuber_count)
        true_site = ground_truth.site
        camera_x_mm = site.geometry.camera_mm[0] + compute_origin_shift_mm(site, true_site)
        row = {
            "seed": seed,
            "tilt_deg": round(ground_truth.tilt_deg),
            "open_ms": round(ground_truth.open_ms),
            "shots": technician.shot_count,
            "wrong_answers": technician.wrong_answer_count,
            "position_mm": round(compute_max_position_error_mm(site, true_site), 2),
            "plumb_point_mm": round(camera_x_mm - true_site.geometry.camera_mm[0], 2),
            "targeted": sorting_score.targeted_count,
            "hit": sorting_score.hit_count,
        }
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
