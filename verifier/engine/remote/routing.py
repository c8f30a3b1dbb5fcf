"""Which replica gets a request: the one that should finish it first."""

from collections import Counter, OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import TypeVar

from verifier.engine.digests import prefix_digests
from verifier.engine.interface import Ids, Request

PREFIX_STEP = 256  # tokens; a shorter gain is not worth choosing a replica for
REMEMBERED_STEPS = 1024  # for each replica: about what a GPU's prefix cache holds


def prefix_keys(ids: Ids) -> list[bytes]:
    return prefix_digests(ids, PREFIX_STEP)


class Lane:
    """What one replica has queued, and which prompts it has lately seen."""

    def __init__(self, tokens_per_second: float) -> None:
        self.tokens_per_second = tokens_per_second
        self._queued = Counter[int]()  # deadline: tokens
        self._seen = OrderedDict[bytes, None]()

    def cost(self, request: Request, keys: list[bytes]) -> tuple[float, int]:
        """Seconds until it would be done, since a replica runs the earliest deadline first; then load."""
        ahead = sum(tokens for deadline, tokens in self._queued.items() if deadline <= request.deadline)
        return (ahead + self._new_tokens(request, keys)) / self.tokens_per_second, self._queued.total()

    @contextmanager
    def holding(self, request: Request, keys: list[bytes]) -> Iterator[None]:
        share = Counter({request.deadline: self._new_tokens(request, keys)})
        self._queued += share
        for key in reversed(keys):  # so that a prompt is forgotten from its end
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > REMEMBERED_STEPS:
            self._seen.popitem(last=False)
        try:
            yield
        finally:
            self._queued -= share

    def _new_tokens(self, request: Request, keys: list[bytes]) -> int:
        return request.tokens - PREFIX_STEP * len(list(takewhile(self._seen.__contains__, keys)))


AnyLane = TypeVar("AnyLane", bound=Lane)


def choose(lanes: Sequence[AnyLane], request: Request, keys: list[bytes]) -> AnyLane:
    """Measured rates jitter, so costs within 5% count as equal and the lighter replica wins."""
    costs = [(lane, *lane.cost(request, keys)) for lane in lanes]
    best = min(seconds for _, seconds, _ in costs)
    return min((cost for cost in costs if cost[1] <= 1.05 * best), key=lambda cost: cost[2])[0]
