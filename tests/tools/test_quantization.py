import json
import math
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from spudsort.errors import InputError
from spudsort.inference.detector import LiteRtDetector
from spudsort.inference.litert import LiteRtNetwork
from spudsort.inference.model_files import ModelBundle, read_model_bundle
from spudsort_tools.graph import activation_ranges, equalization, executor, gptq
from spudsort_tools.graph.operations import INPUT_NAME, Graph, GraphNode, convert_keras_model
from spudsort_tools.graph.tflite_export import export_tflite
from spudsort_tools.networks.detector_config import DEFAULT_INPUT_SPEC, normalize_pixels
from spudsort_tools.quantization import accuracy_gate, external_model
from spudsort_tools.quantization.model_source import resolve_model_source
from spudsort_tools.training.initialization import load_trained_network
from spudsort_tools.training.run_config import locate_weights

DESCRIPTION_YAML = "classes: [good, rot]\nsize: 96\nheads:\n  - {stride_px: 16, anchors_px: [[16, 16]]}\n"


def write_square_detector(directory, blue_gain, suffix=".keras"):
    """Write an external model that detects the red and green squares. Return its path and the --describe option.

    The head ignores the blue channel, but that channel is scaled by `blue_gain` and shares an int8 tensor with red and
    green. An empty `suffix` writes a SavedModel.
    """
    image = keras.Input((96, 96, 3))
    colour_layer = layers.Conv2D(3, 16, 16, activation="relu", name="colours")
    head_layer = layers.Conv2D(7, 1, name="head")
    model = keras.Model(image, head_layer(colour_layer(image)))
    colour_layer.set_weights([np.tile(np.diag([1, 1, blue_gain]) / 256, (16, 16, 1, 1)), np.zeros(3)])
    red_weights = [0, 0, 0, 0, 12, 0, 12]
    green_weights = [0, 0, 0, 0, 12, 12, 0]
    head_layer.set_weights([np.array([[[red_weights, green_weights, [0] * 7]]]), np.array([0, 0, 0, 0, -5, -5, -5])])
    model_path = directory / f"detector{suffix}"
    if suffix:
        model.save(model_path)
    else:
        model.export(model_path, verbose=False)
    (directory / "detector.yaml").write_text(DESCRIPTION_YAML)
    return model_path, ["--describe", directory / "detector.yaml"]


@pytest.fixture(scope="module")
def quantized_model_directory(run_tools, squares_dataset, tmp_path_factory):
    directory = tmp_path_factory.mktemp("quantized")
    model_path, describe_option = write_square_detector(directory, blue_gain=1, suffix="")
    options = [*describe_option, "--keep", "Good", "--minutes", 0.002, "--out", directory / "model"]
    result = run_tools("quantize", model_path, squares_dataset, *options)
    assert result.exit_code == 0, result.output
    assert "leaves no operator" in result.output
    return directory / "model"


def test_external_saved_model_is_quantized_and_runs_in_the_sorter(quantized_model_directory):
    bundle = read_model_bundle(quantized_model_directory)
    assert (bundle.spec.classes, bundle.inspector) == (("normal", "rot"), None)
    assert bundle.spec.input.px_per_mm == pytest.approx(16 / 72, abs=0.001)
    assert (bundle.spec.accuracy["int8"]["map50"], bundle.spec.accuracy["changed_pct"]) == (100, 0)
    image = np.zeros((64, 160, 3), np.uint8)
    image[16:32, 128:144, 2] = 200
    detections = LiteRtDetector(bundle).detect_objects(image)
    assert detections.boxes == pytest.approx(np.array([[128, 16, 144, 32]]), abs=0.5)
    assert detections.probabilities.argmax() == 1


