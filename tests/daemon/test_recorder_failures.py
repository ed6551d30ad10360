import sqlite3
import threading
from contextlib import closing

import pytest
from fake_belt import make_graded_tuber

from spudsort.errors import InputError
from spudsort.records import recorder as recorder_module
from spudsort.records.recorder import Recorder
from spudsort.records.report_queries import read_lots
from spudsort.records.value_types import GradingConfig
from spudsort.records.write_batch import write_batch

GRADING_CONFIG = GradingConfig(
    recipe="default", recipe_text="{}", sensitivity_overrides=(), model="model", source="video"
)


@pytest.fixture
def database_path(tmp_path):
    return tmp_path / "records.sqlite"


def start_recorder_on_full_disk(database_path, monkeypatch, can_write):
    """Return a recorder with 92 pending tubers, whose disk is full for each batch that fails `can_write`."""

    def write_if_possible(database, batch, *arguments):
        if not can_write(batch):
            raise sqlite3.OperationalError("database or disk is full")
        write_batch(database, batch, *arguments)

    recorder = Recorder(database_path, 10)
    monkeypatch.setattr(recorder_module, "write_batch", write_if_possible)
    recorder.add_tubers(make_graded_tuber(index) for index in range(1, 93))
    recorder.flush()
    assert "disk is full" in recorder.error_message
    return recorder


def test_shutdown_on_a_full_disk_uses_the_reserved_space(database_path, monkeypatch):
    reserve_path = database_path.with_suffix(".reserve")
    recorder = start_recorder_on_full_disk(database_path, monkeypatch, lambda _: not reserve_path.exists())
    assert reserve_path.stat().st_size == 10_000_000
    recorder.close()
    assert read_lots(database_path)[0].tuber_count == 92
    assert not list(database_path.parent.glob("*.lost-*"))


@pytest.mark.parametrize(
    ("can_write", "expected_message", "expected_total"),
    [
        (lambda batch: not batch.rows, "92 tubers are counted in the lot totals, but their rows", 92),
        (lambda _: False, "92 tubers are missing from the lot totals", 0),
    ],
)
def test_loss_at_shutdown_raises_and_is_reported_once_at_the_next_start(
    database_path, monkeypatch, caplog, can_write, expected_message, expected_total
):
    recorder = start_recorder_on_full_disk(database_path, monkeypatch, can_write)
    with pytest.raises(InputError, match=expected_message):
        recorder.close()
    assert ("74 normal (passed), 18 injury (ejected)" in caplog.text) == (expected_total == 0)
    monkeypatch.undo()
    with closing(Recorder(database_path, 10)) as recorder:
        assert expected_message in recorder.notice
        recorder.set_context(None, GRADING_CONFIG)
    assert sum(lot.tuber_count for lot in read_lots(database_path)) == expected_total
    assert expected_message in str(read_lots(database_path)[-1].events)
    with closing(Recorder(database_path, 10)) as recorder:
        assert recorder.notice is None


@pytest.mark.parametrize("size_bytes", [0, 1, 100])
def test_truncated_database_is_reported_and_quarantined_with_its_log(database_path, size_bytes):
    Recorder(database_path, 10).close()
    database_path.write_bytes(database_path.read_bytes()[:size_bytes])
    database_path.with_name("records.sqlite-wal").write_bytes(b"log")
    with pytest.raises(InputError, match=f"truncated to {size_bytes} bytes"):
        read_lots(database_path)
    with closing(Recorder(database_path, 10)) as recorder:
        assert "damaged" in recorder.notice
        recorder.add_tubers([make_graded_tuber(1)])
    assert read_lots(database_path)[0].tuber_count == 1
    assert [file.read_bytes() for file in database_path.parent.glob("*.damaged-*-wal")] == [b"log"]


def test_unexpected_exception_in_the_thread_is_reported_and_loses_nothing(database_path, monkeypatch, caplog):
    failures = threading.Semaphore(0)

    def raise_unexpected_error(*_):
        failures.release()
        raise KeyError("lot")

    monkeypatch.setattr(recorder_module, "COMMIT_INTERVAL_S", 0.001)
    monkeypatch.setattr(recorder_module, "RETRY_INTERVAL_S", 0.001)
    with closing(Recorder(database_path, 10)) as recorder:
        monkeypatch.setattr(recorder_module, "write_batch", raise_unexpected_error)
        recorder.add_tubers(make_graded_tuber(index) for index in range(1, 11))
        assert all(failures.acquire(timeout=30) for _ in range(3))
        assert "KeyError" in recorder.error_message
        assert recorder.failure == recorder.error_message
        monkeypatch.setattr(recorder_module, "write_batch", write_batch)
    assert (recorder.error_message, recorder.failure) == (None, None)
    assert caplog.text.count("Traceback") == 1
    assert read_lots(database_path)[0].tuber_count == 10
