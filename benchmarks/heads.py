"""Measure a detector's recall by tuber size with each of its heads removed, at the sorter's detection scale.

python benchmarks/heads.py TEST_CUTOUTS [MODEL]
"""

import json
import sys
from pathlib import Path

import cv2
import numpy as np

from spudsort.inference.boxes import compute_iou
from spudsort.inference.detector import DEFAULT_MIN_SCORE
from spudsort.inference.litert import LiteRtNetwork
from spudsort.inference.model_files import read_model_bundle
from spudsort.inference.yolo_decoder import decode_heads
from spudsort.sorting.sorter import LOCALIZATION_SCALE
from spudsort_tools.training.data import SYNTHETIC_TEST_SIZE_PX, load_synthetic_test_set

SCENE_COUNT = 300
LENGTH_BIN_EDGES_MM = (25, 40, 70, 120, 180)
MIN_MATCH_IOU = 0.5


def main(cutout_directory: Path, model_directory: Path | None = None) -> None:
    bundle = read_model_bundle(model_directory)
    spec = bundle.spec
    heads = spec.decoding.heads
    input_size_px = 32 * round(SYNTHETIC_TEST_SIZE_PX * LOCALIZATION_SCALE / 32)
    input_shape = (input_size_px, input_size_px)
    network = LiteRtNetwork(bundle.flatbuffer, spec.input, input_shape, spec.compute_head_shapes(input_shape), 1)
    head_subsets = {"all": list(range(len(heads)))}
    for removed_index, head in enumerate(heads):
        head_subsets[f"without stride {head.stride_px}"] = [i for i in range(len(heads)) if i != removed_index]

    lengths_mm: list[float] = []
    matches_by_subset: dict[str, list[bool]] = {name: [] for name in head_subsets}
    for scene in load_synthetic_test_set(cutout_directory, SCENE_COUNT, SYNTHETIC_TEST_SIZE_PX, 0).iter_samples():
        true_boxes = scene.ground_truth.boxes[~scene.ground_truth.ignored]
        head_outputs = network.run_inference(cv2.resize(scene.image, input_shape))
        lengths_mm += (true_boxes[:, 2:] - true_boxes[:, :2]).max(axis=1).tolist()
        for name, head_indices in head_subsets.items():
            decoding = spec.decoding.model_copy(update={"heads": [heads[i] for i in head_indices]})
            detections = decode_heads([head_outputs[i] for i in head_indices], decoding, DEFAULT_MIN_SCORE)
            ious = compute_iou(true_boxes, detections.boxes * SYNTHETIC_TEST_SIZE_PX / input_size_px)
            matches_by_subset[name] += (ious.max(axis=1, initial=0) > MIN_MATCH_IOU).tolist()

    tuber_counts = np.histogram(lengths_mm, LENGTH_BIN_EDGES_MM)[0]
    print(json.dumps({"box_mm": LENGTH_BIN_EDGES_MM, "tubers": tuber_counts.tolist()}))
    for name, matches in matches_by_subset.items():
        recalls = np.histogram(lengths_mm, LENGTH_BIN_EDGES_MM, weights=np.array(matches, float))[0] / tuber_counts
        print(json.dumps({"heads": name, "recall_pct": (100 * recalls).round(1).tolist()}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
