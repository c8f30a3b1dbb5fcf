"""Getting a stored message onto the chain. An acknowledgement means nothing: only a query ends this."""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from itertools import cycle
from typing import Generic, TypeVar

from verifier.errors import Unavailable
from verifier.network.builders.builder import Builder
from verifier.network.errors import Advice, AllBuildersFailed
from verifier.node.duty.state import Duty
from verifier.node.policy import rescue_height
from verifier.node.waiting import Background
from verifier.protocol.messages import ResultReceipt, VerifyCommit

T = TypeVar("T")
Message = TypeVar("Message", VerifyCommit, ResultReceipt)


def under_current_key(duty: Duty, message: Message) -> Message:
    """The chain takes no other. Signatures are deterministic, so every try sends the same bytes."""
    identity = duty.services.identity
    if message.service_authorization_nonce == identity.nonce:
        return message
    return message.replace(service_authorization_nonce=identity.nonce).signed_with(identity.key)


def as_landed(duty: Duty, message: Message, key: bytes | None, digest: bytes) -> tuple[Message, bytes | None]:
    """Of the stored message and the one signed after a rotation, that which the chain took, with its key."""
    current = under_current_key(duty, message)
    if current.signing_digest() == digest:
        return current, duty.services.identity.key.public_key
    return message, key


@dataclass
class Delivery(Generic[Message]):
    """Every route sends the same signed bytes, so it is harmless for them to race."""

    duty: Duty
    name: str
    message: Message
    by_builder: Callable[[Builder, Message], Awaitable[object]]
    by_transaction: Callable[[Message], Awaitable[object]]

    async def land(self, on_chain: Callable[..., Awaitable[T | None]]) -> T:
        """The chain's row for it. This goes on looking after the deadline, since an endpoint may lag."""
        duty, clock = self.duty, self.duty.services.clock
        self._rescue_at = rescue_height(clock.height, self.message.expiry_height)
        async with Background() as background:
            if duty.verify_round == 1:
                background.start(duty.retry(self._relay, "relaying"))
            else:
                self._rescue_at = clock.height  # Builders relay only round 1
            background.start(duty.retry(self._rescue, "sending"))
            while True:
                await clock.tick()
                if row := await duty.ask_row(on_chain, duty.operator):
                    return row

    async def _until_of_use(self) -> None:
        """Past the deadline that is for ever, unless the height turns out to be false."""
        clock = self.duty.services.clock
        while clock.is_past(self.message.expiry_height):
            await clock.tick()

    async def _relay(self) -> None:
        """One Builder at a time, and another whenever two blocks pass without it landing."""
        duty, services, builders = self.duty, self.duty.services, self.duty.record.builders

        async def submit(builder: Builder) -> object:
            return await self.by_builder(builder, under_current_key(duty, self.message))

        for builder in cycle(sorted(builders, key=lambda builder: builder != duty.announcer)):
            await self._until_of_use()
            try:
                await services.builders.first(
                    builders, submit, prefer=builder, delay=services.clock.block_seconds
                )
                await services.clock.tick()
            except AllBuildersFailed as failure:
                if all(getattr(cause, "advice", None) != Advice.RETRY for cause in failure.causes.values()):
                    self._rescue_at = min(self._rescue_at, services.clock.height)
            await services.clock.tick()

    async def _rescue(self) -> None:
        duty, clock = self.duty, self.duty.services.clock
        if (blocks := self._rescue_at - clock.height) > 0:
            await duty.pause(blocks, unless=lambda: clock.height >= self._rescue_at)
        await self._until_of_use()
        duty.log("sending it ourselves", logging.WARNING, message=self.name)
        duty.services.metrics.rescues.labels(self.name).inc()
        while True:
            await self._until_of_use()
            try:
                await self.by_transaction(under_current_key(duty, self.message))
                await clock.tick()
            except Unavailable as error:
                duty.log("the transaction was not sent", logging.WARNING, message=self.name, error=str(error))
            await clock.tick()
