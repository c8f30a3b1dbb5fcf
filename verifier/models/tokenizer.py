"""The Profile's tokenizer, and the rule that turns generated ids into the committed output."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import tokenizers
from pydantic import BaseModel, TypeAdapter, ValidationError

from verifier.errors import BadInput, require
from verifier.files import read_json
from verifier.models.manifest import OutputDecoding
from verifier.models.vocabulary import Vocabulary
from verifier.protocol.layouts import Array
from verifier.protocol.records import U32, Hex, Items, explain


class _DecodeVector(BaseModel, defer_build=True):
    token_ids: Items[U32]
    expected_bytes_hex: Hex


def named_tokens(folder: Path) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and their like."""
    names = "special_tokens_map.json", "tokenizer_config.json"
    return {
        name: token["content"] if isinstance(token, dict) else token
        for file in names
        for name, token in read_json(folder / file, optional=True).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


class Tokenizer:
    def __init__(self, folder: Path, decoding: OutputDecoding) -> None:
        self.folder = folder
        self.eos_token_ids = decoding.eos_token_ids
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises no narrower type
            raise BadInput(f"cannot load {folder / 'tokenizer.json'}: {error}") from None
        self.backend.no_truncation()
        self.backend.no_padding()
        if decoding.decode_vectors_path:
            self._reproduce(folder / decoding.decode_vectors_path)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.backend)

    @cached_property
    def end_token_ids(self) -> tuple[int, ...]:
        """Where a server may stop: at the tokenizer's own end token, as well as at the manifest's."""
        own = self.backend.token_to_id(named_tokens(self.folder).get("eos_token", ""))
        return tuple(dict.fromkeys(id for id in (own, *self.eos_token_ids) if id is not None))

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(encoding.ids)

    def decode(self, ids: Sequence[int] | Array) -> str:
        """Special tokens are rendered. An id in the head's padding, beyond the tokenizer, has no text."""
        text: str = self.backend.decode(
            ids if isinstance(ids, Sequence) else ids.tolist(), skip_special_tokens=False
        )
        return text

    def output_text(self, generated: Sequence[int] | Array) -> str:
        """One trailing EOS is dropped, whatever the finish reason."""
        ends = len(generated) > 0 and generated[-1] in self.eos_token_ids
        return self.decode(generated[:-1] if ends else generated)

    def _reproduce(self, path: Path) -> None:
        try:
            vectors = TypeAdapter(Items[_DecodeVector]).validate_json(path.read_bytes())
        except ValidationError as error:
            raise BadInput(f"{path} is not a list of decode vectors: {explain(error)}") from None
        for number, vector in enumerate(vectors):
            same = self.output_text(vector.token_ids) == vector.expected_bytes_hex.decode(errors="replace")
            require(same, "decode-vectors", f"the tokenizer does not reproduce case {number} of {path.name}")
