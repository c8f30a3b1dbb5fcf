"""The head's reductions, each in one read of a row of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from verifier_kernels.head_twins import GROUP

LANES = 32  # groups in flight


@triton.jit
def _scan(logits, maxima, log_total, VOCAB: tl.constexpr, GROUPS: tl.constexpr, LANES: tl.constexpr):
    """Each group's maximum, and the normaliser as a running sum for each lane."""
    row = tl.program_id(0).to(tl.int64)
    best = tl.full([LANES], -1e30, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    for first in range(0, GROUPS, LANES):
        group = first + tl.arange(0, LANES)
        column = group[:, None] * 128 + tl.arange(0, 128)[None, :]
        x = tl.load(logits + row * VOCAB + column, column < VOCAB, -float("inf")).to(tl.float32)
        largest = tl.max(x, 1)
        tl.store(maxima + row * GROUPS + group, largest, group < GROUPS)
        raised = tl.maximum(best, largest)
        total = total * tl.exp(best - raised) + tl.sum(tl.exp(x - raised[:, None]), 1)
        best = raised
    tl.store(log_total + row, tl.log(tl.sum(total * tl.exp(best - tl.max(best)))))


@triton.jit(do_not_specialize=["k"])
def _select(logits, maxima, top, top_ids, k, VOCAB: tl.constexpr, GROUPS: tl.constexpr, SPAN: tl.constexpr):
    """Take the best remaining logit k times, reading only the group that holds it."""
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, SPAN)
    remaining = tl.load(maxima + row * GROUPS + groups, groups < GROUPS, -float("inf"))
    last = tl.full([], float("inf"), tl.float32)
    last_id = tl.full([], -1, tl.int32)
    for place in range(k):
        best = tl.max(remaining)
        group = tl.min(tl.where(remaining == best, groups, GROUPS - 1))
        column = group * 128 + tl.arange(0, 128)
        x = tl.load(logits + row * VOCAB + column, column < VOCAB, -float("inf")).to(tl.float32)
        x = tl.where((x < last) | ((x == last) & (column > last_id)), x, -float("inf"))
        last, last_id = best, tl.min(tl.where(x == best, column, VOCAB - 1))
        tl.store(top + row * k + place, last)
        tl.store(top_ids + row * k + place, last_id)
        remaining = tl.where(
            groups == group, tl.max(tl.where(column == last_id, -float("inf"), x)), remaining
        )


def rank_logits(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, vocab_size = logits.shape
    groups = triton.cdiv(vocab_size, GROUP)
    maxima, top = (logits.new_empty(rows, width, dtype=torch.float32) for width in (groups, k))
    top_ids, log_total = top.new_empty(rows, k, dtype=torch.int32), top.new_empty(rows)
    _scan[(rows,)](logits, maxima, log_total, vocab_size, groups, LANES, num_warps=4)
    _select[(rows,)](
        logits, maxima, top, top_ids, k, vocab_size, groups, triton.next_power_of_2(groups), num_warps=2
    )
    return top, top_ids, log_total


@triton.jit
def _weigh(logits, targets, best, out, temperature, VOCAB: tl.constexpr, STEP: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    target, top = tl.load(targets + row), tl.load(best + row)
    own = tl.load(logits + row * VOCAB + target).to(tl.float32)
    sharpness = 1.0 / temperature
    total = tl.zeros([STEP], tl.float32)
    below = tl.zeros([STEP], tl.float32)
    above = tl.zeros([STEP], tl.float32)
    before = tl.zeros([STEP], tl.float32)
    count = tl.zeros([STEP], tl.float32)
    for first in range(0, VOCAB, STEP):
        column = first + tl.arange(0, STEP)
        x = tl.load(logits + row * VOCAB + column, column < VOCAB, -float("inf")).to(tl.float32)
        weight = tl.exp((x - top) * sharpness)
        total += weight
        below += tl.where(x < own, weight, 0.0)
        above += tl.where(x > own, weight, 0.0)
        before += tl.where(column < target, weight, 0.0)
        count += tl.where(x > own, 1.0, 0.0)
    tl.store(out + row * 5, tl.sum(total))
    tl.store(out + row * 5 + 1, tl.sum(below))
    tl.store(out + row * 5 + 2, tl.sum(above))
    tl.store(out + row * 5 + 3, tl.sum(before))
    tl.store(out + row * 5 + 4, tl.sum(count))


def weigh_logits(logits: Tensor, targets: Tensor, best: Tensor, temperature: float) -> Tensor:
    rows, vocab_size = logits.shape
    if logits.data_ptr() % 16:  # rows from the middle of an odd vocabulary would compile another variant
        logits = logits.clone()
    out = best.new_empty(rows, 5)
    _weigh[(rows,)](logits, targets, best, out, temperature, vocab_size, 4096, num_warps=8)
    return out
