"""Scores from a server that gives only its K best logprobs and the emitted token's."""

from typing import Any

import numpy as np

from verifier.engine.interface import GREEDY_BELOW, Draws, Floats, Ids, Request, Sampling, Scores
from verifier.errors import EngineFault


def scores_from_rows(rows: list[dict[str, Any]], request: Request) -> Scores:
    """Each row maps ids to their logprobs: the K best, and the emitted token if it is not among them."""
    width = max(1, request.top_k)
    emitted, ids = np.empty(len(rows), np.float32), np.empty((len(rows), width), np.uint32)
    top = np.empty(ids.shape, np.float32)
    for place, (row, token) in enumerate(zip(rows, request.output.tolist(), strict=True)):
        emitted[place] = row[str(token)]["logprob"]
        # Among ties the emitted token, then the lowest id.
        best = sorted((-entry["logprob"], int(id) != token, int(id)) for id, entry in row.items())
        if len(best) < width:
            raise ValueError
        top[place], ids[place] = [-x[0] for x in best[:width]], [x[2] for x in best[:width]]
    if not (np.isfinite(top).all() and np.isfinite(emitted).all()):
        raise EngineFault("the vLLM server's model produced a NaN or an infinity")
    if (np.logaddexp.reduce(top, axis=1) > 0.01).any():
        raise EngineFault("the vLLM server's numbers are not logprobs; leave its --logprobs-mode alone")
    is_emitted, k = (ids == request.output[:, None])[:, : request.top_k], request.top_k
    rank = (is_emitted * np.arange(1, k + 1)).sum(axis=1, dtype=np.uint32)
    draws = _draws(emitted, ids, top, request.sampling) if request.sampling else None
    return Scores(emitted, rank, ids[:, :k], top[:, :k], draws=draws)


def _draws(emitted: Floats, ids: Ids, top: Floats, sampling: Sampling) -> Draws | None:
    """The unlisted tokens get the most weight that they can have, which only ever excuses a token.

    None where a list cannot bound them: after penalties, a bias, or a temperature above 1.
    """
    if sampling.moves_logits or sampling.temperature > 1:
        return None
    temperature = 1.0 if sampling.temperature < GREEDY_BELOW else sampling.temperature
    gap, top_gap = top[:, 0] - emitted, top[:, :1] - top
    weights = np.exp(-top_gap.astype(float) / temperature)
    # In units of the last listed token, which none of them outweighs.
    unlisted = (1 + 1e-6 - np.exp(top.astype(float)).sum(axis=1)).clip(min=0) / np.exp(
        top[:, -1].clip(min=-80)
    )
    tail = unlisted * weights[:, -1]
    total, is_above = weights.sum(axis=1) + tail, top_gap < gap[:, None]
    below = (weights * (top_gap > gap[:, None])).sum(axis=1) + tail * (gap < top_gap[:, -1])
    kept = weights[:, : sampling.top_k].sum(axis=1) if 0 < sampling.top_k <= top.shape[1] else total
    return Draws(
        logprob=(-gap / temperature - np.log(total)).astype(np.float32),
        mass_below=(below / total).astype(np.float32),
        mass_above=((weights * is_above).sum(axis=1) / total).astype(np.float32),
        count_above=is_above.sum(axis=1, dtype=np.uint32),
        gap=gap,
        top_k_mass=(kept / total).astype(np.float32),
        mass_before=np.full(len(gap), np.nan, np.float32),
        top_ids=ids,
        top_gap=top_gap,
    )
