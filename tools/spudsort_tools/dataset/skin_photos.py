"""Load tubers with skin defect labels, from a cut-out directory or from photos in one subdirectory per class."""

import difflib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from spudsort import labels
from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort.media.images import find_photos, read_photo
from spudsort_tools.dataset.cutouts import crop_to_cutout, read_cutouts

MASK_STEM_SUFFIX = ".mask"
HEALTHY_KEYWORDS = ("healthy", "good", "normal", "sound")
SEVERITY_KEYWORDS = ("light", "serious")
UNSPECIFIED_DEFECT = "bad"


@dataclass(frozen=True, slots=True)
class SkinSample:
    name: str
    bgra: Array
    defects: tuple[str, ...] | None  # empty if healthy, None if labelled `unclear`; may be just UNSPECIFIED_DEFECT
    mask: Array | None = None  # of the sample's single defect, from 0 to 255
    is_serious: bool | None = None


def read_skin_samples(directories: Sequence[Path], report_skipped: Callable[[str], None]) -> list[SkinSample]:
    """Load the samples in `directories`. `report_skipped` receives an error message for each unusable photo."""
    samples: list[SkinSample] = []
    for directory in directories:
        if not directory.is_dir():
            raise InputError(
                f"{directory}: is not a directory. Pass a directory of cut-outs, or one with a subdirectory per class."
            )
        if (directory / "labels.csv").exists():
            samples += _read_cutout_samples(directory)
        else:
            samples += _read_class_directories(directory, report_skipped)
    if not any(sample.defects == () for sample in samples):
        raise InputError(
            f"{directories[0]}: contains no healthy tuber. Synthetic defects are rendered on healthy skin, so add some."
        )
    return samples


def _read_cutout_samples(directory: Path) -> list[SkinSample]:
    def get_defects(grade: str | None, kind: str) -> tuple[str, ...] | None:
        if grade is None or grade == labels.NORMAL:
            return None if grade is None else ()
        return (kind if kind in labels.DEFECTS else labels.DAMAGED if grade == labels.INJURY else UNSPECIFIED_DEFECT,)

    return [
        SkinSample(str(directory / cutout.name), cutout.bgra, get_defects(cutout.grade, cutout.kind))
        for cutout in read_cutouts(directory)
    ]


def _read_class_directories(directory: Path, report_skipped: Callable[[str], None]) -> list[SkinSample]:
    from spudsort.grading.photo import grade_photo
    from spudsort.inference.model import load_model

    model = load_model()
    paths = find_photos(directory)
    mask_paths = {
        (path.parent, path.stem.lower()): path for path in paths if path.stem.lower().endswith(MASK_STEM_SUFFIX)
    }
    samples = []
    for path in sorted(set(paths) - set(mask_paths.values())):
        defects, is_serious = parse_class_directory(path.parent.relative_to(directory), path)
        mask_path = mask_paths.get((path.parent, path.stem.lower() + MASK_STEM_SUFFIX))
        try:
            image = read_photo(path).image
            mask = read_photo(mask_path).image.max(axis=2) if mask_path else None
            if mask is not None and (mask.shape != image.shape[:2] or len(defects) != 1):
                raise InputError(f"{mask_path}: must be the size of its photo, and the photo must have one defect.")
            contours = [tuber.contour.astype(np.float32) for tuber in grade_photo(image, model)]
            if not contours:
                raise InputError(f"{path}: shows no complete tuber. Leave background on every side of the tuber.")
        except InputError as error:
            report_skipped(str(error))
            continue
        # A healthy label applies to every tuber in the photo, but a defect label only to the largest.
        for contour in [max(contours, key=cv2.contourArea)] if defects else contours:
            alpha = cv2.fillPoly(np.zeros(image.shape[:2], np.uint8), [contour.round().astype(np.int32)], (255,))
            cropped_mask = (
                None if mask is None else crop_to_cutout(255 * (mask > mask.max() / 2).astype(np.uint8), alpha)
            )
            bgra = crop_to_cutout(np.dstack([image, alpha]), alpha)
            samples.append(
                SkinSample(name=str(path), bgra=bgra, defects=defects, mask=cropped_mask, is_serious=is_serious)
            )
    return samples


def parse_class_directory(relative_directory: Path, photo_path: Path) -> tuple[tuple[str, ...], bool | None]:
    """Return the defects that `relative_directory` names, and whether they are serious (None if unspecified).

    Accepts names such as `Common Scab`, `damaged/light`, `greening-serious` or `rot+damaged`. `photo_path` is used
    only in the error message.
    """
    known_keywords = (*labels.DEFECTS, UNSPECIFIED_DEFECT, *HEALTHY_KEYWORDS, *SEVERITY_KEYWORDS)
    normalized_name = re.sub(r"[\W_]+", "_", str(relative_directory).lower())
    pattern = rf"(?<![a-z])({'|'.join(known_keywords)})(?![a-z])"
    keywords = re.findall(pattern, normalized_name)
    unmatched_text = re.sub(pattern, "", normalized_name).strip("_")
    defects = tuple(dict.fromkeys(word for word in keywords if word not in (*HEALTHY_KEYWORDS, *SEVERITY_KEYWORDS)))
    if unmatched_text or bool(defects) == any(word in HEALTHY_KEYWORDS for word in keywords):
        suggestions = difflib.get_close_matches(unmatched_text, known_keywords, 1)
        remedy = f"Did you mean {suggestions[0]}?" if suggestions else f"Use healthy, or: {', '.join(labels.DEFECTS)}."
        raise InputError(f"{photo_path}: the directory {str(relative_directory)!r} does not name a class. {remedy}")
    return defects, next((word == "serious" for word in keywords if word in SEVERITY_KEYWORDS), None)
