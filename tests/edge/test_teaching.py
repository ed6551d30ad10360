"""Training and cross-validation of a taught head, and validation of a taught model directory."""

import io
import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from fake_inspector import INSPECTOR_SPEC, get_teachable_model, make_example, make_example_set, make_inspection_features

from spudsort.daemon.model_validation import TILE_PX, render_test_image
from spudsort.errors import InputError
from spudsort.inference.model import load_model
from spudsort.inference.model_files import read_model_bundle, write_model_bundle
from spudsort.inference.taught_head import TaughtHead
from spudsort.teaching.cross_validation import train_and_cross_validate
from spudsort.teaching.duplicates import assign_tuber_ids, compute_fingerprint
from spudsort.teaching.examples import ExampleSet, normalize_class_name
from spudsort.teaching.from_videos import build_taught_bundle

SCAB_FEATURES = range(12)
SPROUT_FEATURES = range(20, 32)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture(scope="module")
def teaching_result():
    """The result for a variety of which the untaught networks reject every tuber, good or defective."""
    rng = np.random.default_rng(0)
    scab_set = make_example_set("common_scab", rng, 25, raised_features=SCAB_FEATURES)
    sprouted_set = make_example_set("sprouted", rng, 25, raised_features=SPROUT_FEATURES)
    return train_and_cross_validate([make_example_set("good", rng), scab_set, sprouted_set], None)


def make_scab_rejects(rng, example_count=50, **feature_options):
    return make_example_set("rejects", rng, example_count, raised_features=SCAB_FEATURES, **feature_options)


def compute_reject_rate(head, example_set):
    return np.mean([head.score_inspections(example.inspections)[0].max() > 0 for example in example_set.examples])


def test_teaching_corrects_a_variety_that_was_fully_rejected(teaching_result, rng):
    assert teaching_result.is_improvement
    assert teaching_result.accuracy_before.good_lost.pct == 100
    assert teaching_result.accuracy_after.bad_removed.pct == 100
    assert teaching_result.accuracy_after.bad_removed.low_pct == 92.9  # the Wilson lower bound for 50 of 50
    assert compute_reject_rate(teaching_result.head, make_example_set("good", rng, 200)) < 0.05
    for class_index, raised_features in enumerate((SCAB_FEATURES, SPROUT_FEATURES)):
        margin, log_odds = teaching_result.head.score_inspections(make_inspection_features(rng, raised_features))
        assert margin > 0
        assert log_odds.argmax() == len(INSPECTOR_SPEC.defects) + class_index


def test_defect_absent_from_the_training_set_is_still_rejected(teaching_result, rng):
    stones = make_example_set("stones", rng, detected_defect="foreign", defect_margin=3)
    outliers = make_example_set("outliers", rng, raised_features=range(100, 130))
    assert compute_reject_rate(teaching_result.head, stones) > 0.95
    assert compute_reject_rate(teaching_result.head, outliers) > 0.95


@pytest.mark.parametrize("loss_pct", [2, 15])
def test_good_examples_alone_calibrate_the_false_reject_rate(rng, loss_pct):
    result = train_and_cross_validate([make_example_set("good", rng, 100)], None, loss_pct)
    assert (result.is_improvement, result.accuracy_after.bad_removed) == (True, None)
    false_reject_pct = 100 * compute_reject_rate(result.head, make_example_set("good", rng, 600))
    assert false_reject_pct == pytest.approx(loss_pct, abs=1 + loss_pct / 2)


def test_mislabelled_examples_are_reported_and_excluded_from_training(rng):
    good_set = make_example_set("good", rng)
    reject_set = make_scab_rejects(rng)
    good_set.examples[:3], reject_set.examples[:2] = reject_set.examples[:3], good_set.examples[:2]
    del reject_set.examples[2]
    result = train_and_cross_validate([good_set, reject_set], None)
    reported = {(mislabel.class_name, mislabel.example_number) for mislabel in result.suspected_mislabels}
    assert reported == {("good", 1), ("good", 2), ("good", 3), ("rejects", 1), ("rejects", 2)}
    assert compute_reject_rate(result.head, make_scab_rejects(rng)) == 1


def test_rotating_reject_is_fitted_on_the_only_inspection_that_shows_its_defect(rng):
    def make_rotating_set(class_name, raised_features):
        examples = [
            make_example(*(make_inspection_features(rng, raised_features if j == i % 4 else ()) for j in range(4)))
            for i in range(40)
        ]
        return ExampleSet(class_name, examples)

    example_sets = [make_rotating_set("good", ()), make_rotating_set("rejects", SCAB_FEATURES)]
    head = train_and_cross_validate(example_sets, None).head
    assert compute_reject_rate(head, make_rotating_set("good", ())) < 0.06
    assert compute_reject_rate(head, make_rotating_set("rejects", SCAB_FEATURES)) == 1


def test_mild_defect_that_the_networks_detect_is_rejected_after_training_on_severe_defects(rng):
    good_set = make_example_set("good", rng, 45, defect_margin=-4)
    # These are spotted, and are false rejects of the untaught networks.
    good_set.examples += make_example_set("good", rng, 5, raised_features=SPROUT_FEATURES).examples
    head = train_and_cross_validate([good_set, make_scab_rejects(rng, defect_margin=4)], None).head
    mild_set = make_example_set("mild", rng, raised_features=SCAB_FEATURES[:4], defect_margin=3)
    assert compute_reject_rate(head, mild_set) > 0.9
    assert compute_reject_rate(head, make_example_set("spotted", rng, raised_features=SPROUT_FEATURES)) < 0.1


