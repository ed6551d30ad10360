import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from spudsort.errors import InputError
from spudsort_tools.dataset.images import load_resized_image
from spudsort_tools.dataset.loader import read_dataset

EXPECTED_BOX = (20, 10, 100, 50)  # on a 200×100 image
YOLO_ROW = "1 0.3 0.3 0.4 0.4\n"
CLASS_NAMES = "good\n烂薯\n"
XML_WITH_ENTITIES = '<!DOCTYPE a [<!ENTITY b "bb"><!ENTITY c "&b;&b;">]><annotation>&c;</annotation>'


def make_image(seed=0, size=(200, 100)):
    noise = np.random.default_rng(seed).integers(256, size=(10, 20, 3), dtype=np.uint8)
    return cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC)


def make_voc(box=EXPECTED_BOX, size=(200, 100), file_name="a.jpg"):
    tags = ("xmin", "ymin", "xmax", "ymax")
    coordinates = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, box, strict=True))
    return (
        f"<annotation>\n<filename>{file_name}</filename>"
        f"<size><width>{size[0]}</width><height>{size[1]}</height></size>\n"
        f"<object><name>烂薯</name><bndbox>{coordinates}</bndbox></object></annotation>"
    )


def make_coco(file_name="a.jpg", size=(200, 100), **annotation_overrides):
    return json.dumps(
        {
            "categories": [{"id": 0, "name": "placeholder"}, {"id": 7, "name": "烂薯"}],
            "images": [{"id": 1, "file_name": file_name, "width": size[0], "height": size[1]}],
            "annotations": [{"image_id": 1, "category_id": 7, "bbox": [20, 10, 80, 40]} | annotation_overrides],
        }
    )


def make_yolo_files(label_text=YOLO_ROW, class_names=CLASS_NAMES):
    return {"a.jpg": make_image(), "a.txt": label_text, "classes.txt": class_names}


def make_data_yaml_files(yaml_text):
    return {"train/images/a.jpg": make_image(), "train/labels/a.txt": YOLO_ROW, "data.yaml": yaml_text}


def add_yolo_labels(images_by_stem):
    files = {"classes.txt": CLASS_NAMES}
    for stem, image in images_by_stem.items():
        files |= {f"{stem}.jpg": image, f"{stem}.txt": YOLO_ROW}
    return files


def write_files(directory, files):
    """Write text and images under `directory`. Images are encoded as PNG regardless of their suffix."""
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else cv2.imencode(".png", content)[1].tobytes())
    return directory


def transform_text_files(files, transform):
    return {name: transform(content) if isinstance(content, str) else content for name, content in files.items()}


FORMAT_VARIANTS = {
    "voc": {"a.jpg": make_image(), "a.xml": make_voc()},
    "voc, renamed": {"b.jpg": make_image(), "b.xml": make_voc()},
    "voc, Windows": {"图片/土豆.JPG": make_image(), "标注/1.XML": make_voc(file_name="D:\\数据\\土豆.jpg")},
    "voc, size 0": {"a.jpg": make_image(), "a.xml": make_voc(size=(0, 0))},
    "voc, decimals": {"a.jpg": make_image(), "a.xml": make_voc(("20.0", " 10,0 ", "1e2", 50), size=("", ""))},
    "voc, swapped corners": {"a.jpg": make_image(), "a.xml": make_voc((100, 50, 20, 10))},
    "yolo": make_yolo_files(),
    "yolo, polygon": make_yolo_files("1 0.1 0.1 0.5 0.2 0.3 0.5\n"),
    "yolo, commas": make_yolo_files("\n1, 0.3, 0.3,0.4,0.4\n,,,,\n", "good\n\n烂薯 \n"),
    "yolo, spreadsheet": make_yolo_files("1,0;0,3;0,3;0,4;0,4"),
    "yolo, Darknet": {
        "d/a.jpg": make_image(),
        "d/a.txt": YOLO_ROW,
        "obj.names": CLASS_NAMES,
        "train.txt": "data/d/a.jpg\n",
    },
    "yolo, Roboflow": make_data_yaml_files("train: ../train/images\nnc: 2\nnames: ['no', 烂薯]\n"),
    "yolo, mapping": make_data_yaml_files(
        "path: C:\\sets\\x\ntrain: C:\\sets\\x\\train\\images\nnames:\n  1: 烂薯\n  0: good\n"
    ),
    "coco": {"train/a.jpg": make_image(), "train/_annotations.coco.json": make_coco()},
    "coco, polygon": {"a.jpg": make_image(), "a.json": make_coco(bbox=[], segmentation=[[20, 10, 100, 30, 50, 50]])},
    "coco, Label Studio": {
        "images/a b.jpg": make_image(),
        "r.json": make_coco("/up/1/0f3a9c1e-a%20b.jpg", (None, None)),
    },
}


