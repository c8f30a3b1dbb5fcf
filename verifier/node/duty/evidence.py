"""Gathering a duty's objects: each is asked of every Builder until one serves it valid."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from verifier.errors import VerifierError
from verifier.network.builders.builder import Builder
from verifier.network.errors import AllBuildersFailed, Malformed
from verifier.node.duty.state import Duty
from verifier.node.waiting import Background, Signal, persist
from verifier.protocol.bundles import Bundle
from verifier.protocol.profile import Profile
from verifier.protocol.values import Values
from verifier.task.checks import TOKENS, VALUES, open_tokens, open_values
from verifier.task.data import Output, TaskData, Tokens

T = TypeVar("T")
_HEDGE_SECONDS, _BYTES_PER_SECOND = 0.25, 20e6  # a second Builder is asked when the first is slower than this


class Evidence:
    """An object is None until it has passed its checks."""

    def __init__(self, duty: Duty, profile: Profile, background: Background) -> None:
        self.input: bytes | None = None
        self.output: Output | None = None
        self.tokens: Tokens | None = None
        self.values: Values | None = None
        self.problems: dict[str, str] = {}  # why each object that was asked for is still lacking
        self.changed = Signal()
        self._duty, self._profile = duty, profile
        self._bundles: list[Bundle] = []
        for gather in (self._gather_bundles, self._gather_output, self._gather_input):
            background.start(persist(gather, "fetching", on=Exception, fields=duty.labels))

    def is_settled(self, name: str) -> bool:
        """Whether we have the object, or have asked every Builder for it."""
        return getattr(self, name) is not None or name in self.problems

    def as_task(self) -> TaskData:
        assert self.output and len(self._bundles) == 2
        return TaskData(self._duty.facts, self.input, self.output, self._bundles[0], self._bundles[1])

    async def _gather_input(self) -> None:
        self.input = await self._obtain("input", 0, lambda builder: builder.fetch_input(self._duty.facts))
        self.changed.fire()

    async def _gather_output(self) -> None:
        facts = self._duty.facts
        self.output = await self._obtain(
            "output", facts.output_size_bytes, lambda builder: builder.fetch_output(facts)
        )
        self.changed.fire()

    async def _gather_bundles(self) -> None:
        facts, profile = self._duty.facts, self._profile
        sizes = {item.evidence_kind: item.encoded_size_bytes for item in facts.required_evidence_commitments}

        async def fetch_tokens(builder: Builder) -> tuple[Bundle, Tokens]:
            bundle = await builder.fetch_bundle(facts, profile, TOKENS)
            return bundle, await asyncio.to_thread(open_tokens, facts, profile, bundle)

        async def fetch_values(builder: Builder) -> tuple[Bundle, Values]:
            bundle = await builder.fetch_bundle(facts, profile, VALUES)
            return bundle, await asyncio.to_thread(open_values, facts, profile, bundle, tokens)

        token_bundle, tokens = await self._obtain("tokens", sizes.get(TOKENS, 0), fetch_tokens)
        self.tokens = tokens
        self.changed.fire()
        value_bundle, self.values = await self._obtain("values", sizes.get(VALUES, 0), fetch_values)
        self._bundles = [token_bundle, value_bundle]
        self.changed.fire()

    async def _obtain(self, name: str, size: int, fetch: Callable[[Builder], Awaitable[T]]) -> T:
        """Passes overlap, so a Builder that hangs does not keep us from asking again one that lagged."""
        duty, clock = self._duty, self._duty.services.clock
        delay = min(
            _HEDGE_SECONDS + size / _BYTES_PER_SECOND,
            max(_HEDGE_SECONDS, clock.seconds_until(duty.deadline) / 8),
        )
        found: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        busy: set[str] = set()

        async def attempt(builder: Builder) -> T:
            busy.add(builder.operator)
            try:
                return await fetch(builder)
            except VerifierError:
                raise
            except Exception as error:  # whatever one Builder's answer sets off, the others are still asked
                raise Malformed(f"its answer caused a {type(error).__name__}") from error
            finally:
                busy.discard(builder.operator)

        async def one_pass(idle: list[str]) -> None:
            try:
                result = await duty.services.builders.first(idle, attempt, prefer=duty.announcer, delay=delay)
            except AllBuildersFailed as failure:
                if name not in self.problems:
                    duty.log("not served", logging.WARNING, object=name, error=str(failure))
                self.problems[name] = next(map(str, failure.invalid.values()), "no Builder serves it")
                self.changed.fire()
            else:
                if not found.done():
                    found.set_result(result)

        async with Background() as background:
            while not found.done():
                if idle := [operator for operator in duty.builders if operator not in busy]:
                    asking = background.start(one_pass(idle))
                    await asyncio.wait(
                        [asking, found], timeout=len(idle) * delay, return_when="FIRST_COMPLETED"
                    )
                # Every block in a short window, and less often in a long one.
                asked_at = clock.height
                while not found.done():
                    await clock.tick(found)
                    if 1 + clock.height - asked_at >= min(20, (duty.deadline - clock.height) // 16):
                        break
        self.problems.pop(name, None)
        result: T = found.result()
        return result
