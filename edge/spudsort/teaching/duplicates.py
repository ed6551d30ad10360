"""Find duplicates: tubers that passed the camera more than once with the same side up, as when a crate is run twice.

Training on one pass of a tuber and testing on another would overestimate the accuracy.
"""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from spudsort.arrays import Array
from spudsort.inference.inspector import InspectorOutput

RING_COUNT = 12
ANGLE_COUNT = 64
HARMONIC_COUNT = 20
DUPLICATE_CORRELATION = 0.7  # of two skin textures, at the rotation that maximizes it
_SAMPLE_ANGLES = np.linspace(0, 2 * np.pi, ANGLE_COUNT, endpoint=False)
_POLAR_GRID = np.linspace(0.2, 0.85, RING_COUNT)[:, None, None] * np.c_[np.cos(_SAMPLE_ANGLES), np.sin(_SAMPLE_ANGLES)]
_ROTATION_ANGLES = np.linspace(0, 2 * np.pi, 96, endpoint=False)
_ROTATION_PHASES = np.exp(1j * np.outer(np.arange(HARMONIC_COUNT), _ROTATION_ANGLES)).astype(np.complex64)


def compute_fingerprint(output: InspectorOutput) -> Array:
    """Return the Fourier coefficients of the skin texture on concentric rings about the tuber's centroid.

    They are invariant to scale and brightness, and a rotation changes only their phases.
    """
    moments = cv2.moments(output.contour_px)
    centroid_px = np.array([moments["m10"], moments["m01"]]) / moments["m00"]
    covariance = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]]) / moments["m00"]
    variances, axes = np.linalg.eigh(covariance)
    coordinates_px = (centroid_px + _POLAR_GRID @ (axes * 2 * np.sqrt(variances) @ axes.T)).astype(np.float32)
    radius_px = math.sqrt(moments["m00"] / math.pi)
    log_grey = np.log(cv2.cvtColor(output.crop, cv2.COLOR_BGR2GRAY).astype(np.float32) + 8)
    texture = cv2.GaussianBlur(log_grey, (0, 0), radius_px / 30) - cv2.GaussianBlur(log_grey, (0, 0), radius_px / 12)
    rings = cv2.remap(texture, coordinates_px[..., 0], coordinates_px[..., 1], cv2.INTER_LINEAR)
    # tanh limits the contrast, so that a single spot cannot dominate the correlation.
    harmonics = np.fft.rfft(np.tanh(rings / (2 * np.median(np.abs(rings)) + 1e-6)))[:, :HARMONIC_COUNT]
    harmonics[:, :3] = 0  # the lowest harmonics encode shading, which is common to all tubers
    return (harmonics / (np.linalg.norm(harmonics) + 1e-6)).astype(np.complex64)


def compute_correlations(fingerprint: Array, other_fingerprints: Array) -> Array:
    """Return the correlation of `fingerprint` with each of `other_fingerprints`, maximized over rotations."""
    cross_spectra = np.einsum("nrw,rw->nw", other_fingerprints, fingerprint.conj())
    return (cross_spectra @ _ROTATION_PHASES).real.max(axis=1)


def assign_tuber_ids(fingerprints: Sequence[Array]) -> Array:
    """Return an ID for each of `fingerprints`. Duplicates get the same ID."""
    stacked_fingerprints = np.array(fingerprints)
    tuber_ids = np.arange(len(fingerprints))
    for index in range(1, len(fingerprints)):
        correlations = compute_correlations(stacked_fingerprints[index], stacked_fingerprints[:index])
        duplicate_ids = tuber_ids[:index][correlations > DUPLICATE_CORRELATION]
        tuber_ids[np.isin(tuber_ids, duplicate_ids)] = index
    return tuber_ids
