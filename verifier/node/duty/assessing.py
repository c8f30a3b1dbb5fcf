"""Our own opinion of a Task, and the evidence for it. It begins once the commit is stored."""

import asyncio
import logging
from functools import partial

from verifier.network.hedge import together
from verifier.node.duty.evidence import Evidence
from verifier.node.duty.scoring import LAST, Scoring
from verifier.node.duty.selection import read_selection
from verifier.node.duty.state import Duty
from verifier.node.waiting import persist
from verifier.task.assessment.record import Assessment, Decision, Status
from verifier.task.data import Output, TaskData
from verifier.task.folder import write_task
from verifier.task.pipeline import Verifier

_INPUT_SECONDS = 2


async def assess(duty: Duty, scoring: Scoring) -> None:
    """After a restart it waits for the model, for as long as the evidence is kept."""
    await duty.until(lambda: duty.record.signed_commit or duty.record.outcome)
    record, folder = duty.record, duty.record.task_folder(duty.services.settings.state_dir)
    if (
        not record.signed_commit
        or record.uncompared
        or (record.assessment and (folder / "task.json").exists())
    ):
        return
    if not (task := await _await_evidence(duty, scoring.evidence)):
        duty.log("not assessed: no Builder served all of the evidence", logging.WARNING)
        return
    verifier = await duty.services.models.verifier(duty.model_key)
    keep = partial(asyncio.to_thread, write_task, folder, task, verifier.model)
    await together(duty.retry(keep, "keeping the Task folder"), _conclude(duty, scoring, verifier, task))


async def _await_evidence(duty: Duty, evidence: Evidence) -> TaskData | None:
    def is_hopeless() -> object:
        record = duty.record
        return record.uncompared or (record.outcome and evidence.values_refusal and record.values_refusal)

    await read_selection(duty)
    evidence.gather()
    await duty.until(lambda: evidence.is_whole or is_hopeless() or duty.record.prune_at is not None)
    await duty.until(lambda: evidence.is_whole or is_hopeless(), duty.grace_seconds)
    if not (evidence.is_whole and evidence.output):
        return None
    await duty.until(lambda: evidence.is_settled("input"), _INPUT_SECONDS)
    return evidence.as_task(await _worker_key(duty, evidence.output))


async def _conclude(duty: Duty, scoring: Scoring, verifier: Verifier, task: TaskData) -> None:
    evidence = scoring.evidence
    assert evidence.tokens
    if duty.record.assessment:
        return
    if not scoring.is_assessable:  # late values, a restart or an engine fault; the commit stays as it is
        await scoring.run(LAST)
    assessment = await asyncio.to_thread(
        verifier.assessor.assess,
        evidence.tokens,
        evidence.values,
        scoring.scores,
        input=task.input,
        output=task.output.data,
        committed=True,  # the chain accepted the Worker's signed receipt
    )
    duty.services.metrics.assessments.labels(assessment.decision, assessment.grade).inc()
    duty.log(
        "assessed",
        logging.WARNING if assessment.decision == Decision.REJECTED else logging.INFO,
        decision=assessment.decision,
        grade=assessment.grade,
        concerns=[finding.id for finding in assessment.concerns],
        **({"failed": failed} if (failed := _failures(assessment)) else {}),
    )
    await duty.save(assessment=assessment)


async def _worker_key(duty: Duty, output: Output) -> bytes | None:
    """The key under which the Worker's receipt verifies, so that the Task folder can show it too."""
    if not output.receipt:
        return None
    query = partial(duty.services.chain.service_key, duty.facts.worker_address)
    binding = await persist(query, "a chain query", fields=duty.labels)
    keys = (binding.service_pubkey, binding.previous_service_pubkey) if binding else ()
    return next(filter(output.receipt.is_signed_by, keys), None)


def _failures(assessment: Assessment) -> dict[str, str]:
    return {finding.id: finding.message for finding in assessment.findings if finding.status == Status.FAIL}


async def watch_for_dispute(duty: Duty) -> None:
    """The time for a challenge is short, so the operator hears of it as soon as both results are in."""
    if duty.record.is_disputed:
        return
    await duty.until(lambda: duty.record.is_disputed)
    record = duty.record
    assert record.assessment
    duty.services.metrics.disputed.inc()
    duty.log(
        "the chain passed a Task that our assessment rejects",
        logging.ERROR,
        worker=record.worker,
        failed=_failures(record.assessment),
        evidence=str(record.task_folder(duty.services.settings.state_dir)),
        challenge_deadline=record.challenge_deadline,
        advice="the evidence is kept; a challenge repeats the same metrics, so it cannot catch forged tokens",
    )
