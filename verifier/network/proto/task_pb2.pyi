from verifier.network.proto import hub_pb2 as _hub_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class VerifyCommitV1(_message.Message):
    __slots__ = ("schema_version", "chain_id", "task_id", "verify_round", "verifier_operator_address", "service_authorization_nonce", "commit_hash", "expiry_height", "service_signature")
    SCHEMA_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHAIN_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ROUND_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    COMMIT_HASH_FIELD_NUMBER: _ClassVar[int]
    EXPIRY_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    schema_version: int
    chain_id: str
    task_id: bytes
    verify_round: int
    verifier_operator_address: str
    service_authorization_nonce: int
    commit_hash: bytes
    expiry_height: int
    service_signature: bytes
    def __init__(self, schema_version: _Optional[int] = ..., chain_id: _Optional[str] = ..., task_id: _Optional[bytes] = ..., verify_round: _Optional[int] = ..., verifier_operator_address: _Optional[str] = ..., service_authorization_nonce: _Optional[int] = ..., commit_hash: _Optional[bytes] = ..., expiry_height: _Optional[int] = ..., service_signature: _Optional[bytes] = ...) -> None: ...

class MetricSummaryV1(_message.Message):
    __slots__ = ("finite_count", "missing_compared_count", "mean_abs_logprob_diff_fp_1e6", "abs_logprob_diff_p95_fp_1e6", "abs_logprob_diff_p99_fp_1e6", "rank_delta_nonzero_rate_fp_1e6", "topk_jaccard_mean_fp_1e6", "union_js_p99_fp_1e6", "compared_topk_count", "compared_rank_count")
    FINITE_COUNT_FIELD_NUMBER: _ClassVar[int]
    MISSING_COMPARED_COUNT_FIELD_NUMBER: _ClassVar[int]
    MEAN_ABS_LOGPROB_DIFF_FP_1E6_FIELD_NUMBER: _ClassVar[int]
    ABS_LOGPROB_DIFF_P95_FP_1E6_FIELD_NUMBER: _ClassVar[int]
    ABS_LOGPROB_DIFF_P99_FP_1E6_FIELD_NUMBER: _ClassVar[int]
    RANK_DELTA_NONZERO_RATE_FP_1E6_FIELD_NUMBER: _ClassVar[int]
    TOPK_JACCARD_MEAN_FP_1E6_FIELD_NUMBER: _ClassVar[int]
    UNION_JS_P99_FP_1E6_FIELD_NUMBER: _ClassVar[int]
    COMPARED_TOPK_COUNT_FIELD_NUMBER: _ClassVar[int]
    COMPARED_RANK_COUNT_FIELD_NUMBER: _ClassVar[int]
    finite_count: int
    missing_compared_count: int
    mean_abs_logprob_diff_fp_1e6: int
    abs_logprob_diff_p95_fp_1e6: int
    abs_logprob_diff_p99_fp_1e6: int
    rank_delta_nonzero_rate_fp_1e6: int
    topk_jaccard_mean_fp_1e6: int
    union_js_p99_fp_1e6: int
    compared_topk_count: int
    compared_rank_count: int
    def __init__(self, finite_count: _Optional[int] = ..., missing_compared_count: _Optional[int] = ..., mean_abs_logprob_diff_fp_1e6: _Optional[int] = ..., abs_logprob_diff_p95_fp_1e6: _Optional[int] = ..., abs_logprob_diff_p99_fp_1e6: _Optional[int] = ..., rank_delta_nonzero_rate_fp_1e6: _Optional[int] = ..., topk_jaccard_mean_fp_1e6: _Optional[int] = ..., union_js_p99_fp_1e6: _Optional[int] = ..., compared_topk_count: _Optional[int] = ..., compared_rank_count: _Optional[int] = ...) -> None: ...