def test_head_with_no_accuracy_gain_is_not_an_improvement(teaching_result, rng):
    correctly_graded_sets = [make_example_set("good", rng, defect_margin=-4), make_scab_rejects(rng, defect_margin=4)]
    assert not train_and_cross_validate(correctly_graded_sets, None).is_improvement
    assert not train_and_cross_validate(correctly_graded_sets[:1], None).is_improvement
    already_taught_sets = [make_example_set("good", rng), make_scab_rejects(rng)]
    assert not train_and_cross_validate(already_taught_sets, teaching_result.head).is_improvement


def test_unusable_example_sets_raise_input_error(rng):
    good_set = make_example_set("good", rng)
    small_set = make_scab_rejects(rng, 19)
    for example_sets, expected_message in (
        ([good_set, small_set], "Too few tubers in the rejects: 19"),
        ([make_example_set("rejects", rng)], "Too few tubers in the good crate: 0"),
        ([good_set, ExampleSet("rejects", small_set.examples[:4] * 9)], "only 4 distinct tubers"),
        ([good_set, ExampleSet("rejects", good_set.examples[10:])], "the same tubers are in both"),
        ([good_set, make_example_set("rejects", rng)], "cannot be distinguished by their images"),
        ([good_set, make_scab_rejects(rng, defect_margin=-3)], "swapped"),
        # A head could memorize these duplicates, which must not count as separating the classes.
        (
            [ExampleSet(name, make_example_set(name, rng, 15).examples * 5) for name in ("good", "rejects")],
            "cannot be distinguished by their images",
        ),
    ):
        with pytest.raises(InputError, match=expected_message):
            train_and_cross_validate(example_sets, None)


def test_duplicate_is_recognized_at_another_rotation_scale_and_brightness(model):
    image = render_test_image()
    fingerprints = []
    for x, y in np.ndindex(2, 2):
        centre_px = ((x + 0.5) * TILE_PX, (y + 0.5) * TILE_PX)
        for angle_deg, scale, gain in ((0, 1.1, 1), (77, 1.2, 0.7)):
            transform = cv2.getRotationMatrix2D(centre_px, angle_deg, scale)
            transform[:, 2] += np.subtract(64, centre_px)
            crop = cv2.convertScaleAbs(cv2.warpAffine(image, transform, (128, 128)), alpha=gain)
            fingerprints.append(compute_fingerprint(model.inspector.inspect_crop(crop)))
    assert assign_tuber_ids(fingerprints).tolist() == [1, 1, 3, 3, 5, 5, 7, 7]


def test_class_name_is_normalized_to_a_recipe_key():
    assert normalize_class_name(" Common-Scab ") == "common_scab"
    for invalid_name in ("", "../up", "normal", "x" * 31):
        with pytest.raises(InputError, match="cannot name a defect"):
            normalize_class_name(invalid_name)


def test_taught_model_directory_is_self_contained_and_requires_its_inspector(teaching_result, tmp_path):
    write_model_bundle(build_taught_bundle(get_teachable_model(), teaching_result), tmp_path / "farm")
    model = load_model(tmp_path / "farm")
    assert model.defects == (*INSPECTOR_SPEC.defects, "sprouted", "unnamed")
    assert model.taught_head.kernel_coefficients == pytest.approx(teaching_result.head.kernel_coefficients, rel=1e-5)
    manifest_path = tmp_path / "farm/manifest.json"
    manifest = json.loads(manifest_path.read_text())
    manifest["taught"]["inspector_sha256"] = "0" * 64
    manifest_path.write_text(json.dumps(manifest))
    with pytest.raises(InputError, match="taught on another inspector"):
        load_model(tmp_path / "farm")


def test_invalid_head_file_raises_value_error(teaching_result):
    head = teaching_result.head
    incomplete_npz = io.BytesIO()
    np.savez(incomplete_npz, centre=np.zeros(3))
    for content in (
        replace(head, component_weights=np.array([{}, {}, {}, {}])).to_npz(),  # an object array requires pickle
        replace(head, component_weights=np.full(4, np.nan)).to_npz(),
        replace(head, support_vectors=head.support_vectors[1:]).to_npz(),
        head.to_npz()[:-50],
        incomplete_npz.getvalue(),
    ):
        with pytest.raises(ValueError, match=r"allow_pickle|finite numbers|zip file|not a file"):
            TaughtHead.from_npz(content, INSPECTOR_SPEC, 2)


def test_model_directory_appears_only_after_all_files_are_synced(tmp_path, monkeypatch):
    directory = tmp_path / "new"
    sync_calls = []
    monkeypatch.setattr("spudsort.files.sync_path", lambda path: sync_calls.append((path.name, directory.exists())))
    bundle = read_model_bundle()
    write_model_bundle(bundle, directory)
    assert sorted(sync_calls[:3]) == sorted((name, False) for name in bundle.file_names)
    assert [directory_exists for _, directory_exists in sync_calls[3:]] == [False, True]
    with pytest.raises(InputError, match="exists already"):
        write_model_bundle(bundle, directory)
