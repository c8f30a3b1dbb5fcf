"""How a node hears of Tasks and offers itself: a link to each Builder of the set."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from verifier.errors import Unavailable
from verifier.network.builders.builder import Builder
from verifier.network.builders.directory import Builders
from verifier.network.builders.link import Link
from verifier.network.builders.stream import Outgoing
from verifier.network.chain.client import Chain
from verifier.network.errors import BuilderError
from verifier.network.hedge import cancel, together
from verifier.protocol.dispatch import AssignmentNotice, OpenVerify, ResultNotice
from verifier.protocol.facts import TaskFacts
from verifier.protocol.messages import Handraise, commit_key

MAX_QUEUED = 1024
SET_SECONDS = 10  # between readings of the Builder set
UPKEEP_SECONDS = 1
# A Task keeps the Builders that it began with. On the testnet it waits 10 minutes at most for Verifiers.
DEPARTED_SECONDS = 15 * 60

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Announcement:
    """A hint from a Builder that holds the Task's data. Several Builders may announce one Task."""

    builder: str
    task_id: bytes
    verify_round: int
    model_id: bytes
    profile_version: int
    task_hash: bytes
    infer_receipt_hash: bytes
    output_hash: bytes
    worker: str


class Candidacy:
    def __init__(self, chain: Chain, builders: Builders) -> None:
        self._chain, self._builders = chain, builders
        self._members: tuple[str, ...] = ()
        self._links: dict[str, Link] = {}
        self._running: dict[str, asyncio.Task[None]] = {}
        self._departed_at: dict[str, float] = {}
        self._outbox: dict[Outgoing, int] = {}  # to the last height at which it is of use
        self._announcements: asyncio.Queue[Announcement] = asyncio.Queue(MAX_QUEUED)

    @property
    def connected(self) -> bool:
        return bool(self.bound)

    @property
    def bound(self) -> tuple[str, ...]:
        """The Builders that we hold a stream to."""
        return tuple(operator for operator, link in self._links.items() if not link.problem)

    @property
    def problems(self) -> dict[str, BuilderError]:
        """The members of the set that we hold no stream to, and why."""
        return {name: problem for name in self._members if (problem := self._links[name].problem)}

    async def run(self) -> None:
        """Stay connected until cancelled."""
        try:
            await together(self._follow_the_set(), self._expire())
        finally:
            running, self._running, self._links, self._members = self._running, {}, {}, ()
            await cancel(*running.values())

    async def announcements(self) -> AsyncIterator[Announcement]:
        """Authentic ones only, for one reader. It never ends."""
        while True:
            yield await self._announcements.get()

    def raise_hand(self, handraise: Handraise, until: int) -> None:
        """To every Builder, up to the height `until`. Only the chain shows whether it was heard."""
        self._send(handraise, until)

    def notify_result(self, facts: TaskFacts, until: int) -> None:
        """Tell the Builders that our commit or reveal is on chain, so that they need not wait to poll."""
        identity = self._builders.identity
        notice = ResultNotice(
            task_id=facts.task_id,
            task_hash=facts.task_hash,
            verify_round=facts.verify_round,
            commit_key=commit_key(identity.chain_id, facts.task_id, facts.verify_round, identity.operator),
            operator_address=identity.operator,
            service_authorization_nonce=identity.nonce,
        )
        self._send(notice.signed_with(identity.key), until)

    def _send(self, message: Outgoing, until: int) -> None:
        self._outbox[message] = until
        for link in self._links.values():
            link.send(message)

    def _deliver(self, link: Link, message: OpenVerify | AssignmentNotice) -> None:
        about = message.task_id, message.verify_round
        hands = [
            one
            for one in self._outbox
            if isinstance(one, Handraise) and (one.task_id, one.verify_round) == about
        ]
        if isinstance(message, AssignmentNotice):  # who was drawn is read from the chain, at every block
            for hand in hands:
                link.withdraw(hand)
            return
        for hand in hands:  # a Builder that was behind has acknowledged it and dropped it
            link.send(hand)
        if self._announcements.full():
            self._announcements.get_nowait()  # the oldest is the least likely to be still open
        hashes = message.task_hash, message.infer_receipt_hash, message.output_hash
        profile = message.model_id, message.profile_version
        self._announcements.put_nowait(
            Announcement(link.operator, *about, *profile, *hashes, message.worker_operator_address)
        )

    async def _follow_the_set(self) -> None:
        while True:
            try:
                await self._seat(await self._chain.builder_set() or self._members)
            except Unavailable as error:
                log.debug("the Builder set cannot be read: %s", error)
            await asyncio.sleep(SET_SECONDS if self._members else UPKEEP_SECONDS)

    async def _seat(self, members: tuple[str, ...]) -> None:
        for operator in members:
            self._departed_at.pop(operator, None)
            if operator not in self._links:
                link = self._links[operator] = Link(operator, self._chain, self._builders, self._deliver)
                for message in self._outbox:
                    link.send(message)
                self._running[operator] = asyncio.create_task(link.run())
        self._members, now = members, time.monotonic()
        for operator in self._links.keys() - set(members):
            if now >= self._departed_at.setdefault(operator, now) + DEPARTED_SECONDS:
                del self._links[operator], self._departed_at[operator]
                await cancel(self._running.pop(operator))

    async def _expire(self) -> None:
        while True:
            await asyncio.sleep(UPKEEP_SECONDS)
            with suppress(Unavailable):
                height = await self._chain.height() if self._outbox else 0
                for message in [message for message, until in self._outbox.items() if until < height]:
                    del self._outbox[message]
                    for link in self._links.values():
                        link.withdraw(message)


async def try_binding(builders: Builders, operator: str) -> None:
    """Bind a stream and close it, or raise BuilderError. This evicts a running node's stream.

    Nothing is acknowledged, so the Builder keeps its announcements for the next stream.
    """

    async def bind(builder: Builder) -> None:
        async with builder.ingress.stream() as stream:
            running, bound = (
                asyncio.create_task(stream.run(lambda _: None)),
                asyncio.create_task(stream.bound.wait()),
            )
            try:
                await asyncio.wait((running, bound), return_when=asyncio.FIRST_COMPLETED)
                if not stream.bound.is_set():
                    running.result()
            finally:
                await cancel(running, bound)

    await builders.call(operator, bind)
