"""The chain's height and block rate, which are the only time that deadlines know."""

import asyncio
import time
from collections import deque
from statistics import median_low
from typing import Any

from verifier.network.chain.client import Chain
from verifier.network.chain.views import Block
from verifier.node.waiting import Signal, persist

MAX_LAG_SECONDS = 60
_ASSUMED_SECONDS = 1.0  # until two blocks have been seen
_MAX_SAMPLED_GAP = 100  # blocks; a wider one may be a false height, and must not set the rate


class Clock:
    """`height` is for signing and for hurrying. It falls again when a false one is found out."""

    def __init__(self, chain: Chain, first: Block) -> None:
        self.block = first
        self.block_seconds = _ASSUMED_SECONDS
        self.seen_at = time.time()  # when the latest block was first seen
        self._chain = chain
        self._intervals: deque[float] = deque(maxlen=21)
        self._new_block = Signal()

    @property
    def height(self) -> int:
        return self.block.height

    def is_past(self, height: int) -> bool:
        """Sure enough to give something up: every live endpoint has been beyond it for a while."""
        return self._chain.firm_height > height

    @property
    def problem(self) -> str | None:
        """Why the height cannot be trusted to be current."""
        if time.time() - self.seen_at > max(5, 10 * self.block_seconds):
            return f"no new block since {self.height}"
        if abs(lag := self.seen_at - self.block.time.timestamp()) > MAX_LAG_SECONDS:
            side = "before" if lag > 0 else "after"
            return f"the latest block is dated {abs(lag):.0f} s {side} this host's clock"
        return None if self._intervals else "the block rate has not been measured yet"

    def seconds_until(self, height: int) -> float:
        return max(0, height - self.height) * self.block_seconds

    async def tick(self, *sooner: asyncio.Future[Any]) -> None:
        """Until the next block or any of `sooner`. It returns in an outage too, for other routes' sake."""
        timeout = max(1, 2 * self.block_seconds)
        await asyncio.wait(
            [self._new_block.next, *sooner], timeout=timeout, return_when=asyncio.FIRST_COMPLETED
        )

    async def run(self) -> None:
        while True:
            await asyncio.sleep(min(max(self.block_seconds / 4, 0.02), 0.5))
            self.see(
                await persist(self._chain.latest_block, "reading the height", on=Exception, longest_pause=0.5)
            )

    def see(self, block: Block) -> None:
        if gap := block.height - self.block.height:
            if 0 < gap <= _MAX_SAMPLED_GAP:
                # By the blocks' own times, and the median, so that a stall does not make the chain look slow.
                self._intervals.append((block.time - self.block.time).total_seconds() / gap)
                self.block_seconds = max(median_low(self._intervals), 0.01)
            self.block, self.seen_at = block, time.time()
            self._new_block.fire()
