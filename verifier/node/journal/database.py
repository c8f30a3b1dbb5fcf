"""Opening the journal's SQLite file: to write, to look beside a node, or on a disk that takes no writes."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from verifier.errors import BadInput
from verifier.node.journal.upgrade import VERSION, upgrade

JOURNAL_FILE = "journal.sqlite"


def _connect(target: str) -> sqlite3.Connection:
    connection = sqlite3.connect(target, uri=True, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    return connection


@contextmanager
def _opening(path: Path, options: str) -> Iterator[sqlite3.Connection]:
    """The connection is closed only if setting it up fails."""
    connection = _connect(f"{path.absolute().as_uri()}?{options}")
    try:
        yield connection
    except BaseException:
        connection.close()
        raise


def read_version(connection: sqlite3.Connection, path: Path) -> int:
    try:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError as error:
        raise BadInput(f"{path} is not a journal: {error}") from None
    if version > VERSION:
        raise BadInput(f"{path} is journal version {version}; this release reads up to version {VERSION}")
    return version


def open_for_writing(state_dir: Path) -> sqlite3.Connection:
    path = state_dir / JOURNAL_FILE
    path.touch(0o600)  # SQLite gives its other files the same mode
    with _opening(path, "mode=rw") as connection:
        version = read_version(connection, path)
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
            "PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 16777216;"
        )
        upgrade(connection, version)
        # SQLite silently opens a file that it cannot write as read-only, and only a real write shows that.
        connection.execute(f"PRAGMA user_version = {VERSION}")
        return connection


def _as_current(connection: sqlite3.Connection, path: Path) -> sqlite3.Connection:
    """An earlier version is upgraded in memory, and its file stays as it is."""
    if not (version := read_version(connection, path)):
        raise _no_journal(path.parent)
    if version == VERSION:
        return connection
    with closing(connection):
        connection.backup(copy := _connect(":memory:"))
    upgrade(copy, version)
    return copy


def open_without_writing(state_dir: Path) -> sqlite3.Connection:
    """For when nobody can write. An ordinary reader could not, since it creates SQLite's side files."""
    path, log = state_dir / JOURNAL_FILE, state_dir / f"{JOURNAL_FILE}-wal"
    with _opening(path, "mode=ro&vfs=unix-none" if log.exists() else "immutable=1") as connection:
        connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # which keeps the log's index in memory
        return _as_current(connection, path)


def open_for_reading(state_dir: Path) -> sqlite3.Connection:
    """Safe beside a running node: it takes no lock that a writer waits for."""
    path = state_dir / JOURNAL_FILE
    if not path.exists():
        raise _no_journal(state_dir)
    try:
        with _opening(path, "mode=ro") as connection:
            return _as_current(connection, path)
    except sqlite3.OperationalError:
        return open_without_writing(state_dir)


def _no_journal(state_dir: Path) -> BadInput:
    return BadInput(f"there is no journal in {state_dir}; no node has run there yet")


def require_owner(meta: dict[str, str], chain_id: str, operator: str) -> None:
    """A new journal has no owner until its node has reached the chain."""
    if "retired" in meta:
        raise BadInput(
            "this journal was exported, and must never run again; import the export instead, "
            "or export it again if that file was not written"
        )
    for key, value in (("chain_id", chain_id), ("operator", operator)):
        if meta.get(key, value) != value:
            raise BadInput(f"the journal is for {key} {meta[key]}, but the settings say {value}")


def read_meta(connection: sqlite3.Connection) -> dict[str, str]:
    return dict(connection.execute("SELECT key, value FROM meta").fetchall())
