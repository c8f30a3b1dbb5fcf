"""Which height to believe, when each endpoint has its own word for it.

An endpoint that lags is behind in time as well as in height. Two blocks conflict when they are further
apart than the time between them could explain. Nothing here only grows, so no lie outlasts its telling.
"""

import time
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from statistics import median_low

from verifier.network.chain.views import Block

FIRM_SECONDS = 15.0
FASTEST_BLOCK_SECONDS = 0.01  # assumed until the rate has been measured
RATE_MARGIN, SLACK_BLOCKS = 3, 2
SKEW_SECONDS = 60  # by which our own clock may be slow
# A claim this far beyond even the fastest rate needs another endpoint's word, or must be kept up this long.
LEAP_BLOCKS, LEAP_SECONDS = 20_000, 120

_height = attrgetter("height")


@dataclass(eq=False)
class _Claim:
    """An endpoint's latest word."""

    place: int  # in the operator's list
    block: Block
    since: float
    is_live: bool = True
    has_jumped: bool = False  # it broke with its own past, and no other endpoint has agreed since
    leap: tuple[Block, float] | None = None  # from which block, and when


class Heights:
    """Endpoints are known by their place in the operator's list."""

    def __init__(self, firm_seconds: float = FIRM_SECONDS) -> None:
        self.head: Block | None = None  # the last one believed, also while no endpoint answers
        self._firm_seconds = firm_seconds
        self._claims: dict[int, _Claim] = {}
        self._doubted: set[int] = set()
        self._intervals: deque[float] = deque(maxlen=21)
        self._lowest: deque[tuple[Block, float]] = deque()  # the lowest live claim, and since when; ascending

    @property
    def block_seconds(self) -> float | None:
        return median_low(self._intervals) if len(self._intervals) >= 3 else None

    @property
    def firm(self) -> Block | None:
        """No live endpoint has been below this block for `firm_seconds`."""
        return next((block for block, since in reversed(self._lowest) if self._is_old(since)), None)

    def is_doubted(self, place: int) -> bool:
        return place in self._doubted

    def claim_of(self, place: int) -> Block | None:
        claim = self._claims.get(place)
        return claim.block if claim and claim.is_live else None

    def is_surprise(self, block: Block) -> bool:
        known = [self.head, *(claim.block for claim in self._live())]
        return any(not other or self._conflict(block, other) for other in known)

    def note(self, place: int, block: Block) -> None:
        now = time.monotonic()
        claim = self._claims.setdefault(place, _Claim(place, block, now))
        earlier, claim.block, claim.is_live = claim.block, block, True
        if block != earlier:
            claim.since = now
        claim.has_jumped |= self._conflict(block, earlier)
        start, started = claim.leap or (earlier, now)
        is_leap = now - started < LEAP_SECONDS and _outruns(block, start, FASTEST_BLOCK_SECONDS, LEAP_BLOCKS)
        claim.leap = (start, started) if is_leap else None
        self._decide()
        if block == self.head and block.height > earlier.height and block.time > earlier.time:
            seconds = (block.time - earlier.time).total_seconds()
            self._intervals.append(seconds / (block.height - earlier.height))

    def forget(self, place: int) -> None:
        """An endpoint that has failed has no say until it answers again."""
        if claim := self._claims.get(place):
            claim.is_live = False
            self._decide()

    def _live(self) -> list[_Claim]:
        return [claim for claim in self._claims.values() if claim.is_live]

    def _decide(self) -> None:
        live = self._live()
        foes = {one: [other for other in live if self._conflict(one.block, other.block)] for one in live}
        for claim in live:
            if len(foes[claim]) < len(live) - 1:  # another endpoint agrees with it
                claim.has_jumped, claim.leap = False, None

        def rank(claim: _Claim) -> tuple[int, bool, bool, int]:
            return len(foes[claim]), claim.has_jumped, self._is_old(claim.since), claim.place

        believed = [one for one in live if not one.leap and all(rank(one) < rank(foe) for foe in foes[one])]
        self._doubted = {claim.place for claim in live if claim not in believed}
        if believed:
            self.head = head = max((claim.block for claim in believed), key=_height)
            # One that has stopped while the chain goes on must not hold the firm height back for ever.
            moving = [claim.block for claim in live if not self._is_old(claim.since)]
            self._record_lowest(min([head, *moving], key=_height))

    def _conflict(self, one: Block, other: Block) -> bool:
        lower, higher = sorted((one, other), key=_height)
        seconds = (self.block_seconds or 0) / RATE_MARGIN or FASTEST_BLOCK_SECONDS
        return _outruns(higher, lower, seconds, SLACK_BLOCKS)

    def _record_lowest(self, block: Block) -> None:
        since = time.monotonic()
        while self._lowest and self._lowest[-1][0].height >= block.height:
            _, since = self._lowest.pop()
        self._lowest.append((block, since))
        while len(self._lowest) > 1 and self._is_old(self._lowest[1][1]):
            self._lowest.popleft()

    def _is_old(self, since: float) -> bool:
        return time.monotonic() - since >= self._firm_seconds


def _outruns(block: Block, earlier: Block, block_seconds: float, slack: int) -> bool:
    """A date in the future buys no blocks."""
    seconds = min(block.time.timestamp(), time.time() + SKEW_SECONDS) - earlier.time.timestamp()
    return block.height - earlier.height > slack + max(0, seconds) / block_seconds
