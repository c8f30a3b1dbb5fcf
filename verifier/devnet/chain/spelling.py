"""REST's JSON: hashes in 0x hex, other bytes in base64, 64-bit integers as strings, enums by full name."""

import re
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any, TypeVar

from verifier.devnet.chain.rules import Refused
from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import u64

Json = dict[str, Any]  # any bytes left in it are hashes, which the gateway writes with `prefixed`
Item = TypeVar("Item")
DEFAULT_PAGE_LIMIT = 100


class InvalidArgument(Refused):
    """A query's path or parameters cannot be read."""


def wide(**numbers: int | None) -> Json:
    """64-bit integers. An unset optional one has no key."""
    return {name: str(number) for name, number in numbers.items() if number is not None}


def amount(units: int) -> Json:
    return {"atomic_units": str(units)}


def prefixed(data: bytes) -> str:
    return "0x" + data.hex()


def base64(data: bytes) -> str:
    return b64encode(data).decode()


def read_hash(text: str) -> bytes:
    if not re.fullmatch("0x[0-9a-f]{64}", text):
        raise InvalidArgument("a Hash32 must be 0x and 64 lowercase hex digits")
    return bytes.fromhex(text[2:])


def read_transaction_hash(text: str) -> bytes:
    """The SDK's routes have no 0x."""
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        raise InvalidArgument("a transaction's hash must be 64 hex digits")
    return bytes.fromhex(text)


def read_bytes(text: str) -> bytes:
    try:
        return b64decode(text, altchars=b"-_", validate=True)
    except ValueError:
        raise InvalidArgument("illegal base64 data") from None


def read_number(text: str) -> int:
    if not re.fullmatch("[0-9]{1,20}", text):
        raise InvalidArgument("expected an unsigned integer")
    return int(text)


def read_address(text: str) -> str:
    try:
        address_bytes(text)
    except ValueError:
        raise InvalidArgument("decoding bech32 failed") from None
    return text


def paged(
    rows: Sequence[tuple[bytes, Item]], token: bytes, limit: int, height: int
) -> tuple[list[Item], Json]:
    """One page of rows that ascend by key. A token holds the first page's height and the next page's key."""
    if token and token[:8] != u64(height):
        raise InvalidArgument("the page token is of another height")
    rest = [row for row in rows if row[0] >= token[8:]]
    limit = min(limit or DEFAULT_PAGE_LIMIT, DEFAULT_PAGE_LIMIT)
    following = u64(height) + rest[limit][0] if len(rest) > limit else b""
    return [item for _, item in rest[:limit]], {"next_page_token": base64(following)}
