"""From the merged projection to queries, keys and values: the head norms and RoPE in one pass."""

import triton
import triton.language as tl
from torch import Tensor

ROWS = 16


@triton.jit
def _turned(source, angles, weight, eps, SIZE: tl.constexpr, SPAN: tl.constexpr, HALF: tl.constexpr):
    """One head of several rows. `source` and `angles` are [rows, 1] pointers."""
    column = tl.arange(0, SPAN)[None, :]
    inside, turns = column < SIZE, column < 2 * HALF
    opposite = (column + HALF) % (2 * HALF)
    x = tl.load(source + column, inside, 0.0).to(tl.float32)
    partner = tl.load(source + opposite, turns, 0.0).to(tl.float32)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        x = x * scale * tl.load(weight + column, inside, 0.0)
        partner = partner * scale * tl.load(weight + opposite, turns, 0.0)
    cos = tl.load(angles + column % HALF, turns, 0.0).to(tl.float32)
    sin = tl.load(angles + HALF + column % HALF, turns, 0.0).to(tl.float32)
    return tl.where(turns, x * cos + tl.where(column < HALF, -partner, partner) * sin, x)


@triton.jit
def _rotate(
    projected, angles, query_norm, key_norm, q, k, v, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, PER_QUERY: tl.constexpr,
    SIZE: tl.constexpr, SPAN: tl.constexpr, HALF: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    row = (tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, SPAN)[None, :]
    inside = column < SIZE
    source = projected + row * ((HEADS * PER_QUERY + 2 * KV_HEADS) * SIZE)
    own_angles = angles + row * (2 * HALF)
    if head < HEADS:
        query = _turned(source + head * (PER_QUERY * SIZE), own_angles, query_norm, eps, SIZE, SPAN, HALF)
        tl.store(q + (row * HEADS + head) * SIZE + column, query.to(q.dtype.element_ty), inside)
    else:
        keys = source + (HEADS * (PER_QUERY - 1) + head) * SIZE
        at = (row * KV_HEADS + head - HEADS) * SIZE + column
        tl.store(
            k + at, _turned(keys, own_angles, key_norm, eps, SIZE, SPAN, HALF).to(k.dtype.element_ty), inside
        )
        tl.store(v + at, tl.load(keys + KV_HEADS * SIZE + column, inside), inside)


def rotate(
    projected: Tensor, angles: Tensor, norms: Tensor | None, eps: float, heads: int, gated: bool, kv: Tensor
) -> Tensor:
    _, rows, kv_heads, size = kv.shape
    q = projected.new_empty(rows, heads, size)
    weights = (None, None) if norms is None else norms.unbind()
    sizes = heads, kv_heads, 1 + gated, size, triton.next_power_of_2(size), angles.shape[2], ROWS
    _rotate[(heads + kv_heads, rows // ROWS)](projected, angles, *weights, q, *kv.unbind(), eps, *sizes)
    return q
