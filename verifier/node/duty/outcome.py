"""How a round ended for us, and what its Task paid or cost when it settled.

Only something that the chain shows ends a duty. A fault rests on a row that is absent, so it is looked into
again until the Task settles.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass

from verifier.errors import Unavailable
from verifier.network.chain.views import Task, VerificationRound
from verifier.node.duty.commit import ForeignCommit, note_commit, note_report
from verifier.node.duty.reveal import note_reveal
from verifier.node.duty.state import Duty
from verifier.node.journal.record import DutyRecord, Fault, Outcome, Step

_UNAVAILABLE = "VERIFY_UNAVAILABLE"
_LOOKS = 4  # a block apart, for a row that should be there
_LONGEST_PAUSE_BLOCKS = 50


@dataclass(frozen=True)
class Ending:
    verdict: str | None = None  # None if the round goes on without us, or the chain no longer says
    challenge_deadline: int | None = None
    is_cleaned_up: bool = False  # its rows are gone, so their absence says nothing


async def await_ending(duty: Duty) -> Ending:
    """A round can hardly close before our reveal or a deadline, so until then we look seldom."""

    def is_near() -> object:
        return duty.record.outcome or duty.record.reveal_height or duty.services.clock.height >= duty.deadline

    while not duty.record.outcome:
        if ending := await _read_ending(duty):
            return ending
        await duty.pause(_LONGEST_PAUSE_BLOCKS, unless=is_near)
    return Ending()


async def _read_ending(duty: Duty) -> Ending | None:
    state = await duty.ask_row(duty.services.chain.verification_round)
    may_be_left_out = not duty.record.signed_commit and duty.services.clock.height > duty.deadline
    if state and not state.closed_height and not may_be_left_out:
        return None
    task = await duty.task()
    if state and state.closed_height:
        summary = task.active and task.active.round_summary
        return Ending(_verdict(state, task), summary.challenge_close_height if summary else None)
    if task.terminal or duty.is_forgotten:
        return Ending(task.terminal.verdict or None if task.terminal else None, is_cleaned_up=True)
    assignment = task.verifiers(duty.verify_round)
    return Ending() if may_be_left_out and assignment and assignment.reveal_deadline_height else None


def _verdict(state: VerificationRound, task: Task) -> str:
    """Round 2 may have only an outcome. Unresolved with no reveal phase means that a report was confirmed."""
    assignment = task.verifiers(state.verify_round)
    if state.round_outcome == "UNRESOLVED" and assignment and not assignment.reveal_deadline_height:
        return _UNAVAILABLE
    return state.verdict or "UNRESOLVED"


async def catch_up(duty: Duty, ending: Ending) -> None:
    """Look for messages of ours that landed unseen: in the last block, or while the node was down."""
    for looks_left in reversed(range(0 if ending.is_cleaned_up else _LOOKS)):
        await _look_for_our_rows(duty)
        record = duty.record
        if not (looks_left and conduct(record, ending)[1] and (record.signed_commit or record.report)):
            return
        await duty.services.clock.tick()


async def _look_for_our_rows(duty: Duty) -> None:
    chain = duty.services.chain
    if not duty.record.commit_height and (commit := await duty.ask_row(chain.commit, duty.operator)):
        with suppress(ForeignCommit):
            await note_commit(duty, commit)
    if not duty.record.commit_height and not duty.record.report_height:
        await note_report(duty, await duty.ask_row(chain.reports) or ())
    may_have_revealed = duty.record.commit_height and not duty.record.reveal_height
    if may_have_revealed and (reveal := await duty.ask_row(chain.result_receipt, duty.operator)):
        if duty.record.outcome == Outcome.FOREIGN:
            await duty.save(reveal_height=reveal.accepted_height, fault=None)
        else:
            await note_reveal(duty, reveal)


def conduct(record: DutyRecord, ending: Ending) -> tuple[Outcome, Fault | None]:
    """What the chain will make of our part, from what we have seen land."""
    if record.outcome == Outcome.FOREIGN:
        return Outcome.FOREIGN, record.fault
    if record.reveal_height:
        return Outcome.REVEALED, None
    is_confirmed = ending.verdict == _UNAVAILABLE and not record.commit_height
    if is_confirmed and record.report_height:
        return Outcome.EXCUSED, None
    may_be_excused = record.report and not record.commit_height and ending.verdict in (_UNAVAILABLE, None)
    if ending.is_cleaned_up and (record.signed_reveal or may_be_excused):
        return Outcome.UNKNOWN, None
    return Outcome.MISSED, Fault.NO_REVEAL if record.commit_height else Fault.MISS


async def record_outcome(duty: Duty, ending: Ending) -> None:
    record, verdict = duty.record, ending.verdict
    outcome, fault = conduct(record, ending)
    changes = {"round_verdict": verdict, "challenge_deadline": ending.challenge_deadline}
    if record.step == Step.CLOSED and (outcome, fault) == (record.outcome, record.fault):
        if verdict != record.round_verdict:
            await duty.save({}, **changes)
        return
    in_cluster = None
    if outcome == Outcome.REVEALED:
        in_cluster = (record.verdict, verdict) in (("PASS", "PASS"), ("REJECT", "FAIL"))
        agreement = "agreed" if in_cluster else "outvoted" if verdict in ("PASS", "FAIL") else "no_cluster"
        duty.services.metrics.agreement.labels(agreement).inc()
    ended = f"the round closed as {verdict}" if verdict else "the round went on"
    why = {
        Outcome.REVEALED: f"the round's verdict is {verdict}",
        Outcome.EXCUSED: "peers confirmed our report",
        Outcome.UNKNOWN: "the chain cleaned up the Task before we saw whether our message had landed",
    }.get(outcome, f"{ended} while we were at {record.step}")
    await duty.close(outcome, why, fault=fault, in_cluster=in_cluster, **changes)


async def await_settlement(duty: Duty) -> None:
    """The pauses grow with the wait, which is some 2,000 blocks on the testnet."""
    clock, began_at, review_at = duty.services.clock, duty.services.clock.height, 0
    while duty.record.prune_at is None:
        task, waited = await duty.task(), clock.height - began_at
        if task.active and (task.settled_height or not review_at or waited >= review_at):
            await _review(duty)
            review_at = 1 + waited + waited // (4 if duty.record.fault else 1)
        if task.settled_height is not None:
            return await _record_settlement(duty, task)
        if duty.is_forgotten:
            return await duty.save(prune_at=clock.height)
        # The cap counts a fault until we see it settle, and the chain's jail count shows it from then on.
        await duty.pause(1 if duty.record.fault else min(_LONGEST_PAUSE_BLOCKS, waited // 8))
    return None


async def _review(duty: Duty) -> None:
    record = duty.record
    if record.outcome in (Outcome.MISSED, Outcome.FOREIGN) and (record.fault or not record.round_verdict):
        await _look_for_our_rows(duty)
        if record.round_verdict:
            ending = Ending(record.round_verdict, record.challenge_deadline)
        else:
            ending = await _read_ending(duty) or Ending()
        await record_outcome(duty, ending)
    elif record.reveal_height and not record.fault:
        with suppress(Unavailable):
            if await duty.row(duty.services.chain.value_evidence, duty.operator):
                await duty.save(fault=Fault.CONTRADICTION)
                duty.log("the chain has accepted evidence against our reveal", logging.ERROR)


async def _read_pay(duty: Duty, task: Task) -> int | None:
    """None if the chain does not say. A timely reveal in round 2 is paid one slot, whatever its vote."""
    for _ in range(_LOOKS if task.active else 1):
        with suppress(Unavailable):
            if settlement := await duty.services.chain.settlement(duty.task_id):
                slot = settlement.verifier_slot_gross if duty.record.reveal_height else 0
                return settlement.paid(duty.operator) if duty.verify_round == 1 else slot
        await duty.services.clock.tick()
    return None


async def _record_settlement(duty: Duty, task: Task) -> None:
    height, paid = task.settled_height or duty.services.clock.height, await _read_pay(duty, task)
    if paid and duty.record.outcome in (Outcome.UNKNOWN, Outcome.MISSED):  # only a reveal is paid
        await duty.close(Outcome.REVEALED, "the settlement pays us", fault=None, in_cluster=True)
    retention = task.active.core.evidence_retention_blocks_snapshot if task.active else 0
    effects = [f"paid {paid:,}" if paid else "unpaid" if paid == 0 else "the pay is not known"]
    if duty.record.fault:
        effects.append(f"jailed for {duty.record.fault}")
    detail = f"in block {height}: {', '.join(effects)}"
    await duty.reach(Step.SETTLED, detail, settled_height=height, paid=paid, prune_at=height + retention)
    duty.services.metrics.paid.inc(paid or 0)
