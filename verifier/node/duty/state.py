"""One duty's durable state, and the node's services that it works with."""

import asyncio
import json
import logging
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ParamSpec, TypeVar

from verifier.network.builders.candidacy import Candidacy
from verifier.network.builders.directory import Builders
from verifier.network.chain.client import Chain
from verifier.network.chain.sender import Sender
from verifier.network.errors import NotYet
from verifier.network.identity import Identity
from verifier.node.clock import Clock
from verifier.node.journal.record import FAILURES, DutyRecord
from verifier.node.journal.store import Journal
from verifier.node.logs import event
from verifier.node.metrics import Metrics
from verifier.node.models import Key, Models
from verifier.node.settings import Settings
from verifier.node.waiting import persist
from verifier.protocol.facts import TaskFacts

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Services:
    settings: Settings
    identity: Identity
    journal: Journal
    journal_thread: Executor
    clock: Clock
    chain: Chain
    builders: Builders
    sender: Sender
    candidacy: Candidacy | None
    models: Models
    metrics: Metrics

    async def on_disk(self, action: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Journal calls run in order on one thread, so a slow disk never stops the loop."""
        call = partial(action, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(self.journal_thread, call)


class Duty:
    """`record` changes only after the journal has, so nothing is ever sent on the strength of memory."""

    def __init__(self, services: Services, record: DutyRecord, announcer: str | None = None) -> None:
        self.services = services
        self.record = record
        self.announcer = announcer  # a Builder that is known to hold the data
        self.task_id, self.verify_round = bytes.fromhex(record.task_id), record.verify_round
        self.operator = services.identity.operator
        self.labels: dict[str, Any] = {"task_id": record.task_id, "round": record.verify_round}

    @cached_property
    def facts(self) -> TaskFacts:
        return TaskFacts.model_validate_json(self.record.facts or "")

    @property
    def builders(self) -> list[str]:
        return list(json.loads(self.record.builders or ""))

    @property
    def selected(self) -> list[str]:
        return list(json.loads(self.record.selected or ""))

    @property
    def model_key(self) -> Key:
        return self.facts.model_id, self.facts.profile_version

    @property
    def deadline(self) -> int:
        """The last height for whatever must be sent next."""
        return self.record.reveal_deadline or self.record.commit_deadline or 0

    def log(self, name: str, level: int = logging.INFO, **fields: Any) -> None:
        event(name, level, **self.labels, height=self.services.clock.height, **fields)

    async def ask(self, query: Callable[..., Awaitable[T]], *args: object) -> T:
        """A chain query about this Task, however long the chain takes to answer."""
        return await persist(partial(query, self.task_id, *args), "a chain query", fields=self.labels)

    async def row(self, query: Callable[..., Awaitable[T]], *args: object) -> T | None:
        """One try for a row of this round. A stage that the chain has not reached has no rows."""
        try:
            return await query(self.task_id, self.verify_round, *args)
        except NotYet:
            return None

    async def ask_row(self, query: Callable[..., Awaitable[T]], *args: object) -> T | None:
        return await persist(partial(self.row, query, *args), "a chain query", fields=self.labels)

    async def save(
        self, blobs: Mapping[str, bytes | None] | None = None, detail: str = "", **changes: Any
    ) -> None:
        services = self.services
        update = services.journal.update
        await services.on_disk(
            update, self.record, changes, blobs, height=services.clock.height, detail=detail
        )
        self.record = replace(self.record, **changes)
        if "step" in changes:
            level = logging.ERROR if self.record.outcome in FAILURES else logging.INFO
            self.log(changes["step"], level, **({"detail": detail} if detail else {}))

    async def blob(self, name: str) -> bytes | None:
        return await self.services.on_disk(self.services.journal.blob, self.record, name)

    async def has_blob(self, name: str) -> bool:
        return await self.services.on_disk(self.services.journal.has_blob, self.record, name)
