"""The journal: what a duty has done and signed, so that a restart goes on from there."""

import sqlite3
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import astuple
from pathlib import Path
from typing import Self, TypeVar

from verifier.errors import BadInput
from verifier.node.journal import queries
from verifier.node.journal.database import JOURNAL_FILE, open_for_writing, open_without_writing, read_meta
from verifier.node.journal.lock import lock_state
from verifier.node.journal.record import DutyRecord, Passage, Step
from verifier.node.journal.reserve import Reserve, is_disk_full
from verifier.task.assessment.pool import WorkerRecord

T = TypeVar("T")
OWN_VALUES, WORKER_VALUES = "own_values", "worker_values"
WITHOUT_VALUES = dict.fromkeys((OWN_VALUES, WORKER_VALUES))
DISK_ERRORS = OSError, sqlite3.Error
_THIS_DUTY = "task_id = ? AND verify_round = ?"
_PRUNED_AT_ONCE = 500  # rows, so that an open duty never waits long for its turn


def remove_stray_copies(state_dir: Path) -> None:
    """Of the journal, which a killed export or import can leave."""
    for path in state_dir.glob(f".{JOURNAL_FILE}.*"):
        with suppress(OSError):
            path.unlink()


class Journal:
    """Every method is one transaction, and may be called from any thread.

    On a disk that takes no writes it still opens and reads. Writes then raise, and `problem` says why.
    """

    def __init__(self, state_dir: Path) -> None:
        self.state_dir = state_dir
        self.problem: str | None = None
        self.reserve = Reserve(state_dir)
        self._lock = threading.RLock()
        with ExitStack() as stack:
            stack.enter_context(lock_state(state_dir))
            remove_stray_copies(state_dir)
            try:
                self._db, self._is_writable = self._with_room(lambda: open_for_writing(state_dir)), True
            except (OSError, sqlite3.OperationalError):
                try:
                    self._db, self._is_writable = open_without_writing(state_dir), False
                except (BadInput, *DISK_ERRORS):
                    raise BadInput(f"{self.problem}, in {state_dir}") from None
            self._held = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._held, self._lock:
            self._db.close()

    def _with_room(self, action: Callable[[], T], size: int = 0) -> T:
        """On a full disk, draw on the reserve and try again."""
        while True:
            try:
                result = action()
            except DISK_ERRORS as error:
                with suppress(OSError):
                    if is_disk_full(error) and self.reserve.release(2 * size + (256 << 10)):
                        continue
                self.problem = f"the journal cannot be written: {getattr(error, 'strerror', None) or error}"
                raise
            self.problem = None
            return result

    def _transact(self, change: Callable[[sqlite3.Connection], T], size: int = 0) -> T:
        def transaction() -> T:
            if not self._is_writable:
                writable = open_for_writing(self.state_dir)
                self._db.close()
                self._db, self._is_writable = writable, True
            with self._db:
                return change(self._db)

        with self._lock:
            return self._with_room(transaction, size)

    def _ask(self, query: Callable[..., T], *arguments: object) -> T:
        with self._lock:
            return query(self._db, *arguments)

    def _rows(self, query: str, *parameters: object) -> list[sqlite3.Row]:
        with self._lock:
            return self._db.execute(query, parameters).fetchall()

    def heal(self) -> None:
        """Find out whether a disk that failed takes writes again."""
        if self.problem:
            with suppress(*DISK_ERRORS):
                self.set_meta(healed_at=time.time())

    def meta(self) -> dict[str, str]:
        return self._ask(read_meta)

    def set_meta(self, **values: object) -> None:
        """None removes a key."""
        self._transact(lambda db: _set_meta(db, values))

    def duty(self, task_id: str, verify_round: int) -> DutyRecord | None:
        return next(iter(self._ask(queries.find_duties, _THIS_DUTY, task_id, verify_round)), None)

    def open_duties(self) -> list[DutyRecord]:
        return self._ask(queries.find_duties, "outcome IS NULL")

    def unfinished(self) -> list[DutyRecord]:
        return self._ask(queries.unfinished)

    def unsettled(self, height: int | None = None) -> list[DutyRecord]:
        return self._ask(queries.unsettled, height)

    def has_revealed(self) -> bool:
        return self._ask(queries.has_revealed)

    def earned(self) -> int:
        return self._ask(queries.earned)

    def expired(self, height: int) -> list[DutyRecord]:
        """Finished duties that still hold evidence, although its retention ended before `height`."""
        return self._ask(queries.find_duties, "NOT pruned AND prune_at < ? AND +finished_at >= 0", height)

    def blob(self, duty: DutyRecord, name: str) -> bytes | None:
        rows = self._rows(f"SELECT data FROM blobs WHERE {_THIS_DUTY} AND name = ?", *duty.key, name)
        return rows[0][0] if rows else None

    def passages(self, duty: DutyRecord) -> list[Passage]:
        query = f"SELECT step, time, height, detail FROM steps WHERE {_THIS_DUTY} ORDER BY id"
        return [Passage(Step(step), *rest) for step, *rest in self._rows(query, *duty.key)]

    def put(self, duty: DutyRecord, height: int) -> None:
        """Store a duty at its first step."""
        self.write(duty, [Passage(duty.step, time.time(), height)])

    def write(
        self, duty: DutyRecord, passages: Sequence[Passage] = (), blobs: Mapping[str, bytes | None] = {}
    ) -> None:
        """The whole record, with its new steps and blobs. A blob is written once, and None removes it."""

        def change(db: sqlite3.Connection) -> None:
            _write_record(db, duty)
            _write_passages(db, duty, passages)
            _write_blobs(db, duty, blobs)
            _pool_assessment(db, duty)
            if any(passage.step == Step.REVEALED for passage in passages):
                _set_meta(db, {queries.HAS_REVEALED: 1})

        self._transact(change, sum(len(data or b"") for data in blobs.values()))

    def forget(self, finished_before: float) -> int:
        """Delete the rows of old duties whose evidence has gone, and give their number.

        The duty with the newest step stays, since step ids are cursors and must never be given out again.
        """

        def change(db: sqlite3.Connection) -> int:
            rows = db.execute(
                "SELECT task_id, verify_round, paid FROM duties WHERE pruned AND finished_at < ? AND "
                "task_id IS NOT (SELECT task_id FROM steps ORDER BY id DESC LIMIT 1) LIMIT ?",
                (finished_before, _PRUNED_AT_ONCE),
            ).fetchall()
            for table in ("duties", "steps", "blobs"):
                db.executemany(f"DELETE FROM {table} WHERE {_THIS_DUTY}", (row[:2] for row in rows))
            db.executemany("DELETE FROM pooled WHERE task_id = ?", (row[:1] for row in rows))
            if paid := sum(row["paid"] or 0 for row in rows):
                _set_meta(db, {queries.PRUNED_PAY: paid + int(read_meta(db).get(queries.PRUNED_PAY, 0))})
            return len(rows)

        if not self._rows("SELECT 1 FROM duties WHERE pruned AND finished_at < ? LIMIT 1", finished_before):
            return 0
        return self._transact(change)

    def hold_space(self, duty_bytes: int, leaving_free: int) -> bool:
        with self._lock, suppress(OSError):
            return self.reserve.hold(duty_bytes, leaving_free)
        return False

    def checkpoint(self) -> None:
        """Empty SQLite's log, which may still hold rows that were deleted."""
        self._transact(lambda db: db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall())

    def copy_to(self, path: Path) -> None:
        path.touch(0o600)
        self._rows("VACUUM INTO ?", str(path))


