"""Gathering a duty's objects: each is asked of every Builder until one serves it valid."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from verifier.errors import InvalidEvidence, VerifierError
from verifier.network.builders.builder import Builder
from verifier.network.errors import AllBuildersFailed, BuilderError, Malformed
from verifier.network.hedge import together
from verifier.node.duty.state import Duty
from verifier.node.waiting import Background
from verifier.protocol.bundles import Bundle
from verifier.protocol.values import Values
from verifier.task.checks import TOKENS, VALUES, open_task, open_tokens, open_values
from verifier.task.data import Output, TaskData, Tokens
from verifier.task.folder import read_task

T = TypeVar("T")
_HEDGE_SECONDS, _BYTES_PER_SECOND = 0.25, 20e6  # a second Builder is asked when the first is slower than this
_LONGEST_PAUSE_BLOCKS = 20
# With these a Builder that heard and knew us denies an object. Any other failure may be our own.
_REFUSALS = "not_found", "unavailable", "already_exists", "data_loss", "internal", "out_of_range", "malformed"
_DENIALS = "not_found", "data_loss"  # those that no rate limit, proxy or cut connection explains


class Evidence:
    """An object is None until it has passed its checks. Nothing is fetched before `gather`."""

    def __init__(self, duty: Duty, background: Background) -> None:
        self.input: bytes | None = None
        self.output: Output | None = None
        self.tokens: Tokens | None = None
        self.values: Values | None = None
        self.problems: dict[str, str] = {}  # why each object that was asked for is still lacking
        self.invalid: set[str] = set()  # those of them that a Builder served, and that failed a check
        self.servers: set[str] = set()  # the Builders that have served us the values
        self.values_refusal: str | None = None  # set when their lack is known not to be our fault
        self._duty, self._background = duty, background
        self._denials: dict[str, dict[str, bool]] = {}  # by object and Builder: whether it last denied it
        self._bundles: list[Bundle] = []
        self._gathering: asyncio.Task[None] | None = None

    def gather(self) -> None:
        self._gathering = self._gathering or self._background.start(self._gather())

    @property
    def is_whole(self) -> bool:
        """Apart from the input, which only the assessment uses."""
        return self.output is not None and self.values is not None

    @property
    def is_refused(self) -> bool:
        """Whether every Builder has itself denied an object that a commit needs, or served it invalid."""
        needed, builders = self.problems.keys() - {"input"}, self._duty.record.builders
        return any(all(map(self._denials[name].get, builders)) for name in needed)

    def is_settled(self, name: str) -> bool:
        """Whether we have the object, or have asked every Builder for it."""
        return getattr(self, name) is not None or name in self.problems

    def as_task(self, worker_public_key: bytes | None) -> TaskData:
        assert self.output
        tokens, values = self._bundles
        return TaskData(self._duty.facts, self.input, self.output, tokens, values, worker_public_key)

    async def survey(self, served: Callable[[str, bool], None]) -> None:
        """Ask each Builder for all that a commit needs, and tell `served` whether it has served us."""

        served_before = set(self.servers)

        async def fetch_all(builder: Builder) -> None:
            await builder.fetch_output(self._duty.facts)
            await self._fetch_values((await self._fetch_tokens(builder))[1], builder)

        async def ask(operator: str) -> None:
            try:
                await self._duty.services.builders.call(operator, partial(_contained, fetch_all))
            except VerifierError:
                served(operator, operator in served_before)
            else:
                served(operator, True)

        await together(*map(ask, self._duty.record.builders))

    async def _gather(self) -> None:
        duty = self._duty
        if duty.record.signed_commit:
            with suppress(VerifierError, OSError):
                return await self._read_folder()
        parts = self._gather_bundles, self._gather_output, self._gather_input
        await together(*(duty.retry(part, "fetching") for part in parts))
        return None

    async def _read_folder(self) -> None:
        """After a restart, the Task folder spares us the Builders."""
        duty = self._duty
        folder = duty.record.task_folder(duty.services.settings.state_dir)
        task = await asyncio.to_thread(read_task, folder, duty.profile)
        self.tokens, self.values = await asyncio.to_thread(open_task, task, duty.profile)
        self.input, self.output, self._bundles = task.input, task.output, [task.tokens, task.values]
        if task.input is None:
            self.problems["input"] = "the Task folder has none"
        duty.changed.fire()

    async def _gather_input(self) -> None:
        self.input = await self._obtain("input", 0, lambda builder: builder.fetch_input(self._duty.facts))
        self._duty.changed.fire()

    async def _gather_output(self) -> None:
        facts = self._duty.facts
        self.output = await self._obtain(
            "output", facts.output_size_bytes, lambda builder: builder.fetch_output(facts)
        )
        self._duty.changed.fire()

    async def _gather_bundles(self) -> None:
        commitments = self._duty.facts.required_evidence_commitments
        sizes = {item.evidence_kind: item.encoded_size_bytes for item in commitments}
        token_bundle, tokens = await self._obtain("tokens", sizes.get(TOKENS, 0), self._fetch_tokens)
        self.tokens = tokens
        self._duty.changed.fire()
        fetch_values = partial(self._fetch_values, tokens)
        value_bundle, self.values = await self._obtain("values", sizes.get(VALUES, 0), fetch_values)
        self._bundles = [token_bundle, value_bundle]
        self._duty.changed.fire()

    async def _fetch_tokens(self, builder: Builder) -> tuple[Bundle, Tokens]:
        facts, profile = self._duty.facts, self._duty.profile
        bundle = await builder.fetch_bundle(facts, profile, TOKENS)
        return bundle, await asyncio.to_thread(open_tokens, facts, profile, bundle)

    async def _fetch_values(self, tokens: Tokens, builder: Builder) -> tuple[Bundle, Values]:
        facts, profile = self._duty.facts, self._duty.profile
        bundle = await builder.fetch_bundle(facts, profile, VALUES)
        values = await asyncio.to_thread(open_values, facts, profile, bundle, tokens)
        self.servers.add(builder.operator)
        return bundle, values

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
                return await _contained(fetch, builder)
            finally:
                busy.discard(builder.operator)

        async def one_pass(idle: list[str]) -> None:
            try:
                result = await duty.services.builders.first(idle, attempt, prefer=duty.announcer, delay=delay)
            except AllBuildersFailed as failure:
                self._note_failure(name, failure)
            else:
                if not found.done():
                    found.set_result(result)

        async with Background() as background:
            while not found.done():
                if idle := [operator for operator in duty.record.builders if operator not in busy]:
                    asking = background.start(one_pass(idle))
                    await asyncio.wait(
                        [asking, found], timeout=len(idle) * delay, return_when="FIRST_COMPLETED"
                    )
                await self._pause(found)
        self.problems.pop(name, None)
        self.invalid.discard(name)
        result: T = found.result()
        return result

    async def _pause(self, found: asyncio.Future[Any]) -> None:
        """A block when the deadline is near, and longer when it is far or no longer matters."""
        duty, clock = self._duty, self._duty.services.clock
        asked_at = clock.height
        while not found.done():
            await clock.tick(found)
            wanted = (duty.deadline - clock.height) // 16 if duty.record.at_risk else _LONGEST_PAUSE_BLOCKS
            if 1 + abs(clock.height - asked_at) >= min(_LONGEST_PAUSE_BLOCKS, wanted):
                return

    def _note_failure(self, name: str, failure: AllBuildersFailed) -> None:
        if name not in self.problems:
            self._duty.log("not served", logging.WARNING, object=name, error=str(failure))
        self.problems[name] = next(map(str, failure.invalid.values()), "no Builder serves it")
        if failure.invalid:
            self.invalid.add(name)
        denials = {operator: _is_refusal(cause, _DENIALS) for operator, cause in failure.causes.items()}
        self._denials.setdefault(name, {}).update(denials)
        if name == "values" and any(map(_is_refusal, failure.causes.values())):
            self.values_refusal = self.problems[name]
        self._duty.changed.fire()


def _is_refusal(cause: VerifierError, codes: tuple[str, ...] = _REFUSALS) -> bool:
    return isinstance(cause, InvalidEvidence) or (isinstance(cause, BuilderError) and cause.code in codes)


async def _contained(fetch: Callable[[Builder], Awaitable[T]], builder: Builder) -> T:
    """Whatever one Builder's answer sets off, the others are still asked."""
    try:
        return await fetch(builder)
    except VerifierError:
        raise
    except Exception as error:
        raise Malformed(f"its answer caused a {type(error).__name__}") from error
