"""Digests of our own making, so that a clone without upstream's vectors still catches a change to the wire.

They were pinned while this code reproduced every vector of wire v0.6.1 (github.com/TrueOpen/wire, under
testdata/). Upstream has no vector for the evidence digest. Change one only when the wire changes.
"""

import json
from pathlib import Path

import pytest

from support.values import values_from_rows
from verifier.devnet.commit import Generation, Worker, commit_task
from verifier.models.profiles import load_profile
from verifier.protocol import messages, worker
from verifier.protocol.bundles import bundle_hash
from verifier.protocol.framing import digest
from verifier.protocol.generation import DecodingParams, FinishReason
from verifier.protocol.result import build_result
from verifier.protocol.signatures import SigningKey
from verifier.protocol.value_evidence import CommittedLeaves
from verifier.protocol.values import verifier_value_root

PINNED = json.loads(Path(__file__).with_name("own_vectors.json").read_bytes())
PROFILE = load_profile("qwen3.8-27b-fp8").profile
KEY, SALT, TICKET = SigningKey(b"\x01" * 32), b"\x02" * 32, b"\x03" * 32


def values(first_id, step, last_logprob):
    top = [(first_id + place, -step * (place + 1)) for place in range(20)]
    rows = [
        (7, -step, 1, top, False, True),
        (8, 0, 0, [], True, False),
        (99, last_logprob, 0, top, False, True),
    ]
    return values_from_rows(rows, 20)


def digests():
    theirs, ours = values(7, 250_000, 2**63 - 1), values(5, 260_001, -9_000_000)
    decoding = DecodingParams(sampling_enabled=True, seed=2**64 - 1, stop_sequences=("\n", "é\u2028"))
    generation = Generation(
        b"in", [1, 2], [7, 8, 99], theirs, b"out" * 200, FinishReason.STOP_SEQUENCE, 9, decoding
    )
    task = commit_task(generation, PROFILE, Worker(KEY.address, KEY), chain_id="pinned-1", session_id=SALT)
    # The devnet makes the ticket up, so it is fixed here.
    receipt = task.output.receipt.replace(dispatch_ticket_hash=TICKET)
    facts, operator = task.facts.replace(verify_round=2), SigningKey(SALT).address
    scope, duty = facts.verifier_scope(operator), (facts.chain_id, facts.task_id, 2, operator)
    root = verifier_value_root(scope, ours)
    reveal = build_result(facts, PROFILE, operator, ours, root, theirs).reveal(SALT, 4, 900)
    commit_hash = messages.result_commitment(scope, root, SALT)
    commit = messages.VerifyCommit(
        commit_hash=commit_hash,
        **{name: value for name, value in reveal if name in messages._DutyMessage.model_fields},
    )
    hand = messages.Handraise(
        **{
            name: value
            for name, value in facts
            if name in messages.Handraise.model_fields and name != "infer_receipt_hash"
        },
        infer_receipt_hash=receipt.signing_digest(),
        member=messages.Member(
            candidate_pool_snapshot_id=SALT, slot=5, slot_version=6, operator_address=operator
        ),
        service_authorization_nonce=4,
        expiry_height=800,
    )
    output = facts.chain_id, facts.task_hash, TICKET, 2, facts.output_hash
    return {
        "task_id": facts.task_id,
        "generation_params_digest": facts.generation_params_digest,
        "output_hash": facts.output_hash,
        "output_chunk_digest": worker.output_chunk_digest(*output),
        "output_end_digest": worker.output_end_digest(*output, FinishReason.STOP_SEQUENCE),
        "worker_values_sha256": digest(task.values.artifacts["worker_values"]),
        "token_bundle_hash": bundle_hash(task.tokens.manifest),
        "evidence_commitments_hash": worker.evidence_commitments_hash(facts.required_evidence_commitments),
        "infer_receipt_hash": receipt.signing_digest(),
        "handraise_signature": hand.signed_with(KEY).service_signature,
        "verifier_value_root": root,
        "commit_key": messages.commit_key(*duty),
        "commit_digest": commit.signing_digest(),
        "metric_root": reveal.metric_root,
        "metric_summary_hash": reveal.metric_summary.hash(),
        "reveal_digest": reveal.signing_digest(),
        "result_payload_hash": reveal.payload_hash(facts.task_hash, 1, receipt.signing_digest(), SALT),
        "last_resort_digest": build_result(facts, PROFILE, operator, ours, root, None)
        .reveal(SALT, 4, 900)
        .signing_digest(),
        "report_digest": messages.report_digest(*duty, messages.builder_bitmap([0, 9], 10), 4),
        "value_evidence_digest": CommittedLeaves.of_reveal(facts, PROFILE, theirs, reveal, ours)
        .evidence([0, 2])
        .digest(facts.chain_id),
    }


@pytest.mark.parametrize("name", PINNED)
def test_a_pinned_digest_is_unchanged(name):
    assert digests()[name].hex() == PINNED[name]
