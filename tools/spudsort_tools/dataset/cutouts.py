"""Read a directory of tuber cut-outs: RGBA images and a labels.csv with the columns `file`, `label` and `kind`."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from spudsort import labels
from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort.files import read_csv_rows

CUTOUT_SIZE_PX = 168  # the longer edge of a loaded cut-out: slightly above the maximum that a scene needs
MAX_LABEL_FILE_BYTES = 10_000_000
GRADE_BY_KIND = {"damaged": labels.INJURY} | {name: name for name in labels.CLASSES if name != labels.NORMAL}


@dataclass(frozen=True, slots=True)
class Cutout:
    name: str
    grade: str | None  # None for a tuber labelled `unclear`
    bgra: Array
    kind: str = ""  # the defect type, from the `kind` column

    @property
    def mean_bgr(self) -> Array:
        return np.array(cv2.mean(self.bgra, (self.bgra[..., 3] > 200).astype(np.uint8))[:3], np.float32)


def read_cutouts(directory: Path) -> list[Cutout]:
    """Load the cut-outs listed in `directory`/labels.csv. Raises `InputError` if none is labelled `good`."""
    label_path = directory / "labels.csv"
    rows = read_csv_rows(label_path, ("file", "label", "kind"), MAX_LABEL_FILE_BYTES)
    cutouts = [_read_cutout(directory, row, f"{label_path}, line {line_number}") for line_number, row in rows]
    if not any(cutout.grade == labels.NORMAL for cutout in cutouts):
        raise InputError(
            f"{label_path}: no tuber is labelled good. Synthetic defects are rendered on good tubers, so add some."
        )
    return cutouts


def _read_cutout(directory: Path, row: dict[str, str], location: str) -> Cutout:
    file_name = row["file"]
    label = row["label"].lower()
    kind = row["kind"].lower()
    grade_by_label = {"good": labels.NORMAL, "unclear": None, "bad": GRADE_BY_KIND.get(kind, labels.BLEMISHED)}
    if label not in grade_by_label:
        raise InputError(f"{location}: the label is {label!r}. Use good, bad or unclear.")
    image_path = directory / file_name
    bgra = cv2.imread(str(image_path), cv2.IMREAD_UNCHANGED) if image_path.is_file() else None
    if bgra is None or bgra.shape[2:] != (4,) or bgra.dtype != np.uint8 or bgra[..., 3].max() < 255:
        raise InputError(
            f"{location}: {file_name!r} is missing or is not a cut-out. Save it as an 8-bit PNG with an alpha channel."
        )
    return Cutout(name=file_name, grade=grade_by_label[label], bgra=crop_to_cutout(bgra, bgra[..., 3]), kind=kind)


def crop_to_cutout(image: Array, alpha: Array) -> Array:
    """Crop `image` to the non-zero region of `alpha`, and resize its longer edge to `CUTOUT_SIZE_PX`."""
    x, y, width, height = cv2.boundingRect(alpha)
    scale = CUTOUT_SIZE_PX / max(width, height)
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(image[y : y + height, x : x + width], None, fx=scale, fy=scale, interpolation=interpolation)
