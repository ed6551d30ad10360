"""Quantize the inspector to int8, and write a model directory if the result passes the accuracy gate."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from spudsort import labels
from spudsort.errors import InputError
from spudsort.inference.inspector import InspectorOutput, LiteRtInspector, decode_inspector_output
from spudsort.inference.inspector_spec import InspectorSpec
from spudsort.inference.litert import QuantizedTensor
from spudsort.inference.model_files import read_model_bundle, require_empty_directory, write_model_bundle
from spudsort_tools import inspector_config
from spudsort_tools.dataset.skin_photos import SkinSample
from spudsort_tools.evaluation import inspector_metrics
from spudsort_tools.evaluation.inspector_test_set import InspectorTestSet
from spudsort_tools.graph.activation_ranges import calibrate_ranges
from spudsort_tools.graph.equalization import equalize_swishes
from spudsort_tools.graph.operations import convert_keras_model
from spudsort_tools.graph.tflite_export import export_tflite
from spudsort_tools.networks import weights
from spudsort_tools.networks.detector_config import DEFAULT_INPUT_SPEC, normalize_pixels
from spudsort_tools.networks.inspector import ARCHITECTURE_NAME, build_inspector
from spudsort_tools.quantization import accuracy_gate
from spudsort_tools.synthesis.inspector_crops import Crop
from spudsort_tools.training.inspector import open_crop_batches

NETWORK_FILE = "inspector.tflite"
BATCH_SIZE = 32
CALIBRATION_BATCH_COUNT = 16
DEFAULT_SEVERITY_THRESHOLDS = {labels.DAMAGED: 0.12, labels.GREENING: 0.3}  # area fraction of a serious defect
MIN_PHOTOS_PER_SEVERITY = 5  # fitting a severity threshold needs this many light and this many serious photos


@dataclass(frozen=True, slots=True)
class InspectorQuantizationConfig:
    base_model_directory: Path | None  # provides the detector; None selects the default built-in model
    test_crop_count: int
    seed: int
    eject_above: float
    detector_weight: float
    limits: accuracy_gate.AccuracyLimits


def quantize_inspector(
    weights_path: Path,
    training_samples: Sequence[SkinSample],
    test_samples: Sequence[SkinSample],
    output_directory: Path,
    config: InspectorQuantizationConfig,
) -> InspectorSpec:
    """Quantize the float weights at `weights_path`, write a model to `output_directory` and return the spec.

    Calibration uses `training_samples` and the accuracy gate uses `test_samples`. Raise InputError, without writing a
    model, if the two sets overlap or the accuracy loss exceeds `config.limits`.
    """
    require_empty_directory(output_directory)
    training_images = {sample.bgra.tobytes() for sample in training_samples}
    if duplicate_names := [sample.name for sample in test_samples if sample.bgra.tobytes() in training_images]:
        raise InputError(f"{duplicate_names[0]}: is also among the training photos. Pass different tubers to --test.")
    base_bundle = read_model_bundle(config.base_model_directory)
    float_network = build_inspector()
    weights.load_weights(float_network, weights_path)
    with open_crop_batches(training_samples, batch_size=BATCH_SIZE, worker_count=1, seed=config.seed) as batches:
        image_batches = [normalize_pixels(images) for images, _ in itertools.islice(batches, CALIBRATION_BATCH_COUNT)]
    graph = equalize_swishes(convert_keras_model(float_network), np.concatenate(image_batches[:4]), first_only=True)
    # Only the first two outputs are logits. The feature outputs are calibrated like any other activation.
    ranges = calibrate_ranges(replace(graph, outputs=graph.outputs[:2]), image_batches)
    flatbuffer = export_tflite(graph, ranges)

    record_path = weights_path.with_suffix(".json")
    spec = InspectorSpec(
        file=NETWORK_FILE,
        sha256=hashlib.sha256(flatbuffer).hexdigest(),
        network=ARCHITECTURE_NAME,
        input=DEFAULT_INPUT_SPEC,
        side_px=inspector_config.SIDE_PX,
        margin=inspector_config.CROP_MARGIN,
        map_px=inspector_config.MAP_PX,
        feature_px=inspector_config.FEATURE_PX,
        features=tuple(output.shape[-1] for output in float_network.outputs[2:]),
        defects=inspector_config.LABELS[1:],
        mapped=inspector_config.MAPS[1:],
        eject_above=config.eject_above,
        detector_weight=config.detector_weight,
        serious_above=DEFAULT_SEVERITY_THRESHOLDS,
        training=json.loads(record_path.read_text("utf-8")) if record_path.is_file() else {},
    )
    int8_inspector = LiteRtInspector(spec, flatbuffer)
    test_crops = InspectorTestSet(test_samples, config.seed).make_synthetic_crops(config.test_crop_count)
    metrics = _compare_float_and_int8(float_network, int8_inspector, test_crops)
    if violations := accuracy_gate.find_limit_violations(
        metrics["float_ap"], metrics["int8_ap"], metrics["changed_pct"], config.limits
    ):
        layer_errors = accuracy_gate.rank_layer_errors(graph, ranges, image_batches[0])
        layer_report = "".join(f"\n  {layer_error}" for layer_error in layer_errors)
        raise InputError(
            f"No model was written: in int8, {'; '.join(violations)}. "
            f"Layers with the largest quantization error:{layer_report}"
        )
    severity_thresholds = DEFAULT_SEVERITY_THRESHOLDS | _fit_severity_thresholds(int8_inspector, training_samples)
    spec = spec.model_copy(update={"accuracy": metrics, "serious_above": severity_thresholds})
    write_model_bundle(replace(base_bundle, inspector=(spec, flatbuffer), taught_head=None), output_directory)
    return spec


def _compare_float_and_int8(
    float_network: keras.Model, int8_inspector: LiteRtInspector, crops: Sequence[Crop]
) -> dict[str, Any]:
    """Return the manifest's `accuracy` metrics. Both networks' outputs are decoded by the sorter's own code."""
    tensors = float_network.predict(normalize_pixels(np.array([crop.image for crop in crops])), BATCH_SIZE, verbose=0)
    float_outputs = [
        decode_inspector_output(crop.image, [QuantizedTensor(tensor[i]) for tensor in tensors], int8_inspector.spec)
        for i, crop in enumerate(crops)
    ]
    int8_outputs = [int8_inspector.inspect_crop(crop.image) for crop in crops]
    float_decisions = inspector_metrics.get_defect_margins(float_outputs) > 0
    int8_decisions = inspector_metrics.get_defect_margins(int8_outputs) > 0
    partition_count, undelegated_operators = int8_inspector.network.get_xnnpack_coverage()
    return {
        "drawn_faces": len(crops),
        "float_ap": inspector_metrics.compute_average_precisions(float_outputs, crops),
        "int8_ap": inspector_metrics.compute_average_precisions(int8_outputs, crops),
        "changed_pct": round(100 * float(np.mean(float_decisions != int8_decisions)), 2),
        "xnnpack": {"partitions": partition_count, "operators_left": undelegated_operators},
    }


