"""Write tubers, faults and changes to the database on a writer thread, so that disk I/O cannot delay a shot."""

import bisect
import logging
import random
import sqlite3
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import cv2

from spudsort.errors import InputError
from spudsort.files import rename_with_timestamp
from spudsort.records.database import (
    DATABASE_ERRORS,
    DATABASE_FILE_SUFFIXES,
    THUMBNAIL_SIZE_PX,
    is_corruption_error,
    open_for_writing,
)
from spudsort.records.full_disk import RESERVE_BYTES, SpaceReserve, describe_loss, read_loss_markers, write_loss_marker
from spudsort.records.value_types import (
    GradingConfig,
    HandCount,
    Lot,
    TotalsKey,
    get_main_reason,
    get_size_band_mm,
)
from spudsort.records.write_batch import THUMBNAILS_PER_GRADE, LotDelta, TuberRow, WriteBatch, write_batch
from spudsort.sorting.fate import Fate
from spudsort.sorting.sorter import GradedTuber

COMMIT_INTERVAL_S = 0.5
RETRY_INTERVAL_S = 5.0  # each retry serializes the whole backlog, which takes CPU time from the sorter

log = logging.getLogger(__name__)


class Recorder:
    """Buffers records, and commits them to the database at `path`, which is trimmed to `limit_mb`.

    While no lot is named, each local calendar day is a lot, named by its date. `wall_clock` returns Unix time.
    """

    def __init__(self, path: Path, limit_mb: float, wall_clock: Callable[[], float] = time.time) -> None:
        self.path = path
        self.error_message: str | None = None
        self.failure: str | None = None  # set, with `error_message`, while writes raise an unexpected exception
        loss_markers = read_loss_markers(path)
        self.notice: str | None = " ".join(loss_markers.values()) or None  # reports lost records to the operator
        self._loss_markers = list(loss_markers)
        if self.notice:
            log.warning("%s", self.notice)
        self._limit_bytes = limit_mb * 1e6
        self._wall_clock = wall_clock
        self._reserve = SpaceReserve(path, min(RESERVE_BYTES, int(self._limit_bytes)))
        self._database: sqlite3.Connection | None = None
        self._id_offset = 0
        self._needs_integrity_check = False
        self._named_lot: Lot | None = None
        self._grading_config: GradingConfig | None = None
        self._recent_lots: deque[tuple[int, Lot]] = deque(maxlen=100)  # (first tuber ID, lot)
        self._sampling_keys: defaultdict[str, list[float]] = defaultdict(list)  # this lot's lowest, by grade
        self._incoming_batch = WriteBatch()
        self._pending_batch = WriteBatch()
        self._batch_lock = threading.Lock()
        self._write_lock = threading.RLock()
        self._stop_event = threading.Event()
        self.flush()
        self._writer_thread = threading.Thread(target=self._run_writer_loop, name="records", daemon=True)
        self._writer_thread.start()

    def set_context(self, lot: Lot | None, grading_config: GradingConfig) -> None:
        """Record subsequent tubers under `lot` (None for the daily lot) and `grading_config`."""
        with self._batch_lock:
            if self._grading_config:
                self._touch_current_lot()  # updates the end time of the previous lot
            is_first_call = self._grading_config is None
            self._named_lot = lot
            self._grading_config = grading_config
            current_lot, wall_time_s, _ = self._touch_current_lot()
            if is_first_call and self.notice:
                self._incoming_batch.changes.append((current_lot, wall_time_s, self.notice))

    def add_tubers(self, tubers: Iterable[GradedTuber]) -> None:
        for tuber in tubers:
            with self._batch_lock:
                lot, wall_time_s, delta = self._touch_current_lot()
                if not self._recent_lots or self._recent_lots[-1][1] != lot:
                    self._recent_lots.append((tuber.tuber_id, lot))
                    self._sampling_keys.clear()
                _update_totals(delta, tuber, tuber.fate, 1)
                if self._grading_config:
                    delta.config_counts[self._grading_config] += 1
                row = TuberRow(
                    lot=lot,
                    tuber_id=tuber.tuber_id,
                    wall_time_s=wall_time_s,
                    y_mm=tuber.motion.y_mm,
                    evidence=tuber.evidence,
                    verdict=tuber.verdict,
                    fate=tuber.fate.value,
                )
                self._incoming_batch.rows.append(row)
                self._sample_thumbnail(lot, tuber)

    def mark_not_ejected(self, tuber: GradedTuber) -> None:
        """Correct the record of `tuber` from `Fate.EJECTED` to `tuber.fate`."""
        lot = next(
            (lot for first_tuber_id, lot in reversed(self._recent_lots) if first_tuber_id <= tuber.tuber_id),
            self._recent_lots[0][1],
        )
        with self._batch_lock:
            delta = self._incoming_batch.touch_lot(lot, self._wall_clock())
            _update_totals(delta, tuber, Fate.EJECTED, -1)
            _update_totals(delta, tuber, tuber.fate, 1)
            self._incoming_batch.corrections.append((tuber.tuber_id, tuber.fate.value))

    def add_unseen_belt(self, belt_mm: float, tuber_count: float) -> None:
        """Record `belt_mm` of belt that passed without detection, and the estimated `tuber_count` on it."""
        with self._batch_lock:
            _, _, delta = self._touch_current_lot()
            delta.unseen_mm += belt_mm
            delta.unseen_tuber_count += tuber_count

    def add_fault(self, name: str, detail: str, *, raised: bool) -> None:
        with self._batch_lock:
            lot, wall_time_s, delta = self._touch_current_lot()
            delta.fault_counts.update([name] * raised)
            self._incoming_batch.faults.append((lot, wall_time_s, name, detail, raised))

    def add_change(self, description: str) -> None:
        with self._batch_lock:
            lot, wall_time_s, _ = self._touch_current_lot()
            self._incoming_batch.changes.append((lot, wall_time_s, description))

    def save_hand_counts(self, lot_id: int, counts: Mapping[str, HandCount]) -> None:
        """Replace the hand counts of lot `lot_id`. Blocks on disk I/O, so do not call it on the sorting thread."""
        rows = [(lot_id, outlet, count.good_count, count.bad_count) for outlet, count in counts.items()]
        with self._write_lock:
            try:
                with self._connect() as database:
                    database.execute("DELETE FROM hand_counts WHERE lot = ?", (lot_id,))
                    database.executemany("INSERT INTO hand_counts VALUES (?, ?, ?, ?)", rows)
            except (*DATABASE_ERRORS, OSError) as error:
                raise InputError(f"The counts cannot be saved ({error}). Note them down, and try later.") from error

    def request_integrity_check(self) -> None:
        """Check the whole file at the next flush. A reader may find corruption in pages that the writer never uses."""
        self._needs_integrity_check = True

    def flush(self) -> None:
        """Commit the pending records. On a database error they stay pending, and `error_message` is set."""
        with self._write_lock:
            with self._batch_lock:
                batch, self._incoming_batch = self._incoming_batch, WriteBatch()
                is_notice_queued = self._grading_config is not None
            self._pending_batch.merge_from(batch)
            if not self._try_write():
                self._try_write()
            if self.error_message is None and not self._stop_event.is_set():
                self._reserve.allocate_space()
            while self.error_message is None and is_notice_queued and self._loss_markers:
                with suppress(OSError):
                    self._loss_markers.pop().unlink()

    def close(self) -> None:
        """Flush and stop the writer. If tubers cannot be saved, write a loss marker and raise `InputError`."""
        self._stop_event.set()
        self._writer_thread.join()
        self._reserve.release_space()
        try:
            self._flush_and_report_failure()
            if self.error_message:
                self._save_partial_batch()
        finally:
            self._disconnect()

    def _save_partial_batch(self) -> None:
        """Retry without the thumbnails, then with the totals alone, which need almost no space."""
        cause = self.error_message
        batch = self._pending_batch
        tuber_count = batch.tuber_count
        batch.thumbnails.clear()
        self._flush_and_report_failure()
        if self.error_message is None or not tuber_count:
            lost_items = "events and corrections" if self.error_message else "thumbnails"
            log.warning("%s: pending %s are lost at shutdown, as %s.", self.path, lost_items, cause)
            return
        self._pending_batch = WriteBatch(lot_deltas=batch.lot_deltas, open_lot=batch.open_lot)
        self._flush_and_report_failure()
        loss_counts = {
            "uncounted_tuber_count": tuber_count if self.error_message else 0,
            "missing_row_count": tuber_count,
        }
        write_loss_marker(self.path, wall_time_s=self._wall_clock(), **loss_counts)
        for lot, delta in batch.lot_deltas.items() if self.error_message else ():
            log.error("Unsaved totals of lot %r: %s", lot.name, _format_totals(delta))
        raise InputError(
            f"{self.path}: {describe_loss(**loss_counts)}, as {cause}. Free disk space, or replace a read-only card."
        )

    def _flush_and_report_failure(self) -> None:
        """Flush, and store an unexpected exception in `failure`. The batch stays pending for the next attempt."""
        try:
            self.flush()
        except Exception as error:
            failure = f"the recorder raised {type(error).__name__}: {error}"
            if failure != self.failure:
                log.exception("%s: %s", self.path, failure)
            self.error_message = self.failure = failure

    def _touch_current_lot(self) -> tuple[Lot, float, LotDelta]:
        """Update the current lot's last activity, and return the lot, the time and its delta. Requires the lock."""
        wall_time_s = self._wall_clock()
        local_date = time.strftime("%Y-%m-%d", time.localtime(wall_time_s))
        self._incoming_batch.open_lot = lot = self._named_lot or Lot(local_date, local_date)
        return lot, wall_time_s, self._incoming_batch.touch_lot(lot, wall_time_s)

    def _sample_thumbnail(self, lot: Lot, tuber: GradedTuber) -> None:
        """Reservoir sampling: queue the thumbnail if its random key is among the lowest of its lot and grade."""
        sampling_key = random.random()
        lowest_keys = self._sampling_keys[tuber.verdict.grade]
        if tuber.image is not None and (len(lowest_keys) < THUMBNAILS_PER_GRADE or sampling_key < lowest_keys[-1]):
            bisect.insort(lowest_keys, sampling_key)
            del lowest_keys[THUMBNAILS_PER_GRADE:]
            pixels = cv2.resize(tuber.image, (THUMBNAIL_SIZE_PX, THUMBNAIL_SIZE_PX)).tobytes()
            self._incoming_batch.thumbnails.append(
                (lot, tuber.verdict.grade, sampling_key, get_main_reason(tuber.verdict), pixels)
            )

    def _run_writer_loop(self) -> None:
        while not self._stop_event.wait(RETRY_INTERVAL_S if self.error_message else COMMIT_INTERVAL_S):
            self._flush_and_report_failure()

    def _try_write(self) -> bool:
        """Write the pending batch. Returns False if a corrupt database was quarantined, so the caller should retry."""
        try:
            database = self._connect()
            needs_check, self._needs_integrity_check = self._needs_integrity_check, False
            if needs_check and database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("PRAGMA quick_check failed")
            write_batch(database, self._pending_batch, self._id_offset, self._limit_bytes)
            self._pending_batch = WriteBatch()
            self.error_message = self.failure = None
        except (*DATABASE_ERRORS, OSError) as error:
            self._disconnect()
            if is_corruption_error(error):
                return not self._quarantine_database()
            # An error that is not an I/O error may be a symptom of corruption.
            self._needs_integrity_check |= not isinstance(error, sqlite3.OperationalError | OSError)
            self.error_message = f"the records cannot be written ({error})"
        return True

    def _connect(self) -> sqlite3.Connection:
        if self._database is None:
            self._database = open_for_writing(self.path)
            if not self._id_offset:
                self._id_offset = 1 + self._database.execute("SELECT coalesce(max(id), 0) FROM tubers").fetchone()[0]
        return self._database

    def _disconnect(self) -> None:
        if self._database is not None:
            self._database.close()
            self._database = None

    def _quarantine_database(self) -> bool:
        try:
            quarantine_path = rename_with_timestamp(self.path, "damaged", DATABASE_FILE_SUFFIXES)
        except OSError as error:
            self.error_message = f"the records are damaged and cannot be renamed ({error.strerror})"
            return False
        self.notice = (
            f"The records were damaged, and the file was renamed to {quarantine_path.name}. Totals restart from zero."
        )
        log.error("%s", self.notice)
        if self._grading_config:
            self.add_change(self.notice)
        return True


def _format_totals(delta: LotDelta) -> str:
    counts: Counter[str] = Counter()
    for key, tuber_count in delta.tuber_counts.items():
        counts[f"{key.grade} ({key.fate})"] += tuber_count
    return ", ".join(f"{tuber_count} {name}" for name, tuber_count in counts.items()) or "no tubers"


def _update_totals(delta: LotDelta, tuber: GradedTuber, fate: Fate, increment: int) -> None:
    verdict = tuber.verdict
    evidence = tuber.evidence
    key = TotalsKey(
        grade=verdict.grade,
        reason=get_main_reason(verdict),
        band_mm=get_size_band_mm(evidence.mesh_mm),
        bank=verdict.bank or "",
        fate=fate.value,
    )
    delta.tuber_counts[key] += increment
    delta.weights_g[key] += increment * evidence.weight_g
