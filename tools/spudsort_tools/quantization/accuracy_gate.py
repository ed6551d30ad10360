"""Check an int8 network's accuracy against the float network, and rank the layers by quantization error."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from spudsort.arrays import Array

if TYPE_CHECKING:
    from spudsort_tools.graph.executor import ActivationRanges
    from spudsort_tools.graph.operations import Graph


@dataclass(frozen=True, slots=True)
class AccuracyLimits:
    """The largest accuracy loss from float to int8 that the gate accepts."""

    max_mean_ap_drop: float = 1.0  # in AP points
    max_class_ap_drop: float = 3.0  # in AP points
    max_changed_pct: float = 2.0  # percentage of keep-or-eject decisions

    def to_dict(self) -> dict[str, float]:
        """Return the limits under the keys that manifest.json stores."""
        return {
            "mean_drop": self.max_mean_ap_drop,
            "class_drop": self.max_class_ap_drop,
            "changed_pct": self.max_changed_pct,
        }


@dataclass(frozen=True, slots=True)
class LayerError:
    """One layer's contribution to the quantization error of the network's outputs."""

    layer_name: str
    error_pct: float  # percentage of the outputs' total squared error
    clipping_pct: float  # percentage of this layer's error that is caused by clipping

    def __str__(self) -> str:
        cause = "clipping (range too narrow)" if self.clipping_pct > 50 else "rounding (quantization step too large)"
        return f"{self.layer_name}: {self.error_pct:.0f}% of the error, mainly from {cause}"


def find_limit_violations(
    float_ap: Mapping[str, float], int8_ap: Mapping[str, float], changed_pct: float, limits: AccuracyLimits
) -> list[str]:
    """Return one message per exceeded limit. A class that is missing from `int8_ap` has an AP of 0."""
    ap_drops = {class_name: round(ap - int8_ap.get(class_name, 0), 6) for class_name, ap in float_ap.items()}
    mean_drop = round(fmean(ap_drops.values()), 6)
    violations = []
    if not mean_drop <= limits.max_mean_ap_drop:
        violations.append(f"mean AP falls by {mean_drop:.2f} points (--mean-drop is {limits.max_mean_ap_drop:g})")
    violations += [
        f"AP of {class_name} falls by {ap_drop:.2f} points (--class-drop is {limits.max_class_ap_drop:g})"
        for class_name, ap_drop in ap_drops.items()
        if not ap_drop <= limits.max_class_ap_drop
    ]
    if not changed_pct <= limits.max_changed_pct:
        violations.append(f"{changed_pct:.2f}% of decisions change (--changed-pct is {limits.max_changed_pct:g})")
    return violations


def rank_layer_errors(
    graph: "Graph", ranges: "ActivationRanges", images: Array, *, layer_count: int = 5
) -> list[LayerError]:
    """Return the `layer_count` layers whose rounding and clipping change the outputs most, largest error first.

    Each layer receives float inputs computed from `images`, so that it is not charged with earlier layers' errors. Its
    error is weighted by the gradient of the outputs, because a low-magnitude channel can matter more than a large one.
    """
    import tensorflow as tf

    from spudsort_tools.graph.executor import fake_quantize_kernel, run_float_graph, run_node

    rng = np.random.default_rng(0)
    input_tensor = tf.constant(images)
    with tf.GradientTape() as tape:
        tape.watch(input_tensor)
        tensors = run_float_graph(graph, input_tensor)
        random_projection = sum(
            tf.reduce_sum(tensors[name] * rng.choice([-1.0, 1.0], tensors[name].shape)) for name in graph.outputs
        )
    gradients = tape.gradient(random_projection, tensors, unconnected_gradients="zero")
    squared_errors = {}
    for node in graph.nodes:
        float_output = np.asarray(tensors[node.name])
        gradient = np.asarray(gradients[node.name])
        range_min, range_max = ranges[node.name]
        weights = (fake_quantize_kernel(node, node.weights[0]), node.weights[1]) if node.weights else ()
        output = np.clip(run_node(node, [tensors[name] for name in node.inputs], weights), node.clip_min, node.clip_max)
        if node.name in graph.outputs:  # output logits are clipped deliberately, where the sigmoid has saturated
            float_output = float_output.clip(range_min, range_max)
        step_size = (range_max - range_min) / 255
        quantization_error = np.round(output.clip(range_min, range_max) / step_size) * step_size - float_output
        clipping_error = float_output.clip(range_min, range_max) - float_output
        squared_errors[node.name] = [
            float(np.sum((gradient * error) ** 2)) + 1e-20 for error in (quantization_error, clipping_error)
        ]
    total_error = sum(node_error for node_error, _ in squared_errors.values())
    layer_errors = [
        LayerError(name, 100 * node_error / total_error, min(100 * node_clipping_error / node_error, 100))
        for name, (node_error, node_clipping_error) in squared_errors.items()
    ]
    return sorted(layer_errors, key=lambda layer_error: -layer_error.error_pct)[:layer_count]
