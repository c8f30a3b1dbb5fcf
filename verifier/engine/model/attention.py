"""Causal attention, plain or by our CPU kernel, with the same bits however a sequence is cut."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from verifier.engine.device import upload
from verifier.engine.model.batch import Batch, Inputs
from verifier_kernels.twins import BLOCK

NO_TILES = 1 << 30
WINDOW = 256  # positions
CONTIGUOUS = torch.contiguous_format

_cpu_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # which also gives the log-sum-exp


class Attend(Protocol):
    name: str
    tile: int  # a segment that reaches past this position needs a history

    def __call__(self, q: Tensor, kv: Tensor, inputs: Inputs, layer: int) -> Tensor:
        """q: [rows, heads, size]. kv: [2, rows, kv heads, size], already copied into the histories."""


class Far(NamedTuple):
    """One sequence's blocks that see keys before their own window."""

    keys: slice  # all such keys of the sequence
    windows: list[tuple[int, Tensor]]  # how many of them a window sees, and its blocks' places in `queries`


class Plan(NamedTuple):
    """A batch's blocks of 64 positions, regrouped so that those at one place in a window share a matmul.

    Every index picks one head of one row. A short last block repeats its last row, which the mask hides.
    """

    queries: Tensor  # [blocks, kv heads, group, 64]
    keys: list[Tensor]  # for each place: [its blocks, kv heads, the keys that they see in their windows]
    results: Tensor  # [rows, heads]: the inverse of `queries`
    far: list[Far]


class BlockAttention:
    """Every matrix that it multiplies has a shape that depends on the position alone.

    On a CPU, a block attends to its own window of positions under a mask, and then to all earlier
    keys. Those need no mask and no copy for each block, and a whole window's blocks keep the cores busy.
    """

    name, tile = "blocks-fp32", NO_TILES

    def __init__(self) -> None:
        self._plans: WeakKeyDictionary[Batch, Plan] = WeakKeyDictionary()

    def __call__(self, q: Tensor, kv: Tensor, inputs: Inputs, layer: int) -> Tensor:
        batch = inputs.batch
        if batch not in self._plans:
            self._plans[batch] = _plan(batch, q, kv.shape[2], WINDOW if q.is_cpu else NO_TILES)
        plan = self._plans[batch]
        return _pick(_attend(_pick(q, plan.queries), *keys_in_tile(kv, batch, layer), plan), plan.results)


class CompiledAttention:
    """Our own kernel, for a CPU with bfloat16 arithmetic."""

    name, tile = "compiled-bf16", NO_TILES

    def __call__(self, q: Tensor, kv: Tensor, inputs: Inputs, layer: int) -> Tensor:
        from verifier_kernels.cpu.attention import attend

        return attend(q, *keys_in_tile(kv, inputs.batch, layer), inputs.sequences, inputs.key_bounds)


def keys_in_tile(kv: Tensor, batch: Batch, layer: int) -> tuple[Tensor, Tensor]:
    """Each piece's keys, and its values, from the start of its tile. The pieces lie end to end."""
    if all(piece.stop - piece.tile_start == piece.rows.stop - piece.rows.start for piece in batch.pieces):
        return kv[0], kv[1]
    parts = [
        kv[:, rows] if segment.history is None else segment.history[layer, :, tile_start:stop]
        for segment, rows, tile_start, stop in batch.pieces
    ]
    return torch.cat([part[0] for part in parts]), torch.cat([part[1] for part in parts])


def _pick(heads: Tensor, indices: Tensor) -> Tensor:
    return heads.view(-1, heads.shape[-1]).index_select(0, indices.flatten()).view(*indices.shape, -1)


def _plan(batch: Batch, q: Tensor, kv_heads: int, window: int) -> Plan:
    rows, heads, _ = q.shape
    kv_head, head = np.arange(kv_heads)[:, None], np.arange(heads).reshape(kv_heads, -1, 1)
    first_keys = [0, *accumulate(segment.stop for segment in batch.segments)]
    blocks = sorted(
        (start % window, index, start)
        for index, segment in enumerate(batch.segments)
        for start in range(segment.start, segment.stop, BLOCK)
    )
    queries, keys = [], defaultdict(list)
    far: dict[int, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, (place, index, start) in enumerate(blocks):
        segment = batch.segments[index]
        positions = np.minimum(np.arange(start - place, start + BLOCK), segment.stop - 1)
        queries.append((batch.rows[index].start - segment.start + positions[-BLOCK:]) * heads + head)
        keys[place].append((first_keys[index] + positions) * kv_heads + kv_head)
        if start > place:
            far[index][start - place].append(number)
    gathered, seen = np.stack(queries), [np.stack(indices) for indices in keys.values()]
    results = np.zeros(rows * heads, np.int64)
    real, first_place = np.unique(gathered, return_index=True)
    results[real] = first_place
    arrays = upload([gathered, results.reshape(rows, heads), *seen], q.device)
    earlier = [
        Far(
            slice(first_keys[index], first_keys[index] + max(windows)),
            [(count, torch.tensor(numbers)) for count, numbers in windows.items()],
        )
        for index, windows in far.items()
    ]
    return Plan(arrays[0], arrays[2:], arrays[1], earlier)


def _places(plan: Plan) -> Iterator[tuple[slice, Tensor]]:
    """The blocks at each place, and the keys that they see."""
    stop = 0
    for seen in plan.keys:
        yield slice(stop, stop := stop + len(seen)), seen


def _future(queries: Tensor) -> Tensor:
    """The mask over a block's own 64 keys, for every head of a group."""
    return queries.new_full((BLOCK, BLOCK), -torch.inf).triu_(1).repeat(queries.shape[2], 1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, plan: Plan) -> Tensor:
    """queries: [blocks, kv heads, group, 64, size], as is the result. The others: [keys, kv heads, size]."""
    q, future = queries.flatten(2, 3).float(), _future(queries).float()
    out = torch.empty_like(q, dtype=q.dtype if plan.far else queries.dtype)
    lse = q.new_empty(q.shape[:3])
    for blocks, seen in _places(plan):
        operands = q[blocks], _pick(keys, seen).float(), _pick(values, seen).float()
        mask = pad(future, (seen.shape[2] - BLOCK, 0))
        if q.is_cpu:
            out[blocks], lse[blocks] = _cpu_flash(*operands, attn_mask=mask)
        else:
            out[blocks] = scaled_dot_product_attention(*operands, mask)
    for far in plan.far:
        kv = [x[far.keys].transpose(0, 1).to(q.dtype, memory_format=CONTIGUOUS) for x in (keys, values)]
        for count, own in far.windows:
            shared = (x[:, :count].expand(len(own), -1, -1, -1) for x in kv)
            other, other_lse = _cpu_flash(q.index_select(0, own), *shared)
            near = out.index_select(0, own)
            inverse_share = (lse[own] - other_lse).exp_().add_(1)[..., None]
            out.index_copy_(0, own, near.add_(other.sub_(near).div_(inverse_share)))
    return out.to(queries.dtype)
