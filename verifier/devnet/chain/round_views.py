"""The answers of `task.v1.Query` about one round."""

from verifier.devnet.chain.hub_views import pool_member
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.rules import Missing, TooEarly, demand, found
from verifier.devnet.chain.spelling import Json, base64, paged, wide
from verifier.devnet.chain.state import Round
from verifier.protocol.framing import digest, u32, u64
from verifier.protocol.judgment import RoundOutcome
from verifier.protocol.messages import commit_key, report_digest


def _scope(round_: Round) -> Json:
    return {"task_id": round_.facts.task_id, "verify_round": round_.number}


def _duty(round_: Round, operator: str) -> Json:
    key = commit_key(round_.facts.chain_id, round_.facts.task_id, round_.number, operator)
    return {"commit_key": key, **_scope(round_), "verifier_operator_address": operator}


def verifier_window(chain: Chain, task_id: bytes, verify_round: int) -> Json:
    round_ = chain.round(task_id, verify_round)
    if round_.window is None:
        raise TooEarly("verifier candidate window is not ready")
    clock = round_.clock
    window = {
        "schema_version": 1,
        **_scope(round_),
        "infer_receipt_hash": round_.facts.infer_receipt_hash,
        "candidate_pool_snapshot_id": round_.terms.pool.id,
        "eligible_count": len(round_.eligible),
        "window_size": len(round_.window),
        "status": "VERIFIER_CANDIDATE_WINDOW_STATUS_V1_READY",
        **wide(
            eligibility_frozen_height=clock.opened,
            window_randomness_height=clock.window_drawn,
            builder_proposal_close_height=clock.proposal_close,
            handraise_close_height=clock.handraise_close,
            selection_randomness_height=clock.selection,
            assignment_deadline_height=clock.assignment_deadline,
        ),
    }
    members = [
        {"schema_version": 1, **_scope(round_), "rank_index": rank, **pool_member(chain.hub.nodes[operator])}
        for rank, operator in enumerate(round_.window)
    ]
    return {"window": window, "members": members}


def verifier_assignment_state(chain: Chain, round_: Round | None) -> Json | None:
    if round_ is None or not round_.selected:
        return None
    return {
        **_scope(round_),
        "selected_verifiers": [pool_member(chain.hub.nodes[operator]) for operator in round_.selected],
        "selected_verifier_count": len(round_.selected),
        "verifier_handraise_count": len(round_.hands),
        **wide(
            open_verify_height=round_.selected_height,
            selection_randomness_height=round_.selected_height,
            commit_deadline_height=round_.commit_deadline,
            reveal_deadline_height=round_.reveal_deadline,
            verify_deadline_height=round_.verify_deadline,
        ),
    }


def commit(chain: Chain, task_id: bytes, verify_round: int, operator: str) -> Json:
    round_ = chain.round(task_id, verify_round)
    accepted = found(round_.commits.get(operator), "verify commit")
    state = {
        "commit_hash": accepted.message.commit_hash,
        "commit_signing_digest": accepted.message.signing_digest(),
        "signature_digest": digest(accepted.message.service_signature),
        "status": "COMMIT_STATUS_V1_ACCEPTED",
        **wide(commit_height=accepted.height),
    }
    if revealed := round_.reveals.get(operator):
        state["verifier_value_root"] = revealed.message.verifier_value_root
    return {"commit": _duty(round_, operator) | state}


