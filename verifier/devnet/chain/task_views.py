"""The answers of `task.v1.Query` about a whole Task."""

from verifier.devnet.chain import params as constants
from verifier.devnet.chain.duties import POOL_SNAPSHOT_ID
from verifier.devnet.chain.hub_views import BUILDER_SET_ID
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.round_facts import facts_hash_or_zero
from verifier.devnet.chain.round_views import verifier_assignment_state
from verifier.devnet.chain.rules import found
from verifier.devnet.chain.spelling import Json, amount, paged, wide
from verifier.devnet.chain.state import EXPLICIT, Task
from verifier.protocol.addresses import address_text
from verifier.protocol.worker import evidence_commitments_hash

_USER = address_text(b"\x01" * 20)
_ORDER_VALUE = 1000
_TASK_TYPE = "TASK_TYPE_TEXT_GENERATION"
_CLOSED_STATUS = {"PASS": "VERIFICATION_PASSED", "NO_CONSENSUS": "NO_CONSENSUS"}


def _phase(task: Task) -> str:
    """It only moves forwards: a closed round 1 and all of round 2 leave it where it was."""
    first = task.rounds[1]
    if task.finality_height:
        return "SETTLED" if task.effective.verdict in EXPLICIT else "FAILED"
    if first.reveal_height:
        return "REVEALING"
    if first.selected:
        return "COMMITTING" if first.commits else "VERIFIER_ASSIGNED"
    return "RECEIPT_COMMITTED"


def _stage(task: Task, height: int) -> tuple[str, int | None]:
    """The verification status, and the next deadline."""
    round_ = task.effective if task.finality_height else task.latest
    if round_.verdict:
        deadline = None if task.rounds_closed_height else task.challenge_close_height
        return _CLOSED_STATUS.get(round_.verdict, "VERIFY_FAILED"), deadline
    if round_.reveal_height:
        return "REVEALING", round_.reveal_deadline
    if round_.selected:
        return "COMMITTING" if round_.commits else "VERIFIER_ASSIGNED", round_.commit_deadline
    if round_.window is None:
        return "VERIFIER_WINDOW_PENDING", round_.clock.window_drawn
    if height < round_.clock.handraise_close:
        return "VERIFY_COLLECTION_OPEN", round_.clock.handraise_close
    return "VERIFIER_SELECTION_PENDING", round_.clock.assignment_deadline


def _updated_height(task: Task) -> int:
    latest = task.latest
    moves = latest.clock.opened, latest.selected_height, latest.reveal_height, latest.closed_height
    return max(*moves, task.finality_height)


def _finality(task: Task) -> Json:
    settlement = "FINALIZED" if task.effective.verdict in EXPLICIT else "REFUNDED"
    return {
        "settlement_status": f"SETTLEMENT_STATUS_{settlement if task.finality_height else 'NONE'}",
        "finality_status": f"TASK_FINALITY_STATUS_V1_{'FINAL' if task.finality_height else 'PENDING'}",
        "effective_verify_round": task.effective.number if task.finality_height else 0,
    }


def _statuses(chain: Chain, task: Task) -> Json:
    return {
        "task_id": task.facts.task_id,
        "task_phase": f"TASK_PHASE_{_phase(task)}",
        "assignment_status": "ASSIGNMENT_STATUS_WORKER_ASSIGNED",
        "receipt_status": "RECEIPT_STATUS_RECEIPT_ACCEPTED",
        "verification_status": f"VERIFICATION_STATUS_{_stage(task, chain.height)[0]}",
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
            created_height=task.rounds[1].clock.opened,
            task_finality_height=task.finality_height or None,
        ),
    }


def _locked(task: Task) -> Json:
    facts = task.facts
    return {
        "task_id": facts.task_id,
        "candidate_pool_snapshot_id": POOL_SNAPSHOT_ID,
        "winner_worker": facts.worker_address,
        "profile_execution_snapshot_hash": facts.profile_execution_snapshot_hash,
        "generation_params_digest": facts.generation_params_digest,
    }


def _round_results(task: Task) -> Json:
    hashes = {f"round{n}_facts_hash_or_zero32": facts_hash_or_zero(task.rounds.get(n)) for n in (1, 2)}
    outcome = task.challenge_outcome
    return hashes | ({"round2_outcome": f"ROUND_OUTCOME_V1_{outcome}"} if outcome else {})


def _round_summary(task: Task) -> Json | None:
    if not task.rounds[1].closed_height:
        return None
    closed = sum(1 for round_ in task.rounds.values() if round_.closed_height)
    return {
        "task_id": task.facts.task_id,
        "max_closed_round": closed,
        "open_round_count": len(task.rounds) - closed,
        "effective_verify_round": task.effective.number if task.rounds_closed_height else 0,
        **_round_results(task),
        **wide(
            challenge_open_height=task.rounds[1].closed_height if task.challenge_close_height else None,
            challenge_close_height=task.challenge_close_height or None,
            rounds_closed_height=task.rounds_closed_height or None,
        ),
    }


def _terminal(task: Task) -> Json:
    outcome = task.effective.outcome
    assert outcome is not None
    return {
        "task_hash": task.facts.task_hash,
        "terminal_phase": f"TASK_PHASE_{_phase(task)}",
        "verdict": f"TASK_VERDICT_{outcome.verdict}",
        "failure_class": f"TASK_FAILURE_CLASS_{outcome.failure_class}",
        "builder_set_id": BUILDER_SET_ID,
        "infer_receipt_ref_or_zero32": task.facts.infer_receipt_hash,
        **_order(task) | _locked(task) | _finality(task) | _round_results(task),
        **wide(
            generated_token_count=outcome.count,
            settlement_height=task.finality_height,
            compacted_height=task.compacted_height,
        ),
    }