@pytest.mark.parametrize("with_bom_and_crlf", [False, True])
@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
def test_every_format_variant_yields_the_same_box(tmp_path, variant, with_bom_and_crlf):
    files = FORMAT_VARIANTS[variant]
    if with_bom_and_crlf:
        files = transform_text_files(files, lambda text: "\ufeff" + text.replace("\n", "\r\n"))
    dataset = read_dataset(write_files(tmp_path, files))
    assert (dataset.box_counts, dataset.problems) == ({"烂薯": 1}, [])
    assert dataset.examples[0].boxes[0] == pytest.approx(EXPECTED_BOX)


@pytest.mark.parametrize(
    ("box", "declared_size"),
    [
        ((80, 40, 400, 200), (800, 400)),
        ((10, 5, 50, 25), (100, 50)),
        (EXPECTED_BOX, (640, 480)),
        (EXPECTED_BOX, (9, 9)),
    ],
)
def test_size_mismatch_is_reported_and_corrected(tmp_path, box, declared_size):
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": make_image(), "a.xml": make_voc(box, declared_size)}))
    assert dataset.examples[0].boxes[0] == pytest.approx(EXPECTED_BOX)
    assert "but it is 200×100" in dataset.problems[0]


@pytest.mark.parametrize(
    ("orientation", "is_labelled_upright"),
    [(3, True), (6, True), (8, True), (5, False), (6, False), (7, False), (8, False)],
)
def test_box_matches_the_image_after_exif_rotation(tmp_path, orientation, is_labelled_upright):
    stored_image = np.zeros((100, 200), np.uint8)
    stored_image[10:50, 20:100] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored_image).save(tmp_path / "a.jpg", exif=exif)
    upright_image = cv2.imread(str(tmp_path / "a.jpg"), cv2.IMREAD_GRAYSCALE)
    x, y, width, height = cv2.boundingRect((upright_image > 128).astype(np.uint8))
    upright_box = [x, y, x + width, y + height]
    label_text = make_voc(upright_box, upright_image.shape[::-1]) if is_labelled_upright else make_voc()
    (example,) = read_dataset(write_files(tmp_path, {"a.xml": label_text})).examples
    assert example.boxes[0].tolist() == upright_box
    assert load_resized_image(example.path, 200)[y : y + height, x : x + width].min() > 128


