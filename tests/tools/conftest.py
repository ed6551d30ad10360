import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from spudsort_tools.cli import app


@pytest.fixture(scope="session")
def make_cutouts(tmp_path_factory):
    """A function that writes three good, two bad and one unclear cut-out for a seed, and returns their directory."""

    def write_cutouts(seed):
        directory = tmp_path_factory.mktemp("cutouts")
        rng = np.random.default_rng(seed)
        csv_rows = ["file,label,kind"]
        labels_and_kinds = [("good", "sound")] * 3 + [("bad", "rot"), ("bad", "damaged"), ("unclear", "")]
        for index, (label, kind) in enumerate(labels_and_kinds):
            bgra = rng.normal((110, 160, 195, 0), (6, 6, 6, 0), (120, 160, 4)).astype(np.uint8)
            bgra[..., 3] = cv2.ellipse(np.zeros((120, 160), np.uint8), (80, 60), (75, 52), 0, 0, 360, 255, -1)
            if label == "bad":
                cv2.circle(bgra, (80, 60), 28, (20, 30, 40, 255), -1)
            cv2.imwrite(str(directory / f"{index}.png"), bgra)
            csv_rows.append(f"{index}.png,{label},{kind}")
        (directory / "labels.csv").write_text("\n".join(csv_rows) + "\n")
        return directory

    return write_cutouts


@pytest.fixture(scope="session")
def run_tools():
    """A function that runs `spudsort-tools` in-process with the given arguments."""
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)))


@pytest.fixture(scope="session")
def squares_dataset(tmp_path_factory):
    """A YOLO data set of 96×96 images, each with three squares on a 16-pixel grid: green for good and red for rot."""
    directory = tmp_path_factory.mktemp("squares")
    rng = np.random.default_rng(0)
    (directory / "classes.txt").write_text("good\nrot\n")
    for image_index in range(90):
        image = np.zeros((96, 96, 3), np.uint8)
        image[..., 0] = rng.integers(256, size=(12, 12)).repeat(8, 0).repeat(8, 1)
        label_lines = []
        for cell_index in rng.choice(36, 3, replace=False):
            row, column = divmod(cell_index, 6)
            label = rng.integers(2)
            image[16 * row : 16 * row + 16, 16 * column : 16 * column + 16, 1 + label] = 200
            label_lines.append(f"{label} {(column + 0.5) / 6} {(row + 0.5) / 6} {1 / 6} {1 / 6}\n")
        cv2.imwrite(str(directory / f"{image_index}.png"), image)
        (directory / f"{image_index}.txt").write_text("".join(label_lines))
    return directory
