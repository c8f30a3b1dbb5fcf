"""Bech32 addresses, in their one canonical spelling."""

from functools import lru_cache

from bech32 import bech32_decode, bech32_encode, convertbits

PREFIX = "trueopen"


def address_text(payload: bytes) -> str:
    return bech32_encode(PREFIX, convertbits(payload, 8, 5) or [])


@lru_cache(maxsize=1024)
def address_bytes(text: str) -> bytes:
    payload = bytes(convertbits(bech32_decode(text[:100])[1] or [], 5, 8, False) or [])
    if len(payload) != 20 or address_text(payload) != text:
        raise ValueError(f"expected a lowercase Bech32 address of 20 bytes that starts with {PREFIX}1")
    return payload
