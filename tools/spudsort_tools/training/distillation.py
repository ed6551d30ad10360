"""Knowledge distillation from a trained detector, whose outputs and features carry more information than labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import keras
import numpy as np
from keras import layers, ops

from spudsort.arrays import Array
from spudsort_tools.graph.activation_ranges import calibrate_ranges
from spudsort_tools.graph.equalization import equalize_swishes
from spudsort_tools.graph.operations import convert_keras_model
from spudsort_tools.networks import yolo
from spudsort_tools.networks.detector_config import DEFAULT_INPUT_SPEC, normalize_pixels
from spudsort_tools.networks.mobilenet import Tensor

ADAPTER_GAIN = 0.1  # an adapter is initialized randomly, so its early gradients must be small


class Teacher:
    """Computes the heads of `network`, followed by the features `hint_names`. `batches` are BGR calibration images.

    On TensorFlow, `precompute_outputs` runs an int8 copy before each step. On other backends, `in_graph_model` runs
    inside the step.
    """

    def __init__(self, network: keras.Model, hint_names: Sequence[str], batches: Sequence[Array]) -> None:
        head_count = len(network.outputs)
        model = yolo.add_hint_outputs(network, hint_names)
        model.trainable = False
        feature_maps = model.predict_on_batch(normalize_pixels(batches[0]))[head_count:] if hint_names else []
        self.feature_moments = [(features.mean((0, 1, 2)), features.var((0, 1, 2))) for features in feature_maps]
        use_int8 = keras.backend.backend() == "tensorflow"
        self.precompute_outputs = _make_int8_predictor(model, head_count, batches) if use_int8 else lambda _: ()
        self.in_graph_model = None if use_int8 else model


def _make_int8_predictor(
    model: keras.Model, head_count: int, batches: Sequence[Array]
) -> Callable[[Array], Sequence[Array]]:
    """Return a function that runs `model` in int8: four times as fast on a CPU, but requires TensorFlow's converter."""
    from ai_edge_litert.interpreter import Interpreter

    from spudsort_tools.graph.tflite_export import export_tflite

    graph = equalize_swishes(convert_keras_model(model), normalize_pixels(batches[0]))
    ranges = calibrate_ranges(replace(graph, outputs=graph.outputs[:head_count]), map(normalize_pixels, batches))
    signature_runner = Interpreter(model_content=export_tflite(graph, ranges)).get_signature_runner()
    (input_name,) = signature_runner.get_input_details()

    def predict_batch(pixels: Array) -> list[Array]:
        int8_images = (pixels.astype(np.int16) - DEFAULT_INPUT_SPEC.offset).astype(np.int8)
        results = [signature_runner(**{input_name: image[None]}) for image in int8_images]
        outputs = []
        for name, details in sorted(signature_runner.get_output_details().items()):
            scale, zero_point = details["quantization"]
            codes = np.concatenate([result[name] for result in results])
            outputs.append((codes.astype(np.float32) - zero_point) * scale)
        return outputs

    return predict_batch


class HintLoss(keras.Layer):
    """The normalized squared error between `student_features` and the same features of `teacher`.

    Where the channel counts differ, a trainable linear adapter maps the student's channels to the teacher's.
    """

    def __init__(self, teacher: Teacher, student_features: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._moments = tuple((mean, np.sqrt(variance + variance.mean())) for mean, variance in teacher.feature_moments)
        self.adapters = {}
        for index, (tensor, (mean, _)) in enumerate(zip(student_features.values(), self._moments, strict=True)):
            if tensor.shape[-1] != len(mean):
                adapter = layers.Dense(len(mean), name=f"neck_hint{index}")
                self.adapters[str(index)] = adapter
                adapter.build(tensor.shape)
        self.built = True

    def call(self, teacher_features: Sequence[Tensor], student_features: Sequence[Tensor]) -> Tensor:
        errors = []
        hints = zip(teacher_features, student_features, self._moments, strict=True)
        for index, (teacher_tensor, student_tensor, (mean, std)) in enumerate(hints):
            features = ops.cast(student_tensor, "float32")
            if str(index) in self.adapters:
                features = self.adapters[str(index)](features) * (ADAPTER_GAIN * std) + mean
            errors.append(ops.mean(ops.square((features - teacher_tensor) / std)))
        return sum(errors)
