"""Raising a hand. Not raising one is free, and a missed duty is a third of a ban."""

import asyncio
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from verifier.errors import VerifierError
from verifier.network.builders.candidacy import Announcement
from verifier.network.chain.views import ActiveTask, TaskParams, Window
from verifier.network.errors import NotYet
from verifier.node.duty.state import Duty
from verifier.node.fitness.capacity import has_time, seconds_needed
from verifier.node.fitness.obstacles import Fitness
from verifier.node.journal.record import DutyKey, DutyRecord, Step
from verifier.node.journal.store import DISK_ERRORS
from verifier.node.logs import event
from verifier.node.models import Key
from verifier.node.services import Services
from verifier.node.standing import LAG_BLOCKS, Standing
from verifier.protocol.facts import TaskFacts
from verifier.protocol.messages import Handraise, Member
from verifier.task.checks import check_facts

_MAX_WAITING = 1024
_MAX_QUERIES = 4  # at a time, so that a flood of announcements cannot crowd out an open duty's own
_UNKNOWN_BLOCKS, _UNDRAWN_BLOCKS = 10, 1000  # to wait for a Task that the chain lacks, and for its window
_ROUTINE = "profile", "window", "seen"  # answers that are not worth a line in the log


class _Declined(Exception):
    """Its arguments are a short label for the metrics, and the reason in words."""


def _require(holds: object, label: str, reason: object) -> None:
    if not holds:
        raise _Declined(label, str(reason))


@dataclass(frozen=True)
class _Offer:
    """An announced Task, as the chain states it."""

    facts: TaskFacts
    window: Window
    task: ActiveTask
    params: TaskParams  # as the Task froze them

    @property
    def model(self) -> Key:
        return self.facts.model_id, self.facts.profile_version

    def liability(self, standing: Standing) -> int:
        return standing.hub.liability(self.task.core.order_value, standing.bond_in_effect)


