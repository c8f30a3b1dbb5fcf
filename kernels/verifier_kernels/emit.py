"""How a kernel stores its result: in the model's dtype, quantised for an FP8 matmul, or both.

In every kernel here the launch settings are fixed, and only the model's sizes are compile-time constants.
So a row's bits do not depend on its batch, and no request can cause a compilation.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from verifier_kernels.activation import FP8, GROUP, Activation, Form

TILE_ROWS = 32  # divides every batch's padded row count


def allocate(rows: int, width: int, like: Tensor, form: Form) -> Activation:
    plain = like.new_empty(rows, width) if Form.PLAIN in form else None
    if Form.QUANTISED not in form:
        return Activation(plain)
    codes = like.new_empty(rows, width, dtype=FP8)
    return Activation(plain, codes, like.new_empty(width // GROUP, rows, dtype=torch.float32))


@triton.jit
def emit(
    x, at, inside, scale_at, scale_inside, plain, codes, scales, dtype: tl.constexpr, POWER: tl.constexpr
):
    """Store a float32 tile, each of whose rows is one quantisation group. POWER rounds the scales up."""
    x = x.to(dtype)  # vLLM quantises the rounded value
    if plain is not None:
        tl.store(plain + at, x, inside)
    if codes is not None:
        x = x.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(x), 1), 1e-10) / 448.0
        if POWER:
            bits = scale.to(tl.int32, bitcast=True)
            scale = ((bits + 0x007FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
        tl.store(codes + at, (x / scale[:, None]).to(tl.float8e4nv), inside)  # the cast saturates
        tl.store(scales + scale_at, scale, scale_inside)


@triton.jit
def for_each_row(weight, row, column, inside):
    """Load [1, columns] weights in a tile's own shape, which spares a trip through shared memory."""
    return tl.load(weight + column + tl.zeros_like(row), inside, 0.0)
