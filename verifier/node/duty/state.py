"""One duty while it runs: its record, and its questions to the chain."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from verifier.network.chain.views import Task
from verifier.network.errors import NotYet
from verifier.node.journal.record import FAILURES, DutyRecord, Outcome, Passage, Step
from verifier.node.logs import event
from verifier.node.models import Key
from verifier.node.services import Services
from verifier.node.waiting import Signal, persist
from verifier.protocol.facts import TaskFacts
from verifier.protocol.profile import Profile

T = TypeVar("T")
_WRITE_SECONDS = 2  # after which a duty goes on without the disk
_FORGOTTEN_SECONDS = 60  # for which no endpoint must have had a Task whose deadlines have passed


class Duty:
    """`record` changes once the journal has the change. If the disk fails, the duty goes on from memory.

    That is never worse than stopping: a duty that waits for its disk is missed for certain.
    """

    def __init__(self, services: Services, record: DutyRecord, announcer: str | None = None) -> None:
        self.services = services
        self.record = record
        self.announcer = announcer  # a Builder that is known to hold the data
        self.task_id, self.verify_round = bytes.fromhex(record.task_id), record.verify_round
        self.operator = services.identity.operator
        self.labels: dict[str, Any] = {"task_id": record.task_id, "round": record.verify_round}
        self.changed = Signal()  # of the record, the evidence or the scores
        self.done = asyncio.Event()  # the round has closed, and the receipt is written or can wait
        self._wanted = self._stored = record
        self._passages: list[Passage] = []  # these two hold what the journal lacks
        self._blobs: dict[str, bytes | None] = {}
        self._held: dict[str, bytes | None] = {}  # a reveal must not queue behind a write that hangs
        self._disk_fails = False
        self._absent_since: float | None = None

    @property
    def facts(self) -> TaskFacts:
        assert self.record.facts
        return self.record.facts

    @property
    def profile(self) -> Profile:
        assert self.record.profile
        return self.record.profile

    @property
    def peers(self) -> list[str]:
        return [operator for operator in self.record.selected if operator != self.operator]

    @property
    def model_key(self) -> Key:
        return self.facts.model_id, self.facts.profile_version

    @property
    def deadline(self) -> int:
        """The last height for whatever must be sent next."""
        return self.record.reveal_deadline or self.record.commit_deadline or 0

    @property
    def grace_seconds(self) -> float:
        """For a chore that is probably about to finish."""
        return 5 + self.record.tokens / 1000

    def log(self, name: str, level: int = logging.INFO, **fields: Any) -> None:
        event(name, level, **self.labels, height=self.services.clock.height, **fields)

    async def until(self, holds: Callable[[], object], seconds: float | None = None) -> None:
        """For what `changed` announces. It also returns when `seconds` have passed."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.changed.until(holds)

    async def pause(self, blocks: int, unless: Callable[[], object] = lambda: False) -> None:
        """At least one tick. Ticks are counted too, so that it ends in an outage or if the height falls."""
        clock = self.services.clock
        due = clock.height + blocks
        for _ in range(max(1, blocks)):
            await clock.tick()
            if clock.height >= due or unless():
                return

    async def retry(self, action: Callable[[], Awaitable[T]], what: str, part: str = "duty") -> T:
        """Through any fault of ours, for as long as the caller waits."""
        return await persist(
            action,
            what,
            on=Exception,
            longest_pause=min(5, 2 * self.services.clock.block_seconds) if self.record.at_risk else 30,
            on_failure=self.services.metrics.faults.labels(part).inc,
            fields=self.labels,
        )

    async def ask(self, query: Callable[..., Awaitable[T]], *args: object) -> T:
        """A chain query about this Task, however long the chain takes to answer."""
        return await persist(partial(query, self.task_id, *args), "a chain query", fields=self.labels)

    async def row(self, query: Callable[..., Awaitable[T]], *args: object) -> T | None:
        """One try for a row of this round. None means only that this answer lacks it."""
        try:
            return await query(self.task_id, self.verify_round, *args)
        except NotYet:
            return None

    async def ask_row(self, query: Callable[..., Awaitable[T]], *args: object) -> T | None:
        return await persist(partial(self.row, query, *args), "a chain query", fields=self.labels)

    async def task(self) -> Task:
        """Neither active nor terminal if the answer lacks it."""
        task = await self.ask(self.services.chain.task)
        if task and (task.active or task.terminal):
            self._absent_since = None
            return task
        if self._absent_since is None:
            self._absent_since = time.monotonic()
            self.log("no endpoint has the Task just now; the duty goes on", logging.WARNING)
        return Task()

    @property
    def is_forgotten(self) -> bool:
        """The Task has long been absent, and every deadline that we stored has surely passed."""
        last = max(self.record.assignment_deadline or 0, self.record.verify_deadline or 0, self.deadline)
        absent_for = time.monotonic() - self._absent_since if self._absent_since else 0
        return absent_for > _FORGOTTEN_SECONDS and self.services.clock.is_past(last)

    async def reach(
        self, step: Step, detail: str = "", blobs: Mapping[str, bytes | None] = {}, **changes: Any
    ) -> None:
        self._passages.append(Passage(step, time.time(), self.services.clock.height, detail))
        await self.save(blobs, step=step, **changes)
        level = logging.ERROR if step == Step.CLOSED and self.record.outcome in FAILURES else logging.INFO
        self.log(step, level, **({"detail": detail} if detail else {}))

    async def close(self, outcome: Outcome, why: str, **changes: Any) -> None:
        is_first = self.record.outcome is None  # a later sight of the chain may correct it
        await self.reach(Step.CLOSED, f"{outcome}: {why}", outcome=outcome, **changes)
        if is_first:
            self.services.metrics.duties.labels(outcome).inc()

    async def save(self, blobs: Mapping[str, bytes | None] = {}, **changes: Any) -> None:
        self._blobs |= blobs
        self._held |= blobs
        self._wanted = replace(self._wanted, **changes)
        self.changed.fire()
        try:
            await self.until(lambda: self.is_stored or self._disk_fails)
        finally:
            self.record = self._wanted
            self.changed.fire()

    @property
    def is_stored(self) -> bool:
        return self._stored is self._wanted

    async def blob(self, name: str) -> bytes | None:
        if name not in self._held:
            stored = await self.services.on_disk(self.services.journal.blob, self.record, name)
            self._held.setdefault(name, stored)
        return self._held[name]

    async def keep_stored(self) -> None:
        """Runs beside the duty, and gives the journal each change until it has taken it."""
        while True:
            await self.until(lambda: not self.is_stored)
            await self.retry(self._write, "writing the journal", part="journal")

    async def _write(self) -> None:
        services = self.services
        record, passages, blobs = self._wanted, list(self._passages), dict(self._blobs)
        is_slow = asyncio.get_running_loop().call_later(_WRITE_SECONDS, self._note_disk, "writes hang")
        try:
            await services.on_disk(services.journal.write, record, passages, blobs)
        except Exception as error:
            self._note_disk(str(error))
            raise
        finally:
            is_slow.cancel()
        self._stored = record
        del self._passages[: len(passages)]
        for name in [name for name, data in blobs.items() if self._blobs[name] is data]:
            del self._blobs[name]
        self._note_disk(None)

    def _note_disk(self, problem: str | None) -> None:
        if problem:
            self.services.troubles.report("journal", f"a duty is held only in memory: {problem}")
        elif self._disk_fails:
            self.services.troubles.clear("journal")
        self._disk_fails = problem is not None
        self.changed.fire()
