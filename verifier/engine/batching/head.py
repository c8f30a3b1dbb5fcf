"""From hidden states to scores, a bounded slice of logits at a time."""

from collections.abc import Callable
from dataclasses import fields
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from verifier.engine.batching.job import Chunk
from verifier.engine.batching.sampling import to_draws, weigh
from verifier.engine.device import upload
from verifier.engine.interface import Draws, Request, Scores
from verifier.engine.model.batch import round_up
from verifier_kernels.operations import Operations

Arrays = TypeVar("Arrays", Scores, Draws)

LOGITS_AT_ONCE = {"cpu": 3 << 22, "cuda": 1 << 29}


class Reduced(NamedTuple):
    """Some of one chunk's rows, on their way to the host."""

    targets: Tensor  # [rows]
    emitted: Tensor  # [rows, 1] logits
    top: Tensor  # [rows, k] logits
    top_ids: Tensor  # [rows, k], the lowest first among equals
    log_total: Tensor  # [rows]
    probes: Tensor | None  # [rows, W] logits
    draws: Tensor | None  # as `weigh` lays them out


def slice_rows(vocab_size: int, device: torch.device) -> int:
    return min(4096, max(64, LOGITS_AT_ONCE[device.type] // vocab_size // 64 * 64))


def reduce_chunks(
    ops: Operations, chunks: list[Chunk], hidden: Tensor, project: Callable[[Tensor], Tensor], step: int
) -> list[list[Reduced]]:
    """Launch the head on the chunks' scored rows, which lie end to end in `hidden`. Nothing here waits."""
    bounds = [0, *accumulate(len(chunk.scored) for chunk in chunks)]
    results: list[list[Reduced]] = [[] for _ in chunks]
    for first in range(0, bounds[-1], step):
        last = min(first + step, bounds[-1])
        spans = {
            index: slice(max(bounds[index], first) - first, min(bounds[index + 1], last) - first)
            for index in range(len(chunks))
            if max(bounds[index], first) < min(bounds[index + 1], last)
        }
        padded = round_up(last, ops.row_multiple)
        logits = project(hidden[first:padded])[: last - first]
        ranked = ops.rank_logits(logits, max(1, *(chunks[index].job.request.top_k for index in spans)))
        for index, rows in spans.items():
            output = chunks[index].outputs.start + first + rows.start - bounds[index]
            request = chunks[index].job.request
            results[index].append(_reduce(ops, request, output, logits[rows], *(x[rows] for x in ranked)))
        del logits  # before the next slice is allocated
    return results


def _reduce(
    ops: Operations,
    request: Request,
    first: int,
    logits: Tensor,
    top: Tensor,
    top_ids: Tensor,
    log_total: Tensor,
) -> Reduced:
    outputs = slice(first, first + len(logits))
    wanted = request.output[outputs, None].astype(np.int64)
    if request.probe_ids is not None:
        wanted = np.concatenate([wanted, request.probe_ids[outputs].astype(np.int64)], 1)
    [ids] = upload([wanted], logits.device)
    k = max(1, request.top_k)
    top, top_ids = top[:, :k], top_ids[:, :k]
    draws = weigh(ops, request, first, logits, ids[:, 0], top, top_ids) if request.sampling else None
    picked, top, top_ids, log_total = (
        _to_host(x) for x in (logits.gather(1, ids).float(), top, top_ids, log_total)
    )
    return Reduced(
        torch.from_numpy(wanted[:, 0]),
        picked[:, :1],
        top,
        top_ids,
        log_total,
        None if request.probe_ids is None else picked[:, 1:],
        None if draws is None else _to_host(draws),
    )


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.contiguous().to("cpu", non_blocking=True)


def to_scores(reduced: Reduced, request: Request) -> Scores:
    """Once the device has finished: subtract the normaliser, and put the emitted token first among equals."""
    targets, emitted, top, ids, log_total = (tensor.numpy() for tensor in reduced[:5] if tensor is not None)
    k, best = request.top_k, top[:, :1]
    top, ids, places = top[:, :k], ids[:, :k], np.arange(k)
    place = (top > emitted).sum(1, keepdims=True)
    old_place = k - np.cumsum(ids == targets[:, None], 1).sum(1, keepdims=True)  # k when it is not listed
    ids = np.where((places > place) & (places <= old_place), np.roll(ids, 1, 1), ids)
    ids = np.where(places == place, targets[:, None], ids)

    def logprobs(logits: Any) -> Any:
        with np.errstate(invalid="ignore", over="ignore"):  # the engine looks for these afterwards
            return (logits - best) - log_total[:, None]

    return Scores(
        logprobs(emitted)[:, 0],
        np.where(place < k, place + 1, 0)[:, 0].astype(np.uint32),
        ids.astype(np.uint32),
        logprobs(top),
        None if reduced.probes is None else logprobs(reduced.probes.numpy()),
        to_draws(reduced.draws.numpy(), request.sampling)
        if request.sampling and reduced.draws is not None
        else None,
    )


def no_scores(request: Request) -> Scores:
    """The answer for an empty output."""
    floats, ids, shape = np.empty(0, np.float32), np.empty(0, np.uint32), (0, request.top_k)
    return Scores(
        floats,
        ids,
        ids.reshape(shape),
        floats.reshape(shape),
        None if request.probe_ids is None else floats.reshape(request.probe_ids.shape),
        to_draws(floats.reshape(0, 7 + 2 * max(1, request.top_k)), request.sampling)
        if request.sampling
        else None,
    )


def join(parts: list[Arrays]) -> Arrays:
    def column(values: list[Any]) -> Any:
        if values[0] is None:
            return None
        return join(values) if isinstance(values[0], Draws) else np.concatenate(values)

    first = parts[0]
    return type(first)(*(column([getattr(part, field.name) for part in parts]) for field in fields(first)))
