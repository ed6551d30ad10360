"""Measure the recall, on the emulator's rollers, of skin defects that face down on entering the detection region.

python benchmarks/hidden_faces.py [TUBER_COUNT] [SEED]
"""

import json
import math
import sys
from dataclasses import replace

from spudsort.emulator.conveyor import EmulatedConveyor
from spudsort.emulator.layout import ACTUAL_SPEED_RATIO
from spudsort.emulator.scenarios import SCENARIOS
from spudsort.emulator.scoring import match_tubers
from spudsort.inference.model import load_model
from spudsort.labels import BLEMISHED, INJURY
from spudsort.replay_runner import ReplayRunner

SKIN_GRADES = (INJURY, BLEMISHED)


def measure_recall(tuber_count: int = 900, seed: int = 0) -> dict[str, float]:
    scenario = replace(SCENARIOS["rollers"], defect_fraction=1)
    conveyor = EmulatedConveyor(scenario, tuber_count, seed)
    runner = ReplayRunner(conveyor.site, load_model())
    for frame, exposed_at_s in conveyor.iter_frames():
        runner.process_frame(frame, exposed_at_s)
    runner.finish_replay()
    matched_tubers = match_tubers(scenario, conveyor.trajectories, runner.tubers)
    hidden_count = 0
    detected_count = 0
    for index, trajectory in enumerate(conveyor.trajectories):
        entry_mm = runner.sorter.region.start_mm + trajectory.radius_mm - trajectory.belt_offset_mm
        entry_s = entry_mm / (ACTUAL_SPEED_RATIO * scenario.speed_mm_s)
        roll_rad = trajectory.initial_roll_rad + trajectory.compute_roll_rad(scenario, entry_s)
        if trajectory.grade in SKIN_GRADES and math.cos(roll_rad) < 0:  # the defect faces up at a roll of 0
            hidden_count += 1
            detected_count += index in matched_tubers and matched_tubers[index].verdict.grade in SKIN_GRADES
    return {"initially_hidden": hidden_count, "recall_pct": round(100 * detected_count / max(hidden_count, 1), 1)}


if __name__ == "__main__":
    print(json.dumps(measure_recall(*map(int, sys.argv[1:]))))
