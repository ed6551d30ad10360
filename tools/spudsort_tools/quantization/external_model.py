"""Import an externally trained Keras model or SavedModel for quantization."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort.inference.manifest import DetectorSpec
from spudsort_tools.graph.executor import FloatGraphModel
from spudsort_tools.graph.operations import Graph, rescale_node
from spudsort_tools.graph.tflite_import import import_tflite
from spudsort_tools.networks.detector_config import DEFAULT_DECODING, normalize_pixels
from spudsort_tools.quantization.detector import FloatDetector


def import_external_model(path: Path, spec: DetectorSpec, image_size_px: int) -> FloatDetector:
    """Import the model at `path`, whose heads `spec` describes. `image_size_px` applies if its input is dynamic."""
    input_shape, flatbuffer = _convert_to_float_tflite(path, image_size_px)
    probe_image = normalize_pixels(np.random.default_rng(0).integers(256, size=(1, *input_shape, 3)), spec.input)
    try:
        graph = import_tflite(flatbuffer, probe_image, spec.compute_head_shapes(input_shape))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    graph, spec = _rescale_size_outputs(graph, spec)
    return FloatDetector(FloatGraphModel(graph), graph, spec)


def _convert_to_float_tflite(path: Path, image_size_px: int) -> tuple[tuple[int, int], bytes]:
    """Return the input shape and the flatbuffer. The converter folds batch norm and lowers layers to few operators."""
    try:
        if path.is_dir():
            model = tf.saved_model.load(str(path))
            signature = model.signatures["serving_default"]
            ((input_name, model_input),) = signature.structured_input_signature[1].items()
        else:
            model = keras.saving.load_model(path, compile=False)
            (model_input,) = model.inputs

        def run_model(images: Array) -> Any:
            outputs = signature(**{input_name: images}) if path.is_dir() else model(images, training=False)
            return keras.tree.flatten(outputs)

        input_shape = model_input.shape[1] or image_size_px, model_input.shape[2] or image_size_px
        tensor_spec = tf.TensorSpec((1, *input_shape, 3))
        traced_function = tf.function(run_model, autograph=False).get_concrete_function(tensor_spec)
        frozen_function = convert_variables_to_constants_v2(traced_function)
        return input_shape, tf.lite.TFLiteConverter.from_concrete_functions([frozen_function], tf.Module()).convert()
    except Exception as error:  # Keras and TensorFlow raise arbitrary exception types for an unsupported file
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(
            f"{path}: cannot be loaded as a model with one float image input ({cause}). Export it as a SavedModel."
        ) from error


def _rescale_size_outputs(graph: Graph, spec: DetectorSpec) -> tuple[Graph, DetectorSpec]:
    """Convert the box size outputs to the default `size_scale`, because they share an int8 tensor with the logits."""
    nodes_by_name = {node.name: node for node in graph.nodes}
    if not all(nodes_by_name[name].weights for name in graph.outputs):
        return graph, spec
    gains = np.ones(5 + len(spec.classes), np.float32)
    gains[2:4] = spec.decoding.size_scale / DEFAULT_DECODING.size_scale
    for name, head in zip(graph.outputs, spec.decoding.heads, strict=True):
        nodes_by_name[name] = rescale_node(nodes_by_name[name], np.tile(gains, len(head.anchors_px)))
    decoding = spec.decoding.model_copy(update={"size_scale": DEFAULT_DECODING.size_scale})
    return replace(graph, nodes=tuple(nodes_by_name.values())), spec.model_copy(update={"decoding": decoding})
