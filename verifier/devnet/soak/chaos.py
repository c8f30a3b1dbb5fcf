"""Faults of the network, one at a time. Each leaves one Builder and one chain endpoint sound."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random
from typing import Any, TypeVar

from verifier.devnet.faults import BuilderFaults
from verifier.devnet.net import Devnet

T = TypeVar("T")
_SECONDS = 2, 3, 4, 5, 7, 10, 18  # the last is longer than a node takes to call a height firm
_LONGEST_STALL_SECONDS = 7


def in_shuffled_rounds(items: Sequence[T], random: Random) -> Iterator[T]:
    """Each comes once before any comes twice, so that a short run covers as many as it can."""
    while True:
        yield from random.sample(items, len(items))


class Chaos:
    def __init__(self, net: Devnet, random: Random) -> None:
        self.counts: Counter[str] = Counter()
        self._net, self._random = net, random
        self._faults: dict[str, Callable[[], object]] = {
            "two Builders down": partial(self._spoil, 2, down=True),
            "two Builders slow": partial(self._spoil, 2, delay_seconds=3),
            "two Builders lagging": partial(self._spoil, 2, lag_blocks=20),
            "two Builders truncating": partial(self._spoil, 2, truncating=True),
            "two Builders corrupting": partial(self._spoil, 2, corrupting=True),
            "two Builders endless": partial(self._spoil, 2, endless=True),
            "relay acknowledges and drops": partial(self._spoil, 3, relay_drops=True),
            "relay holds its answer": partial(self._spoil, 3, relay_holds=True),
            "relay not offered": partial(self._spoil, 3, relay_not_offered=True),
            "Builder's key rotated": lambda: random.choice(net.builders).rotate_key(),
            "streams cut": self._cut,
            "streams replayed": partial(self._cut, ignores_acks=True),
            "two streams silent": partial(self._spoil, 2, silent_stream=True),
            "one stream flooded": partial(self._spoil, 1, flood_rate=100),
            "chain stalled": partial(setattr, net.faults, "stalled", True),
            "endpoint down": lambda: net.faults.endpoints_down.add(random.randrange(len(net.endpoints))),
            "endpoint slow": partial(self._mislead, "delay_seconds", 3),
            "endpoint 5 blocks behind": partial(self._mislead, "lag_blocks", 5),
            "endpoint 100 blocks behind": partial(self._mislead, "lag_blocks", 100),
            "endpoint lying by 1,000,000 blocks": partial(self._mislead, "height_offset", 1_000_000),
            "endpoint lying by 300 blocks": partial(self._mislead, "height_offset", 300),
            "endpoint forgetful": partial(self._mislead, "forgetful", True),
        }

    async def run(self, announce: Callable[[str], None]) -> None:
        """Until cancelled, after which the network is sound again."""
        net, passwords = self._net, [endpoint.password for endpoint in self._net.endpoints]
        for name in in_shuffled_rounds(list(self._faults), self._random):
            self._faults[name]()
            self.counts[name] += 1
            seconds = self._random.choice(_SECONDS)
            seconds = min(seconds, _LONGEST_STALL_SECONDS) if net.faults.stalled else seconds
            announce(f"{name}, for {seconds} s")
            try:
                await asyncio.sleep(seconds)
            finally:
                net.heal()
                for endpoint, password in zip(net.endpoints, passwords, strict=True):
                    endpoint.password = password

    def _spoil(self, count: int, **faults: Any) -> None:
        for builder in self._random.sample(self._net.builders, count):
            builder.faults = BuilderFaults(**faults)

    def _cut(self, **faults: Any) -> None:
        for builder in self._net.builders:
            builder.faults = BuilderFaults(**faults)
            builder.streams.cut()
            asyncio.get_running_loop().call_later(2, builder.streams.cut)

    def _mislead(self, fault: str, value: object) -> None:
        setattr(self._random.choice(self._net.endpoints), fault, value)
