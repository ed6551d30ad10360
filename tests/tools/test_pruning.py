import keras
import numpy as np
import pytest
from keras import layers

from spudsort_tools.networks import mobilenet
from spudsort_tools.pruning import channel_removal
from spudsort_tools.pruning.channel_groups import CostModel, find_channel_groups


def build_single_block_network(expanded_channels):
    """Build a stem, one MobileNet block with a shortcut and squeeze-and-excite, and a head for one anchor."""
    image = keras.Input((None, None, 3))
    x = layers.Conv2D(8, 3, 2, "same", name="stem")(image)
    block = mobilenet.BlockSpec(
        kernel_size=3, expanded_channels=expanded_channels, output_channels=8, stride=1, squeeze_channels=4
    )
    x = mobilenet._apply_inverted_residual(x, block, "hard_silu", "block")
    return keras.Model(image, [layers.Conv2D(7, 1, name="head")(x)])


def test_cost_model_counts_per_pixel_and_predicts_the_pruned_cost():
    network = build_single_block_network(32)
    cost_model = CostModel(network)
    group, _ = find_channel_groups(network)
    assert [producer.name for producer in group.producers] == ["block_conv_pw", "block_se_conv_expand"]
    assert cost_model.multiply_adds == (27 * 8 + (8 + 9 + 8) * 32 + 8 * 7) / 4
    expected_cost = CostModel(build_single_block_network(16)).estimate_cost({})
    assert cost_model.estimate_cost({group: 16}) == pytest.approx(expected_cost)


def test_duplicate_channels_are_removed_first_without_changing_the_output():
    keras.utils.set_random_seed(0)
    network = build_single_block_network(32)
    batches = np.random.default_rng(0).normal(1, 2, (4, 8, 16, 16, 3)).astype(np.float32)
    group = find_channel_groups(network)[0]
    original_weights = {layer.name: layer.get_weights() for layer in network.layers}
    duplicated_weights = channel_removal.slice_weights(original_weights, {group: np.arange(32) // 2})
    for layer in (*group.producers, *group.channelwise_layers):
        layer.set_weights(duplicated_weights[layer.name])

    statistics = channel_removal.collect_statistics(network, [group], batches, values_per_anchor=7)
    retained_channels = {group: np.sort(channel_removal.rank_channels(group, statistics)[0][:16])}
    assert (retained_channels[group] // 2).tolist() == list(range(16))
    pruned_network = build_single_block_network(16)
    refitted_weights = channel_removal.refit_consumers(network, retained_channels, statistics)
    pruned_weights = channel_removal.slice_weights(refitted_weights, retained_channels)
    for layer in (layer for layer in pruned_network.layers if layer.weights):
        layer.set_weights(pruned_weights[layer.name])
    assert np.ravel(pruned_network(batches[0])) == pytest.approx(np.ravel(network(batches[0])), abs=0.01)
