"""Every case of TrueOpen's encoding vectors, through the product's own code."""

from dataclasses import fields

import numpy as np
import pytest

from support.shared import vectors
from support.values import values_from_rows
from verifier.models.profiles import load_profile
from verifier.protocol import framing, messages, metric_tree, trees, worker
from verifier.protocol.addresses import address_bytes
from verifier.protocol.bundles import Artifact, BundleManifest, bundle_hash
from verifier.protocol.comparison import Comparison
from verifier.protocol.generation import GenerationParams, generation_params_digest
from verifier.protocol.profile import (
    EvidenceKind,
    MetricSpec,
    Profile,
    VerificationProfile,
    derive_evidence_schema_hash,
    derive_model_id,
)
from verifier.protocol.signatures import SigningKey, account_address, verify_signature
from verifier.protocol.summary import MetricSummary
from verifier.protocol.values import Scope, top_k_hashes, verifier_leaf_hashes, verifier_value_root
from verifier.protocol.worker_values import decode_worker_values, encode_worker_values, worker_value_root

FILES = "primitives", "signatures", "task", "verifier", "chain", "phase1"
# The network's tests reproduce the dispatch stream's messages and the support confirmation.
ELSEWHERE = (
    "stream_",
    "open_verify_",
    "assignment_notice_",
    "result_notice_",
    "support_",
    "verifier_handraise_bytes",
)
CASES = [
    case
    for name in FILES
    for case in vectors(name)["cases"]
    if not case["op"].startswith(ELSEWHERE)
    and (name == "phase1" or case["op"] not in ("output_chunk_digest", "output_fin_digest"))  # wire v0.3's
]


class Inputs(dict):
    """A case's inputs as attributes, with hashes and `_hex` keys as bytes."""

    def __getattr__(self, name):
        value = self[name]
        is_hex = isinstance(value, str) and (name.endswith("_hex") or len(value) == 64)
        return bytes.fromhex(value) if is_hex else value

    def build(self, kind, **given):
        names = kind.model_fields if hasattr(kind, "model_fields") else [field.name for field in fields(kind)]
        return kind(**{name: getattr(self, name) for name in names if name in self} | given)

    @property
    def scope(self):
        operator = self.get("worker_address") or self.get("verifier_address") or self["producer_operator"]
        return self.build(Scope, operator=operator, verify_round=self.get("verify_round", 1))

    def leaves(self, rows):
        keys = "token_id", "logprob_fp_1e6", "rank", "topk", "missing", "finite"
        return values_from_rows([[row[key] for key in keys] for row in rows], self.required_top_k)


def item(typed):
    ((kind, value),) = typed.items()
    return {
        "hex": bytes.fromhex,
        "str": str.encode,
        "u32": framing.u32,
        "u64": framing.u64,
        "bool": framing.flag,
        "frame": lambda items: framing.frame(*map(item, items)),
        "repeat": lambda pair: bytes.fromhex(pair[0]) * pair[1],
    }[kind](value)


def hashes(hex_digests):
    return trees.as_hashes([bytes.fromhex(digest) for digest in hex_digests])


def evidence_schema_hash(i):
    schema = {"schema_version": i.schema_version, "required_infer_evidence": i.required_infer_evidence}
    settings = i.build(VerificationProfile, evidence_schema=schema, evidence_schema_hash=bytes(32))
    bounds = load_profile("qwen3.8-27b-fp8").profile.verification_thresholds
    return derive_evidence_schema_hash(
        i.build(
            Profile, verification_profile=settings, manifest_hash=bytes(32), verification_thresholds=bounds
        )
    )


