"""Reading and writing the user's files: private, atomic and bounded."""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from verifier.errors import BadInput


def cache_dir() -> Path:
    """Holds only what can be rebuilt: file hashes and compiled kernels."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "verifier"
    return Path(os.environ.get("VERIFIER_CACHE") or default)


def as_id_prefix(target: str) -> str | None:
    """For an argument that is a path, a Task's id or the start of one. A path of that name comes first."""
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{8,64})", target.lower())
    return match[1] if match and not Path(target).exists() else None


def as_task_id(target: str) -> bytes | None:
    if not (prefix := as_id_prefix(target)):
        return None
    if len(prefix) < 64:
        raise BadInput(
            f"{target} is neither a path nor a whole Task id of 64 hex digits; "
            f"`verifier status {target}` prints the rest of one of your own"
        )
    return bytes.fromhex(prefix)


def read_bounded(path: Path, limit: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise BadInput(f"{path} is not a regular file")
        if (size := path.stat().st_size) > limit:
            raise BadInput(f"{path} has {size:,} bytes; the limit is {limit:,}")
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """One of a model folder's JSON files."""
    if optional and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise BadInput(f"{path} does not hold a JSON object")
    return content


def write_file(path: Path, data: bytes, *, durable: bool = False, mode: int = 0o600) -> None:
    """Replace a file whole or not at all. A durable one also survives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            os.fchmod(descriptor, mode)
            file.write(data)
            if durable:
                file.flush()
                os.fsync(descriptor)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
