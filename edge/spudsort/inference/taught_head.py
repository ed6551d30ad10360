"""The taught head: a kernel classifier on the inspector's features, fitted to one site's tubers."""

import io
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.inference.inspector import InspectorOutput, compute_defect_log_odds
from spudsort.inference.inspector_spec import InspectorSpec

QUANTILES = np.array([0.5, 0.03, 0.15, 0.85, 0.97])
COLOUR_FEATURE_COUNT = 3 * len(QUANTILES)
MIN_INTERIOR_LEVEL = 200  # of 255, in the tuber's mask
LOG_ODDS_PER_SCORE = 4  # a kernel score runs from -1 to 1
OVERRIDE_LOG_ODDS = 1.5  # the excess over a defect's threshold at which the inspector overrides the head
MAX_UNCOMPRESSED_BYTES = 8_000_000
_LOG_LOOKUP_TABLE = np.log(np.arange(256, dtype=np.float32) + 8)
# From BGR to the opponent colour channels: luminance, red-green and green-blue.
_OPPONENT_MATRIX = np.array([[1 / 3, 1 / 3, 1 / 3], [0, -1, 1], [-1, 1, 0]], np.float32)


def extract_feature_vector(output: InspectorOutput) -> Array:
    """Return each inspector feature's mean over the skin, then colour quantiles, which those features do not encode."""
    tuber_mask = output.maps[..., 0]
    cell_weights = cv2.resize(tuber_mask, output.features[0].values.shape[:2], interpolation=cv2.INTER_AREA).ravel()
    cell_weights = cell_weights / cell_weights.sum(dtype=np.float32)
    feature_means = (
        (cell_weights @ tensor.values.reshape(len(cell_weights), -1) - tensor.zero_point) * tensor.scale
        for tensor in output.features
    )
    resized_crop = cv2.resize(output.crop, tuber_mask.shape, interpolation=cv2.INTER_AREA)
    skin_pixels = cv2.LUT(resized_crop, _LOG_LOOKUP_TABLE)[tuber_mask >= min(MIN_INTERIOR_LEVEL, tuber_mask.max())]
    colour_quantiles = np.sort(_OPPONENT_MATRIX @ skin_pixels.T)[:, (QUANTILES * len(skin_pixels)).astype(int)]
    colour_quantiles[:, 1:] -= colour_quantiles[:, :1]
    return np.concatenate([*feature_means, colour_quantiles.ravel()])


def compute_rbf_kernel(points: Array, support_vectors: Array) -> Array:
    """Return the kernel of `points` (rows) and `support_vectors` (columns), with a last column of ones for the bias."""
    squared_distances = (
        np.square(points).sum(axis=1)[:, None]
        + np.einsum("ij,ij->i", support_vectors, support_vectors)
        - 2 * points @ support_vectors.T
    )
    return np.hstack([np.exp(-squared_distances), np.ones((len(points), 1), points.dtype)])


@dataclass(frozen=True, slots=True, eq=False)
class InspectionFeatures:
    """The inputs of a taught head. Each array has one row per inspection."""

    features: Array
    defect_margins: Array  # from the detector and the inspector
    log_odds: Array  # of each of the inspector's defects

    @classmethod
    def from_outputs(cls, outputs: Sequence[InspectorOutput], defect_margins: Array) -> "InspectionFeatures":
        log_odds = compute_defect_log_odds(np.array([output.probabilities for output in outputs]))
        return cls(np.array([extract_feature_vector(output) for output in outputs]), defect_margins, log_odds)

    def __getitem__(self, rows: Array) -> "InspectionFeatures":
        return InspectionFeatures(self.features[rows], self.defect_margins[rows], self.log_odds[rows])


