"""Tests of sample collection, the sample store's quota, and the data set export."""

import csv
import json

import cv2
import pytest
from fake_inspector import get_teachable_model

from spudsort.daemon import sample_collector
from spudsort.errors import InputError
from spudsort.samples.export import export_samples
from spudsort.samples.store import Sample, SampleStore, read_sample
from spudsort_tools.dataset.loader import read_dataset

LOT_NAME = "=North, “7”"


@pytest.fixture
def harness(start_harness):
    harness = start_harness(get_teachable_model())

    def collect_synchronously(*arguments):
        harness.sample_collector.submit_result(*arguments)
        harness.sample_collector.process_pending_frames()

    harness.frame_processor.sample_result = collect_synchronously
    harness.switcher.start_lot(LOT_NAME, "", "Agria")
    return harness


def list_crop_classes(output_directory):
    return {class_directory.name for class_directory in (output_directory / "crops").iterdir()}


def list_sample_reasons(state_directory):
    return sorted(read_sample(path).reason for path in state_directory.glob("samples/*.zip"))


def test_exported_frames_have_a_box_and_any_correction_for_every_tuber(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(sample_collector, "RANDOM_INTERVAL_S", 0)
    tubers = harness.run_for(2)
    early_reject_id, last_reject_id = (
        next(tuber for tuber in candidates if tuber.verdict.reject).tuber_id
        for candidates in (tubers[3:], tubers[::-1])
    )
    for tuber_id in (early_reject_id, last_reject_id):  # the frames of `last_reject_id` are not labelled yet
        harness.sample_collector.correct_label(tuber_id, "foreign")
    harness.run_for(1.2)
    (tmp_path / "samples/random.truncated.zip").write_bytes(b"PK")
    output_directory = tmp_path / "set"
    counts = export_samples(tmp_path, output_directory)
    assert (counts["corrected"], counts["damaged"], list_crop_classes(output_directory)) == (
        2,
        1,
        {"normal", "damaged", "foreign"},
    )

    coco = json.loads((output_directory / "frames/annotations/instances_default.json").read_text())
    tasks = json.loads((output_directory / "label-studio/tasks.json").read_text())
    classes = {category["id"]: category["name"] for category in coco["categories"]}
    assert len(coco["images"]) > 5
    for image, task in zip(coco["images"], tasks, strict=True):
        frame = cv2.imread(str(output_directory / task["data"]["image"].partition("?d=")[2]))
        annotations = [annotation for annotation in coco["annotations"] if annotation["image_id"] == image["id"]]
        for annotation, region in zip(annotations, task["predictions"][0]["result"], strict=True):
            x, y, width, height = map(round, annotation["bbox"])
            _, green, red, _ = cv2.mean(frame[y : y + height, x : x + width])
            is_corrected = int(annotation["attributes"]["tuber"].rpartition("-")[2]) in (
                early_reject_id,
                last_reject_id,
            )
            assert max(green, red) > 210
            assert classes[annotation["category_id"]] == (
                "foreign" if is_corrected else "injury" if red > green else "normal"
            )
            assert region["value"]["x"] * frame.shape[1] / 100 == pytest.approx(x, abs=0.6)
            frame[max(y - 4, 0) : y + height + 4, max(x - 4, 0) : x + width + 4] = 0
        assert (frame[:, 15:-15, 1:].max(axis=2) - frame[:, 15:-15, 0].astype(int)).max() < 90

    rows = list(csv.DictReader((output_directory / "crops.csv").read_text("utf-8-sig").splitlines()))
    assert {(row["lot"], row["variety"]) for row in rows} == {(f"'{LOT_NAME}", "Agria")}
    assert [row["class"] for row in rows if row["labelled_by"] == "operator"] == ["foreign"] * 2
    assert all((output_directory / row["file"]).is_file() for row in rows)
    dataset = read_dataset(output_directory / "frames")
    assert (len(dataset.examples), dataset.problems) == (counts["frames"], [])


def test_sampling_is_rate_limited_and_includes_borderline_frames(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(sample_collector.random, "uniform", lambda *_: 60)
    harness.run_for(2)
    assert list_sample_reasons(tmp_path) == ["random"]
    monkeypatch.setattr(sample_collector, "BORDERLINE_MARGIN", 0.5)
    harness.run_for(1)
    assert list_sample_reasons(tmp_path) == ["random", "unsure"]


def test_failed_export_and_failed_correction_report_the_cause(harness, tmp_path):
    with pytest.raises(InputError, match="contains no samples"):
        export_samples(tmp_path, tmp_path / "set")
    (tmp_path / "samples").write_text("not a directory")
    tuber_id = harness.run_for(2)[0].tuber_id
    for arguments, expected_message in (
        ((tuber_id, "normal"), "cannot be saved"),
        ((tuber_id, "x"), "no such"),
        ((0, "rot"), "no longer in"),
    ):
        with pytest.raises(InputError, match=expected_message):
            harness.sample_collector.correct_label(*arguments)


def test_quota_applies_across_restarts_and_evicts_corrections_last(tmp_path):
    text_fields = dict.fromkeys(("frame_key", "timestamp", "lot", "lot_key", "variety", "model", "source"), "x")
    for sample_index in range(40):
        sample = Sample(reason="wrong" if sample_index < 3 else "random", size_px=(1, 1), labels=[], **text_fields)
        if sample_index % 20 == 0:
            store = SampleStore(tmp_path / "samples", 0.1)
        store.save_sample(str(sample_index), sample, {"frame.jpg": bytes(7000)})
        assert sum(file.stat().st_size for file in (tmp_path / "samples").iterdir()) <= 100_000
    assert list_sample_reasons(tmp_path) == ["random"] * 9 + ["wrong"] * 3
