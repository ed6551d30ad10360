import math
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from safetensors.numpy import save_file

from spudsort.inference.litert import QuantizedTensor
from spudsort.inference.yolo_decoder import decode_heads
from spudsort_tools.networks import anchors, losses, mobilenet, target_assignment, yolo
from spudsort_tools.networks.detector_config import DEFAULT_DECODING, DetectorConfig, build_head_specs, normalize_pixels
from spudsort_tools.networks.enums import Architecture, BoxLoss
from spudsort_tools.networks.weight_transfer import transfer_weights
from spudsort_tools.synthesis.scenes import Scene
from spudsort_tools.training.detector import prepare_mobilenet
from spudsort_tools.training.initialization import load_trained_network
from spudsort_tools.training.run_config import locate_weights

DEFAULT_ANCHORS_PX = [anchor for head in DEFAULT_DECODING.heads for anchor in head.anchors_px]
SCENE = Scene(np.zeros((128, 128, 3), np.uint8), np.float32([[10, 20, 70, 64], [80, 70, 108, 110]]), np.array([0, 4]))
VALUES_PER_ANCHOR = 12  # box, objectness and 7 classes
ASPECT_PENALTY = 4 / math.pi**2 * (math.atan(2) - math.pi / 4) ** 2  # the CIoU term for a 2:1 box against a square


@pytest.mark.parametrize(
    ("other_box", "expected_ciou"),
    [
        ((0, 0, 2, 2), 1),
        ((1, 0, 3, 2), 1 / 3 - 1 / 13),
        ((4, 0, 6, 2), -16 / 40),
        ((-1, 0, 3, 2), 0.5 - ASPECT_PENALTY**2 / (0.5 + ASPECT_PENALTY)),
    ],
)
def test_ciou_matches_the_published_formula(other_box, expected_ciou):
    ciou = losses.compute_ciou(tf.constant([0.0, 0, 2, 2]), tf.constant(other_box, tf.float32))
    assert float(ciou) == pytest.approx(expected_ciou, abs=1e-5)


