"""Quantize a float detector to int8, and write a model directory if the result passes the accuracy gate."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from pydantic import JsonValue

from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort.inference.detector import LiteRtDetector
from spudsort.inference.litert import LiteRtNetwork
from spudsort.inference.manifest import DetectorSpec
from spudsort.inference.model_files import ModelBundle, read_model_bundle, write_model_bundle
from spudsort.labels import CLASSES
from spudsort_tools.evaluation.average_precision import MIN_EVALUATION_SCORE, compute_average_precision
from spudsort_tools.evaluation.box_matching import compute_ejection_decisions
from spudsort_tools.evaluation.evaluation_set import EvaluationSet
from spudsort_tools.evaluation.float_inference import predict_in_float
from spudsort_tools.graph.activation_ranges import calibrate_ranges
from spudsort_tools.graph.equalization import equalize_relus, equalize_swishes
from spudsort_tools.graph.gptq import quantize_kernels
from spudsort_tools.graph.operations import Graph, convert_keras_model
from spudsort_tools.graph.tflite_export import export_tflite
from spudsort_tools.networks.detector_config import normalize_pixels
from spudsort_tools.quantization import accuracy_gate
from spudsort_tools.quantization.fine_tuning import fine_tune_graph
from spudsort_tools.training.fit_loop import TrainingProgress
from spudsort_tools.training.initialization import load_trained_network

CALIBRATION_BATCH_COUNT = 24
MIN_GRADING_MAP50 = 85  # below this mAP50, the detector only locates tubers and the inspector alone grades them


@dataclass(frozen=True, slots=True)
class FloatDetector:
    """The input to quantization."""

    network: keras.Model
    graph: Graph  # computes the same function as `network`
    spec: DetectorSpec  # without a checksum or accuracy metrics


@dataclass(frozen=True, slots=True)
class DetectorQuantizationConfig:
    fine_tuning_minutes: float  # 0 disables fine-tuning
    limits: accuracy_gate.AccuracyLimits
    min_map50: float  # required of the float network
    include_inspector: bool  # add the built-in inspector, if the detector has only potato classes


def load_float_detector(weights_path: Path, spec: DetectorSpec) -> FloatDetector:
    """Load the weights that `train` wrote to `weights_path`."""
    network = load_trained_network(weights_path)
    return FloatDetector(network, convert_keras_model(network), spec)


def quantize_detector(
    float_detector: FloatDetector,
    batches: Iterator[Array],
    evaluation_set: EvaluationSet,
    output_directory: Path,
    config: DetectorQuantizationConfig,
    report_progress: Callable[[TrainingProgress], None],
) -> DetectorSpec:
    """Quantize `float_detector`, write it to `output_directory` and return its spec.

    `batches` yields BGR images for calibration and fine-tuning; `evaluation_set` must contain none of them. Raise
    InputError, without writing a model, if the accuracy is outside the limits in `config`.
    """
    spec = float_detector.spec
    image_batches = (normalize_pixels(pixels, spec.input) for pixels in batches)
    first_batch = next(image_batches)
    calibration_images = np.concatenate([first_batch, *itertools.islice(image_batches, 3)])
    float_graph = equalize_relus(equalize_swishes(float_detector.graph, calibration_images), calibration_images)
    ranges = calibrate_ranges(float_graph, itertools.islice(image_batches, CALIBRATION_BATCH_COUNT))
    quantized_graph = quantize_kernels(float_graph, calibration_images)
    final_graph = quantized_graph
    if config.fine_tuning_minutes:
        final_graph = fine_tune_graph(
            float_graph=float_graph,
            quantized_graph=quantized_graph,
            ranges=ranges,
            decoding=spec.decoding,
            batches=image_batches,
            max_minutes=config.fine_tuning_minutes,
            report_progress=report_progress,
        )
    flatbuffer = export_tflite(final_graph, ranges, spec.input)

    spec = spec.model_copy(update={"sha256": hashlib.sha256(flatbuffer).hexdigest()})
    bundle = ModelBundle(spec, flatbuffer, output_directory / spec.file)
    metrics = compare_float_and_int8(float_detector.network, bundle, evaluation_set)
    if (float_map50 := metrics["float"]["map50"]) < config.min_map50:
        raise InputError(
            f"No model was written: the float model's mAP50 is {float_map50} on {evaluation_set.description}, below "
            f"--least-map50 {config.min_map50:g}. Train it for longer. For an external model, check the --describe "
            "file."
        )
    if violations := accuracy_gate.find_limit_violations(
        metrics["float"]["ap50"], metrics["int8"]["ap50"], metrics["changed_pct"], config.limits
    ):
        layer_errors = accuracy_gate.rank_layer_errors(final_graph, ranges, first_batch)
        layer_report = "".join(f"\n  {layer_error}" for layer_error in layer_errors)
        raise InputError(
            f"No model was written: in int8, {'; '.join(violations)}. Increase --minutes, or test on more images. "
            f"Layers with the largest quantization error:{layer_report}"
        )
    tuning_record: JsonValue = {"minutes": config.fine_tuning_minutes, "helped": final_graph is not quantized_graph}
    spec = spec.model_copy(
        update={
            "accuracy": metrics | {"limits": config.limits.to_dict()},
            "training": spec.training | {"tuning": tuning_record},
        }
    )
    has_potato_classes = set(spec.classes) <= set(CLASSES)
    inspector = read_model_bundle().inspector if config.include_inspector and has_potato_classes else None
    if inspector and metrics["int8"]["map50"] < MIN_GRADING_MAP50:
        inspector_spec, inspector_flatbuffer = inspector
        inspector = inspector_spec.model_copy(update={"detector_weight": 0}), inspector_flatbuffer
    write_model_bundle(replace(bundle, spec=spec, inspector=inspector), output_directory)
    return spec


def compare_float_and_int8(
    float_network: keras.Model, bundle: ModelBundle, evaluation_set: EvaluationSet
) -> dict[str, Any]:
    """Evaluate `float_network` and the int8 detector in `bundle`, and return the manifest's `accuracy` metrics.

    Both use the sorter's decoder and ejection decision. The int8 detector also runs in the sorter's LiteRT runtime.
    """
    spec = bundle.spec
    int8_detector = LiteRtDetector(bundle, min_score=MIN_EVALUATION_SCORE)
    float_detections = []
    int8_detections = []
    ground_truths = []
    for sample, detections in predict_in_float(float_network, spec.decoding, evaluation_set.iter_samples(), spec.input):
        float_detections.append(detections)
        int8_detections.append(int8_detector.detect_objects(sample.image))
        ground_truths.append(sample.ground_truth)
    input_shape = (2 * spec.stride_px,) * 2
    int8_network = LiteRtNetwork(
        bundle.flatbuffer, spec.input, input_shape, spec.compute_head_shapes(input_shape), thread_count=1
    )
    partition_count, undelegated_operators = int8_network.get_xnnpack_coverage()
    box_counts = Counter(
        label for ground_truth in ground_truths for label in ground_truth.labels[~ground_truth.ignored].tolist()
    )
    float_decisions = compute_ejection_decisions(float_detections, ground_truths, spec)
    int8_decisions = compute_ejection_decisions(int8_detections, ground_truths, spec)
    return {
        "exam": evaluation_set.description,
        "boxes": {name: box_counts[index] for index, name in enumerate(spec.classes)},
        "float": compute_average_precision(float_detections, ground_truths, spec.classes).to_metrics(),
        "int8": compute_average_precision(int8_detections, ground_truths, spec.classes).to_metrics(),
        "changed_pct": round(100 * float((float_decisions != int8_decisions).mean()), 2),
        "xnnpack": {"partitions": partition_count, "operators_left": undelegated_operators},
    }