@dataclass(frozen=True, slots=True, eq=False)
class TaughtHead:
    feature_mean: Array
    feature_scale: Array  # the multiplier that standardizes each feature
    support_vectors: Array  # standardized feature vectors from the training set
    kernel_coefficients: Array  # columns: the reject score, the similarity to the good class, and each named defect
    component_weights: Array  # of the three component scores, then a bias
    defect_thresholds: Array  # the upper bound for good tubers, in the log-odds of each of the inspector's defects

    def compute_component_scores(self, inspections: InspectionFeatures) -> tuple[Array, Array]:
        """Return the component scores, and the kernel score of each named defect, with one row per inspection.

        The components are the networks' defect margin, the SVM's correction to it, and the novelty score.
        """
        standardized_features = (inspections.features - self.feature_mean) * self.feature_scale
        scores = compute_rbf_kernel(standardized_features, self.support_vectors) @ self.kernel_coefficients
        return np.array([inspections.defect_margins, scores[:, 0], 1 - scores[:, 1]]).T, scores[:, 2:]

    def score_inspections(self, inspections: InspectionFeatures) -> tuple[Array, Array]:
        """Return each inspection's defect margin, and its log-odds for the inspector's and then the named defects.

        A defect whose output is well over its threshold still rejects, even if the training set had no example of it.
        """
        component_scores, named_defect_scores = self.compute_component_scores(inspections)
        excess_log_odds = inspections.log_odds - self.defect_thresholds
        override_margins = np.minimum(excess_log_odds.max(axis=1) - OVERRIDE_LOG_ODDS, inspections.defect_margins)
        head_margins = component_scores @ self.component_weights[:-1] + self.component_weights[-1]
        margins = np.where(override_margins > 0, np.maximum(head_margins, override_margins), head_margins)
        log_odds = np.hstack([excess_log_odds, LOG_ODDS_PER_SCORE * named_defect_scores])
        return margins.clip(-30, 30), log_odds.clip(-30, 30)

    def to_npz(self) -> bytes:
        buffer = io.BytesIO()
        np.savez(buffer, **self._get_stored_arrays())
        return buffer.getvalue()

    @classmethod
    def from_npz(cls, content: bytes, inspector_spec: InspectorSpec, taught_defect_count: int) -> "TaughtHead":
        """Parse `content`. Raises ValueError unless its arrays match `inspector_spec` and `taught_defect_count`."""
        try:
            size_bytes = sum(entry.file_size for entry in zipfile.ZipFile(io.BytesIO(content)).infolist())
            if size_bytes > MAX_UNCOMPRESSED_BYTES:
                raise ValueError(f"its uncompressed size is {size_bytes:,} bytes, over {MAX_UNCOMPRESSED_BYTES:,}")
            arrays = np.load(io.BytesIO(content), allow_pickle=False)
            head = cls(
                feature_mean=np.asarray(arrays["centre"], np.float32),
                feature_scale=np.asarray(arrays["scale"], np.float32),
                support_vectors=np.asarray(arrays["examples"], np.float32),
                kernel_coefficients=np.asarray(arrays["votes"], np.float32),
                component_weights=np.asarray(arrays["mix"], np.float32),
                defect_thresholds=np.asarray(arrays["ceilings"], np.float32),
            )
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, TypeError, MemoryError) as error:
            raise ValueError(str(error)) from error
        feature_count = sum(inspector_spec.features) + COLOUR_FEATURE_COUNT
        vector_count = len(np.atleast_1d(head.support_vectors))
        expected_shapes = {
            "centre": (feature_count,),
            "scale": (feature_count,),
            "examples": (vector_count, feature_count),
            "votes": (vector_count + 1, 2 + taught_defect_count),
            "mix": (4,),
            "ceilings": (len(inspector_spec.defects),),
        }
        for key, array in head._get_stored_arrays().items():
            if array.shape != expected_shapes[key] or not np.isfinite(array).all():
                raise ValueError(f"array {key!r} must be finite numbers of shape {expected_shapes[key]}")
        return head

    def _get_stored_arrays(self) -> dict[str, Any]:
        """Return each array by its key in taught.npz."""
        return {
            "centre": self.feature_mean,
            "scale": self.feature_scale,
            "examples": self.support_vectors,
            "votes": self.kernel_coefficients,
            "mix": self.component_weights,
            "ceilings": self.defect_thresholds,
        }
