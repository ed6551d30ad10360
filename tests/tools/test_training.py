import collections
import itertools
import json

import numpy as np
import pytest

from spudsort.errors import InputError
from spudsort.inference.model_files import read_model_bundle
from spudsort_tools.commands import common
from spudsort_tools.dataset.loader import read_dataset
from spudsort_tools.networks import weights, yolo
from spudsort_tools.networks.detector_config import DEFAULT_DECODING
from spudsort_tools.networks.enums import Architecture, BoxLoss
from spudsort_tools.networks.target_assignment import build_anchor_grid
from spudsort_tools.paper_comparisons import ComparisonVariant, compare_variants, format_results_table
from spudsort_tools.training.config_resolution import ConfigOverrides, resolve_detector_config
from spudsort_tools.training.data import load_photo_data
from spudsort_tools.training.data_loader import LoaderConfig, open_detector_batches
from spudsort_tools.training.photo_source import PhotoSceneSource
from spudsort_tools.training.run_config import DetectorTrainingConfig, RunRecord, read_run_record

SMALL_NETWORK_OPTIONS = ["--network", "yolo-dense", "--width", 0.05, "--depth", 0.1, "--heads", 2]


@pytest.fixture(scope="module")
def run_directory(run_tools, squares_dataset, tmp_path_factory):
    """The output directory of a run that was interrupted at its first checkpoint and then resumed."""
    output_directory = tmp_path_factory.mktemp("run")
    options = [*SMALL_NETWORK_OPTIONS, "--size", 96, "--batch", 8, "--steps", 120]
    command = ["train", squares_dataset, "--out", output_directory, *options]

    def raise_keyboard_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(common, "print_progress", raise_keyboard_interrupt)
        assert run_tools(*command).exit_code == 130
    assert "Continue it with --resume" in run_tools(*command).output
    assert "Resume with the same settings" in run_tools(*command, "--resume", "--seed", 5).output
    result = run_tools(*command, "--resume")
    assert result.exit_code == 0, result.output
    assert result.stderr.split()[1:3] == ["step", "20"]
    return output_directory


def test_resumed_run_learns_and_writes_its_record(run_tools, squares_dataset, run_directory):
    file_names = {path.name for path in run_directory.iterdir()}
    assert file_names == {"weights.npz", "weights.json", "curves.png", "anchors.png"}
    record = read_run_record(run_directory / "weights.npz")
    assert record.training["steps_done"] == 120
    assert record.training["best"]["map50"] > 20
    assert record.detector_config.decoding.heads[0].anchors_px[0] == (16, 16)
    assert "already contains trained weights" in run_tools("train", squares_dataset, "--out", run_directory).output


def test_trained_run_is_quantized_to_a_model_directory(run_tools, squares_dataset, run_directory, tmp_path):
    command = [
        "quantize",
        run_directory,
        squares_dataset,
        "--keep",
        "good",
        "--minutes",
        0,
        "--out",
        tmp_path,
        "--json",
    ]
    result = run_tools(*command, "--mean-drop", 5, "--class-drop", 10, "--changed-pct", 10)
    assert json.loads(result.stdout)["xnnpack"] == {"partitions": 1, "operators_left": []}
    assert read_model_bundle(tmp_path).spec.decoding.class_output == "logistic"


def test_pruned_run_is_smaller_reproducible_and_can_be_fine_tuned(run_tools, squares_dataset, run_directory, tmp_path):
    command = [
        "prune",
        run_directory,
        squares_dataset,
        "--out",
        tmp_path / "pruned",
        "--pictures",
        16,
        "--json",
        "--work",
    ]
    assert "Increase --work" in run_tools(*command, 0.05).output
    metrics = json.loads(run_tools(*command, 0.99).stdout)
    assert metrics["after"]["multiply_adds_per_pixel"] < metrics["before"]["multiply_adds_per_pixel"]
    assert metrics["after"]["map50"] > metrics["before"]["map50"] / 2
    pruned_record = read_run_record(tmp_path / "pruned/weights.npz")
    assert pruned_record.training["photo_side_px"] == 96

    assert run_tools(*command, 0.99, "--out", tmp_path / "repeated").exit_code == 0
    first_weights, second_weights = (np.load(tmp_path / name / "weights.npz") for name in ("pruned", "repeated"))
    assert all(np.array_equal(first_weights[name], second_weights[name]) for name in first_weights)

    options = ["--start", tmp_path / "pruned", "--teacher", run_directory, "--size", 96, "--batch", 2, "--steps", 1]
    assert run_tools("train", squares_dataset, "--out", tmp_path, *options).exit_code == 0
    assert read_run_record(tmp_path / "weights.npz").detector_config == pruned_record.detector_config


