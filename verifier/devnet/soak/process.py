"""A node process that the soak watches, kills and restarts, and a small disk to put one on."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from verifier.devnet.nodes import NodeFolder
from verifier.errors import EngineFault

ANY_TIME = "at any time"


@dataclass(frozen=True)
class SmallDisk:
    """A tmpfs in a mount namespace of its own, which needs no root and leaves nothing behind."""

    holder: int
    folder: Path

    @property
    def enter(self) -> list[str]:
        return ["nsenter", f"--target={self.holder}", "--user", "--mount", "--preserve-credentials"]

    @property
    def _filler(self) -> Path:
        return Path(f"/proc/{self.holder}/root{self.folder}/filler")

    def fill(self) -> None:
        with suppress(OSError), self._filler.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))

    def empty(self) -> None:
        self._filler.unlink(missing_ok=True)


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


class NodeProcess:
    def __init__(self, folder: NodeFolder, kills: Counter[str], disk: SmallDisk | None = None) -> None:
        self.folder, self.disk = folder, disk
        self.armed: str | None = None
        self.log = folder.config.with_name("log")
        self._kills = kills
        self._process: asyncio.subprocess.Process | None = None

    async def keep_running(self) -> None:
        """As systemd would. Only our own kills may end it."""
        command = [
            *(self.disk.enter if self.disk else ()),
            sys.executable,
            "-P",
            "-m",
            "verifier.devnet.soak.victim",
        ]
        while True:
            with self.log.open("ab") as log:
                process = self._process = await asyncio.create_subprocess_exec(
                    *command,
                    self.folder.config,
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    env=os.environ | {"OMP_NUM_THREADS": "1"},
                )
            try:
                code = await process.wait()
            except asyncio.CancelledError:
                process.kill()
                await process.wait()
                raise
            if not self.armed or code != -signal.SIGKILL:
                raise EngineFault(f"a node ended by itself with code {code}: {self.log.read_text()[-500:]}")
            self._kills[self.armed] += 1
            self.armed = None

    def arm(self, point: str) -> None:
        assert self._process and self._process.stdin
        self.armed = point
        self._process.kill() if point == ANY_TIME else self._process.stdin.write(f"{point}\n".encode())

    def kill_engine(self) -> bool:
        assert self._process
        with suppress(OSError):
            for listing in Path(f"/proc/{self._process.pid}/task").glob("*/children"):
                for child in listing.read_text().split():
                    os.kill(int(child), signal.SIGKILL)
                    return True
        return False

    def resident_megabytes(self) -> float | None:
        assert self._process
        with suppress(OSError):
            pages = int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1])
            return round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, 1)
        return None
