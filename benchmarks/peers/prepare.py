"""Train the peer model on Spudsort's synthetic scenes, and export it in each format.

    python benchmarks/peers/prepare.py CUTOUTS WORK [--minutes 36]

Training starts from random weights, as downloads are disabled. A step is skipped if its output exists in WORK.
"""

import argparse
import itertools
import json
import shutil
import sys
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import yaml
from peer import EXPORT_OPTIONS, FRAME_SHAPE_PX, SCENE_SHAPE_PX, import_yolo

from spudsort.labels import CLASSES
from spudsort_tools.dataset.cutouts import read_cutouts
from spudsort_tools.synthesis.scenes import OCCLUDED, generate_training_scenes
from spudsort_tools.synthesis.sprites import SpriteFactory

TRAINING_SIZE_PX = 256  # the same as for Spudsort's detector
VALIDATION_SCENE_COUNT = 100
CLASS_NAMES = (*CLASSES, "ungraded")  # the peer's label format cannot express a box with an unknown class
# Mosaic augmentation is disabled for speed, as the scenes already vary in colour, scale and density.
AUGMENTATION_OPTIONS = {"mosaic": 0, "scale": 0.1, "flipud": 0.5, "hsv_h": 0, "hsv_s": 0.1, "hsv_v": 0.1}
OPTIMIZER_OPTIONS = {"optimizer": "AdamW", "lr0": 0.003, "warmup_epochs": 0.1, "warmup_bias_lr": 0, "nbs": 16}
RUN_OPTIONS = {"batch": 16, "pretrained": False, "amp": False, "plots": False, "val": False, "exist_ok": True}


def write_scenes(cutout_directory: Path, output_directory: Path, training_scene_count: int) -> None:
    sprite_factory = SpriteFactory(read_cutouts(cutout_directory))
    scenes = generate_training_scenes(sprite_factory, TRAINING_SIZE_PX, np.random.default_rng(0))
    for split, scene_count in (("val", VALIDATION_SCENE_COUNT), ("train", training_scene_count)):
        for subdirectory in ("images", "labels"):
            (output_directory / subdirectory / split).mkdir(parents=True, exist_ok=True)
        for index, scene in enumerate(itertools.islice(scenes, scene_count)):
            cv2.imwrite(str(output_directory / f"images/{split}/{index}.jpg"), scene.image)
            top_left, bottom_right = np.hsplit(scene.boxes / TRAINING_SIZE_PX, 2)
            rows = np.c_[scene.labels % len(CLASS_NAMES), (top_left + bottom_right) / 2, bottom_right - top_left]
            label_path = output_directory / f"labels/{split}/{index}.txt"
            np.savetxt(label_path, rows[scene.labels != OCCLUDED], ["%d", *["%.5f"] * 4])
    dataset_config = {
        "path": str(output_directory.resolve()),
        "train": "images/train",
        "val": "images/val",
        "names": list(CLASS_NAMES),
    }
    (output_directory / "data.yaml").write_text(yaml.safe_dump(dataset_config))


def export_formats(yolo_class: Any, weights_path: Path, dataset_path: Path, work_directory: Path) -> None:
    """Export `weights_path` in each format and input shape, and list the results in formats.json."""
    index_path = work_directory / "formats.json"
    export_paths = json.loads(index_path.read_text()) if index_path.exists() else {}
    for (name, options), shape_px in itertools.product(EXPORT_OPTIONS.items(), (FRAME_SHAPE_PX, SCENE_SHAPE_PX)):
        key = f"{name} {shape_px[0]}"
        if key in export_paths:
            continue
        export_directory = work_directory / "formats" / key.replace(" ", "-")
        export_directory.mkdir(parents=True, exist_ok=True)
        calibration_options = {"data": str(dataset_path)} if "quantize" in options else {}
        try:
            model = yolo_class(shutil.copy(weights_path, export_directory))
            export_paths[key] = str(model.export(imgsz=shape_px, **options, **calibration_options))
        except Exception as error:  # each exporter raises a different type if its runtime is unavailable
            print(f"Skipping {name}, as its export failed: {error}", file=sys.stderr)
        index_path.write_text(json.dumps(export_paths, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cutouts", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--minutes", type=float, default=36)
    args = parser.parse_args()
    work_directory = args.work.resolve()
    dataset_path = work_directory / "scenes/data.yaml"
    weights_path = work_directory / "peer.pt"
    yolo_class = import_yolo(work_directory)
    if not dataset_path.exists():
        write_scenes(args.cutouts, dataset_path.parent, round(200 * args.minutes))
    if not weights_path.exists():
        model = yolo_class("yolo26n.yaml")
        model.train(
            data=dataset_path,
            imgsz=TRAINING_SIZE_PX,
            time=args.minutes / 60,
            project=work_directory,
            name="run",
            **AUGMENTATION_OPTIONS,
            **OPTIMIZER_OPTIONS,
            **RUN_OPTIONS,
        )
        shutil.copy(model.trainer.last, weights_path)
        (work_directory / "training.json").write_text(json.dumps({"minutes": args.minutes}))
    export_formats(yolo_class, weights_path, dataset_path, work_directory)


if __name__ == "__main__":
    main()
