"""The node: it finds its duties, serves each in a task of its own, and keeps itself fit for more."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from verifier.errors import BadInput, Unavailable
from verifier.node.admission import Admission, DutyKey
from verifier.node.duty.archive import prune
from verifier.node.duty.lifecycle import serve
from verifier.node.duty.state import Duty, Services
from verifier.node.journal.record import DutyRecord, Outcome, Step
from verifier.node.logs import event
from verifier.node.standing import Standing, read_standing
from verifier.node.waiting import Background, persist

_UPKEEP_SECONDS, _PRUNE_BLOCKS = 2, 50
_DRAIN_GRACE_SECONDS = 6  # for receipts and uploads, once nothing is at risk


class Node:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.duties: dict[DutyKey, Duty] = {}
        self.admission = Admission(services, self.duties, self._start)
        self._background = Background()
        self._serving: dict[DutyKey, asyncio.Task[None]] = {}
        self._known: set[bytes] = set()  # of the Tasks that the chain lists as ours
        self._confirmed_epoch = -1
        self._watch_gauges()

    async def run(self, stop: asyncio.Event) -> None:
        """After `stop`, no hand is raised, and this returns once no raised hand or duty is at risk."""
        services, clock = self.services, self.services.clock
        async with self._background as background:
            await self._resume()
            for key in services.models.configured:
                services.models.load(key)
            background.start(self._forever("finding duties", self._discover, clock.tick))
            background.start(self._forever("upkeep", self._upkeep, partial(asyncio.sleep, _UPKEEP_SECONDS)))
            background.start(self._forever("pruning", partial(prune, services), self._prune_pause))
            background.start(self._listen())
            await stop.wait()
            self.admission.draining = True
            event("draining", at_risk=len(self.admission.at_risk))
            while self.admission.at_risk or self.admission.is_raising:
                await clock.tick()
            if self._serving:
                await asyncio.wait(self._serving.values(), timeout=_DRAIN_GRACE_SECONDS)

    async def serve_one(self, task_id: bytes) -> DutyRecord:
        """The journal's other open duties are served too, since this process holds the only key to them."""
        async with self._background:
            await self._resume()
            keys = [key for key in self.duties if key[0] == task_id.hex()] or await self._adopt(task_id)
            if not keys:
                raise BadInput(f"the chain has not selected this operator for Task {task_id.hex()}")
            while self._serving:
                await asyncio.wait(self._serving.values())
            record = await self.services.on_disk(self.services.journal.duty, *keys[-1])
        assert record
        return record

    async def _resume(self) -> None:
        for record in await self.services.on_disk(self.services.journal.open_duties):
            self._start(duty := Duty(self.services, record))
            duty.log("resumed", step=record.step)

    def _start(self, duty: Duty) -> None:
        self.duties[duty.record.key] = duty
        self._serving[duty.record.key] = self._background.start(self._serve(duty))

    async def _serve(self, duty: Duty) -> None:
        """Whatever goes wrong, the duty is taken up again from what the journal holds."""
        services, key = self.services, duty.record.key

        async def attempt() -> None:
            stored = await services.on_disk(services.journal.duty, *key)
            duty.record = stored or duty.record
            if not duty.record.outcome:
                await serve(duty)

        on_failure = services.metrics.faults.labels("duty").inc
        await persist(attempt, "the duty", on=Exception, on_failure=on_failure, fields=duty.labels)
        services.metrics.duties.labels(duty.record.outcome).inc()
        if duty.record.outcome == Outcome.MISSED:
            self.admission.misses.add(key)
        if duty.record.outcome == Outcome.FOREIGN:
            self.admission.foreign_commit = duty.record.task_id
        del self.duties[key], self._serving[key]

    async def _forever(
        self, what: str, action: Callable[[], Awaitable[None]], pause: Callable[[], Awaitable[None]]
    ) -> None:
        while True:
            await persist(action, what, on=Exception, longest_pause=max(1, self.services.clock.block_seconds))
            await pause()

    async def _prune_pause(self) -> None:
        clock = self.services.clock
        due = clock.height + _PRUNE_BLOCKS
        while clock.height < due:
            await clock.tick()

    async def _listen(self) -> None:
        if candidacy := self.services.candidacy:
            async for announcement in candidacy.announcements():
                self._background.start(self.admission.consider(announcement))

    async def _discover(self) -> None:
        """Duties that the journal does not know: a direct assignment, or a lost journal's hand."""
        listed = {
            task.task_id for task in await self.services.chain.active_tasks(self.services.identity.operator)
        }
        self._known &= listed
        self._known |= listed & {duty.task_id for duty in self.duties.values()}
        for task_id in listed - self._known:
            if await self._adopt(task_id):
                self._known.add(task_id)
        self.admission.has_looked = True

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
            if key in self.duties or (record and record.outcome != Outcome.PASSED_OVER):
                continue
            if record:  # an endpoint had wrongly shown no selection
                reopened = {"step": Step.ASSIGNED, "outcome": None, "pruned": False}
                await services.on_disk(
                    services.journal.update, record, reopened, height=services.clock.height
                )
            else:
                await services.on_disk(
                    services.journal.add, record := DutyRecord(*key, Step.ASSIGNED), services.clock.height
                )
            self._start(Duty(services, replace(record, outcome=None)))
        return keys

    async def _upkeep(self) -> None:
        services, admission, clock = self.services, self.admission, self.services.clock
        admission.has_space = await admission.reserve_space()
        admission.foreign_commit = (await services.on_disk(services.journal.meta)).get("foreign_commit")
        # A miss stops counting only if its Task was final before the jail count was read.
        counted = set(admission.misses)
        retained = await services.on_disk(services.journal.retained, 0)
        unsettled = {record.key for record in retained if record.outcome == Outcome.MISSED}
        standing = await read_standing(services.settings, services.chain, services.identity, services.sender)
        admission.standing, admission.misses = standing, (admission.misses - counted) | unsettled
        await services.on_disk(
            services.journal.set_meta,
            height=clock.height,
            block_time=clock.block.time.isoformat(),
            block_seconds=clock.block_seconds,
            seen_at=clock.seen_at,
        )
        await self._keep_support_fresh(standing)

    async def _keep_support_fresh(self, standing: Standing) -> None:
        services, due = self.services, standing.due_for_confirmation()
        if standing.epoch == self._confirmed_epoch:
            return
        renewable = [
            model for model in due if (support := standing.support[model]) and support.support_active
        ]
        if renewable and not await services.chain.has_confirmed_support(
            services.identity.operator, standing.epoch
        ):
            try:
                await services.sender.confirm_support(services.identity, renewable)
                event("confirming support", models=len(renewable), epoch=standing.epoch)
            except Unavailable as error:
                event("support was not confirmed", logging.WARNING, error=str(error))
            return  # the next pass sees whether it landed
        self._confirmed_epoch = standing.epoch
        for model_id in standing.support:
            left = standing.epochs_left(model_id)
            if not left or (model_id in due and model_id not in renewable):
                advice = "only a completed duty renews it; once it lapses, run `verifier operator declare`"
                event(
                    "support is running out",
                    logging.WARNING,
                    model_id=model_id.hex(),
                    epochs=left,
                    fix=advice,
                )

    def _watch_gauges(self) -> None:
        services, admission = self.services, self.admission

        def rate() -> float:
            engines = filter(None, map(services.models.engine, services.models.configured))
            return sum(engine.tokens_per_second for engine in engines)

        def unscored() -> list[DutyRecord]:
            return [record for record in admission.at_risk if record.step == Step.SELECTED]

        for name, meaning, read in (
            ("height", "The latest block seen.", lambda: services.clock.height),
            ("block_seconds", "The measured time between blocks.", lambda: services.clock.block_seconds),
            ("ready", "1 if nothing keeps the node from a new duty.", lambda: not admission.obstacles()),
            ("at_risk", "Raised hands, and duties not yet revealed.", lambda: len(admission.at_risk)),
            ("queue_duties", "Duties that are not yet scored.", lambda: len(unscored())),
            ("queue_tokens", "Their tokens.", lambda: sum(record.tokens for record in unscored())),
            ("tokens_per_second", "The engines' measured rate.", rate),
            (
                "jail_count",
                "The chain's count.",
                lambda: admission.standing.jail_count if admission.standing else 0,
            ),
            (
                "fee_balance",
                "The service account's.",
                lambda: admission.standing.balance if admission.standing else 0,
            ),
        ):
            services.metrics.watch(name, meaning, read)
