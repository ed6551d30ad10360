"""Quantize kernels to int8 with GPTQ (Frantar et al., 2022), so that rounding errors cancel on real images.

Adjacent pixels and similar channels are correlated, so each weight can compensate for the errors of the weights rounded
before it. The bias then corrects the remaining mean error.
"""

from dataclasses import replace

import numpy as np
from keras import ops
from numpy.lib.stride_tricks import sliding_window_view
from numpy.random import Generator

from spudsort.arrays import Array
from spudsort_tools.graph.executor import run_float_graph
from spudsort_tools.graph.operations import Graph, GraphNode

MAX_PATCH_COUNT = 4096  # input patches sampled per layer to estimate the covariance
MIN_PATCHES_PER_WEIGHT = 4  # with fewer, the covariance is unreliable and each weight is rounded to nearest
DAMPING_FRACTION = 0.01


def quantize_kernels(graph: Graph, images: Array) -> Graph:
    """Round every kernel to its int8 levels, calibrated on `images`. The converter then leaves the values unchanged."""
    tensors = run_float_graph(graph, images)
    rng = np.random.default_rng(0)
    nodes = (
        _quantize_node(node, _sample_patches(ops.convert_to_numpy(tensors[node.inputs[0]]), node, rng))
        if node.weights
        else node
        for node in graph.nodes
    )
    return replace(graph, nodes=tuple(nodes))


def _sample_patches(activations: Array, node: GraphNode, rng: Generator) -> Array:
    """Return kernel-sized patches from random positions, with the shape patches × rows × columns × channels."""
    kernel_shape = node.weights[0].shape[:2]
    padded_activations = np.pad(activations, ((0, 0), *((size // 2, size // 2) for size in kernel_shape), (0, 0)))
    patches = sliding_window_view(padded_activations, kernel_shape, axis=(1, 2)).transpose(0, 1, 2, 4, 5, 3)
    patch_count = int(np.prod(patches.shape[:3]))
    sampled_indices = rng.choice(patch_count, min(patch_count, MAX_PATCH_COUNT), replace=False)
    return patches[np.unravel_index(sampled_indices, patches.shape[:3])]


def _quantize_node(node: GraphNode, patches: Array) -> GraphNode:
    kernel, bias = node.weights
    group_count = kernel.shape[2] if node.operation == "depthwise" else 1
    float_kernel = kernel.reshape(-1, group_count, kernel.shape[3]).swapaxes(0, 1)  # groups × inputs × outputs
    inputs = patches.reshape(len(patches), -1, group_count).transpose(2, 0, 1)  # groups × patches × inputs
    input_mean = inputs.mean(axis=1, keepdims=True)
    has_enough_patches = len(patches) >= MIN_PATCHES_PER_WEIGHT * float_kernel.shape[1]
    error_feedback = _compute_error_feedback(inputs - input_mean) if has_enough_patches else None
    quantized_kernel = _round_sequentially(float_kernel, error_feedback)
    corrected_bias = bias + (input_mean @ (float_kernel - quantized_kernel)).ravel()
    return replace(node, weights=(quantized_kernel.swapaxes(0, 1).reshape(kernel.shape), corrected_bias))


def _compute_error_feedback(centred_inputs: Array) -> Array:
    """Return, at [group, i, j], the fraction of input j's rounding error that the later input i compensates."""
    input_count = centred_inputs.shape[2]
    hessian = (centred_inputs.swapaxes(1, 2) @ centred_inputs).astype(np.float64)
    damping = DAMPING_FRACTION * np.trace(hessian, axis1=1, axis2=2)[:, None, None] / input_count + 1e-9
    hessian += np.eye(input_count) * damping
    cholesky_factor = np.linalg.cholesky(np.linalg.inv(hessian))
    return (cholesky_factor / np.diagonal(cholesky_factor, axis1=1, axis2=2)[:, None]).astype(np.float32)


def _round_sequentially(float_kernel: Array, error_feedback: Array | None) -> Array:
    max_magnitudes = np.abs(float_kernel).max(axis=1, keepdims=True)
    step_sizes = max_magnitudes / 127 + 1e-12
    codes = float_kernel / step_sizes
    if error_feedback is None:
        return codes.round() * step_sizes
    errors = np.zeros_like(codes)
    defines_scale = np.abs(float_kernel) == max_magnitudes
    for i in range(codes.shape[1]):
        target_codes = codes[:, i] - (error_feedback[:, i, None, :i] @ errors[:, :i])[:, 0]
        codes[:, i] = np.where(defines_scale[:, i], codes[:, i], target_codes).round().clip(-127, 127)
        errors[:, i] = target_codes - codes[:, i]
    return codes * step_sizes
