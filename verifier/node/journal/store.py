"""The journal: whatever a message depends on is durable here before the message leaves."""

import sqlite3
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypeVar

from filelock import FileLock, Timeout

from verifier.errors import BadInput
from verifier.node.journal.database import open_for_writing, read_meta
from verifier.node.journal.record import DutyRecord
from verifier.node.journal.reserve import Reserve, is_disk_full

T = TypeVar("T")
OWN_VALUES, WORKER_VALUES = "own_values", "worker_values"
_THIS_DUTY = "task_id = ? AND verify_round = ?"


def lock_state(state_dir: Path) -> FileLock:
    """One process at a time. The kernel lets go of the lock when its holder dies."""
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = FileLock(state_dir / "lock", mode=0o600, thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise BadInput(f"another process is using the journal in {state_dir}") from None
    return lock


class Journal:
    """Every method is one transaction, and may be called from any thread."""

    def __init__(self, state_dir: Path) -> None:
        self.state_dir = state_dir
        self._file_lock = lock_state(state_dir)
        self._lock = threading.RLock()
        self.reserve = Reserve(state_dir)
        self._db = self._with_room(lambda: open_for_writing(state_dir))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._db.close()
        self._file_lock.release()

    def _with_room(self, action: Callable[[], T], size: int = 0) -> T:
        """On a full disk, draw on the reserve and try again."""
        while True:
            try:
                return action()
            except (sqlite3.OperationalError, OSError) as error:
                if not (is_disk_full(error) and self.reserve.release(2 * size + (256 << 10))):
                    raise

    def _write(self, *statements: tuple[str, Any], size: int = 0) -> None:
        def transaction() -> None:
            with self._db:
                for statement in statements:
                    self._db.execute(*statement)

        with self._lock:
            self._with_room(transaction, size)

    def _read(self, query: str, *parameters: object) -> list[sqlite3.Row]:
        with self._lock:
            return self._db.execute(query, parameters).fetchall()

    def _duties(self, where: str, *parameters: object) -> list[DutyRecord]:
        return [DutyRecord(**row) for row in self._read(f"SELECT * FROM duties WHERE {where}", *parameters)]

    def meta(self) -> dict[str, str]:
        with self._lock:
            return read_meta(self._db)

    def set_meta(self, **values: object) -> None:
        """None removes a key."""
        self._write(
            *(
                ("DELETE FROM meta WHERE key = ?", (key,))
                if value is None
                else ("INSERT OR REPLACE INTO meta VALUES (?, ?)", (key, str(value)))
                for key, value in values.items()
            )
        )

    def duty(self, task_id: str, verify_round: int) -> DutyRecord | None:
        return next(iter(self._duties(_THIS_DUTY, task_id, verify_round)), None)

    def open_duties(self) -> list[DutyRecord]:
        return self._duties("outcome IS NULL")

    def retained(self, height: int) -> list[DutyRecord]:
        """Ended duties whose retention is over, or whose Task was not yet final."""
        return self._duties(
            "outcome IS NOT NULL AND NOT pruned AND (prune_at IS NULL OR prune_at < ?)", height
        )

    @staticmethod
    def _step(duty: DutyRecord, step: str, height: int, detail: str) -> tuple[str, Any]:
        return "INSERT INTO steps VALUES (NULL, ?, ?, ?, ?, ?, ?)", (
            *duty.key,
            step,
            time.time(),
            height,
            detail,
        )

    def add(self, duty: DutyRecord, height: int) -> None:
        row = asdict(duty)
        insert = f"INSERT INTO duties ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})"
        self._write((insert, tuple(row.values())), self._step(duty, duty.step, height, ""))

    def update(
        self,
        duty: DutyRecord,
        changes: Mapping[str, Any],
        blobs: Mapping[str, bytes | None] | None = None,
        *,
        height: int = 0,
        detail: str = "",
    ) -> None:
        """A change of `step` is also logged. A blob is written once, and None removes it."""
        statements: list[tuple[str, Any]] = []
        if changes:
            columns = ", ".join(f"{name} = ?" for name in changes)
            statements.append(
                (f"UPDATE duties SET {columns} WHERE {_THIS_DUTY}", (*changes.values(), *duty.key))
            )
        if "step" in changes:
            statements.append(self._step(duty, changes["step"], height, detail))
        for name, data in (blobs or {}).items():
            if data is None:
                statements.append((f"DELETE FROM blobs WHERE {_THIS_DUTY} AND name = ?", (*duty.key, name)))
            else:
                statements.append(
                    ("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?, ?)", (*duty.key, name, data))
                )
        self._write(*statements, size=sum(len(data or b"") for data in (blobs or {}).values()))

    def blob(self, duty: DutyRecord, name: str) -> bytes | None:
        rows = self._read(f"SELECT data FROM blobs WHERE {_THIS_DUTY} AND name = ?", *duty.key, name)
        return rows[0][0] if rows else None

    def has_blob(self, duty: DutyRecord, name: str) -> bool:
        return bool(self._read(f"SELECT 1 FROM blobs WHERE {_THIS_DUTY} AND name = ?", *duty.key, name))

    def steps(self, duty: DutyRecord) -> list[sqlite3.Row]:
        return self._read(f"SELECT * FROM steps WHERE {_THIS_DUTY} ORDER BY id", *duty.key)

    def assess(
        self, duty: DutyRecord, assessment: str, pool: Callable[[str | None], tuple[str, str, int]]
    ) -> None:
        """Store an assessment, and add it once to its Worker's record.

        `pool` takes the stored record, and gives the new one with its decision and its count of Tasks.
        """
        with self._lock:
            statements: list[tuple[str, Any]] = [
                (f"UPDATE duties SET assessment = ? WHERE {_THIS_DUTY}", (assessment, *duty.key))
            ]
            if not self._read("SELECT 1 FROM pooled WHERE task_id = ?", duty.task_id):
                earlier = self._read("SELECT record FROM workers WHERE address = ?", duty.worker)
                row = duty.worker, *pool(earlier[0][0] if earlier else None)
                statements.append(("INSERT INTO pooled VALUES (?)", (duty.task_id,)))
                statements.append(("INSERT OR REPLACE INTO workers VALUES (?, ?, ?, ?)", row))
            self._write(*statements)

    def hold_space(self, duty_bytes: int, leaving_free: int) -> bool:
        with self._lock:
            return self.reserve.hold(duty_bytes, leaving_free)

    def checkpoint(self) -> None:
        """Empty SQLite's log, which may still hold rows that were deleted."""
        with self._lock:
            self._with_room(lambda: self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall())

    def copy_to(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        path.touch(0o600)
        self._read("VACUUM INTO ?", str(path))
