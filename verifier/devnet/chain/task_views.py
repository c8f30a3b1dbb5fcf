"""The answers of `task.v1.Query` about a whole Task."""

from verifier.devnet.chain.endpoints import Endpoint
from verifier.devnet.chain.hub_views import builder_set_names
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.round_views import verdict_state, verifier_assignment_state
from verifier.devnet.chain.rules import Missing, demand, found
from verifier.devnet.chain.spelling import InvalidArgument, Json, amount, paged, wide
from verifier.devnet.chain.state import EXPLICIT, Task
from verifier.protocol.addresses import address_text
from verifier.protocol.worker import evidence_commitments_hash

_USER = address_text(b"\x01" * 20)
_TASK_TYPE = "TASK_TYPE_TEXT_GENERATION"
_CLOSED_STATUS = {"PASS": "VERIFICATION_PASSED", "NO_CONSENSUS": "NO_CONSENSUS"}


def _phase(task: Task, height: int) -> str:
    """It only moves forwards: a closed round 1 and all of round 2 leave it where it was."""
    first = task.rounds[1]
    if task.finality_height:
        return "SETTLED" if task.effective.verdict in EXPLICIT else "FAILED"
    if task.rounds_closed_height:
        return "SETTLING"
    if first.reveal_height:
        return "REVEALING"
    if first.selected:
        return "COMMITTING" if first.commits else "VERIFIER_ASSIGNED"
    return "RECEIPT_COMMITTED" if height >= first.clock.opened else "INFER_PENDING"


def _verification_status(task: Task, height: int) -> str:
    round_ = task.effective if task.finality_height else task.latest
    if round_.verdict:
        return _CLOSED_STATUS.get(round_.verdict, "VERIFY_FAILED")
    if height < round_.clock.opened:
        return "NONE"
    if round_.reveal_height:
        return "REVEALING"
    if round_.selected:
        return "COMMITTING" if round_.commits else "VERIFIER_ASSIGNED"
    if round_.window is None:
        return "VERIFIER_WINDOW_PENDING"
    return "VERIFY_COLLECTION_OPEN" if height < round_.clock.handraise_close else "VERIFIER_SELECTION_PENDING"


def _updated_height(task: Task) -> int:
    latest = task.latest
    moves = task.terms.record_height, latest.selected_height, latest.reveal_height, latest.closed_height
    return max(*moves, task.finality_height)


def _finality(task: Task) -> Json:
    settlement = "FINALIZED" if task.effective.verdict in EXPLICIT else "REFUNDED"
    return {
        "settlement_status": f"SETTLEMENT_STATUS_{settlement if task.finality_height else 'NONE'}",
        "finality_status": f"TASK_FINALITY_STATUS_V1_{'FINAL' if task.finality_height else 'PENDING'}",
        "effective_verify_round": task.effective.number if task.finality_height else 0,
    }


def _statuses(chain: Chain, task: Task) -> Json:
    phase = _phase(task, chain.height)
    return {
        "task_id": task.facts.task_id,
        "task_phase": f"TASK_PHASE_{phase}",
        "assignment_status": "ASSIGNMENT_STATUS_WORKER_RECORDED",
        "receipt_status": f"RECEIPT_STATUS_{'NONE' if phase == 'INFER_PENDING' else 'RECEIPT_ACCEPTED'}",
        "verification_status": f"VERIFICATION_STATUS_{_verification_status(task, chain.height)}",
        **_finality(task),
        **wide(updated_height=_updated_height(task)),
    }


def _order(task: Task) -> Json:
    facts = task.facts
    return {
        "session_id": facts.session_id,
        "model_id": facts.model_id,
        "profile_version": facts.profile_version,
        "task_type": _TASK_TYPE,
        **wide(
            order_sequence=facts.order_sequence,
            created_height=task.terms.record_height,
            task_finality_height=task.finality_height or None,
        ),
    }


def _assignment(task: Task) -> Json:
    facts, terms = task.facts, task.terms
    settings = terms.profile.verification_profile
    return {
        "task_id": facts.task_id,
        "winner_worker": facts.worker_address,
        "dispatch_ticket_hash": facts.dispatch_ticket_hash,
        "candidate_pool_snapshot_id": terms.pool.id,
        "profile_execution_snapshot_hash": facts.profile_execution_snapshot_hash,
        "judgment_function_version": settings.judgment_function_version,
        "evidence_schema_hash": facts.evidence_schema_hash,
        "canonical_encoding_version": settings.canonical_encoding_version,
        "generation_params_digest": facts.generation_params_digest,
        "metric_aggregate_proof_version": settings.metric_aggregate_proof_version,
        "result_reveal_missing_slash_bps": terms.params.result_reveal_missing_slash_bps,
        "min_stake_snapshot": amount(terms.params.service_bond_min_initial),
        **wide(record_height=terms.record_height, infer_deadline_height=task.rounds[1].clock.opened),
    }


def _round_summary(task: Task) -> Json | None:
    """It appears when the reveal phase begins, before any round has closed."""
    first = task.rounds[1]
    if not (first.reveal_height or (first.selected and first.closed_height)):
        return None
    closed = sum(1 for round_ in task.rounds.values() if round_.closed_height)
    return {
        "task_id": task.facts.task_id,
        "max_closed_round": closed,
        "open_round_count": len(task.rounds) - closed,
        **wide(
            challenge_close_height=task.challenge_close_height or None,
            verifier_value_evidence_close_height=task.evidence_close_height or None,
            rounds_closed_height=task.rounds_closed_height or None,
        ),
    }


