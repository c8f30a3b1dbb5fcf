from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class BusEnvelopeV1(_message.Message):
    __slots__ = ("schema_version", "chain_id", "subject", "kind", "sender_participant_type", "sender_operator_address", "service_authorization_nonce", "message_id", "nonce", "issued_at_unix_ms", "expires_at_unix_ms", "payload_type", "payload", "payload_digest", "service_signature")
    SCHEMA_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHAIN_ID_FIELD_NUMBER: _ClassVar[int]
    SUBJECT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    SENDER_PARTICIPANT_TYPE_FIELD_NUMBER: _ClassVar[int]
    SENDER_OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_ID_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    ISSUED_AT_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_AT_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_TYPE_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_DIGEST_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    schema_version: int
    chain_id: str
    subject: str
    kind: int
    sender_participant_type: int
    sender_operator_address: str
    service_authorization_nonce: int
    message_id: str
    nonce: bytes
    issued_at_unix_ms: int
    expires_at_unix_ms: int
    payload_type: int
    payload: bytes
    payload_digest: bytes
    service_signature: bytes
    def __init__(self, schema_version: _Optional[int] = ..., chain_id: _Optional[str] = ..., subject: _Optional[str] = ..., kind: _Optional[int] = ..., sender_participant_type: _Optional[int] = ..., sender_operator_address: _Optional[str] = ..., service_authorization_nonce: _Optional[int] = ..., message_id: _Optional[str] = ..., nonce: _Optional[bytes] = ..., issued_at_unix_ms: _Optional[int] = ..., expires_at_unix_ms: _Optional[int] = ..., payload_type: _Optional[int] = ..., payload: _Optional[bytes] = ..., payload_digest: _Optional[bytes] = ..., service_signature: _Optional[bytes] = ...) -> None: ...

class OpenVerifyV1(_message.Message):
    __slots__ = ("task_id", "task_hash", "model_id", "profile_version", "infer_receipt_hash", "output_hash", "worker_operator_address", "verify_round")
    TASK_ID_FIELD_NUMBER: _ClassVar[int]
    TASK_HASH_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    PROFILE_VERSION_FIELD_NUMBER: _ClassVar[int]
    INFER_RECEIPT_HASH_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_HASH_FIELD_NUMBER: _ClassVar[int]
    WORKER_OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    VERIFY_ROUND_FIELD_NUMBER: _ClassVar[int]
    task_id: bytes
    task_hash: bytes
    model_id: bytes
    profile_version: int
    infer_receipt_hash: bytes
    output_hash: bytes
    worker_operator_address: str
    verify_round: int
    def __init__(self, task_id: _Optional[bytes] = ..., task_hash: _Optional[bytes] = ..., model_id: _Optional[bytes] = ..., profile_version: _Optional[int] = ..., infer_receipt_hash: _Optional[bytes] = ..., output_hash: _Optional[bytes] = ..., worker_operator_address: _Optional[str] = ..., verify_round: _Optional[int] = ...) -> None: ...

class NatsUserBindingV1(_message.Message):
    __slots__ = ("schema_version", "chain_id", "participant_type", "operator_address", "service_authorization_nonce", "nats_user_pubkey", "issued_at_unix_ms", "service_signature")
    SCHEMA_VERSION_FIELD_NUMBER: _ClassVar[int]
    CHAIN_ID_FIELD_NUMBER: _ClassVar[int]
    PARTICIPANT_TYPE_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    NATS_USER_PUBKEY_FIELD_NUMBER: _ClassVar[int]
    ISSUED_AT_UNIX_MS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    schema_version: int
    chain_id: str
    participant_type: int
    operator_address: str
    service_authorization_nonce: int
    nats_user_pubkey: str
    issued_at_unix_ms: int
    service_signature: bytes
    def __init__(self, schema_version: _Optional[int] = ..., chain_id: _Optional[str] = ..., participant_type: _Optional[int] = ..., operator_address: _Optional[str] = ..., service_authorization_nonce: _Optional[int] = ..., nats_user_pubkey: _Optional[str] = ..., issued_at_unix_ms: _Optional[int] = ..., service_signature: _Optional[bytes] = ...) -> None: ...
