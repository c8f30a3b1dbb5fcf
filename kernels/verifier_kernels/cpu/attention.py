"""Causal attention in bfloat16, with the scores in float32 and never outside the cache.

One item is one head of a block of 64 queries. Each query has a lane to itself and meets the keys in tiles
from position 0, so its bits depend neither on its neighbours nor on where its sequence was cut.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from verifier_kernels.cpu.compiler import Kernel
from verifier_kernels.cpu.language import (
    FLOAT,
    LANES,
    LOG2_E,
    SHORT,
    WORD,
    Array,
    Program,
    Value,
    Variable,
    dot_pairs,
    exp2,
    interleave,
    transpose,
)
from verifier_kernels.twins import BLOCK, Sequences

COLUMNS = range(0, BLOCK, LANES)  # a block's queries, as vectors
HEIGHT = 4  # rows of a product that are made at once. Four by four vectors of sums fill half the registers.

Rows = Callable[[Value], Array]  # one head of each row of a block or a tile


class _Block:
    """Queries run along the last axis. A word holds two neighbours of the axis that a product sums over."""

    def __init__(self, p: Program, q: Rows, size: int) -> None:
        self.p, self.size = p, size
        self.queries, self.scores = p.scratch(WORD, size // 2, BLOCK), p.scratch(FLOAT, BLOCK, BLOCK)
        self.weights, self.sums = p.scratch(WORD, BLOCK // 2, BLOCK), p.scratch(FLOAT, size, BLOCK)
        self.best, self.total, self.fading = (p.scratch(FLOAT, BLOCK) for _ in range(3))
        for column in p.range(BLOCK, LANES):
            for pair in p.range(size // 2, LANES):
                rows = [q(column + lane)[pair * 2].read(WORD) for lane in range(LANES)]
                for lane, turned in enumerate(transpose(rows)):
                    self.queries[pair + lane, column].store(turned)
            for place in p.range(size):
                self.sums[place, column].store(p.vector(0))
            self.best[column].store(p.vector(-math.inf))
            self.total[column].store(p.vector(0))

    def score(self, keys: Rows) -> None:
        """scores = keys · queries"""
        self._multiply(self.scores, BLOCK, lambda key: keys(key).every(2), self.queries, self.size // 2)

    def hide_the_future(self) -> None:
        p = self.p
        for key in p.range(BLOCK):
            for column in COLUMNS:
                is_future, scores = (
                    p.lane_numbers() + column < key.cast("trunc", WORD),
                    self.scores[key, column],
                )
                scores.store(is_future.where(p.value(-math.inf), scores.load()))

    def weigh(self) -> None:
        """weights = exp(scores - the best so far). What was summed under an earlier best will fade."""
        p, scale = self.p, LOG2_E / math.sqrt(self.size)
        for column in p.range(BLOCK, LANES):
            earlier = self.best[column].load()
            best, added = Variable(earlier), Variable(p.vector(0))
            for key in p.range(BLOCK, 4):
                a, b, c, d = (self.scores[key + row, column].load() for row in range(4))
                best.value = best.value.at_least(a.at_least(b).at_least(c.at_least(d)))
            for pair in p.range(BLOCK // 2):
                a, b = (
                    exp2((self.scores[pair * 2 + row, column].load() - best.value) * scale) for row in (0, 1)
                )
                low, high = (weight.cast("bitcast", WORD) + 0x8000 for weight in (a, b))  # to round them
                self.weights[pair, column].store((low >> 16) | (high & -0x10000))
                added.value += a + b
            self.fading[column].store(fading := exp2((earlier - best.value) * scale))
            self.total[column].store(self.total[column].load().fma(fading, added.value))
            self.best[column].store(best.value)

    def add(self, values: Rows) -> None:
        """sums = sums * fading + valuesᵀ · weights"""
        p, size = self.p, self.size
        paired = p.scratch(WORD, BLOCK // 2, size)
        for pair in p.range(BLOCK // 2):
            for place in range(0, size, 2 * LANES):
                a, b = (values(pair * 2 + row)[place].read(SHORT, 2 * LANES) for row in (0, 1))
                for half, mixed in enumerate(interleave(a, b)):
                    paired[pair, place + half * LANES].write(mixed)
        self._multiply(
            self.sums, size, lambda row: paired[0, row].every(size), self.weights, BLOCK // 2, self.fading
        )

    def finish(self, out: Rows, rows: Value) -> None:
        p = self.p
        for column in p.range(BLOCK, LANES):
            share = p.value(1) / self.total[column].load()
            for place in p.range(self.size, LANES):
                sums = [self.sums[place + lane, column].load() * share for lane in range(LANES)]
                for lane, turned in enumerate(transpose(sums)):
                    with p.when(column + lane < rows):
                        out(column + lane)[place].store(turned)

    def _multiply(
        self,
        out: Array,
        rows: int,
        left: Rows,
        right: Array,
        depth: int,
        kept: Array | None = None,
    ) -> None:
        """out = out * kept + left · right. Each term of the sum is a pair of products."""
        p = self.p
        for top in p.range(rows, HEIGHT):
            lefts = [left(top + row) for row in range(HEIGHT)]
            cells = [(row, column) for row in range(HEIGHT) for column in COLUMNS]
            sums = [
                Variable(out[top + row, column].load() * kept[column].load() if kept else p.vector(0))
                for row, column in cells
            ]
            for step in p.range(depth):
                words = [one[step].read(WORD, 0).spread() for one in lefts]
                vectors = {column: right[step, column].load() for column in COLUMNS}
                for total, (row, column) in zip(sums, cells, strict=True):
                    total.value = dot_pairs(total.value, vectors[column], words[row])
            for total, (row, column) in zip(sums, cells, strict=True):
                out[top + row, column].store(total.value)


@Kernel
def _attend(
    p: Program,
    item: Value,
    q: Array,
    keys: Array,
    values: Array,
    out: Array,
    blocks: Array,
    bounds: Array,
    key_bounds: Array,
    heads: Value,
    group: Value,
    size: int,
) -> None:
    place, head = blocks[item // heads], item % heads
    sequence = place[0].item()
    first_row, last_row = bounds[sequence].item() + place[1].item() * BLOCK, bounds[sequence + 1].item() - 1
    first_key, last_key = key_bounds[sequence].item(), key_bounds[sequence + 1].item() - 1
    own_keys = last_key - (last_row - first_row)  # where the tile of the block's own positions begins

    def rows(tensor: Array, first: Value, last: Value, head: Value) -> Rows:
        """A short last block repeats its last row, which the mask hides."""
        return lambda row: tensor[(first + row).at_most(last), head]

    block, kv_head = _Block(p, rows(q, first_row, last_row, head), size), head // group
    for tile in p.range(own_keys + 1, BLOCK, start=first_key):
        block.score(rows(keys, tile, last_key, kv_head))
        with p.when(tile > own_keys - 1):
            block.hide_the_future()
        block.weigh()
        block.add(rows(values, tile, last_key, kv_head))
    block.finish(rows(out, first_row, last_row, head), last_row + 1 - first_row)


def attend(q: Tensor, keys: Tensor, values: Tensor, sequences: Sequences, key_bounds: Tensor) -> Tensor:
    """q: [rows, heads, size]. The others: [keys, kv heads, size], each sequence's from its position 0."""
    (_, heads, size), blocks = q.shape, sequences.blocks
    assert size % (2 * LANES) == 0 and q.dtype == keys.dtype == values.dtype == torch.bfloat16
    out = q.new_empty(q.shape)
    out[sequences.bounds[-1] :] = 0
    tensors = q, keys, values, out, blocks, sequences.device_bounds, key_bounds
    _attend(len(blocks) * heads, *tensors, heads, heads // keys.shape[1], size=size)
    return out