def result_receipt(chain: Chain, task_id: bytes, verify_round: int, operator: str) -> Json:
    round_ = chain.round(task_id, verify_round)
    accepted = found(round_.reveals.get(operator), "result receipt")
    reveal, facts, index = accepted.message, round_.facts, round_.selected.index(operator)
    payload = facts.task_hash, index, facts.infer_receipt_hash, facts.profile_execution_snapshot_hash
    state = {
        "selected_verifier_index": index,
        "metric_root": reveal.metric_root,
        "metric_summary": reveal.metric_summary.model_dump(exclude_none=True),
        "metric_summary_hash": reveal.metric_summary.hash(),
        "aggregate_proof_hash": reveal.aggregate_proof_hash,
        "verifier_evidence_bundle_hash": reveal.verifier_evidence_bundle_hash,
        "salt": reveal.salt,
        "result_payload_hash": reveal.payload_hash(*payload),
        "result_receipt_signing_digest": reveal.signing_digest(),
        "signature_digest": digest(reveal.service_signature),
        "metric_leaf_count": reveal.metric_leaf_count,
        "verifier_evidence_key_commitment": reveal.verifier_evidence_key_commitment,
        "verifier_value_root": reveal.verifier_value_root,
        **wide(
            verifier_evidence_manifest_size_bytes=reveal.verifier_evidence_manifest_size_bytes,
            accepted_height=accepted.height,
        ),
    }
    return {"receipt": _duty(round_, operator) | state}


def reports(chain: Chain, task_id: bytes, verify_round: int, page_token: bytes = b"", limit: int = 0) -> Json:
    round_ = chain.round(task_id, verify_round)
    senders = [(u32(place), one) for place, one in enumerate(round_.selected) if one in round_.reports]
    rows, page = paged(senders, page_token, limit, chain.height)

    def state(operator: str) -> Json:
        report, duty = round_.reports[operator], (round_.facts.chain_id, task_id, verify_round, operator)
        return {
            **_scope(round_),
            "verifier_operator_address": operator,
            "unavailable_task_builder_bitmap": base64(report.message),
            "report_digest": report_digest(*duty, report.message, report.nonce),
            **wide(service_authorization_nonce_snapshot=report.nonce, report_height=report.height),
        }

    return {"reports": [state(operator) for operator in rows], "page": page}


def value_evidence(
    chain: Chain, task_id: bytes, verify_round: int, operator: str, page_token: bytes = b"", limit: int = 0
) -> Json:
    round_ = chain.round(task_id, verify_round)
    proofs = sorted(round_.contradicted.get(operator, {}).items())
    rows, page = paged(
        [(u64(position), proof) for position, proof in proofs], page_token, limit, chain.height
    )
    receipts = [
        {
            **_scope(round_),
            "target_operator_address": operator,
            "faulted_duty": f"DUTY_{'VERIFIER' if operator in round_.selected else 'WORKER'}",
            **wide(position=proof.contradiction.position, accepted_height=proof.height),
        }
        for proof in rows
        if proof.height <= chain.height
    ]
    return {"receipts": receipts, "page": page}


def verification_round(chain: Chain, task_id: bytes, verify_round: int) -> Json:
    """Round 1's row exists from selection, and round 2's from its opening."""
    task, round_ = chain.task(task_id), chain.round(task_id, verify_round)
    facts, outcome = round_.facts, round_.outcome
    demand(round_.selected or verify_round == 2, "verification round not found", Missing)
    last_height = round_.clock.assignment_deadline + task.terms.params.challenge_reveal_window_blocks
    state = {
        **_scope(round_),
        "task_hash": facts.task_hash,
        "infer_receipt_ref": facts.infer_receipt_hash,
        "profile_execution_snapshot_hash": facts.profile_execution_snapshot_hash,
        "generation_params_digest": facts.generation_params_digest,
        **wide(
            round_open_height=round_.selected_height if verify_round == 1 else round_.clock.opened,
            round_close_deadline_height=round_.verify_deadline or last_height,
            closed_height=round_.closed_height or None,
            generated_token_count=outcome.count if outcome else 0,
        ),
    }
    if outcome:
        state |= verdict_state(outcome)
    if outcome and verify_round == 2:
        state["round_outcome"] = f"ROUND_OUTCOME_V1_{task.challenge_outcome}"
    return {"round": state}


def verdict_state(outcome: RoundOutcome) -> Json:
    return {
        "verdict": f"TASK_VERDICT_{outcome.verdict}",
        "failure_class": f"TASK_FAILURE_CLASS_{outcome.failure_class}",
    }