def _set_meta(db: sqlite3.Connection, values: Mapping[str, object]) -> None:
    for key, value in values.items():
        if value is None:
            db.execute("DELETE FROM meta WHERE key = ?", (key,))
        else:
            db.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, str(value)))


def _write_record(db: sqlite3.Connection, duty: DutyRecord) -> None:
    row = duty.to_row()
    db.execute(
        f"INSERT INTO duties ({', '.join(row)}) VALUES ({', '.join(f':{name}' for name in row)}) "
        f"ON CONFLICT (task_id, verify_round) DO UPDATE SET {', '.join(f'{name} = :{name}' for name in row)}",
        row,
    )


def _write_passages(db: sqlite3.Connection, duty: DutyRecord, passages: Sequence[Passage]) -> None:
    """A step that is taken up again after a restart is listed once."""
    for passage in passages:
        query = f"SELECT step, detail FROM steps WHERE {_THIS_DUTY} ORDER BY id DESC LIMIT 1"
        if tuple(db.execute(query, duty.key).fetchone() or ()) != (passage.step, passage.detail):
            db.execute("INSERT INTO steps VALUES (NULL, ?, ?, ?, ?, ?, ?)", (*duty.key, *astuple(passage)))


def _write_blobs(db: sqlite3.Connection, duty: DutyRecord, blobs: Mapping[str, bytes | None]) -> None:
    for name, data in blobs.items():
        if data is None:
            db.execute(f"DELETE FROM blobs WHERE {_THIS_DUTY} AND name = ?", (*duty.key, name))
        else:
            db.execute("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?, ?)", (*duty.key, name, data))


def _pool_assessment(db: sqlite3.Connection, duty: DutyRecord) -> None:
    """Add the Task to its Worker's record, once."""
    if duty.assessment and db.execute("INSERT OR IGNORE INTO pooled VALUES (?)", (duty.task_id,)).rowcount:
        stored = db.execute("SELECT record FROM workers WHERE address = ?", (duty.worker,)).fetchone()
        earlier = WorkerRecord.model_validate_json(stored[0]) if stored else WorkerRecord()
        record = earlier.with_task(duty.assessment)
        row = duty.worker, record.model_dump_json(), record.decision, record.tasks
        db.execute("INSERT OR REPLACE INTO workers VALUES (?, ?, ?, ?)", row)
