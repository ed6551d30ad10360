import itertools
import shutil

import numpy as np
import pytest

from spudsort.errors import InputError
from spudsort.labels import CLASSES
from spudsort_tools.dataset.cutouts import read_cutouts
from spudsort_tools.networks.detector_config import DEFAULT_DECODING
from spudsort_tools.networks.target_assignment import BACKGROUND, assign_targets, build_anchor_grid
from spudsort_tools.synthesis.scenes import UNGRADED, _transform_sprite, generate_training_scenes
from spudsort_tools.synthesis.sprites import SpriteFactory
from spudsort_tools.training.data_loader import LoaderConfig, open_detector_batches
from spudsort_tools.training.scene_sources import SyntheticSceneSource


@pytest.fixture(scope="module")
def cutout_directory(make_cutouts):
    return make_cutouts(0)


@pytest.fixture(scope="module")
def sprite_factory(cutout_directory):
    return SpriteFactory(read_cutouts(cutout_directory))


@pytest.fixture(scope="module")
def scenes(sprite_factory):
    return list(itertools.islice(generate_training_scenes(sprite_factory, 256, np.random.default_rng(0)), 120))


def copy_with_edited_labels(cutout_directory, tmp_path, edit_text):
    copy_directory = shutil.copytree(cutout_directory, tmp_path / "copy")
    (copy_directory / "labels.csv").write_bytes(edit_text((cutout_directory / "labels.csv").read_text()).encode())
    return copy_directory


@pytest.mark.parametrize(
    "edit_text",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "\n" + text.replace(",", " , ").replace("\n", "\n,,\n"),
        lambda text: text.upper().replace(".PNG", ".png"),
    ],
)
def test_spreadsheet_csv_dialects_yield_the_same_grades(cutout_directory, tmp_path, edit_text):
    cutouts = read_cutouts(copy_with_edited_labels(cutout_directory, tmp_path, edit_text))
    assert [cutout.grade for cutout in cutouts] == ["normal"] * 3 + ["blemished", "injury", None]


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_error"),
    [
        ("unclear", "odd", "line 7: the label is 'odd'"),
        ("4.png", "x.png", "line 6: 'x.png' is missing"),
        ("kind", "k", "columns"),
    ],
)
def test_invalid_label_file_is_rejected(cutout_directory, tmp_path, old_text, new_text, expected_error):
    directory = copy_with_edited_labels(cutout_directory, tmp_path, lambda text: text.replace(old_text, new_text))
    with pytest.raises(InputError, match=expected_error):
        read_cutouts(directory)


def test_scenes_include_every_class_the_size_range_and_empty_belts(scenes):
    assert {label for scene in scenes for label in scene.labels} >= set(range(len(CLASSES)))
    box_lengths_px = np.concatenate(
        [(scene.boxes[:, 2:] - scene.boxes[:, :2]).max(axis=1)[scene.labels >= 0] for scene in scenes]
    )
    assert box_lengths_px.min() < 26 < 150 < box_lengths_px.max()
    assert any(len(scene.boxes) == 0 for scene in scenes)


def test_box_bounds_the_transformed_sprite(sprite_factory):
    rng = np.random.default_rng(1)
    for length_px in np.linspace(25, 180, 20):
        patch, box = _transform_sprite(sprite_factory.make_sprite(rng), length_px, rng)
        rows, columns = np.nonzero(patch[..., 3] > 127)
        assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=2)


def test_graded_tubers_are_assigned_anchors_within_decoding_range(scenes):
    anchor_grid = build_anchor_grid(256, DEFAULT_DECODING)
    assigned_count = 0
    expected_count = 0
    for scene in scenes:
        targets = assign_targets(scene, DEFAULT_DECODING)
        is_positive = targets[:, 4] >= UNGRADED
        centre_offsets = (targets[is_positive, :2] + targets[is_positive, 2:4]) / 2
        assert (np.abs(centre_offsets) < 1.25).all()
        assert len(scene.boxes) or (targets[:, 4] == BACKGROUND).all()
        graded_boxes = scene.boxes[scene.labels >= 0]
        expected_count += len(graded_boxes)
        target_boxes = (targets[:, :4] * anchor_grid[:, 4:] + np.tile(anchor_grid[:, :2], 2))[targets[:, 4] >= 0]
        assigned_count += sum(np.isclose(target_boxes, box, atol=0.01).all(axis=1).any() for box in graded_boxes)
    assert assigned_count >= 0.99 * expected_count


def test_batches_are_determined_by_the_seed(cutout_directory):
    def load_first_batches(seed):
        source = SyntheticSceneSource(read_cutouts(cutout_directory))
        config = LoaderConfig(image_size_px=64, batch_size=2, worker_count=1, seed=seed)
        with open_detector_batches(source, config, DEFAULT_DECODING) as batches:
            return np.stack([images for images, _ in itertools.islice(batches, 5)])

    assert np.array_equal(load_first_batches(1), load_first_batches(1))
    assert not np.array_equal(load_first_batches(1), load_first_batches(2))


def test_oversampled_class_is_more_frequent(cutout_directory):
    blemished_index = CLASSES.index("blemished")

    def measure_blemished_fraction(source):
        generate_scene = source.make_scene_generator(192, np.random.default_rng(0))
        labels = np.concatenate([generate_scene(192).labels for _ in range(60)])
        return np.mean(labels[labels >= 0] == blemished_index)

    default_source = SyntheticSceneSource(read_cutouts(cutout_directory))
    oversampled_source = default_source.oversample_classes([blemished_index])
    assert measure_blemished_fraction(default_source) < 0.3 < measure_blemished_fraction(oversampled_source)