def task(chain: Chain, task_id: bytes) -> Json:
    row = found(chain.tasks.get(task_id), "task")
    if row.compacted_height:
        return {"task": {"terminal": _terminal(row)}}
    core = {
        "user_address": _USER,
        "accepted_task_hash": row.facts.task_hash,
        "accepted_input_hash": row.facts.input_hash,
        "order_value": amount(_ORDER_VALUE),
        "accepted_payload_mode": "PAYLOAD_MODE_V1_PLAINTEXT",
        "objective_forgery_slash_bps_snapshot": 0,
        **_statuses(chain, row) | _order(row),
        **wide(evidence_retention_blocks_snapshot=chain.params.max_evidence_retention_blocks),
    }
    verifiers = {
        f"round{n}_verifier_assignment": verifier_assignment_state(chain, row.rounds.get(n)) for n in (1, 2)
    }
    active = {"core": core, **assignment(chain, task_id), "round_summary": _round_summary(row), **verifiers}
    return {"task": {"active": active}}


def stage(chain: Chain, task_id: bytes) -> Json:
    row = chain.task(task_id)
    return {"stage": _statuses(chain, row) | wide(next_deadline_height=_stage(row, chain.height)[1])}


def assignment(chain: Chain, task_id: bytes) -> Json:
    row = chain.task(task_id)
    settings, opened = row.rounds[1].profile.verification_profile, row.rounds[1].clock.opened
    view = {
        "judgment_function_version": settings.judgment_function_version,
        "evidence_schema_hash": row.facts.evidence_schema_hash,
        "canonical_encoding_version": settings.canonical_encoding_version,
        "metric_aggregate_proof_version": settings.metric_aggregate_proof_version,
        "assignment_status": "ASSIGNMENT_STATUS_WORKER_ASSIGNED",
        "worker_infer_timeout_slash_bps": 0,
        "result_reveal_missing_slash_bps": 0,
        "min_stake_snapshot": amount(chain.params.service_bond_min_initial),
        **wide(
            assign_accept_height=opened, assignment_randomness_height=opened, winner_confirm_height=opened
        ),
    }
    return {"assignment": _locked(row) | view}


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
    first = chain.round(task_id, 1)
    selection = {
        "task_id": task_id,
        "builder_set_id": BUILDER_SET_ID,
        "selected_task_builders": first.builders,
        "selected_task_builder_count": len(first.builders),
        "body_status": "STORED_BODY_STATUS_ACTIVE",
        **wide(created_height=first.clock.opened),
    }
    return {"selection": selection}


def cleanup(chain: Chain, task_id: bytes) -> Json:
    status = "COMPACTED" if found(chain.tasks.get(task_id), "task").compacted_height else "NOT_SCHEDULED"
    progress = {"task_id": task_id, "status": f"TASK_CLEANUP_STATUS_{status}"}
    return {"cleanup": progress | wide(visited_count=0, deleted_count=0)}


def active_tasks(chain: Chain, operator: str, page_token: bytes, limit: int) -> Json:
    """A duty is listed from the block that selects it to the block that closes its round."""
    node = chain.hub.nodes.get(operator)
    duties = [(task_id, chain.tasks[task_id]) for task_id in sorted(node.open_duties if node else ())]
    rows, page = paged(duties, page_token, limit)
    listed = [
        {
            "task_id": row.facts.task_id,
            "task_phase": f"TASK_PHASE_{_phase(row)}",
            "model_id": row.facts.model_id,
            "profile_version": row.facts.profile_version,
            **wide(created_height=row.rounds[1].clock.opened, updated_height=_updated_height(row)),
        }
        for row in rows
    ]
    return {"tasks": listed, "page": page}


def params(chain: Chain) -> Json:
    own = chain.params
    groups = {
        "schema_version": 1,
        "deadlines": wide(
            verify_open_deadline_blocks=own.verify_open_deadline_blocks,
            commit_window_blocks=own.commit_window_blocks,
            reveal_window_blocks=own.reveal_window_blocks,
            collection_window_blocks=own.collection_window_blocks,
            settle_margin_blocks=own.settle_margin_blocks,
            self_rescue_margin_blocks=own.self_rescue_margin_blocks,
        ),
        "weights": {
            "verifier_candidate_ratio_ppm": constants.WINDOW_RATIO_PPM,
            "verifier_candidate_window_min": constants.WINDOW_MIN,
            "verifier_candidate_window_max": constants.WINDOW_MAX,
            "selected_verifier_count": constants.VERIFIERS_PER_ROUND,
        },
        "verification": {"result_reveal_missing_slash_bps": 0},
        "evidence": wide(max_evidence_retention_blocks=own.max_evidence_retention_blocks),
        "cleanup": wide(task_terminal_summary_retention_blocks=own.task_terminal_summary_retention_blocks),
        "generation": wide(max_output_tokens=131_072),
        "challenge": {
            "max_verify_round": 2,
            "challenge_verifier_count": constants.VERIFIERS_PER_ROUND,
            **wide(
                candidate_window_delay_blocks=own.delta_w_blocks,
                handraise_window_blocks=own.challenge_handraise_window_blocks,
                assignment_delay_blocks=own.delta_w_blocks,
                commit_window_blocks=own.challenge_commit_window_blocks,
                reveal_window_blocks=own.challenge_reveal_window_blocks,
            ),
        },
    }
    return {"params": groups, "meta": wide(params_version=1, updated_height=1)}
