import json
from pathlib import Path

import pytest
from fake_belt import run_spudsort

from spudsort.inference.detector import LiteRtDetector
from spudsort.inference.model_files import read_model_bundle
from spudsort_tools.training.run_config import locate_weights, read_run_record


@pytest.mark.parametrize("model_name", ["mobilenetv3-slim", "mobilenetv3-yolov3", "yolo-dense"])
def test_builtin_detector_is_one_xnnpack_partition_and_matches_its_float_weights(model_name):
    bundle = read_model_bundle(Path(model_name))
    config = read_run_record(locate_weights(Path(model_name))).detector_config
    assert LiteRtDetector(bundle).get_xnnpack_coverage() == (1, [])
    spec = bundle.spec
    assert (config.architecture.value, config.classes, config.decoding) == (spec.network, spec.classes, spec.decoding)


def test_models_key_in_the_site_file_selects_yolo_dense(clip, tmp_path):
    site_path = tmp_path / "site.yaml"
    site_path.write_text((clip / "site.yaml").read_text() + "models: yolo-dense\n")
    tubers_with_site_key, tubers_with_option = (
        json.loads(run_spudsort("replay", clip / "belt.avi", "--json", "--site", *options).stdout)["tubers"]
        for options in ([site_path], [clip / "site.yaml", "--models", "yolo-dense"])
    )
    assert tubers_with_site_key == tubers_with_option
    assert len(tubers_with_site_key) == 30
