"""Read YOLO and Darknet labels: one text file per image, with a box or a polygon on each line."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from spudsort.errors import InputError
from spudsort.files import read_text
from spudsort_tools.dataset.annotations import (
    MAX_LABEL_FILE_BYTES,
    BoxAnnotation,
    ImageAnnotations,
    ProblemCallback,
    parse_number,
)
from spudsort_tools.dataset.file_index import FileIndex, get_directory, get_stem
from spudsort_tools.dataset.joined_rows import has_joined_rows

CLASS_FILE_NAMES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
NON_LABEL_STEMS = re.compile(r"classes|labelmap|readme.*|licen[cs]e|notes|train|trainval|val|valid|test")


def read_yolo(
    file_index: FileIndex, class_names: Mapping[int, str] | None, report_problem: ProblemCallback
) -> Iterator[ImageAnnotations]:
    """Yield the annotations in each label file of `file_index`. Invalid files go to `report_problem`.

    `class_names` comes from the data.yaml. Without it, each directory uses the nearest class file.
    """
    label_paths = [
        path
        for path in file_index.paths_by_suffix[".txt"]
        if file_index.has_image(path) or not NON_LABEL_STEMS.fullmatch(get_stem(path))
    ]
    directories = sorted({get_directory(path) for path in label_paths if file_index.has_image(path)})
    class_names_by_directory = {
        directory: class_names or _read_nearest_class_file(Path(directory), report_problem) for directory in directories
    }
    for label_path in label_paths:
        if (directory := get_directory(label_path)) in class_names_by_directory:
            try:
                boxes = _read_boxes(label_path, class_names_by_directory[directory])
                yield ImageAnnotations(
                    label_path=label_path, image_names=(label_path,), boxes=boxes, is_normalized=True
                )
            except InputError as error:
                report_problem(str(error))


def _read_nearest_class_file(label_directory: Path, report_problem: ProblemCallback) -> Mapping[int, str] | None:
    """LabelImg writes a classes.txt in each directory, and those files may differ."""
    for directory in (label_directory, *label_directory.resolve().parents[:2]):
        candidates = (
            path
            for path in directory.glob("*")
            if path.name.lower() in CLASS_FILE_NAMES or path.suffix.lower() == ".names"
        )
        if class_path := min(candidates, default=None):
            lines = (line.strip(' \t,;"') for line in read_text(class_path, MAX_LABEL_FILE_BYTES).splitlines())
            return dict(enumerate(filter(None, lines)))
    report_problem(
        f"{label_directory}: has no data.yaml, classes.txt or obj.names, so class indices are used as names. "
        "Add one of these files."
    )
    return None


def _read_boxes(label_path: str, class_names: Mapping[int, str] | None) -> list[BoxAnnotation]:
    boxes = []
    for line_number, line in enumerate(read_text(Path(label_path), MAX_LABEL_FILE_BYTES).splitlines(), 1):
        fields = line.partition("#")[0].replace(";", " ").replace('"', "").split()
        is_comma_separated = len(fields) < 5 and (len(fields) == 1 or "." in line)  # otherwise commas are decimal
        if is_comma_separated:
            fields = " ".join(fields).replace(",", " ").split()
        if fields := [stripped for field in fields if (stripped := field.strip(", "))]:
            try:
                if has_joined_rows(fields):
                    raise ValueError(f"its {len(fields)} values are several labels with no line ends between them")
                boxes.append(_parse_box([*map(parse_number, fields)], class_names))
            except ValueError as error:
                raise InputError(
                    f"{label_path}, line {line_number}: {error}, so the image is skipped. Correct the line."
                ) from error
    return boxes


def _parse_box(row: list[float], class_names: Mapping[int, str] | None) -> BoxAnnotation:
    label, *values = row
    if label < 0 or not label.is_integer() or (class_names is not None and int(label) not in class_names):
        raise ValueError(f"there is no class {label:g}")
    class_name = class_names[int(label)] if class_names else str(int(label))
    if len(values) in (4, 5):  # the fifth value is a detector's confidence
        x, y, width, height = values[:4]
        return BoxAnnotation(class_name, x0=x - width / 2, y0=y - height / 2, x1=x + width / 2, y1=y + height / 2)
    if len(values) < 6 or len(values) % 2:
        raise ValueError(f"{len(values)} numbers after the class are neither a box nor a polygon")
    x_values = values[::2]
    y_values = values[1::2]
    return BoxAnnotation(class_name, x0=min(x_values), y0=min(y_values), x1=max(x_values), y1=max(y_values))
