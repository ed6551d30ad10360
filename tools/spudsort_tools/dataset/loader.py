"""Read a VOC, YOLO or COCO data set, and report each of its problems."""

import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from spudsort.errors import InputError
from spudsort_tools.dataset.annotations import ImageAnnotations, ProblemCallback
from spudsort_tools.dataset.box_correction import SIZE_TOLERANCE, SizeMismatch
from spudsort_tools.dataset.coco import read_coco
from spudsort_tools.dataset.dataset import DataSet, Example
from spudsort_tools.dataset.duplicates import find_near_duplicates, find_same_tuber_pairs
from spudsort_tools.dataset.file_index import FileIndex, get_stem
from spudsort_tools.dataset.image_probe import THUMBNAIL_PX, AnnotatedPath, ProbeResult, probe_images
from spudsort_tools.dataset.splits import DeclaredSplits, assign_splits
from spudsort_tools.dataset.voc import read_voc
from spudsort_tools.dataset.yolo import read_yolo
from spudsort_tools.dataset.yolo_description import YoloDescription, find_description, read_description

# Whitespace, control characters, zero-width spaces and lone surrogates.
NON_PRINTING_CHARACTERS = re.compile(r"[\s\x00-\x1f\x7f-\x9f\u200b\ud800-\udfff]+")
MAX_PROBLEMS_IN_ERROR = 10


def read_dataset(path: Path, image_directory: Path | None = None) -> DataSet:
    """Read the data set at `path`: its directory, its data.yaml, or one COCO or VOC file.

    `image_directory` holds the images if they are not stored with the labels. Recoverable problems are listed in
    `DataSet.problems`. Raises `InputError` if no box is usable.
    """
    problems: list[str] = []
    root_directory = path if path.is_dir() else path.parent
    file_index, description = _index_files(path, root_directory, image_directory, problems.append)
    format_name, all_annotations = _select_format(path, file_index, description, problems.append)
    declared_splits = DeclaredSplits(root_directory, file_index, description.split_sources if description else ())
    builder = _ExampleBuilder(file_index, declared_splits, problems.append)
    builder.add_annotations(all_annotations)
    examples, classes = builder.build_examples()
    if not classes:
        if any(file_index.image_paths):
            message = f"{path}: contains no usable boxes. Label the photos as VOC, YOLO or COCO."
        else:
            message = f"{path}: contains no photos. Pass their directory with --images."
        raise InputError("\n".join([message, *problems[:MAX_PROBLEMS_IN_ERROR]]))
    if path.is_dir() or description:
        problems += builder.describe_unlabelled_images()

    image_paths = [example.path for example in examples]
    related_pairs = itertools.chain(
        ((*pair, "a near-duplicate of") for pair in find_near_duplicates(builder.thumbnails)),
        ((*pair, "a copy or another view of") for pair in find_same_tuber_pairs(image_paths, root_directory)),
    )
    splits = assign_splits(image_paths, [example.split for example in examples], related_pairs, problems.append)
    for example, split in zip(examples, splits, strict=True):
        example.split = split
    dataset = DataSet(path=path, format=format_name, classes=classes, examples=examples, problems=problems)
    if empty_examples := dataset.suspected_unlabelled:
        problems.append(
            f"{path}: {len(empty_examples)} of {len(examples)} photos have empty labels, such as "
            f"{empty_examples[0].path}. At this rate they are probably unlabelled, so they are excluded from training "
            "and evaluation. Label these photos."
        )
    return dataset


def _index_files(
    path: Path, root_directory: Path, image_directory: Path | None, report_problem: ProblemCallback
) -> tuple[FileIndex, YoloDescription | None]:
    if not path.exists():
        raise InputError(f"{path}: no such file or directory. Check the path.")
    if image_directory and not image_directory.is_dir():
        raise InputError(f"{image_directory}: no such directory. Check --images.")
    file_index = FileIndex()
    suffix = path.suffix.lower()
    is_label_file = path.is_file() and suffix in (".json", ".xml")
    is_yaml_file = path.is_file() and suffix in (".yaml", ".yml")
    file_index.add_directory(root_directory, include_labels=not is_label_file, include_images=not image_directory)
    description = None
    if is_label_file:
        file_index.paths_by_suffix[suffix].append(str(path))
    elif description_path := path if is_yaml_file else find_description(root_directory):
        description = read_description(description_path, report_problem)
        for _, source_path in description.split_sources:
            label_directory = Path(*("labels" if part == "images" else part for part in source_path.parts))
            for directory in (source_path, label_directory):
                file_index.add_directory(directory, include_images=not image_directory)
    if image_directory:
        file_index.add_directory(image_directory, include_labels=False)
    elif not any(file_index.image_paths):
        file_index.add_sibling_images(root_directory)
    return file_index, description


