"""From selection to a stored, signed commit, or to a report that the data is unavailable."""

import asyncio
import json
import logging
import secrets
from contextlib import suppress

from verifier.errors import Unavailable
from verifier.network.hedge import together
from verifier.node.duty.scoring import Scoring
from verifier.node.duty.state import Duty
from verifier.node.journal.record import Step
from verifier.node.journal.store import OWN_VALUES, WORKER_VALUES
from verifier.node.policy import Action, Peers, Situation, decide, decision_height
from verifier.node.waiting import Background
from verifier.protocol.messages import VerifyCommit, builder_bitmap, result_commitment
from verifier.protocol.values import verifier_value_root
from verifier.task.receipt import pack_values
from verifier.task.scoring import own_values


def _every_builder(duty: Duty) -> bytes:
    return builder_bitmap(range(len(duty.builders)), len(duty.builders))


async def read_peers(duty: Duty) -> tuple[Peers, bool]:
    """What the other Verifiers have done, and whether our own report is on chain."""
    chain, others = duty.services.chain, [operator for operator in duty.selected if operator != duty.operator]
    commits = await together(*(duty.row(chain.commit, operator) for operator in others))
    silent = {operator for operator, commit in zip(others, commits, strict=True) if not commit}
    # The reference names only the Builder that served it invalid data, which need not confirm anything.
    reporters = {
        report.verifier_operator_address
        for report in await duty.row(chain.reports) or ()
        if report.unavailable_task_builder_bitmap == _every_builder(duty)
    }
    return Peers(
        len(duty.selected), len(others) - len(silent), len(silent & reporters)
    ), duty.operator in reporters


def _situation(scoring: Scoring, decide_at: int, report_landed: bool) -> Situation:
    duty, evidence, height = scoring.duty, scoring.evidence, scoring.duty.services.clock.height
    scorable = bool(evidence.output and evidence.tokens and not scoring.unscorable)
    return Situation(
        scorable=scorable,
        sound=scorable and evidence.values is not None and not scoring.not_the_decode,
        hopeless=scoring.unscorable is not None,
        scored=scoring.is_done,
        reported=bool(duty.record.reported),
        time_to_decide=height >= decide_at,
        report_is_lost=not report_landed and 2 * height >= decide_at + duty.deadline,
    )


async def prepare_commit(scoring: Scoring) -> None:
    """Returns when a commit is stored, or the deadline has come without one."""
    duty, evidence, clock = scoring.duty, scoring.evidence, scoring.duty.services.clock
    decide_at = decision_height(duty.record.selected_height or 0, duty.deadline, clock.block_seconds)
    peers, report_landed = Peers(len(duty.selected)), False
    async with Background() as background:
        background.start(scoring.run(duty.deadline))
        sending: asyncio.Task[None] | None = None
        while clock.height < duty.deadline:
            changed, now = evidence.changed.next, _situation(scoring, decide_at, report_landed)
            if now.reported or (not now.sound and (now.scored or now.hopeless or now.time_to_decide)):
                with suppress(Unavailable):  # what was last seen stands
                    peers, report_landed = await read_peers(duty)
            action = decide(_situation(scoring, decide_at, report_landed), peers)
            if action == Action.COMMIT:
                return await _store_commit(scoring)
            if action == Action.REPORT:
                lacking = (f"{name}: {why}" for name, why in evidence.problems.items() if name != "input")
                cause = (
                    scoring.unscorable
                    or scoring.not_the_decode
                    or "; ".join(lacking)
                    or "no Builder answered in time"
                )
                await duty.save(step=Step.REPORTED, reported=True, detail=str(cause))
            if duty.record.reported and not report_landed and (sending is None or sending.done()):
                sending = background.start(_send_report(duty))
            await clock.tick(changed)
    return None


async def _send_report(duty: Duty) -> None:
    try:
        await duty.services.sender.report(
            duty.task_id, duty.verify_round, _every_builder(duty), duty.deadline
        )
    except Unavailable as error:
        duty.log("the report was not sent", logging.WARNING, error=str(error))


async def _store_commit(scoring: Scoring) -> None:
    duty, evidence, identity = scoring.duty, scoring.evidence, scoring.duty.services.identity
    scope, tokens, worker = duty.facts.verifier_scope(duty.operator), evidence.tokens, evidence.values
    assert tokens

    def fix_values() -> tuple[bytes, dict[str, bytes | None]]:
        ours = own_values(tokens.generated, scoring.scores, scoring.verifier.model.profile.required_top_k)
        theirs = None if worker is None else pack_values(worker)
        return verifier_value_root(scope, ours), {OWN_VALUES: pack_values(ours), WORKER_VALUES: theirs}

    root, blobs = await asyncio.to_thread(fix_values)
    salt = secrets.token_bytes(32)
    commit = VerifyCommit(
        chain_id=identity.chain_id,
        task_id=duty.task_id,
        verify_round=duty.verify_round,
        verifier_operator_address=duty.operator,
        service_authorization_nonce=identity.nonce,
        commit_hash=result_commitment(scope, root, salt),
        expiry_height=duty.deadline,
    ).signed_with(identity.key)
    await duty.save(
        blobs,
        step=Step.SCORED,
        salt=salt,
        value_root=root,
        signed_commit=commit.model_dump_json(),
        stack=json.dumps(scoring.verifier.scorer.info.stack),
    )
