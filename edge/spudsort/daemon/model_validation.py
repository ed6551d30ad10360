"""Validate a model before it sorts: its detections on a synthetic image, and its inference time."""

import time
from functools import cache

import cv2
import numpy as np

from spudsort.arrays import Image
from spudsort.config.site import Belt
from spudsort.emulator import raycast
from spudsort.emulator.object_factory import make_synthetic_object
from spudsort.errors import InputError
from spudsort.geometry.visible_range import TYPICAL_LENGTH_MM
from spudsort.grading.photo import grade_photo
from spudsort.inference.model import Model
from spudsort.sorting.sorter import PreparedModel

TEST_VARIETIES = ("yellow", "white", "buff", "red")
TILE_MM = 128
TILE_PX = 160
CAMERA_HEIGHT_MM = 900
MIN_DETECTED_COUNT = 3
TUBERS_PER_M2 = 40  # on a heavily loaded belt
TIMING_REPEAT_COUNT = 3


@cache
def render_test_image() -> Image:
    """Render a synthetic tuber at the centre of each quadrant."""
    rng = np.random.default_rng(0)
    tiles = []
    pixel_positions_mm = np.linspace(-TILE_MM / 2, TILE_MM / 2, TILE_PX, dtype=np.float32)
    rays = np.dstack(
        [
            *np.meshgrid(pixel_positions_mm, pixel_positions_mm),
            np.full((TILE_PX, TILE_PX), -CAMERA_HEIGHT_MM, np.float32),
        ]
    )
    for variety in TEST_VARIETIES:
        synthetic_tuber = make_synthetic_object("sound", 72, rng, variety=variety, row_count=72)
        rendering = raycast.render_object(
            synthetic_tuber, np.eye(3), np.array([0.0, 0, CAMERA_HEIGHT_MM]), rays, raycast.Light()
        )
        tiles.append(36 + rendering.alpha[..., None] * (rendering.colour - 36))
    return cv2.convertScaleAbs(np.vstack([np.hstack(tiles[:2]), np.hstack(tiles[2:])]))


def run_self_test(model: Model) -> None:
    """Raise `InputError` unless `model` detects `MIN_DETECTED_COUNT` test tubers, with at most one false detection.

    Grades are not checked, since a taught model may correctly reject these varieties.
    """
    graded_tubers = grade_photo(render_test_image(), model)
    centres = np.reshape([tuber.contour.mean(axis=0) for tuber in graded_tubers], (-1, 2)) / TILE_PX
    detected_count = len({tuple(centre.astype(int)) for centre in centres if np.abs(centre % 1 - 0.5).max() < 0.1})
    if detected_count < MIN_DETECTED_COUNT or len(graded_tubers) > detected_count + 1:
        false_count = len(graded_tubers) - detected_count
        detail = f"it detected {detected_count} of {len(TEST_VARIETIES)} tubers, with {false_count} false detections"
        raise InputError(f"The model {model.name} fails its self-test: {detail}. Train or copy it again.")


def check_inference_speed(prepared_model: PreparedModel, belt: Belt) -> None:
    """Raise `InputError` unless there is time for one detection pass and one inspection of each tuber on `belt`.

    The measurement uses thread CPU time, since concurrent sorting would inflate wall-clock time.
    """
    model = prepared_model.model
    region = prepared_model.region
    visible_travel_mm = region.end_mm - region.start_mm - TYPICAL_LENGTH_MM
    inspection_count = TUBERS_PER_M2 * visible_travel_mm * belt.width_mm / 1e6
    image = cv2.resize(render_test_image(), region.rectifier.shape[::-1])
    timings_s = []
    for _ in range(TIMING_REPEAT_COUNT):
        start_s = time.thread_time()
        model.detector.detect_objects(image)
        detection_end_s = time.thread_time()
        if model.inspector:
            model.inspector.inspect_crop(
                cv2.resize(render_test_image()[:TILE_PX, :TILE_PX], (model.inspector.spec.side_px,) * 2)
            )
        timings_s.append((detection_end_s - start_s, inspection_count * (time.thread_time() - detection_end_s)))
    required_s = np.min(timings_s, axis=0).sum()
    available_s = visible_travel_mm / belt.speed_mm_s
    if required_s > available_s:
        raise InputError(
            f"The model {model.name} is too slow: it needs {1000 * required_s:.0f} ms for a belt section that "
            f"passes in {1000 * available_s:.0f} ms. Use a smaller model, more --threads or a slower belt."
        )
