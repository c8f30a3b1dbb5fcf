"""REST's JSON: hashes in hex, other bytes in base64, 64-bit integers as strings, enums by full name."""

import re
from base64 import b64encode
from collections.abc import Sequence
from typing import Any, TypeVar

from verifier.devnet.chain.rules import Refused
from verifier.protocol.addresses import address_bytes

Json = dict[str, Any]  # any bytes left in it are hashes, which the gateway writes as hex
Item = TypeVar("Item")
DEFAULT_PAGE_LIMIT = 100


class InvalidArgument(Refused):
    """A query's path or parameters cannot be read."""


def wide(**numbers: int | None) -> Json:
    """64-bit integers. An unset optional one has no key."""
    return {name: str(number) for name, number in numbers.items() if number is not None}


def amount(units: int) -> Json:
    return {"atomic_units": str(units)}


def base64(data: bytes) -> str:
    return b64encode(data).decode()


def read_hash(text: str) -> bytes:
    if not re.fullmatch("[0-9a-f]{64}", text):
        raise InvalidArgument("a Hash32 must be 64 lowercase hex digits")
    return bytes.fromhex(text)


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


def paged(rows: Sequence[tuple[bytes, Item]], token: bytes, limit: int) -> tuple[list[Item], Json]:
    """One page of rows that ascend by key. The token is the next page's first key."""
    rest = [row for row in rows if row[0] >= token]
    limit = min(limit or DEFAULT_PAGE_LIMIT, DEFAULT_PAGE_LIMIT)
    following = rest[limit][0] if len(rest) > limit else b""
    return [item for _, item in rest[:limit]], {"next_page_token": base64(following)}
