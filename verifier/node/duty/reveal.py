"""The reveal phase: from a commit on chain to a reveal on chain.

It needs the journal, the key and the chain. Builders are needed only if we committed without the Worker's
values, and the model and the Profile's folder not at all.
"""

import asyncio
import logging
from dataclasses import dataclass

from verifier.errors import BadInput
from verifier.network.chain.views import ResultReceiptState
from verifier.node.duty.delivery import Delivery, as_landed
from verifier.node.duty.evidence import Evidence
from verifier.node.duty.peers import has_a_peer_rejected
from verifier.node.duty.selection import read_selection
from verifier.node.duty.state import Duty
from verifier.node.journal.record import Step
from verifier.node.journal.store import OWN_VALUES, WORKER_VALUES
from verifier.node.policy import decision_height
from verifier.protocol.judgment import judge
from verifier.protocol.result import Result, build_result
from verifier.protocol.values import Values
from verifier.task.receipt import pack_values, unpack_values

MANIFEST, PROOF = "manifest", "aggregate_proof"
_NO_VALUES = "no valid Worker values were served"


@dataclass(frozen=True, repr=False)
class Compared:
    result: Result
    ours: Values
    worker: Values | None  # None when nothing was compared


async def _compare(duty: Duty, worker: Values | None) -> Compared:
    data, root = await duty.blob(OWN_VALUES), duty.record.value_root
    if not (data and root):
        raise BadInput("the journal lacks the values that we committed to")
    ours = await asyncio.to_thread(unpack_values, data, "the journal")
    result = await asyncio.to_thread(
        build_result, duty.facts, duty.profile, duty.operator, ours, root, worker
    )
    return Compared(result, ours, worker)


async def compare_stored(duty: Duty) -> Compared | None:
    """From the journal alone. None while the Worker's values are awaited."""
    if duty.record.uncompared:
        return await _compare(duty, None)
    if not (data := await duty.blob(WORKER_VALUES)):
        return None
    return await _compare(duty, await asyncio.to_thread(unpack_values, data, "the journal"))


async def compare(duty: Duty, evidence: Evidence) -> Compared | None:
    """Ahead of the reveal phase, which may be short. What it lacks is asked for meanwhile."""
    if duty.record.signed_reveal:
        return None
    if not (compared := await compare_stored(duty)):
        evidence.gather()
    return compared


async def await_reveal_phase(duty: Duty) -> None:
    """It begins when all have committed, or at the commit deadline if a quorum has."""
    while not duty.record.reveal_deadline:
        task = await duty.task()
        assignment = task.verifiers(duty.verify_round)
        is_revealing = task.active and task.active.core.verification_status == "REVEALING"
        if assignment and assignment.reveal_deadline_height and is_revealing:
            await duty.save(reveal_deadline=assignment.reveal_deadline_height)
        else:
            await duty.services.clock.tick()


async def sign_reveal(duty: Duty, evidence: Evidence, compared: Compared | None) -> None:
    """A comparison is signed at once. That nothing was compared is said only shortly before the deadline."""
    clock, is_withheld = duty.services.clock, False
    last_resort_at = decision_height(min(clock.height, duty.deadline), duty.deadline, clock.block_seconds)
    while not duty.record.signed_reveal:
        changed, is_late = duty.changed.next, clock.height >= last_resort_at
        if not compared and evidence.values is not None:
            compared = await _compare(duty, evidence.values)
            await duty.save({WORKER_VALUES: await asyncio.to_thread(pack_values, evidence.values)})
        if compared and (is_late or not duty.record.uncompared):
            return await _store(duty, compared.result, duty.record.uncompared)
        if is_late and not is_withheld and (refusal := _refusal(duty, evidence)):
            nothing = await _compare(duty, None)
            if not (is_withheld := await has_a_peer_rejected(duty)):
                return await _store(duty, nothing.result, f"{_NO_VALUES} ({refusal})")
            duty.log("no reveal: after a peer's REJECT, ours would fail the Task unseen", logging.ERROR)
        await clock.tick(changed)
    return None


def _refusal(duty: Duty, evidence: Evidence) -> str | None:
    """Why the Worker's values are lacking, if the fault is not ours. A restart asks for them anew."""
    has_asked = "values" in evidence.problems or "tokens" in evidence.problems
    return evidence.values_refusal or (duty.record.values_refusal if has_asked else None)


async def _store(duty: Duty, result: Result, uncompared: str | None) -> None:
    identity = duty.services.identity
    assert duty.record.salt
    if uncompared:
        duty.log("revealing that nothing was compared", logging.WARNING, reason=uncompared)
    await duty.reach(
        Step.COMPARED,
        f"nothing was compared: {uncompared}" if uncompared else result.verdict,
        {MANIFEST: result.bundle.manifest, PROOF: result.bundle.artifacts[PROOF]},
        signed_reveal=result.reveal(duty.record.salt, identity.nonce, duty.deadline).signed_with(
            identity.key
        ),
        reveal_public_key=identity.key.public_key,
        verdict=result.verdict,
        uncompared=uncompared,
    )


async def land_reveal(duty: Duty) -> None:
    services, reveal = duty.services, duty.record.signed_reveal
    assert reveal
    if duty.record.reveal_height:
        return
    delivery = Delivery(
        duty,
        "reveal",
        reveal,
        by_builder=lambda builder, signed: builder.submit_result(signed),
        by_transaction=lambda signed: services.sender.reveal(signed),
    )
    await note_reveal(duty, await delivery.land(services.chain.result_receipt))


async def note_reveal(duty: Duty, landed: ResultReceiptState) -> None:
    """The chain has taken a reveal that opens our commit."""
    services, height = duty.services, landed.accepted_height
    if not duty.record.signed_reveal:
        await _make_again(duty, landed)
    reveal, key = duty.record.signed_reveal, duty.record.reveal_public_key
    if reveal:
        reveal, key = as_landed(duty, reveal, key, landed.result_receipt_signing_digest)
        services.metrics.blocks_left.labels("reveal").observe(reveal.expiry_height - height)
        services.metrics.verdicts.labels(duty.record.verdict).inc()
        services.candidacy.notify_result(duty.facts, reveal.expiry_height)
    await duty.reach(
        Step.REVEALED, f"in block {height}", reveal_height=height, signed_reveal=reveal, reveal_public_key=key
    )


async def _make_again(duty: Duty, landed: ResultReceiptState) -> None:
    """For the receipt of a reveal that left while the disk took no writes. The stored commit fixes it."""
    assignment = (await duty.task()).verifiers(duty.verify_round)
    if not (assignment and assignment.reveal_deadline_height and await duty.blob(OWN_VALUES)):
        return
    await read_selection(duty)
    verdict = judge(landed.metric_summary, duty.profile.metrics, duty.profile.verification_thresholds)
    await duty.save(reveal_deadline=assignment.reveal_deadline_height, verdict=verdict)
    compared = await compare_stored(duty) or await _compare(duty, None)
    if compared.result.metric_root == landed.metric_root:
        lacking = _NO_VALUES if compared.worker is None else None
        await _store(duty, compared.result, duty.record.uncompared or lacking)
