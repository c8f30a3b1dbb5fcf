"""The faults around the nodes. Each lasts until the next begins."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, TypeVar

from verifier.devnet.faults import BuilderFaults
from verifier.devnet.net import Devnet
from verifier.devnet.soak.process import NodeProcess, SmallDisk

T = TypeVar("T")
_TWO_BUILDERS: dict[str, dict[str, Any]] = {
    "two Builders down": {"down": True},
    "two Builders slow": {"delay_seconds": 3},
    "two Builders lagging": {"lag_blocks": 20},
    "two Builders truncating": {"truncating": True},
    "two Builders corrupting": {"corrupting": True},
    "two Builders endless": {"endless": True},
}
RELAY, STALL, ENDPOINT, BUS, DISK, ENGINE = (
    "relay acknowledges and drops",
    "chain stalled",
    "chain endpoint down",
    "bus restart",
    "disk full",
    "engine fault",
)


def in_shuffled_rounds(items: Sequence[T], random: Random) -> Iterator[T]:
    """Each comes once before any comes twice, so that a short run covers as many as it can."""
    while True:
        yield from random.sample(items, len(items))


class Chaos:
    def __init__(
        self, net: Devnet, nodes: Sequence[NodeProcess], disk: SmallDisk | None, random: Random
    ) -> None:
        self.counts: Counter[str] = Counter()
        self._net, self._nodes, self._disk, self._random = net, nodes, disk, random
        names = [*_TWO_BUILDERS, RELAY, STALL, ENDPOINT, ENGINE, *[BUS] * bool(net.bus), *[DISK] * bool(disk)]
        self._order = in_shuffled_rounds(names, random)

    def heal(self) -> None:
        self._net.heal()
        if self._disk:
            self._disk.empty()

    async def strike(self) -> None:
        self.heal()
        net, random, name = self._net, self._random, next(self._order)
        if name in _TWO_BUILDERS:
            for builder in random.sample(net.builders, 2):
                builder.faults = BuilderFaults(**_TWO_BUILDERS[name])
        elif name == RELAY:
            for builder in net.builders:
                builder.faults = BuilderFaults(relay_drops=True)
        elif name == STALL:
            net.faults.stalled = True
            await asyncio.sleep(random.uniform(1, 7))
            net.faults.stalled = False
        elif name == ENDPOINT:
            net.faults.endpoints_down = {random.randrange(len(net.chain_urls))}
        elif name == BUS and net.bus:
            await net.bus.restart(random.uniform(0, 2))
        elif name == DISK and self._disk:
            self._disk.fill()
        elif not any(node.kill_engine() for node in random.sample(self._nodes, len(self._nodes))):
            return
        self.counts[name] += 1
