"""Released training runs must open, and the training commands must print and store the released keys."""

import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from compatibility.harness import (
    FIXTURES,
    TAUGHT_MODEL,
    TRAINING_OPTIONS,
    assert_contains,
    assert_released_keys,
    assert_released_names,
    read_json,
    run_command,
    run_json_command,
    slow,
    write_dataset,
)

FINISHED_RUN = FIXTURES / "finished_run"
INSPECTOR_WEIGHTS = Path(__file__).parents[2] / "models" / "float" / "mobilenetv3-inspector.npz"
DISABLED_GATE_OPTIONS = "--mean-drop 100 --class-drop 100 --changed-pct 100"


@pytest.fixture(autouse=True)
def dataset(working_directory):
    return write_dataset(Path("dataset"))


def write_cutouts(directory, seed):
    """Write four RGBA ellipses, one of them with rot, and their labels. Return `directory`."""
    rng = np.random.default_rng(seed)
    directory.mkdir()
    for index in range(4):
        image = rng.normal((110, 160, 195, 0), (6, 6, 6, 0), (120, 160, 4)).astype(np.uint8)
        image[..., 3] = cv2.ellipse(np.zeros((120, 160), np.uint8), (80, 60), (75, 52), 0, 0, 360, 255, -1)
        if index == 0:
            cv2.circle(image, (80, 60), 28, (20, 30, 40, 255), -1)
        cv2.imwrite(str(directory / f"{index}.png"), image)
    rows = ["file,label,kind", "0.png,bad,rot", *(f"{index}.png,good,sound" for index in (1, 2, 3))]
    (directory / "labels.csv").write_text("\n".join(rows))
    return directory


def test_dataset_check():
    assert_released_keys("dataset_check", run_json_command("spudsort-tools dataset check dataset"))


def test_stopped_run_resumes(monkeypatch):
    """A finished run deletes its checkpoint, so the checkpoint's state is captured from numpy.savez."""
    checkpoints = []
    save_arrays = np.savez

    def record_checkpoint(path, *arrays, **named_arrays):
        checkpoints.append(json.loads(named_arrays["state"]))
        save_arrays(path, *arrays, **named_arrays)

    monkeypatch.setattr(np, "savez", record_checkpoint)
    shutil.copytree(FIXTURES / "stopped_run", "run")
    run_command(f"spudsort-tools train dataset --out run --resume {TRAINING_OPTIONS}")
    record = read_json(Path("run/weights.json"))
    assert_released_keys("training_record", record)
    assert_contains(record["design"], read_json(FINISHED_RUN / "weights.json")["design"])
    assert_released_keys("checkpoint_state", checkpoints[-1])
    with np.load(FIXTURES / "stopped_run" / "checkpoint.npz") as released_checkpoint:
        assert_contains(checkpoints[-1]["marks"][0], json.loads(str(released_checkpoint["state"]))["marks"][0])
    assert [entry["steps"] for entry in checkpoints[-1]["marks"]] == [10, 20]
    with np.load("run/weights.npz") as weights, np.load(FINISHED_RUN / "weights.npz") as released_weights:
        assert set(weights) == set(released_weights)


def test_finished_run_is_quantized_and_evaluated():
    write_dataset(Path("larger_dataset"), image_count=130)
    options = f"larger_dataset --out model --minutes 0 --least-map50 0 {DISABLED_GATE_OPTIONS} --keep normal"
    assert_released_keys("quantize", run_json_command("spudsort-tools quantize", FINISHED_RUN, *options.split()))
    manifest = read_json(Path("model/manifest.json"))
    assert_released_keys("quantized_manifest", manifest)
    assert_contains(manifest["detector"]["training"], read_json(FINISHED_RUN / "weights.json")["training"])
    assert_released_keys("evaluate", run_json_command("spudsort-tools evaluate model dataset --beside model"))


@slow
def test_finished_run_is_pruned():
    result = run_json_command("spudsort-tools prune --out out --pictures 8 --work 0.99", FINISHED_RUN, "dataset")
    assert_released_keys("prune", result)
    assert_released_keys("pruned_record", read_json(Path("out/weights.json")))


@slow
def test_compare():
    """`compare losses` prints the same rows."""
    options = "--out out --steps 1 --batch 2 --size 64 --width 0.05 --no-multi-scale"
    assert_released_keys("compare", run_json_command(f"spudsort-tools compare dense dataset {options}"))


@slow
def test_inspector_is_trained_and_quantized():
    write_cutouts(Path("train"), seed=0)
    write_cutouts(Path("test"), seed=1)
    run_command("spudsort-tools skin train --data train --out run --minutes 0.001 --batch 2 --start", INSPECTOR_WEIGHTS)
    assert_released_names("inspector_record", read_json(Path("run/weights.json")))
    options = f"--data train --test test --out model --test-faces 200 {DISABLED_GATE_OPTIONS} --models"
    result = run_command(f"spudsort-tools skin quantize run/weights.npz {options}", TAUGHT_MODEL.with_name("base"))
    assert_released_keys("skin_quantize", json.loads(result.stdout))


@slow
def test_inspector_is_evaluated():
    write_cutouts(Path("test"), seed=1)
    assert_released_keys(
        "skin_evaluate", run_json_command("spudsort-tools skin evaluate --test test --out out --tubers 8")
    )
