"""Run a float Keras network, and decode its outputs with the sorter's decoder."""

import itertools
from collections.abc import Iterable, Iterator

import keras
import numpy as np

from spudsort.inference.litert import QuantizedTensor
from spudsort.inference.manifest import DecodingSpec, InputSpec
from spudsort.inference.yolo_decoder import Detections, decode_heads
from spudsort_tools.evaluation.average_precision import MIN_EVALUATION_SCORE, Accuracy, compute_average_precision
from spudsort_tools.evaluation.evaluation_set import EvaluationSample
from spudsort_tools.networks.detector_config import DEFAULT_INPUT_SPEC, DetectorConfig, normalize_pixels

# On a CPU with only AVX2, TensorFlow's oneDNN kernels are 100 times slower with a batch size of 1.
BATCH_SIZE = 4


def predict_in_float(
    network: keras.Model,
    decoding: DecodingSpec,
    samples: Iterable[EvaluationSample],
    input_spec: InputSpec = DEFAULT_INPUT_SPEC,
) -> Iterator[tuple[EvaluationSample, Detections]]:
    """Yield each of `samples` with its detections. `input_spec` defines the pixel normalization."""
    sample_iterator = iter(samples)
    while batch := list(itertools.islice(sample_iterator, BATCH_SIZE)):
        padded_images = np.stack([sample.image for sample in (batch * BATCH_SIZE)[:BATCH_SIZE]])
        heads = network.predict_on_batch(normalize_pixels(padded_images, input_spec))
        for index, sample in enumerate(batch):
            yield sample, decode_heads([QuantizedTensor(head[index]) for head in heads], decoding, MIN_EVALUATION_SCORE)


def evaluate_in_float(network: keras.Model, config: DetectorConfig, samples: Iterable[EvaluationSample]) -> Accuracy:
    """Return the average precision of `network` on `samples`. `config` supplies the decoding and the classes."""
    detections_per_image = []
    ground_truths = []
    for sample, detections in predict_in_float(network, config.decoding, samples):
        detections_per_image.append(detections)
        ground_truths.append(sample.ground_truth)
    return compute_average_precision(detections_per_image, ground_truths, config.classes)
