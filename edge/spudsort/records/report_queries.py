"""Query lot reports. They are built from the `totals` table, so their cost is independent of the tuber count."""

import json
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import TypeVar

from spudsort.errors import InputError
from spudsort.labels import KEPT, UNINSPECTED
from spudsort.records.database import is_corruption_error, open_for_reading
from spudsort.records.hand_count_accuracy import SortingAccuracy, estimate_accuracy
from spudsort.records.value_types import SIZE_BAND_MM, HandCount, TotalsKey
from spudsort.sorting.fate import Fate

MAX_LISTED_EVENTS = 200  # applies to faults and to changes separately

GroupKeyT = TypeVar("GroupKeyT")


class CorruptDatabaseError(InputError):
    """The database cannot be read because it is corrupt."""


@dataclass(frozen=True, slots=True)
class LotSummary:
    lot_id: int
    name: str
    grower: str
    variety: str
    started_at: str
    last_active_at: str
    is_open: bool
    tuber_count: int  # detected and graded
    ejected_count: int
    weight_kg: float  # all weights are estimated from size


@dataclass(frozen=True, slots=True)
class Subtotal:
    tuber_count: int
    weight_kg: float


@dataclass(frozen=True, slots=True)
class GradingConfigUsage:
    """A grading configuration, and the number of the lot's tubers that were graded with it."""

    recipe: str
    recipe_text: str
    sensitivity_overrides: dict[str, float]
    model: str
    source: str
    tuber_count: int


@dataclass(frozen=True, slots=True)
class LotEvent:
    timestamp: str
    description: str


@dataclass(frozen=True, slots=True)
class LotReport(LotSummary):
    late_count: int
    unreached_count: int
    unfired_count: int
    uninspected_count: int  # tubers in piles, plus the estimated number on `unseen_mm` of belt
    unseen_mm: float
    grades: dict[str, Subtotal]
    reasons: dict[str, Subtotal]
    sizes_mm: dict[str, Subtotal]
    outlets: dict[str, Subtotal]
    grading_configs: list[GradingConfigUsage]
    fault_counts: dict[str, int]
    events: list[LotEvent]
    hand_counts: dict[str, HandCount]
    accuracy: SortingAccuracy | None

    @property
    def missed_count(self) -> int:
        """The number of rejects that were not ejected."""
        return self.late_count + self.unreached_count + self.unfired_count


@dataclass(frozen=True, slots=True)
class Thumbnail:
    grade: str
    reason: str
    pixels: bytes


def list_lots(path: Path, max_count: int) -> list[LotSummary]:
    """Return summaries of the latest `max_count` lots, newest first."""
    with read_snapshot(path) as database:
        query = "SELECT id FROM lots ORDER BY id DESC LIMIT ?"
        return [_query_summary(database, lot_id) for (lot_id,) in database.execute(query, (max_count,)).fetchall()]


def read_lots(path: Path, name: str | None = None) -> list[LotReport]:
    """Return reports, oldest first, of all lots or of the lots that match `name` (ignoring case, else as an ID)."""
    with read_snapshot(path) as database:
        lots = database.execute("SELECT id, name FROM lots ORDER BY id").fetchall()
        if name is not None:
            search_text = name.strip().casefold()
            name_matches = [(lot_id, lot_name) for lot_id, lot_name in lots if lot_name.casefold() == search_text]
            lots = name_matches or [(lot_id, lot_name) for lot_id, lot_name in lots if str(lot_id) == search_text]
            if not lots:
                raise InputError(f"{path}: has no lot {name!r}. Give a name or number that spudsort report lists.")
        return [_query_report(database, lot_id) for lot_id, _ in lots]


def read_lot(path: Path, lot_id: int) -> LotReport | None:
    with read_snapshot(path) as database:
        exists = 0 < lot_id < 2**63 and database.execute("SELECT 1 FROM lots WHERE id = ?", (lot_id,)).fetchone()
        return _query_report(database, lot_id) if exists else None


def read_thumbnails(path: Path, lot_id: int) -> list[Thumbnail]:
    with read_snapshot(path) as database:
        query = "SELECT grade, reason, pixels FROM pictures WHERE lot = ? ORDER BY grade, draw"
        return [Thumbnail(*row) for row in database.execute(query, (lot_id,))]


