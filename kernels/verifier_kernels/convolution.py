"""DeltaNet's short causal convolution, which never reads across a sequence's start."""

import triton
import triton.language as tl
from torch import Tensor

from verifier_kernels.emit import for_each_row
from verifier_kernels.twins import Sequences

ROWS = 16


@triton.jit
def _convolve(
    x, weight, before, owner, offset, out,
    STRIDE: tl.constexpr, BEFORE_STRIDE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr,
    SPAN: tl.constexpr, TAPS: tl.constexpr, UNIT: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    within = tl.arange(0, SPAN)[None, :]
    column, inside = tl.program_id(0) * SIZE + within, within < SIZE
    place = tl.load(offset + row)
    carried = before + (tl.load(owner + row) * (TAPS - 1) + place) * BEFORE_STRIDE
    total = tl.zeros([ROWS, SPAN], tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        value = tl.load(x + (row - back) * STRIDE + column, inside & (place >= back), 0.0)
        if back > 0:  # two loads, because a choice between pointers would hide their alignment
            value = tl.load(carried + tap * BEFORE_STRIDE + column, inside & (place < back), value)
        total += value.to(tl.float32) * for_each_row(weight + tap * WIDTH, row, column, inside)
    total *= tl.sigmoid(total)
    if UNIT:
        total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    tl.store(out + row * WIDTH + column, total.to(out.dtype.element_ty), inside)


def convolve(
    x: Tensor, weight: Tensor, before: Tensor, sequences: Sequences, size: int, unit: bool
) -> Tensor:
    rows, width = x.shape
    out = x.new_empty(rows, width // size, size)
    sizes = x.stride(0), before.stride(1), width, size, triton.next_power_of_2(size), len(weight), unit, ROWS
    _convolve[(width // size, rows // ROWS)](
        x, weight, before, sequences.owner, sequences.offset, out, *sizes
    )
    return out