def metric_leaf_hash(i):
    def one(name, dtype=np.int64):
        return None if i[name] is None else np.array([i[name]], dtype)

    leaf = Comparison(
        i.required_top_k,
        *map(one, ("emitted_token_id", "worker_logprob_fp_1e6", "verifier_logprob_fp_1e6")),
        *map(one, ("worker_rank", "verifier_rank", "topk_jaccard_fp_1e6", "union_js_fp_1e6")),
        one("missing", bool),
        one("finite", bool),
    )
    binding = i.build(metric_tree.Binding)
    return metric_tree.metric_leaf_hashes(binding, leaf, i.verifier_value_root, i.output_position).tobytes()


def aggregate_proof_hash(i):
    binding = i.build(metric_tree.Binding, task_hash=b"", verify_round=1, metric_aggregate_proof_version="")
    spec = MetricSpec(**i.metrics)
    return framing.digest(
        metric_tree.aggregate_proof(binding, spec, i.metric_root, i.metric_leaf_count, i.metric_summary_hash)
    )


def reveal(i):
    summaries = [MetricSummary(**c["inputs"]["summary"]) for c in CASES if c["op"] == "metric_summary_hash"]
    summary = i.get("summary") or next(s for s in summaries if s.hash() == i.metric_summary_hash)
    unhashed = {"service_authorization_nonce": 0, "expiry_height": 0, "salt": bytes(32)}
    return Inputs(unhashed | i).build(
        messages.ResultReceipt, verifier_operator_address=i.verifier_address, metric_summary=summary
    )


def worker_values_bytes(i):
    data = encode_worker_values(i.scope, i.leaves(i["values"]))
    decoded = decode_worker_values(i.scope, data, len(i["values"]), i.required_top_k)
    return encode_worker_values(i.scope, decoded)


def sign_message(i):
    message = i.message_hex if "message_hex" in i else i["message_utf8"].encode()
    return SigningKey(i.private_key_hex).sign(framing.digest(message))


