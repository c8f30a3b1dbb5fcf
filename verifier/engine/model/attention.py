"""Causal attention in plain PyTorch, with the same bits however a sequence is cut."""

from collections import defaultdict
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from verifier.engine.device import upload
from verifier.engine.model.batch import Batch, Inputs, round_up
from verifier_kernels.twins import BLOCK

NO_TILES = 1 << 30


class Attend(Protocol):
    name: str
    tile: int  # a segment that reaches past this position needs a history

    def __call__(self, q: Tensor, kv: Tensor, inputs: Inputs, layer: int) -> Tensor:
        """q: [rows, heads, size]. kv: [2, rows, kv heads, size], already copied into the histories."""


class Plan(NamedTuple):
    """A batch's blocks of 64 positions, regrouped so that those at one position go through one matmul.

    Every index picks one head of one row. A short last block repeats its last row, which the mask hides.
    """

    queries: Tensor  # [blocks, kv heads, group, 64]
    own_keys: Tensor  # [blocks, kv heads, 1, 64]
    keys: list[Tensor]  # for each position: [its blocks, kv heads, the keys that they see]
    results: Tensor  # [rows, heads]: the inverse of `queries`


class BlockAttention:
    """Every matrix that it multiplies has a shape that depends on the position alone."""

    tile = NO_TILES

    def __init__(self, in_bfloat16: bool = False) -> None:
        self.name = "blocks-bf16" if in_bfloat16 else "blocks"
        self._in_bfloat16 = in_bfloat16
        self._plans: WeakKeyDictionary[Batch, Plan] = WeakKeyDictionary()

    def __call__(self, q: Tensor, kv: Tensor, inputs: Inputs, layer: int) -> Tensor:
        batch = inputs.batch
        if batch not in self._plans:
            self._plans[batch] = _plan(batch, q, kv.shape[2])
        plan = self._plans[batch]
        keys, values = keys_in_tile(kv, batch, layer)
        queries = _pick(q, plan.queries)
        out = torch.empty_like(queries)
        future = q.new_full((BLOCK, BLOCK), -torch.inf).triu_(1).repeat(queries.shape[2], 1)
        offsets = (queries * _pick(keys, plan.own_keys)).sum(4, keepdim=True) if self._in_bfloat16 else None
        stop = 0
        for seen in plan.keys:
            blocks = slice(stop, stop := stop + len(seen))
            operands = queries[blocks].flatten(2, 3), _pick(keys, seen), _pick(values, seen), future
            if offsets is None:
                out[blocks].flatten(2, 3).copy_(_in_float32(*operands))
            else:
                _in_bfloat16(*operands, offsets[blocks].flatten(2, 3), out[blocks].flatten(2, 3))
        return _pick(out, plan.results)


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


def _plan(batch: Batch, q: Tensor, kv_heads: int) -> Plan:
    rows, heads, _ = q.shape
    kv_head, head = np.arange(kv_heads)[:, None], np.arange(heads).reshape(kv_heads, -1, 1)
    queries, keys = defaultdict(list), defaultdict(list)
    first_key = 0
    for segment, own in zip(batch.segments, batch.rows, strict=True):
        positions = np.minimum(np.arange(round_up(segment.stop, BLOCK)), segment.stop - 1)
        key_indices = (first_key + positions) * kv_heads + kv_head
        for start in range(segment.start, segment.stop, BLOCK):
            queries[start].append(
                (own.start - segment.start + positions[start : start + BLOCK]) * heads + head
            )
            keys[start].append(key_indices[:, : start + BLOCK])
        first_key += segment.stop
    gathered = np.concatenate(list(queries.values()))
    seen = [np.stack(indices) for indices in keys.values()]
    own_keys = np.concatenate([indices[:, :, None, -BLOCK:] for indices in seen])
    results = np.zeros(rows * heads, np.int64)
    real, first_place = np.unique(gathered, return_index=True)
    results[real] = first_place
    arrays = upload([gathered, own_keys, results.reshape(rows, heads), *seen], q.device)
    return Plan(arrays[0], arrays[1], arrays[3:], arrays[2])


def _in_float32(q: Tensor, keys: Tensor, values: Tensor, future: Tensor) -> Tensor:
    """All [blocks, kv heads, rows, size]. `future` masks the last 64 keys."""
    mask = pad(future.float(), (keys.shape[2] - BLOCK, 0))
    return scaled_dot_product_attention(q.float(), keys.float(), values.float(), mask)


def _in_bfloat16(
    q: Tensor, keys: Tensor, values: Tensor, future: Tensor, offsets: Tensor, out: Tensor
) -> None:
    """The same on oneDNN's bf16 matmuls, which is twice as fast where torch's own kernel lacks AMX.

    Those round the scores to bf16. So each row first loses its score against itself, which the softmax
    ignores: scores in the thousands, as Qwen2's biases give, become small enough to keep their precision.
    """
    q, keys, values, offsets, out = (x.flatten(0, 1) for x in (q, keys, values, offsets, out))
    scale = q.shape[2] ** -0.5
    scores = torch.baddbmm(offsets, q, keys.mT, beta=-scale, alpha=scale)
    scores[..., -BLOCK:].add_(future)
    torch.bmm(scores.softmax(2), values, out=out)
