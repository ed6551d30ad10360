"""Grade the tubers in a photo. Its scale is unknown, so it is resized until they have their typical size on a belt."""

from dataclasses import dataclass, replace

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.grading.detection_summary import DetectionSummary
from spudsort.grading.evidence import Evidence
from spudsort.grading.occlusion import find_occluded_tubers, inscribe_ellipse, is_filling_photo
from spudsort.grading.score_fusion import build_evidence
from spudsort.inference.boxes import compute_iou
from spudsort.inference.detector import Detector
from spudsort.inference.model import Model
from spudsort.inference.yolo_decoder import NMS_IOU_THRESHOLD, Detections
from spudsort.vision.crop import UNIT_SQUARE, crop_square, normalize_crop_points
from spudsort.vision.detection_region import Observation
from spudsort.vision.elongated import plan_skin_crop
from spudsort.vision.inspection import Inspection
from spudsort.vision.tuber_size import measure_contour

SEARCH_SIZES_PX = (96, 224, 512, 1152)  # of the longer edge: from one tuber that fills the photo to a belt of seed
TYPICAL_TUBER_SIZE_MM = 72
CONFIDENT_SCORE = 0.8
MIN_SCORE = 0.5
PADDING_PX = 8  # the detector's training ignores objects that touch the image border
BACKGROUND_TOLERANCE = 60  # of 255: the maximum difference of folds and shadows from the background colour


@dataclass(frozen=True, slots=True)
class PhotoTuber:
    """A tuber in a photo, with `box` (x0, y0, x1, y1) and `contour` in pixels."""

    box: tuple[float, ...]
    contour: Array  # the box's corners, if the model has no inspector
    evidence: Evidence


def grade_photo(image: Image, model: Model) -> list[PhotoTuber]:
    """Return the tubers in `image`, from top to bottom. Cut and piled tubers get no defect probabilities."""
    input_size_px = _select_input_size_px(image, model.detector)
    if input_size_px is None:
        return []
    detections = _detect_and_confirm(image, input_size_px, model.detector)
    background_colour = tuple(_estimate_background_colour(image).tolist())
    candidates = (
        _inspect_detection(image, detections[np.array([index])], model, background_colour)
        for index in np.argsort(detections.boxes[:, 1], kind="stable")
    )
    tubers = [tuber for tuber in candidates if tuber]
    size_px = image.shape[1::-1]
    largest_tuber = max(tubers, key=lambda tuber: np.ptp(tuber.contour, axis=0).prod(), default=None)
    if largest_tuber and len(tubers) == 2 and is_filling_photo(largest_tuber.contour, size_px):
        return [largest_tuber]  # the other detection is a patch of its skin
    # A model with no inspector gives only boxes, whose corners overlap where the tubers do not.
    contours = [tuber.contour if model.inspector else inscribe_ellipse(tuber.box) for tuber in tubers]
    occlusion_flags = find_occluded_tubers(contours, size_px)
    return [
        _drop_defects(tuber) if is_occluded else tuber
        for tuber, is_occluded in zip(tubers, occlusion_flags, strict=True)
    ]


def _drop_defects(tuber: PhotoTuber) -> PhotoTuber:
    """Return `tuber` with no defect probabilities, which a recipe grades as uninspected."""
    return replace(tuber, evidence=replace(tuber.evidence, probabilities={}, area_fractions={}, serious_defects=()))


def _detect_and_confirm(image: Image, input_size_px: float, detector: Detector) -> Detections:
    """Accept a borderline box only if it recurs in `image` rotated by 180°, as boxes on labels and folds seldom do."""
    detections = _detect_at_size(image, input_size_px, detector)
    max_coordinates_px = np.tile(image.shape[1::-1], 2)
    is_confident = detections.scores >= CONFIDENT_SCORE
    # A fold or a shadow that the border cuts can be misclassified as part of a stone.
    is_at_border = ((detections.boxes < 1) | (detections.boxes > max_coordinates_px - 1)).any(axis=1)
    is_borderline = ~is_confident & ~is_at_border & (detections.scores >= MIN_SCORE)
    if is_borderline.any():
        rotated = _detect_at_size(cv2.rotate(image, cv2.ROTATE_180), input_size_px, detector)
        confirming_boxes = max_coordinates_px - np.roll(rotated.boxes[rotated.scores >= MIN_SCORE], 2, axis=1)
        is_borderline &= (compute_iou(detections.boxes, confirming_boxes) > NMS_IOU_THRESHOLD).any(axis=1)
    return detections[is_confident | is_borderline]


