"""Raising a hand. Not raising one is free, and a missed duty is a third of a ban."""

import asyncio
import logging
from collections.abc import Callable

from verifier.errors import InvalidEvidence, Unavailable
from verifier.network.builders.candidacy import Announcement
from verifier.network.chain.views import Window
from verifier.network.errors import NotYet
from verifier.node.duty.state import Duty, Services
from verifier.node.journal.record import DutyRecord, Step
from verifier.node.journal.reserve import bytes_for_duty
from verifier.node.logs import event
from verifier.node.policy import has_time, seconds_needed
from verifier.node.standing import Standing
from verifier.protocol.facts import TaskFacts
from verifier.protocol.messages import Handraise, Member
from verifier.task.checks import check_facts

DutyKey = tuple[str, int]
_MAX_WAITING = 1024
_MAX_QUERIES = 4  # at a time, so that a flood of announcements cannot crowd out an open duty's own


class _Declined(Exception):
    """Its arguments are a short label for the metrics, and the reason in words."""


class Admission:
    def __init__(
        self, services: Services, duties: dict[DutyKey, Duty], start: Callable[[Duty], None]
    ) -> None:
        self.standing: Standing | None = None
        self.misses: set[DutyKey] = set()  # that the chain's jail count may not show yet
        self.foreign_commit: str | None = None
        self.draining = False
        self.has_space = False
        self.has_looked = False  # for duties on chain that the journal lacks
        self._services, self._duties, self._start = services, duties, start
        self._considering: set[DutyKey] = set()
        self._turn = asyncio.Lock()
        self._queries = asyncio.Semaphore(_MAX_QUERIES)

    @property
    def at_risk(self) -> list[DutyRecord]:
        return [duty.record for duty in self._duties.values() if duty.record.at_risk]

    @property
    def is_raising(self) -> bool:
        return self._turn.locked()

    def obstacles(self) -> dict[str, str]:
        """What keeps the node from any new duty, by label. Being busy is not among them."""
        services, standing = self._services, self.standing
        cold = [key for key in services.models.configured if not services.models.engine(key)]
        found = {
            "draining": self.draining and "the node is stopping",
            "foreign_commit": self.foreign_commit
            and f"Task {self.foreign_commit} has a commit of ours that this journal did not make",
            "chain": services.clock.problem,
            "bus": services.candidacy and not services.candidacy.connected and "the bus is not connected",
            "model": len(cold) == len(services.models.configured) and "no model is warm",
            "disk": not self.has_space and "the disk is too full",
            "starting": not (standing and self.has_looked) and "the chain has not been read yet",
        }
        if standing:
            strikes = standing.jail_count + len(self.misses)
            found |= {
                "key": not standing.key_is_current and "the service key was rotated or revoked",
                "fees": standing.balance < standing.fees_for(1)
                and "the service account cannot pay for a rescue",
                "jail": strikes >= services.settings.duties.max_at_risk
                and f"{strikes} jailings leave no room under duties.max_at_risk",
            }
        return {label: reason for label, reason in found.items() if isinstance(reason, str)}

    async def reserve_space(self, more: int = 0) -> bool:
        services = self._services
        needed = more + sum(record.reserved_bytes for record in self.at_risk)
        least_free = services.settings.duties.min_free_disk_bytes
        return await services.on_disk(services.journal.hold_space, needed, least_free)

    async def consider(self, announcement: Announcement) -> None:
        key = announcement.task_id.hex(), announcement.verify_round
        if key in self._duties or key in self._considering or len(self._considering) >= _MAX_WAITING:
            return
        self._considering.add(key)
        try:
            await self._raise_hand(announcement, key)
            label = "raised"
        except (_Declined, Unavailable, InvalidEvidence) as error:
            label, reason = error.args if isinstance(error, _Declined) else ("unusable", str(error))
            level = logging.DEBUG if label in ("profile", "window", "seen") else logging.INFO
            event("no hand raised", level, task_id=key[0], round=key[1], reason=reason)
        finally:
            self._considering.discard(key)
        self._services.metrics.hands.labels(label).inc()

    async def _raise_hand(self, announcement: Announcement, key: DutyKey) -> None:
        services = self._services
        if (announcement.model_id, announcement.profile_version) not in services.models.configured:
            raise _Declined("profile", "we do not serve its Profile")
        if announcement.verify_round != 1 and not services.settings.duties.raise_for_round_two:
            raise _Declined("round", "it is a challenge round")
        if await services.on_disk(services.journal.duty, *key):
            raise _Declined("seen", "we have answered it already")
        window = await self._drawn_window(announcement)
        if not (seat := window.seat(services.identity.operator)):
            raise _Declined("window", "we are not in its window")
        facts = await services.chain.task_facts(announcement.task_id, announcement.verify_round)
        profile = (await services.models.verifier(self._served(facts))).model.profile
        check_facts(facts, profile)
        identity = services.identity
        handraise = Handraise(
            **{
                name: getattr(facts, name)
                for name in Handraise.model_fields.keys() & TaskFacts.model_fields.keys()
            },
            member=Member(candidate_pool_snapshot_id=window.candidate_pool_snapshot_id, **dict(seat)),
            service_authorization_nonce=identity.nonce,
            expiry_height=window.handraise_close_height,
        ).signed_with(identity.key)
        record = DutyRecord(
            *key,
            Step.RAISED,
            worker=facts.worker_address,
            tokens=facts.token_count,
            reserved_bytes=bytes_for_duty(facts.generated_token_count, profile.required_top_k),
            assignment_deadline=window.assignment_deadline_height,
            handraise=handraise.model_dump_json(),
        )
        async with self._turn:  # so that two Tasks cannot both take the last place
            self._require_room(facts, window)
            if not await self.reserve_space(record.reserved_bytes):
                raise _Declined("disk", "there is no disk space for it")
            await services.on_disk(services.journal.add, record, services.clock.height)
            duty = Duty(services, record, announcement.builder)
            duty.log(Step.RAISED)
            self._start(duty)

    def _served(self, facts: TaskFacts) -> tuple[bytes, int]:
        """The announcement was only a hint."""
        key = facts.model_id, facts.profile_version
        if key not in self._services.models.configured:
            raise _Declined("profile", "we do not serve its Profile")
        return key

    async def _drawn_window(self, announcement: Announcement) -> Window:
        """An announcement can come before the window is drawn, or before our endpoint has the Task."""
        services = self._services
        unknown_until = services.clock.height + 5
        while True:
            try:
                async with self._queries:
                    window = await services.chain.window(announcement.task_id, announcement.verify_round)
                if window:
                    return window
                if services.clock.height > unknown_until:
                    raise _Declined("window", "the chain does not know it")
            except NotYet:
                if services.clock.height > unknown_until + 1000:
                    raise
            await services.clock.tick()

    def _require_room(self, facts: TaskFacts, window: Window) -> None:
        services, standing, clock = self._services, self.standing, self._services.clock
        for obstacle in self.obstacles().items():
            raise _Declined(*obstacle)
        assert standing
        key, busy = self._served(facts), self.at_risk
        if not (engine := services.models.engine(key)):
            raise _Declined("model", "its model is not warm")
        exposure = len(busy) + len(self.misses) + standing.jail_count
        windows = {1: standing.task.commit_window_blocks, 2: standing.task.challenge_commit_window_blocks}
        # One Task runs on one replica, while those ahead of it are shared among all.
        replicas = max(1, len(engine.replicas))
        queued = sum(record.tokens for record in busy if not record.signed_commit) // replicas
        size = facts.output_size_bytes + sum(
            item.encoded_size_bytes for item in facts.required_evidence_commitments
        )
        needed = seconds_needed(facts.token_count, queued, engine.tokens_per_second / replicas, size)
        for label, holds, reason in (
            (
                "cap",
                exposure < services.settings.duties.max_at_risk,
                f"{exposure} duties and jailings are at stake",
            ),
            ("late", clock.height < window.builder_proposal_close_height, "its window has closed"),
            ("profile", standing.is_open(key), "its Profile is frozen or delisted"),
            (
                "context",
                facts.token_count <= engine.info.context_length,
                "it is longer than the model's context",
            ),
            (
                "fees",
                standing.balance >= standing.fees_for(len(busy) + 1),
                "we could not pay to rescue one more",
            ),
            (
                "time",
                has_time(needed, windows[facts.verify_round], clock.block_seconds),
                f"it needs {needed:.1f} s",
            ),
        ):
            if not holds:
                raise _Declined(label, reason)
