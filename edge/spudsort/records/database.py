"""The schema of the records database, and functions that open and validate it."""

import sqlite3
from contextlib import closing
from functools import cache
from pathlib import Path

from spudsort.errors import InputError
from spudsort.files import replace_atomically

SCHEMA_VERSION = 1
MAX_PLAUSIBLE_VERSION = 20  # a higher `user_version` indicates corruption, not a newer Spudsort
DATABASE_ERRORS = (sqlite3.Error, UnicodeDecodeError)  # SQLite's error message may quote undecodable schema bytes
DATABASE_FILE_SUFFIXES = ("-wal", "-shm", "")
MIN_FILE_BYTES = 512  # the smallest page; SQLite would open a file of 0 or 1 bytes as a new database
THUMBNAIL_SIZE_PX = 96
SCHEMA = f"""
BEGIN;
CREATE TABLE lots (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    name TEXT NOT NULL,
    grower TEXT NOT NULL,
    variety TEXT NOT NULL,
    started_at REAL NOT NULL,  -- Unix time; the clock may jump, so order rows by id
    last_at REAL NOT NULL,
    unseen_mm REAL NOT NULL,
    unseen_tubers REAL NOT NULL,
    open INTEGER NOT NULL DEFAULT 0
);
CREATE INDEX open_lots ON lots (open) WHERE open;
CREATE TABLE totals (
    lot INTEGER NOT NULL REFERENCES lots,
    grade TEXT NOT NULL,
    reason TEXT NOT NULL,
    band_mm INTEGER NOT NULL,
    bank TEXT NOT NULL,
    fate TEXT NOT NULL,
    tubers INTEGER NOT NULL,
    weight_g REAL NOT NULL,
    PRIMARY KEY (lot, grade, reason, band_mm, bank, fate)
) WITHOUT ROWID;
CREATE TABLE in_force (
    lot INTEGER NOT NULL REFERENCES lots,
    recipe TEXT NOT NULL,
    recipe_text TEXT NOT NULL,
    adjusted TEXT NOT NULL,  -- JSON
    model TEXT NOT NULL,
    source TEXT NOT NULL,
    tubers INTEGER NOT NULL,
    UNIQUE (lot, recipe, recipe_text, adjusted, model, source)
);
CREATE TABLE tubers (
    id INTEGER PRIMARY KEY,
    lot INTEGER NOT NULL REFERENCES lots,
    at REAL NOT NULL,
    y_mm REAL NOT NULL,
    evidence TEXT NOT NULL,  -- JSON; see stored_evidence.py
    grade TEXT NOT NULL,
    reasons TEXT NOT NULL,  -- JSON
    bank TEXT,
    fate TEXT NOT NULL
);
CREATE TABLE pictures (
    lot INTEGER NOT NULL REFERENCES lots,
    grade TEXT NOT NULL,
    draw REAL NOT NULL,  -- random key; the rows with the lowest keys are a uniform sample, even across restarts
    reason TEXT NOT NULL,
    pixels BLOB NOT NULL  -- BGR bytes, {THUMBNAIL_SIZE_PX} x {THUMBNAIL_SIZE_PX} pixels
);
CREATE INDEX pictures_by_lot ON pictures (lot, grade, draw);
CREATE TABLE fault_totals (
    lot INTEGER NOT NULL REFERENCES lots,
    name TEXT NOT NULL,
    times INTEGER NOT NULL,
    PRIMARY KEY (lot, name)
) WITHOUT ROWID;
CREATE TABLE faults (
    id INTEGER PRIMARY KEY,
    lot INTEGER NOT NULL REFERENCES lots,
    at REAL NOT NULL,
    name TEXT NOT NULL,
    detail TEXT NOT NULL,
    raised INTEGER NOT NULL  -- 0 if the fault was cleared
);
CREATE INDEX faults_by_lot ON faults (lot);
CREATE TABLE changes (
    id INTEGER PRIMARY KEY,
    lot INTEGER NOT NULL REFERENCES lots,
    at REAL NOT NULL,
    what TEXT NOT NULL
);
CREATE INDEX changes_by_lot ON changes (lot);
CREATE TABLE hand_counts (
    lot INTEGER NOT NULL REFERENCES lots,
    outlet TEXT NOT NULL,
    good INTEGER NOT NULL,
    bad INTEGER NOT NULL,
    PRIMARY KEY (lot, outlet)
) WITHOUT ROWID;
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""
COLUMNS_QUERY = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"


def open_for_writing(path: Path) -> sqlite3.Connection:
    """Open the database at `path`, creating it if it is missing. Raises `OSError` or one of `DATABASE_ERRORS`."""
    if not path.exists():
        _create_database(path)
    _require_header(path)
    database = sqlite3.connect(path, timeout=0.2, check_same_thread=False)
    try:
        version = _read_schema_version(database, path)
        # After a power failure the database stays consistent, but may lose its last commits.
        database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL; PRAGMA journal_size_limit=4000000")
        if version == 0:
            database.executescript(SCHEMA)
    except BaseException:
        database.close()
        raise
    return database


def open_for_reading(path: Path) -> sqlite3.Connection:
    """Open the database at `path` read-only. Raises `InputError` if it is missing or has a newer schema."""
    if not path.exists():
        raise InputError(f"{path}: does not exist, so there are no records. Check --state.")
    _require_header(path)
    database = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
    try:
        if (
            _read_schema_version(database, path) == 0
        ):  # a writer of version 0.1.0 was killed before it created the tables
            with closing(database):
                database = _create_in_memory_database()
    except BaseException:
        database.close()
        raise
    return database


def is_corruption_error(error: Exception) -> bool:
    """Return whether `error` indicates corruption. Only SQLITE_CORRUPT and SQLITE_NOTADB raise the base class."""
    return type(error) in (sqlite3.DatabaseError, UnicodeDecodeError) or str(error) == "unsupported file format"


def _create_database(path: Path) -> None:
    """Create the file atomically, so that an empty file at `path` always means that data was lost."""
    with replace_atomically(path) as temporary_path:
        with closing(sqlite3.connect(temporary_path)) as database:
            database.executescript(f"PRAGMA journal_mode=OFF; PRAGMA synchronous=OFF; {SCHEMA}")
        for suffix in filter(
            None, DATABASE_FILE_SUFFIXES
        ):  # SQLite would apply a deleted database's log to the new one
            Path(f"{path}{suffix}").unlink(missing_ok=True)


def _require_header(path: Path) -> None:
    if (size_bytes := path.stat().st_size) < MIN_FILE_BYTES:
        raise sqlite3.DatabaseError(f"the file is truncated to {size_bytes} bytes")


def _read_schema_version(database: sqlite3.Connection, path: Path) -> int:
    database.text_factory = lambda text: text.decode(errors="replace")  # tolerate a corrupt text value
    with database:
        database.execute("BEGIN")  # a consistent snapshot, as a writer may be creating the tables
        (version,) = database.execute("PRAGMA user_version").fetchone()
        actual_columns = set(database.execute(COLUMNS_QUERY))
    if SCHEMA_VERSION < version <= MAX_PLAUSIBLE_VERSION:
        raise InputError(
            f"{path}: has schema version {version}, and this Spudsort supports up to {SCHEMA_VERSION}. Upgrade it."
        )
    if not (
        actual_columns >= _get_expected_columns() if version == SCHEMA_VERSION else not (version or actual_columns)
    ):
        raise sqlite3.DatabaseError("its tables do not match the Spudsort schema")
    return version


@cache
def _get_expected_columns() -> set[tuple[str, str]]:
    with closing(_create_in_memory_database()) as database:
        return set(database.execute(COLUMNS_QUERY))


def _create_in_memory_database() -> sqlite3.Connection:
    database = sqlite3.connect(":memory:")
    database.executescript(SCHEMA)
    return database
