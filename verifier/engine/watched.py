"""What the node sees of an engine that loads in the background."""

import threading
from abc import ABC, abstractmethod
from typing import Protocol, Self

from verifier.engine.interface import EngineInfo, Scorer
from verifier.engine.replica import CLOSED
from verifier.errors import EngineFault, VerifierError


class WatchedScorer(Scorer, Protocol):
    """A Scorer that loads in the background and is restarted when it fails."""

    @property
    def ready(self) -> bool:
        """Whether a request would begin now, on a warm model."""

    @property
    def tokens_per_second(self) -> float:
        """A cautious measured rate, which counts no gain from shared prefixes. 0 before the first load."""

    @property
    def restarts(self) -> int: ...

    def wait_ready(self, timeout: float | None = None) -> bool:
        """False after the timeout. Raises the load's error, if the latest load failed."""


class Watched(ABC):
    """The waiting that the supervised engine and the cluster have in common."""

    def __init__(self) -> None:
        self.restarts = 0
        self._changed = threading.Condition()
        self._info: EngineInfo | None = None
        self._load_error: VerifierError | None = None
        self._closed = False

    @property
    @abstractmethod
    def ready(self) -> bool: ...

    @abstractmethod
    def close(self) -> None: ...

    @property
    def info(self) -> EngineInfo:
        """Blocks until the first load, and raises its error. After that it never blocks."""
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
