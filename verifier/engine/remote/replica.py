"""An engine that lives outside the node's process: its measured rate and its health."""

import os
import platform
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from verifier.engine.interface import EngineConfig, EngineInfo, Request, Scorer, Scores
from verifier.errors import EngineFault, VerifierError

T = TypeVar("T")
Build = Callable[[EngineConfig], Scorer]

CLOSED = "the engine is closed"
STATUS_SECONDS = 0.5  # between reports of a replica's health
HANG_SECONDS = 60.0  # the least time without progress that counts as a hang
HANG_BATCHES = 40  # or this many batches' time, if longer: attention slows a batch deep in a long sequence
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


def settle(future: Future[T], outcome: T | VerifierError) -> None:
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(outcome, VerifierError):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


class Replica:
    """Times a Scorer and watches its progress. It uses `broken` and `computed_tokens` where there are any."""

    def __init__(self, engine: Scorer, hang_seconds: float = HANG_SECONDS) -> None:
        self.info = engine.info
        self._engine, self._hang_seconds = engine, hang_seconds
        self._lock = threading.Lock()
        self._pending = self._answered_tokens = 0
        self._counted = self._progress = self._computed()
        self._tokens = self._seconds = self._busy_seconds = 0.0  # the first two fade with time
        self._busy_from = self._measured_at = self._progressed_at = time.monotonic()
        timed = threading.Event()  # a future wakes its waiters before it runs its callbacks
        probe = self._probe()
        probe.add_done_callback(lambda _: timed.set())
        timed.wait()
        probe.result()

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
            now, fault, rate = time.monotonic(), None, self._tokens / self._seconds
            if (computed := self._computed()) != self._progress or not self._pending:
                self._progress, self._progressed_at = computed, now
            stalled = now - self._progressed_at
            if getattr(self._engine, "broken", False):
                fault = "it met a device error that it cannot recover from"
            elif stalled > max(self._hang_seconds, HANG_BATCHES * self.info.batch_tokens / rate):
                fault = f"it made no progress for {stalled:.0f} s"
            busy_seconds = self._busy_seconds + (now - self._busy_from if self._pending else 0)
            is_stale = not self._pending and now - self._measured_at > IDLE_SECONDS
        if is_stale:
            self._probe()
        return Status((Load(platform.node(), os.getpid(), RATE_MARGIN * rate, busy_seconds),), fault)

    def _probe(self) -> Future[Scores]:
        """A quarter of a batch, all of it scored: slower for each token than real work is."""
        length = min(max(64, self.info.batch_tokens // 4), self.info.context_length)
        ids = (np.arange(length) % self.info.vocab_size).astype(np.uint32)
        return self.submit(Request(ids[:1], ids[1:], min(20, self.info.vocab_size)))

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