@pytest.mark.parametrize(
    ("extra_files", "expected_problem", "expected_count"),
    [
        ({"b.xml": make_voc(file_name="b.jpg")}, "b.xml: its image b.jpg is missing", 1),
        ({"b.xml": make_voc(), "b.jpg": "not an image"}, "b.jpg: cannot be read as an image", 1),
        ({"b.xml": make_voc()[:-9], "b.jpg": make_image(1)}, "b.xml: cannot be read as VOC", 1),
        ({"b.xml": make_voc((1, 2, "nan", 4)), "b.jpg": make_image(1)}, "'nan' is not a number", 1),
        ({"b.xml": XML_WITH_ENTITIES}, "b.xml: declares XML entities", 1),
        ({"b.jpg": make_image(1)}, "b.jpg: has no readable labels", 1),
        (
            {"b.xml": make_voc((150, 10, 260, 50)), "b.jpg": make_image(1)},
            "outside the 200×100 image, so it is clipped",
            2,
        ),
        (
            {"b.xml": make_voc((210, 10, 260, 50)), "b.jpg": make_image(1)},
            "outside the 200×100 image, so it is dropped",
            1,
        ),
        ({"b.xml": make_voc()}, "as {}/a.xml does", 1),
    ],
)
def test_invalid_file_is_reported_and_other_files_are_loaded(
    run_tools, tmp_path, extra_files, expected_problem, expected_count
):
    write_files(tmp_path, FORMAT_VARIANTS["voc"] | extra_files)
    report = json.loads(run_tools("dataset", "check", tmp_path, "--json").stdout)
    assert report["images"] == report["boxes"] == expected_count
    assert report["classes"] == {"烂薯": expected_count}
    assert expected_problem.format(tmp_path) in report["problems"][0]


@pytest.mark.parametrize(
    ("files", "expected_error"),
    [
        ({}, "contains no photos"),
        ({"a.jpg": make_image(), "a.xml": XML_WITH_ENTITIES}, "declares XML entities"),
        (make_yolo_files("2 0.3 0.3 0.4 0.4"), "a.txt, line 1: there is no class 2"),
        (make_yolo_files("\n1 0.3 0.3 0.4"), "a.txt, line 2: 3 numbers"),
        ({"a.jpg": make_image(), "a.json": make_coco(category_id=3)}, "there is no category 3"),
        ({"a.jpg": make_image(), "a.json": make_coco()[:-5]}, "a.json: cannot be read as COCO"),
        (make_data_yaml_files("train: train/images\n"), "data.yaml, line 1: names"),
    ],
)
def test_dataset_without_usable_boxes_is_rejected_with_the_cause(run_tools, tmp_path, files, expected_error):
    result = run_tools("dataset", "check", write_files(tmp_path, files))
    assert (result.exit_code, expected_error in result.output) == (2, True), result.output


@settings(max_examples=40)
@given(
    variant=st.sampled_from(["voc", "yolo", "coco, polygon"]),
    offset=st.integers(0, 300),
    replacement=st.text('<>/{}[]",.-e 019\n', max_size=4),
)
def test_corrupt_label_yields_boxes_inside_the_image_or_an_input_error(tmp_path_factory, variant, offset, replacement):
    def corrupt_text(text):
        index = offset % len(text)
        return text[:index] + replacement + text[index + 1 :]

    files = transform_text_files(FORMAT_VARIANTS[variant], corrupt_text)
    try:
        (example,) = read_dataset(write_files(tmp_path_factory.mktemp("corrupt"), files)).examples
    except InputError:
        return
    assert (example.boxes == example.boxes.clip(0, [200, 100] * 2)).all()


@pytest.mark.parametrize("class_name", ["soft  rot", "soft\r\nrot", "soft rot\u200b", "\x1bsoft rot", "soft\ud800rot"])
def test_non_printing_characters_in_a_class_name_are_normalized(tmp_path, class_name):
    label_text = make_coco().replace(json.dumps("烂薯"), json.dumps(class_name))
    dataset = read_dataset(write_files(tmp_path, {"a.jpg": make_image(), "labels.json": label_text}))
    assert dataset.classes == ("soft rot",)


def test_label_with_a_missing_image_does_not_match_the_same_name_in_another_directory(tmp_path):
    files = {"lot1/a.xml": make_voc((1, 1, 9, 9)), "lot2/a.xml": make_voc(), "lot2/a.jpg": make_image()}
    dataset = read_dataset(write_files(tmp_path, files))
    assert dataset.examples[0].boxes[0] == pytest.approx(EXPECTED_BOX)
    assert "lot1/a.xml: its image a.jpg is missing" in dataset.problems[0]


