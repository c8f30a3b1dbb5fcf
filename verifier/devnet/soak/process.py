"""A node's process, and what can be done to it from outside."""

import asyncio
import fcntl
import os
import resource
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

from verifier.devnet.nodes import NodeFolder
from verifier.devnet.soak.disk import SmallDisk
from verifier.errors import VerifierError

# The command line is above this package, so the child imports it by name.
_PROGRAM = """
from verifier.devnet.soak.victim import arm_journal
from verifier.cli.app import main
arm_journal()
{patch}
main()
"""


class SoakFailure(VerifierError):
    """The run cannot go on."""

    exit_code = 1


class NodeProcess:
    """`patch` is Python to run in the node first, for a test that the soak notices a broken node."""

    def __init__(self, folder: NodeFolder, disk: SmallDisk | None = None, patch: str = "") -> None:
        self.folder, self.disk, self.address = folder, disk, folder.address
        self.name = folder.config.parent.name
        self.log = folder.config.with_name("log")
        self.state_dir = disk.from_outside if disk else folder.config.with_name("state")
        self.obstacles = {"starting"}  # as /ready last gave them
        self.may_end = False  # any other end stops the soak
        self._program = _PROGRAM.format(patch=patch)
        self._process: asyncio.subprocess.Process | None = None
        self._log_source = self._log_sink = -1

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Its output goes through a pipe of one page, so that the log blocks soon after we stop reading."""
        self._log_source, self._log_sink = os.pipe()
        fcntl.fcntl(self._log_sink, fcntl.F_SETPIPE_SZ, resource.getpagesize())
        self._read_log()
        try:
            await self.start()
            yield
        finally:
            self.send(signal.SIGKILL)
            await self.ended()
            asyncio.get_running_loop().remove_reader(self._log_source)
            os.close(self._log_source)
            os.close(self._log_sink)

    async def start(self) -> None:
        self.obstacles = {"starting"}
        self._process = await asyncio.create_subprocess_exec(
            *(self.disk.enter if self.disk else ()),
            *(sys.executable, "-P", "-c", self._program),
            *("run", "--config", self.folder.config, "--device", "cpu", "--json"),
            stdin=subprocess.PIPE,
            stdout=self._log_sink,
            stderr=self._log_sink,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            start_new_session=True,  # as a service has; it ends when our side of its stdin closes
        )

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode if self._process else None

    async def ended(self) -> int | None:
        return await self._process.wait() if self._process else None

    def failure(self, what: str) -> SoakFailure:
        return SoakFailure(
            f"{self.name} {what}. Its log ends:\n{self.log.read_text(errors='replace')[-1500:]}"
        )

    def send(self, number: signal.Signals) -> None:
        if self._process and self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)

    def arm(self, point: str) -> None:
        assert self._process and self._process.stdin
        self._process.stdin.write(f"{point}\n".encode())

    def engines(self) -> list[int]:
        """The process ids of its children."""
        assert self._process
        with suppress(OSError):
            listings = Path(f"/proc/{self._process.pid}/task").glob("*/children")
            return [int(child) for listing in listings for child in listing.read_text().split()]
        return []

    def send_engine(self, number: signal.Signals) -> None:
        for child in self.engines():
            with suppress(ProcessLookupError):
                os.kill(child, number)

    @contextmanager
    def log_blocked(self) -> Iterator[None]:
        asyncio.get_running_loop().remove_reader(self._log_source)
        try:
            yield
        finally:
            self._read_log()

    @contextmanager
    def writes_failing(self) -> Iterator[None]:
        """The kernel refuses every write to a file, as it does once a disk has gone read-only."""
        usual = resource.getrlimit(resource.RLIMIT_FSIZE)
        self._limit_files((0, usual[1]))
        try:
            yield
        finally:
            self._limit_files(usual)

    def resident_megabytes(self) -> float | None:
        assert self._process
        with suppress(OSError):
            pages = int(Path(f"/proc/{self._process.pid}/statm").read_text().split()[1])
            return round(pages * os.sysconf("SC_PAGE_SIZE") / 1e6, 1)
        return None

    def _limit_files(self, limits: tuple[int, int]) -> None:
        assert self._process
        for pid in (self._process.pid, *self.engines()) if self.exit_code is None else ():
            with suppress(ProcessLookupError):
                resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)

    def _read_log(self) -> None:
        def copy() -> None:
            with self.log.open("ab") as log:
                log.write(os.read(self._log_source, 1 << 16))

        self.log.touch()
        asyncio.get_running_loop().add_reader(self._log_source, copy)