def test_gate_rejects_an_inaccurate_int8_model_and_reports_the_layer(run_tools, squares_dataset, tmp_path):
    model_path, describe_option = write_square_detector(tmp_path, blue_gain=3000)
    options = [*describe_option, "--keep", "good", "--minutes", 0, "--out", tmp_path / "model"]
    result = run_tools("quantize", model_path, squares_dataset, *options)
    assert result.exit_code == 2
    assert "mean AP falls by 100.00 points" in result.output
    assert "decisions change" in result.output
    assert "colours" in result.output.partition("largest quantization error:\n")[2].splitlines()[0]
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("description_yaml", "keep_option", "expected_message"),
    [
        (DESCRIPTION_YAML, [], "Select the class to keep with --keep"),
        (DESCRIPTION_YAML.replace("rot", "scab"), ["--keep", "good"], "but the model has good, scab"),
        (DESCRIPTION_YAML.replace("rot", "rot, scab"), ["--keep", "good"], "has the output shapes"),
        (DESCRIPTION_YAML + "channels: bgr\ndivisor: 9999", ["--keep", "good"], "the float model's mAP50 is 0"),
        (DESCRIPTION_YAML + "sizes: 3", [], "detector.yaml, line 5"),
    ],
)
def test_incorrect_description_is_rejected(
    run_tools, squares_dataset, tmp_path, description_yaml, keep_option, expected_message
):
    model_path, describe_option = write_square_detector(tmp_path, blue_gain=1)
    (tmp_path / "detector.yaml").write_text(description_yaml)
    options = [*describe_option, *keep_option, "--minutes", 0, "--out", tmp_path / "model"]
    result = run_tools("quantize", model_path, squares_dataset, *options)
    assert result.exit_code == 2, result.output
    assert expected_message in result.output


def test_quantize_rejects_an_invalid_test_set_and_an_existing_output_directory(
    run_tools, make_cutouts, squares_dataset, quantized_model_directory, tmp_path
):
    cutout_directory = make_cutouts(1)
    command = ["quantize", "mobilenetv3-yolov3", "--cutouts", cutout_directory, "--test-cutouts", cutout_directory]
    assert "among the training cut-outs" in run_tools(*command, "--out", tmp_path / "model").output
    assert run_tools(*command, "--out", quantized_model_directory).output.startswith(f"{quantized_model_directory}: ")
    for path in [*squares_dataset.glob("1?.*"), squares_dataset / "classes.txt"]:
        (tmp_path / path.name).write_bytes(path.read_bytes())
    model_path, describe_option = write_square_detector(tmp_path, blue_gain=1)
    result = run_tools(
        "quantize", model_path, tmp_path, *describe_option, "--keep", "good", "--out", tmp_path / "model"
    )
    assert "too few" in result.output


def test_evaluate_compares_two_models_and_escapes_their_names(
    run_tools, squares_dataset, quantized_model_directory, tmp_path
):
    swapped_directory = tmp_path / "<b>swapped"
    swapped_directory.mkdir()
    (swapped_directory / "detector.tflite").write_bytes((quantized_model_directory / "detector.tflite").read_bytes())
    manifest = json.loads((quantized_model_directory / "manifest.json").read_text())
    manifest["detector"]["classes"].reverse()
    (swapped_directory / "manifest.json").write_text(json.dumps(manifest))
    options = ["--beside", swapped_directory, "--out", tmp_path / "report.html", "--split", "all"]
    command = ["evaluate", quantized_model_directory, squares_dataset, *options]
    correct_metrics, swapped_metrics = json.loads(run_tools(*command, "--json").stdout)["models"]
    assert (correct_metrics["map50_95"], correct_metrics["recall"], correct_metrics["mistakes"]) == (100, 100, [])
    assert (swapped_metrics["map50"], swapped_metrics["misnamed_pct"], swapped_metrics["missed_pct"]) == (0, 100, 0)
    report_html = (tmp_path / "report.html").read_text("utf-8")
    assert "<b>swapped" not in report_html
    assert "&lt;b&gt;swapped" in report_html
    assert report_html.count("data:image/jpeg") == 24
    assert "exists already" in run_tools(*command).output
    assert (
        "but the model has normal, protrusion"
        in run_tools("evaluate", "mobilenetv3-yolov3", squares_dataset, "--json").output
    )


