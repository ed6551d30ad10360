"""Prune a detector to a cost budget, removing the channels with the lowest saliency per unit of cost."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort_tools.evaluation.float_inference import evaluate_in_float
from spudsort_tools.networks import weights, yolo
from spudsort_tools.networks.detector_config import normalize_pixels
from spudsort_tools.pruning import channel_removal
from spudsort_tools.pruning.channel_groups import ChannelGroup, CostModel, find_channel_groups
from spudsort_tools.training.data import TrainingData
from spudsort_tools.training.initialization import load_trained_network
from spudsort_tools.training.run_config import WEIGHTS_FILE, RunRecord, read_run_record

CHANNEL_BLOCK_SIZE = 8  # channels are removed in multiples of the SIMD width


def prune_detector(
    weights_path: Path,
    cost_fraction: float,
    batches: Iterable[Array],
    training_data: TrainingData,
    output_directory: Path,
) -> dict[str, Any]:
    """Prune the detector at `weights_path` to `cost_fraction` of its cost, and write the run to `output_directory`.

    Channels are ranked on `batches` of BGR images. Return the metrics and channel counts before and after pruning;
    mAP50 is measured on the validation set of `training_data`.
    """
    source_record = read_run_record(weights_path)
    source_config = source_record.detector_config
    network = load_trained_network(weights_path)
    validation_samples = training_data.load_validation_samples()
    cost_model = CostModel(network)
    groups = [
        group
        for group in find_channel_groups(network)
        if cost_model.estimate_channel_cost(group) and group.channel_count > CHANNEL_BLOCK_SIZE
    ]
    values_per_anchor = 5 + len(source_config.classes)
    statistics = channel_removal.collect_statistics(network, groups, map(normalize_pixels, batches), values_per_anchor)
    rankings = {group: channel_removal.rank_channels(group, statistics) for group in groups}
    retained_channels = select_channels(rankings, cost_model, cost_fraction)
    channel_counts = {
        producer.name: len(channels) for group, channels in retained_channels.items() for producer in group.producers
    }
    pruned_config = source_config.model_copy(update={"channels": source_config.channels | channel_counts})
    pruned_network = yolo.build_detector(pruned_config)
    refitted_weights = channel_removal.refit_consumers(network, retained_channels, statistics)
    pruned_weights = channel_removal.slice_weights(refitted_weights, retained_channels)
    for layer in pruned_network.layers:
        if layer.weights:
            layer.set_weights(pruned_weights[layer.name])

    def compute_metrics(model: keras.Model, costs: CostModel) -> dict[str, float]:
        return {
            "parameters": model.count_params(),
            "multiply_adds_per_pixel": round(costs.multiply_adds),
            "bytes_per_pixel": round(costs.activation_count, 1),
            "map50": round(evaluate_in_float(model, pruned_config, validation_samples).map50, 2),
        }

    metrics: dict[str, Any] = {
        "work": cost_fraction,
        "before": compute_metrics(network, cost_model),
        "after": compute_metrics(pruned_network, CostModel(pruned_network)),
    }
    training_metadata = training_data.metadata | {"pruned": metrics, "start": source_record.training}
    RunRecord(detector_config=pruned_config, training=training_metadata).write_json(output_directory / WEIGHTS_FILE)
    weights.save_weights(pruned_network, output_directory / WEIGHTS_FILE)
    counts_by_group = {
        group.name: [group.channel_count, len(channels)] for group, channels in retained_channels.items()
    }
    return metrics | {"channels": counts_by_group}


def select_channels(
    rankings: Mapping[ChannelGroup, tuple[Array, Array]], cost_model: CostModel, cost_fraction: float
) -> dict[ChannelGroup, Array]:
    """Return the channel indices to retain in each group. `rankings` holds the results of `rank_channels`.

    The channel block with the lowest saliency per unit of cost is removed until at most `cost_fraction` remains.
    """
    channel_counts = {group: group.channel_count for group in rankings}
    saliencies_per_cost = {
        group: saliencies / cost_model.estimate_channel_cost(group) for group, (_, saliencies) in rankings.items()
    }

    def score_next_block(group: ChannelGroup) -> float:
        return saliencies_per_cost[group][channel_counts[group] - CHANNEL_BLOCK_SIZE : channel_counts[group]].sum()

    original_cost = cost_model.estimate_cost({})
    while (remaining_fraction := cost_model.estimate_cost(channel_counts) / original_cost) > cost_fraction:
        prunable_groups = [group for group in channel_counts if channel_counts[group] >= 2 * CHANNEL_BLOCK_SIZE]
        if not prunable_groups:
            raise InputError(
                f"--work is {cost_fraction:g}, but pruning cannot reduce this network below {remaining_fraction:.2f} "
                "of its cost. Increase --work."
            )
        channel_counts[min(prunable_groups, key=score_next_block)] -= CHANNEL_BLOCK_SIZE
    return {group: np.sort(rankings[group][0][:channel_count]) for group, channel_count in channel_counts.items()}
