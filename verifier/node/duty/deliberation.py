"""From selection to a stored commit, or to a report: what `policy.decide` needs, and what it says."""

import asyncio
import logging
import time
from contextlib import suppress

from verifier.errors import Unavailable
from verifier.node.duty.commit import note_commit, note_report, store_commit
from verifier.node.duty.peers import CommitPhase, every_builder
from verifier.node.duty.scoring import Scoring
from verifier.node.duty.state import Duty
from verifier.node.journal.record import Step
from verifier.node.journal.store import WORKER_VALUES
from verifier.node.policy import Action, Data, Situation, Time, decide, time_at
from verifier.node.waiting import Background
from verifier.protocol.messages import builder_bitmap

_READ_SECONDS = 2
_TRIAL_SECONDS = 30  # that a Builder which is still sending gets before we name it, however late we came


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
        if (
            now.can_commit
            or now.report
            or now.is_report_due
            or now.time >= Time.DECISION
            or not self._has_read
        ):
            await self._read_the_chain()
            now = self._situation()
        peers = self._phase.peers
        if now.data == Data.SOUND and peers.rule_out_a_commit and not now.report and not self._survey:
            self._survey = self._background.start(self._evidence.survey(self._note_served))
        action = decide(now, peers)
        if action in (Action.REPORT, Action.REPORT_THE_FAILED):
            await self._store_report(action)
        is_unsent = action != Action.COMMIT and duty.record.report and not duty.record.report_height
        if is_unsent and (not self._sending or self._sending.done()):
            self._sending = self._background.start(self._send_report())
        return action == Action.COMMIT

    def _note_served(self, builder: str, served: bool) -> None:
        self._served[builder] = served
        self._duty.changed.fire()

    async def _read_the_chain(self) -> None:
        """A slow endpoint must not use up the window, so we go by what was last seen."""
        duty = self._duty
        patience = max(_READ_SECONDS, duty.services.clock.seconds_until(duty.deadline) / 8)
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(patience):
                await self._phase.read()
            self._has_read = True
        if commit := self._phase.commits.get(duty.operator):
            await note_commit(duty, commit)
        await note_report(duty, self._phase.reports.values())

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
        """Places of the Builders that did not serve us. One that is still silent is among them.

        We hold sound data, so some Builder did serve us. If we cannot tell which, we name none.
        """
        builders = self._duty.record.builders
        failed = [place for place, name in enumerate(builders) if not self._served.get(name)]
        return failed if len(failed) < len(builders) else []

    def _situation(self) -> Situation:
        record, clock = self._duty.record, self._duty.services.clock
        now = time_at(clock.height, record.selected_height or 0, self._duty.deadline, clock.block_seconds)
        is_overdue = now == Time.LAST_CALL and any(self._served.values())
        is_surveyed = is_overdue or len(self._served) == len(record.builders)
        kind = Action.REPORT if record.report == every_builder(self._duty) else Action.REPORT_THE_FAILED
        return Situation(
            self._data(),
            now,
            can_commit=self._scoring.values is not None,
            report=kind if record.report else None,
            report_landed=record.report_height is not None,
            builders_failed=bool(self._failed()) if is_surveyed else None,
            is_refused=self._evidence.is_refused,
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
                await store_commit(scoring)
                return
            if scoring.values is not None and not is_kept:  # the wait may outlast this process
                blobs, findings = await scoring.packed()
                await duty.save(blobs, **findings)
                is_kept = True
            await duty.services.clock.tick(changed)
