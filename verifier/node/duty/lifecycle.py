"""One duty from a raised hand to a closed round. It starts wherever the journal says that it stands."""

import asyncio
import json
import logging
from functools import partial

from verifier.network.chain.views import VerifierAssignment
from verifier.node.duty.archive import WITHOUT_VALUES, assess, keep_receipt
from verifier.node.duty.commit import prepare_commit, read_peers
from verifier.node.duty.delivery import Delivery
from verifier.node.duty.evidence import Evidence
from verifier.node.duty.reveal import compare_stored, prepare_reveal, upload_bundle
from verifier.node.duty.scoring import Scoring
from verifier.node.duty.state import Duty
from verifier.node.journal.record import Outcome, Step
from verifier.node.journal.reserve import bytes_for_duty
from verifier.node.waiting import Background, persist
from verifier.protocol.messages import Handraise, ResultReceipt, VerifyCommit

_GRACE_SECONDS = 5  # for the assessment and the upload, once the reveal has landed; more for a long Task


class _ForeignCommit(Exception):
    """Another process holds our key, or this journal is not the one that served the duty."""


async def serve(duty: Duty) -> None:
    assignment = None
    if not duty.record.facts and not (assignment := await _await_selection(duty)):
        return await duty.save(
            step=Step.CLOSED, outcome=Outcome.PASSED_OVER, pruned=True, detail=Outcome.PASSED_OVER
        )
    try:
        if assignment:
            await _store_selection(duty, assignment)
        await _commit_and_reveal(duty)
    except _ForeignCommit:
        await duty.services.on_disk(duty.services.journal.set_meta, foreign_commit=duty.record.task_id)
        detail = f"{Outcome.FOREIGN}: the chain holds a commit that this journal did not make"
        return await duty.save(step=Step.CLOSED, outcome=Outcome.FOREIGN, detail=detail)
    except Exception as error:
        # It is tried again while that can help. After that it would only hold a place, and hold up a drain.
        if not duty.record.at_risk or not await _closed_round(duty):
            raise
        duty.log("the round closed while the duty was failing", logging.ERROR, error=str(error))
    return await _await_close(duty)


async def _await_selection(duty: Duty) -> VerifierAssignment | None:
    services, clock, record = duty.services, duty.services.clock, duty.record
    async with Background() as background:
        if record.handraise and services.candidacy:
            handraise = Handraise.model_validate_json(record.handraise)
            # After a restart the model is cold, and a hand that may never have left is better kept down.
            is_warm = services.models.engine((handraise.model_id, handraise.profile_version))
            if is_warm and clock.height < handraise.expiry_height:
                raise_hand = partial(services.candidacy.raise_hand, handraise)
                background.start(persist(raise_hand, "raising a hand", fields=duty.labels))
        while True:
            is_late = clock.height > (record.assignment_deadline or 0) + 1
            task = await duty.ask(services.chain.task)
            if (assignment := task.verifiers(duty.verify_round) if task else None) or is_late:
                break
            await clock.tick()
    return assignment if assignment and duty.operator in assignment.operators else None


async def _store_selection(duty: Duty, assignment: VerifierAssignment) -> None:
    services = duty.services
    facts = await duty.ask(services.chain.task_facts, duty.verify_round)
    builders = await duty.ask(services.chain.task_builders)
    verifier = await services.models.verifier((facts.model_id, facts.profile_version))
    await duty.save(
        step=Step.SELECTED,
        facts=facts.model_dump_json(),
        builders=json.dumps(builders),
        selected=json.dumps(assignment.operators),
        worker=facts.worker_address,
        tokens=facts.token_count,
        reserved_bytes=bytes_for_duty(facts.generated_token_count, verifier.model.profile.required_top_k),
        selected_height=assignment.open_verify_height,
        commit_deadline=assignment.commit_deadline_height,
    )


async def _commit_and_reveal(duty: Duty) -> None:
    """Returns early when a deadline passes. A step that the journal holds is resent, and never redone."""
    services = duty.services
    verifier = await services.models.verifier(duty.model_key)
    profile = verifier.model.profile
    async with Background() as background:
        chores = []
        if not duty.record.assessment:  # which is stored only after the Worker's values
            scoring = Scoring(duty, Evidence(duty, profile, background), verifier)
            if not duty.record.signed_commit:
                if await duty.ask_row(services.chain.commit, duty.operator):
                    raise _ForeignCommit
                await prepare_commit(scoring)
                if not duty.record.signed_commit:
                    return
            chores.append(
                background.start(
                    persist(
                        partial(assess, scoring),
                        "assessing",
                        on=Exception,
                        longest_pause=30,
                        fields=duty.labels,
                    )
                )
            )
        if duty.record.step == Step.SCORED and not await _land_commit(duty):
            return
        compared = await compare_stored(duty, profile)  # ahead of the reveal phase, which is short
        if not duty.record.signed_reveal:
            if not await _await_reveal_phase(duty):
                return
            compared = await prepare_reveal(duty, profile, compared)
        if not compared:
            return
        reveal = ResultReceipt.model_validate_json(duty.record.signed_reveal or "")
        chores.append(background.start(upload_bundle(duty, reveal)))
        if duty.record.step == Step.COMPARED and not await _land_reveal(duty, reveal):
            return
        await asyncio.wait(chores, timeout=_GRACE_SECONDS + duty.record.tokens / 1000)
        await keep_receipt(duty, verifier.model, compared)