def test_near_duplicate_across_splits_is_reported_and_moved(tmp_path):
    flipped_and_darkened = make_image(1, (300, 150))[:, ::-1] // 10 * 9
    duplicate = cv2.imdecode(cv2.imencode(".jpg", flipped_and_darkened)[1], cv2.IMREAD_COLOR)
    files = add_yolo_labels({"train/a": make_image(1), "valid/a": make_image(2), "valid/b": duplicate})
    dataset = read_dataset(write_files(tmp_path, files))
    assert [example.split for example in dataset.examples] == ["train", "val", "train"]
    (problem,) = dataset.problems
    assert f"b.jpg: is in val, but is a near-duplicate of {tmp_path}/train/a.jpg" in problem


def test_frames_with_the_same_background_and_different_tubers_are_not_duplicates(tmp_path):
    frames = {
        f"{split}/a": cv2.circle(make_image(), (x, 50), 9, (255,) * 3, -1) for split, x in (("train", 40), ("val", 150))
    }
    assert read_dataset(write_files(tmp_path, add_yolo_labels(frames))).problems == []


def test_related_images_get_one_split_that_is_stable_as_the_dataset_grows(tmp_path):
    groups = [(f"tuber{i}_x", f"tuber{i}_y", f"p{i}q", f"r{i}q") for i in range(15)]
    groups += [(f"t{i}_view1", f"t{i}_view2", f"u{i}q", f"w{i}q") for i in range(15, 30)]
    images = {stem: make_image(4 * i + min(j, 2)) for i, group in enumerate(groups) for j, stem in enumerate(group)}
    tuber_table = "File;Tuber\n" + "".join(f"{stem}.jpg;{i}\n" for i, group in enumerate(groups) for stem in group[1:3])

    def read_splits_by_stem():
        return {Path(example.path).stem: example.split for example in read_dataset(tmp_path).examples}

    write_files(tmp_path, add_yolo_labels(images) | {"tubers.csv": tuber_table})
    initial_splits = read_splits_by_stem()
    assert all(len({initial_splits[stem] for stem in group}) == 1 for group in groups)
    assert set(initial_splits.values()) == {"train", "val", "test"}
    write_files(tmp_path, add_yolo_labels({f"new{i}": make_image(1000 + i) for i in range(10)}))
    assert initial_splits.items() <= read_splits_by_stem().items()


def test_many_empty_labels_are_reported_and_excluded(tmp_path):
    files = add_yolo_labels({str(i): make_image(i) for i in range(10)})
    assert len(read_dataset(write_files(tmp_path, files | {"0.txt": ""})).get_examples("train", "val", "test")) == 10
    dataset = read_dataset(write_files(tmp_path, {f"{i}.txt": "" for i in range(4)}))
    assert len(dataset.get_examples("train", "val", "test")) == 6
    assert "4 of 10 photos have empty labels" in dataset.problems[0]


def test_contact_sheet_does_not_overwrite_a_file(run_tools, squares_dataset, tmp_path):
    arguments = ("dataset", "check", squares_dataset, "--sheet", tmp_path / "sheet.png")
    assert "90 photos" in run_tools(*arguments).output
    assert cv2.imread(str(tmp_path / "sheet.png")).shape == (1536, 1536, 3)
    assert "exists already" in run_tools(*arguments).output


def test_five_real_exports_yield_the_same_273_boxes(external_data):
    def read_sorted_boxes(export_name):
        dataset = read_dataset(external_data / "data/formats/padilla" / export_name)
        assert dataset.problems == []
        return sorted(
            (example.path, example.split, dataset.classes[int(row[4])], *row[:4].round(1))
            for example in dataset.examples
            for row in example.rows
        )

    export_names = ["pascalvoc_format", "imagenet_format", "coco_format_v1", "coco_format_v2", "yolo_format"]
    expected_boxes, *other_exports = map(read_sorted_boxes, export_names)
    assert len(expected_boxes) == 273
    assert other_exports == [expected_boxes] * 4
