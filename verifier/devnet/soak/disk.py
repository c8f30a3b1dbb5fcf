"""A small disk for one node, which the soak can fill to the last byte."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class SmallDisk:
    """A tmpfs in a mount namespace of its own, which needs no root and leaves nothing behind."""

    holder: int
    folder: Path

    @property
    def enter(self) -> list[str]:
        return ["nsenter", f"--target={self.holder}", "--user", "--mount", "--preserve-credentials"]

    @property
    def from_outside(self) -> Path:
        return Path(f"/proc/{self.holder}/root{self.folder}")

    @contextmanager
    def full(self) -> Iterator[None]:
        filler = self.from_outside / "filler"
        with suppress(OSError), filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        try:
            yield
        finally:
            filler.unlink(missing_ok=True)


@contextmanager
def small_disk(folder: Path, size: int) -> Iterator[SmallDisk | None]:
    """None where the system allows no user namespaces."""
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        yield None
        return
    folder.mkdir(parents=True, exist_ok=True)
    script = f'mount -t tmpfs -o size={size} none "$0" && echo mounted && exec cat'
    command = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as holder:
        assert holder.stdout
        yield SmallDisk(holder.pid, folder) if holder.stdout.readline() else None
