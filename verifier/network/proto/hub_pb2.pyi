from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Amount(_message.Message):
    __slots__ = ("atomic_units",)
    ATOMIC_UNITS_FIELD_NUMBER: _ClassVar[int]
    atomic_units: str
    def __init__(self, atomic_units: _Optional[str] = ...) -> None: ...

class ModelSupportConfirmationV1(_message.Message):
    __slots__ = ("operator_address", "supported_models", "service_authorization_nonce", "expiry_height", "service_signature")
    OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SUPPORTED_MODELS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    EXPIRY_HEIGHT_FIELD_NUMBER: _ClassVar[int]
    SERVICE_SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    operator_address: str
    supported_models: _containers.RepeatedScalarFieldContainer[bytes]
    service_authorization_nonce: int
    expiry_height: int
    service_signature: bytes
    def __init__(self, operator_address: _Optional[str] = ..., supported_models: _Optional[_Iterable[bytes]] = ..., service_authorization_nonce: _Optional[int] = ..., expiry_height: _Optional[int] = ..., service_signature: _Optional[bytes] = ...) -> None: ...

class MsgBatchConfirmModelSupport(_message.Message):
    __slots__ = ("epoch_index", "confirmations", "submitter_address")
    EPOCH_INDEX_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATIONS_FIELD_NUMBER: _ClassVar[int]
    SUBMITTER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    epoch_index: int
    confirmations: _containers.RepeatedCompositeFieldContainer[ModelSupportConfirmationV1]
    submitter_address: str
    def __init__(self, epoch_index: _Optional[int] = ..., confirmations: _Optional[_Iterable[_Union[ModelSupportConfirmationV1, _Mapping]]] = ..., submitter_address: _Optional[str] = ...) -> None: ...

class MsgStakeService(_message.Message):
    __slots__ = ("action", "operator_address")
    class Register(_message.Message):
        __slots__ = ("service_pubkey", "service_key_proof", "amount")
        SERVICE_PUBKEY_FIELD_NUMBER: _ClassVar[int]
        SERVICE_KEY_PROOF_FIELD_NUMBER: _ClassVar[int]
        AMOUNT_FIELD_NUMBER: _ClassVar[int]
        service_pubkey: bytes
        service_key_proof: bytes
        amount: Amount
        def __init__(self, service_pubkey: _Optional[bytes] = ..., service_key_proof: _Optional[bytes] = ..., amount: _Optional[_Union[Amount, _Mapping]] = ...) -> None: ...
    class TopUp(_message.Message):
        __slots__ = ("amount",)
        AMOUNT_FIELD_NUMBER: _ClassVar[int]
        amount: Amount
        def __init__(self, amount: _Optional[_Union[Amount, _Mapping]] = ...) -> None: ...
    class Action(_message.Message):
        __slots__ = ("register", "top_up")
        REGISTER_FIELD_NUMBER: _ClassVar[int]
        TOP_UP_FIELD_NUMBER: _ClassVar[int]
        register: MsgStakeService.Register
        top_up: MsgStakeService.TopUp
        def __init__(self, register: _Optional[_Union[MsgStakeService.Register, _Mapping]] = ..., top_up: _Optional[_Union[MsgStakeService.TopUp, _Mapping]] = ...) -> None: ...
    ACTION_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    action: MsgStakeService.Action
    operator_address: str
    def __init__(self, action: _Optional[_Union[MsgStakeService.Action, _Mapping]] = ..., operator_address: _Optional[str] = ...) -> None: ...

class MsgDeclareModelSupport(_message.Message):
    __slots__ = ("operator_address", "model_id", "inference_capability", "verification_capability")
    OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    INFERENCE_CAPABILITY_FIELD_NUMBER: _ClassVar[int]
    VERIFICATION_CAPABILITY_FIELD_NUMBER: _ClassVar[int]
    operator_address: str
    model_id: bytes
    inference_capability: bool
    verification_capability: bool
    def __init__(self, operator_address: _Optional[str] = ..., model_id: _Optional[bytes] = ..., inference_capability: bool = ..., verification_capability: bool = ...) -> None: ...