def _result(task: Task) -> Json:
    outcome = task.effective.outcome
    assert outcome is not None
    return {
        "task_id": task.facts.task_id,
        **verdict_state(outcome),
        "effective_verify_round": task.effective.number,
        **wide(
            generated_token_count=outcome.count,
            settlement_height=task.finality_height,
            task_finality_height=task.finality_height,
        ),
    }


def task(chain: Chain, task_id: bytes) -> Json:
    row = found(chain.find(task_id), "task")
    if row.compacted_height:
        phase = {"terminal_phase": f"TASK_PHASE_{_phase(row, chain.height)}"}
        return {"task": {"terminal": phase | _order(row) | _finality(row) | _result(row)}}
    params = row.terms.params
    core = {
        "user_address": _USER,
        "accepted_task_hash": row.facts.task_hash,
        "accepted_input_hash": row.facts.input_hash,
        "order_value": amount(row.terms.order_value),
        "accepted_payload_mode": "PAYLOAD_MODE_V1_PLAINTEXT",
        "objective_forgery_slash_bps_snapshot": params.objective_forgery_slash_bps,
        **_statuses(chain, row) | _order(row),
        **wide(evidence_retention_blocks_snapshot=params.max_evidence_retention_blocks),
    }
    verifiers = {
        f"round{n}_verifier_assignment": verifier_assignment_state(chain, row.rounds.get(n)) for n in (1, 2)
    }
    active = {"core": core, "assignment": _assignment(row), "round_summary": _round_summary(row), **verifiers}
    return {"task": {"active": active}}


def infer_receipt(chain: Chain, task_id: bytes) -> Json:
    first = chain.round(task_id, 1)
    facts = first.facts
    commitments = [
        {
            "evidence_kind": f"EVIDENCE_KIND_{item.evidence_kind.name}",
            "evidence_hash_or_root": item.evidence_hash_or_root,
            **wide(encoded_size_bytes=item.encoded_size_bytes),
        }
        for item in facts.required_evidence_commitments
    ]
    receipt = {
        "task_id": task_id,
        "winner_worker": facts.worker_address,
        "infer_receipt_hash": facts.infer_receipt_hash,
        "generation_params_digest": facts.generation_params_digest,
        "output_hash": facts.output_hash,
        "evidence_commitments_hash": evidence_commitments_hash(facts.required_evidence_commitments),
        "required_evidence_commitments": commitments,
        **wide(
            output_size_bytes=facts.output_size_bytes,
            generated_token_count=facts.generated_token_count,
            output_leaf_count=facts.output_leaf_count,
            receipt_height=first.clock.opened,
        ),
    }
    return {"receipt": receipt}


def builders(chain: Chain, task_id: bytes) -> Json:
    terms = chain.task(task_id).terms
    selection = {
        "task_id": task_id,
        **builder_set_names(terms.builder_set),
        "selected_task_builders": terms.builders,
        "selected_task_builder_count": len(terms.builders),
        "body_status": "STORED_BODY_STATUS_ACTIVE",
        **wide(created_height=terms.record_height),
    }
    return {"selection": selection}


def budget(chain: Chain, task_id: bytes) -> Json:
    params = chain.task(task_id).terms.params
    prices = {"price_bid": amount(params.price_bid), "verify_ratio_bps_snapshot": params.verify_ratio_bps}
    return {"budget": {"task_id": task_id, **prices}}


def settlement(chain: Chain, task_id: bytes) -> Json:
    """The plan lists round 1's paid Verifiers. The challenger pays those of round 2."""
    row = chain.task(task_id)
    demand(row.finality_height, "settlement not found", Missing)
    first, gross = row.rounds[1], row.terms.slot_fee
    payouts = [
        {
            "operator_address": operator,
            "selected_verifier_index": first.selected.index(operator),
            "gross": amount(gross),
            "maintenance": amount(gross - net),
            "net": amount(net),
        }
        for operator, net in first.pay.items()
    ]
    slot = {"verifier_slot_gross": amount(gross)}
    return {
        "settlement": _result(row) | slot,
        "plan": {"task_id": task_id, **slot, "verifier_payouts": payouts},
    }


def active_tasks(
    chain: Chain, endpoint: Endpoint, operator: str, duty: str, page_token: bytes = b"", limit: int = 0
) -> Json:
    """A duty is listed from the block that selects it to the block that closes its round."""
    demand(duty in ("DUTY_VERIFIER", "DUTY_WORKER"), "duty is not valid", InvalidArgument)
    node = chain.hub.nodes.get(operator) if duty == "DUTY_VERIFIER" else None
    duties = node.open_duties if node else {}
    breaks = endpoint.faults.round_2_breaks_active_tasks and 2 in duties.values()
    demand(not breaks, "active task index does not match the verifier assignment")
    rows, page = paged(
        [(one, row) for one in sorted(duties) if (row := chain.find(one))], page_token, limit, chain.height
    )
    listed = [
        {
            "task_id": row.facts.task_id,
            "task_phase": f"TASK_PHASE_{_phase(row, chain.height)}",
            "model_id": row.facts.model_id,
            "profile_version": row.facts.profile_version,
            **wide(created_height=row.terms.record_height, updated_height=_updated_height(row)),
        }
        for row in rows
    ]
    return {"tasks": listed, "page": page}
