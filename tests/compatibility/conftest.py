import shutil

import numpy as np
import pytest
from compatibility.harness import FIXTURES, GREEN_BGR, YELLOW_BGR, render_belt, write_video


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def state_directory(tmp_path):
    """A copy of the released state directory, at `state` in the working directory."""
    return shutil.copytree(FIXTURES / "state", tmp_path / "state")


@pytest.fixture(scope="session")
def belt_image():
    """Four normal tubers and two green tubers."""
    return render_belt(np.array([YELLOW_BGR, YELLOW_BGR, GREEN_BGR] * 2))


@pytest.fixture(scope="session")
def belt_video(tmp_path_factory, belt_image):
    return write_video(tmp_path_factory.mktemp("belt") / "belt.avi", belt_image)
