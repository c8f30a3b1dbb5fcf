"""Compiled kernels on disk, which saves every later start a third of a second."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

folder: Path | None = None  # set by whoever owns the cache

_DIGEST_BYTES = sha256().digest_size


@cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))


def kept(description: str, build: Callable[[], bytes]) -> bytes:
    """A file begins with the hash of the rest, so one that is torn or damaged is built again."""
    if folder is None:
        return build()
    path = folder / sha256(_sources() + description.encode()).hexdigest()
    with suppress(OSError):
        stored = path.read_bytes()
        if sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = build()
    with suppress(OSError):  # a full disk must not stop a duty
        folder.mkdir(0o700, parents=True, exist_ok=True)
        path.write_bytes(sha256(code).digest() + code)
    return code