class ResultReceiptV3(_message.Message):
    __slots__ = ("schema_version", "chain_id", "task_id", "verify_round", "verifier_operator_address", "service_authorization_nonce", "generation_params_digest", "metric_root", "metric_summary", "aggregate_proof_hash", "verifier_evidence_bundle_hash", "verifier_evidence_manifest_size_bytes", "salt", "expiry_height", "service_signature", "verifier_value_root", "metric_leaf_count", "verifier_evidence_key_commitment")
    SCHEMA_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHAIN_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ROUND_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_PARAMS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    METRIC_ROOT_FIELD_NUMBER: _ClassVar[int]
    METRIC_SUMMARY_FIELD_NUMBER: _ClassVar[int]
    AGGREGATE_PROOF_HASH_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_EVIDENCE_BUNDLE_HASH_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_EVIDENCE_MANIFEST_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    EXPIRY_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_VALUE_ROOT_FIELD_NUMBER: _ClassVar[int]
    METRIC_LEAF_COUNT_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_EVIDENCE_KEY_COMMITMENT_FIELD_NUMBER: _ClassVar[int]
    schema_version: int
    chain_id: str
    task_id: bytes
    verify_round: int
    verifier_operator_address: str
    service_authorization_nonce: int
    generation_params_digest: bytes
    metric_root: bytes
    metric_summary: MetricSummaryV1
    aggregate_proof_hash: bytes
    verifier_evidence_bundle_hash: bytes
    verifier_evidence_manifest_size_bytes: int
    salt: bytes
    expiry_height: int
    service_signature: bytes
    verifier_value_root: bytes
    metric_leaf_count: int
    verifier_evidence_key_commitment: bytes
    def __init__(self, schema_version: _Optional[int] = ..., chain_id: _Optional[str] = ..., task_id: _Optional[bytes] = ..., verify_round: _Optional[int] = ..., verifier_operator_address: _Optional[str] = ..., service_authorization_nonce: _Optional[int] = ..., generation_params_digest: _Optional[bytes] = ..., metric_root: _Optional[bytes] = ..., metric_summary: _Optional[_Union[MetricSummaryV1, _Mapping]] = ..., aggregate_proof_hash: _Optional[bytes] = ..., verifier_evidence_bundle_hash: _Optional[bytes] = ..., verifier_evidence_manifest_size_bytes: _Optional[int] = ..., salt: _Optional[bytes] = ..., expiry_height: _Optional[int] = ..., service_signature: _Optional[bytes] = ..., verifier_value_root: _Optional[bytes] = ..., metric_leaf_count: _Optional[int] = ..., verifier_evidence_key_commitment: _Optional[bytes] = ...) -> None: ...

class EvidenceCommitmentV1(_message.Message):
    __slots__ = ("evidence_kind", "evidence_hash_or_root", "encoded_size_bytes")
    EVIDENCE_KIND_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_HASH_OR_ROOT_FIELD_NUMBER: _ClassVar[int]
    ENCODED_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    evidence_kind: int
    evidence_hash_or_root: bytes
    encoded_size_bytes: int
    def __init__(self, evidence_kind: _Optional[int] = ..., evidence_hash_or_root: _Optional[bytes] = ..., encoded_size_bytes: _Optional[int] = ...) -> None: ...

class InferReceiptV3(_message.Message):
    __slots__ = ("schema_version", "chain_id", "task_id", "task_hash", "worker_operator_address", "service_authorization_nonce", "generation_params_digest", "output_hash", "output_size_bytes", "required_evidence_commitments", "expiry_height", "service_signature", "generated_token_count", "output_leaf_count", "output_key_commitment", "worker_token_key_commitment", "worker_value_key_commitment", "ciphertext_output_root", "dispatch_ticket_hash")
    SCHEMA_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHAIN_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_HASH_FIELD_NUMBER: _ClassVar[int]
    WORKER_OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    GENERATION_PARAMS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_HASH_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    REQUIRED_EVIDENCE_COMMITMENTS_FIELD_NUMBER: _ClassVar[int]
    EXPIRY_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKEN_COUNT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_LEAF_COUNT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_KEY_COMMITMENT_FIELD_NUMBER: _ClassVar[int]
    WORKER_TOKEN_KEY_COMMITMENT_FIELD_NUMBER: _ClassVar[int]
    WORKER_VALUE_KEY_COMMITMENT_FIELD_NUMBER: _ClassVar[int]
    CIPHERTEXT_OUTPUT_ROOT_FIELD_NUMBER: _ClassVar[int]
    DISPATCH_TICKET_HASH_FIELD_NUMBER: _ClassVar[int]
    schema_version: int
    chain_id: str
    task_id: bytes
    task_hash: bytes
    worker_operator_address: str
    service_authorization_nonce: int
    generation_params_digest: bytes
    output_hash: bytes
    output_size_bytes: int
    required_evidence_commitments: _containers.RepeatedCompositeFieldContainer[EvidenceCommitmentV1]
    expiry_height: int
    service_signature: bytes
    generated_token_count: int
    output_leaf_count: int
    output_key_commitment: bytes
    worker_token_key_commitment: bytes
    worker_value_key_commitment: bytes
    ciphertext_output_root: bytes
    dispatch_ticket_hash: bytes
    def __init__(self, schema_version: _Optional[int] = ..., chain_id: _Optional[str] = ..., task_id: _Optional[bytes] = ..., task_hash: _Optional[bytes] = ..., worker_operator_address: _Optional[str] = ..., service_authorization_nonce: _Optional[int] = ..., generation_params_digest: _Optional[bytes] = ..., output_hash: _Optional[bytes] = ..., output_size_bytes: _Optional[int] = ..., required_evidence_commitments: _Optional[_Iterable[_Union[EvidenceCommitmentV1, _Mapping]]] = ..., expiry_height: _Optional[int] = ..., service_signature: _Optional[bytes] = ..., generated_token_count: _Optional[int] = ..., output_leaf_count: _Optional[int] = ..., output_key_commitment: _Optional[bytes] = ..., worker_token_key_commitment: _Optional[bytes] = ..., worker_value_key_commitment: _Optional[bytes] = ..., ciphertext_output_root: _Optional[bytes] = ..., dispatch_ticket_hash: _Optional[bytes] = ...) -> None: ...