@pytest.mark.parametrize(
    ("box_loss", "class_output", "head_count"), [(BoxLoss.CIOU, "softmax", 3), (BoxLoss.SQUARED, "logistic", 2)]
)
def test_heads_that_minimize_the_loss_decode_to_the_ground_truth(box_loss, class_output, head_count):
    head_specs = build_head_specs(DEFAULT_ANCHORS_PX, head_count)
    decoding = DEFAULT_DECODING.model_copy(update={"class_output": class_output, "heads": head_specs})
    heads = [
        tf.Variable(tf.zeros((1, *[128 // spec.stride_px] * 2, VALUES_PER_ANCHOR * len(spec.anchors_px))))
        for spec in decoding.heads
    ]
    targets = tf.constant(target_assignment.assign_targets(SCENE, decoding)[None])
    optimizer = tf.keras.optimizers.Adam(0.1)

    @tf.function
    def run_training_step():
        with tf.GradientTape() as tape:
            predictions = losses.flatten_heads(heads, VALUES_PER_ANCHOR)
            loss = losses.compute_detection_loss(targets, predictions, decoding, box_loss)
        optimizer.apply(tape.gradient(loss, heads), heads)

    for _ in range(300):
        run_training_step()
    detections = decode_heads([QuantizedTensor(head.numpy()[0]) for head in heads], decoding, 0.8)
    sorted_indices = np.argsort(detections.boxes[:, 0])
    assert detections.boxes[sorted_indices] == pytest.approx(SCENE.boxes, abs=1)
    assert detections.probabilities[sorted_indices] == pytest.approx(np.eye(7)[[0, 4]], abs=0.06)


def test_equal_logistic_scores_for_normal_and_defect_decode_to_equal_probabilities():
    head_specs = build_head_specs(DEFAULT_ANCHORS_PX[:1], 1)
    decoding = DEFAULT_DECODING.model_copy(update={"class_output": "logistic", "heads": head_specs})
    detections = decode_heads([QuantizedTensor(np.float32([[[0, 0, 0, 0, 5, 4, 4, -9]]]))], decoding, 0.5)
    assert detections.probabilities[0] == pytest.approx([0.5, 0.5, 0], abs=0.001)


def test_fitted_anchors_match_the_box_size_clusters():
    noise_factors = np.random.default_rng(0).normal(1, 0.02, (150, 2))
    sizes_px = np.repeat([[90, 30], [10, 12], [40, 40]], 50, axis=0) * noise_factors
    anchors_px, mean_iou = anchors.fit_anchors(sizes_px, anchor_count=3, seed=0)
    assert anchors_px == pytest.approx(np.array([[10, 12], [40, 40], [90, 30]]), rel=0.02)
    assert mean_iou > 0.95 > anchors.fit_anchors(sizes_px, anchor_count=2, seed=0)[1]
    assert anchors.fit_anchors(np.full((2, 2), 20), anchor_count=9, seed=0)[0].tolist() == [[20, 20]] * 9


def test_yolo_dense_concatenates_in_the_late_stages_where_yolov3_adds():
    def list_backbone_merge_types(architecture):
        network = yolo.build_detector(DetectorConfig(architecture=architecture, width=0.05, depth=0.25))
        merge_layers = [layer for layer in network.layers if layer.name.endswith(("_add", "_join"))]
        return [layer.name.rpartition("_")[2] for layer in merge_layers[:-2]]

    assert list_backbone_merge_types(Architecture.YOLOV3) == ["add"] * 8
    assert list_backbone_merge_types(Architecture.YOLO_DENSE) == ["add"] * 3 + ["join"] * 5


def test_weight_transfer_to_a_narrower_network_retains_the_most_important_channels():
    decoding = DEFAULT_DECODING.model_copy(update={"heads": build_head_specs(DEFAULT_ANCHORS_PX, 2)})
    wide_network, narrow_network = (
        yolo.build_detector(DetectorConfig(width=width, depth=0.1, decoding=decoding)) for width in (0.25, 0.12)
    )
    gamma = wide_network.get_layer("blocks_3_0_bn2").gamma
    gamma.assign(np.where(np.arange(64) % 2, 1, 0))
    transfer_weights(narrow_network, wide_network, ("blocks",))
    transferred_weights, source_weights = (
        network.get_layer("blocks_3_0_conv_dw").get_weights()[0][0, 0, :, 0]
        for network in (narrow_network, wide_network)
    )
    assert sorted(transferred_weights) == sorted(source_weights[1::2])


def test_imagenet_weights_load_by_name_and_the_stem_is_converted_to_the_default_input(tmp_path):
    rng = np.random.default_rng(0)
    image = tf.keras.Input((8, 8, 3))
    network = tf.keras.Model(image, mobilenet.build_stages(image, 1))
    shapes = {"conv_stem": (16, 3, 3, 3), "blocks.0.0.conv_dw": (16, 1, 3, 3), "blocks.0.0.conv_pw": (16, 16, 1, 1)}
    timm_weights = {f"{name}.weight": rng.normal(size=shape) for name, shape in shapes.items()}
    for batch_norm_name in ("bn1", "blocks.0.0.bn1", "blocks.0.0.bn2"):
        for suffix in ("weight", "bias", "running_mean", "running_var"):
            timm_weights[f"{batch_norm_name}.{suffix}"] = np.ones(16)
    save_file(timm_weights, tmp_path / "timm.safetensors")
    mobilenet.load_imagenet_weights(network, tmp_path / "timm.safetensors")

    bgr_pixels = rng.integers(256, size=(1, 8, 8, 3))
    imagenet_patch = (bgr_pixels[0, :3, :3, ::-1] - mobilenet.IMAGENET_MEAN_RGB) / mobilenet.IMAGENET_STD_RGB
    expected_output = np.einsum("ocyx,yxc->o", timm_weights["conv_stem.weight"], imagenet_patch)
    stem_output = network.get_layer("bn1")(network.get_layer("conv_stem")(normalize_pixels(bgr_pixels)))
    assert stem_output[0, 0, 0].numpy() == pytest.approx(expected_output, abs=1e-3)


def test_fusing_frozen_batch_norm_preserves_outputs_and_gradients():
    network = load_trained_network(locate_weights(Path("mobilenetv3-slim")))
    fused_network, _ = prepare_mobilenet(network, pretrained=True, freeze_early=True)
    assert len(fused_network.layers) < len(network.layers) - 40
    images = np.random.default_rng(0).normal(0, 0.5, (2, 64, 64, 3)).astype("f4")
    tensors_by_model = []
    for model in (network, fused_network):
        with tf.GradientTape() as tape:
            outputs = model(images, training=True)
            loss = sum(tf.reduce_mean(output**2) for output in outputs)
        tensors_by_model.append([*outputs, *tape.gradient(loss, network.trainable_variables)])
    for expected, actual in zip(*tensors_by_model, strict=True):
        assert np.linalg.norm(actual - expected) <= 0.02 * np.linalg.norm(expected) + 1e-4
