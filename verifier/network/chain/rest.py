"""The chain's REST gateway over several endpoints, any of which may be down, behind, forgetful or wrong.

A row from an endpoint that is up to date ends a query. Any other answer is kept while the rest are asked.
"""

import asyncio
import ssl
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import httpx

from verifier.errors import BadInput, Unavailable, VerifierError
from verifier.network.chain.endpoint import (
    BLOCKS,
    FAILED_PRECONDITION,
    INVALID_ARGUMENT,
    NOT_FOUND,
    UNKNOWN,
    RestAnswer,
    RestEndpoint,
    RestRequest,
    parse,
)
from verifier.network.chain.heights import Heights
from verifier.network.chain.views import Block
from verifier.network.errors import Malformed, NotYet, TransactionRejected, quote
from verifier.network.hedge import cancel, hedge
from verifier.network.http import new_transport

HEDGE_SECONDS = 0.5
SECOND_OPINION_SECONDS = 1.0
SURVEY_SECONDS = 2.0

T = TypeVar("T")


@dataclass(eq=False)
class _Source:
    place: int  # in the operator's list
    endpoint: RestEndpoint
    failure: str | None = None  # why it last gave no block or no answer
    is_suspect: bool = False  # it contradicted itself, and must stand by its next claim
    lags: bool = False
    probed_at: float = 0.0
    seconds: float = 0.0  # that its last block took to come
    survey: asyncio.Task[Any] | None = None


@dataclass(frozen=True, order=True)
class Reply(Generic[T]):
    """Better replies compare greater."""

    is_believed: bool
    has_row: bool
    is_current: bool
    height: int  # of the state that was read, or 0 where the endpoint does not say
    answer: RestAnswer = field(compare=False)
    value: T | None = field(compare=False)


