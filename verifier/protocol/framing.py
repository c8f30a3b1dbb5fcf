"""The building blocks of every digest: integers, frames, domain hashes and canonical JSON."""

import json
from collections.abc import Sequence
from hashlib import sha256

ZERO32 = bytes(32)
MAX_U32 = 2**32 - 1


def u32(number: int) -> bytes:
    return number.to_bytes(4)


def u64(number: int) -> bytes:
    return number.to_bytes(8)


def flag(value: bool) -> bytes:
    return b"\x01" if value else b"\x00"


def frame(*items: bytes) -> bytes:
    """FRAME_V1: each item behind its length, with no count and no header."""
    return b"".join(u64(len(item)) + item for item in items)


def unframe(data: bytes) -> list[bytes]:
    items, start = [], 0
    while start < len(data):
        end = start + 8 + int.from_bytes(data[start : start + 8])
        if end > len(data):
            raise ValueError("an item runs past the end of its frame")
        items.append(data[start + 8 : end])
        start = end
    return items


def optional(item: bytes | None) -> bytes:
    return b"\x00" if item is None else b"\x01" + frame(item)


def repeated(elements: Sequence[bytes]) -> bytes:
    return frame(u32(len(elements)), *elements)


def tag(domain: str) -> bytes:
    """A domain behind a four-byte length, unlike a frame's eight."""
    if not domain:
        raise ValueError("a hash domain cannot be empty")
    return u32(len(domain)) + domain.encode()


def digest(data: bytes) -> bytes:
    return sha256(data).digest()


def hash_fields(domain: str, *items: bytes) -> bytes:
    """H_FIELDS_V1."""
    return digest(frame(domain.encode(), *items))


def hash_payload(domain: str, payload: bytes) -> bytes:
    """H_V1."""
    return digest(b"TRUEOPEN_FRAME_V1" + tag(domain) + u64(len(payload)) + payload)


def canonical_json(value: object) -> bytes:
    # Python sorts keys by code point, which is also their order by UTF-8 bytes.
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    return text.replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").encode()