def _select_format(
    path: Path, file_index: FileIndex, description: YoloDescription | None, report_problem: ProblemCallback
) -> tuple[str, Iterator[ImageAnnotations]]:
    """Select the label format that covers the most images. A converted data set may contain several formats."""
    class_names = description.class_names if description else None
    readers = {
        "YOLO": lambda callback: read_yolo(file_index, class_names, callback),
        "VOC": lambda callback: read_voc(file_index, callback),
        "COCO": lambda callback: read_coco(file_index, callback),
    }
    label_paths = file_index.paths_by_suffix
    image_counts = {
        "YOLO": len({get_stem(label_path) for label_path in label_paths[".txt"] if file_index.has_image(label_path)}),
        "VOC": len({get_stem(label_path) for label_path in label_paths[".xml"]}),
    }
    if label_paths[".json"]:
        coco_images = map(file_index.find_image, read_coco(file_index, lambda _: None))
        image_counts["COCO"] = not any(image_counts.values()) or len(set(coco_images) - {None})
    format_name = max(image_counts, key=image_counts.__getitem__)
    if other_formats := [name for name, count in image_counts.items() if count and name != format_name]:
        report_problem(
            f"{path}: also contains {' and '.join(other_formats)} labels, and only the {format_name} labels are read. "
            "Keep one format."
        )
    return format_name, readers[format_name](report_problem)


