"""Detect objects that stay fixed in the image while the belt moves: a hand, a hanging strap, or dirt on the lens.

A passing tuber changes every pixel that it crosses. A detection on pixels that have not changed for a tuber's length
of travel is therefore not a tuber, and a tuber next to such an object may be partly occluded.
"""

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.geometry.camera_model import CameraModel
from spudsort.vision.detection_region import DetectionRegion, Observation

CELL_MM = 6
MAX_UNCHANGED_LEVELS = 10.0  # in every colour channel
MIN_OBSTRUCTION_LEVELS = 30  # of difference from the belt's median colour
MIN_OBSTRUCTION_TRAVEL_MM = 300  # longer than any tuber
MIN_OBSTRUCTION_LENGTH_MM = 90  # along the belt; a shorter obstruction leaves enough unobstructed frames
EDGE_MARGIN_MM = 24  # the side rails are fixed too
FIXED_CORE_FRACTION = 0.7
CORE_CLEARANCE_FRACTION = 0.75  # the travel after which a tuber has left its core, as a fraction of its length


class ObstructionMap:
    def __init__(self, camera: CameraModel, region: DetectionRegion, width_mm: float) -> None:
        x_mm = np.arange(region.start_mm + CELL_MM / 2, region.end_mm, CELL_MM)
        y_mm = np.arange(CELL_MM / 2, width_mm, CELL_MM)
        cells_px = camera.project_points(np.dstack(np.meshgrid(x_mm, y_mm)), region.rectifier.z_mm)
        self._cells_px = np.nan_to_num(cells_px, nan=-1).clip(-1, 30_000).round().astype(np.int16)
        self._start_mm = region.start_mm
        self._reference: Image | None = None  # each cell's colour when it last changed
        self._unchanged_mm = np.zeros(self._cells_px.shape[:2], np.float32)  # belt travel since then
        self._obstruction_mask: Array | None = None

    @property
    def has_obstruction(self) -> bool:
        return self._obstruction_mask is not None

    def update_cells(self, frame: Image, travel_mm: float) -> None:
        """Compare `frame` with the earlier frames. `travel_mm` is the belt travel since the previous update."""
        cells = cv2.remap(frame, self._cells_px, np.empty(0), cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
        if self._reference is None:
            self._reference = cells
        is_unchanged = cv2.inRange(cv2.absdiff(cells, self._reference), np.zeros(3), np.full(3, MAX_UNCHANGED_LEVELS))
        cv2.copyTo(cells, cv2.bitwise_not(is_unchanged), self._reference)
        self._unchanged_mm += abs(travel_mm)
        self._unchanged_mm *= is_unchanged > 0

        belt_bgr = np.median(cells[::4, ::4].reshape(-1, 3), axis=0)
        is_belt = cv2.inRange(cells, belt_bgr - MIN_OBSTRUCTION_LEVELS, belt_bgr + MIN_OBSTRUCTION_LEVELS)
        is_obstruction: Array = cv2.bitwise_not(is_belt) * (self._unchanged_mm > MIN_OBSTRUCTION_TRAVEL_MM)
        margin_rows = EDGE_MARGIN_MM // CELL_MM
        is_obstruction[:margin_rows] = 0
        is_obstruction[-margin_rows:] = 0
        self._obstruction_mask = None
        if CELL_MM * cv2.countNonZero(is_obstruction) >= MIN_OBSTRUCTION_LENGTH_MM:
            is_solid = cv2.morphologyEx(is_obstruction, cv2.MORPH_OPEN, np.ones((2, 2), np.uint8))
            length_mm = CELL_MM * np.count_nonzero(is_solid, axis=1).max()
            self._obstruction_mask = is_solid if length_mm >= MIN_OBSTRUCTION_LENGTH_MM else None

    def discount_travel(self, travel_mm: float) -> None:
        """Subtract `travel_mm` of reported travel that the tubers have shown to be wrong."""
        self._unchanged_mm = np.maximum(self._unchanged_mm - abs(travel_mm), 0)

    def is_fixed(self, observation: Observation, age_mm: float = MIN_OBSTRUCTION_TRAVEL_MM) -> bool:
        """Whether the core of `observation` has been unchanged for `age_mm` of travel, and too long to be a tuber.

        The default is long, because on a packed belt a tuber of the same colour may just have left the same pixels.
        """
        core_unchanged_mm = self._unchanged_mm[
            self._get_cells(observation.x_mm, observation.y_mm, observation.along_mm / 2, observation.across_mm / 2)
        ]
        fixed_count = np.count_nonzero(
            core_unchanged_mm > max(CORE_CLEARANCE_FRACTION * observation.along_mm + CELL_MM, age_mm - 1)
        )
        return bool(fixed_count > FIXED_CORE_FRACTION * core_unchanged_mm.size)

    def is_obstructed(self, x_mm: float, y_mm: float, observation: Observation) -> bool:
        """Whether a tuber with the size of `observation`, centred at `x_mm` and `y_mm`, touches an obstruction."""
        if self._obstruction_mask is None:
            return False
        cells = self._obstruction_mask[
            self._get_cells(x_mm, y_mm, observation.along_mm + CELL_MM, observation.across_mm + CELL_MM)
        ]
        rows, columns = np.nonzero(cells)
        radii = np.hypot((rows + 0.5) / max(cells.shape[0], 1) - 0.5, (columns + 0.5) / max(cells.shape[1], 1) - 0.5)
        return bool((radii < 0.55).any())

    def is_lane_obstructed(self, observation: Observation) -> bool:
        """Whether an obstruction lies anywhere in the lane of `observation`."""
        rows, _ = self._get_cells(observation.x_mm, observation.y_mm, observation.along_mm, observation.across_mm)
        return self._obstruction_mask is not None and bool(self._obstruction_mask[rows].any())

    def _get_cells(self, x_mm: float, y_mm: float, along_mm: float, across_mm: float) -> tuple[slice, slice]:
        def get_span(centre_mm: float, size_mm: float) -> slice:
            start_index = max(round((centre_mm - size_mm / 2) / CELL_MM), 0)
            return slice(start_index, max(round((centre_mm + size_mm / 2) / CELL_MM), start_index + 1))

        return get_span(y_mm, across_mm), get_span(x_mm - self._start_mm, along_mm)
