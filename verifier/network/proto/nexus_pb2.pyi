from verifier.network.proto import dispatch_pb2 as _dispatch_pb2
from verifier.network.proto import task_pb2 as _task_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TaskDataObjectRefV1(_message.Message):
    __slots__ = ("task_hash", "session_id", "task_id", "object_kind", "content_hash", "evidence_producer_kind", "verify_round", "producer_operator", "evidence_kind")
    TASK_HASH_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    OBJECT_KIND_FIELD_NUMBER: _ClassVar[int]
    CONTENT_HASH_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_PRODUCER_KIND_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ROUND_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_OPERATOR_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_KIND_FIELD_NUMBER: _ClassVar[int]
    task_hash: str
    session_id: str
    task_id: str
    object_kind: int
    content_hash: str
    evidence_producer_kind: int
    verify_round: int
    producer_operator: str
    evidence_kind: int
    def __init__(self, task_hash: _Optional[str] = ..., session_id: _Optional[str] = ..., task_id: _Optional[str] = ..., object_kind: _Optional[int] = ..., content_hash: _Optional[str] = ..., evidence_producer_kind: _Optional[int] = ..., verify_round: _Optional[int] = ..., producer_operator: _Optional[str] = ..., evidence_kind: _Optional[int] = ...) -> None: ...

class OutputFinV1(_message.Message):
    __slots__ = ("final_seq", "output_mmr_root", "finish_reason", "worker_signature", "dispatch_ticket_hash")
    FINAL_SEQ_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_MMR_ROOT_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    WORKER_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    DISPATCH_TICKET_HASH_FIELD_NUMBER: _ClassVar[int]
    final_seq: int
    output_mmr_root: bytes
    finish_reason: int
    worker_signature: bytes
    dispatch_ticket_hash: bytes
    def __init__(self, final_seq: _Optional[int] = ..., output_mmr_root: _Optional[bytes] = ..., finish_reason: _Optional[int] = ..., worker_signature: _Optional[bytes] = ..., dispatch_ticket_hash: _Optional[bytes] = ...) -> None: ...

class TaskDataObjectMetadataV1(_message.Message):
    __slots__ = ("object_ref", "size_bytes", "media_type", "readiness", "chunk_lengths", "output_leaf_count", "fin")
    OBJECT_REF_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEDIA_TYPE_FIELD_NUMBER: _ClassVar[int]
    READINESS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_LEAF_COUNT_FIELD_NUMBER: _ClassVar[int]
    FIN_FIELD_NUMBER: _ClassVar[int]
    object_ref: TaskDataObjectRefV1
    size_bytes: int
    media_type: str
    readiness: int
    chunk_lengths: _containers.RepeatedScalarFieldContainer[int]
    output_leaf_count: int
    fin: OutputFinV1
    def __init__(self, object_ref: _Optional[_Union[TaskDataObjectRefV1, _Mapping]] = ..., size_bytes: _Optional[int] = ..., media_type: _Optional[str] = ..., readiness: _Optional[int] = ..., chunk_lengths: _Optional[_Iterable[int]] = ..., output_leaf_count: _Optional[int] = ..., fin: _Optional[_Union[OutputFinV1, _Mapping]] = ...) -> None: ...

class EvidenceBundleSummaryV1(_message.Message):
    __slots__ = ("evidence_manifest_hash", "evidence_schema_hash", "artifact_count", "artifact_total_size_bytes", "manifest_size_bytes")
    EVIDENCE_MANIFEST_HASH_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_SCHEMA_HASH_FIELD_NUMBER: _ClassVar[int]
    ARTIFACT_COUNT_FIELD_NUMBER: _ClassVar[int]
    ARTIFACT_TOTAL_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MANIFEST_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    evidence_manifest_hash: str
    evidence_schema_hash: str
    artifact_count: int
    artifact_total_size_bytes: int
    manifest_size_bytes: int
    def __init__(self, evidence_manifest_hash: _Optional[str] = ..., evidence_schema_hash: _Optional[str] = ..., artifact_count: _Optional[int] = ..., artifact_total_size_bytes: _Optional[int] = ..., manifest_size_bytes: _Optional[int] = ...) -> None: ...

