"""Initialize a detector from an earlier run, from ImageNet weights or randomly."""

from dataclasses import dataclass
from pathlib import Path

import keras
from pydantic import JsonValue

from spudsort.arrays import Array
from spudsort.errors import InputError
from spudsort_tools.networks import mobilenet, weights, yolo
from spudsort_tools.networks.detector_config import DetectorConfig, normalize_pixels
from spudsort_tools.networks.enums import Architecture
from spudsort_tools.networks.weight_transfer import calibrate_batch_norm, transfer_weights
from spudsort_tools.training.run_config import is_imagenet_weights, read_run_record

BACKBONE_PREFIXES = (*mobilenet.LAYER_PREFIXES, "dark")


@dataclass(frozen=True, slots=True)
class InitializedNetwork:
    network: keras.Model
    provenance: JsonValue  # the source of the weights, stored as `start` in the run record
    has_pretrained_backbone: bool  # False if the backbone is random or was copied from one of another width


def load_trained_network(weights_path: Path) -> keras.Model:
    """Build the network that the run record next to `weights_path` describes, and load its weights."""
    network = yolo.build_detector(read_run_record(weights_path).detector_config)
    weights.load_weights(network, weights_path)
    return network


def initialize_network(config: DetectorConfig, weights_path: Path | None, images: Array) -> InitializedNetwork:
    """Build the network for `config`, and initialize it from `weights_path`.

    `weights_path` is an .npz file from `train` or timm's .safetensors file. If it is None, MobileNet downloads its
    ImageNet weights and other architectures stay random. Without a pretrained backbone, batch norm is calibrated on
    the BGR `images`.
    """
    network = yolo.build_detector(config)
    has_pretrained_backbone = False
    provenance: JsonValue = "random weights"
    if weights_path and not is_imagenet_weights(weights_path):
        source_record = read_run_record(weights_path)
        source_config = source_record.detector_config
        prefixes: tuple[str, ...] = ("head",) if config.has_compatible_heads(source_config) else ()
        if source_config.architecture is config.architecture:
            prefixes += ("neck", *BACKBONE_PREFIXES)
            has_pretrained_backbone = source_config.width == config.width
        else:
            prefixes += tuple(f"neck{stride}_{suffix}" for stride in (8, 16, 32) for suffix in ("a", "b", "route"))
        transfer_weights(network, load_trained_network(weights_path), prefixes)
        provenance = {"network": source_config.architecture.value} | source_record.training
    elif config.architecture is Architecture.MOBILENET:
        source_network = network if config.width == 1 else yolo.build_detector(DetectorConfig())
        mobilenet.load_imagenet_weights(source_network, weights_path or download_imagenet_weights())
        transfer_weights(network, source_network, BACKBONE_PREFIXES)
        provenance = weights_path.name if weights_path else mobilenet.IMAGENET_REPOSITORY
        has_pretrained_backbone = config.width == 1
    elif weights_path:
        raise InputError(
            f"{weights_path}: ImageNet weights require --network {Architecture.MOBILENET.value}. Omit --start."
        )
    if not has_pretrained_backbone:
        calibrate_batch_norm(network, normalize_pixels(images))
    return InitializedNetwork(network, provenance, has_pretrained_backbone)


def download_imagenet_weights() -> Path:
    """Return the path of timm's MobileNetV3 weights in the Hugging Face cache, downloading them if necessary."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(mobilenet.IMAGENET_REPOSITORY, "model.safetensors"))
    except OSError as error:
        raise InputError(
            f"{mobilenet.IMAGENET_REPOSITORY}: cannot be downloaded from huggingface.co. Pass weights with --start."
        ) from error
