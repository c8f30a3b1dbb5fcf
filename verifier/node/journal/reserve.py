"""Disk space held back for open duties, so that a disk which fills up cannot cost a commit or a reveal."""

import errno
import os
import shutil
import sqlite3
from pathlib import Path

_BASE_BYTES = 8 << 20


def is_disk_full(error: BaseException) -> bool:
    if isinstance(error, sqlite3.OperationalError):
        return getattr(error, "sqlite_errorcode", 0) & 0xFF in (
            sqlite3.SQLITE_FULL,
            sqlite3.SQLITE_IOERR,
            sqlite3.SQLITE_CANTOPEN,
        )
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def bytes_for_duty(generated_tokens: int, top_k: int) -> int:
    """Both sides' values, which pass through SQLite's log as well as its file, and some other pages."""
    return 4 * generated_tokens * (16 * top_k + 32) + (512 << 10)


class Reserve:
    """A file of allocated blocks. It is given back piece by piece, just ahead of a write that needs it."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "reserve"

    def hold(self, duty_bytes: int, leaving_free: int = 0) -> bool:
        """Resize it for these duties. False if the disk cannot also keep `leaving_free` bytes."""
        self._path.touch(0o600)
        wanted, held = _BASE_BYTES + duty_bytes, self._path.stat().st_size
        if wanted <= held:
            os.truncate(self._path, wanted)
        free_after = shutil.disk_usage(self._path).free - max(0, wanted - held)
        if wanted <= held or free_after < 0:
            return free_after >= leaving_free
        try:
            with self._path.open("r+b") as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, wanted)
                else:
                    file.seek(held)
                    file.write(bytes(wanted - held))
        except OSError as error:
            if not is_disk_full(error):
                raise
            return False
        return free_after >= leaving_free

    def release(self, size: int) -> bool:
        """False if nothing was left to give."""
        if held := self._path.stat().st_size if self._path.exists() else 0:
            os.truncate(self._path, max(0, held - size))
        return held > 0