class Admission:
    def __init__(
        self,
        services: Services,
        fitness: Fitness,
        duties: Mapping[DutyKey, Duty],
        start: Callable[[Duty], None],
    ) -> None:
        self._services, self._fitness, self._duties, self._start = services, fitness, duties, start
        self._considering: set[Announcement] = set()
        self._turn = asyncio.Lock()
        self._queries = asyncio.Semaphore(_MAX_QUERIES)

    @property
    def is_raising(self) -> bool:
        return self._turn.locked()

    async def consider(self, announcement: Announcement) -> None:
        key = announcement.task_id.hex(), announcement.verify_round
        content = replace(announcement, builder="")  # one Builder's wrong word must not hide another's
        if key in self._duties or content in self._considering or len(self._considering) >= _MAX_WAITING:
            return
        self._considering.add(content)
        try:
            await self._raise_hand(await self._offer(announcement, key), announcement.builder)
            label = "raised"
        except (_Declined, VerifierError, *DISK_ERRORS) as error:
            label, reason = error.args if isinstance(error, _Declined) else ("unusable", str(error))
            level = logging.DEBUG if label in _ROUTINE else logging.INFO
            event("no hand raised", level, task_id=key[0], round=key[1], reason=reason)
        finally:
            self._considering.discard(content)
        self._services.metrics.hands.labels(label).inc()

    async def _offer(self, hint: Announcement, key: DutyKey) -> _Offer:
        services, chain = self._services, self._services.chain
        is_served = (hint.model_id, hint.profile_version) in services.models.configured
        _require(is_served, "profile", "we do not serve its Profile")
        is_wanted = hint.verify_round == 1 or services.settings.duties.raise_for_round_two
        _require(is_wanted, "round", "it is a challenge round")
        _require(not await services.on_disk(services.journal.duty, *key), "seen", "we have answered it")
        window = await self._drawn_window(hint)
        _require(window.seat(services.identity.operator), "window", "we are not in its window")
        async with self._queries:
            facts = await chain.task_facts(hint.task_id, hint.verify_round)
            task, params = await chain.task(hint.task_id), await chain.task_params(hint.task_id)
        if not task or not task.active:
            raise _Declined("window", "the chain does not know it")
        names = "model_id", "profile_version", "task_hash", "infer_receipt_hash", "output_hash"
        _require(
            all(getattr(hint, name) == getattr(facts, name) for name in names)
            and (hint.worker, window.infer_receipt_hash) == (facts.worker_address, facts.infer_receipt_hash),
            "mismatch",
            f"the chain does not bear out what {hint.builder} announced",
        )
        _require(facts.input_token_count is not None, "unusable", "its evidence has sizes that fit no prompt")
        return _Offer(facts, window, task.active, params)

    async def _drawn_window(self, hint: Announcement) -> Window:
        """An announcement can come before the window is drawn, or before our endpoint has the Task."""
        for blocks in range(_UNDRAWN_BLOCKS):
            try:
                async with self._queries:
                    window = await self._services.chain.window(hint.task_id, hint.verify_round)
                if window:
                    return window
                _require(blocks < _UNKNOWN_BLOCKS, "window", "the chain does not know it")
            except NotYet:
                pass
            await self._services.clock.tick()
        raise _Declined("window", "its window was never drawn")

    async def _raise_hand(self, offer: _Offer, announcer: str) -> None:
        services, facts = self._services, offer.facts
        async with self._turn:  # so that two Tasks cannot both take the last place
            _require((facts.task_id.hex(), facts.verify_round) not in self._duties, "seen", "it is ours")
            for obstacle in self._fitness.obstacles().items():
                raise _Declined(*obstacle)
            standing = self._fitness.standing
            assert standing
            self._require_eligible(offer, standing)
            self._require_room(standing)
            self._require_capacity(offer)
            profile = await services.models.profile(offer.model)
            check_facts(facts, profile)
            record = DutyRecord.raised(
                self._handraise(offer), facts, offer.window, profile.required_top_k, offer.liability(standing)
            )
            _require(await self._fitness.reserve_space(record.reserved_bytes), "disk", "it has no disk space")
            await services.on_disk(services.journal.put, record, services.clock.height)
            duty = Duty(services, record, announcer)
            duty.log(Step.RAISED)
            self._start(duty)

    def _require_eligible(self, offer: _Offer, standing: Standing) -> None:
        """The chain draws nobody if one of those drawn is no longer eligible, which fails the Task."""
        window, assignment = offer.window, offer.task.assignment
        is_open = self._services.clock.height < window.builder_proposal_close_height
        _require(is_open, "late", "its window has closed")
        problem = standing.profile_problem(offer.model)
        _require(not problem, "closed", problem)
        blocks = standing.support_blocks_left(offer.facts.model_id)
        is_fresh = blocks and standing.height + blocks > window.selection_randomness_height
        _require(is_fresh, "support", "its model's support will have lapsed by the draw")
        lack = standing.bond_problem(assignment.min_stake_snapshot if assignment else None)
        _require(not lack, "bond", lack)
        # A hand reserves nothing on chain, and a selection may be newer than the standing.
        promised = sum(
            record.liability
            for record in self._fitness.at_risk
            if record.step == Step.RAISED or (record.selected_height or 0) > standing.height - LAG_BLOCKS
        )
        free, liability = standing.free_bond - promised, offer.liability(standing)
        _require(free >= liability, "bond", f"it would reserve {standing.amount(liability)} of {free:,} free")

    def _require_room(self, standing: Standing) -> None:
        exposure = self._fitness.exposure
        assert exposure
        _require(exposure.total < exposure.cap, "cap", f"{exposure.total} duties and jailings are at stake")
        can_pay = standing.balance >= standing.fees_for(exposure.open + 1)
        _require(can_pay, "fees", "we could not pay to rescue one more")

    def _require_capacity(self, offer: _Offer) -> None:
        services, facts = self._services, offer.facts
        if not (engine := services.models.engine(offer.model)):
            raise _Declined("model", "its model is not warm")
        tokens, info = facts.token_count, engine.info
        _require(tokens <= info.context_length, "context", "it is longer than the model's context")
        _require(
            tokens <= info.longest_task, "memory", f"it has {tokens:,} tokens; {info.longest_task:,} fit"
        )
        # One Task runs on one replica, while those ahead of it are shared among all.
        replicas = max(1, len(engine.replicas))
        queued = sum(record.tokens for record in self._fitness.at_risk if not record.signed_commit)
        evidence = (item.encoded_size_bytes for item in facts.required_evidence_commitments)
        size = facts.output_size_bytes + sum(evidence)
        needed = seconds_needed(tokens, queued // replicas, engine.tokens_per_second / replicas, size)
        params = offer.params
        window = (
            params.commit_window_blocks if facts.verify_round == 1 else params.challenge_commit_window_blocks
        )
        _require(has_time(needed, window, services.clock.block_seconds), "time", f"it needs {needed:.1f} s")

    def _handraise(self, offer: _Offer) -> Handraise:
        identity, window = self._services.identity, offer.window
        seat = window.seat(identity.operator)
        assert seat
        shared = Handraise.model_fields.keys() & TaskFacts.model_fields.keys()
        return Handraise(
            **{name: getattr(offer.facts, name) for name in shared},
            member=Member(candidate_pool_snapshot_id=window.candidate_pool_snapshot_id, **dict(seat)),
            service_authorization_nonce=identity.nonce,
            expiry_height=window.handraise_close_height,
        ).signed_with(identity.key)
