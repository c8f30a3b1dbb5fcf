"""Sizes of memory as people write them."""

import re

from pydantic import ByteSize, TypeAdapter

from verifier.errors import BadInput

# Pydantic alone would read the start of "1,5GB" as one byte.
_SIZE = re.compile(r"\s*(\d*\.?\d+)\s*(b|[kmgt]i?b)?\s*", re.IGNORECASE | re.ASCII)
_LONGEST = 32


def parse_size(size: str | int) -> int:
    """Bytes, from a number of them or from text such as `512MiB` or `18 GB`."""
    text = str(size)
    if len(text) > _LONGEST or not _SIZE.fullmatch(text):
        raise BadInput(f"{text[:_LONGEST]!r} is not a size; write it like 512MiB or 18GB")
    return int(TypeAdapter(ByteSize).validate_python(text.strip()))


def size_text(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")
