"""Token ids as text, for those who ask to see it. Only the tokenizer's file is needed, not the weights."""

from collections.abc import Iterator, Sequence

from verifier.audit.evidence import Exhibit
from verifier.errors import BadInput, InvalidEvidence, Unavailable
from verifier.models.folder import download, locate
from verifier.models.hashing import hash_files
from verifier.models.tokenizer import Tokenizer

_FILE = "tokenizer.json"
_CHARACTER_TOKENS = 4  # a UTF-8 character has at most four bytes


def find_tokenizer(exhibit: Exhibit) -> Tokenizer | None:
    """None when no manifest or download gives one. A folder that the user named must be right."""
    named = exhibit.sources.model_dir
    try:
        model = exhibit.model
        source = model.manifest.source
        is_local = named or (model.model_dir and model.model_dir.is_dir())
        if not is_local and not source.source_uri.startswith("hf://"):
            return None
        folder = locate(model, named) if is_local else download(source.repo_id, source.revision, [_FILE])
    except (Unavailable, InvalidEvidence):
        return None
    listed = [file.digest for file in model.manifest.artifacts.files if file.path == _FILE]
    if (
        not (folder / _FILE).is_file()
        or [f"sha256:{d.hex()}" for d in hash_files([folder / _FILE])] != listed
    ):
        raise BadInput(f"{folder} does not hold the {_FILE} of {model.name}")
    return Tokenizer(folder, model.manifest.output_decoding.replace(decode_vectors_path=""))


def pieces(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[str]:
    """The text that each token adds. A character that spans tokens goes to the one that ends it."""
    context = start = 0  # some decoders drop a leading space, so each piece is decoded behind the last
    for end in range(1, len(ids) + 1):
        text = tokenizer.decode(ids[context:end])
        if text.endswith("\ufffd") and end - start < _CHARACTER_TOKENS and end < len(ids):
            yield ""
            continue
        yield text[len(tokenizer.decode(ids[context:start])) :]
        context, start = start, end
