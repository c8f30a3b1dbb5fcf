"""Getting a stored message onto the chain. An acknowledgement means nothing: only a query ends this."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import cycle
from typing import TypeVar

from verifier.errors import Unavailable
from verifier.network.builders.builder import Builder
from verifier.network.errors import Advice, AllBuildersFailed
from verifier.node.duty.state import Duty
from verifier.node.policy import rescue_height
from verifier.node.waiting import Background, persist

T = TypeVar("T")


@dataclass
class Delivery:
    """Every route sends the same signed bytes, so it is harmless for them to race."""

    duty: Duty
    name: str
    deadline: int
    by_builder: Callable[[Builder], Awaitable[object]]
    by_transaction: Callable[[], Awaitable[object]]
    by_bus: Callable[[], Awaitable[object]] | None = None

    async def land(self, on_chain: Callable[..., Awaitable[T | None]]) -> T | None:
        """The chain's row for it, or None if the deadline passed without one."""
        duty, clock = self.duty, self.duty.services.clock
        self._rescue_at = rescue_height(clock.height, self.deadline)
        async with Background() as background:
            if clock.height < self.deadline:
                background.start(self._rescue())
                if duty.verify_round == 1:
                    background.start(self._relay())
                    if self.by_bus:
                        background.start(persist(self.by_bus, "publishing", fields=duty.labels))
                else:
                    self._rescue_at = clock.height  # Builders relay only round 1
                await clock.tick()
            while True:
                is_late = clock.height > self.deadline  # read first: the state may be a block behind
                if (row := await duty.ask_row(on_chain, duty.operator)) or is_late:
                    return row
                await clock.tick()

    async def _relay(self) -> None:
        """One Builder at a time, and another whenever two blocks pass without it landing."""
        duty, services = self.duty, self.duty.services
        for builder in cycle(sorted(duty.builders, key=lambda builder: builder != duty.announcer)):
            try:
                delay = services.clock.block_seconds
                await services.builders.first(duty.builders, self.by_builder, prefer=builder, delay=delay)
                await services.clock.tick()
            except AllBuildersFailed as failure:
                if all(getattr(cause, "advice", None) != Advice.RETRY for cause in failure.causes.values()):
                    self._rescue_at = services.clock.height
            await services.clock.tick()

    async def _rescue(self) -> None:
        duty, clock = self.duty, self.duty.services.clock
        while clock.height < self._rescue_at:
            await clock.tick()
        duty.log("sending it ourselves", logging.WARNING, message=self.name)
        duty.services.metrics.rescues.labels(self.name).inc()
        while clock.height < self.deadline:
            try:
                await self.by_transaction()
                await clock.tick()
            except Unavailable as error:
                duty.log("the transaction was not sent", logging.WARNING, message=self.name, error=str(error))
            await clock.tick()
