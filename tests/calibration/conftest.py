import os
import uuid

import pytest
from typer.testing import CliRunner

from spudsort import state_directory
from spudsort_calibration.cli import app

FAKE_SYSTEMCTL = """#!/bin/sh
cd "$(dirname "$0")"
case $1 in
show) echo LoadState=loaded; echo "ActiveState=$(cat active_state)" ;;
stop) echo inactive >active_state; echo "$1" >>commands ;;
*) echo active >active_state; echo "$1" >>commands ;;
esac
"""
FAKE_JOURNALCTL = '#!/bin/sh\ncat "$(dirname "$0")/log"\n'


@pytest.fixture(autouse=True)
def fake_systemd_directory(tmp_path, monkeypatch):
    """A directory with fake systemd programs and their state. Isolates tests from a real sorter's service and lock."""
    directory = tmp_path / "systemd"
    directory.mkdir()
    for name, script in {"systemctl": FAKE_SYSTEMCTL, "journalctl": FAKE_JOURNALCTL}.items():
        (directory / name).write_text(script)
        (directory / name).chmod(0o755)
    for name, text in {"active_state": "inactive", "commands": "", "log": "started"}.items():
        (directory / name).write_text(text)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(state_directory, "HARDWARE_LOCK_ADDRESS", f"\0test-{uuid.uuid4()}")
    monkeypatch.chdir(tmp_path)
    return directory


@pytest.fixture
def run_calibration():
    """A function that runs spudsort-calibrate non-interactively. Its keyword arguments become `--answer` options."""

    def invoke_command(*arguments, **answers):
        answer_options = [
            f"--answer={name.replace('_', '-')}={value}"
            for name, values in answers.items()
            for value in (values if isinstance(values, list) else [values])
        ]
        return CliRunner().invoke(app, [*map(str, arguments), *answer_options], catch_exceptions=False)

    return invoke_command
