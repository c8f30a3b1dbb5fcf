"""What a duty leaves behind: its assessment, Task folder and receipt, and their pruning."""

import asyncio
import json
import logging
import shutil
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from verifier.models.profiles import ModelProfile
from verifier.node.duty.reveal import Compared
from verifier.node.duty.scoring import LAST, Scoring
from verifier.node.duty.state import Duty, Services
from verifier.node.journal.record import DutyRecord
from verifier.node.journal.store import OWN_VALUES, WORKER_VALUES
from verifier.protocol.messages import ResultReceipt, VerifyCommit
from verifier.task.assessment.pool import WorkerRecord
from verifier.task.assessment.record import Assessment
from verifier.task.folder import write_task
from verifier.task.receipt import VALUES_FILE, Receipt, Signatures, Step, pack_values, write_receipt

WITHOUT_VALUES = dict.fromkeys((OWN_VALUES, WORKER_VALUES))
_INPUT_SECONDS = 2


def _pooled(assessment: Assessment, stored: str | None) -> tuple[str, str, int]:
    record = (WorkerRecord.model_validate_json(stored) if stored else WorkerRecord()).with_task(assessment)
    return record.model_dump_json(), record.decision, record.tasks


async def assess(scoring: Scoring) -> None:
    """Runs once the commit is stored, so it can neither change nor delay the vote."""
    duty, evidence, services = scoring.duty, scoring.evidence, scoring.duty.services
    await evidence.changed.until(lambda: evidence.values is not None)
    if not await duty.has_blob(WORKER_VALUES):  # we committed without them, and the reveal waits for them
        assert evidence.values is not None
        await duty.save({WORKER_VALUES: await asyncio.to_thread(pack_values, evidence.values)})
    if not scoring.saw_values:  # late values, a restart or an engine fault; the commit stays as it is
        await scoring.run(LAST)
    with suppress(TimeoutError):
        async with asyncio.timeout(_INPUT_SECONDS):
            await evidence.changed.until(lambda: evidence.is_settled("input"))
    task, tokens = evidence.as_task(), evidence.tokens
    assert tokens
    try:
        await asyncio.to_thread(
            write_task, duty.record.task_folder(services.settings.state_dir), task, scoring.verifier.model
        )
    except OSError as error:
        duty.log("the Task folder was not kept", logging.WARNING, error=str(error))
    assessment = await asyncio.to_thread(
        scoring.verifier.assessor.assess,
        tokens,
        evidence.values,
        scoring.scores,
        input=task.input,
        output=task.output.data,
        committed=True,  # the chain accepted the Worker's signed receipt
    )
    stored = assessment.model_dump_json()
    await services.on_disk(services.journal.assess, duty.record, stored, partial(_pooled, assessment))
    duty.record = replace(duty.record, assessment=stored)
    services.metrics.assessments.labels(assessment.decision, assessment.grade).inc()
    concerns = [finding.id for finding in assessment.concerns]
    duty.log("assessed", decision=assessment.decision, grade=assessment.grade, concerns=concerns)


async def keep_receipt(duty: Duty, model: ModelProfile, compared: Compared) -> None:
    """The receipt holds the salt, so it is written only for a reveal that has been sent."""
    services, record = duty.services, duty.record
    result, ours, worker = compared
    steps = await services.on_disk(services.journal.steps, record)
    receipt = Receipt.of(
        duty.facts,
        model,
        result,
        record.salt or b"",
        placeholder=False,
        stack=json.loads(record.stack or "{}"),
        assessment=record.assessment and Assessment.model_validate_json(record.assessment),
        signatures=Signatures(
            service_public_key=services.identity.key.public_key,
            commit=VerifyCommit.model_validate_json(record.signed_commit or ""),
            reveal=ResultReceipt.model_validate_json(record.signed_reveal or ""),
        ),
        timeline=tuple(
            Step(step=row["step"], time=datetime.fromtimestamp(row["time"], UTC), height=row["height"])
            for row in steps
        ),
    )
    folder = record.receipt_folder(services.settings.state_dir)
    await asyncio.to_thread(write_receipt, folder, receipt, ours, worker, durable=True)


async def _retention_end(services: Services, record: DutyRecord) -> int | None:
    """None while the Task can still be challenged."""
    task = await services.chain.task(bytes.fromhex(record.task_id))
    if not task or not task.active:
        return 0
    core = task.active.core
    return core.task_finality_height and core.task_finality_height + core.evidence_retention_blocks_snapshot


async def prune(services: Services) -> None:
    """Once retention is over, a Task's data and token ids go. receipt.json stays."""
    journal, state_dir, height = services.journal, services.settings.state_dir, services.clock.height
    has_pruned = False
    for record in await services.on_disk(journal.retained, height):
        end = await _retention_end(services, record) if record.prune_at is None else record.prune_at
        if end is None:
            continue
        if end >= height:
            await services.on_disk(journal.update, record, {"prune_at": end})
            continue
        if record.task_folder(state_dir).exists():
            await asyncio.to_thread(shutil.rmtree, record.task_folder(state_dir))
        for path in record.receipt_folder(state_dir).glob(f"*{VALUES_FILE}*"):  # with any half-written copy
            path.unlink()
        await services.on_disk(journal.update, record, {"pruned": True}, WITHOUT_VALUES)
        has_pruned = True
    if has_pruned:
        await services.on_disk(journal.checkpoint)
