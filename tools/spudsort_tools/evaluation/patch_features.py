"""The patches of Marino et al.: 16×16 pixels at a stride of 8, on a 224×224 crop, excluding any with background."""

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spudsort.arrays import Array

CROP_PX = 224
PATCH_PX = 16
STRIDE_PX = 8
MIN_DEFECT_FRACTION = 0.25  # the defect's fraction of a patch's area at which the patch counts as defective


def extract_patches(image: Array) -> Array:
    """Return the flattened patches of `image`, with the shape (rows, columns, values)."""
    windows = sliding_window_view(cv2.resize(image, (CROP_PX, CROP_PX)), (PATCH_PX, PATCH_PX), axis=(0, 1))
    windows = windows[::STRIDE_PX, ::STRIDE_PX]
    return windows.reshape(*windows.shape[:2], -1)


def find_skin_patches(tuber_mask: Array) -> Array:
    """Return whether each patch lies entirely inside `tuber_mask`, whose values are from 0 to 255."""
    return extract_patches(np.ascontiguousarray(tuber_mask)).min(axis=2) > 127


def find_defective_patches(defect_map: Array) -> Array:
    """Return whether `defect_map`, from 0 to 255, covers at least `MIN_DEFECT_FRACTION` of each patch."""
    return extract_patches(np.ascontiguousarray(defect_map)).mean(axis=2) >= 255 * MIN_DEFECT_FRACTION


def remove_isolated_patches(flags: Array) -> Array:
    """Return `flags` without the patches that have no flagged neighbour."""
    return flags & (cv2.boxFilter(flags.astype(np.uint8), -1, (3, 3), normalize=False, borderType=0) > 1)
