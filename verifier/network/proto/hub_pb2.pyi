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
