"""A rival in a process of its own.

In ours, its OpenMP workers and the engine's would outnumber the cores, and then both sleep between calls.
"""

import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any, Generic, Self, TypeVar

from verifier.engine.remote.replica import portable
from verifier.errors import EngineFault

Rival = TypeVar("Rival")
Result = TypeVar("Result")


class Apart(Generic[Rival]):
    """Builds an object in a child, and calls its methods there. The child ends when we do."""

    def __init__(self, build: Callable[[], Rival]) -> None:
        context = get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(build, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def call(self, method: Callable[..., Result], *arguments: object) -> Result:
        try:
            self._pipe.send((method, arguments))
            outcome: Result | Exception = self._pipe.recv()
        except (EOFError, OSError):
            raise EngineFault("the baselines' process ended, perhaps for lack of memory") from None
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(build: Callable[[], Any], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    rival = None
    with suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pipe.recv()
            try:
                rival = rival or build()
                outcome = method(rival, *arguments)
            except Exception as error:
                outcome = portable(error)
            pipe.send(outcome)
