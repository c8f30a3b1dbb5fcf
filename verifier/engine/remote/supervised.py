"""The engine in a child process, so that a device fault costs a restart and never the node."""

import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from itertools import count
from queue import SimpleQueue
from typing import Any, Self

from verifier.engine.interface import EngineConfig, EngineInfo, Request, Scores, settle
from verifier.engine.remote import child
from verifier.engine.remote.replica import (
    CLOSED,
    HANG_SECONDS,
    LOAD_SECONDS,
    Build,
    Load,
    Status,
    local_engine,
    next_pause,
)
from verifier.errors import EngineFault, VerifierError
from verifier.files import cache_dir

log = logging.getLogger(__name__)

EXIT_SECONDS = 30.0  # a process inside a wedged driver can outlast SIGKILL


class SupervisedEngine:
    """A `WatchedScorer`. The constructor returns at once. `build` is pickled, and called in the child.

    When the child fails, requests in flight fail with EngineFault. Those submitted later wait for the
    next load, and fail only if that does.
    """

    def __init__(
        self, config: EngineConfig, build: Build = local_engine, *, hang_seconds: float = HANG_SECONDS
    ) -> None:
        pickle.dumps(build)  # so that one which cannot travel fails here, and not in a thread
        self._config, self._build, self._hang_seconds = config, build, hang_seconds
        self._changed = threading.Condition()
        self._info: EngineInfo | None = None
        self._load_error: VerifierError | None = None
        self._closed = False
        self._numbers = count()
        self._pending: dict[int, tuple[Request, Future[Scores]]] = {}
        self._outbox: SimpleQueue[Any] | None = None  # None unless a child has loaded
        self._was_ready = False  # this child, at some time
        self._process: subprocess.Popen[bytes] | None = None
        self._status, self._rate, self._restarts = Status(()), 0.0, 0
        self._thread = threading.Thread(target=self._supervise, name="engine-supervisor", daemon=True)
        self._thread.start()

    @property
    def ready(self) -> bool:
        return bool(self.replicas)

    @property
    def tokens_per_second(self) -> float:
        return self._rate

    @property
    def replicas(self) -> tuple[Load, ...]:
        return () if self._closed else self._status.replicas

    @property
    def restarts(self) -> int:
        with self._changed:
            return self._restarts + self._status.restarts

    @property
    def pid(self) -> int | None:
        process = self._process
        return process.pid if process else None

    @property
    def info(self) -> EngineInfo:
        """Blocks until the first load, and raises its error. Requests run from then, before it is `ready`."""
        with self._changed:
            self._changed.wait_for(lambda: self._info or self._load_error or self._closed)
            if self._info is None:
                raise self._load_error or EngineFault(CLOSED)
            return self._info

    def wait_ready(self, timeout: float | None = None) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self.ready or self._load_error or self._closed, timeout)
            if self._load_error and not self.ready:
                raise self._load_error
            return self.ready

    def submit(self, request: Request) -> Future[Scores]:
        future: Future[Scores] = Future()
        with self._changed:
            if self._closed:
                future.set_exception(EngineFault(CLOSED))
                return future
            number = next(self._numbers)
            self._pending[number] = request, future
            if self._outbox:
                self._outbox.put((number, request))
        future.add_done_callback(lambda _: self._withdraw(number))
        return future

    def close(self) -> None:
        """Fail whatever is pending, and end the child. It holds nothing that must be saved."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
            if self._process:
                self._process.kill()
        if threading.current_thread() is not self._thread:
            self._thread.join(EXIT_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _withdraw(self, number: int) -> None:
        """A future that is done and still pending here was cancelled."""
        with self._changed:
            cancelled = self._pending.pop(number, None)
            if cancelled and self._outbox:
                self._outbox.put((number, None))
        if cancelled:
            cancelled[1].set_running_or_notify_cancel()

    def _supervise(self) -> None:
        # The child inherits this thread's mask, so from its first instruction it is deaf to a signal sent
        # to the whole service. A node that is draining still needs it.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
        pause = 0.0
        while not self._closed:
            started = time.monotonic()
            try:
                self._run_child()
            except Exception as error:  # such as no memory for a process
                self._fail(EngineFault(f"the engine's process could not run: {error}"))
            pause = next_pause(pause, time.monotonic() - started)
            with self._changed:
                self._changed.wait_for(lambda: self._closed, pause)
        self._fail(EngineFault(CLOSED))

    def _run_child(self) -> None:
        channel, theirs = socket.socketpair()
        with channel:
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", child.__name__, str(theirs.fileno()), str(os.getpid())],
                    stdin=subprocess.DEVNULL,
                    stdout=2,  # the node's stdout may be JSON alone
                    pass_fds=[theirs.fileno()],
                    env=_environment(),
                    start_new_session=True,
                )
            outbox = SimpleQueue[Any]()
            outbox.put((self._config, self._build, self._hang_seconds, log.getEffectiveLevel()))
            sender = child.start_sending(channel, outbox)
            try:
                with self._changed:
                    self._process = process
                if not self._closed:
                    self._fail(self._listen(process, channel, outbox))
            finally:
                with suppress(OSError):  # with whatever it started
                    os.killpg(process.pid, signal.SIGKILL)
                outbox.put(None)
                with suppress(OSError):
                    channel.shutdown(socket.SHUT_RDWR)
                sender.join()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(EXIT_SECONDS)  # its successor needs the device's memory
                self._process = None

    def _listen(
        self, process: subprocess.Popen[bytes], channel: socket.socket, outbox: SimpleQueue[Any]
    ) -> VerifierError:
        """Serve one child for its whole life, and return what ended it."""
        channel.settimeout(LOAD_SECONDS)
        try:
            for message in child.receive(channel):
                match message:
                    case logging.LogRecord():
                        # The child has one level for all, and libraries are chatty at ours.
                        if (logger := logging.getLogger(message.name)).isEnabledFor(message.levelno):
                            logger.handle(message)
                    case VerifierError():
                        return message
                    case Status(fault=None):
                        self._note(message)
                    case Status():
                        return EngineFault(f"the engine's process was stopped: {message.fault}")
                    case EngineInfo() as info, Status() as status:
                        channel.settimeout(self._hang_seconds)
                        self._open(info, status, outbox)
                    case number, outcome:
                        with self._changed:
                            answered = self._pending.pop(number, None)
                        if answered:
                            settle(answered[1], outcome)
        except TimeoutError:
            return EngineFault(f"the engine's process was silent for {channel.gettimeout():.0f} s")
        with suppress(subprocess.TimeoutExpired):
            process.wait(1)
        return EngineFault(f"the engine's process ended with status {process.returncode}")

    def _open(self, info: EngineInfo, status: Status, outbox: SimpleQueue[Any]) -> None:
        # Left to choose, a child that found its GPU gone would load on the CPU.
        self._config = replace(self._config, device=self._config.device or info.stack.get("device"))
        with self._changed:
            self._info, self._load_error = info, None
            self._outbox = outbox
            for number, (request, _) in self._pending.items():
                outbox.put((number, request))
            self._note(status)

    def _note(self, status: Status) -> None:
        with self._changed:
            self._status = status
            self._rate = sum(replica.tokens_per_second for replica in status.replicas) or self._rate
            if status.replicas and not self._was_ready:
                self._was_ready = True
                log.info("The engine is ready in process %s, at %.0f tokens/s", self.pid, self._rate)
            self._changed.notify_all()

    def _fail(self, error: VerifierError) -> None:
        with self._changed:
            if self._closed:
                error = EngineFault(CLOSED)
            else:
                self._restarts, self._status = self.restarts + 1, Status(())
                self._load_error, self._was_ready = None if self._was_ready else error, False
                log.error("The engine failed, and will be started again: %s", error)
            failed, self._pending, self._outbox = self._pending, {}, None
            self._changed.notify_all()
        for _, future in failed.values():
            settle(future, EngineFault(str(error)))


def _environment() -> dict[str, str]:
    """The node's settings stay behind, since they may hold the keystore's password."""
    kept = {name: value for name, value in os.environ.items() if not name.upper().startswith("VERIFIER_")}
    return kept | {"VERIFIER_CACHE": str(cache_dir()), "PYTHONPATH": os.pathsep.join(sys.path)}
