"""Joining attention over two disjoint sets of keys."""

import triton
import triton.language as tl
from torch import Tensor

ROWS = 16


@triton.jit(
    do_not_specialize=["rows", "lse_stride", "other_lse_stride"], do_not_specialize_on_alignment=["lse"]
)
def _merge(
    out, lse, other, other_lse, joined_lse,
    rows, lse_stride, other_lse_stride, other_row_stride, other_head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, SPAN)[None, :]
    real = row < rows
    inside = real & (column < SIZE)
    first = tl.load(lse + head * lse_stride + row, real, 0.0)
    second = tl.load(other_lse + head * other_lse_stride + row, real, 0.0)
    own = out + (row * HEADS + head) * SIZE + column
    x = tl.load(own, inside, 0.0).to(tl.float32)
    y = tl.load(other + row * other_row_stride + head * other_head_stride + column, inside, 0.0).to(
        tl.float32
    )
    tl.store(own, (x + (y - x) * tl.sigmoid(second - first)).to(out.dtype.element_ty), inside)
    joined = tl.maximum(first, second) + tl.log(1 + tl.exp(-tl.abs(first - second)))
    tl.store(joined_lse + head * rows + row, joined, real)


def merge_attention(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> Tensor:
    rows, heads, size = out.shape
    assert out.is_contiguous() and other.stride(2) == 1
    joined = lse.new_empty(heads, rows)
    strides = lse.stride(0), other_lse.stride(0), *other.stride()[:2]
    sizes = heads, size, triton.next_power_of_2(size), ROWS
    _merge[(heads, triton.cdiv(rows, ROWS))](out, lse, other, other_lse, joined, rows, *strides, *sizes)
    return joined