def test_common_yolov3_layers_are_imported_into_one_xnnpack_partition_at_any_size(tmp_path):
    def apply_conv_block(x, stride=1):
        x = layers.ZeroPadding2D(((1, 0), (1, 0)))(x) if stride > 1 else x
        x = layers.Conv2D(8, 3, stride, "valid" if stride > 1 else "same", use_bias=False)(x)
        return layers.LeakyReLU(0.1)(layers.BatchNormalization(beta_initializer="random_normal")(x))

    keras.utils.set_random_seed(0)
    image = keras.Input((64, 64, 3))
    x = apply_conv_block(apply_conv_block(image, stride=2), stride=2)
    stride4_features = layers.Add()([x, layers.Activation("silu")(layers.DepthwiseConv2D(3, padding="same")(x))])
    stride8_features = layers.Activation("hard_silu")(apply_conv_block(layers.MaxPooling2D()(stride4_features)))
    x = layers.Concatenate()([layers.UpSampling2D()(stride8_features), stride4_features])
    merged_features = layers.ReLU(6)(layers.BatchNormalization()(x))
    stride8_head = layers.Reshape((8, 8, 1, 7))(layers.Conv2D(7, 1)(stride8_features))
    stride4_head = layers.Conv2D(7, 1)(merged_features)
    model_path = tmp_path / "yolo.keras"
    keras.Model(image, [stride8_head, stride4_head]).save(model_path)
    heads_yaml = "[{stride_px: 4, anchors_px: [[9, 9]]}, {stride_px: 8, anchors_px: [[20, 20]]}]"
    (tmp_path / "yolo.yaml").write_text(f"classes: [normal, rot]\nsize_scale: 0.25\nheads: {heads_yaml}")
    described_spec = resolve_model_source(model_path, tmp_path / "yolo.yaml").build_spec("normal", eject_above=0.5)
    float_detector = external_model.import_external_model(model_path, described_spec, image_size_px=416)

    spec = float_detector.spec
    pixels = np.random.default_rng(0).integers(256, size=(1, 96, 32, 3), dtype=np.uint8)
    images = normalize_pixels(pixels, spec.input)
    ranges = activation_ranges.calibrate_ranges(float_detector.graph, [images])
    flatbuffer = export_tflite(float_detector.graph, ranges, spec.input)
    int8_network = LiteRtNetwork(flatbuffer, spec.input, (96, 32), spec.compute_head_shapes((96, 32)), thread_count=1)
    assert int8_network.get_xnnpack_coverage() == (1, [])
    for int8_head, float_head in zip(
        int8_network.run_inference(pixels[0]), float_detector.network(images), strict=True
    ):
        assert dequantize_tensor(int8_head) == pytest.approx(float_head[0].numpy(), abs=0.07)


@pytest.mark.parametrize(
    ("int8_scores", "changed_pct", "expected_violation_count"),
    [((89, 79, 69, 59), 2, 0), ((88, 79, 69, 59), 0, 1), ((86.9, 80, 70, 60), 0, 1), ((90, 80, 70, 60), 2.1, 1)],
)
def test_each_gate_limit_is_checked_independently(int8_scores, changed_pct, expected_violation_count):
    float_ap, int8_ap = (dict(zip("abcd", scores, strict=True)) for scores in ((90, 80, 70, 60), int8_scores))
    violations = accuracy_gate.find_limit_violations(float_ap, int8_ap, changed_pct, accuracy_gate.AccuracyLimits())
    assert len(violations) == expected_violation_count


def test_equalized_graph_matches_the_keras_network():
    network = load_trained_network(locate_weights(Path("mobilenetv3-yolov3")))
    images = np.random.default_rng(0).normal(0, 0.5, (1, 96, 64, 3)).astype(np.float32)
    graph = equalization.equalize_swishes(convert_keras_model(network), images)
    graph_model = executor.FloatGraphModel(equalization.equalize_relus(graph, images))
    for expected, actual in zip(network(images), graph_model(images), strict=True):
        assert actual.numpy() == pytest.approx(expected.numpy(), abs=2e-3)


def dequantize_tensor(tensor):
    return (tensor.values.astype(float) - tensor.zero_point) * tensor.scale


def run_exported_graph(graph, pixels):
    """Export `graph`, calibrated on `pixels`, and return its dequantized LiteRT output for the first image."""
    (float_output,) = executor.FloatGraphModel(graph)(normalize_pixels(pixels[:1]))
    flatbuffer = export_tflite(graph, activation_ranges.calibrate_ranges(graph, [normalize_pixels(pixels)]))
    output_shapes = [tuple(float_output.shape)]
    network = LiteRtNetwork(flatbuffer, DEFAULT_INPUT_SPEC, pixels.shape[1:3], output_shapes, thread_count=1)
    (int8_output,) = network.run_inference(pixels[0])
    return dequantize_tensor(int8_output)


