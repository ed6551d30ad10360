"""Grade a batch of photos. An unreadable file is reported, and the other files are still graded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from spudsort.errors import InputError
from spudsort.grading.photo import PhotoTuber, grade_photo
from spudsort.grading.recipe import Recipe, Verdict
from spudsort.inference.model import Model
from spudsort.media import drawing
from spudsort.media.images import find_photos, is_image_file, read_photo, write_photo

ANNOTATED_SUFFIX = ".graded"


@dataclass(frozen=True, slots=True)
class PhotoResult:
    path: Path
    tubers: list[PhotoTuber]  # with boxes in the pixels of the upright original
    verdicts: list[Verdict]

    def to_dict(self) -> dict[str, Any]:
        tubers = [
            {
                "box": [round(coordinate, 1) for coordinate in tuber.box],
                "grade": verdict.grade,
                "score": round(verdict.score, 3),
                "ejected": verdict.reject,
                "reasons": verdict.reasons,
                "bank": verdict.bank,
                "skin_pct": {
                    name: round(100 * fraction, 1) for name, fraction in tuber.evidence.area_fractions.items()
                },
            }
            for tuber, verdict in zip(self.tubers, self.verdicts, strict=True)
        ]
        return {"image": str(self.path), "tubers": tubers}


def grade_photo_files(
    sources: Sequence[Path],
    model: Model,
    recipe: Recipe,
    output_directory: Path | None,
    report_progress: Callable[[float], None] = lambda _: None,
) -> tuple[list[PhotoResult], list[str]]:
    """Grade the photos in `sources`. Return the results, and an error message for each file that failed.

    Annotated copies go into `output_directory`, each at its photo's path relative to its source.
    `report_progress` gets the fraction of the photos that have been processed.
    """
    photos, errors = _list_photos(sources)
    results = []
    used_names: set[str] = set()
    for index, (path, relative_path) in enumerate(photos):
        report_progress(index / len(photos))
        try:
            photo = read_photo(path)
            tubers = grade_photo(photo.image, model)
            verdicts = [recipe.grade_evidence(tuber.evidence) for tuber in tubers]
            scaled_tubers = [replace(tuber, box=tuple(photo.scale * x for x in tuber.box)) for tuber in tubers]
            results.append(PhotoResult(path, scaled_tubers, verdicts))
            if output_directory:
                for tuber, verdict in zip(tubers, verdicts, strict=True):
                    drawing.draw_contour(photo.image, tuber.contour, verdict)
                write_photo(output_directory / _reserve_copy_name(relative_path, used_names), photo.image)
        except InputError as error:
            errors.append(str(error))
        except Exception as error:  # decoders raise many types, and one file must not abort the batch
            errors.append(f"{path}: cannot be graded ({type(error).__name__}: {error}). Save it again as JPEG or PNG.")
    return results, errors


def _list_photos(sources: Sequence[Path]) -> tuple[list[tuple[Path, Path]], list[str]]:
    """Return each photo's path with its path relative to its source, and an error for each source with no photos."""
    photos = []
    errors = []
    for source in sources:
        try:
            paths = find_photos(
                source, is_photo=lambda path: not path.stem.endswith(ANNOTATED_SUFFIX) and is_image_file(path)
            )
        except InputError as error:
            errors.append(str(error))
            continue
        except OSError as error:
            errors.append(f"{source}: cannot be read ({error.strerror}). Check the path and its permissions.")
            continue
        photos += [(path, Path(path.name) if path == source else path.relative_to(source)) for path in paths]
    return photos, errors


def _reserve_copy_name(relative_path: Path, used_names: set[str]) -> str:
    """Return a name for the copy of `relative_path` that is not in `used_names`, in any letter case, and add it."""
    stem = relative_path.with_suffix("")
    names = (
        f"{stem}-{copy_number}{ANNOTATED_SUFFIX}.jpg" if copy_number > 1 else f"{stem}{ANNOTATED_SUFFIX}.jpg"
        for copy_number in count(1)
    )
    name = next(name for name in names if name.lower() not in used_names)
    used_names.add(name.lower())
    return name
