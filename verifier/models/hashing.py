"""SHA-256 of model files, in parallel, remembered so that a restart does not read them again."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from verifier.files import cache_dir, write_file
from verifier.progress import progress

_BLOCK = 4 << 20
_CLOCK_TICK_NS = 50_000_000  # a write this soon after the last one may leave the file's times unchanged


def _memo(path: Path) -> Path:
    """Named for the file's identity. Any write moves its ctime, which no program can set back."""
    status = path.stat()
    identity = path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return cache_dir() / "sha256" / sha256(repr(identity).encode()).hexdigest()


def _remembered(path: Path) -> bytes | None:
    with suppress(OSError):
        if len(digest := _memo(path).read_bytes()) == 32:
            return digest
    return None


def _read(path: Path, advance: Callable[[int], None]) -> bytes:
    memo, hasher = _memo(path), sha256()
    settled = time.time_ns() - path.stat().st_ctime_ns > _CLOCK_TICK_NS
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK):
            hasher.update(block)
            advance(len(block))
    if settled and _memo(path) == memo:
        with suppress(OSError):  # a read-only cache only costs time
            write_file(memo, hasher.digest())
    return hasher.digest()


def hash_files(paths: Sequence[Path], *, reread: bool = False) -> list[bytes]:
    digests = {path: digest for path in paths if not reread and (digest := _remembered(path))}
    if unread := [path for path in paths if path not in digests]:
        total = sum(path.stat().st_size for path in unread)
        with (
            progress("Hashing the model", total, in_bytes=True) as advance,
            ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool,
        ):
            digests.update(zip(unread, pool.map(lambda path: _read(path, advance), unread), strict=True))
    return [digests[path] for path in paths]
