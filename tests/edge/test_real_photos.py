"""Black-box tests on real tubers. The data is third-party, so the tests are skipped where it is absent."""

import json
import subprocess
import sys
from pathlib import Path

from fake_belt import run_spudsort


def test_grade_finds_exactly_the_tubers_in_the_photos(external_data):
    results = json.loads(run_spudsort("grade", external_data / "data/photos", "--json").stdout)
    assert [len(result["tubers"]) for result in results] == [4, 4, 10, 10, 10]


def test_referee_benchmark_meets_the_count_position_and_hit_limits(external_data, tmp_path):
    script = Path(__file__).parents[2] / "benchmarks/referee.py"
    command = [sys.executable, script, external_data / "referee", external_data / "data/cutouts/check", tmp_path]
    lines = subprocess.check_output([*command, "--seeds", "9", "--scenes", "tilted", "stop", "empty"], text=True)
    *loaded_scenes, empty_scene = map(json.loads, lines.splitlines())
    assert (empty_scene["extra"], empty_scene["pulses"]) == (0, 0)
    for scene in loaded_scenes:
        assert scene["missed"] + scene["extra"] <= 0.005 * scene["tubers"]
        assert scene["position_p95_mm"] <= 4
        assert scene["hit_pct"] >= 99.5
        assert scene["collateral_pct"] <= 0.5


def test_disabling_a_shape_defect_hides_no_skin_defect(external_data):
    recipe = external_data / "cases/recipes/allow-long-shapes.yaml"
    results = json.loads(
        run_spudsort("grade", external_data / "cases/long-and-diseased", "--recipe", recipe, "--json").stdout
    )
    assert sum(tuber["grade"] == "blemished" for result in results for tuber in result["tubers"]) >= 12
