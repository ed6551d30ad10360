"""Buffer pending records in memory, and write them to the database in one transaction."""

import json
import sqlite3
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from spudsort.grading.evidence import Evidence
from spudsort.grading.recipe import Verdict
from spudsort.records.database import THUMBNAIL_SIZE_PX
from spudsort.records.stored_evidence import encode_evidence
from spudsort.records.value_types import GradingConfig, Lot, TotalsKey

# Limits on the records buffered in memory while writes fail. Totals are never dropped.
MAX_PENDING_ROWS = 10_000
MAX_PENDING_EVENTS = 1000
MAX_PENDING_THUMBNAILS = 300

MAX_FAULT_ROWS = 5000
THUMBNAILS_PER_GRADE = 6
MAX_THUMBNAIL_FRACTION = 0.25  # of the database's size limit
TRIM_ROW_COUNT = 1000
USED_BYTES_QUERY = """
    SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""


class TuberRow(NamedTuple):
    lot: Lot
    tuber_id: int
    wall_time_s: float
    y_mm: float
    evidence: Evidence
    verdict: Verdict
    fate: str


@dataclass(slots=True)
class LotDelta:
    """Pending increments to one lot's totals. Memory use does not grow with the number of tubers."""

    first_time_s: float
    last_time_s: float
    unseen_mm: float = 0
    unseen_tuber_count: float = 0
    tuber_counts: Counter[TotalsKey] = field(default_factory=Counter)
    weights_g: defaultdict[TotalsKey, float] = field(default_factory=lambda: defaultdict(float))
    config_counts: Counter[GradingConfig] = field(default_factory=Counter)
    fault_counts: Counter[str] = field(default_factory=Counter)

    def merge_from(self, later: "LotDelta") -> None:
        self.last_time_s = later.last_time_s
        self.unseen_mm += later.unseen_mm
        self.unseen_tuber_count += later.unseen_tuber_count
        self.tuber_counts.update(later.tuber_counts)
        for key, weight_g in later.weights_g.items():
            self.weights_g[key] += weight_g
        self.config_counts.update(later.config_counts)
        self.fault_counts.update(later.fault_counts)


@dataclass(slots=True)
class WriteBatch:
    """Pending records. Each tuple in `faults`, `changes` and `thumbnails` follows its table's column order."""

    lot_deltas: dict[Lot, LotDelta] = field(default_factory=dict)  # has every lot that the other fields refer to
    open_lot: Lot | None = None
    rows: deque[TuberRow] = field(default_factory=lambda: deque(maxlen=MAX_PENDING_ROWS))
    corrections: deque[tuple[int, str]] = field(default_factory=lambda: deque(maxlen=MAX_PENDING_ROWS))
    faults: deque[tuple[Lot, float, str, str, bool]] = field(default_factory=lambda: deque(maxlen=MAX_PENDING_EVENTS))
    changes: deque[tuple[Lot, float, str]] = field(default_factory=lambda: deque(maxlen=MAX_PENDING_EVENTS))
    thumbnails: deque[tuple[Lot, str, float, str, bytes]] = field(
        default_factory=lambda: deque(maxlen=MAX_PENDING_THUMBNAILS)
    )

    @property
    def tuber_count(self) -> int:
        return sum(sum(delta.tuber_counts.values()) for delta in self.lot_deltas.values())

    def touch_lot(self, lot: Lot, wall_time_s: float) -> LotDelta:
        """Return the delta of `lot`, creating it if necessary, with its last activity set to `wall_time_s`."""
        delta = self.lot_deltas.get(lot) or self.lot_deltas.setdefault(lot, LotDelta(wall_time_s, wall_time_s))
        delta.last_time_s = wall_time_s
        return delta

    def merge_from(self, later: "WriteBatch") -> None:
        for lot, delta in later.lot_deltas.items():
            self.touch_lot(lot, delta.first_time_s).merge_from(delta)
        self.open_lot = later.open_lot or self.open_lot
        self.rows += later.rows
        self.corrections += later.corrections
        self.faults += later.faults
        self.changes += later.changes
        self.thumbnails += later.thumbnails


