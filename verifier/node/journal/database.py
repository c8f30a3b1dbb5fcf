"""Opening the journal's SQLite file, to write or only to look."""

import sqlite3
from pathlib import Path

from verifier.errors import BadInput

JOURNAL_FILE = "journal.sqlite"
VERSION = 1


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode={mode}", uri=True, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    return connection


def _version(connection: sqlite3.Connection, path: Path) -> int:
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
    connection = _connect(path, "rw")
    version = _version(connection, path)
    connection.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA fullfsync = ON;"
        "PRAGMA secure_delete = ON; PRAGMA journal_size_limit = 16777216;"
    )
    if version == 0:
        schema = Path(__file__).with_name("schema.sql").read_text()
        connection.executescript(f"BEGIN; {schema} PRAGMA user_version = {VERSION}; COMMIT;")
    return connection


def open_for_reading(state_dir: Path) -> sqlite3.Connection:
    """Safe beside a running node: it takes no lock that a writer waits for."""
    path = state_dir / JOURNAL_FILE
    if path.exists():
        connection = _connect(path, "ro")
        if _version(connection, path):
            return connection
        connection.close()
    raise BadInput(f"there is no journal in {state_dir}; no node has run there yet")


def require_owner(meta: dict[str, str], chain_id: str, operator: str) -> None:
    """A new journal has no owner until its node has reached the chain."""
    if "retired" in meta:
        raise BadInput("this journal was exported, and must never run again; import the export instead")
    for key, value in (("chain_id", chain_id), ("operator", operator)):
        if meta.get(key, value) != value:
            raise BadInput(f"the journal is for {key} {meta[key]}, but the settings say {value}")


def read_meta(connection: sqlite3.Connection) -> dict[str, str]:
    return dict(connection.execute("SELECT key, value FROM meta").fetchall())
