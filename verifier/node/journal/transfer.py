"""Moving a node: its whole state in one encrypted file, which retires the folder that it came from."""

import io
import os
import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from nacl import bindings, pwhash
from nacl.exceptions import CryptoError

from verifier.errors import BadInput
from verifier.files import sync_folder
from verifier.node.journal.database import JOURNAL_FILE, open_for_reading, require_owner
from verifier.node.journal.store import Journal, lock_state

_MAGIC = b"verifier-journal-export 1\n"
_FOLDERS = "receipts", "tasks", "manifests"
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


def export_journal(state_dir: Path, target: Path, password: str) -> int:
    """Gives the number of open duties. The source is retired first, so no crash leaves two live copies."""
    open_for_reading(state_dir).close()
    with Journal(state_dir) as journal:
        was_retired = journal.meta().get("retired")
        try:
            file = os.fdopen(os.open(target, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
        except FileExistsError:
            raise BadInput(f"{target} already exists; choose another file") from None
        try:
            with file:
                journal.set_meta(retired=time.time())
                journal.copy_to(snapshot := state_dir / "snapshot.sqlite")
                sealer = _Sealer(file, password)
                with tarfile.open(fileobj=sealer, mode="w|", bufsize=_CHUNK) as archive:
                    archive.add(snapshot, JOURNAL_FILE)
                    for name in filter(lambda name: (state_dir / name).exists(), _FOLDERS):
                        archive.add(state_dir / name, name)
                sealer.write(b"", _FINAL)
                file.flush()
                os.fsync(file.fileno())
            sync_folder(target.parent)
        except BaseException:
            target.unlink()
            journal.set_meta(retired=was_retired)
            raise
        finally:
            (state_dir / "snapshot.sqlite").unlink(missing_ok=True)
        return len(journal.open_duties())


def _unpack(source: Path, password: str, staging: Path) -> None:
    with source.open("rb") as sealed, tempfile.TemporaryFile(dir=staging) as plain:
        plain.writelines(_unseal(sealed, password))
        plain.seek(0)
        with tarfile.open(fileobj=plain) as archive:
            archive.extractall(staging, filter="data")


def import_journal(source: Path, state_dir: Path, password: str, chain_id: str, operator: str) -> int:
    """Gives the number of open duties. The folder gets its journal last, once all else is in place."""
    with lock_state(state_dir), tempfile.TemporaryDirectory(dir=state_dir) as temporary:
        if (state_dir / JOURNAL_FILE).exists():
            raise BadInput(f"{state_dir} already holds a journal; import into an empty folder")
        staging = Path(temporary)
        _unpack(source, password, staging)
        with Journal(staging) as journal:
            journal.set_meta(retired=None)
            require_owner(journal.meta(), chain_id, operator)
            count = len(journal.open_duties())
        for name in filter(lambda name: (staging / name).exists(), _FOLDERS):
            shutil.copytree(staging / name, state_dir / name, dirs_exist_ok=True)
        os.sync()
        (staging / JOURNAL_FILE).replace(state_dir / JOURNAL_FILE)
        sync_folder(state_dir)
    return count
