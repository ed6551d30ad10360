import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from spudsort.emulator.object_factory import make_synthetic_object
from spudsort.errors import InputError
from spudsort.inference.model import load_model
from spudsort_tools.cli import app
from spudsort_tools.dataset.skin_photos import parse_class_directory, read_skin_samples
from spudsort_tools.evaluation import inspector_metrics, patch_baseline, patch_features
from spudsort_tools.evaluation.inspector_test_set import SEVERITY_DEFECTS, InspectorTestSet
from spudsort_tools.synthesis.sprites import render_object

FLOAT_WEIGHTS_PATH = Path(__file__).parents[2] / "models/float/mobilenetv3-inspector.npz"


def run_skin_command(*arguments):
    return CliRunner().invoke(app, ["skin", *map(str, arguments)])


@pytest.mark.parametrize(
    ("directory", "expected_defects", "expected_is_serious"),
    [
        ("Healthy", (), None),
        ("Common Scab", ("common_scab",), None),
        ("damaged/light", ("damaged",), False),
        ("GREENING-serious", ("greening",), True),
        ("rot+black-dot", ("rot", "black_dot"), None),
    ],
)
def test_class_directory_parsing_ignores_case_and_separators(directory, expected_defects, expected_is_serious):
    assert parse_class_directory(Path(directory), Path("a.jpg")) == (expected_defects, expected_is_serious)


@pytest.mark.parametrize(
    ("directory", "expected_remedy"), [("greenning", "Did you mean greening"), ("healthy/rot", "Use healthy")]
)
def test_invalid_class_directory_is_rejected(directory, expected_remedy):
    with pytest.raises(InputError, match=expected_remedy):
        parse_class_directory(Path(directory), Path("a.jpg"))


def test_skin_samples_are_cropped_with_their_masks_and_corrupt_photos_are_reported(tmp_path):
    rng = np.random.default_rng(1)
    for directory, kind in (("healthy", "sound"), ("damaged/serious", "cut")):
        rendering = render_object(make_synthetic_object(kind, 70, rng), 0, rng)
        (tmp_path / directory).mkdir(parents=True)
        for file_name, image in (
            ("a.JPG", rendering.colour * rendering.alpha[..., None]),
            ("a.mask.png", 255 * rendering.defect_mask),
        ):
            if kind != "sound" or "mask" not in file_name:
                padded_image = cv2.copyMakeBorder(image.clip(0, 255).astype(np.uint8), *[50] * 4, cv2.BORDER_CONSTANT)
                cv2.imwrite(str(tmp_path / directory / file_name), padded_image)
    (tmp_path / "healthy/corrupt.jpg").write_bytes(b"\xff\xd8 not a photo")
    problems = []
    damaged_sample, healthy_sample = read_skin_samples([tmp_path], problems.append)
    assert healthy_sample.defects == ()
    assert (damaged_sample.defects, damaged_sample.is_serious) == (("damaged",), True)
    assert damaged_sample.mask.shape == damaged_sample.bgra.shape[:2]
    assert 0.02 < damaged_sample.mask.mean() / 255 < 0.6
    assert [Path(problem.split(":")[0]).name for problem in problems] == ["corrupt.jpg"]


def test_isolated_patch_is_removed():
    patch_flags = np.zeros((6, 6), bool)
    patch_flags[0, 0] = patch_flags[3, 3] = patch_flags[4, 4] = True
    assert np.argwhere(patch_features.remove_isolated_patches(patch_flags)).tolist() == [[3, 3], [4, 4]]


def test_builtin_inspector_runs_in_one_xnnpack_partition(model):
    assert model.inspector.network.get_xnnpack_coverage() == (1, [])


def test_patch_baseline_learns_to_detect_greening(make_cutouts, model, monkeypatch):
    for constant_name, patch_count in (
        ("MAX_AUTOENCODER_PATCH_COUNT", 500),
        ("MAX_SVM_PATCH_COUNT", 500),
        ("MAX_SEARCH_PATCH_COUNT", 150),
    ):
        monkeypatch.setattr(patch_baseline, constant_name, patch_count)
    test_set = InspectorTestSet(read_skin_samples([make_cutouts(1)], print), 0)
    tubers = [tuber for tuber in test_set.iter_multi_view_tubers(24) if tuber.defect in SEVERITY_DEFECTS]
    tubers = [*tubers, *tubers]  # five-fold cross-validation needs five tubers of each severity
    baseline = patch_baseline.PatchBaseline(tubers, [index % 8 < 4 for index in range(len(tubers))], 0)
    metrics = inspector_metrics.compute_paper_metrics(model, model.inspector, tubers[:4], baseline)
    error_rates = metrics["patches"]["greening"]
    assert error_rates["false_alarms_pct"] + error_rates["misses_pct"] < 70  # a random classifier scores 100


def test_inspector_is_trained_quantized_and_evaluated(make_cutouts, tmp_path):
    training_directory = make_cutouts(1)
    test_directory = make_cutouts(2)
    model_directory = tmp_path / "model"
    train_command = ("train", "--data", training_directory, "--out", tmp_path / "run", "--start", FLOAT_WEIGHTS_PATH)
    result = run_skin_command(*train_command, "--minutes", 0.001, "--batch", 2, "--learning-rate", 1e-7)
    assert result.exit_code == 0, result.output

    shutil.copy(FLOAT_WEIGHTS_PATH, tmp_path)
    quantize_options = ("--data", training_directory, "--out", model_directory, "--test-faces", 200)
    quantize_command = ("quantize", tmp_path / FLOAT_WEIGHTS_PATH.name, *quantize_options)
    assert "among the training photos" in run_skin_command(*quantize_command, "--test", training_directory).output
    limit_options = ("--class-drop", 30, "--mean-drop", 5, "--changed-pct", 5)
    result = run_skin_command(*quantize_command, "--test", test_directory, *limit_options)
    assert result.exit_code == 0, result.output
    assert load_model(model_directory).inspector.spec.accuracy["int8_ap"]["defective"] > 90
    assert "exists already" in run_skin_command(*quantize_command, "--test", test_directory).output

    evaluate_options = ("--models", model_directory, "--out", tmp_path / "report", "--tubers", 8, "--json")
    result = run_skin_command("evaluate", "--test", test_directory, *evaluate_options)
    assert json.loads(result.stdout)["photographed"]["bad_removed_pct"] > 50
    assert (tmp_path / "report/removed-lost.png").exists()