def write_batch(database: sqlite3.Connection, batch: WriteBatch, id_offset: int, limit_bytes: float) -> None:
    """Write `batch`, and trim the database to `limit_bytes`. A tuber's row ID is `tuber_id + id_offset`."""
    with database:
        lot_ids = {lot: _upsert_lot_totals(database, lot, delta) for lot, delta in batch.lot_deltas.items()}
        if batch.open_lot:
            database.execute("UPDATE lots SET open = 0 WHERE open AND id != ?", (lot_ids[batch.open_lot],))
            database.execute("UPDATE lots SET open = 1 WHERE id = ?", (lot_ids[batch.open_lot],))
        database.executemany(
            "INSERT INTO tubers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            [
                (row.tuber_id + id_offset, lot_ids[row.lot], row.wall_time_s, *_serialize_row_values(row))
                for row in batch.rows
            ],
        )
        database.executemany(
            "UPDATE tubers SET fate = ? WHERE id = ?",
            [(fate, tuber_id + id_offset) for tuber_id, fate in batch.corrections],
        )
        for statement, entries in (
            ("INSERT INTO faults VALUES (NULL, ?, ?, ?, ?, ?)", batch.faults),
            ("INSERT INTO changes VALUES (NULL, ?, ?, ?)", batch.changes),
            ("INSERT INTO pictures VALUES (?, ?, ?, ?, ?)", batch.thumbnails),
        ):
            database.executemany(statement, [(lot_ids[entry[0]], *entry[1:]) for entry in entries])
        if batch.thumbnails:
            _trim_thumbnails(database, {(lot_ids[lot], grade) for lot, grade, *_ in batch.thumbnails}, limit_bytes)
        if batch.rows or batch.faults:
            _trim_oldest_rows(database, limit_bytes)


def _upsert_lot_totals(database: sqlite3.Connection, lot: Lot, delta: LotDelta) -> int:
    """Add `delta` to the totals of `lot`, inserting the lot if it is new, and return its row ID."""
    database.execute(
        "INSERT INTO lots VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, 0) ON CONFLICT (key) DO UPDATE SET "
        "last_at = excluded.last_at, unseen_mm = unseen_mm + excluded.unseen_mm, "
        "unseen_tubers = unseen_tubers + excluded.unseen_tubers",
        (
            lot.key,
            lot.name,
            lot.grower,
            lot.variety,
            delta.first_time_s,
            delta.last_time_s,
            delta.unseen_mm,
            delta.unseen_tuber_count,
        ),
    )
    (lot_id,) = database.execute("SELECT id FROM lots WHERE key = ?", (lot.key,)).fetchone()
    database.executemany(
        "INSERT INTO totals VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
        "tubers = tubers + excluded.tubers, weight_g = weight_g + excluded.weight_g",
        [(lot_id, *key, tuber_count, delta.weights_g[key]) for key, tuber_count in delta.tuber_counts.items()],
    )
    database.executemany(
        "INSERT INTO in_force VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET tubers = tubers + excluded.tubers",
        [
            (
                lot_id,
                config.recipe,
                config.recipe_text,
                _encode_json(dict(config.sensitivity_overrides)),
                config.model,
                config.source,
                tuber_count,
            )
            for config, tuber_count in delta.config_counts.items()
        ],
    )
    database.executemany(
        "INSERT INTO fault_totals VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET times = times + excluded.times",
        [(lot_id, name, fault_count) for name, fault_count in delta.fault_counts.items()],
    )
    return lot_id


def _serialize_row_values(row: TuberRow) -> tuple[object, ...]:
    verdict = row.verdict
    return (
        round(row.y_mm, 1),
        encode_evidence(row.evidence),
        verdict.grade,
        _encode_json(verdict.reasons),
        verdict.bank,
        row.fate,
    )


_encode_json = json.JSONEncoder(separators=(",", ":")).encode


def _trim_thumbnails(database: sqlite3.Connection, lot_grade_pairs: set[tuple[int, str]], limit_bytes: float) -> None:
    delete_excess_sql = "DELETE FROM pictures WHERE rowid IN (SELECT rowid FROM pictures {} LIMIT -1 OFFSET ?)"
    database.executemany(
        delete_excess_sql.format("WHERE lot = ? AND grade = ? ORDER BY draw"),
        [(*lot_and_grade, THUMBNAILS_PER_GRADE) for lot_and_grade in lot_grade_pairs],
    )
    database.execute(
        delete_excess_sql.format("ORDER BY lot DESC"),
        (int(MAX_THUMBNAIL_FRACTION * limit_bytes / THUMBNAIL_SIZE_PX**2 / 3),),
    )


def _trim_oldest_rows(database: sqlite3.Connection, limit_bytes: float) -> None:
    """Delete the oldest fault and tuber rows. SQLite reuses the pages, so the file stops growing. Totals remain."""
    database.execute("DELETE FROM faults WHERE id <= (SELECT max(id) FROM faults) - ?", (MAX_FAULT_ROWS,))
    delete_oldest_sql = "DELETE FROM tubers WHERE id IN (SELECT id FROM tubers ORDER BY id LIMIT ?)"
    for _ in range(20):  # bounds the transaction after `limit_bytes` is lowered; later commits trim the rest
        if database.execute(USED_BYTES_QUERY).fetchone()[0] <= 0.9 * limit_bytes:
            return
        database.execute(delete_oldest_sql, (TRIM_ROW_COUNT,))
