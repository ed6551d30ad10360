from importlib import import_module
from importlib.metadata import version

import pytest
from typer.testing import CliRunner


@pytest.mark.parametrize("package", ["spudsort", "spudsort_calibration", "spudsort_tools"])
def test_version_flag_prints_the_distribution_version(package):
    result = CliRunner().invoke(import_module(f"{package}.cli").app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"spudsort {version('spudsort')}\n")