def _inspect_detection(
    image: Image, detection: Detections, model: Model, background_colour: tuple[float, ...]
) -> PhotoTuber | None:
    """Build the evidence for the single box in `detection`. Return None if the inspector finds no tuber there."""
    top_left_px, bottom_right_px = detection.boxes.reshape(2, 2)
    observation = Observation(
        x_mm=0,
        y_mm=0,
        along_mm=0,
        across_mm=0,
        length_mm=0,
        width_mm=0,
        score=float(detection.scores[0]),
        probabilities=detection.probabilities[0],
        overlap_fraction=0,
    )
    summary = DetectionSummary.from_observation(observation, model.detector.spec)
    centre_px = (top_left_px + bottom_right_px - 1) / 2
    contour_px = UNIT_SQUARE * (bottom_right_px - top_left_px)
    inspections = []
    if model.inspector:
        spec = model.inspector.spec
        crop_extent_px = spec.margin * (bottom_right_px - top_left_px).max()
        crop = crop_square(image, centre_px + crop_extent_px * UNIT_SQUARE, spec.side_px, background_colour)
        output = model.inspector.inspect_crop(crop)
        if output is None:
            return None
        contour_px = crop_extent_px * normalize_crop_points(output.contour_px, spec.side_px)
        stretched_output = None
        if (corners := plan_skin_crop(output, spec)) is not None:
            stretched_crop = crop_square(image, centre_px + crop_extent_px * corners, spec.side_px, background_colour)
            stretched_output = model.inspector.inspect_crop(stretched_crop)
        inspection = Inspection(
            output=output,
            detector_margin=summary.last_margin,
            contour_mm=contour_px,
            length_mm=0,
            width_mm=0,
            solidity=measure_contour(contour_px)[2],
            stretched_output=stretched_output,
        )
        inspections = [inspection]
    evidence = build_evidence(summary, inspections, model, is_rotating=False)
    return PhotoTuber(tuple(detection.boxes[0].tolist()), centre_px + contour_px, evidence)


def _select_input_size_px(image: Image, detector: Detector) -> float | None:
    """Return the length of the longer edge at which the tubers have their typical size, or None if there are none.

    The search runs from coarse to fine and stops at the first confident detection, since at a higher resolution a scab
    lesion could be detected as a tuber.
    """
    best = None
    for input_size_px in SEARCH_SIZES_PX:
        detections = _detect_at_size(image, input_size_px, detector)
        if len(detections) and (best is None or detections.scores.max() > best.scores.max()):
            best = detections
        if best is not None and best.scores.max() >= CONFIDENT_SCORE:
            break
    if best is None or best.scores.max() < MIN_SCORE:
        return None
    boxes = best.boxes[best.scores >= MIN_SCORE]
    median_size_px = float(np.median((boxes[:, 2:] - boxes[:, :2]).max(axis=1)))
    target_size_px = max(image.shape) * TYPICAL_TUBER_SIZE_MM * detector.spec.input.px_per_mm / max(median_size_px, 1)
    return min(target_size_px, 2 * SEARCH_SIZES_PX[-1])


def _detect_at_size(image: Image, input_size_px: float, detector: Detector) -> Detections:
    """Run `detector` with the longer edge of `image` resized to `input_size_px`. The boxes are in `image`'s pixels."""
    size_px = np.array(image.shape[1::-1])
    scaled_size_px = np.maximum(np.round(size_px * input_size_px / size_px.max()), 1).astype(int)
    interpolation = cv2.INTER_AREA if input_size_px < size_px.max() else cv2.INTER_LINEAR
    scaled_image = cv2.resize(image, scaled_size_px.tolist(), interpolation=interpolation)
    detections = detector.detect_objects(_pad_image(scaled_image, detector.spec.stride_px))
    boxes = ((detections.boxes - PADDING_PX) * np.tile(size_px / scaled_size_px, 2)).clip(0, np.tile(size_px, 2))
    return Detections(boxes, detections.scores, detections.probabilities)[(boxes[:, 2:] > boxes[:, :2]).all(axis=1)]


def _pad_image(image: Image, stride_px: int) -> Image:
    """Pad `image` to a multiple of `stride_px` by replicating its background, but not a tuber that touches the border.

    Padding with a constant colour would create an edge at each fold of the background.
    """
    bottom_px, right_px = (PADDING_PX + -(length_px + 2 * PADDING_PX) % stride_px for length_px in image.shape[:2])
    padded = cv2.copyMakeBorder(image, PADDING_PX, bottom_px, PADDING_PX, right_px, cv2.BORDER_REPLICATE)
    background_colour = _estimate_background_colour(image)
    for strip in (padded[:PADDING_PX], padded[-bottom_px:], padded[:, :PADDING_PX], padded[:, -right_px:]):
        strip[np.abs(strip - background_colour).max(axis=2) > BACKGROUND_TOLERANCE] = background_colour
    return padded


def _estimate_background_colour(image: Image) -> Array:
    return np.median(np.vstack([image[0], image[-1], image[:, 0], image[:, -1]]), axis=0)
