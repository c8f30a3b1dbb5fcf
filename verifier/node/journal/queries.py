"""Questions about duties, for the node's own connection and for a reader's beside it."""

import sqlite3

from verifier.node.journal.database import read_meta
from verifier.node.journal.record import DutyRecord

HAS_REVEALED, PRUNED_PAY = "has_revealed", "pruned_pay"  # keys of `meta`, which outlive the duties' rows


def find_duties(connection: sqlite3.Connection, where: str, *parameters: object) -> list[DutyRecord]:
    rows = connection.execute(f"SELECT * FROM duties WHERE {where}", parameters)
    return list(map(DutyRecord.from_row, rows))


def unfinished(connection: sqlite3.Connection) -> list[DutyRecord]:
    """What a node takes up again when it starts."""
    return find_duties(connection, "finished_at IS NULL")


def unsettled(connection: sqlite3.Connection, height: int | None = None) -> list[DutyRecord]:
    """Duties that have ended, and whose Task had not settled at `height`, or has not yet."""
    waiting = "finished_at IS NULL AND outcome IS NOT NULL AND settled_height IS NULL"
    return find_duties(connection, f"({waiting}) OR settled_height > ?", height)


def has_revealed(connection: sqlite3.Connection) -> bool:
    """Whether this chain has ever taken a reveal of ours, which shows that we speak its wire."""
    return HAS_REVEALED in read_meta(connection)


def earned(connection: sqlite3.Connection) -> int:
    """What all of this journal's duties have paid."""
    (kept,) = connection.execute("SELECT sum(paid) FROM duties WHERE settled_height > 0").fetchone()
    return int(kept or 0) + int(read_meta(connection).get(PRUNED_PAY, 0))
