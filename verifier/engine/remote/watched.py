"""What the node sees of an engine that loads in the background."""

from typing import Protocol

from verifier.engine.interface import Scorer
from verifier.engine.remote.replica import Load


class WatchedScorer(Scorer, Protocol):
    """A Scorer that loads in the background and is restarted when it fails."""

    @property
    def ready(self) -> bool:
        """Whether a request would begin now, on a warm model."""

    @property
    def tokens_per_second(self) -> float:
        """A cautious measured rate, summed over the replicas. 0 only until it is first ready."""

    @property
    def replicas(self) -> tuple[Load, ...]:
        """Those that are ready. One request runs on one of them."""

    @property
    def restarts(self) -> int: ...

    def wait_ready(self, timeout: float | None = None) -> bool:
        """False after the timeout. Raises the load's error, if the latest load failed."""
