import os
import random
import resource
import signal
import sqlite3
import subprocess
import sys
import time
import zipfile
from contextlib import closing
from dataclasses import replace

import pytest
from fake_belt import SITE_TEXT, make_graded_tuber

from spudsort.backup import create_backup, restore_backup
from spudsort.errors import InputError
from spudsort.inference.model_files import DEFAULT_MODEL_DIRECTORY, read_model_bundle
from spudsort.records.recorder import Recorder
from spudsort.records.report_queries import read_lots
from spudsort.sorting.fate import Fate

NOON_TIME_S = time.mktime((2027, 3, 4, 12, 0, 0, 0, 0, -1))


@pytest.fixture
def database_path(tmp_path):
    return tmp_path / "records.sqlite"


def record_tubers(database_path, tuber_count, limit_mb=10, clock=lambda: NOON_TIME_S):
    with closing(Recorder(database_path, limit_mb, clock)) as recorder:
        for first_id in range(1, tuber_count + 1, 1000):
            recorder.add_tubers(
                make_graded_tuber(tuber_id) for tuber_id in range(first_id, min(first_id + 1000, tuber_count + 1))
            )
            recorder.flush()


def fetch_row(database_path, sql):
    with closing(sqlite3.connect(database_path)) as database:
        return database.execute(sql).fetchone()


def test_daily_lot_continues_after_a_restart_and_a_new_day_starts_a_new_lot(database_path):
    record_tubers(database_path, 10)
    record_tubers(database_path, 20)
    record_tubers(database_path, 5, clock=lambda: NOON_TIME_S + 86_400)
    assert [(lot.name, lot.tuber_count, lot.ejected_count) for lot in read_lots(database_path)] == [
        ("2027-03-04", 30, 6),
        ("2027-03-05", 5, 1),
    ]
    assert fetch_row(database_path, "SELECT count(*), sum(fate = 'ejected') FROM tubers") == (35, 7)
    assert fetch_row(database_path, "PRAGMA user_version") == (1,)


def test_correction_after_midnight_applies_to_the_original_lot(database_path):
    now_s = [NOON_TIME_S]
    with closing(Recorder(database_path, 10, lambda: now_s[0])) as recorder:
        recorder.add_tubers([make_graded_tuber(5)])
        now_s[0] += 86_400
        recorder.add_tubers([make_graded_tuber(10)])
        recorder.mark_not_ejected(replace(make_graded_tuber(5), fate=Fate.LATE))
    assert [(lot.ejected_count, lot.late_count) for lot in read_lots(database_path)] == [(0, 1), (1, 0)]
    assert fetch_row(database_path, "SELECT fate FROM tubers ORDER BY id") == ("late",)


def test_size_limit_deletes_the_oldest_rows_and_preserves_the_totals(database_path):
    record_tubers(database_path, 12_000, limit_mb=1)
    assert database_path.stat().st_size < 1.6e6  # `limit_mb`, plus one large commit
    assert read_lots(database_path)[0].tuber_count == 12_000
    min_id, max_id = fetch_row(database_path, "SELECT min(id), max(id) FROM tubers")
    assert 6000 < min_id < max_id - 2000
    assert max_id > 12_000


def test_totals_are_buffered_without_loss_while_the_disk_is_full(database_path):
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(Recorder(database_path, 10)) as recorder:
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, original_limits[1]))
        try:
            recorder.add_tubers(make_graded_tuber(tuber_id) for tuber_id in range(1, 15_001))
            recorder.flush()
            error_message = recorder.error_message
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
        recorder.flush()
        assert "cannot be written" in error_message
        assert recorder.error_message is None
    assert read_lots(database_path)[0].tuber_count == 15_000


@pytest.mark.parametrize(
    "location", [0, 44, 60, b"TABLE totals", b"weight_g REAL"], ids=["magic", "format", "version", "schema", "column"]
)
def test_corrupt_database_is_quarantined_and_recording_continues(database_path, location):
    record_tubers(database_path, 3)
    corrupt_content = bytearray(database_path.read_bytes())
    offset = location if isinstance(location, int) else corrupt_content.index(location)
    corrupt_content[offset : offset + 4] = b"\x7f\xfe\xfd\xfc"
    database_path.write_bytes(corrupt_content)
    with pytest.raises(InputError, match="Restore it from a backup"):
        read_lots(database_path)
    record_tubers(database_path, 10)
    assert read_lots(database_path)[0].tuber_count == 10
    assert [file.read_bytes() for file in database_path.parent.glob("*.damaged-*[0-9]")] == [corrupt_content]


def test_newer_schema_version_is_rejected_and_not_modified(database_path):
    fetch_row(database_path, "PRAGMA user_version = 9")
    original_content = database_path.read_bytes()
    with pytest.raises(InputError, match="Upgrade it"):
        Recorder(database_path, 10)
    assert database_path.read_bytes() == original_content


# For each database path on stdin, fork a process that records tubers and logs the time of each submission.
WRITER_SCRIPT = """
import os, sys, time
from pathlib import Path
from fake_belt import make_graded_tuber
from spudsort.records.recorder import Recorder
for line in sys.stdin:
    if os.fork() == 0:
        print(os.getpid(), flush=True)
        recorder = Recorder(Path(line.strip()), 1)
        with open(line.strip() + ".submitted", "wb", buffering=0) as submission_log:
            for tuber_id in range(1, 10**9):
                recorder.add_tubers([make_graded_tuber(tuber_id)])
                submission_log.write(b"%f\\n" % time.monotonic())
                time.sleep(0.01)
"""