def test_student_is_distilled_from_a_teacher_of_another_architecture(
    run_tools, squares_dataset, run_directory, tmp_path
):
    options = ["--teacher", run_directory, "--size", 96, "--batch", 2, "--steps", 2]
    command = ["train", squares_dataset, "--out", tmp_path, *options]
    assert "no more heads" in run_tools(*command, "--heads", 3).output
    result = run_tools(*command, "--network", "mobilenetv3-yolov3", "--width", 0.1, "--depth", 0.1, "--heads", 2)
    assert result.exit_code == 0, result.output
    student_record = read_run_record(tmp_path / "weights.npz")
    teacher_record = read_run_record(run_directory / "weights.npz")
    assert student_record.training["teacher"] == "yolo-dense"
    assert student_record.detector_config.decoding == teacher_record.detector_config.decoding


def test_boxes_stay_aligned_with_the_photo_after_flipping_and_scaling(squares_dataset):
    generate_scene = PhotoSceneSource(read_dataset(squares_dataset).examples).make_scene_generator(
        96, np.random.default_rng(0)
    )
    for scene in map(generate_scene, [96, 160] * 20):
        for box, label in zip(scene.boxes[scene.labels >= 0], scene.labels[scene.labels >= 0], strict=True):
            x0, y0, x1, y1 = box.round().astype(int)
            assert (scene.image[y0:y1, x0:x1, 1 + label] > 50).mean() > 0.93


def test_photos_of_an_oversampled_class_occur_three_times_as_often(squares_dataset):
    original_data = load_photo_data(read_dataset(squares_dataset), 64)
    oversampled_data = original_data.oversample_classes(["ROT", "rot"])
    occurrence_counts = collections.Counter(example.path for example in oversampled_data.scene_source.examples)
    expected_counts = {example.path: 3 if 1 in example.labels else 1 for example in original_data.scene_source.examples}
    assert occurrence_counts == expected_counts
    assert set(occurrence_counts.values()) == {1, 3}
    assert oversampled_data.metadata["stressed"] == ["rot"]
    assert oversampled_data.validation_set is original_data.validation_set
    with pytest.raises(InputError, match="Choose from good, rot"):
        original_data.oversample_classes(["scab"])


def test_multi_scale_changes_the_image_size_every_ten_batches_within_the_published_range(squares_dataset):
    paper_config = LoaderConfig(image_size_px=416, batch_size=1, worker_count=1, seed=0, multi_scale=True)
    assert list(paper_config.image_sizes_px) == list(range(320, 609, 32))
    scene_source = load_photo_data(read_dataset(squares_dataset), 128).scene_source
    config = LoaderConfig(image_size_px=128, batch_size=2, worker_count=2, seed=0, multi_scale=True)
    with open_detector_batches(scene_source, config, DEFAULT_DECODING) as batch_iterator:
        batches = list(itertools.islice(batch_iterator, 40))
    sizes_px = np.reshape([images.shape[1] for images, _ in batches], (4, 10))
    assert (sizes_px == sizes_px[:, :1]).all()
    assert len(set(sizes_px.flat)) > 1
    for images, targets in batches:
        anchor_grid = build_anchor_grid(images.shape[1], DEFAULT_DECODING)
        assert targets[0, :, 5] == pytest.approx(anchor_grid[:, 2] / anchor_grid[:, 4])


def test_loader_raises_input_error_when_all_photos_are_missing(squares_dataset):
    examples = read_dataset(squares_dataset).examples[:2]
    for example in examples:
        example.path += ".missing"
    scene_source = PhotoSceneSource(examples).oversample_classes([0, 1])
    config = LoaderConfig(image_size_px=64, batch_size=1, worker_count=1, seed=0)
    with (
        open_detector_batches(scene_source, config, DEFAULT_DECODING) as batches,
        pytest.raises(InputError, match="None of the training photos"),
    ):
        next(batches)


def test_comparison_evaluates_a_finished_run_and_rejects_a_run_with_different_settings(squares_dataset, tmp_path):
    training_data = load_photo_data(read_dataset(squares_dataset), 64)
    variants = [ComparisonVariant(Architecture.YOLO_DENSE, BoxLoss.CIOU, 0.05)]
    evaluation_sets = {64: training_data.validation_set}
    loader_config = LoaderConfig(image_size_px=64, batch_size=2, worker_count=1, seed=0)
    training_config = DetectorTrainingConfig(loader=loader_config, max_steps=3)
    overrides = ConfigOverrides(architecture=Architecture.YOLO_DENSE, width=0.05)
    detector_config = resolve_detector_config(overrides, training_data, initial_weights_path=None, teacher_path=None)
    run_results = {"start": "random weights", "steps_done": 3, "seconds": 7}
    metadata = training_data.metadata | training_config.model_dump(mode="json") | run_results
    weights_path = tmp_path / "yolo-dense-ciou/weights.npz"
    RunRecord(detector_config=detector_config, training=metadata).write_json(weights_path)
    weights.save_weights(yolo.build_detector(detector_config), weights_path)

    rows = compare_variants(variants, training_data, training_config, evaluation_sets, tmp_path, print)
    assert format_results_table(rows).endswith("| 7 | 0.0 |")
    changed_config = training_config.model_copy(update={"max_steps": 4})
    with pytest.raises(InputError, match="other settings"):
        compare_variants(variants, training_data, changed_config, evaluation_sets, tmp_path, print)
