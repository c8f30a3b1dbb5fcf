"""Between records and protobuf messages, whose fields have the same names."""

from typing import Any, TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message
from pydantic import ValidationError

from verifier.network.errors import Malformed
from verifier.protocol.records import Record, explain

M = TypeVar("M", bound=Message)
R = TypeVar("R", bound=Record)


def to_message(record: Record, kind: type[M]) -> M:
    """Bytes become 0x and hex where the message has a string, as the hashes of `nexus.v1` are."""
    return kind(**_arguments(record, kind.DESCRIPTOR))


def from_message(message: Message, kind: type[R], **context: object) -> R:
    """`context` gives the record's fields that the message does not carry."""
    try:
        return kind.model_validate(_values(message) | context)
    except ValidationError as error:
        raise Malformed(f"{message.DESCRIPTOR.name} is malformed: {explain(error)}") from None


def decode(data: bytes, kind: type[M]) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise Malformed(f"{len(data):,} bytes do not decode as {kind.DESCRIPTOR.name}") from None


def _arguments(record: Record, descriptor: Descriptor | Any) -> dict[str, Any]:
    def convert(value: object, field: Any) -> object:
        if isinstance(value, tuple):
            return [convert(item, field) for item in value]
        if isinstance(value, Record):
            return _arguments(value, field.message_type)
        is_spelled = field.type == field.TYPE_STRING
        return f"0x{value.hex()}" if isinstance(value, bytes) and is_spelled else value

    return {field.name: convert(getattr(record, field.name), field) for field in descriptor.fields}


def _values(message: Message) -> dict[str, Any]:
    def convert(value: Any) -> object:
        if isinstance(value, Message):
            return _values(value)
        return value if isinstance(value, bytes | str | int) else tuple(map(convert, value))

    return {
        field.name: convert(getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }
