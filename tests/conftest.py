import os
from pathlib import Path

import pytest
from hypothesis import settings

from spudsort.emulator.demo import record_clip
from spudsort.emulator.scenarios import Scenario
from spudsort.inference.model import load_model

os.environ["KERAS_BACKEND"] = "tensorflow"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model():
    return load_model()


@pytest.fixture(scope="session")
def detector(model):
    return model.detector


@pytest.fixture(scope="session")
def clip(tmp_path_factory):
    """A directory with a video of 30 emulated tubers and its site file."""
    directory = tmp_path_factory.mktemp("clip")
    record_clip(Scenario(defect_fraction=0.4), 30, 7, directory)
    return directory


@pytest.fixture(scope="session")
def external_data():
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "referee").is_dir():
        pytest.skip("../shared lacks the external test data: the photos and the referee benchmark")
    return directory
