"""Where an emitted token stood under the sampling settings that it was said to be drawn with."""

import numpy as np
import torch
from torch import Tensor

from verifier.engine.device import upload
from verifier.engine.interface import GREEDY_BELOW, Draws, Floats, Request, Sampling
from verifier_kernels.operations import Operations

SLOW_PATH_LOGITS = 1 << 25  # in float32 at once
MOST_RANKED = 256  # `rank_logits` finds one token at a time, so beyond this a sort is faster


def temperature_of(sampling: Sampling) -> float:
    return 1.0 if sampling.temperature < GREEDY_BELOW else float(sampling.temperature)


def weigh(
    ops: Operations, request: Request, first: int, logits: Tensor, targets: Tensor, top: Tensor, ids: Tensor
) -> Tensor:
    """[rows, 7 + 2K] for the outputs from `first`: `weigh_logits`' five columns, the top-k weight, the gap,
    and the gaps and ids of the K best tokens. float32 holds every id exactly.

    `top` and `ids` are the best raw logits, which serve unless penalties reorder them or more are needed.
    """
    sampling = request.sampling
    assert sampling
    vocab_size, listed, temperature = logits.shape[1], top.shape[1], temperature_of(sampling)
    top_k = sampling.top_k if 0 < sampling.top_k < vocab_size else 0

    def columns(logits: Tensor, targets: Tensor, top: Tensor, ids: Tensor) -> Tensor:
        emitted = logits.gather(1, targets[:, None]).float()
        best, targets = (x.clone(memory_format=torch.contiguous_format) for x in (top[:, :1], targets))
        sums = ops.weigh_logits(logits, targets, best[:, 0], temperature)
        # In float64, because the order of torch's sum depends on the shape.
        kept = ((top[:, :top_k] - best) / temperature).exp().double().sum(1, keepdim=True).float()
        gaps = best - torch.cat([emitted, top[:, :listed]], 1)
        return torch.cat([sums, kept if top_k else sums[:, :1], gaps, ids[:, :listed].float()], 1)

    if not sampling.moves_logits and top_k <= listed:
        return columns(logits, targets, top, ids)
    parts = []
    step = max(1, SLOW_PATH_LOGITS // vocab_size)
    for row in range(0, len(logits), step):
        x = logits[row : row + step].to(torch.float32, copy=True)
        if sampling.logit_bias:
            biased, amounts = zip(*sampling.logit_bias, strict=True)
            places, bias = upload([np.array(biased, np.int64), np.array(amounts, np.float32)], x.device)
            x.index_copy_(1, places, x.index_select(1, places) + bias)
        if sampling.has_penalties:
            _penalise(x, request, sampling, first + row)
        top, ids, _ = ops.rank_logits(x, top_k if listed < top_k <= MOST_RANKED else listed)
        if top_k > top.shape[1]:
            top = x.topk(top_k).values
        parts.append(columns(x, targets[row : row + step], top, ids))
    return torch.cat(parts)


def _penalise(logits: Tensor, request: Request, sampling: Sampling, first: int) -> None:
    """By default as vLLM: repetition looks at the prompt and the output, the others at the output alone."""
    rows, window = len(logits), sampling.penalty_window
    history = np.concatenate([request.prompt, request.output[: first + rows - 1]]).astype(np.int64)
    ids, places = np.unique(history, return_inverse=True)
    # Row r counts the history from starts[r] to ends[r]. Each step adds one token, and may drop one.
    ends = len(request.prompt) + first + np.arange(rows)
    starts = np.maximum(ends - window, 0) if window else np.full(rows, len(request.prompt))
    earlier = np.bincount(places[starts[0] : ends[0]], minlength=len(ids)).astype(np.float32)
    in_prompt = np.isin(ids, request.prompt) & (sampling.repetition_in_prompt and not window)
    moves = places[ends[:-1]], places[starts[:-1]], -np.diff(starts).astype(np.float32)
    columns, prompted, before, added, dropped, drops = upload(
        [ids, in_prompt.astype(np.int32), earlier, *moves], logits.device
    )
    counts = logits.new_zeros(rows, len(ids))
    counts[0] = before
    counts[1:].scatter_(1, added[:, None], 1.0).scatter_add_(1, dropped[:, None], drops[:, None])
    counts = counts.cumsum(0)
    x, repetition = logits.index_select(1, columns), sampling.repetition_penalty
    x = torch.where(counts + prompted > 0, torch.where(x > 0, x / repetition, x * repetition), x)
    x = x - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
    logits.index_copy_(1, columns, x)


def to_draws(columns: Floats, sampling: Sampling) -> Draws:
    total, below, above, before, count, kept, gap = np.ascontiguousarray(columns[:, :7].T)
    top_gap, top_ids = np.hsplit(columns[:, 7:], 2)
    return Draws(
        logprob=-gap / np.float32(temperature_of(sampling)) - np.log(total),
        mass_below=np.minimum(below / total, 1),
        mass_above=np.minimum(above / total, 1),
        count_above=count.astype(np.uint32),
        gap=gap,
        top_k_mass=np.minimum(kept / total, 1),
        mass_before=np.minimum(before / total, 1),
        top_ids=top_ids.astype(np.uint32),
        top_gap=top_gap,
    )