class _ExampleBuilder:
    """Matches annotations to images, and validates and corrects their boxes."""

    def __init__(self, file_index: FileIndex, declared_splits: DeclaredSplits, report_problem: ProblemCallback) -> None:
        self._file_index = file_index
        self._declared_splits = declared_splits
        self._report_problem = report_problem
        self._label_path_by_image: dict[str, str] = {}
        self._examples: list[Example] = []
        self._classes: dict[str, tuple[int, str]] = {}  # case-folded name -> (index, display name)
        self._examples_by_mismatch: dict[SizeMismatch, list[Example]] = defaultdict(list)
        self.thumbnails = np.empty((sum(1 for _ in file_index.image_paths), THUMBNAIL_PX, THUMBNAIL_PX), np.uint8)

    def add_annotations(self, all_annotations: Iterable[ImageAnnotations]) -> None:
        annotated_paths = self._match_images(all_annotations)
        for (annotations, image_path), probe_result in probe_images(annotated_paths, len(self.thumbnails)):
            if isinstance(probe_result, InputError):
                self._report_problem(str(probe_result))
            else:
                self._add_example(annotations, image_path, probe_result)

    def build_examples(self) -> tuple[list[Example], tuple[str, ...]]:
        """Return the usable examples, and the sorted names of the classes that they use."""
        for mismatch, examples in self._examples_by_mismatch.items():
            correction = mismatch.correct_boxes([example.boxes for example in examples])
            sizes = "{:g}×{:g}, but it is {}×{}".format(*mismatch.declared_size, *mismatch.actual_size)
            for example in examples:
                self._report_problem(
                    f"{self._label_path_by_image[example.path]}: declares that {example.path} is {sizes}. "
                    f"The boxes are {correction}."
                )
        is_usable = np.array([self._clip_boxes(example) for example in self._examples], bool)
        self.thumbnails = (
            self.thumbnails[: len(is_usable)] if is_usable.all() else self.thumbnails[np.flatnonzero(is_usable)]
        )
        examples = list(itertools.compress(self._examples, is_usable))
        used_indices = {label for example in examples for label in example.rows[:, 4].tolist()}
        used_classes = [(index, name) for _, (index, name) in sorted(self._classes.items()) if index in used_indices]
        new_indices = np.zeros(len(self._classes))
        new_indices[[index for index, _ in used_classes]] = range(len(used_classes))
        for example in examples:
            example.rows[:, 4] = new_indices[example.labels]
        return examples, tuple(name for _, name in used_classes)

    def describe_unlabelled_images(self) -> list[str]:
        return [
            f"{image_path}: has no readable labels, so the image is skipped. Label or remove the image."
            for image_path in self._file_index.image_paths
            if image_path not in self._label_path_by_image
        ]

    def _match_images(self, all_annotations: Iterable[ImageAnnotations]) -> Iterator[AnnotatedPath]:
        for annotations in all_annotations:
            label_path = annotations.label_path
            if (image_path := self._file_index.find_image(annotations)) is None:
                names = annotations.image_names
                image_name = names[1 if names[0] == label_path and names[1:] else 0]
                subject = "its image" if image_name == label_path else f"its image {image_name}"
                self._report_problem(
                    f"{label_path}: {subject} is missing, so the labels are skipped. Add the image, or pass --images."
                )
            elif image_path in self._label_path_by_image:
                self._report_problem(
                    f"{label_path}: labels {image_path}, as {self._label_path_by_image[image_path]} does, "
                    "so the duplicate labels are skipped. Remove one of the two."
                )
            else:
                self._label_path_by_image[image_path] = label_path
                yield annotations, image_path

    def _add_example(self, annotations: ImageAnnotations, image_path: str, probe_result: ProbeResult) -> None:
        size, orientation, thumbnail = probe_result
        self.thumbnails[len(self._examples)] = thumbnail
        scale_x, scale_y = size if annotations.is_normalized else (1, 1)
        rows = []
        for raw_name, x0, y0, x1, y1, is_crowd in annotations.boxes:
            class_name = NON_PRINTING_CHARACTERS.sub(" ", unicodedata.normalize("NFKC", raw_name)).strip()
            class_index, _ = self._classes.setdefault(class_name.casefold(), (len(self._classes), class_name))
            # A labelling tool may store the corners in the order in which they were dragged.
            box = (min(x0, x1) * scale_x, min(y0, y1) * scale_y, max(x0, x1) * scale_x, max(y0, y1) * scale_y)
            rows.append((*box, class_index, is_crowd))
        example = Example(
            path=image_path,
            size=size,
            rows=np.array(rows or np.empty((0, 6)), np.float32),
            split=self._declared_splits.get_split(image_path, annotations.label_path) or "",
        )
        self._examples.append(example)
        if min(annotations.declared_size) > 0 and annotations.declared_size != size:
            self._examples_by_mismatch[SizeMismatch(annotations.declared_size, size, orientation)].append(example)

    def _clip_boxes(self, example: Example) -> bool:
        """Clip the boxes to the image. Return False if all are dropped, since `example` would then appear empty."""
        width, height = example.size
        if all(1 <= x0 + 1 < x1 <= width and 1 <= y0 + 1 < y1 <= height for x0, y0, x1, y1 in example.boxes.tolist()):
            return True
        upper_bounds = np.array(example.size * 2, np.float32)
        clipped_boxes = example.boxes.clip(0, upper_bounds)
        has_area = (clipped_boxes[:, 2:] - clipped_boxes[:, :2] > 0.5).all(axis=1)
        is_outside = (np.abs(clipped_boxes - example.boxes) > 1 + SIZE_TOLERANCE * upper_bounds).any(axis=1)
        for index in np.flatnonzero(is_outside | ~has_area):
            coordinates = ", ".join(f"{value:.0f}" for value in example.boxes[index])
            cause = f"is outside the {width}×{height} image" if is_outside[index] else "has no area"
            self._report_problem(
                f"{self._label_path_by_image[example.path]}: the box {coordinates} on {example.path} {cause}, "
                f"so it is {'clipped' if has_area[index] else 'dropped'}. Correct the box."
            )
        example.boxes[:] = clipped_boxes
        if not has_area.all():
            example.rows = example.rows[has_area]
        return bool(has_area.any() or not len(has_area))
