"""Moving a node: its whole state in one encrypted file, which retires the folder that it came from."""

import io
import os
import sqlite3
import tarfile
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO, Any

from nacl import bindings, pwhash
from nacl.exceptions import CryptoError

from verifier.errors import BadInput
from verifier.files import sync_folder, write_file
from verifier.node.journal.database import (
    JOURNAL_FILE,
    open_for_reading,
    read_meta,
    read_version,
    require_owner,
)
from verifier.node.journal.lock import lock_state
from verifier.node.journal.store import Journal, remove_stray_copies

_MAGIC = b"verifier-journal-export 1\n"
_FOLDERS = "receipts", "tasks", "manifests"
_SNAPSHOT = f".{JOURNAL_FILE}.snapshot"
_CHUNK = 1 << 20
_FINAL = bindings.crypto_secretstream_xchacha20poly1305_TAG_FINAL


def _key(password: str, salt: bytes) -> bytes:
    return pwhash.argon2id.kdf(32, password.encode(), salt, opslimit=3, memlimit=256 << 20)


class _Sealer(io.RawIOBase):
    """libsodium's secretstream. Each chunk is behind its length, and the last is marked."""

    def __init__(self, file: IO[bytes], password: str) -> None:
        self._file, self._state = file, bindings.crypto_secretstream_xchacha20poly1305_state()
        salt = os.urandom(pwhash.argon2id.SALTBYTES)
        header = bindings.crypto_secretstream_xchacha20poly1305_init_push(self._state, _key(password, salt))
        file.write(_MAGIC + salt + header)

    def write(self, data: Any, tag: int = 0) -> int:
        sealed = bindings.crypto_secretstream_xchacha20poly1305_push(self._state, bytes(data), tag=tag)
        self._file.write(len(sealed).to_bytes(4) + sealed)
        return len(data)


def _unseal(file: IO[bytes], password: str) -> Iterator[bytes]:
    if file.read(len(_MAGIC)) != _MAGIC:
        raise BadInput(f"{file.name} is not a journal export of version 1")
    state, tag = bindings.crypto_secretstream_xchacha20poly1305_state(), 0
    try:
        salt, header = file.read(pwhash.argon2id.SALTBYTES), file.read(24)
        bindings.crypto_secretstream_xchacha20poly1305_init_pull(state, header, _key(password, salt))
        while tag != _FINAL:
            sealed = file.read(min(int.from_bytes(file.read(4)), 2 * _CHUNK))
            data, tag = bindings.crypto_secretstream_xchacha20poly1305_pull(state, sealed)
            yield data
    except CryptoError:
        raise BadInput(
            f"cannot open {file.name}: the password is wrong, or the file is damaged or cut short"
        ) from None


def _pack(journal: Journal, sealer: _Sealer) -> None:
    state_dir = journal.state_dir
    try:
        journal.copy_to(state_dir / _SNAPSHOT)
        with tarfile.open(fileobj=sealer, mode="w|", bufsize=_CHUNK) as archive:
            archive.add(state_dir / _SNAPSHOT, JOURNAL_FILE)
            for name in filter(lambda name: (state_dir / name).exists(), _FOLDERS):
                archive.add(state_dir / name, name)
    finally:
        remove_stray_copies(state_dir)


def _flush(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())


def export_journal(state_dir: Path, target: Path, password: str) -> int:
    """Gives the number of open duties.

    The source is retired when all but the file's last mark is on disk, and the file gets its name after
    that. So a crash leaves neither two live copies nor a short file that passes for the export.
    """
    open_for_reading(state_dir).close()
    partial = target.with_name(f".{target.name}.partial")
    with Journal(state_dir) as journal:
        if journal.problem:
            raise BadInput(f"{journal.problem}, so it cannot be retired; copy the folder and export the copy")
        if not target.parent.is_dir():
            raise BadInput(f"there is no folder {target.parent} to write the export in")
        if target.exists():
            raise BadInput(f"{target} already exists; choose another file")
        was_retired = journal.meta().get("retired")
        partial.unlink(missing_ok=True)
        try:
            with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                _pack(journal, sealer := _Sealer(file, password))
                _flush(file)
                journal.set_meta(retired=time.time())
                sealer.write(b"", _FINAL)
                _flush(file)
            partial.rename(target)
        except BaseException:
            partial.unlink(missing_ok=True)
            if not target.exists():
                journal.set_meta(retired=was_retired)
            raise
        sync_folder(target.parent)
        return len(journal.open_duties())


def _require_no_duties(state_dir: Path) -> None:
    """A start that failed leaves a journal with nothing in it, and that may be replaced."""
    path = state_dir / JOURNAL_FILE
    if path.exists() and path.stat().st_size:
        with closing(sqlite3.connect(path)) as connection:
            query = "SELECT 1 FROM duties UNION ALL SELECT 1 FROM workers"
            if read_version(connection, path) and connection.execute(query).fetchone():
                raise BadInput(f"{state_dir} already holds a journal; import into an empty folder")


def _revived(archive: tarfile.TarFile, source: Path, chain_id: str, operator: str) -> tuple[bytes, int]:
    """The journal's file, fit to run again, and its number of open duties. It is only ever in memory."""
    stored = archive.extractfile(JOURNAL_FILE)
    assert stored
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.deserialize(stored.read())
        read_version(connection, source)
        with connection:
            connection.execute("DELETE FROM meta WHERE key = 'retired'")
        require_owner(read_meta(connection), chain_id, operator)
        (count,) = connection.execute("SELECT count(*) FROM duties WHERE outcome IS NULL").fetchone()
        return connection.serialize(), count


def import_journal(source: Path, state_dir: Path, password: str, chain_id: str, operator: str) -> int:
    """Gives the number of open duties.

    The archive is decrypted into a file with no name, and checked whole. Each part then goes straight to
    its place, and the journal last. So a crash leaves no stray copy, and the import can be run again.
    """
    with lock_state(state_dir), tempfile.TemporaryFile(dir=state_dir) as plain:
        remove_stray_copies(state_dir)
        _require_no_duties(state_dir)
        with source.open("rb") as sealed:
            plain.writelines(_unseal(sealed, password))
        plain.seek(0)
        with tarfile.open(fileobj=plain) as archive:
            journal, count = _revived(archive, source, chain_id, operator)
            folders = (member for member in archive if member.name != JOURNAL_FILE)
            archive.extractall(state_dir, folders, filter="data")
        os.sync()
        for side_file in state_dir.glob(f"{JOURNAL_FILE}-*"):
            side_file.unlink()
        write_file(state_dir / JOURNAL_FILE, journal, durable=True)
    return count
