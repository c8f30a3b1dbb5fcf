"""One process at a time in a state folder. The kernel lets go of the lock when its holder dies."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from verifier.errors import BadInput

_PATIENCE_SECONDS = 1  # `is_locked` holds it for an instant


def _open(state_dir: Path, *, create: bool) -> int:
    """In a read-only folder that has no lock file, the folder itself is locked."""
    for flags in (os.O_RDWR | (os.O_CREAT if create else 0), os.O_RDONLY):
        with suppress(OSError):
            return os.open(state_dir / "lock", flags, 0o600)
    return os.open(state_dir, os.O_RDONLY)


def _take(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def lock_state(state_dir: Path) -> Iterator[None]:
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, give_up_at = _open(state_dir, create=True), time.monotonic() + _PATIENCE_SECONDS
    try:
        while not _take(descriptor, fcntl.LOCK_EX):
            if time.monotonic() > give_up_at:
                raise BadInput(f"another process is using the journal in {state_dir}")
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


def is_locked(state_dir: Path) -> bool:
    """Whether a node, or an export or import, is at work in the folder."""
    if not state_dir.is_dir():
        return False
    descriptor = _open(state_dir, create=False)
    try:
        return not _take(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)
