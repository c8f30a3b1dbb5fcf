"""The head's reductions, each while a row of logits is in the cache. Ragged vocabularies go to the twins."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from verifier_kernels import head_twins
from verifier_kernels.cpu.compiler import Kernel
from verifier_kernels.cpu.language import (
    DOUBLE,
    FLOAT,
    INDEX,
    LANES,
    LOG2_E,
    WORD,
    Array,
    Program,
    Value,
    Variable,
    exp2,
)

GROUP = 8 * LANES  # logits that are summed in float32, before they join a total in float64
MOST_LISTED = 256  # by insertion. For more, the twin is faster.
DEGREE = 6  # of exp2, for the precision of float32


def _sum(p: Program, width: Value, count: int, terms: Callable[[Value], Sequence[Value]]) -> list[Value]:
    """`terms` gives `count` vectors for the logits from a column."""
    totals = [Variable(p.vector(0, DOUBLE)) for _ in range(count)]
    for group in p.range(width, GROUP):
        parts = [Variable(p.vector(0)) for _ in totals]
        for column in p.range(group + GROUP, LANES, start=group):
            for part, term in zip(parts, terms(column), strict=True):
                part.value += term
        for total, part in zip(totals, parts, strict=True):
            total.value += part.value.cast("fpext", DOUBLE)
    return [total.value.fold().cast("fptrunc", FLOAT) for total in totals]


@Kernel
def _rank(
    p: Program, row: Value, logits: Array, width: Value, top: Array, ids: Array, k: Value, total: Array
) -> None:
    logits, top, ids = logits[row], top[row], ids[row]
    listed, least = Variable(p.value(0, INDEX)), Variable(p.value(-math.inf))
    for first in p.range(width, 2 * LANES):
        with p.when((logits[first].load(2 * LANES) > least.value).any() | (listed.value < k)):
            for token in p.range(first + 2 * LANES, start=first):
                logit = logits[token].item()
                with p.when((logit > least.value) | (listed.value < k)):
                    listed.value = (listed.value + 1).at_most(k)
                    _insert(p, top, ids, listed.value - 1, logit, token)
                    least.value = top[listed.value - 1].item()
    best = top[0].item()
    [weights] = _sum(p, width, 1, lambda column: [exp2((logits[column].load() - best) * LOG2_E, DEGREE)])
    total[row].store(weights)


def _insert(p: Program, top: Array, ids: Array, last: Value, logit: Value, token: Value) -> None:
    """Into a sorted list, in place of its last entry. It passes no equal logit, whose id is lower."""
    place = Variable(last)
    for _ in p.loop(lambda: (place.value > 0) & (logit > top[(place.value - 1).at_least(0)].item())):
        for entries in top, ids:
            entries[place.value].store(entries[place.value - 1].item())
        place.value -= 1
    top[place.value].store(logit)
    ids[place.value].store(token)


def rank_logits(logits: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    rows, width = logits.shape
    if width % GROUP or not 0 < k <= min(width, MOST_LISTED):
        return head_twins.rank_logits(logits, k)
    top, ids = (logits.new_empty(rows, k, dtype=dtype) for dtype in (torch.float32, torch.int32))
    total = top.new_empty(rows)
    _rank(rows, logits, width, top, ids, k, total, at_once=4)
    return top, ids, total.log()


@Kernel
def _weigh(
    p: Program, row: Value, logits: Array, width: Value, targets: Array, best: Array, scale: Value, out: Array
) -> None:
    target = targets[row].item()
    emitted, highest = logits[row, target].item(), best[row].item()

    def terms(column: Value) -> list[Value]:
        x = logits[row, column].load()
        weight = exp2((x - highest) * scale, DEGREE)
        is_before = p.lane_numbers() < (target - column).cast("trunc", WORD)
        kept = [condition.where(weight, 0) for condition in (x < emitted, x > emitted, is_before)]
        return [weight, *kept, (x > emitted).where(p.vector(1), 0)]

    for place, total in enumerate(_sum(p, width, 5, terms)):
        out[row, place].store(total)


def weigh_logits(logits: Tensor, targets: Tensor, best: Tensor, temperature: float) -> Tensor:
    rows, width = logits.shape
    if width % GROUP:
        return head_twins.weigh_logits(logits, targets, best, temperature)
    out = logits.new_empty(rows, 5, dtype=torch.float32)
    _weigh(rows, logits, width, targets, best, LOG2_E / temperature, out, at_once=4)
    return out
