"""Run the int8 inspector on a crop, to get the tuber's contour and each defect's probability and area."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from spudsort.arrays import Array, Image
from spudsort.inference.inspector_spec import InspectorSpec
from spudsort.inference.litert import LiteRtNetwork, QuantizedTensor

MIN_AREA_FRACTION = 0.06  # of the crop. The thinnest tuber fills 0.15, so a smaller contour is not a tuber
MAP_NOISE_LEVEL = 25  # of 255. Clean skin gives lower values in many cells, which would add up to an area
SINGLE_DEFECT_LOG_ODDS = -0.7  # the median output of the most probable defect, on real crops at the reject threshold


@dataclass(frozen=True, slots=True)
class InspectorOutput:
    """The decoded output of the inspector for one crop."""

    crop: Image
    contour_px: Array
    defect_margin: float  # the log-odds of any defect, minus the log-odds of the reject threshold
    probabilities: Array  # of each defect
    area_fractions: Array  # of the visible skin, for each mapped defect
    maps: Array  # the tuber's mask, then each mapped defect's mask, from 0 to 255
    features: Sequence[QuantizedTensor]  # not dequantized, since only a taught head reads them


class Inspector(Protocol):
    """The inspector interface that the sorter depends on."""

    spec: InspectorSpec

    def inspect_crop(self, crop: Image) -> InspectorOutput | None: ...


class LiteRtInspector:
    """Runs the inspector in `flatbuffer`. Raises ValueError if that network does not match `spec`."""

    def __init__(self, spec: InspectorSpec, flatbuffer: bytes) -> None:
        self.spec = spec
        # For an input this small, waking a second thread would cost more time than it saves.
        self.network = LiteRtNetwork(flatbuffer, spec.input, (spec.side_px,) * 2, spec.output_shapes, thread_count=1)

    def inspect_crop(self, crop: Image) -> InspectorOutput | None:
        """Return None if there is no tuber at the centre of `crop`."""
        return decode_inspector_output(crop, self.network.run_inference(crop), self.spec)


def decode_inspector_output(
    crop: Image, tensors: Sequence[QuantizedTensor], spec: InspectorSpec
) -> InspectorOutput | None:
    """Decode the network's output `tensors` for `crop`. Return None if there is no tuber at its centre."""
    logits, map_logits = (
        (tensor.values.astype(np.float32) - tensor.zero_point) * tensor.scale for tensor in tensors[:2]
    )
    maps = cv2.convertScaleAbs(255 / (1 + np.exp(-map_logits.clip(-30, 30).reshape(spec.map_px, -1))))
    maps = maps.reshape(map_logits.shape)
    contour_px = _extract_contour_px(np.ascontiguousarray(maps[..., 0]), spec.side_px)
    if contour_px is None:
        return None
    logits = logits.ravel().clip(-30, 30)
    return InspectorOutput(
        crop=crop,
        contour_px=contour_px,
        defect_margin=float(logits[0]) - compute_log_odds(spec.eject_above),
        probabilities=1 / (1 + np.exp(-logits[1:])),
        area_fractions=measure_area_fractions(maps),
        maps=maps,
        features=tensors[2:],
    )


def measure_area_fractions(maps: Array) -> Array:
    """Return the fraction of the tuber's mask, `maps[..., 0]`, that each further channel of `maps` covers."""
    cells = maps.reshape(-1, maps.shape[2]).astype(np.float32)
    defect_cells = cells[:, 1:]
    return np.minimum(defect_cells.sum(axis=0, where=defect_cells > MAP_NOISE_LEVEL) / cells[:, 0].sum(), 1)


def compute_defect_log_odds(probabilities: Array) -> Array:
    probabilities = probabilities.astype(np.float64).clip(1e-6, 1 - 1e-6)
    return np.log(probabilities / (1 - probabilities))


def compute_log_odds(probability: float) -> float:
    return math.log((probability + 1e-4) / (1.0001 - probability))


def _extract_contour_px(tuber_mask: Array, crop_size_px: int) -> Array | None:
    """Each cell of `tuber_mask` is a coverage fraction, so interpolation locates the edge to a fraction of a cell."""
    binary_mask = cv2.compare(cv2.resize(tuber_mask, (crop_size_px, crop_size_px)), np.array([127.0]), cv2.CMP_GT)
    contours = cv2.findContours(binary_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    centre_px = (crop_size_px / 2, crop_size_px / 2)
    central_contours = (
        contour
        for contour in contours
        if cv2.pointPolygonTest(cv2.convexHull(contour), centre_px, measureDist=False) > 0
    )
    contour = max(central_contours, key=cv2.contourArea, default=None)
    if contour is None or cv2.contourArea(contour) < MIN_AREA_FRACTION * crop_size_px**2:
        return None
    points = contour.reshape(-1, 2).astype(np.float32)
    radial_offsets = points - points.mean(axis=0)
    # Move each point outwards by half a pixel, from the centre of a boundary pixel to its edge.
    return points + 0.5 * radial_offsets / (np.hypot(*radial_offsets.T)[:, None] + 1e-6)
