"""Fakes for teaching tests. Good tubers are orange boxes, which the untaught fake networks classify as defective."""

from dataclasses import replace
from functools import cache

import cv2
import numpy as np
from fake_belt import FakeDetector, FakeInspector

from spudsort.daemon import model_registry
from spudsort.inference.model import instantiate_model
from spudsort.inference.model_files import read_model_bundle
from spudsort.inference.taught_head import COLOUR_FEATURE_COUNT, InspectionFeatures
from spudsort.teaching import examples, from_videos
from spudsort.teaching.duplicates import HARMONIC_COUNT, RING_COUNT
from spudsort.teaching.examples import Example, ExampleSet

TINTS_BGR = {"good": (0, 70, 255), "rejects": (0, 0, 255)}
INSPECTOR_SPEC = FakeInspector.spec
_rng = np.random.default_rng(0)


def tint_image(image, class_name):
    """Recolour the boxes in `image`, in place, with the tint of `class_name` if it has one."""
    if class_name in TINTS_BGR:
        box_mask = cv2.compare(cv2.subtract(cv2.max(image[..., 1], image[..., 2]), image[..., 0]), 90, cv2.CMP_GT)
        tint = cv2.merge([np.full(box_mask.shape, level, np.uint8) for level in TINTS_BGR[class_name]])
        cv2.copyTo(tint, box_mask, image)
    return image


def make_random_fingerprint(*_):
    shape = (RING_COUNT, HARMONIC_COUNT)
    harmonics = _rng.normal(size=shape) + 1j * _rng.normal(size=shape)
    return harmonics / np.linalg.norm(harmonics)


def instantiate_fake_model(bundle, thread_count=1):
    return replace(instantiate_model(bundle, thread_count), detector=FakeDetector(), inspector=FakeInspector())


@cache
def get_teachable_model():
    return instantiate_fake_model(read_model_bundle())


def install_fakes(set_attribute):
    """Patch in the fake networks with `set_attribute(module, name, value)`.

    Fingerprints are randomized, as untextured boxes would all be duplicates. The self-test is disabled, as the fake
    networks cannot detect its synthetic tubers.
    """
    set_attribute(examples, "compute_fingerprint", make_random_fingerprint)
    set_attribute(model_registry, "run_self_test", lambda _: None)
    for module in (model_registry, from_videos):
        set_attribute(module, "instantiate_model", instantiate_fake_model)


def make_inspection_features(rng, raised_features=(), defect_margin=2.0, detected_defect=None):
    """Return one inspection with higher values at the indices `raised_features`, and of `detected_defect`'s output."""
    features = rng.normal(1, 0.1, sum(INSPECTOR_SPEC.features) + COLOUR_FEATURE_COUNT)
    log_odds = rng.normal(-5, 0.3, len(INSPECTOR_SPEC.defects))
    features[list(raised_features)] += 0.6
    if detected_defect:
        log_odds[INSPECTOR_SPEC.defects.index(detected_defect)] = 5
    return InspectionFeatures(features[None], rng.normal(defect_margin, 0.5, 1), log_odds[None])


def make_example(*inspections):
    """Return a tuber with these `inspections`. It is rotating if there is more than one."""
    rows = ((inspection.features, inspection.defect_margins, inspection.log_odds) for inspection in inspections)
    merged = InspectionFeatures(*map(np.concatenate, zip(*rows, strict=True)))
    return Example(
        inspections=merged,
        is_rotating=len(inspections) > 1,
        fingerprint=make_random_fingerprint(),
        thumbnail=np.zeros((8, 8, 3), "u1"),
        at_s=0,
        y_mm=0,
        untaught_margin=float(merged.defect_margins.mean()),
    )


def make_example_set(class_name, rng, example_count=50, **feature_options):
    """Return `example_count` still tubers. `feature_options` are passed to `make_inspection_features`."""
    return ExampleSet(
        class_name, [make_example(make_inspection_features(rng, **feature_options)) for _ in range(example_count)]
    )
