"""Assign images to the training, validation and test splits, keeping each group of related images in one split."""

import re
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from spudsort.files import read_text
from spudsort_tools.dataset.annotations import ProblemCallback
from spudsort_tools.dataset.file_index import FileIndex, get_directory, get_stem, split_path

TRAIN = "train"
VAL = "val"
TEST = "test"
SPLITS = (TRAIN, VAL, TEST)
TRAIN_PCT = 70
VAL_PCT = 20
MAX_LIST_FILE_BYTES = 200_000_000
_SPLIT_NAME = re.compile(r"(?:instances_|obj_)?(train|val|test)(?:ing|id|idation)?(?:\d*|_data)(?:\.json|\.txt)?")


class DeclaredSplits:
    """The splits declared by a data.yaml, by list files such as train.txt, or by directory and label file names.

    `split_sources` comes from the data.yaml, and pairs a split with an image directory or a list file.
    """

    def __init__(self, root_directory: Path, file_index: FileIndex, split_sources: Sequence[tuple[str, Path]]) -> None:
        self._root_depth = len(split_path(str(root_directory)))
        list_files = [
            (split, Path(path))
            for path in file_index.paths_by_suffix[".txt"]
            if (split := _parse_split_name(split_path(path)[-1]))
        ]
        self._split_directories = [(split, path.resolve()) for split, path in split_sources if path.is_dir()]
        self._split_by_directory: dict[str, str | None] = {}
        self._split_by_stem: dict[str, str] = {}
        for split, path in sorted(split_sources or list_files, key=lambda source: SPLITS.index(source[0])):
            for line in read_text(path, MAX_LIST_FILE_BYTES).splitlines() if path.is_file() else ():
                self._split_by_stem.setdefault(get_stem(line), split)

    def get_split(self, image_path: str, label_path: str) -> str | None:
        if (directory := get_directory(image_path)) not in self._split_by_directory:
            resolved_directory = Path(directory).resolve()
            self._split_by_directory[directory] = next(
                (split for split, path in self._split_directories if resolved_directory.is_relative_to(path)), None
            )
        splits_in_path = map(_parse_split_name, reversed(split_path(label_path)[self._root_depth :]))
        return (
            self._split_by_directory[directory]
            or self._split_by_stem.get(get_stem(image_path))
            or next(filter(None, splits_in_path), None)
        )


def _parse_split_name(name: str) -> str | None:
    return match[1] if (match := _SPLIT_NAME.fullmatch(name)) else None


def assign_splits(
    image_paths: Sequence[str],
    declared_splits: Sequence[str | None],
    related_pairs: Iterable[tuple[int, int, str]],
    report_problem: ProblemCallback,
) -> list[str]:
    """Return the split of each of `image_paths`.

    Each of `related_pairs` is two image indices and a description of their relation. A group of related images goes
    to the first of `SPLITS` that is declared for any member. Without declared splits, a hash of the group's file
    names selects the split, so that the assignment is stable as the data set grows.
    """
    has_splits = TRAIN in declared_splits and (VAL in declared_splits or TEST in declared_splits)
    split_indices = np.array([SPLITS.index(split or TRAIN) if has_splits else 0 for split in declared_splits])
    unique_pairs = {}
    for i, j, relation in related_pairs:
        if split_indices[i] != split_indices[j] and (i, j) not in unique_pairs:
            retained_index, moved_index = sorted((i, j), key=split_indices.__getitem__)
            target_split = SPLITS[split_indices[retained_index]]
            report_problem(
                f"{image_paths[moved_index]}: is in {SPLITS[split_indices[moved_index]]}, but is {relation} "
                f"{image_paths[retained_index]} in {target_split}. "
                f"The image is moved to {target_split}, because the leak would inflate the metrics."
            )
        unique_pairs[i, j] = True
    group_roots, group_indices = np.unique(_find_group_roots(len(image_paths), unique_pairs), return_inverse=True)
    group_count = len(group_roots)
    group_splits = np.full(group_count, len(SPLITS))
    group_hashes = np.full(group_count, 2**32)
    name_hashes = [zlib.crc32(get_stem(path).encode(errors="replace")) for path in image_paths]
    np.minimum.at(group_splits, group_indices, split_indices)
    np.minimum.at(group_hashes, group_indices, name_hashes)
    if 1 not in group_splits:
        boundaries_pct = [100 - VAL_PCT] if has_splits else [TRAIN_PCT, TRAIN_PCT + VAL_PCT]
        group_splits = np.where(group_splits == 0, np.digitize(group_hashes % 100, boundaries_pct), group_splits)
    for required_split in (0, 1):  # hashing may leave TRAIN or VAL empty in a very small data set
        if required_split not in group_splits and group_count > required_split:
            group_splits[np.flatnonzero(group_splits == np.bincount(group_splits).argmax())[-1]] = required_split
    return [SPLITS[split_index] for split_index in group_splits[group_indices]]


def _find_group_roots(image_count: int, pairs: Iterable[tuple[int, int]]) -> list[int]:
    """Return each image's union-find root, after joining `pairs`."""
    parents = list(range(image_count))

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for i, j in pairs:
        parents[find_root(j)] = find_root(i)
    return [find_root(index) for index in range(image_count)]
