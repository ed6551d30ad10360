"""Export a graph and its activation ranges as a full-int8 .tflite model, with TensorFlow's converter."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from spudsort.inference.manifest import InputSpec
from spudsort_tools.graph.executor import ActivationRanges, run_node
from spudsort_tools.graph.operations import INPUT_NAME, Graph, GraphNode
from spudsort_tools.networks.detector_config import DEFAULT_INPUT_SPEC
from spudsort_tools.networks.mobilenet import Tensor


def export_tflite(graph: Graph, ranges: ActivationRanges, input_spec: InputSpec = DEFAULT_INPUT_SPEC) -> bytes:
    """Return the flatbuffer of `graph`. Its input height and width are dynamic, so that one file fits every belt."""
    input_range = (-input_spec.offset / input_spec.divisor, (255 - input_spec.offset) / input_spec.divisor)

    def run_graph(images: Tensor) -> list[Tensor]:
        tensors = {INPUT_NAME: tf.quantization.fake_quant_with_min_max_args(images, *input_range)}
        for node in graph.nodes:
            output = _run_node_for_export(node, [tensors[name] for name in node.inputs])
            tensors[node.name] = tf.quantization.fake_quant_with_min_max_args(output, *ranges[node.name])
        return [tensors[name] for name in graph.outputs]

    traced_function = tf.function(run_graph, autograph=False).get_concrete_function(tf.TensorSpec((1, None, None, 3)))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([traced_function], tf.Module())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    return converter.convert()


def _run_node_for_export(node: GraphNode, inputs: Sequence[Tensor]) -> Tensor:
    # A resize needs a static image size, and a repeat converts to TILE, which splits the XNNPACK partition.
    if node.operation == "upsample":
        return tf.nn.depth_to_space(tf.concat([inputs[0]] * 4, axis=-1), 2)
    if not node.weights:
        return run_node(node, inputs, ())
    # The converter corrupts a bias whose values are all equal: it quantizes them all with the first channel's scale.
    kernel, bias = node.weights
    perturbed_bias = np.append(np.nextafter(bias[:1], np.float32(np.inf)), bias[1:])
    return run_node(node, inputs, (kernel, perturbed_bias))
