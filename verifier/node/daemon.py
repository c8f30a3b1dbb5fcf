"""The node: it finds its duties, serves each in a task of its own, and keeps itself fit for more."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

from verifier.errors import BadInput
from verifier.node.admission import Admission
from verifier.node.drain import last_height, patience
from verifier.node.duty.lifecycle import serve
from verifier.node.duty.retention import prune
from verifier.node.duty.state import Duty
from verifier.node.fitness.obstacles import Fitness
from verifier.node.fitness.rotation import Rotation
from verifier.node.fitness.support import Support
from verifier.node.fitness.upkeep import Upkeep
from verifier.node.journal.record import DutyKey, DutyRecord, Step
from verifier.node.keys import Keyring
from verifier.node.logs import event
from verifier.node.reporting.reporter import Reporting
from verifier.node.services import Services
from verifier.node.waiting import Background, persist

_UPKEEP_SECONDS, _PRUNE_BLOCKS = 2, 50
_GRACE_SECONDS = 6  # for receipts and uploads, once nothing is at risk


class Node:
    def __init__(self, services: Services, keys: Keyring) -> None:
        self.services = services
        self.duties: dict[DutyKey, Duty] = {}  # until their Tasks settle
        self.fitness = Fitness(services, self.duties)
        self.admission = Admission(services, self.fitness, self.duties, self._start)
        self.reporting = Reporting(services, self.fitness)
        self._upkeep = Upkeep(services, self.fitness)
        self._rotation, self._support = Rotation(services, keys), Support(services)
        self._background = Background()
        self._known: set[bytes] = set()  # of the Tasks that the chain lists as ours

    async def run(self, stop: asyncio.Event) -> bool:
        """After `stop`, no hand is raised. True if no duty was at risk when it returned."""
        services, clock = self.services, self.services.clock
        async with self._background as background:
            await self._resume()
            background.start(self._load_models())
            background.start(self._listen())
            self._repeat("finding duties", self._discover, clock.tick)
            self._repeat("reading the operator's standing", self._read_standing)
            self._repeat("checking the disk", self._upkeep.check_disk)
            self._repeat("checking the chain's history", self._upkeep.check_history)
            self._repeat("storing the node's state", self.reporting.store)
            self._repeat("pruning", partial(prune, services), self._prune_pause)
            self._repeat("logging the obstacles", self.reporting.log_changes, clock.tick)
            self._repeat("logging the endpoints", self.reporting.log_endpoints)
            await stop.wait()
            return await self._drain()

    async def serve_one(self, task_id: bytes) -> DutyRecord:
        """The journal's other open duties are served too, since this process holds the only key to them."""
        services = self.services
        async with self._background:
            await self._resume()
            keys = [key for key in self.duties if key[0] == task_id.hex()] or await self._adopt(task_id)
            duties = dict(self.duties)
            for duty in duties.values():
                await duty.done.wait()
            if not keys:
                raise BadInput(f"the chain has not selected this operator for Task {task_id.hex()}")
            stored = await services.on_disk(services.journal.duty, *keys[-1])
        record = duties[keys[-1]].record if keys[-1] in duties else stored
        assert record
        return record

    async def _resume(self) -> None:
        for record in await self.services.on_disk(self.services.journal.unfinished):
            self._start(duty := Duty(self.services, record))
            duty.log("resumed", step=record.step)
        self._repeat("following the service key", self._rotation.follow, self._rotation.pause)

    def _start(self, duty: Duty) -> None:
        self.duties[duty.record.key] = duty
        self._background.start(self._serve(duty))

    async def _serve(self, duty: Duty) -> None:
        await serve(duty)
        self.fitness.remember(duty.record)
        del self.duties[duty.record.key]

    def _repeat(
        self,
        what: str,
        action: Callable[[], Awaitable[None]],
        pause: Callable[[], Awaitable[None]] = lambda: asyncio.sleep(_UPKEEP_SECONDS),
    ) -> None:
        """Each in a task of its own, so that one which keeps failing holds up no other."""

        async def forever() -> None:
            while True:
                longest_pause = max(1, self.services.clock.block_seconds)
                await persist(action, what, on=Exception, longest_pause=longest_pause)
                await pause()

        self._background.start(forever())

    async def _prune_pause(self) -> None:
        for _ in range(_PRUNE_BLOCKS):
            await self.services.clock.tick()

    async def _read_standing(self) -> None:
        await self._support.keep_fresh(await self.fitness.read_standing())

    async def _load_models(self) -> None:
        """Those that an unscored duty waits for go first, since loads share the disk and the device."""
        models, clock = self.services.models, self.services.clock
        unscored = [record.facts for record in self.fitness.at_risk if not record.signed_commit]
        urgent = {(facts.model_id, facts.profile_version) for facts in unscored if facts}
        loads = [models.load(key) for key in urgent]
        while any(not load.done() for load in loads) and self.fitness.at_risk:
            await clock.tick(*(load for load in loads if not load.done()))
        for key in models.configured:
            models.load(key)

    async def _listen(self) -> None:
        """The streams open last: what a node acknowledges while it cannot answer may never come again."""
        services = self.services
        while {"starting", "chain", "model", "history"} & self.fitness.obstacles().keys():
            await services.clock.tick()
        self._repeat("holding the streams", services.candidacy.run)
        async for announcement in services.candidacy.announcements():
            self._background.start(self.admission.consider(announcement))

    async def _discover(self) -> None:
        """Duties that the journal does not know: a direct assignment, or a lost journal's hand."""
        services = self.services
        listed = {task.task_id for task in await services.chain.active_tasks(services.identity.operator)}
        self._known &= listed
        for task_id in listed - self._known:
            if await self._adopt(task_id):
                self._known.add(task_id)
        self.fitness.unchecked.discard("duties")

    async def _adopt(self, task_id: bytes) -> list[DutyKey]:
        """Start on each round of this Task that selected us, unless it is under way or over."""
        services, keys = self.services, []
        task = await services.chain.task(task_id)
        for number in (1, 2):
            assignment = task.verifiers(number) if task else None
            if not assignment or services.identity.operator not in assignment.operators:
                continue
            keys.append(key := (task_id.hex(), number))
            record = await services.on_disk(services.journal.duty, *key)
            # A hand that was closed, and yet selected: the endpoints had shown no selection.
            if key not in self.duties and (not record or (record.outcome and not record.selected)):
                self._start(Duty(services, DutyRecord(*key, Step.ASSIGNED)))
        return keys

    async def _drain(self) -> bool:
        fitness, clock = self.fitness, self.services.clock
        fitness.draining = True
        event("draining", at_risk=len(fitness.at_risk))
        seen, give_up_at = None, 0.0
        while (records := fitness.at_risk) or self.admission.is_raising:
            height, last = self.services.chain.firm_height or clock.height, last_height(records)
            # The wait starts anew with every sign that a duty can still be saved.
            if seen is None or ((height, last) != seen and height <= last):
                seen = height, last
                give_up_at = time.monotonic() + patience(records, height, clock.block_seconds)
            if time.monotonic() > give_up_at:
                event("stopping with duties open", logging.ERROR, tasks=[r.task_id for r in records])
                return False
            await clock.tick()
        with suppress(TimeoutError):
            async with asyncio.timeout(_GRACE_SECONDS):
                for duty in list(self.duties.values()):
                    if duty.record.selected:
                        await duty.done.wait()
        return True
