"""Find the images that must be in the same split: near-duplicates, and multiple views of one tuber."""

import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from pathlib import Path

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.files import read_csv_rows
from spudsort_tools.dataset.file_index import get_stem, split_path

# Locality-sensitive hashing: only images whose hashes have equal bands are compared.
BAND_COUNT = 16
BITS_PER_BAND = 12
NEIGHBOUR_COUNT = 3  # how many following images, in hash order, are candidates for each image
# Limits on the per-pixel difference between two thumbnails, in standard deviations.
MAX_MEAN_DIFFERENCE = 0.08
MAX_PEAK_DIFFERENCE = 0.6
TUBER_TABLE_NAME = "tubers.csv"
MAX_TUBER_TABLE_BYTES = 100_000_000

_ROBOFLOW_SUFFIX = re.compile(r"(_(jpe?g|png|bmp|webp))?\.rf\.[0-9a-f]{32}$")
_TUBER_ID_PREFIX = re.compile(r".*tuber[-_ ]?\d+")
_VIEW_SUFFIX = re.compile(
    r"[-_ ]((view|side|face|cam|camera|angle)[-_ ]?\w{1,2}|top|bottom|left|right|front|back)$|(?<=\d)[-_ ](v?\d|[a-f])$"
)
_FREQUENCY_WEIGHTS = np.add.outer(np.arange(14), np.arange(14)) ** 1.3
_BIT_VALUES = 2 ** np.arange(BITS_PER_BAND)


def find_near_duplicates(thumbnails: Array) -> Iterator[tuple[int, int]]:
    """Yield index pairs of `thumbnails` that differ only in size, compression, brightness or a flip.

    Not every such pair is yielded, but the pairs connect each group of duplicates.
    """
    hashes = np.array([_compute_perceptual_hash(thumbnail) for thumbnail in thumbnails])
    candidate_pairs = []
    for band in range(BAND_COUNT):
        order = np.lexsort((hashes[:, band - 2], hashes[:, band - 1], hashes[:, band]))
        for offset in range(1, NEIGHBOUR_COUNT + 1):
            first_indices = order[:-offset]
            second_indices = order[offset:]
            equal_band_counts = (hashes[first_indices] == hashes[second_indices]).sum(axis=1)
            candidate_pairs.append(np.sort(np.c_[first_indices, second_indices][equal_band_counts >= 2], axis=1))
    for i, j in np.unique(np.vstack(candidate_pairs), axis=0).tolist():
        if _is_near_duplicate(thumbnails[i], thumbnails[j]):
            yield i, j


def _compute_perceptual_hash(thumbnail: Array) -> Array:
    """Threshold the frequency-weighted DCT magnitudes at their median. A flip changes only the coefficients' signs."""
    weighted_spectrum = np.abs(cv2.dct(thumbnail.astype(np.float32))[:14, :14]) * _FREQUENCY_WEIGHTS
    magnitudes = weighted_spectrum.ravel()[1 : 1 + BAND_COUNT * BITS_PER_BAND]
    bits = magnitudes > np.partition(magnitudes, len(magnitudes) // 2)[len(magnitudes) // 2]
    return (_BIT_VALUES @ bits.reshape(BITS_PER_BAND, BAND_COUNT)).astype(np.uint16)


def _is_near_duplicate(first_thumbnail: Array, second_thumbnail: Array) -> bool:
    """Also limits the peak difference, because frames from a fixed camera differ only where the tubers are."""
    first, second = ((image - image.mean()) / (image.std() + 2) for image in (first_thumbnail, second_thumbnail))
    differences = (np.abs(first - second[::step_y, ::step_x]) for step_y in (1, -1) for step_x in (1, -1))
    return any(
        difference.mean() < MAX_MEAN_DIFFERENCE and difference.max() < MAX_PEAK_DIFFERENCE for difference in differences
    )


def find_same_tuber_pairs(image_paths: Sequence[str], root_directory: Path) -> Iterator[tuple[int, int]]:
    """Yield index pairs of `image_paths` that show one tuber, by file name or by `root_directory`/tubers.csv."""
    yield from _pair_equal_keys((_get_group_key(path), index) for index, path in enumerate(image_paths))
    for table_path in (path for path in root_directory.glob("*") if path.name.lower() == TUBER_TABLE_NAME):
        index_by_stem = {get_stem(path): index for index, path in enumerate(image_paths)}
        rows = (row for _, row in read_csv_rows(table_path, ("file", "tuber"), MAX_TUBER_TABLE_BYTES))
        matched_rows = (row for row in rows if row["tuber"] and get_stem(row["file"]) in index_by_stem)
        yield from _pair_equal_keys(
            (row["tuber"].casefold(), index_by_stem[get_stem(row["file"])]) for row in matched_rows
        )


def _get_group_key(path: str) -> str:
    name = _ROBOFLOW_SUFFIX.sub("", get_stem(path))
    if match := _TUBER_ID_PREFIX.match(name) or _TUBER_ID_PREFIX.fullmatch(split_path(path)[-2]):
        return match[0]
    base_name = _VIEW_SUFFIX.sub("", name)
    return path if base_name == get_stem(path) else base_name  # generic names such as 0001.jpg recur in each split


def _pair_equal_keys(keyed_indices: Iterable[tuple[Hashable, int]]) -> Iterator[tuple[int, int]]:
    """Pair each index with the first index that had the same key."""
    first_indices: dict[Hashable, int] = {}
    return (
        (first_indices[key], index) for key, index in keyed_indices if first_indices.setdefault(key, index) != index
    )