def _fit_severity_thresholds(inspector: LiteRtInspector, samples: Sequence[SkinSample]) -> dict[str, float]:
    """Return the area fraction that best separates light from serious `samples`, for each defect with enough."""
    thresholds = {}
    for defect in DEFAULT_SEVERITY_THRESHOLDS:
        graded_samples = [sample for sample in samples if sample.is_serious is not None and sample.defects == (defect,)]
        is_serious = np.array([sample.is_serious for sample in graded_samples], bool)
        if min(is_serious.sum(), (~is_serious).sum()) >= MIN_PHOTOS_PER_SEVERITY:
            healthy_sample = next(sample for sample in samples if sample.defects == ())
            crops = InspectorTestSet([*graded_samples, healthy_sample], 0).make_photo_crops(1)[: len(graded_samples)]
            fractions = np.array([_get_area_fraction(inspector.inspect_crop(crop.image), defect) for crop in crops])
            candidates = np.arange(0.01, 0.9, 0.005)
            error_counts = (np.greater.outer(fractions, candidates) != is_serious[:, None]).sum(axis=0)
            thresholds[defect] = round(float(np.median(candidates[error_counts == error_counts.min()])), 3)
    return thresholds


def _get_area_fraction(output: InspectorOutput | None, defect: str) -> float:
    return float(output.area_fractions[inspector_config.MAPS.index(defect) - 1]) if output else 0
