"""A Worker's values from an inference server's logprobs, ranked as the reference Worker ranks them."""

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
