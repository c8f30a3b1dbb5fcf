"""From a server's rows to ours: which token each entry means, and which entries can be compared."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np

from verifier.engine.interface import Scores
from verifier.models.vocabulary import Vocabulary
from verifier.protocol.values import Values
from verifier.task.assessment.claim import Claim, Listing
from verifier.task.assessment.servers import UNDERFLOW
from verifier.task.transcripts.answers import Entry, Row

FILLER, NO_ID = -1e4, 2**31  # the logprob of an entry that is not there, and the first id that is no token's
_BROKEN = "\ufffd"


class Names:
    """How one answer's entries name their tokens."""

    def __init__(self, vocabulary: Vocabulary, rows: Sequence[Row]) -> None:
        self._vocabulary, self._rows = vocabulary, rows

    @cached_property
    def _texts(self) -> set[str]:
        return {entry.text for row in self._rows for entry in (row.emitted, *row.listed) if entry.text}

    @cached_property
    def _are_pieces(self) -> bool:
        """Some servers write the vocabulary's own spelling, in which a space is a letter."""
        mark = "\u0120" if self._vocabulary.is_byte_level else "\u2581"
        return any(text.startswith(mark) for text in self._texts) and not any(" " in x for x in self._texts)

    @cached_property
    def _are_stripped(self) -> bool:
        """Decoded alone, a SentencePiece token loses its leading space."""
        is_spaced = any(text[0] == " " and text.strip() for text in self._texts)
        return not (self._vocabulary.is_byte_level or self._are_pieces or is_spaced)

    def spelling(self, entry: Entry) -> bytes | None:
        """The bytes that the entry stands for. None where its name lost some of them."""
        if entry.text and self._are_pieces and (id := self._vocabulary.id_of_piece(entry.text)) is not None:
            return self._vocabulary[id]
        data = entry.data
        if data is None and entry.text and entry.text.startswith("bytes:\\x"):  # OpenAI's completions
            data = entry.text[6:].encode().decode("unicode_escape", "ignore").encode("latin-1", "ignore")
        if data is None and entry.text is not None:
            data = entry.text.encode(errors="replace")
        return None if data is None or _BROKEN.encode() in data else data

    def candidates(self, entry: Entry, *, inside_character: bool = False) -> frozenset[int]:
        vocabulary = self._vocabulary
        if entry.id is not None:
            return frozenset([entry.id])
        data = self.spelling(entry)
        if not data:
            return vocabulary.shown_as(entry.text or "")
        is_text = _BROKEN not in data.decode(errors="replace")
        if (
            inside_character and is_text and data[0] >= 0xC0
        ):  # vLLM shows the character that a piece completes
            return frozenset(id for at in (1, 2, 3) if (id := vocabulary.id_of(data[at:])) is not None)
        forms = (data, b" " + data) if self._are_stripped else (data,)
        return frozenset(id for form in forms if (id := vocabulary.id_of(form)) is not None)

    def is_foreign(self) -> bool:
        """Whether many of the plain words that the server lists are no tokens of ours, or have other ids."""
        words = {
            (entry.id, data)
            for row in self._rows[:64]
            for entry in (row.emitted, *row.listed)
            if (entry.id is not None or len(row.listed) > 1)
            and (data := self.spelling(entry))
            and data.strip().isalpha()
        }
        strange = sum(
            not self.candidates(Entry(None, data=data))
            if id is None
            else self._vocabulary[id].strip() != data.strip()
            for id, data in words
        )
        return strange >= 5 and strange > len(words) / 10


def ends_inside_character(data: bytes) -> bool:
    return data.decode(errors="replace").endswith(_BROKEN) and not data.endswith(_BROKEN.encode())


def _is_number(logprob: float | None) -> bool:
    return logprob is not None and math.isfinite(logprob)


def listed_values(
    names: Names,
    vocabulary: Vocabulary,
    tokens: list[int],
    rows: list[Row | None],
    silent: list[bool],
    top_k: int,
) -> tuple[Values, Listing]:
    """`rows` and `silent` have an item for each token. The emitted token comes first among its equals."""
    count, width = len(tokens), min(top_k, max((len(row.listed) for row in rows if row), default=0))
    own, excused = np.full(count, np.nan), np.array(silent, bool)
    ids, logprobs = np.tile(NO_ID + np.arange(width), (count, 1)), np.full((count, width), FILLER)
    present, named = np.zeros((count, width), bool), np.zeros((count, width), bool)
    unnamed, before = {}, b""
    for place, (token, row) in enumerate(zip(tokens, rows, strict=True)):
        inside, before = ends_inside_character(before), (before + vocabulary[token])[-4:]
        if row is None or (mine := row.emitted.logprob) is None:
            continue
        if mine <= UNDERFLOW:  # OpenAI's mark for a token outside its list
            excused[place] = True
            continue
        entries = [x for x in row.listed if x.logprob is not None and not x.logprob <= UNDERFLOW]
        stated = [entry.id for entry in entries if entry.id is not None]
        if len(set(stated)) < len(stated) or not all(_is_number(entry.logprob) for entry in entries):
            continue
        options = [(x.logprob or 0.0, names.candidates(x, inside_character=inside)) for x in entries]
        # The row's own entry for the emitted token, which a name alone may not single out.
        itself = [
            n for n, (x, whose) in enumerate(options) if token in whose and (x == mine or len(whose) == 1)
        ]
        if itself:
            at = min(itself, key=lambda n: abs(options[n][0] - mine))
            is_in_place_of_the_last = (
                at == 0 and 1 < len(options) <= width and all(x > mine for x, _ in options[1:])
            )
            logprob, _ = options.pop(at)
            if not is_in_place_of_the_last:  # vLLM lists it first and cuts the row, which drops the K-th best
                options.insert(0, (logprob, frozenset([token])))
        own[place] = mine
        seen: set[int] = set()
        for column, (logprob, whose) in enumerate(sorted(options, key=lambda option: -option[0])[:width]):
            logprobs[place, column], present[place, column] = logprob, True
            if len(whose) == 1 and not whose <= seen:
                (ids[place, column],), named[place, column] = whose, True
                seen |= whose
            elif whose:
                unnamed[place, column] = whose
    emitted = np.array(tokens, np.int64)
    is_emitted = named & (ids == emitted[:, None])
    rank = (is_emitted * np.arange(1, width + 1)).sum(axis=1)
    values = Values.from_logprobs(emitted, own, rank, ids, logprobs, np.zeros(count, bool))
    return values, Listing(present, named, excused & ~values.finite, unnamed)


def with_names_from_our_list(claim: Claim, scores: Scores) -> tuple[Claim, Scores]:
    """An entry that could be several tokens is taken for the best free one of them in our own list."""
    values, listing = claim.values, claim.listing
    if not (values and listing and listing.candidates):
        return claim, scores
    ids, named, probes = values.top_ids.copy(), listing.named.copy(), copy(scores.probe_logprob)
    first = len(values) - len(scores.logprob)
    for (place, column), whose in listing.candidates.items():
        if place < first:
            continue
        taken, ours = set(ids[place, named[place]].tolist()), scores.top_ids[place - first].tolist()
        if (
            at := next((n for n, id in enumerate(ours) if id in whose and id not in taken), None)
        ) is not None:
            ids[place, column], named[place, column] = ours[at], True
            if probes is not None:
                probes[place - first, column] = scores.top_logprob[place - first, at]
    listing = replace(listing, named=named, candidates={})
    return replace(claim, values=replace(values, top_ids=ids), listing=listing), replace(
        scores, probe_logprob=probes
    )
