"""Typed, immutable records. Hashes are bytes inside and lowercase hex in JSON."""

import re
from enum import IntEnum
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationError,
    WithJsonSchema,
)
from pydantic_core import CoreSchema, SchemaValidator, core_schema

from verifier.errors import InvalidEvidence, require
from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import MAX_U32, canonical_json

_HEX = re.compile(r"(?:0x)?([0-9a-f]*)")
_ANY_JSON = SchemaValidator(core_schema.any_schema())
_MAX_LISTED_PROBLEMS = 10_000


def _from_hex(value: object) -> object:
    if not isinstance(value, str):
        return value
    match = _HEX.fullmatch(value)
    if not match:
        raise ValueError("expected lowercase hex")
    return bytes.fromhex(match[1])


def _of_32_bytes(value: bytes) -> bytes:
    if len(value) != 32:
        raise ValueError(f"expected a hash of 32 bytes, not {len(value)}")
    return value


def _an_address(text: str) -> str:
    address_bytes(text)
    return text


Hex = Annotated[
    bytes,
    BeforeValidator(_from_hex),
    PlainSerializer(bytes.hex, return_type=str, when_used="json"),
    WithJsonSchema({"type": "string"}),
]
Hash = Annotated[Hex, AfterValidator(_of_32_bytes)]
PrefixedHash = Annotated[Hash, PlainSerializer(lambda value: "0x" + value.hex(), when_used="json")]
Address = Annotated[str, AfterValidator(_an_address)]
U32 = Annotated[int, Field(ge=0, le=MAX_U32)]
U64 = Annotated[int, Field(ge=0, le=2**64 - 1)]
T = TypeVar("T")
# Stops at the first bad item. An error for each of a million empty objects would take gigabytes.
Items = Annotated[tuple[T, ...], Field(fail_fast=True)]


class Named(IntEnum):
    """A wire enum: a number in digests and protobuf, and a name in JSON."""

    @classmethod
    def parse(cls, value: object) -> Self:
        """Read a number, a name, or a name behind the chain's prefix (`EVIDENCE_KIND_...`)."""
        if isinstance(value, int):
            return cls(value)
        matches = [member for member in cls if f"_{value}".endswith(f"_{member.name}")]
        if not matches:
            raise ValueError(f"expected one of {', '.join(cls.__members__)}")
        return max(matches, key=lambda member: len(member.name))

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        as_name = core_schema.plain_serializer_function_ser_schema(lambda value: value.name, when_used="json")
        return core_schema.no_info_plain_validator_function(cls.parse, serialization=as_name)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, hide_input_in_errors=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def canonical(self) -> bytes:
        return canonical_json(self.model_dump(mode="json", exclude_none=True))

    @classmethod
    def from_canonical(cls, data: bytes, check: str) -> Self:
        """Read committed JSON, which must encode back to the very same bytes."""
        try:
            record = cls.model_validate_json(data)
        except ValidationError as error:
            raise InvalidEvidence(check, explain(error)) from None
        require(record.canonical() == data, check, "the JSON is not in canonical form")
        return record


def json_value(data: str | bytes) -> Any:
    """For a large document, to validate afterwards. Straight from JSON, each error copies its input."""
    return _ANY_JSON.validate_json(data)


def explain(error: ValidationError) -> str:
    """The first few problems on one line, without the input, which may be private."""
    if error.error_count() > _MAX_LISTED_PROBLEMS:  # pydantic lists all or none
        return f"{error.error_count():,} keys are unknown or wrong"
    problems = [
        f"{'.'.join(map(str, problem['loc']))[:80]!r}: {problem['msg']}" if problem["loc"] else problem["msg"]
        for problem in error.errors(include_input=False, include_url=False)[:3]
    ]
    rest = error.error_count() - len(problems)
    return "; ".join(problems) + (f"; and {rest} more" if rest else "")
