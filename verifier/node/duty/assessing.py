"""Our own opinion of a Task, and the evidence for it. It begins once the commit is stored."""

import asyncio
import logging

from verifier.node.duty.scoring import LAST, Scoring
from verifier.node.duty.selection import read_selection
from verifier.node.duty.state import Duty
from verifier.task.assessment.record import Assessment, Decision, Status
from verifier.task.data import Output
from verifier.task.folder import write_task

_INPUT_SECONDS = 2


async def assess(duty: Duty, scoring: Scoring) -> None:
    """After a restart it waits for the model, for as long as the evidence is kept."""
    evidence = scoring.evidence
    await duty.until(lambda: duty.record.signed_commit or duty.record.outcome)
    if not duty.record.signed_commit or duty.record.assessment or duty.record.uncompared:
        return
    await read_selection(duty)
    evidence.gather()
    await duty.until(lambda: evidence.is_whole or duty.record.uncompared or duty.record.prune_at is not None)
    if not evidence.is_whole:
        await duty.until(lambda: evidence.is_whole or duty.record.uncompared, duty.grace_seconds)
    if not (evidence.is_whole and evidence.tokens and evidence.output):
        duty.log("not assessed: no Builder served all of the evidence", logging.WARNING)
        return
    await duty.until(lambda: evidence.is_settled("input"), _INPUT_SECONDS)
    verifier = await duty.services.models.verifier(duty.model_key)
    task = evidence.as_task(await _worker_key(duty, evidence.output))
    try:
        folder = duty.record.task_folder(duty.services.settings.state_dir)
        await asyncio.to_thread(write_task, folder, task, verifier.model)
    except OSError as error:
        duty.log("the Task folder was not kept", logging.WARNING, error=str(error))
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
    chain, worker = duty.services.chain, duty.facts.worker_address
    binding = await duty.ask(lambda _: chain.service_key(worker))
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
