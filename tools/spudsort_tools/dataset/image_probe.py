"""Decode each image at low resolution, to validate it and to get its size, orientation and thumbnail."""

import itertools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor

import cv2

from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort_tools.dataset.annotations import ImageAnnotations
from spudsort_tools.dataset.images import decode_image

THUMBNAIL_PX = 24
BATCH_SIZE = 400
CHUNK_SIZE = 50
MIN_IMAGES_FOR_PROCESS_POOL = 4000  # threads scale poorly: Pillow holds the GIL for much of a small image's decoding
MAX_WORKER_COUNT = 4

ProbeResult = tuple[tuple[int, int], int, Array]  # image size, EXIF orientation and thumbnail
AnnotatedPath = tuple[ImageAnnotations, str]  # annotations and the path of their image


def probe_images(
    annotated_paths: Iterator[AnnotatedPath], estimated_count: int
) -> Iterator[tuple[AnnotatedPath, ProbeResult | InputError]]:
    """Yield each of `annotated_paths` with its probe result or decoding error, prefetching one batch.

    `estimated_count` is the approximate number of images, and selects between threads and processes.
    """
    with _create_executor(estimated_count) as executor:
        batches = iter(lambda: list(itertools.islice(annotated_paths, BATCH_SIZE)), [])
        submitted_batches = (
            zip(batch, executor.map(_probe_image, [path for _, path in batch], chunksize=CHUNK_SIZE), strict=True)
            for batch in batches
        )
        for results, _ in itertools.pairwise(itertools.chain(submitted_batches, [()])):
            yield from results


def _create_executor(image_count: int) -> Executor:
    worker_count = min(os.cpu_count() or 1, MAX_WORKER_COUNT)
    if image_count < MIN_IMAGES_FOR_PROCESS_POOL:
        return ThreadPoolExecutor(worker_count)
    return ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"))


def _probe_image(image_path: str) -> ProbeResult | InputError:
    try:
        decoded = decode_image(image_path, 2 * THUMBNAIL_PX, greyscale=True)
    except InputError as error:
        return error
    thumbnail = cv2.resize(decoded.image, (THUMBNAIL_PX, THUMBNAIL_PX), interpolation=cv2.INTER_AREA)
    return decoded.full_size, decoded.exif_orientation, thumbnail