class Gateway:
    def __init__(
        self,
        urls: Sequence[str],
        chain_id: str | None,
        heights: Heights,
        timeout: float,
        tls: ssl.SSLContext,
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        if not urls:
            raise BadInput("no chain endpoint is set")
        self.chain_id = chain_id
        self._heights = heights
        self._transport = transport or new_transport(tls)
        self._sources = [
            _Source(place, RestEndpoint(url, self._transport, timeout)) for place, url in enumerate(urls)
        ]
        self._background: set[asyncio.Task[Any]] = set()

    async def close(self) -> None:
        await cancel(*self._background)
        await self._transport.aclose()

    def problems(self) -> dict[str, str]:
        return {source.endpoint.name: why for source in self._sources if (why := self._problem(source))}

    async def latest_block(self) -> Block:
        async def attempt(source: _Source) -> None:
            await self._probe(source)
            if problem := self._problem(source):
                raise Unavailable(problem)
            self._prefer(source)

        sources = self._in_order()
        self._survey(sources[1:])
        try:
            await hedge(sources, attempt, HEDGE_SECONDS, _all_failed)
        except Unavailable:
            # One that looked wrong or behind at its turn may have been borne out by the others' answers.
            if all(source.failure or self._heights.is_doubted(source.place) for source in sources):
                raise
        assert self._heights.head
        return self._heights.head

    async def blocks_at(self, height: int) -> list[Block]:
        """From every endpoint that has it."""

        async def ask(source: _Source) -> Block | None:
            with suppress(Unavailable):
                return await self._block(source, height)
            return None

        return list(filter(None, await asyncio.gather(*map(ask, self._sources))))

    async def query(
        self,
        request: RestRequest,
        kind: type[T],
        *keys: str,
        is_conclusive: Callable[[T], object] = lambda _: True,
        everywhere: bool = False,
    ) -> Reply[T]:
        """Its value is None if no endpoint has the row. Raises NotYet, or TransactionRejected for a post.

        With `everywhere`, every endpoint gets the request, also after one has answered.
        """
        refusals = (NOT_FOUND, FAILED_PRECONDITION, *((UNKNOWN, INVALID_ARGUMENT) if request.post else ()))
        replies: list[Reply[T]] = []
        patience = asyncio.timeout(None)

        async def ask(source: _Source) -> Reply[T]:
            answer, is_current = await self._read(source, request)
            if answer.code and answer.code not in refusals:
                raise Unavailable(f"code {answer.code}: {answer.message}")
            value = None if answer.code else parse(answer.body, kind, *keys)
            is_believed = not (source.is_suspect or self._heights.is_doubted(source.place))
            return Reply(is_believed, not answer.code, is_current, answer.height or 0, answer, value)

        started = {source: self._start(ask(source)) for source in self._sources if everywhere}

        async def attempt(source: _Source) -> Reply[T]:
            if source.failure and any(reply.is_current for reply in replies):
                raise Unavailable(source.failure)  # not worth waiting for, as a second opinion
            reply = await (asyncio.shield(started[source]) if everywhere else ask(source))
            if reply.is_current and reply.value is not None and is_conclusive(reply.value):
                self._prefer(source)
                return reply
            replies.append(reply)
            if reply.is_current and patience.when() is None:
                seconds = SECOND_OPINION_SECONDS + 2 * max(other.seconds for other in self._sources)
                patience.reschedule(asyncio.get_running_loop().time() + seconds)
            raise Unavailable("it is behind, or has no such row")

        try:
            async with patience:
                reply = await hedge(
                    self._in_order(), attempt, 0 if everywhere else HEDGE_SECONDS, _all_failed
                )
        except (Unavailable, TimeoutError):
            if not replies:
                raise
            reply = max(replies)
        if request.post and reply.answer.code:
            raise TransactionRejected(f"the chain refused the transaction: {reply.answer.message}")
        if reply.answer.code == FAILED_PRECONDITION:
            raise NotYet(f"the chain is not that far yet: {reply.answer.message}")
        return reply

    async def _read(self, source: _Source, request: RestRequest) -> tuple[RestAnswer, bool]:
        """The answer, and whether it is up to date."""
        claim = self._heights.claim_of(source.place)
        if not claim or _is_behind(claim.height, self._heights.head) or self._problem(source):
            await self._probe(source)
        is_current, head = not self._problem(source), self._heights.head
        try:
            answer = await source.endpoint.ask(request)
        except Unavailable as error:
            self._fail(source, str(error))
            raise
        if answer.height and not request.height and request.path.startswith("/TrueOpen/"):
            # Behind one address there may be several nodes, so each answer's own height counts too.
            is_current &= not _is_behind(answer.height, head)
        return answer, is_current

    def _problem(self, source: _Source) -> str | None:
        claim, head = self._heights.claim_of(source.place), self._heights.head
        if not claim or not head:
            return source.failure
        if self._heights.is_doubted(source.place):
            return f"it claims height {claim.height}, which cannot be squared with {head.height}"
        if source.lags:
            return f"it lags at height {claim.height}, and we have seen {head.height}"
        return None

    def _in_order(self) -> list[_Source]:
        return sorted(self._sources, key=lambda source: bool(self._problem(source)))

    def _prefer(self, source: _Source) -> None:
        self._sources.sort(key=lambda other: other is not source)

    def _survey(self, spares: Sequence[_Source]) -> None:
        """One endpoint alone cannot show that it is stuck or wrong, so the others are asked now and then."""
        pause = min(SURVEY_SECONDS, 2 * (self._heights.block_seconds or SURVEY_SECONDS))
        for source in spares if self.chain_id else ():
            if time.monotonic() >= source.probed_at + pause and (not source.survey or source.survey.done()):
                source.survey = self._start(self._probe(source))

    async def _probe(self, source: _Source) -> None:
        source.probed_at = started = time.monotonic()
        head = self._heights.head
        try:
            block = await self._block(source, "latest")
        except Unavailable as error:
            self._fail(source, str(error))
            raise
        source.seconds = time.monotonic() - started
        if source.is_suspect or self._heights.is_surprise(block):
            source.is_suspect = not await self._shows(source, block)
        if source.is_suspect:
            self._fail(source, f"it claims height {block.height}, but does not show that block")
            return
        known = self._heights.claim_of(source.place)
        if not known or started == source.probed_at or block.height > known.height:  # else it was overtaken
            self._heights.note(source.place, block)
        source.failure = None
        source.lags = _is_behind(block.height, head) and _is_behind(block.height, self._heights.head)

    async def _shows(self, source: _Source, block: Block) -> bool:
        with suppress(Unavailable):
            return await self._block(source, block.height) == block
        return False

    async def _block(self, source: _Source, height: int | str) -> Block:
        answer = await source.endpoint.ask(RestRequest(f"{BLOCKS}/{height}"))
        if answer.code:
            raise Unavailable(f"it has no block {height}: {answer.message}")
        block = parse(answer.body, Block)
        self.chain_id = self.chain_id or block.chain_id
        if block.chain_id != self.chain_id:
            raise Unavailable(f"it serves the chain {quote(block.chain_id)}, not {quote(self.chain_id)}")
        return block

    def _fail(self, source: _Source, why: str) -> None:
        source.failure = why
        self._heights.forget(source.place)

    def _start(self, step: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        def finish(task: asyncio.Task[T]) -> None:
            self._background.discard(task)
            if not task.cancelled():
                task.exception()  # it has been noted against its endpoint

        task = asyncio.create_task(step)
        self._background.add(task)
        task.add_done_callback(finish)
        return task


def _is_behind(height: int, head: Block | None) -> bool:
    """The application can be one block behind consensus, and so can a healthy endpoint."""
    return head is not None and height < head.height - 1


def _all_failed(causes: Mapping[_Source, VerifierError]) -> Unavailable:
    reasons = "; ".join(f"{source.endpoint.name}: {cause}" for source, cause in causes.items())
    kind = Malformed if all(isinstance(cause, Malformed) for cause in causes.values()) else Unavailable
    return kind(f"no chain endpoint answered ({reasons})")