@contextmanager
def read_snapshot(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a read transaction on the database at `path`, and convert its errors to `InputError`."""
    try:
        with closing(open_for_reading(path)) as database:
            database.execute("BEGIN")  # a consistent snapshot while the daemon writes
            yield database
    except (sqlite3.Error, ValueError, TypeError, OverflowError) as error:  # corrupt values raise the last three
        if not isinstance(error, sqlite3.Error) or is_corruption_error(error):
            raise CorruptDatabaseError(f"{path}: cannot be read ({error}). Restore it from a backup.") from error
        raise InputError(f"{path}: cannot be read ({error}). Use sudo, or join the group spudsort.") from error


def _query_summary(database: sqlite3.Connection, lot_id: int) -> LotSummary:
    name, grower, variety, started_at, last_at, is_open = database.execute(
        "SELECT name, grower, variety, started_at, last_at, open FROM lots WHERE id = ?", (lot_id,)
    ).fetchone()
    tuber_count, ejected_count, weight_g = database.execute(
        "SELECT total(tubers), total(tubers * (fate = ?)), total(weight_g) FROM totals WHERE lot = ?",
        (Fate.EJECTED.value, lot_id),
    ).fetchone()
    return LotSummary(
        lot_id=lot_id,
        name=name,
        grower=grower,
        variety=variety,
        started_at=_format_local_time(started_at),
        last_active_at=_format_local_time(last_at),
        is_open=bool(is_open),
        tuber_count=int(tuber_count),
        ejected_count=int(ejected_count),
        weight_kg=_convert_to_kg(weight_g),
    )


def _query_report(database: sqlite3.Connection, lot_id: int) -> LotReport:
    def select_rows(columns: str, table: str, order_clause: str = "") -> sqlite3.Cursor:
        return database.execute(f"SELECT {columns} FROM {table} WHERE lot = ? {order_clause}", (lot_id,))

    totals_columns = "grade, reason, band_mm, bank, fate, tubers, weight_g"
    totals = [
        (TotalsKey(*key_values), tuber_count, weight_g)
        for *key_values, tuber_count, weight_g in select_rows(totals_columns, "totals")
    ]

    def group_totals(get_group: Callable[[TotalsKey], GroupKeyT]) -> dict[GroupKeyT, Subtotal]:
        tuber_counts = Counter[GroupKeyT]()
        weights_g = dict[GroupKeyT, float]()
        for key, tuber_count, weight_g in totals:
            group = get_group(key)
            tuber_counts[group] += tuber_count
            weights_g[group] = weights_g.get(group, 0) + weight_g
        return {
            group: Subtotal(tuber_count, _convert_to_kg(weights_g[group]))
            for group, tuber_count in tuber_counts.most_common()
            if tuber_count
        }

    empty_subtotal = Subtotal(0, 0)
    summary = _query_summary(database, lot_id)
    unseen_mm, unseen_count = database.execute(
        "SELECT unseen_mm, unseen_tubers FROM lots WHERE id = ?", (lot_id,)
    ).fetchone()
    grades = group_totals(lambda key: key.grade)
    fates = group_totals(lambda key: key.fate)
    size_bands = sorted(group_totals(lambda key: key.band_mm).items())
    outlets = {KEPT: empty_subtotal} | group_totals(lambda key: key.bank if key.fate == Fate.EJECTED.value else KEPT)
    outlet_totals = {
        outlet: subtotal.tuber_count + round(unseen_count) * (outlet == KEPT) for outlet, subtotal in outlets.items()
    }
    hand_counts = {
        outlet: HandCount(good_count, bad_count)
        for outlet, good_count, bad_count in select_rows("outlet, good, bad", "hand_counts")
    }
    newest_first_clause = f"ORDER BY id DESC LIMIT {MAX_LISTED_EVENTS}"
    events = [*select_rows("at, what", "changes", newest_first_clause)] + [
        (wall_time_s, f"Fault {name}: {detail}" if is_raised else f"Fault {name} cleared")
        for wall_time_s, name, detail, is_raised in select_rows(
            "at, name, detail, raised", "faults", newest_first_clause
        )
    ]
    config_rows = select_rows("recipe, recipe_text, adjusted, model, source, tubers", "in_force", "ORDER BY rowid")
    return LotReport(
        lot_id=summary.lot_id,
        name=summary.name,
        grower=summary.grower,
        variety=summary.variety,
        started_at=summary.started_at,
        last_active_at=summary.last_active_at,
        is_open=summary.is_open,
        tuber_count=summary.tuber_count,
        ejected_count=summary.ejected_count,
        weight_kg=summary.weight_kg,
        late_count=fates.get(Fate.LATE.value, empty_subtotal).tuber_count,
        unreached_count=fates.get(Fate.UNREACHED.value, empty_subtotal).tuber_count,
        unfired_count=fates.get(Fate.UNFIRED.value, empty_subtotal).tuber_count,
        uninspected_count=grades.get(UNINSPECTED, empty_subtotal).tuber_count + round(unseen_count),
        unseen_mm=round(unseen_mm),
        grades=grades,
        reasons={reason: subtotal for reason, subtotal in group_totals(lambda key: key.reason).items() if reason},
        sizes_mm={f"{band_mm}-{band_mm + SIZE_BAND_MM}": subtotal for band_mm, subtotal in size_bands},
        outlets=outlets,
        grading_configs=[
            GradingConfigUsage(
                recipe=recipe,
                recipe_text=recipe_text,
                sensitivity_overrides=json.loads(overrides_json),
                model=model,
                source=source,
                tuber_count=tuber_count,
            )
            for recipe, recipe_text, overrides_json, model, source, tuber_count in config_rows
        ],
        fault_counts=dict(select_rows("name, times", "fault_totals").fetchall()),
        events=[LotEvent(_format_local_time(wall_time_s), description) for wall_time_s, description in sorted(events)],
        hand_counts=hand_counts,
        accuracy=estimate_accuracy(outlet_totals, hand_counts),
    )


def _format_local_time(wall_time_s: float) -> str:
    return datetime.fromtimestamp(wall_time_s).astimezone().isoformat(timespec="seconds")


def _convert_to_kg(weight_g: float) -> float:
    return round(weight_g / 1000, 2)
