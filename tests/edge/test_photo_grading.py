"""Occluded tubers in photos, and batches that contain invalid files."""

import cv2
import numpy as np
import pytest
from PIL import Image

from spudsort import photo_grading
from spudsort.daemon.model_validation import TILE_PX, render_test_image
from spudsort.grading.occlusion import find_occluded_tubers, inscribe_ellipse
from spudsort.grading.photo import grade_photo
from spudsort.grading.recipe import Recipe
from spudsort.media.images import read_photo

RECIPE = Recipe("default")


@pytest.mark.parametrize(
    ("boxes", "expected"),
    [
        ([], []),
        ([(50, 50, 150, 130), (300, 50, 400, 130)], [False, False]),
        ([(50, 50, 150, 130), (150, 50, 250, 130)], [False, False]),
        ([(50, 50, 150, 130), (125, 50, 225, 130), (350, 50, 450, 130)], [True, True, False]),
        ([(0, 50, 100, 130)], [False]),
        ([(-25, 50, 75, 130), (200, 240, 300, 320)], [True, True]),
        ([(-20, -20, 520, 320)], [False]),
    ],
    ids=["empty", "apart", "touching", "overlapping", "tangent_to_border", "cut", "filling"],
)
def test_occlusion_from_contours(boxes, expected):
    contours = [inscribe_ellipse(box).clip(0, (499, 299)) for box in boxes]
    assert find_occluded_tubers(contours, (500, 300)) == expected


def grade_image(image, model):
    tubers = sorted(grade_photo(np.ascontiguousarray(image), model), key=lambda tuber: tuber.box[0])
    return [RECIPE.grade_evidence(tuber.evidence).grade for tuber in tubers]


def test_tubers_cut_by_the_border_are_uninspected(model):
    assert grade_image(render_test_image()[:, TILE_PX // 2 - 20 :], model) == ["uninspected"] * 2 + ["normal"] * 2


def test_overlapping_tubers_are_uninspected(model):
    image = render_test_image()
    shifted_image = np.roll(image, (12, 66), axis=(0, 1))
    piled_image = np.where(
        cv2.absdiff(shifted_image, np.full_like(image, 36)).max(axis=2, keepdims=True) > 8, shifted_image, image
    )
    grades = grade_image(piled_image[:, : TILE_PX + 40], model)
    assert set(grades) == {"uninspected"}


def test_tuber_that_fills_its_photo_is_graded(model):
    tile = render_test_image()[:TILE_PX, :TILE_PX]
    x, y, width, height = cv2.boundingRect((tile.max(axis=2) > 50).astype(np.uint8))
    assert grade_image(tile[y : y + height, x : x + width], model) == ["normal"]


def test_heic_is_read_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (96, 64), (200, 100, 0)).save(tmp_path / "phone.HEIC", exif=exif.tobytes())
    image = read_photo(tmp_path / "phone.HEIC").image
    assert image.shape == (96, 64, 3)
    assert image[10, 10].tolist() == pytest.approx([0, 100, 200], abs=6)


def test_every_image_file_gets_a_result_or_an_error(model, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "empty").mkdir()
    for name, size in (("wide.png", (5000, 1)), ("tall.png", (1, 5000)), ("a.heic", (64, 64)), ("b.gif", (8, 8))):
        Image.new("RGB", size).save(tmp_path / "in" / name)
    Image.new("RGB", (8, 8)).save(tmp_path / "in/no-suffix", "JPEG")
    (tmp_path / "in/truncated.heic").write_bytes((tmp_path / "in/a.heic").read_bytes()[:-20])
    (tmp_path / "in/camera.CR3").write_bytes(b"raw sensor data")
    (tmp_path / "in/link.jpg").symlink_to(tmp_path / "absent")
    (tmp_path / "in/notes.txt").write_text("not an image")
    results, errors = photo_grading.grade_photo_files([tmp_path / "empty", tmp_path / "in"], model, RECIPE, None)
    assert [result.path.name for result in results] == ["a.heic", "no-suffix", "tall.png", "wide.png"]
    failed_names = [error.split(": ")[0].rsplit("/")[-1] for error in errors]
    assert failed_names == ["empty", "b.gif", "camera.CR3", "link.jpg", "truncated.heic"]


def test_unexpected_exception_affects_only_its_photo(model, tmp_path, monkeypatch):
    for name, size in (("a.png", 8), ("b.png", 9)):
        Image.new("RGB", (size, size)).save(tmp_path / name)
    monkeypatch.setattr(photo_grading, "grade_photo", lambda image, _: {9: []}[len(image)])
    results, errors = photo_grading.grade_photo_files([tmp_path], model, RECIPE, None)
    assert [result.path.name for result in results] == ["b.png"]
    assert len(errors) == 1
    assert "a.png: cannot be graded (KeyError" in errors[0]


def test_annotated_copies_keep_subdirectories_and_json_has_the_bank(model, tmp_path):
    for name in ("monday/1.jpg", "monday/1.png", "tuesday/1.jpg"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(tmp_path / "in" / name), render_test_image()[:TILE_PX, TILE_PX // 2 - 20 :])
    output_directory = tmp_path / "out"
    results, _ = photo_grading.grade_photo_files(
        [tmp_path / "in"], model, Recipe("return", uninspected_bank="return"), output_directory
    )
    copies = sorted(str(path.relative_to(output_directory)) for path in output_directory.rglob("*.jpg"))
    assert copies == ["monday/1-2.graded.jpg", "monday/1.graded.jpg", "tuesday/1.graded.jpg"]
    assert {tuber["bank"] for tuber in results[0].to_dict()["tubers"]} == {"return", None}
