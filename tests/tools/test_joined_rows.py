import cv2
import numpy as np
import pytest

from spudsort_tools.dataset.joined_rows import has_joined_rows
from spudsort_tools.dataset.loader import read_dataset

FORMATS = ["{:.6f}", "{:.4f}", "{:g}", "{!r}"]


def sample_box(rng, *, with_confidence=False):
    size = rng.uniform(0.04, 0.25) * rng.uniform(0.7, 1.3, 2)
    centre = rng.uniform(size / 2, 1 - size / 2)
    return [*centre, *size, *([rng.uniform(0.3, 0.99)] if with_confidence else [])]


def sample_polygon(rng):
    """Return an irregular, often concave contour, clipped to the image."""
    vertex_count = rng.choice([4, 5, 6, 7, 8, 10, 12, 20, 40])
    angles = (np.arange(vertex_count) + rng.uniform(-0.3, 0.3, vertex_count)) * 2 * np.pi / vertex_count
    radii = rng.uniform(0.7, 1, (vertex_count, 1)) * rng.uniform(0.03, 0.2) * [1, rng.uniform(0.5, 2)]
    vertices = rng.uniform(0.05, 0.95, 2) + radii * np.column_stack([np.cos(angles), np.sin(angles)])
    return vertices.clip(0, 1).ravel()


def format_rows(rng, rows, value_format, separator):
    lines = (" ".join([str(rng.integers(3)), *(value_format.format(float(value)) for value in row)]) for row in rows)
    return separator.join(lines).split()


def is_rejected(fields):
    """The reader rejects a non-number and an odd value count itself."""
    try:
        return has_joined_rows(fields) or len(fields) % 2 == 0
    except ValueError:
        return True


@pytest.mark.parametrize("value_format", FORMATS)
@pytest.mark.parametrize("separator", ["", " "])
@pytest.mark.parametrize("with_confidence", [False, True])
def test_joined_boxes_are_rejected(value_format, separator, with_confidence):
    rng = np.random.default_rng(0)
    for box_count in [3, 4, 5, 8, 30] * 10:
        boxes = [sample_box(rng, with_confidence=with_confidence) for _ in range(box_count)]
        fields = format_rows(rng, boxes, value_format, separator)
        assert is_rejected(fields), fields


@pytest.mark.parametrize("value_format", FORMATS)
def test_polygons_are_accepted(value_format):
    rng = np.random.default_rng(0)
    for _ in range(300):
        fields = format_rows(rng, [sample_polygon(rng)], value_format, "")
        assert not has_joined_rows(fields), fields


@pytest.mark.parametrize(
    "text",
    [
        "0 0.3000 0.3000 0.1000 0.20000 0.7000 0.6000 0.2000 0.1000",
        "0 0.3 0.3 0.1 0.20 0.7 0.6 0.2 0.1",
        "0 0.3 0.3 0.1 0.2 0 0.7 0.6 0.2 0.1 0 0.2 0.8 0.1 0.1",
        "0 0.100 0.100 0.300 0.100 0.200 0.3000 0.600 0.600 0.800 0.600 0.700 0.900",
        "0 0.1 0.1 0.3 0.1 0.2 0.3 0 0.6 0.6 0.8 0.6 0.7 0.9 0 0.1 0.6 0.3 0.6 0.2 0.9",
    ],
)
def test_file_with_joined_rows_is_reported_and_skipped(tmp_path, text):
    rng = np.random.default_rng(0)
    (tmp_path / "classes.txt").write_text("normal\n")
    for name, labels in {"joined": text, "polygon": "0 0.1 0.1 0.5 0.1 0.5 0.3 0.3 0.3 0.3 0.6 0.1 0.6"}.items():
        cv2.imwrite(str(tmp_path / f"{name}.jpg"), rng.integers(0, 255, (64, 64, 3), dtype=np.uint8))
        (tmp_path / f"{name}.txt").write_text(labels)
    dataset = read_dataset(tmp_path, None)
    assert dataset.box_counts == {"normal": 1}
    assert any("joined.txt, line 1" in problem and "no line ends" in problem for problem in dataset.problems)