class VerifierHandraiseV1(_message.Message):
    __slots__ = ("schema_version", "chain_id", "task_id", "verify_round", "infer_receipt_hash", "output_hash", "model_id", "profile_version", "member", "duty", "service_authorization_nonce", "expiry_height", "service_signature", "recipient_pubkey")
    class Member(_message.Message):
        __slots__ = ("candidate_pool_snapshot_id", "slot", "slot_version", "operator_address")
        CANDIDATE_POOL_SNAPSHOT_ID_FIELD_NUMBER: _ClassVar[int]
        SLOT_FIELD_NUMBER: _ClassVar[int]
        SLOT_VERSION_FIELD_NUMBER: _ClassVar[int]
        OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
        candidate_pool_snapshot_id: bytes
        slot: int
        slot_version: int
        operator_address: str
        def __init__(self, candidate_pool_snapshot_id: _Optional[bytes] = ..., slot: _Optional[int] = ..., slot_version: _Optional[int] = ..., operator_address: _Optional[str] = ...) -> None: ...
    SCHEMA_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHAIN_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ROUND_FIELD_NUMBER: _ClassVar[int]
    INFER_RECEIPT_HASH_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_HASH_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    PROFILE_VERSION_FIELD_NUMBER: _ClassVar[int]
    MEMBER_FIELD_NUMBER: _ClassVar[int]
    DUTY_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    EXPIRY_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    RECIPIENT_PUBKEY_FIELD_NUMBER: _ClassVar[int]
    schema_version: int
    chain_id: str
    task_id: bytes
    verify_round: int
    infer_receipt_hash: bytes
    output_hash: bytes
    model_id: bytes
    profile_version: int
    member: VerifierHandraiseV1.Member
    duty: int
    service_authorization_nonce: int
    expiry_height: int
    service_signature: bytes
    recipient_pubkey: bytes
    def __init__(self, schema_version: _Optional[int] = ..., chain_id: _Optional[str] = ..., task_id: _Optional[bytes] = ..., verify_round: _Optional[int] = ..., infer_receipt_hash: _Optional[bytes] = ..., output_hash: _Optional[bytes] = ..., model_id: _Optional[bytes] = ..., profile_version: _Optional[int] = ..., member: _Optional[_Union[VerifierHandraiseV1.Member, _Mapping]] = ..., duty: _Optional[int] = ..., service_authorization_nonce: _Optional[int] = ..., expiry_height: _Optional[int] = ..., service_signature: _Optional[bytes] = ..., recipient_pubkey: _Optional[bytes] = ...) -> None: ...

class MsgSubmitVerifyCommit(_message.Message):
    __slots__ = ("commit", "submitter_address")
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    SUBMITTER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    commit: VerifyCommitV1
    submitter_address: str
    def __init__(self, commit: _Optional[_Union[VerifyCommitV1, _Mapping]] = ..., submitter_address: _Optional[str] = ...) -> None: ...

class MsgSubmitVerifyResult(_message.Message):
    __slots__ = ("receipt", "submitter_address")
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    SUBMITTER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    receipt: ResultReceiptV3
    submitter_address: str
    def __init__(self, receipt: _Optional[_Union[ResultReceiptV3, _Mapping]] = ..., submitter_address: _Optional[str] = ...) -> None: ...

class MsgReportDataUnavailable(_message.Message):
    __slots__ = ("task_id", "verify_round", "unavailable_task_builder_bitmap", "submitter_address", "evidence_kind", "reason")
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ROUND_FIELD_NUMBER: _ClassVar[int]
    UNAVAILABLE_TASK_BUILDER_BITMAP_FIELD_NUMBER: _ClassVar[int]
    SUBMITTER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_KIND_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    task_id: bytes
    verify_round: int
    unavailable_task_builder_bitmap: bytes
    submitter_address: str
    evidence_kind: int
    reason: int
    def __init__(self, task_id: _Optional[bytes] = ..., verify_round: _Optional[int] = ..., unavailable_task_builder_bitmap: _Optional[bytes] = ..., submitter_address: _Optional[str] = ..., evidence_kind: _Optional[int] = ..., reason: _Optional[int] = ...) -> None: ...

class MsgOpenChallengeRound(_message.Message):
    __slots__ = ("task_id", "max_total_debit", "opener_address")
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    MAX_TOTAL_DEBIT_FIELD_NUMBER: _ClassVar[int]
    OPENER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    task_id: bytes
    max_total_debit: _hub_pb2.Amount
    opener_address: str
    def __init__(self, task_id: _Optional[bytes] = ..., max_total_debit: _Optional[_Union[_hub_pb2.Amount, _Mapping]] = ..., opener_address: _Optional[str] = ...) -> None: ...
