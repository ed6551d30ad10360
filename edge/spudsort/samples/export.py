"""Export the stored samples as a data set: COCO for CVAT and training, Label Studio tasks, and crops by class."""

import csv
import json
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote
from xml.sax.saxutils import quoteattr

from spudsort.errors import InputError
from spudsort.files import create_temporary_path, replace_atomically, translate_write_errors
from spudsort.inference.model_files import require_empty_directory
from spudsort.labels import CLASSES, NORMAL, UNINSPECTED, UNNAMED, get_defect_grade
from spudsort.records.report_export import escape_spreadsheet_text
from spudsort.samples.store import (
    FRAME_FILE_NAME,
    SAMPLE_PATTERN,
    SAMPLE_READ_ERRORS,
    Sample,
    SampleLabel,
    get_crop_file_name,
    read_sample,
)
from spudsort.state_directory import SAMPLES_DIRECTORY_NAME, require_readable_directory

IMAGES_DIRECTORY = "frames/images/default"
CSV_COLUMNS = ("file", "tuber", "lot", "lot_key", "variety", "class", "labelled_by", "why", "at", "model", "source")

ImageIndex = dict[str, tuple[Sample, list[SampleLabel]]]  # keyed by the image's relative path in the data set


def export_samples(
    state_directory: Path, output_directory: Path, report_progress: Callable[[float], None] = lambda _: None
) -> dict[str, int]:
    """Export the samples of `state_directory` to the empty `output_directory`, and return the item counts.

    An operator's correction applies to its tuber in every frame. `report_progress` receives a fraction from 0 to 1.
    """
    require_readable_directory(state_directory)
    require_empty_directory(output_directory)
    samples_directory = state_directory / SAMPLES_DIRECTORY_NAME
    paths = sorted(samples_directory.glob(SAMPLE_PATTERN), key=lambda path: -_get_mtime_ns(path))
    samples = {}
    for path in paths:
        try:
            samples[path] = read_sample(path)
        except SAMPLE_READ_ERRORS:
            continue
    if not samples:
        raise InputError(f"{state_directory}: contains no samples. Run the sorter with records.samples_mb above 0.")
    # Staged inside `output_directory`, which may be a mount point or the working directory and so cannot be replaced.
    with (
        translate_write_errors(output_directory),
        create_temporary_path(output_directory / "export") as staging_directory,
    ):
        counts = _write_dataset(samples, staging_directory, report_progress)
        for entry in sorted(staging_directory.iterdir()):
            with replace_atomically(output_directory / entry.name) as temporary_path:
                entry.rename(temporary_path)
    counts["damaged"] += len(paths) - len(samples)
    return counts


def _write_dataset(
    samples: dict[Path, Sample], output_directory: Path, report_progress: Callable[[float], None]
) -> dict[str, int]:
    corrections = {
        label.tuber_key: label.defect
        for sample in reversed(samples.values())
        for label in sample.labels
        if label.corrected
    }
    frames: ImageIndex = {}
    crops: ImageIndex = {}
    corrupt_count = 0
    for sample_index, (path, sample) in enumerate(samples.items()):
        try:
            with zipfile.ZipFile(path) as zip_file:
                members = {member_name: zip_file.read(member_name) for member_name in zip_file.namelist()}
        except SAMPLE_READ_ERRORS:
            corrupt_count += 1
            continue
        labels = [_apply_correction(label, corrections) for label in sample.labels]
        outputs = [(frames, f"{IMAGES_DIRECTORY}/{sample.frame_key}.jpg", FRAME_FILE_NAME, labels)]
        for label in labels:
            if label.defect != UNINSPECTED:
                crop_name = get_crop_file_name(label)
                outputs.append((crops, f"crops/{_get_class_directory(label.defect)}/{crop_name}", crop_name, [label]))
        for image_index, image_path, member_name, image_labels in outputs:
            if member_name in members and image_path not in image_index:
                image_index[image_path] = sample, image_labels
                _write_file(output_directory / image_path, members[member_name])
        report_progress(sample_index / len(samples))

    labelled_grades = (get_defect_grade(label.defect) for _, labels in frames.values() for label in labels)
    classes = [name for name in dict.fromkeys((*CLASSES, *labelled_grades)) if name != UNINSPECTED]
    coco_dataset = _build_coco_dataset(frames, classes)
    tasks = [_build_label_studio_task(image_path, sample, labels) for image_path, (sample, labels) in frames.items()]
    _write_file(output_directory / "frames/annotations/instances_default.json", json.dumps(coco_dataset).encode())
    _write_file(output_directory / "label-studio/tasks.json", json.dumps(tasks).encode())
    _write_file(output_directory / "label-studio/interface.txt", _build_label_studio_config(classes).encode())
    _write_csv(output_directory / "frames/tubers.csv", frames, get_defect_grade)
    _write_csv(output_directory / "crops.csv", crops, str)
    return {
        "frames": len(frames),
        "boxes": sum(len(labels) for _, labels in frames.values()),
        "crops": len(crops),
        "corrected": len(corrections),
        "damaged": corrupt_count,
    }


