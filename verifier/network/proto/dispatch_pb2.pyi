from verifier.network.proto import task_pb2 as _task_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DispatchStreamBindingV1(_message.Message):
    __slots__ = ("schema_version", "chain_id", "builder_operator", "cortex_operator", "service_authorization_nonce", "stream_nonce", "service_signature")
    SCHEMA_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHAIN_ID_FIELD_NUMBER: _ClassVar[int]
    BUILDER_OPERATOR_FIELD_NUMBER: _ClassVar[int]
    CORTEX_OPERATOR_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    STREAM_NONCE_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    schema_version: int
    chain_id: str
    builder_operator: str
    cortex_operator: str
    service_authorization_nonce: int
    stream_nonce: bytes
    service_signature: bytes
    def __init__(self, schema_version: _Optional[int] = ..., chain_id: _Optional[str] = ..., builder_operator: _Optional[str] = ..., cortex_operator: _Optional[str] = ..., service_authorization_nonce: _Optional[int] = ..., stream_nonce: _Optional[bytes] = ..., service_signature: _Optional[bytes] = ...) -> None: ...

class BuilderMessageBindingV1(_message.Message):
    __slots__ = ("chain_id", "builder_address", "service_authorization_nonce")
    CHAIN_ID_FIELD_NUMBER: _ClassVar[int]
    BUILDER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    chain_id: str
    builder_address: str
    service_authorization_nonce: int
    def __init__(self, chain_id: _Optional[str] = ..., builder_address: _Optional[str] = ..., service_authorization_nonce: _Optional[int] = ...) -> None: ...

class OpenVerifyV1(_message.Message):
    __slots__ = ("task_id", "task_hash", "model_id", "profile_version", "infer_receipt_hash", "output_hash", "worker_operator_address", "verify_round", "service_signature", "binding")
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_HASH_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    PROFILE_VERSION_FIELD_NUMBER: _ClassVar[int]
    INFER_RECEIPT_HASH_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_HASH_FIELD_NUMBER: _ClassVar[int]
    WORKER_OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ROUND_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    BINDING_FIELD_NUMBER: _ClassVar[int]
    task_id: bytes
    task_hash: bytes
    model_id: bytes
    profile_version: int
    infer_receipt_hash: bytes
    output_hash: bytes
    worker_operator_address: str
    verify_round: int
    service_signature: bytes
    binding: BuilderMessageBindingV1
    def __init__(self, task_id: _Optional[bytes] = ..., task_hash: _Optional[bytes] = ..., model_id: _Optional[bytes] = ..., profile_version: _Optional[int] = ..., infer_receipt_hash: _Optional[bytes] = ..., output_hash: _Optional[bytes] = ..., worker_operator_address: _Optional[str] = ..., verify_round: _Optional[int] = ..., service_signature: _Optional[bytes] = ..., binding: _Optional[_Union[BuilderMessageBindingV1, _Mapping]] = ...) -> None: ...

class VerifierAssignmentNotifyV1(_message.Message):
    __slots__ = ("task_id", "task_hash", "verify_round", "verifiers", "output_hash", "open_verify_height", "commit_deadline_height", "reveal_deadline_height", "verify_deadline_height", "service_signature", "binding")
    class Verifier(_message.Message):
        __slots__ = ("operator_address", "slot", "slot_version")
        OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
        SLOT_FIELD_NUMBER: _ClassVar[int]
        SLOT_VERSION_FIELD_NUMBER: _ClassVar[int]
        operator_address: str
        slot: int
        slot_version: int
        def __init__(self, operator_address: _Optional[str] = ..., slot: _Optional[int] = ..., slot_version: _Optional[int] = ...) -> None: ...
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_HASH_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ROUND_FIELD_NUMBER: _ClassVar[int]
    VERIFIERS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_HASH_FIELD_NUMBER: _ClassVar[int]
    OPEN_VERIFY_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    COMMIT_DEADLINE_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    REVEAL_DEADLINE_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    VERIFY_DEADLINE_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    BINDING_FIELD_NUMBER: _ClassVar[int]
    task_id: bytes
    task_hash: bytes
    verify_round: int
    verifiers: _containers.RepeatedCompositeFieldContainer[VerifierAssignmentNotifyV1.Verifier]
    output_hash: bytes
    open_verify_height: int
    commit_deadline_height: int
    reveal_deadline_height: int
    verify_deadline_height: int
    service_signature: bytes
    binding: BuilderMessageBindingV1
    def __init__(self, task_id: _Optional[bytes] = ..., task_hash: _Optional[bytes] = ..., verify_round: _Optional[int] = ..., verifiers: _Optional[_Iterable[_Union[VerifierAssignmentNotifyV1.Verifier, _Mapping]]] = ..., output_hash: _Optional[bytes] = ..., open_verify_height: _Optional[int] = ..., commit_deadline_height: _Optional[int] = ..., reveal_deadline_height: _Optional[int] = ..., verify_deadline_height: _Optional[int] = ..., service_signature: _Optional[bytes] = ..., binding: _Optional[_Union[BuilderMessageBindingV1, _Mapping]] = ...) -> None: ...