async def _land_commit(duty: Duty) -> bool:
    services, commit = duty.services, VerifyCommit.model_validate_json(duty.record.signed_commit or "")
    delivery = Delivery(
        duty,
        "commit",
        commit.expiry_height,
        by_builder=lambda builder: builder.submit_commit(commit),
        by_transaction=partial(services.sender.commit, commit),
    )
    if not (landed := await delivery.land(services.chain.commit)):
        return False
    if landed.commit_hash != commit.commit_hash:
        raise _ForeignCommit
    services.metrics.blocks_left.labels("commit").observe(commit.expiry_height - landed.commit_height)
    await duty.save(step=Step.COMMITTED, detail=f"in block {landed.commit_height}")
    return True


async def _await_reveal_phase(duty: Duty) -> bool:
    """It begins when all have committed, or at the commit deadline if a quorum has."""
    clock = duty.services.clock
    while not duty.record.reveal_deadline:
        is_late = clock.height > duty.deadline + 1
        task = await duty.ask(duty.services.chain.task)
        if not task or not task.active or not (assignment := task.verifiers(duty.verify_round)):
            return False
        # Round 2's deadline is fixed when it opens, so a deadline alone does not say that the phase began.
        if assignment.reveal_deadline_height and task.active.core.verification_status == "REVEALING":
            await duty.save(reveal_deadline=assignment.reveal_deadline_height)
        elif is_late and await _closed_round(duty):
            return False
        else:
            await clock.tick()
    return clock.height < duty.deadline


async def _land_reveal(duty: Duty, reveal: ResultReceipt) -> bool:
    services = duty.services
    delivery = Delivery(
        duty,
        "reveal",
        reveal.expiry_height,
        by_builder=lambda builder: builder.submit_result(reveal),
        by_transaction=partial(services.sender.reveal, reveal),
        by_bus=partial(services.candidacy.reveal, reveal) if services.candidacy else None,
    )
    if not (landed := await delivery.land(services.chain.result_receipt)):
        return False
    if landed.result_receipt_signing_digest != reveal.signing_digest():
        raise _ForeignCommit
    services.metrics.blocks_left.labels("reveal").observe(reveal.expiry_height - landed.accepted_height)
    services.metrics.verdicts.labels(duty.record.verdict).inc()
    await duty.save(step=Step.REVEALED, detail=f"in block {landed.accepted_height}")
    return True


async def _closed_round(duty: Duty) -> str | None:
    """The round's verdict once it has closed. The chain may have cleaned it up while we were down."""
    chain = duty.services.chain
    if state := await duty.ask_row(chain.verification_round):
        return (state.verdict or "UNRESOLVED") if state.closed_height else None
    task = await duty.ask(chain.task)
    return None if task and task.active else "UNKNOWN"


async def _await_close(duty: Duty) -> None:
    services = duty.services
    while not (verdict := await _closed_round(duty)):
        await services.clock.tick()
    record, in_cluster = duty.record, None
    if record.step == Step.REVEALED:
        outcome, why = Outcome.REVEALED, f"the round's verdict is {verdict}"
        in_cluster = (record.verdict, verdict) in (("PASS", "PASS"), ("REJECT", "FAIL"))
        agreement = "agreed" if in_cluster else "outvoted" if verdict in ("PASS", "FAIL") else "no_cluster"
        services.metrics.agreement.labels(agreement).inc()
    elif record.step == Step.REPORTED and await _is_excused(duty):
        outcome, why = Outcome.EXCUSED, "peers confirmed our report"
    else:
        outcome, why = Outcome.MISSED, f"the round closed as {verdict} while we were at {record.step}"
    await duty.save(
        WITHOUT_VALUES if outcome == Outcome.REVEALED else None,
        step=Step.CLOSED,
        outcome=outcome,
        round_verdict=verdict,
        in_cluster=in_cluster,
        detail=f"{outcome}: {why}",
    )


async def _is_excused(duty: Duty) -> bool:
    peers, report_landed = await persist(partial(read_peers, duty), "a chain query", fields=duty.labels)
    return report_landed and peers.confirm_our_report
