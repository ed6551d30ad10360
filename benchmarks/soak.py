"""Run synthetic tubers through the sorter, the shot scheduler and the recorder, and report memory and database size.

    python benchmarks/soak.py [TUBER_COUNT]

There is no rendering or inference: boxes come from each tuber's true position, and belt travel from an exact encoder.
"""

import json
import resource
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from spudsort.arrays import Image
from spudsort.config.site import EncoderConfig
from spudsort.emulator.layout import FRAME_SIZE_PX, build_scenario_site
from spudsort.emulator.scenarios import Scenario
from spudsort.geometry.rectifier import Rectifier
from spudsort.inference.model import Model
from spudsort.inference.model_files import read_model_bundle
from spudsort.inference.yolo_decoder import Detections
from spudsort.records.recorder import Recorder
from spudsort.records.report_queries import read_lots
from spudsort.sorting.sorter import Sorter
from spudsort.valves.scheduler import ShotScheduler

DEFAULT_TUBER_COUNT = 1_000_000
SPEED_MM_S = 2000
FPS = 15
LANE_COUNT = 7
PITCH_MM = 80
DATABASE_LIMIT_MB = 20


class FakeDetector:
    """Detects a jittered grid of `tuber_count` tubers at `travel_mm`. Every fifth tuber has a defect."""

    spec = read_model_bundle().spec

    def __init__(self, tuber_count: int) -> None:
        self.tuber_count = tuber_count
        self.travel_mm = 0.0
        self.rectifier: Rectifier | None = None  # None during the sorter's warm-up, which gets no detections

    def detect_objects(self, image: Image) -> Detections:
        first_row = max(int(self.travel_mm / PITCH_MM) - 12, 0)
        end_index = min((first_row + 14) * LANE_COUNT, self.tuber_count) if self.rectifier else 0
        indices = np.arange(first_row * LANE_COUNT, end_index)
        x_mm = self.travel_mm - 500 - indices // LANE_COUNT * PITCH_MM + 8 * np.sin(indices)
        centres_mm = np.c_[x_mm, 60 + indices % LANE_COUNT * PITCH_MM + 8 * np.sin(1.7 * indices)]
        radii_mm = 24 + 6 * np.sin(2.3 * indices)[:, None]
        boxes_mm = np.hstack([centres_mm - radii_mm, centres_mm + radii_mm])
        boxes_px = self.rectifier.to_px(boxes_mm) if self.rectifier else boxes_mm
        probabilities = np.eye(len(self.spec.classes))[(indices % 5 == 0) * 4]
        return Detections(boxes_px, np.full(len(indices), 0.9), probabilities)


def print_resource_usage(graded_count: int, database_path: Path) -> None:
    memory_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    disk_mb = sum(path.stat().st_size for path in database_path.parent.iterdir()) / 1e6
    row = {"tubers": graded_count, "peak_mb": round(memory_mb, 1), "disk_mb": round(disk_mb, 1)}
    print(json.dumps(row), flush=True)


def run_soak_test(tuber_count: int, database_path: Path) -> None:
    site = build_scenario_site(Scenario(speed_mm_s=SPEED_MM_S, tilt_deg=0))
    camera = site.camera.model_copy(update={"fps": FPS})
    site = site.model_copy(update={"encoder": EncoderConfig(pin=4, mm_per_count=1), "camera": camera})
    # The grey level alternates, as the sorter discards detections on unchanged pixels as obstructions.
    frames = [np.full((*FRAME_SIZE_PX[::-1], 3), grey_level, np.uint8) for grey_level in (40, 120)]
    detector = FakeDetector(tuber_count)
    sorter = Sorter(site, Model(detector))
    detector.rectifier = sorter.region.rectifier
    scheduler = ShotScheduler(site.valves.limits)
    recorder = Recorder(database_path, DATABASE_LIMIT_MB)
    graded_count = 0
    shot_count = 0
    next_report_count = tuber_count // 10
    for frame_index in range(int((tuber_count / LANE_COUNT * PITCH_MM + 1500) / SPEED_MM_S * FPS)):
        now_s = frame_index / FPS
        detector.travel_mm = SPEED_MM_S * now_s
        frame_result = sorter.process_frame(frames[frame_index % 2], now_s, detector.travel_mm)
        scheduler.advance_time(now_s)
        scheduler.update_schedule(frame_result.belt, frame_result.shots)
        shot_count += len(scheduler.pop_started_shots())
        assert not scheduler.pop_dropped_shots()
        recorder.add_tubers(frame_result.tubers)
        graded_count += len(frame_result.tubers)
        if graded_count >= next_report_count:
            next_report_count += tuber_count // 10
            print_resource_usage(graded_count, database_path)
    recorder.close()
    lots = read_lots(database_path)
    recorded_count = sum(lot.tuber_count for lot in lots)
    ejected_count = sum(lot.ejected_count for lot in lots)
    print(json.dumps({"recorded": recorded_count, "ejected": ejected_count, "shots": shot_count}))
    if recorded_count != tuber_count:
        sys.exit(f"{recorded_count} tubers were recorded, but {tuber_count} were generated")


if __name__ == "__main__":
    with TemporaryDirectory() as state_directory:
        run_soak_test(
            int(sys.argv[1]) if sys.argv[1:] else DEFAULT_TUBER_COUNT, Path(state_directory, "records.sqlite")
        )
