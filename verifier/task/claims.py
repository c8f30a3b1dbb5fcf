"""A Worker's values from an inference server's logprobs, ranked as the reference Worker ranks them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from verifier.protocol.layouts import Array
from verifier.protocol.values import Values


def claimed_values(
    token_ids: Array, logprobs: Array, top_ids: Array, top_logprobs: Array, top_k: int
) -> Values:
    """The lists are [n, W] with W >= K, and may or may not hold the emitted token.

    The reference puts the emitted token first and then sorts stably, so that token wins every tie.
    """
    ids = np.concatenate([token_ids[:, None], top_ids], axis=1)
    listed = np.concatenate([logprobs[:, None], top_logprobs], axis=1)
    is_repeat = ids == token_ids[:, None]
    is_repeat[:, 0] = False
    order = np.lexsort((-listed, is_repeat))[:, :top_k]
    rank = np.where((order == 0).any(axis=1), (order == 0).argmax(axis=1) + 1, 0)
    best = np.take_along_axis(ids, order, axis=1), np.take_along_axis(listed, order, axis=1)
    return Values.from_logprobs(token_ids, logprobs, rank, *best, missing=np.zeros(len(token_ids), bool))


def claimed_rows(
    token_ids: Sequence[int],
    logprobs: Sequence[float | None],
    top_ids: Sequence[Sequence[int] | None],
    top_logprobs: Sequence[Sequence[float | None] | None],
    top_k: int,
) -> Values:
    """From lists of any lengths. The width is K, or the longest list's if that is less.

    A row that is shorter, repeats a token or holds no number is not finite: padding would dilute it.
    """
    tokens, own = np.array(token_ids, np.int64), np.array(logprobs, float)
    width = min(top_k, max((len(row or ()) for row in top_ids), default=0))
    ids, listed = np.zeros((len(tokens), width), np.int64), np.full((len(tokens), width), np.nan)
    for row, (row_ids, row_logprobs) in enumerate(zip(top_ids, top_logprobs, strict=True)):
        if row_ids and row_logprobs and len(row_ids) == width:
            ids[row], listed[row] = row_ids, np.array(row_logprobs, float)
        elif row_ids and len(row_ids) > width:
            numbers = np.array(row_logprobs, float)
            best = np.argsort(-numbers, kind="stable")[:width]
            ids[row], listed[row] = np.array(row_ids)[best], numbers[best]
    if not width:
        return Values.from_logprobs(tokens, own, np.zeros(len(own)), ids, listed, np.zeros(len(own), bool))
    ordered = np.sort(ids, axis=1)
    own[(ordered[:, 1:] == ordered[:, :-1]).any(axis=1) | np.isnan(listed).any(axis=1)] = np.nan
    # The list's own entry for the emitted token is about to be dropped, so a contradiction must show now.
    with np.errstate(invalid="ignore"):
        own[((ids == tokens[:, None]) & (np.abs(listed - own[:, None]) > 0.05)).any(axis=1)] = np.nan
    return claimed_values(tokens, own, ids, listed, width)


def narrowed(values: Values, width: int) -> Values:
    """As if K were `width`."""
    return replace(
        values,
        rank=values.rank * (values.rank <= width),
        top_ids=values.top_ids[:, :width],
        top_logprob_fp=values.top_logprob_fp[:, :width],
    )