def test_sigkill_leaves_a_valid_database_and_loses_at_most_two_seconds(tmp_path):
    """Kill the writers of 20 databases five times each. The writers run concurrently, to shorten the test."""
    rng = random.Random(0)
    database_paths = [tmp_path / f"{index}.sqlite" for index in range(20)]
    previous_totals = dict.fromkeys(database_paths, 0)
    pipe_options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", WRITER_SCRIPT],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        **pipe_options,
    ) as fork_server:
        for _ in range(5):
            kill_schedule = []
            for database_path in database_paths:
                print(database_path, file=fork_server.stdin, flush=True)
                kill_schedule.append(
                    (time.monotonic() + rng.uniform(0.1, 3), int(fork_server.stdout.readline()), database_path)
                )
            killed_at_s = {}
            for time_s, pid, database_path in sorted(kill_schedule):
                time.sleep(max(time_s - time.monotonic(), 0))
                os.kill(pid, signal.SIGKILL)
                killed_at_s[database_path] = time.monotonic()
            time.sleep(0.1)
            for database_path in database_paths:
                submission_log = database_path.with_name(database_path.name + ".submitted")
                submission_times_s = (
                    [float(line) for line in submission_log.read_text().split()] if submission_log.exists() else []
                )
                submission_log.unlink(missing_ok=True)
                recorded_count = (
                    sum(lot.tuber_count for lot in read_lots(database_path)) if database_path.exists() else 0
                )
                assert (
                    sum(time_s < killed_at_s[database_path] - 2 for time_s in submission_times_s)
                    <= recorded_count - previous_totals[database_path]
                    <= len(submission_times_s) + 1
                )
                assert not database_path.exists() or fetch_row(database_path, "PRAGMA integrity_check") == ("ok",)
                previous_totals[database_path] = recorded_count
    assert min(previous_totals.values()) > 0


def test_backup_restores_to_another_machine_and_preserves_replaced_files(database_path, tmp_path):
    site_file = tmp_path / "site.yaml"
    archive = tmp_path / "backup.zip"
    spare_root = tmp_path / "spare"
    (tmp_path / "site-model").symlink_to(DEFAULT_MODEL_DIRECTORY)
    site_file.write_text(SITE_TEXT + "models: site-model\nrecipe: site-recipe.yaml\n")
    file_contents = {
        "site-recipe.yaml": "undersize: {mesh_mm: 30}",
        "recipes/chips.yaml": "{}",
        "choices.json": '{"paused": true}',
    }
    (tmp_path / "recipes").mkdir()
    for name, text in file_contents.items():
        (tmp_path / name).write_text(text)
    with closing(Recorder(database_path, 10)) as recorder:
        recorder.add_tubers(make_graded_tuber(tuber_id) for tuber_id in range(1, 11))
        recorder.flush()
        create_backup(site_file, tmp_path, archive)
    with pytest.raises(InputError, match="exists already"):
        create_backup(site_file, tmp_path, archive)

    (spare_root / "state").mkdir(parents=True)
    record_tubers(spare_root / "state/records.sqlite", 3)
    restore_backup(archive, spare_root / "etc/site.yaml", spare_root / "state")
    assert (spare_root / "etc/site.yaml").read_text() == site_file.read_text()
    assert read_model_bundle(spare_root / "etc/site-model").file_names == read_model_bundle().file_names
    restored_names = ("etc/site-recipe.yaml", "state/recipes/chips.yaml", "state/choices.json")
    assert [(spare_root / name).read_text() for name in restored_names] == list(file_contents.values())
    assert read_lots(spare_root / "state/records.sqlite")[0].tuber_count == 10
    assert [read_lots(replaced_path)[0].tuber_count for replaced_path in spare_root.glob("state/*.before-*")] == [3]


def test_builtin_model_and_recipe_are_neither_backed_up_nor_replaced(tmp_path):
    site_file = tmp_path / "site.yaml"
    archive = tmp_path / "backup.zip"
    spare_root = tmp_path / "spare"
    site_file.write_text(f"{SITE_TEXT}models: {DEFAULT_MODEL_DIRECTORY.name}\nrecipe: seed\n")
    assert create_backup(site_file, tmp_path, archive) == (["site.yaml"], [])
    assert restore_backup(archive, spare_root / "site.yaml", spare_root) == ([spare_root / "site.yaml"], [])


def test_file_that_is_not_a_backup_changes_nothing(database_path, tmp_path):
    record_tubers(database_path, 3)
    with zipfile.ZipFile(tmp_path / "other.zip", "w") as zip_file:
        zip_file.writestr("photo.jpg", "unrelated")
    for archive in (tmp_path / "other.zip", database_path):
        with pytest.raises(InputError):
            restore_backup(archive, tmp_path / "site.yaml", tmp_path)
    assert not (tmp_path / "site.yaml").exists()
    assert read_lots(database_path)[0].tuber_count == 3
