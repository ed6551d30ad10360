"""The complete wizard, through a pseudo-terminal, on the worst-case simulated machine."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from scripted_technician import (
    ScriptedTechnician,
    answer_prompts,
    compute_max_position_error_mm,
    simulate_sorting,
    spawn_wizard,
)

from spudsort.config.site import Site
from spudsort.site_loader import load_site
from spudsort_calibration.backends.ground_truth import GroundTruth

GROUND_TRUTH = GroundTruth.from_seed(0)


@dataclass(frozen=True)
class WizardRun:
    site: Site
    site_directory: Path
    technician: ScriptedTechnician
    first_output: str
    resumed_output: str


@pytest.fixture(scope="module")
def wizard_run(tmp_path_factory):
    """Run the wizard, close its terminal after the lens step, and resume it in a second process."""
    directory = tmp_path_factory.mktemp("wizard")
    technician = ScriptedTechnician(seed=0)
    first_process = spawn_wizard("--practice", "--mishaps", cwd=directory)
    first_output = answer_prompts(first_process, technician, until="ruler on your print")
    first_process.close()
    site_path = directory / "spudsort-practice" / "site.yaml"
    assert not site_path.exists()
    resumed_process = spawn_wizard("--practice", "--mishaps", cwd=directory)
    resumed_output = answer_prompts(resumed_process, technician)
    assert resumed_process.exitstatus == 0, resumed_output[-2000:]
    return WizardRun(
        site=load_site(site_path, check_wiring=True),
        site_directory=site_path.parent,
        technician=technician,
        first_output=first_output,
        resumed_output=resumed_output,
    )


def test_wizard_needs_at_most_40_shots_despite_wrong_answers(wizard_run):
    assert wizard_run.technician.wrong_answer_count >= 4
    assert wizard_run.technician.shot_count <= 40


def test_position_error_is_within_tolerance(wizard_run):
    assert compute_max_position_error_mm(wizard_run.site, GROUND_TRUTH.site) <= 1.5


def test_wizard_measures_speed_encoder_resolution_and_wiring(wizard_run):
    site = wizard_run.site
    assert site.belt.speed_mm_s == pytest.approx(GROUND_TRUTH.speed_mm_s, rel=0.005)
    assert site.encoder.mm_per_count == pytest.approx(GROUND_TRUTH.mm_per_count, rel=0.005)
    assert [ejector.pin for ejector in site.ejectors] == [ejector.pin for ejector in GROUND_TRUTH.site.ejectors]


def test_calibrated_sorter_hits_every_targeted_tuber(wizard_run, model):
    metrics = simulate_sorting(wizard_run.site, GROUND_TRUTH, model, tuber_count=36)
    assert metrics.hit_count == metrics.targeted_count >= 25


def test_each_injected_error_is_reported_and_retried(wizard_run):
    assert "No board was detected" in wizard_run.first_output
    assert "The views are too similar" in wizard_run.first_output
    assert "No motion of the sheet was detected" in wizard_run.resumed_output
    assert "No downstream belt motion was detected" in wizard_run.resumed_output


def test_finished_steps_are_not_repeated_after_a_dropped_connection(wizard_run):
    assert "How wide is the belt" not in wizard_run.resumed_output
    assert "focal length" not in wizard_run.resumed_output
    assert not list(wizard_run.site_directory.glob("*.draft"))


def test_wizard_ends_with_a_summary_and_the_next_command(wizard_run):
    output = wizard_run.resumed_output
    closing_lines = output[output.index("Settings for") :].strip().splitlines()
    assert len(closing_lines) <= 15
    assert any(f"{wizard_run.site.belt.speed_mm_s:.0f} mm/s" in line for line in closing_lines)
    assert "spudsort run --site spudsort-practice/site.yaml --state spudsort-practice" in closing_lines[-1]


def test_wizard_shows_preview_images_and_reports_the_capacity(wizard_run):
    preview_names = {path.stem for path in (wizard_run.site_directory / "pictures").iterdir()}
    assert "▀" in wizard_run.resumed_output
    assert preview_names == {"paper", "focus", "lens", "grid"}
    assert "The maximum belt speed is" in wizard_run.resumed_output
