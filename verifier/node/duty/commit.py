"""Signing our commit, and getting it onto the chain."""

import asyncio
import secrets
from collections.abc import Iterable
from contextlib import suppress

from verifier.network.chain.views import CommitState, Report
from verifier.node.duty.delivery import Delivery, as_landed
from verifier.node.duty.scoring import Scoring
from verifier.node.duty.state import Duty
from verifier.node.journal.record import Fault, Outcome, Step
from verifier.node.journal.store import DISK_ERRORS
from verifier.node.policy import rescue_height
from verifier.protocol.messages import VerifyCommit, result_commitment
from verifier.protocol.values import verifier_value_root


class ForeignCommit(Exception):
    """Another process holds our key, or this journal is not the one that served the duty."""


async def store_commit(scoring: Scoring) -> None:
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
