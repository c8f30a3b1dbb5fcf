"""The commit phase: to a commit that is on chain, or to a report that the data is unavailable."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable
from contextlib import suppress

from verifier.errors import Unavailable
from verifier.network.chain.views import CommitState, Report
from verifier.node.duty.delivery import Delivery, as_landed
from verifier.node.duty.peers import CommitPhase, every_builder
from verifier.node.duty.scoring import Scoring
from verifier.node.duty.state import Duty
from verifier.node.journal.record import Fault, Outcome, Step
from verifier.node.journal.store import DISK_ERRORS, WORKER_VALUES
from verifier.node.policy import (
    Action,
    Data,
    Situation,
    Time,
    decide,
    decision_height,
    last_call_height,
    rescue_height,
)
from verifier.node.waiting import Background
from verifier.protocol.messages import VerifyCommit, builder_bitmap, result_commitment
from verifier.protocol.values import verifier_value_root

_READ_SECONDS = 2
_TRIAL_SECONDS = 30  # that a Builder which is still sending gets before we name it, however late we came


class ForeignCommit(Exception):
    """Another process holds our key, or this journal is not the one that served the duty."""


class _Deliberation:
    """Watches the data and the peers, and reports on the way, until it is right to commit."""

    def __init__(self, scoring: Scoring, background: Background, has_stored_worker_values: bool) -> None:
        self._scoring, self._duty, self._evidence = scoring, scoring.duty, scoring.evidence
        self._background = background
        self._phase = CommitPhase(scoring.duty)
        self._has_stored_worker_values = has_stored_worker_values
        self._has_read = False
        self._began_at = time.monotonic()
        self._served: dict[str, bool] = {}  # by Builder, from the survey
        self._survey: asyncio.Task[None] | None = None
        self._sending: asyncio.Task[None] | None = None

    async def should_commit(self) -> bool:
        duty, now = self._duty, self._situation()
        may_act = now.can_commit or now.report or now.data == Data.INVALID or now.time > Time.EARLY
        if may_act or not self._has_read:
            await self._read_the_chain()
            now = self._situation()
        peers = self._phase.peers
        if now.data == Data.SOUND and peers.rule_out_a_commit and not now.report and not self._survey:
            self._survey = self._background.start(self._evidence.survey(self._note_served))
        action = decide(now, peers)
        if action in (Action.REPORT, Action.REPORT_THE_FAILED):
            await self._store_report(action)
        is_sending = self._sending and not self._sending.done()
        if (
            duty.record.report
            and not duty.record.report_height
            and not is_sending
            and action != Action.COMMIT
        ):
            self._sending = self._background.start(self._send_report())
        return action == Action.COMMIT

    def _note_served(self, builder: str, served: bool) -> None:
        self._served[builder] = served
        self._duty.changed.fire()

    async def _read_the_chain(self) -> None:
        """A slow endpoint must not use up the window, so we go by what was last seen."""
        duty = self._duty
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(
                max(_READ_SECONDS, duty.services.clock.seconds_until(duty.deadline) / 8)
            ):
                await self._phase.read()
            self._has_read = True
        if commit := self._phase.commits.get(duty.operator):
            await note_commit(duty, commit)
        await note_report(duty, self._phase.reports.values())

    def _time(self) -> Time:
        duty, clock = self._duty, self._duty.services.clock
        window = duty.record.selected_height or 0, duty.deadline, clock.block_seconds
        if clock.height >= last_call_height(*window):
            return Time.LAST_CALL
        return Time.DECISION if clock.height >= decision_height(*window) else Time.EARLY

    def _data(self) -> Data:
        scoring, evidence = self._scoring, self._evidence
        if scoring.unscorable or scoring.not_the_decode:
            return Data.INVALID
        is_scorable = scoring.values is not None or (evidence.output and evidence.tokens)
        if is_scorable and (evidence.values is not None or self._has_stored_worker_values):
            return Data.SOUND
        has_failed = evidence.problems.keys() - {"input"} or self._duty.record.values_refusal
        if not has_failed and self._is_on_trial():
            return Data.AWAITED
        return Data.WITHOUT_VALUES if is_scorable else Data.LACKING

    def _is_on_trial(self) -> bool:
        """In seconds, since the height leaps after an outage."""
        duty = self._duty
        window = (duty.deadline - (duty.record.selected_height or 0)) * duty.services.clock.block_seconds
        return time.monotonic() - self._began_at < min(_TRIAL_SECONDS, window / 3)

    def _failed(self) -> list[int]:
        """Places of the Builders that did not serve us. One that is still silent is among them."""
        return [place for place, name in enumerate(self._duty.record.builders) if not self._served.get(name)]

    def _situation(self) -> Situation:
        record, now = self._duty.record, self._time()
        is_surveyed = self._survey and (
            len(self._served) == len(record.builders)
            or (now == Time.LAST_CALL and any(self._served.values()))
        )
        kind = Action.REPORT if record.report == every_builder(self._duty) else Action.REPORT_THE_FAILED
        return Situation(
            self._data(),
            now,
            can_commit=self._scoring.values is not None,
            report=kind if record.report else None,
            report_landed=record.report_height is not None,
            builders_failed=bool(self._failed()) if is_surveyed else None,
        )

    async def _store_report(self, action: Action) -> None:
        duty, scoring, count = self._duty, self._scoring, len(self._duty.record.builders)
        if action == Action.REPORT_THE_FAILED:
            failed = self._failed()
            cause = f"our peers have reported, and {len(failed)} of {count} Builders did not serve us"
            return await duty.reach(Step.REPORTED, cause, report=builder_bitmap(failed, count))
        lacking = "; ".join(
            f"{name}: {why}" for name, why in self._evidence.problems.items() if name != "input"
        )
        cause = scoring.unscorable or scoring.not_the_decode or lacking or "no Builder answered in time"
        return await duty.reach(Step.REPORTED, cause, report=every_builder(duty))

    async def _send_report(self) -> None:
        duty, scoring = self._duty, self._scoring
        is_invalid = bool(scoring.unscorable or scoring.not_the_decode or self._evidence.invalid - {"input"})
        assert duty.record.report
        if duty.services.clock.is_past(duty.deadline):
            return
        try:
            await duty.services.sender.report(
                duty.task_id, duty.verify_round, duty.record.report, duty.deadline, invalid=is_invalid
            )
        except Unavailable as error:
            duty.log("the report was not sent", logging.WARNING, error=str(error))


async def commit_or_report(duty: Duty, scoring: Scoring) -> None:
    """Returns when a commit is stored. A duty that stays with its report waits here for the round to end."""
    if duty.record.signed_commit:
        return
    async with Background() as background:
        if is_kept := await scoring.restore():
            scoring.evidence.gather()
        else:
            background.start(duty.retry(lambda: scoring.run(duty.deadline), "scoring", "engine"))
        deliberation = _Deliberation(scoring, background, is_kept and bool(await duty.blob(WORKER_VALUES)))
        while True:
            changed = duty.changed.next
            if await deliberation.should_commit():
                await _store_commit(scoring)
                return
            if scoring.values is not None and not is_kept:  # the wait may outlast this process
                blobs, findings = await scoring.packed()
                await duty.save(blobs, **findings)
                is_kept = True
            await duty.services.clock.tick(changed)


async def _store_commit(scoring: Scoring) -> None:
    duty, scope = scoring.duty, scoring.duty.facts.verifier_scope(scoring.duty.operator)
    assert scoring.values is not None
    root = await asyncio.to_thread(verifier_value_root, scope, scoring.values)
    blobs, findings = await scoring.packed()
    salt, identity = secrets.token_bytes(32), duty.services.identity
    commit = VerifyCommit(
        chain_id=identity.chain_id,
        task_id=duty.task_id,
        verify_round=duty.verify_round,
        verifier_operator_address=duty.operator,
        service_authorization_nonce=identity.nonce,
        commit_hash=result_commitment(scope, root, salt),
        expiry_height=duty.deadline,
    )
    await duty.reach(
        Step.SCORED,
        "every position is missing" if scoring.unscorable else "",
        blobs,
        salt=salt,
        value_root=root,
        signed_commit=commit.signed_with(identity.key),
        commit_public_key=identity.key.public_key,
        uncompared=f"the Task cannot be scored ({scoring.unscorable})" if scoring.unscorable else None,
        **findings,
    )


async def land_commit(duty: Duty) -> None:
    services, commit, clock = duty.services, duty.record.signed_commit, duty.services.clock
    assert commit
    if duty.record.commit_height:
        return
    # A commit whose salt dies with the process cannot be revealed, so a failing disk gets a few blocks.
    give_up_at = rescue_height(clock.height, commit.expiry_height)
    while not duty.is_stored and clock.height < give_up_at:
        await clock.tick(duty.changed.next)
    delivery = Delivery(
        duty,
        "commit",
        commit,
        by_builder=lambda builder, signed: builder.submit_commit(signed),
        by_transaction=lambda signed: services.sender.commit(signed),
    )
    await note_commit(duty, await delivery.land(services.chain.commit))


async def note_report(duty: Duty, reports: Iterable[Report]) -> None:
    for report in reports:
        if report.verifier_operator_address == duty.operator and not duty.record.report_height:
            await duty.save(report=report.unavailable_task_builder_bitmap, report_height=report.report_height)


async def note_commit(duty: Duty, landed: CommitState) -> None:
    """The chain has a commit in our name. If it is not this journal's, the duty closes here."""
    services, commit = duty.services, duty.record.signed_commit
    if not commit or commit.commit_hash != landed.commit_hash:
        await _close_as_foreign(duty, landed)
        raise ForeignCommit
    services.metrics.blocks_left.labels("commit").observe(commit.expiry_height - landed.commit_height)
    commit, key = as_landed(duty, commit, duty.record.commit_public_key, landed.commit_signing_digest)
    await duty.reach(
        Step.COMMITTED,
        f"in block {landed.commit_height}",
        commit_height=landed.commit_height,
        signed_commit=commit,
        commit_public_key=key,
    )
    services.candidacy.notify_result(duty.facts, commit.expiry_height)


async def _close_as_foreign(duty: Duty, landed: CommitState) -> None:
    """We cannot open it, so it counts as a fault unless the chain shows a reveal."""
    services, why = duty.services, "the chain holds a commit that this journal did not make"
    services.troubles.report("foreign_commit", f"for Task {duty.record.task_id}, {why}")
    with suppress(*DISK_ERRORS):
        await services.on_disk(services.journal.set_meta, foreign_commit=duty.record.task_id)
    await duty.close(Outcome.FOREIGN, why, fault=Fault.NO_REVEAL, commit_height=landed.commit_height)