class VerifyResultSubmittedNoticeV1(_message.Message):
    __slots__ = ("task_id", "task_hash", "verify_round", "commit_key", "operator_address", "service_authorization_nonce", "service_signature")
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_HASH_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ROUND_FIELD_NUMBER: _ClassVar[int]
    COMMIT_KEY_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    task_id: bytes
    task_hash: bytes
    verify_round: int
    commit_key: bytes
    operator_address: str
    service_authorization_nonce: int
    service_signature: bytes
    def __init__(self, task_id: _Optional[bytes] = ..., task_hash: _Optional[bytes] = ..., verify_round: _Optional[int] = ..., commit_key: _Optional[bytes] = ..., operator_address: _Optional[str] = ..., service_authorization_nonce: _Optional[int] = ..., service_signature: _Optional[bytes] = ...) -> None: ...

class StreamAckV1(_message.Message):
    __slots__ = ("acked_cursor",)
    ACKED_CURSOR_FIELD_NUMBER: _ClassVar[int]
    acked_cursor: int
    def __init__(self, acked_cursor: _Optional[int] = ...) -> None: ...

class StreamKeepaliveV1(_message.Message):
    __slots__ = ("sent_at_ms",)
    SENT_AT_MS_FIELD_NUMBER: _ClassVar[int]
    sent_at_ms: int
    def __init__(self, sent_at_ms: _Optional[int] = ...) -> None: ...

class DispatchStreamFrameV1(_message.Message):
    __slots__ = ("stream_nonce", "cursor", "binding", "handraise_root", "offer", "input_response", "revoke", "record_result", "open_verify", "verifier_handraise", "verifier_assignment", "verify_result_submitted", "ack", "keepalive")
    STREAM_NONCE_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    BINDING_FIELD_NUMBER: _ClassVar[int]
    HANDRAISE_ROOT_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    INPUT_RESPONSE_FIELD_NUMBER: _ClassVar[int]
    REVOKE_FIELD_NUMBER: _ClassVar[int]
    RECORD_RESULT_FIELD_NUMBER: _ClassVar[int]
    OPEN_VERIFY_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_HANDRAISE_FIELD_NUMBER: _ClassVar[int]
    VERIFIER_ASSIGNMENT_FIELD_NUMBER: _ClassVar[int]
    VERIFY_RESULT_SUBMITTED_FIELD_NUMBER: _ClassVar[int]
    ACK_FIELD_NUMBER: _ClassVar[int]
    KEEPALIVE_FIELD_NUMBER: _ClassVar[int]
    stream_nonce: bytes
    cursor: int
    binding: DispatchStreamBindingV1
    handraise_root: bytes
    offer: bytes
    input_response: bytes
    revoke: bytes
    record_result: bytes
    open_verify: OpenVerifyV1
    verifier_handraise: _task_pb2.VerifierHandraiseV1
    verifier_assignment: VerifierAssignmentNotifyV1
    verify_result_submitted: VerifyResultSubmittedNoticeV1
    ack: StreamAckV1
    keepalive: StreamKeepaliveV1
    def __init__(self, stream_nonce: _Optional[bytes] = ..., cursor: _Optional[int] = ..., binding: _Optional[_Union[DispatchStreamBindingV1, _Mapping]] = ..., handraise_root: _Optional[bytes] = ..., offer: _Optional[bytes] = ..., input_response: _Optional[bytes] = ..., revoke: _Optional[bytes] = ..., record_result: _Optional[bytes] = ..., open_verify: _Optional[_Union[OpenVerifyV1, _Mapping]] = ..., verifier_handraise: _Optional[_Union[_task_pb2.VerifierHandraiseV1, _Mapping]] = ..., verifier_assignment: _Optional[_Union[VerifierAssignmentNotifyV1, _Mapping]] = ..., verify_result_submitted: _Optional[_Union[VerifyResultSubmittedNoticeV1, _Mapping]] = ..., ack: _Optional[_Union[StreamAckV1, _Mapping]] = ..., keepalive: _Optional[_Union[StreamKeepaliveV1, _Mapping]] = ...) -> None: ...

class DispatchStreamRequest(_message.Message):
    __slots__ = ("frame",)
    FRAME_FIELD_NUMBER: _ClassVar[int]
    frame: DispatchStreamFrameV1
    def __init__(self, frame: _Optional[_Union[DispatchStreamFrameV1, _Mapping]] = ...) -> None: ...

class DispatchStreamResponse(_message.Message):
    __slots__ = ("frame",)
    FRAME_FIELD_NUMBER: _ClassVar[int]
    frame: DispatchStreamFrameV1
    def __init__(self, frame: _Optional[_Union[DispatchStreamFrameV1, _Mapping]] = ...) -> None: ...