class ByteRangeV1(_message.Message):
    __slots__ = ("offset", "length")
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    offset: int
    length: int
    def __init__(self, offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class TaskDataRequestAuthV1(_message.Message):
    __slots__ = ("schema_version", "chain_id", "builder_operator_address", "rpc_method", "body_digest", "requester_kind", "requester_address", "service_authorization_nonce", "request_nonce", "expiry_height", "signature")
    SCHEMA_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHAIN_ID_FIELD_NUMBER: _ClassVar[int]
    BUILDER_OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    RPC_METHOD_FIELD_NUMBER: _ClassVar[int]
    BODY_DIGEST_FIELD_NUMBER: _ClassVar[int]
    REQUESTER_KIND_FIELD_NUMBER: _ClassVar[int]
    REQUESTER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_NONCE_FIELD_NUMBER: _ClassVar[int]
    EXPIRY_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    schema_version: int
    chain_id: str
    builder_operator_address: str
    rpc_method: str
    body_digest: str
    requester_kind: int
    requester_address: str
    service_authorization_nonce: int
    request_nonce: bytes
    expiry_height: int
    signature: bytes
    def __init__(self, schema_version: _Optional[int] = ..., chain_id: _Optional[str] = ..., builder_operator_address: _Optional[str] = ..., rpc_method: _Optional[str] = ..., body_digest: _Optional[str] = ..., requester_kind: _Optional[int] = ..., requester_address: _Optional[str] = ..., service_authorization_nonce: _Optional[int] = ..., request_nonce: _Optional[bytes] = ..., expiry_height: _Optional[int] = ..., signature: _Optional[bytes] = ...) -> None: ...

class BuilderStorageConfirmationV1(_message.Message):
    __slots__ = ("schema_version", "chain_id", "builder_operator_address", "service_authorization_nonce", "object_ref", "size_bytes", "artifact_total_size_bytes", "retention_until_height", "service_signature")
    SCHEMA_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHAIN_ID_FIELD_NUMBER: _ClassVar[int]
    BUILDER_OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    OBJECT_REF_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ARTIFACT_TOTAL_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    RETENTION_UNTIL_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    schema_version: int
    chain_id: str
    builder_operator_address: str
    service_authorization_nonce: int
    object_ref: TaskDataObjectRefV1
    size_bytes: int
    artifact_total_size_bytes: int
    retention_until_height: int
    service_signature: bytes
    def __init__(self, schema_version: _Optional[int] = ..., chain_id: _Optional[str] = ..., builder_operator_address: _Optional[str] = ..., service_authorization_nonce: _Optional[int] = ..., object_ref: _Optional[_Union[TaskDataObjectRefV1, _Mapping]] = ..., size_bytes: _Optional[int] = ..., artifact_total_size_bytes: _Optional[int] = ..., retention_until_height: _Optional[int] = ..., service_signature: _Optional[bytes] = ...) -> None: ...

class GetTaskDataMetadataRequest(_message.Message):
    __slots__ = ("object_ref", "request_auth")
    OBJECT_REF_FIELD_NUMBER: _ClassVar[int]
    REQUEST_AUTH_FIELD_NUMBER: _ClassVar[int]
    object_ref: TaskDataObjectRefV1
    request_auth: TaskDataRequestAuthV1
    def __init__(self, object_ref: _Optional[_Union[TaskDataObjectRefV1, _Mapping]] = ..., request_auth: _Optional[_Union[TaskDataRequestAuthV1, _Mapping]] = ...) -> None: ...

class GetTaskDataMetadataResponse(_message.Message):
    __slots__ = ("metadata", "evidence_bundle", "infer_receipt", "retain_until_height")
    METADATA_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_BUNDLE_FIELD_NUMBER: _ClassVar[int]
    INFER_RECEIPT_FIELD_NUMBER: _ClassVar[int]
    RETAIN_UNTIL_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    metadata: TaskDataObjectMetadataV1
    evidence_bundle: EvidenceBundleSummaryV1
    infer_receipt: _task_pb2.InferReceiptV3
    retain_until_height: int
    def __init__(self, metadata: _Optional[_Union[TaskDataObjectMetadataV1, _Mapping]] = ..., evidence_bundle: _Optional[_Union[EvidenceBundleSummaryV1, _Mapping]] = ..., infer_receipt: _Optional[_Union[_task_pb2.InferReceiptV3, _Mapping]] = ..., retain_until_height: _Optional[int] = ...) -> None: ...

class FetchTaskDataRequest(_message.Message):
    __slots__ = ("object_ref", "range", "request_auth")
    OBJECT_REF_FIELD_NUMBER: _ClassVar[int]
    RANGE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_AUTH_FIELD_NUMBER: _ClassVar[int]
    object_ref: TaskDataObjectRefV1
    range: ByteRangeV1
    request_auth: TaskDataRequestAuthV1
    def __init__(self, object_ref: _Optional[_Union[TaskDataObjectRefV1, _Mapping]] = ..., range: _Optional[_Union[ByteRangeV1, _Mapping]] = ..., request_auth: _Optional[_Union[TaskDataRequestAuthV1, _Mapping]] = ...) -> None: ...

class FetchTaskDataResponse(_message.Message):
    __slots__ = ("header", "chunk")
    class Header(_message.Message):
        __slots__ = ("object_ref", "total_size_bytes", "media_type", "served_range")
        OBJECT_REF_FIELD_NUMBER: _ClassVar[int]
        TOTAL_SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        MEDIA_TYPE_FIELD_NUMBER: _ClassVar[int]
        SERVED_RANGE_FIELD_NUMBER: _ClassVar[int]
        object_ref: TaskDataObjectRefV1
        total_size_bytes: int
        media_type: str
        served_range: ByteRangeV1
        def __init__(self, object_ref: _Optional[_Union[TaskDataObjectRefV1, _Mapping]] = ..., total_size_bytes: _Optional[int] = ..., media_type: _Optional[str] = ..., served_range: _Optional[_Union[ByteRangeV1, _Mapping]] = ...) -> None: ...
    class Chunk(_message.Message):
        __slots__ = ("offset", "data", "eof")
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        DATA_FIELD_NUMBER: _ClassVar[int]
        EOF_FIELD_NUMBER: _ClassVar[int]
        offset: int
        data: bytes
        eof: bool
        def __init__(self, offset: _Optional[int] = ..., data: _Optional[bytes] = ..., eof: bool = ...) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: FetchTaskDataResponse.Header
    chunk: FetchTaskDataResponse.Chunk
    def __init__(self, header: _Optional[_Union[FetchTaskDataResponse.Header, _Mapping]] = ..., chunk: _Optional[_Union[FetchTaskDataResponse.Chunk, _Mapping]] = ...) -> None: ...

class UploadTaskResultObjectRequest(_message.Message):
    __slots__ = ("header", "chunk")
    class Header(_message.Message):
        __slots__ = ("object_ref", "size_bytes", "media_type", "request_auth")
        OBJECT_REF_FIELD_NUMBER: _ClassVar[int]
        SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
        MEDIA_TYPE_FIELD_NUMBER: _ClassVar[int]
        REQUEST_AUTH_FIELD_NUMBER: _ClassVar[int]
        object_ref: TaskDataObjectRefV1
        size_bytes: int
        media_type: str
        request_auth: TaskDataRequestAuthV1
        def __init__(self, object_ref: _Optional[_Union[TaskDataObjectRefV1, _Mapping]] = ..., size_bytes: _Optional[int] = ..., media_type: _Optional[str] = ..., request_auth: _Optional[_Union[TaskDataRequestAuthV1, _Mapping]] = ...) -> None: ...
    HEADER_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    header: UploadTaskResultObjectRequest.Header
    chunk: bytes
    def __init__(self, header: _Optional[_Union[UploadTaskResultObjectRequest.Header, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class UploadTaskResultObjectResponse(_message.Message):
    __slots__ = ("accepted", "idempotent", "metadata")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENT_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    accepted: bool
    idempotent: bool
    metadata: TaskDataObjectMetadataV1
    def __init__(self, accepted: bool = ..., idempotent: bool = ..., metadata: _Optional[_Union[TaskDataObjectMetadataV1, _Mapping]] = ...) -> None: ...

class FinalizeVerifierEvidenceRequest(_message.Message):
    __slots__ = ("task_hash", "session_id", "task_id", "verify_round", "verifier_operator", "receipt", "request_auth")
    TASK_HASH_FIELD_NUMBER: _ClassVar[int]
    SESSION_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ROUND_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_OPERATOR_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_AUTH_FIELD_NUMBER: _ClassVar[int]
    task_hash: str
    session_id: str
    task_id: str
    verify_round: int
    verifier_operator: str
    receipt: _task_pb2.ResultReceiptV3
    request_auth: TaskDataRequestAuthV1
    def __init__(self, task_hash: _Optional[str] = ..., session_id: _Optional[str] = ..., task_id: _Optional[str] = ..., verify_round: _Optional[int] = ..., verifier_operator: _Optional[str] = ..., receipt: _Optional[_Union[_task_pb2.ResultReceiptV3, _Mapping]] = ..., request_auth: _Optional[_Union[TaskDataRequestAuthV1, _Mapping]] = ...) -> None: ...

class FinalizeVerifierEvidenceResponse(_message.Message):
    __slots__ = ("accepted", "idempotent", "evidence_bundle_confirmation")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENT_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_BUNDLE_CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    accepted: bool
    idempotent: bool
    evidence_bundle_confirmation: BuilderStorageConfirmationV1
    def __init__(self, accepted: bool = ..., idempotent: bool = ..., evidence_bundle_confirmation: _Optional[_Union[BuilderStorageConfirmationV1, _Mapping]] = ...) -> None: ...

class SubmitVerifyCommitRequest(_message.Message):
    __slots__ = ("commit",)
    COMMIT_FIELD_NUMBER: _ClassVar[int]
    commit: _task_pb2.VerifyCommitV1
    def __init__(self, commit: _Optional[_Union[_task_pb2.VerifyCommitV1, _Mapping]] = ...) -> None: ...

class SubmitVerifyCommitResponse(_message.Message):
    __slots__ = ("relay_accepted", "commit_key", "verify_commit_signing_digest", "idempotent")
    RELAY_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    COMMIT_KEY_FIELD_NUMBER: _ClassVar[int]
    VERIFY_COMMIT_SIGNING_DIGEST_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENT_FIELD_NUMBER: _ClassVar[int]
    relay_accepted: bool
    commit_key: str
    verify_commit_signing_digest: str
    idempotent: bool
    def __init__(self, relay_accepted: bool = ..., commit_key: _Optional[str] = ..., verify_commit_signing_digest: _Optional[str] = ..., idempotent: bool = ...) -> None: ...

class SubmitVerifyResultRequest(_message.Message):
    __slots__ = ("receipt",)
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    receipt: _task_pb2.ResultReceiptV3
    def __init__(self, receipt: _Optional[_Union[_task_pb2.ResultReceiptV3, _Mapping]] = ...) -> None: ...

class SubmitVerifyResultResponse(_message.Message):
    __slots__ = ("relay_accepted", "result_receipt_signing_digest", "result_payload_hash", "idempotent")
    RELAY_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    RESULT_RECEIPT_SIGNING_DIGEST_FIELD_NUMBER: _ClassVar[int]
    RESULT_PAYLOAD_HASH_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENT_FIELD_NUMBER: _ClassVar[int]
    relay_accepted: bool
    result_receipt_signing_digest: str
    result_payload_hash: str
    idempotent: bool
    def __init__(self, relay_accepted: bool = ..., result_receipt_signing_digest: _Optional[str] = ..., result_payload_hash: _Optional[str] = ..., idempotent: bool = ...) -> None: ...

class SubmitModelSupportConfirmationRequest(_message.Message):
    __slots__ = ("epoch_index", "confirmation")
    EPOCH_INDEX_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    epoch_index: int
    confirmation: bytes
    def __init__(self, epoch_index: _Optional[int] = ..., confirmation: _Optional[bytes] = ...) -> None: ...

class SubmitModelSupportConfirmationResponse(_message.Message):
    __slots__ = ("relay_accepted", "confirmation_signing_digest", "idempotent")
    RELAY_ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_SIGNING_DIGEST_FIELD_NUMBER: _ClassVar[int]
    IDEMPOTENT_FIELD_NUMBER: _ClassVar[int]
    relay_accepted: bool
    confirmation_signing_digest: str
    idempotent: bool
    def __init__(self, relay_accepted: bool = ..., confirmation_signing_digest: _Optional[str] = ..., idempotent: bool = ...) -> None: ...
