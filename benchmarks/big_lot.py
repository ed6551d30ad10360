"""Record one lot of synthetic tubers in a new state directory, and time `spudsort report` on that lot.

python benchmarks/big_lot.py STATE_DIRECTORY [TUBER_COUNT]
"""

import json
import random
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from spudsort.grading.evidence import Evidence
from spudsort.grading.recipe import Recipe
from spudsort.labels import DEFECTS
from spudsort.records.recorder import Recorder
from spudsort.records.value_types import GradingConfig, HandCount, Lot
from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import GradedTuber
from spudsort.state_directory import DATABASE_FILE_NAME
from spudsort.tracking.track import Motion
from spudsort.vision.detection_region import Observation
from spudsort.vision.tuber_size import estimate_mesh_mm, estimate_weight_g

DEFAULT_TUBER_COUNT = 1_000_000
TEMPLATE_COUNT = 5000  # distinct tubers, which the lot repeats with new ids
DATABASE_LIMIT_MB = 1000


def generate_tuber(rng: random.Random) -> GradedTuber:
    width_mm = rng.uniform(20, 110)
    length_mm = 1.4 * width_mm
    evidence = Evidence(
        observation_count=3,
        inspection_count=1,
        overlap_fraction=0,
        length_mm=length_mm,
        width_mm=width_mm,
        mesh_mm=estimate_mesh_mm(width_mm),
        weight_g=estimate_weight_g(length_mm, width_mm),
        solidity=1,
        probabilities={defect: rng.random() ** 20 for defect in DEFECTS},
        area_fractions={},
        serious_defects=(),
    )
    observation = Observation(
        x_mm=0,
        y_mm=300,
        along_mm=length_mm,
        across_mm=width_mm,
        length_mm=length_mm,
        width_mm=width_mm,
        score=0.9,
        probabilities=np.zeros(1),
        overlap_fraction=0,
    )
    verdict = Recipe("default").grade_evidence(evidence)
    is_late = rng.random() < 0.1
    reject_fate = Fate.LATE if is_late else Fate.EJECTED
    return GradedTuber(
        tuber_id=0,
        x_mm=0,
        motion=Motion(at_s=0, belt_offset_mm=0, y_mm=300),
        observation=observation,
        evidence=evidence,
        verdict=verdict,
        fate=reject_fate if verdict.reject else Fate.PASSED,
        image=np.frombuffer(rng.randbytes(12 * 12 * 3), np.uint8).reshape(12, 12, 3),
    )


def record_lot(state_directory: Path, tuber_count: int) -> None:
    """Create `state_directory`, with a database that holds one lot of `tuber_count` tubers."""
    rng = random.Random(0)
    templates = [generate_tuber(rng) for _ in range(TEMPLATE_COUNT)]
    state_directory.mkdir()
    with closing(Recorder(state_directory / DATABASE_FILE_NAME, DATABASE_LIMIT_MB)) as recorder:
        recorder.set_context(Lot("big", "Big"), GradingConfig("default", "", (), "none", "emulator"))
        for first_id in range(0, tuber_count, TEMPLATE_COUNT):
            batch = templates[: tuber_count - first_id]
            recorder.add_tubers(replace(tuber, tuber_id=tuber_id) for tuber_id, tuber in enumerate(batch, first_id))
            recorder.flush()
        recorder.save_hand_counts(1, {"kept": HandCount(98, 2), "waste": HandCount(5, 95)})


def main() -> None:
    state_directory = Path(sys.argv[1])
    record_lot(state_directory, int(sys.argv[2]) if sys.argv[2:] else DEFAULT_TUBER_COUNT)
    for report_format in ("json", "csv", "html"):
        report_path = state_directory / f"report.{report_format}"
        options = ["--state", str(state_directory), "--out", str(report_path)]
        started_s = time.monotonic()
        subprocess.run([sys.executable, "-m", "spudsort", "report", *options], check=True, stdout=subprocess.DEVNULL)
        print(json.dumps({"format": report_format, "seconds": round(time.monotonic() - started_s, 2)}))


if __name__ == "__main__":
    main()
