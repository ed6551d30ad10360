"""The shot ledger, the budget policy, the image checks and valve coverage."""

import numpy as np
import pytest
from fake_belt import SIZE_PX, make_graded_tuber, make_site

from spudsort.config.site import Ejector
from spudsort.geometry.camera_model import CameraModel
from spudsort.grading.recipe import Recipe, Rule, SizeLimits
from spudsort.sorting.compute_budget import BudgetPolicy
from spudsort.sorting.fate import Fate
from spudsort.sorting.shot_ledger import ShotLedger
from spudsort.sorting.sorter import ComputeBudget
from spudsort.sorting.valve_coverage import compute_lost_coverage, get_used_banks
from spudsort.valves.shot import Shot, Valve
from spudsort.vision.image_quality import ImageQualityMonitor, RepeatDetector

REJECTED_TUBER = make_graded_tuber(5)
SHOTS = [Shot(valve=Valve(pin, 0.01, 0.008), start_mm=0, latest_mm=10, end_mm=20, tuber_id=5) for pin in (1, 2)]


@pytest.mark.parametrize(
    ("outcomes", "expected_fates"),
    [
        (["fired", "fired"], []),
        (["fired", "dropped"], [Fate.LATE]),
        (["dropped", "fired"], [Fate.LATE]),
        (["dropped", "dropped"], [Fate.LATE]),
        (["dropped", "discarded"], [Fate.LATE]),
        (["fired", "discarded"], [Fate.UNFIRED]),
        (["fired"], [Fate.UNFIRED]),
    ],
)
def test_tuber_is_ejected_only_if_all_its_shots_fire(outcomes, expected_fates):
    ledger = ShotLedger()
    assert ledger.register_tubers([REJECTED_TUBER], SHOTS, sent=True)[0].fate is Fate.EJECTED
    missed_tubers = [tuber for outcome in outcomes for tuber in ledger.resolve_shots(**{outcome: [5]})]
    missed_tubers += ledger.discard_pending_shots()
    assert [tuber.fate for tuber in missed_tubers] == expected_fates
    assert ledger.late_count == expected_fates.count(Fate.LATE)


def test_tuber_whose_shots_were_not_sent_is_not_ejected():
    ledger = ShotLedger()
    assert ledger.register_tubers([REJECTED_TUBER], SHOTS, sent=False)[0].fate is Fate.UNFIRED
    assert ledger.discard_pending_shots() == []


def test_high_load_reduces_the_budget_until_after_the_hold_time():
    policy = BudgetPolicy()
    budgets = [
        policy.select_budget(index / 10, busy_s=0.1 if index < 40 else 0.05, overheated=False, obstructed=False)
        for index in range(101)
    ]
    assert [budgets[10 * second] for second in (1, 3, 8, 10)] == [
        ComputeBudget.FULL,
        ComputeBudget.REDUCED,
        ComputeBudget.REDUCED,
        ComputeBudget.FULL,
    ]


def find_stale_indices(changed_fractions):
    """Return the stale indices of 30 fps frames that each change `changed_fractions[index]` of their columns."""
    detector = RepeatDetector()
    image = np.zeros((64, 100, 3), np.uint8)
    stale_indices = []
    for index, fraction in enumerate(changed_fractions):
        image[:, : round(100 * fraction)] += 1
        if detector.is_stale(image, index / 30):
            stale_indices.append(index)
    return stale_indices


@pytest.mark.parametrize(
    ("changed_fractions", "expected_indices"),
    [
        pytest.param([0.8] * 5 + [0] * 60, range(5, 65), id="frozen sensor"),
        pytest.param([0] * 60, range(1, 60), id="frozen from the start"),
        pytest.param([0.02, 0] * 10, range(1, 20, 2), id="duplicates on a featureless belt"),
        pytest.param([0.8, 0.4, 0.02] + [0] * 60, range(3, 6), id="compressed static scene"),
        pytest.param([0.8, 0.02] + [0] * 18 + [0.9] + [0] * 60, [2, 3, 4, 21, 22, 23], id="key frame"),
        pytest.param([0.8, 0.02] + [0] * 8 + [0.8] * 2 + [0] * 8, [2, 3, 4, *range(12, 20)], id="frozen after a stop"),
    ],
)
def test_repeated_frames_are_stale_unless_the_scene_was_static(changed_fractions, expected_indices):
    assert find_stale_indices(changed_fractions) == list(expected_indices)


@pytest.mark.parametrize(
    ("detail_std", "detailed_frame_count", "step_mm", "expected_is_obstructed"),
    [
        pytest.param(6, 60, 33, True, id="textured belt"),
        pytest.param(6, 60, -33, True, id="textured belt in reverse"),
        pytest.param(0.3, 60, 33, False, id="noise on a featureless belt"),
        pytest.param(6, 1, 33, False, id="noise in the first frame only"),
    ],
)
def test_loss_of_detail_is_an_obstruction_only_on_a_textured_belt(
    detail_std, detailed_frame_count, step_mm, expected_is_obstructed
):
    monitor = ImageQualityMonitor(CameraModel(make_site().geometry), -240, 240, 600)
    flat_image = np.full((*SIZE_PX[::-1], 3), 60, np.uint8)
    noise = np.random.default_rng(0).normal(0, detail_std, (*SIZE_PX[::-1], 1))
    detailed_image = (flat_image + noise).round().astype(np.uint8)
    was_obstructed = False
    for index in range(120):
        monitor.check_frame(detailed_image if index < detailed_frame_count else flat_image, index / 30, index * step_mm)
        was_obstructed |= monitor.is_obstructed
    assert was_obstructed == expected_is_obstructed


@pytest.mark.parametrize(
    ("lane_count", "dead_pins", "expected_fraction"),
    [(16, [], 0), (16, [5], 1 / 16), (16, range(8), 0.5), (16, range(16), 1), (60, range(3, 57, 3), 0)],
)
def test_lost_coverage_is_the_width_that_neighbouring_valves_cannot_reach(lane_count, dead_pins, expected_fraction):
    lane_mm = 600 / lane_count
    ejectors = [Ejector(pin=pin, x_mm=650, y_mm=(pin * lane_mm, (pin + 1) * lane_mm)) for pin in range(lane_count)]
    site = make_site().model_copy(update={"ejectors": ejectors})
    assert compute_lost_coverage(site, "waste", dead_pins) == pytest.approx(expected_fraction, abs=0.02)


def test_used_banks_include_only_rules_that_can_reject():
    recipe = Recipe(
        name="test",
        rules={"greening": Rule(bank="stockfeed"), "rot": Rule(sensitivity=0, bank="compost")},
        undersize=SizeLimits({"mesh_mm": 40}, "seed"),
        oversize=SizeLimits({}, "bakers"),
        uninspected_bank="return",
    )
    assert get_used_banks(recipe, ["greening", "rot"]) == {"stockfeed", "seed", "return"}
    assert "waste" in get_used_banks(recipe, ["damaged"])
