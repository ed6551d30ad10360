"""A contact sheet: thumbnails of tubers, in one section for each grade."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

import cv2
import numpy as np

from spudsort.arrays import Image
from spudsort.cameras.base import Frame
from spudsort.geometry.camera_model import CameraModel
from spudsort.media.drawing import FONT, get_verdict_colour
from spudsort.sorting.sorter import GradedTuber
from spudsort.vision.crop import UNIT_SQUARE, crop_square

COLUMN_COUNT = 10
MAX_THUMBNAILS_PER_GRADE = 40
THUMBNAIL_SIDE_PX = 128
CAPTION_HEIGHT_PX = 34
HEADER_HEIGHT_PX = 40
GAP_PX = 4
CROP_MARGIN = 1.2
BACKGROUND_BGR = (32, 32, 32)
TEXT_BGR = (235, 235, 235)


class ContactSheet:
    """Stores a uniform random sample of each grade, so its memory does not grow with the length of the video."""

    def __init__(self) -> None:
        self.samples: defaultdict[str, list[GradedTuber]] = defaultdict(list)
        self._tuber_counts: Counter[str] = Counter()
        self._crops: dict[int, Image] = {}  # by tuber_id, for tubers without an inspection image
        self._random = random.Random(0)

    def add_tuber(self, tuber: GradedTuber) -> None:
        """Add `tuber` to its grade's sample by reservoir sampling."""
        grade = tuber.verdict.grade
        self._tuber_counts[grade] += 1
        sample = self.samples[grade]
        if len(sample) < MAX_THUMBNAILS_PER_GRADE:
            sample.append(tuber)
        elif (index := self._random.randrange(self._tuber_counts[grade])) < len(sample):
            sample[index] = tuber

    def crop_missing_images(self, read_frames: Callable[[], Iterable[Frame]], camera: CameraModel) -> None:
        """Crop each sampled tuber that has no image from the last frame in which it was detected."""
        pending_tubers = [tuber for sample in self.samples.values() for tuber in sample if tuber.image is None]
        pending_tubers.sort(key=lambda tuber: tuber.motion.at_s, reverse=True)
        for frame in read_frames() if pending_tubers else ():
            while pending_tubers and pending_tubers[-1].motion.at_s <= frame.exposed_at_s:
                tuber = pending_tubers.pop()
                side_mm = CROP_MARGIN * max(tuber.observation.along_mm, tuber.observation.across_mm)
                corners_px = camera.project_points(
                    side_mm * UNIT_SQUARE + (tuber.x_mm, tuber.motion.y_mm), tuber.observation.height_mm
                )
                if np.isfinite(corners_px).all():
                    self._crops[tuber.tuber_id] = crop_square(frame.image, corners_px, THUMBNAIL_SIDE_PX)
            if not pending_tubers:
                break

    def render_image(self) -> Image:
        """Render the grades from most to least frequent, each in order of time."""
        rows = []
        for grade, tuber_count in self._tuber_counts.most_common():
            sample = sorted(self.samples[grade], key=lambda tuber: tuber.motion.at_s)
            note = f" (a random {len(sample)} shown)" if len(sample) < tuber_count else ""
            rows.append(_render_header(f"{grade}: {tuber_count}{note}"))
            for start in range(0, len(sample), COLUMN_COUNT):
                rows.append(self._render_row(sample[start : start + COLUMN_COUNT]))
        return np.vstack(rows or [_render_header("no tubers")])

    def _render_row(self, tubers: list[GradedTuber]) -> Image:
        side_px = THUMBNAIL_SIDE_PX
        row = _create_strip(side_px + CAPTION_HEIGHT_PX + GAP_PX)
        for index, tuber in enumerate(tubers):
            left_px = GAP_PX + index * (side_px + GAP_PX)
            cell = row[:, left_px : left_px + side_px]
            image = self._crops.get(tuber.tuber_id, tuber.image)
            if image is not None:
                cell[:side_px] = cv2.resize(image, (side_px, side_px), interpolation=cv2.INTER_AREA)
            cell[side_px - 3 : side_px] = get_verdict_colour(tuber.verdict)
            size_text = f"{tuber.evidence.length_mm:.0f}x{tuber.evidence.width_mm:.0f} mm"
            reasons = ", ".join(tuber.verdict.reasons[:2]).replace("_", " ")
            for line_index, text in enumerate((f"{tuber.motion.at_s:.1f} s  {size_text}", reasons)):
                cv2.putText(cell, text, (0, side_px + 14 + 15 * line_index), FONT, 0.38, TEXT_BGR, 1, cv2.LINE_AA)
        return row


def _create_strip(height_px: int) -> Image:
    return np.full((height_px, GAP_PX + COLUMN_COUNT * (THUMBNAIL_SIDE_PX + GAP_PX), 3), BACKGROUND_BGR, np.uint8)


def _render_header(text: str) -> Image:
    header = _create_strip(HEADER_HEIGHT_PX)
    cv2.putText(header, text, (GAP_PX, HEADER_HEIGHT_PX - 12), FONT, 0.7, TEXT_BGR, 1, cv2.LINE_AA)
    return header
