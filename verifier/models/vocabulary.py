"""The bytes of each token, and the tokens that a server may mean by a name."""

import re
from collections import defaultdict
from functools import cached_property

import tokenizers

MAX_SPLIT_BYTES = 256
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE = "\u2581"  # SentencePiece's


def _byte_level_table() -> dict[int, int]:
    """Byte-level BPE writes a printable byte as itself, and the others as letters from U+0100 on."""
    others = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return {256 + place: byte for place, byte in enumerate(others)}


class Vocabulary:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        added = backend.get_added_tokens_decoder()
        self.special = frozenset(id for id, token in added.items() if token.special)
        self.markup = frozenset(token.content for token in added.values() if token.content.strip())
        self._ids_by_piece: dict[str, int] = backend.get_vocab()
        decoder = repr(backend.decoder)
        self.is_byte_level = "ByteLevel" in decoder
        table = _byte_level_table()
        self._bytes: dict[int, bytes] = {}
        fallbacks = {}
        for piece, id in self._ids_by_piece.items():
            if id in added:
                self._bytes[id] = piece.encode()
            elif self.is_byte_level:
                self._bytes[id] = piece.translate(table).encode("latin-1", "replace")
            elif match := _BYTE_TOKEN.fullmatch(piece):
                fallbacks[id] = bytes.fromhex(match[1])
            else:
                self._bytes[id] = piece.replace(_SPACE, " ").encode()
        self._ids = {data: id for id, data in (fallbacks | self._bytes).items()}  # a byte token comes second
        self._bytes |= fallbacks

    def __getitem__(self, id: int) -> bytes:
        """An id in the head's padding has no bytes."""
        return self._bytes.get(id, b"")

    def id_of(self, data: bytes) -> int | None:
        return self._ids.get(data)

    def id_of_piece(self, piece: str) -> int | None:
        """By the vocabulary's own spelling, such as `Ġthe`."""
        return self._ids_by_piece.get(piece)

    @cached_property
    def _lossy(self) -> dict[str, frozenset[int]]:
        found: dict[str, set[int]] = defaultdict(set)
        for id, data in self._bytes.items():
            names = {data.decode(errors="replace"), data.decode(errors="ignore")}
            if id in self.special or len(names) > 1:
                names.add("")
            for name in names:
                if not name or "\ufffd" in name or name.encode() != data:
                    found[name].add(id)
        return {name: frozenset(ids) for name, ids in found.items()}

    def shown_as(self, text: str) -> frozenset[int]:
        """The special tokens and the pieces of characters that come out as this text."""
        return self._lossy.get(text, frozenset())

    def split(self, data: bytes) -> list[int] | None:
        """The fewest tokens that spell a few bytes, which need not be whole characters."""
        if len(data) > MAX_SPLIT_BYTES:
            return None
        best: dict[int, list[int]] = {0: []}
        for end in range(1, len(data) + 1):
            ways = [
                [*ids, id] for start, ids in best.items() if (id := self.id_of(data[start:end])) is not None
            ]
            if ways:
                best[end] = min(reversed(ways), key=len)
        return best.get(len(data))
