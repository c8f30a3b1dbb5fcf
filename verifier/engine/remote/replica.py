"""An engine that lives outside the node's process: its measured rate and its health."""

import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from verifier.engine.interface import EngineConfig, EngineInfo, Request, Scorer, Scores
from verifier.errors import EngineFault, VerifierError

Build = Callable[[EngineConfig], Scorer]

CLOSED = "the engine is closed"
STATUS_SECONDS = 0.5  # between reports of a replica's health
FIRST_STATUS_SECONDS = 0.05  # the same, until it is ready
HANG_SECONDS = 60.0  # the least time without progress that counts as a hang
HANG_BATCHES = 40  # or this many batches' time, if longer: attention slows a batch deep in a long sequence
SLOWEST_CPU = 1e10  # weights a second that a CPU multiplies, at the very least
LOAD_SECONDS = 3600.0  # a first start may download and hash the model, and compile kernels
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0  # seconds before a restart
STEADY_SECONDS = 120.0
RATE_MARGIN = 0.8
HALF_LIFE_SECONDS = 60.0  # of a measurement's weight in the rate
IDLE_SECONDS = 300.0  # between probes. Without them, a node that once looked slow would never get work again.


class Load(NamedTuple):
    """One warm replica."""

    host: str
    pid: int
    tokens_per_second: float
    busy_seconds: float  # in all, with at least one request pending


class Status(NamedTuple):
    replicas: tuple[Load, ...]
    fault: str | None = None  # why only a new process will do
    restarts: int = 0


@runtime_checkable
class Reporting(Protocol):
    """What the supervised process serves: one Replica, or a cluster of them."""

    @property
    def info(self) -> EngineInfo: ...

    def submit(self, request: Request) -> Future[Scores]: ...

    def status(self) -> Status: ...


def local_engine(config: EngineConfig) -> Scorer:
    from verifier.engine.local import LocalEngine

    return LocalEngine(config)


def portable(error: BaseException) -> VerifierError:
    """Another library's exception would import that library wherever it was unpickled."""
    return error if isinstance(error, VerifierError) else EngineFault(f"{type(error).__name__}: {error}")


def next_pause(pause: float, lived: float) -> float:
    """It doubles while failures follow each other closely."""
    return FIRST_PAUSE if lived > STEADY_SECONDS else min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)


class Replica:
    """Times a Scorer and watches its progress. It uses any `broken`, `away`, `warm` and `computed_tokens`.

    Requests are taken at once. The rate is first probed when the engine is warm and has nothing else to do,
    and only then does the status list the replica.
    """

    def __init__(self, engine: Scorer, hang_seconds: float = HANG_SECONDS) -> None:
        self.info = engine.info
        self._engine, self._hang_seconds = engine, hang_seconds
        self._lock = threading.Lock()
        self._pending = self._answered_tokens = 0
        self._counted = self._progress = self._computed()
        self._tokens = self._seconds = self._busy_seconds = 0.0  # the first two fade with time
        self._busy_from = self._measured_at = self._progressed_at = time.monotonic()
        self._timed = False
        self._probe_fault: str | None = None

    def wait_ready(self) -> None:
        while not (status := self.status()).replicas:
            if status.fault:
                raise EngineFault(status.fault)
            time.sleep(FIRST_STATUS_SECONDS)

    def submit(self, request: Request) -> Future[Scores]:
        with self._lock:
            if not self._pending:
                self._busy_from = self._progressed_at = time.monotonic()
            self._pending += 1
        future = self._engine.submit(request)
        future.add_done_callback(lambda done: self._measure(request, done))
        return future

    def status(self) -> Status:
        """Call it every STATUS_SECONDS."""
        with self._lock:
            is_stale = not self._timed or time.monotonic() - self._measured_at > IDLE_SECONDS
            probes = is_stale and not self._pending and getattr(self._engine, "warm", True)
            if probes and not self._timed:
                self._tokens = self._seconds = 0.0  # what came before may have waited for the compiler
        if probes:
            self._probe()
        with self._lock:
            now, fault = time.monotonic(), self._probe_fault
            if (computed := self._computed()) != self._progress or not self._pending:
                self._progress, self._progressed_at = computed, now
            rate, stalled = self._tokens / self._seconds if self._timed else 0, now - self._progressed_at
            patience = HANG_BATCHES * self.info.batch_tokens / rate if rate else self._first_patience()
            if getattr(self._engine, "broken", False):
                fault = "it met a device error or another fault that it cannot recover from"
            elif stalled > max(self._hang_seconds, patience):
                fault = f"it made no progress for {stalled:.0f} s"
            busy_seconds = self._busy_seconds + (now - self._busy_from if self._pending else 0)
        load = Load(platform.node(), os.getpid(), RATE_MARGIN * rate, busy_seconds)
        return Status((load,) if rate and not getattr(self._engine, "away", False) else (), fault)

    def _first_patience(self) -> float:
        """Before the rate is known: time to compile kernels, or for a slow CPU to finish a batch."""
        memory = self.info.memory
        weights = memory.weight_bytes if memory and memory.device == "cpu" else 0
        return 3 * self._hang_seconds + weights * self.info.batch_tokens / SLOWEST_CPU

    def _probe(self) -> None:
        """A quarter of a batch, all of it scored: slower for each token than real work is."""
        length = min(max(64, self.info.batch_tokens // 4), self.info.longest_task)
        ids = (np.arange(length) % self.info.vocab_size).astype(np.uint32)
        probe = Request(ids[:1], ids[1:], min(20, self.info.vocab_size), deadline=sys.maxsize)
        self.submit(probe).add_done_callback(self._note_probe)

    def _note_probe(self, done: Future[Scores]) -> None:
        if not (error := done.exception()):
            self._timed = True
        elif not self._timed:
            self._probe_fault = f"it failed its first request: {error}"

    def _computed(self) -> int:
        with suppress(EngineFault):  # a stopped engine has no count
            return getattr(self._engine, "computed_tokens", self._answered_tokens)
        return self._counted

    def _measure(self, request: Request, done: Future[Scores]) -> None:
        with self._lock:
            now = time.monotonic()
            if not done.cancelled() and not done.exception():
                self._answered_tokens += request.tokens
            elapsed, computed = now - self._busy_from, self._computed()
            # Refused and empty requests compute nothing, and must not fade the rate to nothing.
            kept = 0.5 ** ((now - self._measured_at) / HALF_LIFE_SECONDS) if computed > self._counted else 1
            self._tokens = kept * self._tokens + computed - self._counted
            self._seconds = kept * self._seconds + elapsed
            self._busy_seconds += elapsed
            self._pending -= 1
            self._counted, self._busy_from, self._measured_at = computed, now, now
