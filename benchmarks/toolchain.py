"""Time the desktop tools on synthetic data sets of 1,000 and 10,000 images, and smoke-test the largest network.

    python benchmarks/toolchain.py SCRATCH [check] [train] [full-width]

The data sets are generated once and cached in SCRATCH.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np

IMAGE_SIZE_PX = 416
BOX_SIZE_PX = 64
BOXES_PER_IMAGE = 3
CLASS_NAMES = ("normal", "rot")
TRAINING_STEP_COUNT = 100
BATCH_SIZE = 16
DISABLED_GATE_OPTIONS = "--least-map50 0 --mean-drop 100 --class-drop 100 --changed-pct 100 --minutes 0"


def generate_dataset(directory: Path, image_count: int) -> None:
    """Write `image_count` noise images to `directory`, with the same random boxes in YOLO, VOC and COCO formats."""
    rng = np.random.default_rng(0)
    for name in ("images", "yolo", "voc", "coco"):
        (directory / name).mkdir(parents=True, exist_ok=True)
    coco_images = []
    coco_annotations = []
    for image_id in range(image_count):
        image = cv2.resize(rng.integers(256, size=(26, 26, 3), dtype=np.uint8), (IMAGE_SIZE_PX, IMAGE_SIZE_PX))
        cv2.imwrite(str(directory / f"images/{image_id}.jpg"), image, [cv2.IMWRITE_JPEG_QUALITY, 75])
        coco_images.append({"id": image_id, "file_name": f"{image_id}.jpg"})
        yolo_rows = ""
        voc_objects = ""
        for x, y in rng.integers(IMAGE_SIZE_PX - BOX_SIZE_PX, size=(BOXES_PER_IMAGE, 2)).tolist():
            class_id = x % len(CLASS_NAMES)
            yolo_box = np.array([x + BOX_SIZE_PX / 2, y + BOX_SIZE_PX / 2, BOX_SIZE_PX, BOX_SIZE_PX]) / IMAGE_SIZE_PX
            yolo_rows += f"{class_id} {' '.join(map(str, yolo_box))}\n"
            voc_box = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + BOX_SIZE_PX}</xmax><ymax>{y + BOX_SIZE_PX}</ymax>"
            voc_objects += f"<object><name>{CLASS_NAMES[class_id]}</name><bndbox>{voc_box}</bndbox></object>"
            coco_box = [x, y, BOX_SIZE_PX, BOX_SIZE_PX]
            coco_annotations.append({"image_id": image_id, "category_id": class_id, "bbox": coco_box})
        (directory / f"yolo/{image_id}.txt").write_text(yolo_rows)
        (directory / f"voc/{image_id}.xml").write_text(f"<annotation>{voc_objects}</annotation>")
    (directory / "yolo/classes.txt").write_text("".join(f"{name}\n" for name in CLASS_NAMES))
    categories = [{"id": class_id, "name": name} for class_id, name in enumerate(CLASS_NAMES)]
    coco_document = {"categories": categories, "images": coco_images, "annotations": coco_annotations}
    (directory / "coco/labels.json").write_text(json.dumps(coco_document))


def run_tool(*arguments: object) -> tuple[str, dict[str, float]]:
    """Run `spudsort-tools` with `arguments`. Return its standard output and its resource usage."""
    started_s = time.monotonic()
    command = [sys.executable, "-m", "spudsort_tools.cli", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
    if wait_status:
        raise SystemExit(f"{command} exited with status {os.waitstatus_to_exitcode(wait_status)}")
    cpu_s = usage.ru_utime + usage.ru_stime
    wall_s = time.monotonic() - started_s
    return output, {"wall_s": round(wall_s, 1), "cpu_s": round(cpu_s, 1), "peak_mb": usage.ru_maxrss // 1000}


def time_dataset_check(dataset_directories: dict[int, Path]) -> None:
    for label_format in ("yolo", "voc", "coco"):
        for image_count, directory in dataset_directories.items():
            output, usage = run_tool("dataset", "check", directory / label_format, "--json")
            row = {"check": label_format, "photos": image_count, "boxes": json.loads(output)["boxes"]}
            print(json.dumps(row | usage), flush=True)


def time_training(dataset_directories: dict[int, Path]) -> None:
    for image_count, directory in dataset_directories.items():
        run_directory = directory / "run"
        shutil.rmtree(run_directory, ignore_errors=True)
        options = ["--out", run_directory, "--size", 256, "--steps", TRAINING_STEP_COUNT]
        _, usage = run_tool("train", directory / "yolo", *options)
        training_s = json.loads((run_directory / "weights.json").read_text())["training"]["seconds"]
        images_per_s = round((TRAINING_STEP_COUNT - 1) * BATCH_SIZE / training_s, 1)  # the first step is not timed
        print(json.dumps({"train": image_count, "images_per_s": images_per_s} | usage), flush=True)


def check_full_width_network(dataset_directories: dict[int, Path]) -> None:
    """Check that `--width 1` builds, trains and quantizes. The accuracy gate is disabled, as training is one step."""
    directory = dataset_directories[min(dataset_directories)]
    labels_directory = directory / "yolo"
    run_directory = directory / "full/run"
    model_directory = directory / "full/model"
    shutil.rmtree(directory / "full", ignore_errors=True)
    training_options = ["--network", "yolo-dense", "--width", 1, "--size", 64, "--batch", 2, "--steps", 1]
    run_tool("train", labels_directory, "--out", run_directory, *training_options)
    output, _ = run_tool(
        "quantize", run_directory, labels_directory, "--out", model_directory, "--json", *DISABLED_GATE_OPTIONS.split()
    )
    size_mb = (model_directory / "detector.tflite").stat().st_size / 1e6
    print(json.dumps({"int8_mb": size_mb} | json.loads(output)["xnnpack"]))


def main() -> None:
    suites = {"check": time_dataset_check, "train": time_training, "full-width": check_full_width_network}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("suites", nargs="+", choices=suites)
    args = parser.parse_args()
    dataset_directories = {image_count: args.scratch / str(image_count) for image_count in (1000, 10_000)}
    for image_count, directory in dataset_directories.items():
        if not (directory / "coco/labels.json").exists():
            generate_dataset(directory, image_count)
    for name in args.suites:
        suites[name](dataset_directories)


if __name__ == "__main__":
    main()
