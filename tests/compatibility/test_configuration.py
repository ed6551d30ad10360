"""Every released key of site.yaml, of a recipe and of a `--describe` file must still be accepted."""

from pathlib import Path

import pytest
import yaml
from compatibility.harness import SITE, TAUGHT_MODEL, run_command, run_json_command

BASE_MODEL = TAUGHT_MODEL.with_name("base")
OPTIONAL_SITE_KEYS = """
camera:
  source: v4l2
  device: 0
  pipeline: null
  scene: flat
  size_px: [416, 256]
  fps: 15
  exposure_us: 800
  gain: 1
  colour_gains: [2.0, 1.8]
  white_balance_k: 5000
  focus_dioptres: 1.1
  correction: {blue: [[1, 1], [1, 1]], green: [[1, 1], [1, 1]], red: [[1, 1], [1, 1]]}
  stamp_delay_ms: 1
  latency_ms: 30
belt:
  width_mm: 256
  speed_mm_s: 300
  end_mm: 380
  rollers: {pitch_mm: 60, diameter_mm: 50, turn_ratio: 1}
ejectors:
  - {pin: 9, x_mm: 400, y_mm: [0, 256], open_ms: 10, close_ms: 8, bank: waste}
valves: {driver: gpiod, chip: pinctrl-rp1, active_low: false, longest_pulse_ms: 250, duty_pct: 50}
signals: {heartbeat_pin: 12, feed_permit_pin: 13, air_pin: 5, guard_pin: 6}
encoder: {pin: 16, mm_per_count: 0.5}
records: {limit_mb: 100, samples_mb: 50}
web: {host: 127.0.0.1, port: 8470, names: [sorter]}
recipe: table
"""
FULL_RECIPE = """
format: 1
defects:
  protrusion: {sensitivity: 50, bank: small}
  depression: {sensitivity: 50}
  imbalance: {sensitivity: 50}
  foreign: {sensitivity: 50}
  damaged: {serious_only: true}
  greening: {tolerated_pct: 5, bank: small}
  black_dot: {tolerated_pct: 25}
  common_scab: {tolerated_pct: 15}
  black_scurf: {sensitivity: 60}
  rot: {sensitivity: 50}
  others: {sensitivity: 50}
undersize: {mesh_mm: 10, length_mm: 10, width_mm: 10, weight_g: 10, bank: small}
oversize: {mesh_mm: 200, length_mm: 200, width_mm: 200, weight_g: 2000, bank: waste}
uninspected: {bank: waste}
"""
DESCRIPTION = """
classes: [apple, pear]
heads: [{stride_px: 32, anchors_px: [[10, 13]]}]
size: 416
channels: rgb
offset: 0
divisor: 255
class_output: logistic
centre_scale: 1
size_scale: 1
"""


def replay_with_recipe(video, recipe_text):
    """Return the distinct (grade, bank) pairs of the tubers in `video`."""
    Path("recipe.yaml").write_text(recipe_text)
    result = run_json_command("spudsort replay --recipe recipe.yaml --site", SITE, "--models", BASE_MODEL, video)
    return {(tuber["grade"], tuber["bank"]) for tuber in result["tubers"]}


def test_every_site_key_is_accepted():
    site = yaml.safe_load(SITE.read_text()) | yaml.safe_load(OPTIONAL_SITE_KEYS) | {"models": str(BASE_MODEL)}
    site["geometry"]["lens"] = {"focal_px": 1000, "centre_px": [208, 128], "distortion": [0, 0, 0, 0, 0]}
    site["geometry"]["landmarks"] = [{"px": [0, 0], "step_px": 1, "grey": "AZaz" * 75}]
    Path("site.yaml").write_text(yaml.safe_dump(site))
    result = run_json_command("spudsort check --site site.yaml")
    assert (result["ejectors"], result["network"], result["recipe"]) == (1, "threshold", "table")


def test_every_recipe_key_is_accepted(belt_video):
    assert replay_with_recipe(belt_video, FULL_RECIPE) == {("normal", None), ("blemished", "small")}


@pytest.mark.parametrize(("grade", "limit"), [("undersize", "mesh_mm: 100"), ("oversize", "weight_g: 20")])
def test_size_limit_assigns_its_grade(belt_video, grade, limit):
    recipe_text = f"defects: {{others: {{sensitivity: 0}}}}\n{grade}: {{{limit}, bank: small}}"
    assert replay_with_recipe(belt_video, recipe_text) == {(grade, "small")}


def test_every_description_key_is_accepted():
    """The description is validated before `--keep` is looked up in its classes, and before the model is opened."""
    Path("description.yaml").write_text(DESCRIPTION)
    command = "spudsort-tools quantize model.h5 dataset --describe description.yaml --out out --keep plum"
    assert "apple, pear" in run_command(command, expected_status=2).stderr
