"""Run the tests in two xdist groups, each on one core. pytest imports this before any library that starts threads."""

import os

import pytest

THREAD_COUNT_VARIABLES = (
    "OPENBLAS_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)

for variable in THREAD_COUNT_VARIABLES:
    os.environ.setdefault(variable, "1")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Put the tests that start a daemon or claim pins in one group, as they must not run concurrently."""
    for item in items:
        uses_devices = item.path.parent.name in ("daemon", "calibration")
        item.add_marker(pytest.mark.xdist_group("devices" if uses_devices else "offline"))
