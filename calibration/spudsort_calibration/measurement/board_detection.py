"""Detect a printed calibration board in an image: Spudsort's ChArUco sheet, or a plain chessboard."""

from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from spudsort.arrays import Array

SQUARE_COUNTS = (9, 6)  # columns, rows
SQUARE_MM = 28
MARKER_MM = 21
PATTERN_SIZE_MM = (SQUARE_COUNTS[0] * SQUARE_MM, SQUARE_COUNTS[1] * SQUARE_MM)
MIN_CORNER_COUNT = 10
MIN_LINE_COUNT = 3  # of distinct rows, and of distinct columns, among the detected corners
MAX_SEARCH_SIZE_PX = 1280  # in a larger image the search is slow and misses blurred corners
SUBPIXEL_CRITERIA = (cv2.TERM_CRITERIA_EPS | cv2.TERM_CRITERIA_COUNT, 30, 0.005)


@dataclass(frozen=True, slots=True)
class BoardDetection:
    """The detected corners of a board, in image coordinates and in board coordinates."""

    corners_px: Array
    corners_mm: Array  # from the board's centre, with y to the left of x as seen from the printed side


class Board(Protocol):
    def detect_corners(self, grey_image: Array) -> BoardDetection | None: ...


class CharucoBoard:
    """The board on the calibration sheet. Can be detected when partly outside the image."""

    def __init__(self) -> None:
        dictionary = cv2.aruco.getPredefinedDictionary(cv2.aruco.DICT_4X4_50)
        self._board = cv2.aruco.CharucoBoard(SQUARE_COUNTS, SQUARE_MM, MARKER_MM, dictionary)
        corners_mm = np.array(self._board.getChessboardCorners())[:, :2]
        self._corners_mm = (corners_mm - np.divide(PATTERN_SIZE_MM, 2)) * (1, -1)
        self._detector = cv2.aruco.CharucoDetector(self._board)

    def render_pattern(self, px_per_mm: int) -> Array:
        return self._board.generateImage([size_mm * px_per_mm for size_mm in PATTERN_SIZE_MM])

    def detect_corners(self, grey_image: Array) -> BoardDetection | None:
        corners_px, corner_ids, _, _ = self._detector.detectBoard(grey_image)
        if corner_ids is None or len(corner_ids) < MIN_CORNER_COUNT:
            return None
        corners_mm = self._corners_mm[corner_ids.ravel()]
        if min(len(np.unique(coordinates_mm)) for coordinates_mm in corners_mm.T) < MIN_LINE_COUNT:
            return None
        # OpenCV 4.11 offsets these corners by half a pixel. The refinement window must not overlap the markers.
        return BoardDetection(_refine_corners(grey_image, corners_px, radius_squares=0.13), corners_mm)


class Chessboard:
    """A plain chessboard with `column_count` × `row_count` inner corners."""

    def __init__(self, column_count: int, row_count: int) -> None:
        self._shape = column_count, row_count
        corners = np.dstack(np.meshgrid(np.arange(column_count), np.arange(row_count))).reshape(-1, 2)
        # The lens parameters do not depend on the square size.
        self._corners_mm = (corners - corners.mean(axis=0)) * (SQUARE_MM, -SQUARE_MM)

    def detect_corners(self, grey_image: Array) -> BoardDetection | None:
        flags = cv2.CALIB_CB_ADAPTIVE_THRESH | cv2.CALIB_CB_NORMALIZE_IMAGE | cv2.CALIB_CB_FAST_CHECK
        scale = min(MAX_SEARCH_SIZE_PX / max(grey_image.shape), 1)
        resized_image = cv2.resize(grey_image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        is_found, resized_corners_px = cv2.findChessboardCorners(resized_image, self._shape, flags=flags)
        if not is_found:
            return None
        corners_px = (resized_corners_px + 0.5) / scale - 0.5
        return BoardDetection(_refine_corners(grey_image, corners_px, radius_squares=0.25), self._corners_mm)


def _refine_corners(grey_image: Array, corners_px: Array, radius_squares: float) -> Array:
    """Refine `corners_px` to sub-pixel accuracy, in a window whose radius is `radius_squares` board squares."""
    corners_px = corners_px.reshape(-1, 2).astype(np.float32, order="C")
    square_px = np.median(np.sort(np.linalg.norm(corners_px[:, None] - corners_px, axis=2), axis=1)[:, 1])
    radius_px = int(np.clip(radius_squares * square_px, 3, 15))
    refined_px = cv2.cornerSubPix(
        grey_image, corners_px.reshape(-1, 1, 2), (radius_px, radius_px), (-1, -1), SUBPIXEL_CRITERIA
    )
    return refined_px.reshape(-1, 2).astype(float)
