"""Which height to believe, when each endpoint has its own word for it.

An endpoint that lags is behind in time as well as in height. Two blocks conflict when they are further
apart than the time between them could explain. Nothing here only grows, so no lie outlasts its telling.
"""

import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from operator import attrgetter
from statistics import median_low

from verifier.network.chain.views import Block

FIRM_SECONDS = 15.0
FASTEST_BLOCK_SECONDS = 0.01  # assumed until the rate has been measured
RATE_MARGIN, SLACK_BLOCKS = 3, 2
LEAP_BLOCKS = 20_000  # with no endpoint against it, a claim may be this far beyond even the fastest rate

_height = attrgetter("height")


@dataclass(frozen=True)
class _Claim:
    block: Block
    since: float


class Heights:
    def __init__(self, firm_seconds: float = FIRM_SECONDS) -> None:
        self.head: Block | None = None  # the last one believed, also while no endpoint answers
        self._firm_seconds = firm_seconds
        self._claims: dict[Hashable, _Claim] = {}
        self._doubted: set[Hashable] = set()
        self._intervals: deque[float] = deque(maxlen=21)
        self._lowest: deque[_Claim] = deque()  # the lowest live claim over time; both fields ascend

    @property
    def block_seconds(self) -> float | None:
        return median_low(self._intervals) if len(self._intervals) >= 3 else None

    @property
    def firm(self) -> Block | None:
        """No live endpoint has been below this block for `firm_seconds`."""
        return self._lowest[0].block if self._lowest and self._has_stood(self._lowest[0]) else None

    def is_doubted(self, endpoint: Hashable) -> bool:
        return endpoint in self._doubted

    def claim_of(self, endpoint: Hashable) -> Block | None:
        claim = self._claims.get(endpoint)
        return claim.block if claim else None

    def is_surprise(self, block: Block) -> bool:
        known = [self.head, *(claim.block for claim in self._claims.values())]
        return any(other and self._conflict(block, other) for other in known)

    def note(self, endpoint: Hashable, block: Block) -> None:
        earlier = self.claim_of(endpoint)
        if block != earlier:
            self._claims[endpoint] = _Claim(block, time.monotonic())
        self._decide()
        if earlier and block == self.head and block.height > earlier.height and block.time > earlier.time:
            seconds = (block.time - earlier.time).total_seconds()
            self._intervals.append(seconds / (block.height - earlier.height))

    def forget(self, endpoint: Hashable) -> None:
        """An endpoint that has failed has no say until it answers again."""
        if self._claims.pop(endpoint, None):
            self._decide()

    def _decide(self) -> None:
        claims = {name: claim for name, claim in self._claims.items() if not self._leaps(claim.block)}
        blocks = [claim.block for claim in claims.values()]
        believed = {name: claim.block for name, claim in claims.items() if self._wins(claim.block, blocks)}
        self._doubted = self._claims.keys() - believed.keys()
        if believed:
            self.head = head = max(believed.values(), key=_height)
            # One that has stopped while the chain goes on must not hold the firm height back for ever.
            live = [claim.block for claim in claims.values() if not self._has_stood(claim)]
            self._record_lowest(min([head, *live], key=_height))

    def _leaps(self, block: Block) -> bool:
        return bool(self.head and _outruns(block, self.head, FASTEST_BLOCK_SECONDS, LEAP_BLOCKS))

    def _wins(self, block: Block, blocks: list[Block]) -> bool:
        """A conflict goes to the majority, then to what we believed before, then to the lower."""

        def rank(one: Block) -> tuple[int, bool, int]:
            against = sum(self._conflict(one, other) for other in blocks)
            return against, bool(self.head and self._conflict(one, self.head)), one.height

        return all(rank(block) < rank(other) for other in blocks if self._conflict(block, other))

    def _conflict(self, one: Block, other: Block) -> bool:
        lower, higher = sorted((one, other), key=_height)
        seconds = (self.block_seconds or 0) / RATE_MARGIN or FASTEST_BLOCK_SECONDS
        return _outruns(higher, lower, seconds, SLACK_BLOCKS)

    def _record_lowest(self, block: Block) -> None:
        since = time.monotonic()
        while self._lowest and self._lowest[-1].block.height >= block.height:
            since = self._lowest.pop().since
        self._lowest.append(_Claim(block, since))
        while len(self._lowest) > 1 and self._has_stood(self._lowest[1]):
            self._lowest.popleft()

    def _has_stood(self, claim: _Claim) -> bool:
        return time.monotonic() - claim.since >= self._firm_seconds


def _outruns(block: Block, earlier: Block, block_seconds: float, slack: int) -> bool:
    """A date in the future buys no blocks."""
    seconds = min(block.time.timestamp(), time.time()) - earlier.time.timestamp()
    return block.height - earlier.height > slack + max(0, seconds) / block_seconds