def test_swish_equalization_reduces_the_error_of_a_low_magnitude_channel():
    image = keras.Input((16, 16, 3))
    swish_conv = layers.Conv2D(2, 1, activation="hard_silu")
    depthwise_conv = layers.DepthwiseConv2D(1)
    model = keras.Model(image, layers.Conv2D(2, 1, kernel_initializer="ones")(depthwise_conv(swish_conv(image))))
    swish_conv.set_weights([np.array([[[[30, 0], [0, 0.1], [0, 0]]]]), np.zeros(2)])
    depthwise_conv.set_weights([np.array([[[[0.01], [60]]]]), np.zeros(2)])
    pixels = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    expected_output = model(normalize_pixels(pixels[:1]))[0].numpy()
    original_graph = convert_keras_model(model)
    equalized_graph = equalization.equalize_swishes(original_graph, normalize_pixels(pixels))
    original_error = np.std(run_exported_graph(original_graph, pixels) - expected_output)
    equalized_error = np.std(run_exported_graph(equalized_graph, pixels) - expected_output)
    assert equalized_error < original_error / 10


def test_uniform_bias_is_exported_unchanged():
    weights = np.array([1, 0.2, 0.05], "f4").reshape(1, 1, 3, 1), np.full(3, 2, "f4")
    node = GraphNode(name="output", operation="depthwise", inputs=(INPUT_NAME,), weights=weights)
    pixels = np.full((1, 8, 8, 3), DEFAULT_INPUT_SPEC.offset, np.uint8)
    assert run_exported_graph(Graph((node,), ("output",)), pixels) == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize(("operation", "kernel_shape"), [("conv", (3, 3, 4, 6)), ("depthwise", (5, 5, 4, 1))])
def test_gptq_kernels_are_on_int8_levels_and_reduce_the_error_on_smooth_images(operation, kernel_shape):
    rng = np.random.default_rng(0)
    images = (rng.normal(1, 1, (200, 1, 1, 4)) + rng.normal(0, 0.05, (200, 8, 8, 4))).astype("f4")
    kernel = rng.normal(size=kernel_shape).astype("f4")
    bias = np.zeros(kernel_shape[2 if operation == "depthwise" else 3], "f4")
    node = GraphNode(name="output", operation=operation, inputs=(INPUT_NAME,), weights=(kernel, bias))
    (gptq_node,) = gptq.quantize_kernels(Graph((node,), ("output",)), images).nodes
    gptq_kernel = gptq_node.weights[0]
    assert executor.fake_quantize_kernel(node, gptq_kernel).numpy() == pytest.approx(gptq_kernel, abs=1e-5)

    def measure_error(weights):
        return np.std(executor.run_node(node, [images], weights) - executor.run_node(node, [images], node.weights))

    assert measure_error(gptq_node.weights) < 0.8 * measure_error((executor.fake_quantize_kernel(node, kernel), bias))


def test_relu_is_applied_when_its_range_includes_negative_values():
    negating_weights = -np.ones((1, 1, 1, 1), "f4"), np.zeros(1, "f4")
    node = GraphNode(name="relu", operation="conv", inputs=(INPUT_NAME,), weights=negating_weights, clip_min=0)
    (output,) = executor.FakeQuantModel(Graph((node,), ("relu",)), {"relu": (-5, 5)})(np.ones((1, 2, 2, 1), "f4"))
    assert not output.numpy().any()


def test_calibrated_range_clips_an_outlier_and_represents_zero_exactly():
    values = np.r_[np.random.default_rng(0).normal(0, 1, 1_000_000), 40]
    range_min, range_max = activation_ranges.find_min_error_range(values, -math.inf)
    assert 3 < range_max < 20
    zero_point = -range_min / (range_max - range_min) * 255
    assert zero_point == pytest.approx(round(zero_point))


def test_float_tflite_model_is_rejected():
    traced_function = tf.function(lambda x: x * 2).get_concrete_function(tf.TensorSpec((1, 8)))
    flatbuffer = tf.lite.TFLiteConverter.from_concrete_functions([traced_function], tf.Module()).convert()
    with pytest.raises(InputError, match="its input is float32"):
        LiteRtDetector(ModelBundle(read_model_bundle().spec, flatbuffer, Path("float.tflite")))
