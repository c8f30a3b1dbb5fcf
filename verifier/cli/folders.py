"""A folder that a command is about to fill."""

from pathlib import Path

from verifier.errors import BadInput


def require_empty(folder: Path) -> Path:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} is not an empty folder; choose another")
    return folder
