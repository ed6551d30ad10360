"""Read COCO as Roboflow, CVAT and Label Studio write it: one JSON file for many images."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from spudsort.errors import InputError
from spudsort.files import read_text
from spudsort_tools.dataset.annotations import (
    BoxAnnotation,
    ImageAnnotations,
    ProblemCallback,
    parse_declared_size,
    parse_number,
)
from spudsort_tools.dataset.file_index import FileIndex, split_path

MAX_FILE_BYTES = 600_000_000
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio prepends this to the original file name
PARSE_ERRORS = (ValueError, KeyError, TypeError, AttributeError)


def read_coco(file_index: FileIndex, report_problem: ProblemCallback) -> Iterator[ImageAnnotations]:
    """Yield the annotations in each COCO file of `file_index`. Invalid entries go to `report_problem`."""
    for label_path in file_index.paths_by_suffix[".json"]:
        try:
            document = json.loads(read_text(Path(label_path), MAX_FILE_BYTES), object_hook=_drop_unused_segmentation)
            if isinstance(document, dict) and "images" in document:
                yield from _parse_document(label_path, document, report_problem)
        except InputError as error:
            report_problem(str(error))
        except (*PARSE_ERRORS, RecursionError) as error:
            report_problem(
                f"{label_path}: cannot be read as COCO ({_describe_error(error)}), so the file is skipped. "
                "Export the labels again."
            )


def _drop_unused_segmentation(record: dict[str, Any]) -> dict[str, Any]:
    """Polygons are most of a file's size, and are needed only where `bbox` is missing."""
    if record.get("bbox"):
        record.pop("segmentation", None)
    return record


def _parse_document(
    label_path: str, document: dict[str, Any], report_problem: ProblemCallback
) -> Iterator[ImageAnnotations]:
    class_names = {
        str(category["id"]): str(category["name"] or category["id"]).strip() for category in document["categories"]
    }
    records_by_image_id = defaultdict(list)
    for record in document["annotations"]:
        records_by_image_id[str(record["image_id"])].append(record)
    images_by_id = {str(image["id"]): image for image in document["images"]}
    if len(images_by_id) < len(document["images"]):
        raise ValueError("two images have the same id")
    for image_id, image in images_by_id.items():
        file_name = str(image["file_name"])
        try:
            boxes = [_parse_box(record, class_names) for record in records_by_image_id.pop(image_id, ())]
        except PARSE_ERRORS as error:
            report_problem(
                f"{label_path}: an annotation of {file_name} cannot be read ({_describe_error(error)}), "
                "so the image is skipped. Correct the annotation."
            )
        else:
            yield ImageAnnotations(
                label_path=label_path,
                image_names=(file_name, unquote(file_name), UPLOAD_PREFIX.sub("", split_path(unquote(file_name))[-1])),
                boxes=boxes,
                declared_size=parse_declared_size(image.get("width"), image.get("height")),
            )
    for image_id in records_by_image_id:
        report_problem(
            f"{label_path}: has annotations for image_id {image_id}, which is not in `images`. Export the labels again."
        )


def _parse_box(record: dict[str, Any], class_names: dict[str, str]) -> BoxAnnotation:
    if (category_id := str(record["category_id"])) not in class_names:
        raise ValueError(f"there is no category {category_id}")
    class_name = class_names[category_id]
    if record.get("bbox"):
        x, y, width, height = map(parse_number, record["bbox"])
        is_crowd = record.get("iscrowd") in (1, "1")
        return BoxAnnotation(class_name, x0=x, y0=y, x1=x + width, y1=y + height, is_crowd=is_crowd)
    coordinates = [parse_number(value) for polygon in record["segmentation"] for value in polygon]
    x_values = coordinates[::2]
    y_values = coordinates[1::2]
    return BoxAnnotation(class_name, x0=min(x_values), y0=min(y_values), x1=max(x_values), y1=max(y_values))


def _describe_error(error: Exception) -> str:
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)
