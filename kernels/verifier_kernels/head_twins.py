"""The head's reductions in plain PyTorch."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

GROUP = 128  # the best k logits lie in the k groups with the largest maxima
LOG2_E = math.log2(math.e)  # exp2 is four times as fast as exp on AMD cores
CACHED_LOGITS = 400_000  # for each thread: enough to hide the calls, few enough to stay near the core


def _in_float32(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time, in one buffer that is padded to whole groups with -inf.

    The buffer always gives each thread whole rows, so every value takes the same vector formula and every
    sum the same order, whatever the batch and the thread count. Its rows past the slice are left over.
    """
    rows, vocab_size = logits.shape
    step = torch.get_num_threads() * max(2, CACHED_LOGITS // vocab_size)
    buffer = logits.new_zeros(step, vocab_size + -vocab_size % GROUP, dtype=torch.float32)
    for first in range(0, rows, step):
        part = slice(first, min(first + step, rows))
        buffer[: part.stop - first, :vocab_size] = logits[part]
        if vocab_size % GROUP:
            buffer[:, vocab_size:] = -torch.inf
        yield part, buffer


def _best(values: Tensor, ids: Tensor, k: int) -> Tensor:
    """The places of the k largest values of each row, with the lowest id first among equals."""
    bits = (values + 0.0).view(torch.int32)  # adding zero turns -0 into +0
    ordered = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ordered.long().mul_(1 << 32).sub_(ids).topk(k).indices


def rank_logits(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's k best logits, their ids (the lowest first among equals), and log(sum(exp(x - best)))."""
    rows, vocab_size = logits.shape
    maxima, sums = [], []
    for _, x in _in_float32(logits):
        maxima.append(x.view(len(x), -1, GROUP).amax(2))
        sums.append(x.sub_(maxima[-1].amax(1, keepdim=True)).mul_(LOG2_E).exp2_().sum(1))
    count = maxima[0].shape[1]
    groups = _best(torch.cat(maxima)[:rows], torch.arange(count, device=logits.device), min(k, count))
    ids = (groups[..., None] * GROUP + torch.arange(GROUP, device=logits.device)).flatten(1)
    candidates = (
        logits.gather(1, ids.clamp_max(vocab_size - 1)).float().masked_fill_(ids >= vocab_size, -torch.inf)
    )
    places = _best(candidates, ids, k)
    return candidates.gather(1, places), ids.gather(1, places).int(), torch.cat(sums)[:rows].log()


def weigh_logits(logits: Tensor, targets: Tensor, best: Tensor, temperature: float) -> Tensor:
    """[rows, 5]: sums of exp((x - best) / temperature) over all logits, those below the target's logit, those
    above it and those with a lower id; then how many are above it."""
    sums, masks = [], None
    for part, x in _in_float32(logits):
        if masks is None:
            masks = x.new_empty(len(x), 2, x.shape[1])  # rows first, so that each stays with its thread
            targets, best = (pad(column, (0, len(x)))[:, None] for column in (targets, best))
            groups, lanes = (torch.arange(n, device=x.device) for n in (x.shape[1] // GROUP, GROUP))
        rows = slice(part.start, part.start + len(x))
        emitted, group, lane = x.gather(1, targets[rows]), targets[rows] // GROUP, targets[rows] % GROUP
        torch.lt(x, emitted, out=masks[:, 0])
        count = torch.gt(x, emitted, out=masks[:, 1]).sum(1)
        weights = x.sub_(best[rows]).mul_(LOG2_E / temperature).exp2_()
        of_groups, in_group = weights.view(len(x), -1, GROUP).sum(2), weights.gather(1, group * GROUP + lanes)
        before = (of_groups * (groups < group)).sum(1) + (in_group * (lanes < lane)).sum(1)
        sums.append(
            torch.stack([of_groups.sum(1), *masks.mul_(weights[:, None]).sum(2).t(), before, count], 1)
        )
    return torch.cat(sums)[: len(logits)]
