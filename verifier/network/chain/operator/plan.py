"""An operator's position on chain, and an action that is planned from it."""

from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median
from typing import Self

from google.protobuf.message import Message

from verifier.errors import BadInput
from verifier.network.chain import views
from verifier.network.chain.client import Chain
from verifier.network.hedge import together

RATE_SPANS, SPAN_BLOCKS = 5, 2  # over which the time of a block is measured


@dataclass(frozen=True)
class Plan:
    """What the chain would refuse raises BadInput instead. A trap is what it would allow, to one's cost."""

    message: Message | None  # None when there is nothing to do
    summary: str
    facts: dict[str, object]
    notes: list[str] = field(default_factory=list)
    traps: list[str] = field(default_factory=list)
    spends: int = 0  # from the signer's account, beside the fee
    not_before: int = 0  # the height to wait for
    deadline: int | None = None


@dataclass(frozen=True)
class Position:
    chain: Chain
    address: str
    block: views.Block
    block_seconds: float | None
    hub: views.HubParams
    balance: int
    bond: views.Bond | None
    key: views.ServiceKey | None
    node: views.CortexNode | None

    @classmethod
    async def read(cls, chain: Chain, address: str) -> Self:
        block, hub = await chain.latest_block(), await chain.hub_params()
        return cls(
            chain=chain,
            address=address,
            block=block,
            block_seconds=await _block_seconds(chain, block.height),
            hub=hub,
            balance=await chain.balance(address, hub.business_denom),
            bond=await chain.bond(address),
            key=await chain.service_key(address),
            node=await chain.cortex_node(address),
        )

    @property
    def height(self) -> int:
        return self.block.height

    @property
    def epoch(self) -> int:
        return self.hub.epoch_of(self.height)

    @property
    def is_registered(self) -> bool:
        return self.bond is not None and self.bond.status != "EXITED"

    @property
    def is_banned(self) -> bool:
        return self.bond is not None and self.bond.status == "TOMBSTONED"

    def require_bond(self) -> views.Bond:
        if not self.bond or not self.is_registered:
            raise BadInput(f"{self.address} has no bond; run `verifier operator register` first")
        return self.bond

    def require_key(self) -> views.ServiceKey:
        self.require_bond()
        if not self.key:
            raise BadInput(f"the chain shows no service key for {self.address}")
        return self.key

    def require_not_banned(self) -> None:
        if self.is_banned:
            raise BadInput(f"{self.address} is banned for good")

    def require_funds(self, amount: int) -> None:
        if self.balance < amount:
            raise BadInput(f"{self.address} holds {self.money(self.balance)}, which is less than {amount:,}")

    async def supports(self) -> list[tuple[views.Model, views.ModelSupport]]:
        """For each model that the operator has ever declared."""
        models = await self.chain.models() if self.bond else []
        rows = [(model, await self.chain.model_support(self.address, model.model_id)) for model in models]
        return [(model, support) for model, support in rows if support]

    def money(self, amount: int) -> str:
        return f"{amount:,} {self.hub.business_denom}"

    def when(self, height: int) -> str:
        """Such as "height 28,800, in about 2 hours"."""
        if height <= self.height or not self.block_seconds:
            return f"height {height:,}"
        return f"height {height:,}, in about {duration((height - self.height) * self.block_seconds)}"

    def when_epoch(self, epoch: int) -> str:
        return self.when(self.hub.start_of(epoch))


async def _block_seconds(chain: Chain, height: int) -> float | None:
    """The median of a few recent spans, so that a stall does not make the chain look slow."""
    heights = range(max(1, height - RATE_SPANS * SPAN_BLOCKS), height + 1, SPAN_BLOCKS)
    blocks = filter(None, await together(*map(chain.block, heights)))
    spans = [(b.time - a.time).total_seconds() / max(1, b.height - a.height) for a, b in pairwise(blocks)]
    return median(spans) if spans else None


def duration(seconds: float) -> str:
    """In the largest unit of which there are at least two."""
    for unit, length in (("day", 86_400), ("hour", 3_600), ("minute", 60)):
        if seconds >= 2 * length:
            return count(round(seconds / length), unit)
    return count(max(1, round(seconds)), "second")


def count(number: int, one: str, several: str = "") -> str:
    return f"{number:,} {one if number == 1 else several or one + 's'}"
