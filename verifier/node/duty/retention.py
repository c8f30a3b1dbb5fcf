"""Deleting what a finished duty no longer needs. Only a stored height that has surely passed allows it."""

import asyncio
import shutil
import time
from dataclasses import replace
from pathlib import Path

from verifier.node.duty.state import Duty
from verifier.node.journal.record import DutyRecord
from verifier.node.journal.store import WITHOUT_VALUES
from verifier.node.services import Services
from verifier.task.receipt import VALUES_FILE

_DAY_SECONDS = 86_400


async def await_expiry(duty: Duty) -> None:
    clock = duty.services.clock
    while duty.record.prune_at is None or not clock.is_past(duty.record.prune_at):
        await clock.tick()


def _delete_evidence(record: DutyRecord, state_dir: Path) -> None:
    if (folder := record.task_folder(state_dir)).exists():
        shutil.rmtree(folder)
    for path in record.receipt_folder(state_dir).glob(f"*{VALUES_FILE}*"):  # with any half-written copy
        path.unlink()


async def prune(services: Services) -> None:
    """A Task's data and token ids go when its retention ends, and its rows after `duties.keep_days`.

    receipt.json stays, and so does all of a Task that the chain passed against our assessment.
    """
    journal, settings = services.journal, services.settings
    if journal.problem:
        return
    expired = await services.on_disk(journal.expired, services.clock.height)
    expired = [record for record in expired if services.clock.is_past(record.prune_at or 0)]
    for record in expired:
        if record.is_disputed:
            await services.on_disk(journal.write, replace(record, prune_at=None))
        else:
            await asyncio.to_thread(_delete_evidence, record, settings.state_dir)
            await services.on_disk(journal.write, replace(record, pruned=True), blobs=WITHOUT_VALUES)
    forgotten = await services.on_disk(journal.forget, time.time() - settings.duties.keep_days * _DAY_SECONDS)
    if expired or forgotten:
        await services.on_disk(journal.checkpoint)
