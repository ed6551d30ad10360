"""The emulator's rendering and scoring, and the default model on each scenario."""

from dataclasses import replace

import numpy as np
import pytest

from spudsort.emulator import raycast
from spudsort.emulator.conveyor import EmulatedConveyor
from spudsort.emulator.demo import run_demo
from spudsort.emulator.layout import BANK_X_MM, FEED_X_MM, build_scenario_site
from spudsort.emulator.object_factory import GRADE_BY_KIND, make_synthetic_object
from spudsort.emulator.scenarios import SCENARIOS, Scenario
from spudsort.emulator.scoring import EmulatedBank, match_tubers
from spudsort.emulator.trajectories import Trajectory
from spudsort.replay_runner import Pulse, ReplayRunner


def render_top_view(synthetic_object, roll_rad=0.0):
    x, y = np.meshgrid(*[np.arange(-70, 70, dtype=np.float32)] * 2)
    rays = np.dstack([x, y, np.full_like(x, -5000)])
    return raycast.render_object(
        synthetic_object,
        raycast.make_rotation_matrix((1, 0, 0), roll_rad),
        np.array([0, 0, 5000.0]),
        rays,
        raycast.Light(),
    )


@pytest.mark.parametrize("kind", GRADE_BY_KIND)
def test_each_kind_renders_at_its_length_with_a_visible_defect(kind):
    rendered = render_top_view(make_synthetic_object(kind, 90, np.random.default_rng(3)))
    assert (rendered.alpha > 0.5).any(axis=0).sum() == pytest.approx(90, abs=3)
    assert (rendered.defect_mask.sum() > 0.03 * rendered.alpha.sum()) == (kind != "sound")


def test_half_rotation_hides_the_defect():
    synthetic_object = make_synthetic_object("gouge", 90, np.random.default_rng(3))
    assert (
        render_top_view(synthetic_object, np.pi).defect_mask.sum()
        < 0.05 * render_top_view(synthetic_object).defect_mask.sum()
    )


def test_same_seed_renders_identical_frames():
    reference_frame, same_seed_frame, other_seed_frame = (
        [frame for frame, _ in EmulatedConveyor(Scenario(), 2, seed).iter_frames()][25] for seed in (1, 1, 2)
    )
    assert np.array_equal(reference_frame, same_seed_frame)
    assert not np.array_equal(reference_frame, other_seed_frame)


@pytest.mark.parametrize(
    ("flight_mm", "pin", "delay_s", "duration_s", "expected_coverage"),
    [(0, 10, 0, 0.06, 1), (0, 10, 0.06, 0.06, 0), (0, 12, 0, 0.06, 0), (0, 10, 0.02, 0.005, 0), (200, 10, 0, 0.06, 1)],
)
def test_coverage_requires_the_correct_lane_time_and_pulse_duration(
    flight_mm, pin, delay_s, duration_s, expected_coverage
):
    scenario = Scenario(flight_mm=flight_mm)
    sphere_points_mm = 30 * np.vstack([np.eye(3), -np.eye(3)])
    trajectory = Trajectory(
        kind="rot",
        grade="blemished",
        surface_points_mm=sphere_points_mm,
        belt_offset_mm=FEED_X_MM,
        y_mm=56,
        heading_rad=0,
        fed_at_s=0,
    )
    on_s = (BANK_X_MM + flight_mm - FEED_X_MM) / 960 - 0.04 + delay_s
    bank = EmulatedBank(scenario, build_scenario_site(scenario), [Pulse(pin, on_s, on_s + duration_s)])
    assert bank.compute_core_coverage(trajectory) == expected_coverage


@pytest.mark.parametrize("scene_name", ["flat", "rolling", "rollers", "flight", "stop", "seed", "bakers"])
def test_default_model_sorts_each_scenario(model, scene_name):
    tuber_count = {"bakers": 20, "stop": 70}.get(scene_name, 40)
    metrics = run_demo(replace(SCENARIOS[scene_name], defect_fraction=0.5), tuber_count, 11, model).metrics
    assert (metrics.missed_count, metrics.extra_count) == (0, 0)
    assert metrics.hit_count == metrics.targeted_count
    assert metrics.defective_removed_count >= 0.85 * metrics.defective_count
    assert metrics.good_lost_count <= 2


def test_each_pile_has_an_uninspected_tuber(model):
    conveyor = EmulatedConveyor(Scenario(pile_fraction=1, tubers_per_s=3, defect_fraction=0, rolling_fraction=0), 24, 5)
    runner = ReplayRunner(conveyor.site, model)
    for frame, at_s in conveyor.iter_frames():
        runner.process_frame(frame, at_s)
    runner.finish_replay()
    pile_ids = np.cumsum([trajectory.elevation_mm == 0 for trajectory in conveyor.trajectories])
    matches = match_tubers(conveyor.scenario, conveyor.trajectories, runner.tubers)
    flagged_pile_ids = {pile_ids[index] for index, tuber in matches.items() if tuber.verdict.grade == "uninspected"}
    assert flagged_pile_ids >= {pile_id for pile_id in pile_ids if (pile_ids == pile_id).sum() > 2}