def _get_mtime_ns(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:  # the running sorter has just evicted this sample
        return 0


def _apply_correction(label: SampleLabel, corrections: Mapping[str, str]) -> SampleLabel:
    defect = corrections.get(label.tuber_key)
    return label.model_copy(update={"defect": defect, "corrected": True}) if defect else label


def _get_class_directory(defect: str) -> str:
    """Return the directory name that the inspector's training expects for `defect`."""
    return "bad" if defect == UNNAMED else "".join(character if character.isalnum() else "_" for character in defect)


def _write_file(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def _build_coco_dataset(frames: ImageIndex, classes: Sequence[str]) -> dict[str, Any]:
    """Build the COCO JSON of `frames`. An uninspected tuber is marked `iscrowd`, so training ignores it."""
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, (image_path, (sample, labels)) in enumerate(frames.items(), 1):
        width_px, height_px = sample.size_px
        images.append({"id": image_id, "file_name": Path(image_path).name, "width": width_px, "height": height_px})
        for label in labels:
            *_, box_width, box_height = box = _get_xywh_box(label)
            is_uninspected = label.defect == UNINSPECTED
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": 1 + classes.index(NORMAL if is_uninspected else get_defect_grade(label.defect)),
                    "bbox": box,
                    "area": round(box_width * box_height, 1),
                    "segmentation": [],
                    "iscrowd": int(is_uninspected),
                    "attributes": {"tuber": label.tuber_key, "lot": sample.lot, "corrected": label.corrected},
                }
            )
    categories = [{"id": category_id, "name": name, "supercategory": ""} for category_id, name in enumerate(classes, 1)]
    return {"info": {}, "licenses": [], "categories": categories, "images": images, "annotations": annotations}


def _get_xywh_box(label: SampleLabel) -> list[float]:
    assert label.box
    left, top, right, bottom = label.box
    return [left, top, round(right - left, 1), round(bottom - top, 1)]


def _build_label_studio_task(image_path: str, sample: Sample, labels: Iterable[SampleLabel]) -> dict[str, Any]:
    def build_region(label: SampleLabel) -> dict[str, Any]:
        coordinates = zip(("x", "y", "width", "height"), _get_xywh_box(label), 2 * sample.size_px, strict=True)
        box_pct = {key: round(100 * value_px / image_size_px, 3) for key, value_px, image_size_px in coordinates}
        return {
            "id": label.tuber_key,
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": sample.size_px[0],
            "original_height": sample.size_px[1],
            "value": box_pct | {"rotation": 0, "rectanglelabels": [get_defect_grade(label.defect)]},
        }

    task_data = {
        "image": f"/data/local-files/?d={quote(image_path)}",
        "lot": sample.lot,
        "variety": sample.variety,
        "why": sample.reason,
    }
    prediction = {"model_version": sample.model, "result": [build_region(label) for label in labels]}
    return {"data": task_data, "predictions": [prediction]}


def _build_label_studio_config(classes: Iterable[str]) -> str:
    labels_xml = "".join(f"    <Label value={quoteattr(name)}/>\n" for name in (*classes, UNINSPECTED))
    rectangles_xml = f'  <RectangleLabels name="label" toName="image">\n{labels_xml}  </RectangleLabels>\n'
    return f'<View>\n  <Image name="image" value="$image" zoom="true"/>\n{rectangles_xml}</View>\n'


def _write_csv(path: Path, image_index: ImageIndex, get_class_name: Callable[[str], str]) -> None:
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, CSV_COLUMNS)
        writer.writeheader()
        for image_path, (sample, labels) in image_index.items():
            for label in labels:
                writer.writerow(
                    {
                        "file": image_path,
                        "tuber": label.tuber_key,
                        "lot": escape_spreadsheet_text(sample.lot),
                        "lot_key": sample.lot_key,
                        "variety": escape_spreadsheet_text(sample.variety),
                        "class": get_class_name(label.defect),
                        "labelled_by": "operator" if label.corrected else "model",
                        "why": sample.reason,
                        "at": sample.timestamp,
                        "model": escape_spreadsheet_text(sample.model),
                        "source": sample.source,
                    }
                )