class MsgBeginServiceUnstake(_message.Message):
    __slots__ = ("amount", "operator_address")
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    amount: Amount
    operator_address: str
    def __init__(self, amount: _Optional[_Union[Amount, _Mapping]] = ..., operator_address: _Optional[str] = ...) -> None: ...

class MsgWithdrawServiceUnbonded(_message.Message):
    __slots__ = ("locator", "operator_address")
    class ById(_message.Message):
        __slots__ = ("id",)
        ID_FIELD_NUMBER: _ClassVar[int]
        id: bytes
        def __init__(self, id: _Optional[bytes] = ...) -> None: ...
    class Batch(_message.Message):
        __slots__ = ("max_items",)
        MAX_ITEMS_FIELD_NUMBER: _ClassVar[int]
        max_items: int
        def __init__(self, max_items: _Optional[int] = ...) -> None: ...
    class Locator(_message.Message):
        __slots__ = ("by_id", "batch")
        BY_ID_FIELD_NUMBER: _ClassVar[int]
        BATCH_FIELD_NUMBER: _ClassVar[int]
        by_id: MsgWithdrawServiceUnbonded.ById
        batch: MsgWithdrawServiceUnbonded.Batch
        def __init__(self, by_id: _Optional[_Union[MsgWithdrawServiceUnbonded.ById, _Mapping]] = ..., batch: _Optional[_Union[MsgWithdrawServiceUnbonded.Batch, _Mapping]] = ...) -> None: ...
    LOCATOR_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    locator: MsgWithdrawServiceUnbonded.Locator
    operator_address: str
    def __init__(self, locator: _Optional[_Union[MsgWithdrawServiceUnbonded.Locator, _Mapping]] = ..., operator_address: _Optional[str] = ...) -> None: ...

class MsgRotateServiceKey(_message.Message):
    __slots__ = ("participant_type", "new_service_pubkey", "expected_current_service_authorization_nonce", "new_service_key_proof", "operator_address")
    PARTICIPANT_TYPE_FIELD_NUMBER: _ClassVar[int]
    NEW_SERVICE_PUBKEY_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_CURRENT_SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    NEW_SERVICE_KEY_PROOF_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    participant_type: int
    new_service_pubkey: bytes
    expected_current_service_authorization_nonce: int
    new_service_key_proof: bytes
    operator_address: str
    def __init__(self, participant_type: _Optional[int] = ..., new_service_pubkey: _Optional[bytes] = ..., expected_current_service_authorization_nonce: _Optional[int] = ..., new_service_key_proof: _Optional[bytes] = ..., operator_address: _Optional[str] = ...) -> None: ...

class MsgRevokeServiceKey(_message.Message):
    __slots__ = ("participant_type", "expected_current_service_authorization_nonce", "reason_code", "operator_address")
    PARTICIPANT_TYPE_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_CURRENT_SERVICE_AUTHORIZATION_NONCE_FIELD_NUMBER: _ClassVar[int]
    REASON_CODE_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    participant_type: int
    expected_current_service_authorization_nonce: int
    reason_code: int
    operator_address: str
    def __init__(self, participant_type: _Optional[int] = ..., expected_current_service_authorization_nonce: _Optional[int] = ..., reason_code: _Optional[int] = ..., operator_address: _Optional[str] = ...) -> None: ...

class MsgClaimEarnings(_message.Message):
    __slots__ = ("claim_class", "signer_address")
    CLAIM_CLASS_FIELD_NUMBER: _ClassVar[int]
    SIGNER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    claim_class: int
    signer_address: str
    def __init__(self, claim_class: _Optional[int] = ..., signer_address: _Optional[str] = ...) -> None: ...
