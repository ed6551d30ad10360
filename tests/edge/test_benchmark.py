"""`spudsort bench`, and the timed replay that it runs."""

import json
import time
from dataclasses import fields

from fake_belt import Block, FakeBelt, FakeDetector, run_spudsort

from spudsort.benchmark import report, stage_timing
from spudsort.benchmark.stage_timing import TimedReplayRunner, Timings
from spudsort.benchmark.throughput import BenchmarkRun, find_max_sustained_rates
from spudsort.cameras.base import Frame
from spudsort.inference.model import Model


class FakeClock:
    """Replaces the `time` module with a `perf_counter` that the test advances."""

    now_s = 0.0
    process_time = time.process_time

    def perf_counter(self):
        return self.now_s


def test_bench_reports_stage_times_and_writes_a_plot(tmp_path, capsys):
    options = ("--rate", 20, "--seconds", 0.5, "--threads", 1, "--models", "mobilenetv3-yolov3")
    result = json.loads(run_spudsort("bench", *options, "--plot", tmp_path / "plot.svg", "--json").stdout)
    (run,) = result["runs"]
    assert 0 < run["tubers"] <= 10  # a slow computer drops frames
    assert run["stage_ms_per_frame"].keys() >= {"detect", "track", "inspect", "schedule"}
    assert sum(run["stage_ms_per_frame"].values()) <= run["cpu_ms_per_frame"] + 0.02
    assert result["edge_lateness"]["edges"] > 10
    assert "tubers per second" in (tmp_path / "plot.svg").read_text()
    report.print_report(result)
    assert "mobilenetv3-yolov3 on 1 thread(s) sustains" in capsys.readouterr().out


def test_slow_detector_drops_frames_and_misses_the_tuber(monkeypatch):
    class SlowDetector(FakeDetector):
        def detect_objects(self, image):
            clock.now_s += detection_duration_s
            return super().detect_objects(image)

    clock = FakeClock()
    monkeypatch.setattr(stage_timing, "time", clock)
    results = {}
    for detection_duration_s in (0.005, 0.6):
        belt = FakeBelt([Block(-100, 200, is_defective=True)])
        runner = TimedReplayRunner(belt.site, Model(SlowDetector()))
        belt.runner = runner
        for frame_index in range(45):
            runner.submit_frame(Frame(belt.render_frame(frame_index / 30), frame_index / 30))
        runner.finish_replay()
        assert "camera_lost" not in [fault.name for fault in runner.faults]
        results[detection_duration_s] = runner.dropped_frame_count > 0, belt.is_hit(belt.blocks[0])
    assert results == {0.005: (False, True), 0.6: (True, False)}


def test_measured_load_reduces_the_detection_passes(monkeypatch):
    class SlowRunner(TimedReplayRunner):
        def _run_iteration(self, *arguments, **keywords):
            clock.now_s += frame_duration_s
            super()._run_iteration(*arguments, **keywords)

    clock = FakeClock()
    monkeypatch.setattr(stage_timing, "time", clock)
    belt = FakeBelt([])
    detection_counts = {}
    for frame_duration_s in (0.01, 0.033):
        runner = SlowRunner(belt.site, Model(FakeDetector()))
        for frame_index in range(135):
            if frame_index == 90:
                runner.detection_count = 0
            runner.submit_frame(Frame(belt.render_frame(frame_index / 30), frame_index / 30))
        assert (runner.dropped_frame_count, runner.faults) == (0, [])
        detection_counts[frame_duration_s] = runner.detection_count
    assert 0 < detection_counts[0.033] < 0.7 * detection_counts[0.01]


def test_rate_is_sustained_only_if_all_lower_rates_are():
    def make_run(model_name, rate, hit_pct):
        default_fields = dict.fromkeys((field.name for field in fields(Timings)), 1)
        return BenchmarkRun(Timings(**default_fields | {"model_name": model_name, "tubers_per_s": rate}), hit_pct, 100)

    runs = [
        make_run("a", 10, 100),
        make_run("b", 10, 100),
        make_run("a", 50, 98),
        make_run("b", 50, 99),
        make_run("a", 100, 100),
    ]
    assert find_max_sustained_rates(runs) == [("a", 1, 10, False), ("b", 1, 50, True)]
