"""The positions that may count for the provider, and never against it."""

import numpy as np

from verifier.engine.interface import Scores
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.layouts import Array
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.sampling import is_greedy

RIVAL_REACH = 3.0  # nats behind our guess, within which a sampler may well have drawn another split
MASKED_END = 0.01  # an end token this likely moves the other tokens' odds when min_tokens masks it


def _forks(claim: Claim, scores: Scores, tokenizer: Tokenizer, first: int, noise: float) -> Array:
    """Where the model could as well have begun the same text with another token, to the end of that word.

    At any other position, no token that spells the text is likelier than our guess.
    """
    guessed, vocabulary, sampling = claim.recovery.guessed, tokenizer.vocabulary, claim.sampling
    draws = scores.draws
    assert guessed is not None and sampling and draws
    pieces = [vocabulary[id] for id in claim.emitted.tolist()]
    text, starts = b"".join(pieces), np.cumsum([0, *map(len, pieces)]).tolist()
    reach = noise if is_greedy(sampling) else RIVAL_REACH
    hidden = vocabulary.special - set(tokenizer.end_token_ids)
    forks = np.zeros(len(claim.generated), bool)
    for place in (np.flatnonzero(guessed[first : len(pieces)]) + first).tolist():
        row, rest = place - first, text[starts[place] : starts[place] + 256]
        for id in draws.top_ids[row][draws.top_gap[row] < draws.gap[row] + reach].tolist():
            piece = vocabulary[id] if place else vocabulary[id].lstrip()  # servers trim an answer's start
            if id != claim.generated[place] and (
                id in hidden or rest.startswith(piece) or piece.startswith(rest)
            ):
                end = place + 1
                while end < min(len(pieces), place + 8) and not pieces[end][:1].isspace():
                    end += 1
                forks[place : end + 1] = True
    return forks[first:]


def doubtful(claim: Claim, scores: Scores, tokenizer: Tokenizer, noise: float) -> Array:
    """One flag for each row of `scores`."""
    count = len(scores.logprob)
    first, flags = len(claim.generated) - count, np.zeros(count, bool)
    if claim.recovery.guessed is not None:
        flags |= _forks(claim, scores, tokenizer, first, noise)
    flags[-1:] |= claim.recovery.has_open_end
    if masked := count if claim.ignores_eos and claim.leeway else max(0, claim.min_tokens - first):
        is_end = np.isin(scores.top_ids[:masked], (*tokenizer.end_token_ids, *claim.stop_token_ids))
        flags[:masked] |= (is_end * np.exp(scores.top_logprob[:masked])).sum(axis=1) > MASKED_END
    return flags
