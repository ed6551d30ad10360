"""Read Pascal VOC as LabelImg and CVAT write it: one XML file per image."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import DefusedXmlException, ElementTree

from spudsort.errors import InputError
from spudsort.files import read_bytes
from spudsort_tools.dataset.annotations import (
    MAX_LABEL_FILE_BYTES,
    BoxAnnotation,
    ImageAnnotations,
    ProblemCallback,
    parse_declared_size,
    parse_number,
)
from spudsort_tools.dataset.file_index import FileIndex

COORDINATE_TAGS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(file_index: FileIndex, report_problem: ProblemCallback) -> Iterator[ImageAnnotations]:
    """Yield the annotations in each XML file of `file_index`. Invalid files go to `report_problem`."""
    for label_path in file_index.paths_by_suffix[".xml"]:
        try:
            root = ElementTree.fromstring(read_bytes(Path(label_path), MAX_LABEL_FILE_BYTES).lstrip())
            yield _parse_annotations(label_path, root)
        except InputError as error:
            report_problem(str(error))
        except DefusedXmlException:
            report_problem(
                f"{label_path}: declares XML entities, which can exhaust memory, so the file is rejected. "
                "Remove the entities."
            )
        except (ParseError, ValueError, LookupError) as error:
            report_problem(
                f"{label_path}: cannot be read as VOC ({error}), so the file is skipped. "
                "Correct the file, and save it as UTF-8."
            )


def _parse_annotations(label_path: str, root: Element) -> ImageAnnotations:
    if root.tag != "annotation":
        raise ValueError(f"the root element is <{root.tag}>, not <annotation>")
    boxes = []
    for object_element in root.iterfind("object"):
        class_name = object_element.findtext("name", "").strip()
        box_element = object_element.find("bndbox")
        if not class_name or box_element is None:
            raise ValueError("an <object> lacks its <name> or its <bndbox>")
        x0, y0, x1, y1 = (parse_number(box_element.findtext(tag, f"no {tag}")) for tag in COORDINATE_TAGS)
        boxes.append(BoxAnnotation(class_name, x0=x0, y0=y0, x1=x1, y1=y1))
    # Images and label files are often renamed together, so the label file's name has priority over its contents.
    image_names = filter(None, (label_path, root.findtext("filename"), root.findtext("path")))
    return ImageAnnotations(
        label_path=label_path,
        image_names=tuple(image_names),
        boxes=boxes,
        declared_size=parse_declared_size(root.findtext("size/width"), root.findtext("size/height")),
    )