OPERATIONS = {
    "h_v1": lambda i: framing.hash_payload(i.domain, item(i.payload)),
    "h_fields": lambda i: framing.hash_fields(i.domain, *map(item, i.fields)),
    "repeated": lambda i: framing.repeated([item(element) for element in i.elements]),
    "optional": lambda i: framing.optional(i.value and item(i.value)),
    "merkle_root": lambda i: trees.merkle_root(i.domain, hashes(i["leaves"])),
    "mmr_root": lambda i: trees.mmr_root(i.domain, [leaf.encode() for leaf in i.leaves_utf8]),
    "canonical_json": lambda i: framing.canonical_json(i.value),
    "public_key": lambda i: SigningKey(i.private_key_hex).public_key,
    "account_address": lambda i: account_address(i.pubkey_hex),
    "address_bytes": lambda i: address_bytes(i.address),
    "sign_digest": lambda i: SigningKey(i.private_key_hex).sign(i.digest),
    "sign_message": sign_message,
    "verify_digest": lambda i: verify_signature(i.pubkey_hex, i.digest, i.signature_hex),
    "signature_digest": lambda i: framing.digest(i.signature_hex),
    "output_fin_digest": lambda i: worker.output_end_digest(
        i.chain_id, i.task_hash, i.dispatch_ticket_hash, i.final_seq, i.output_mmr_root, i.finish_reason
    ),
    "output_chunk_digest": lambda i: worker.output_chunk_digest(
        i.chain_id, i.task_hash, i.dispatch_ticket_hash, i.seq, i.mmr_root
    ),
    "input_token_count": lambda i: worker.input_token_count(i.encoded_size_bytes, i.generated_token_count),
    "model_id": lambda i: derive_model_id(i.chain_id, i.provider, i.repo_id, i.proposer_address),
    "task_id": lambda i: worker.derive_task_id(i.session_id, i.order_sequence),
    "output_hash": lambda i: worker.output_hash([chunk.encode() for chunk in i.chunks_utf8]),
    "generation_params_bytes": lambda i: GenerationParams(**i.params).canonical(),
    "generation_params_digest": lambda i: generation_params_digest(GenerationParams(**i.params).canonical()),
    "evidence_schema_hash": evidence_schema_hash,
    "evidence_commitments_hash": lambda i: worker.evidence_commitments_hash(
        tuple(worker.EvidenceCommitment(**commitment) for commitment in i["items"])
    ),
    "infer_receipt_digest": lambda i: i.build(
        worker.InferReceipt, worker_operator_address=i.worker_address, required_evidence_commitments=()
    ).digest_over(i.evidence_commitments_hash),
    "token_ids_bytes": lambda i: worker.encode_token_ids(i.token_ids),
    "input_token_ids_hash": lambda i: worker.input_token_ids_hash(worker.encode_token_ids(i.token_ids)),
    "generated_token_ids_hash": lambda i: worker.generated_token_ids_hash(
        worker.encode_token_ids(i.token_ids)
    ),
    "evidence_bundle_hash": lambda i: bundle_hash(
        BundleManifest.of(
            i.scope,
            EvidenceKind[i.evidence_kind],
            i.evidence_schema_hash,
            tuple(Artifact(**artifact) for artifact in i.artifacts),
        ).canonical()
    ),
    "worker_token_commitment": lambda i: i.build(worker.TokenOpening, scope=i.scope).commitment(
        i.finish_reason
    ),
    "worker_values_bytes": worker_values_bytes,
    "worker_value_root": lambda i: worker_value_root(i.scope, i.leaves(i["values"])),
    "worker_value_commitment": lambda i: worker.value_commitment(
        i.scope, i.evidence_schema_hash, i.worker_value_root, i.worker_values_encoded_size_bytes
    ),
    "verifier_topk_hash": lambda i: top_k_hashes(
        values_from_rows([(0, 0, 0, i.topk, False, bool(i.topk))], 2)
    ).tobytes(),
    "verifier_value_leaf_hash": lambda i: verifier_leaf_hashes(
        i.scope, i.leaves([i.value]), i.value["position"]
    ).tobytes(),
    "verifier_value_root": lambda i: verifier_value_root(i.scope, i.leaves(i["values"])),
    "result_commitment": lambda i: messages.result_commitment(i.scope, i.verifier_value_root, i.salt),
    "metric_leaf_hash": metric_leaf_hash,
    "metric_root": lambda i: metric_tree.metric_root(hashes(i["leaves"])),
    "metric_summary_hash": lambda i: MetricSummary(**i.summary).hash(),
    "aggregate_proof_hash": aggregate_proof_hash,
    "commit_key": lambda i: messages.commit_key(i.chain_id, i.task_id, i.verify_round, i.verifier_address),
    "verify_commit_digest": lambda i: i.build(
        messages.VerifyCommit, verifier_operator_address=i.verifier_address
    ).signing_digest(),
    "verifier_handraise_digest": lambda i: i.build(
        messages.Handraise, member=i.build(messages.Member, operator_address=i.verifier_address)
    ).signing_digest(),
    "data_unavailable_report_digest": lambda i: messages.report_digest(
        i.chain_id, i.task_id, i.verify_round, i.verifier_address, i.bitmap_hex, i.service_authorization_nonce
    ),
    "result_payload_hash": lambda i: reveal(i).payload_hash(
        i.task_hash, i.selected_verifier_index, i.infer_receipt_hash, i.profile_execution_snapshot_hash
    ),
    "result_receipt_digest": lambda i: reveal(i).signing_digest(),
}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_golden_value_is_reproduced(case):
    operation, inputs = OPERATIONS[case["op"]], Inputs(case["inputs"])
    if case.get("reject"):
        with pytest.raises(ValueError):
            operation(inputs)
        return
    result = operation(inputs)
    if "expected_sha256" in case:
        assert (framing.digest(result).hex(), len(result)) == (case["expected_sha256"], case["size"])
    elif "expected_prefix" in case:
        assert result.hex().startswith(case["expected_prefix"])
    else:
        assert (result.hex() if isinstance(result, bytes) else result) == case["expected"]
