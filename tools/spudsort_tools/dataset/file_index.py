"""Index the files of a data set, and resolve annotations to image files.

Paths are strings in this module: with tens of thousands of files, `Path` would dominate the run time and memory use.
"""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from spudsort.errors import InputError
from spudsort.media.images import WRITABLE_SUFFIXES
from spudsort_tools.dataset.annotations import ImageAnnotations

MAX_FILE_COUNT = 1_000_000
IMAGE_DIRECTORY_NAMES = ("images", "jpegimages")


def split_path(path: str) -> list[str]:
    """Return the normalized components of `path`."""
    return _normalize_path(path).split("/")


def get_stem(path: str) -> str:
    """Return the normalized file name of `path`, without its suffix."""
    return (name := _normalize_path(path).rpartition("/")[2]).rpartition(".")[0] or name


def get_directory(path: str) -> str:
    return path.rpartition(os.sep)[0]


def _normalize_path(path: str) -> str:
    """Make paths comparable across systems: macOS decomposes accents, and Windows ignores case."""
    return unicodedata.normalize("NFC", path.strip()).casefold().replace("\\", "/")


def _get_suffix(name: str) -> str:
    return name[name.rfind(".") :].lower()


def _count_common_components(first_path: str, second_path: str) -> int:
    return (Counter(split_path(first_path)) & Counter(split_path(second_path))).total()


class FileIndex:
    """The images of a data set by stem, and its other files by suffix."""

    def __init__(self) -> None:
        self.paths_by_suffix: dict[str, list[str]] = defaultdict(list)  # excludes images
        self._paths_by_stem_and_suffix: dict[tuple[str, str], list[str]] = defaultdict(list)  # excludes images
        self._image_paths_by_stem: dict[str, list[str]] = defaultdict(list)
        self._visited_keys: set[str] = set()
        self._file_count = 0

    @property
    def image_paths(self) -> Iterator[str]:
        return (path for paths in self._image_paths_by_stem.values() for path in paths)

    def add_directory(self, root_directory: Path, *, include_labels: bool = True, include_images: bool = True) -> None:
        """Index `root_directory` recursively, following symbolic links and skipping hidden entries."""
        for directory, subdirectories, file_names in os.walk(root_directory, followlinks=True):
            subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
            if (visit_key := f"{include_labels} {os.path.realpath(directory)}") in self._visited_keys:
                subdirectories.clear()
                continue
            self._visited_keys.add(visit_key)
            self._file_count += len(file_names)
            if self._file_count > MAX_FILE_COUNT:
                raise InputError(
                    f"{root_directory}: contains more than {MAX_FILE_COUNT:,} files. Check the data set's path."
                )
            for file_name in sorted(name for name in file_names if not name.startswith(".")):
                suffix = _get_suffix(file_name)
                path = directory + os.sep + file_name
                if suffix not in WRITABLE_SUFFIXES and include_labels:
                    self.paths_by_suffix[suffix].append(path)
                    self._paths_by_stem_and_suffix[get_stem(file_name), suffix].append(path)
                elif suffix in WRITABLE_SUFFIXES and include_images:
                    self._image_paths_by_stem[get_stem(file_name)].append(path)

    def add_sibling_images(self, label_directory: Path) -> None:
        """Index the image directory adjacent to a `label_directory` that has no images, such as VOC's Annotations."""
        for parent in label_directory.resolve().parents[:2]:
            image_directories = [
                path for path in parent.glob("*") if path.name.lower() in IMAGE_DIRECTORY_NAMES and path.is_dir()
            ]
            if image_directories and not self._image_paths_by_stem:
                self.add_directory(image_directories[0], include_labels=False)

    def has_image(self, name: str) -> bool:
        return get_stem(name) in self._image_paths_by_stem

    def find_image(self, annotations: ImageAnnotations) -> str | None:
        """Return the image with a matching stem whose path best matches the label file's path and declared names.

        Stems such as 0001 recur across directories, so an image that better matches another label file with the same
        name is not returned.
        """
        label_path = annotations.label_path
        same_name_paths = self._paths_by_stem_and_suffix.get((get_stem(label_path), _get_suffix(label_path)), ())
        other_label_paths = [path for path in same_name_paths if path != label_path]

        def score_image_path(image_path: str) -> tuple[int, int]:
            reference_paths = {label_path, *annotations.image_names}
            common_count = sum(_count_common_components(image_path, path) for path in reference_paths)
            return common_count, -len(split_path(image_path))

        for name in annotations.image_names:
            candidates = self._image_paths_by_stem.get(get_stem(name), ())
            if len(candidates) > 1:
                candidates = sorted(candidates, key=score_image_path, reverse=True)[:1]
            for image_path in candidates:
                if all(
                    _count_common_components(image_path, other_path) <= _count_common_components(image_path, label_path)
                    for other_path in other_label_paths
                ):
                    return image_path
        return None
