import pytest
from daemon_harness import DaemonProcess, InProcessDaemon

from spudsort.daemon import settings_store


@pytest.fixture
def start_harness(tmp_path, monkeypatch):
    """A factory of `InProcessDaemon` objects. All use one state directory, so a second call simulates a restart."""
    monkeypatch.setattr(settings_store, "APPLY_TIMEOUT_S", 0)  # the test's thread is also the sorting thread
    harnesses = []

    def create_harness(*arguments, **options):
        harnesses.append(InProcessDaemon(tmp_path, *arguments, **options))
        return harnesses[-1]

    yield create_harness
    for harness in harnesses:
        harness.recorder.close()


@pytest.fixture
def harness(start_harness):
    """An `InProcessDaemon` that has sorted for two seconds without a fault."""
    harness = start_harness()
    harness.run_for(2)
    assert (harness.interlock_state, harness.stats.state) == (([], True, True), "sorting")
    return harness


@pytest.fixture
def start_daemon(tmp_path):
    """A factory of `DaemonProcess` objects, which are killed after the test."""
    daemons = []

    def create_daemon(*arguments, **options):
        daemons.append(DaemonProcess(tmp_path, *arguments, **options))
        return daemons[-1]

    yield create_daemon
    for daemon in daemons:
        daemon.process.kill()
        daemon.process.wait()
