"""SwiGLU, the attention gate and the gated norm, each fused with the quantisation that follows it."""

import triton
import triton.language as tl
from torch import Tensor

from verifier_kernels.activation import GROUP, Activation, Form
from verifier_kernels.emit import TILE_ROWS, allocate, emit, for_each_row


@triton.jit
def _tile(ROWS: tl.constexpr):
    """This program's rows [ROWS] and its group of columns [1, 128]."""
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return row, tl.program_id(0) * 128 + tl.arange(0, 128)[None, :]


@triton.jit(do_not_specialize=["rows"])
def _swiglu(
    gate_up, plain, codes, scales, rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, POWER: tl.constexpr
):
    row, column = _tile(ROWS)
    source, inside = gate_up + row[:, None] * (2 * WIDTH) + column, column < WIDTH
    gate = tl.load(source, inside, 0.0).to(tl.float32)
    x = gate * tl.sigmoid(gate) * tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    at, scale_at = row[:, None] * WIDTH + column, tl.program_id(0) * rows + row
    emit(x, at, inside, scale_at, None, plain, codes, scales, gate_up.dtype.element_ty, POWER)


def swiglu(gate_up: Tensor, form: Form) -> Activation:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = allocate(rows, width, gate_up, form)
    grid = triton.cdiv(width, GROUP), rows // TILE_ROWS
    _swiglu[grid](gate_up, *out, rows, width, TILE_ROWS, Form.POWER_OF_TWO in form)
    return out


@triton.jit(do_not_specialize=["rows"])
def _gate_heads(
    heads,
    projected,
    plain,
    codes,
    scales,
    rows,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    POWER: tl.constexpr,
):
    row, column = _tile(ROWS)
    at, inside = row[:, None] * WIDTH + column, column < WIDTH
    x = tl.load(heads + at, inside, 0.0).to(tl.float32)
    if projected is not None:
        gate_column = column + (column // SIZE + 1) * SIZE
        x *= tl.sigmoid(tl.load(projected + row[:, None] * STRIDE + gate_column, inside, 0.0).to(tl.float32))
    scale_at = tl.program_id(0) * rows + row
    emit(x, at, inside, scale_at, None, plain, codes, scales, heads.dtype.element_ty, POWER)


def gate_heads(heads: Tensor, projected: Tensor | None, form: Form) -> Activation:
    if projected is None and form == Form.PLAIN:
        return Activation(heads.flatten(1))
    rows, count, size = heads.shape
    out = allocate(rows, count * size, heads, form)
    stride = 0 if projected is None else projected.stride(0)
    grid = triton.cdiv(count * size, GROUP), rows // TILE_ROWS
    sizes = stride, count * size, size, TILE_ROWS
    _gate_heads[grid](heads.contiguous(), projected, *out, rows, *sizes, Form.POWER_OF_TWO in form)
    return out


@triton.jit(do_not_specialize=["rows"])
def _gated_norm(
    heads, gates, weight, plain, codes, scales, rows, eps,
    STRIDE: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr,
    POWER: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    within = tl.arange(0, SPAN)[None, :]
    column, inside = head * SIZE + within, within < SIZE
    at = row[:, None] * WIDTH + column
    x = tl.load(heads + at, inside, 0.0).to(tl.float32)
    gate = tl.load(gates + row[:, None] * STRIDE + column, inside, 0.0).to(tl.float32)
    x = (
        x
        * tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        * for_each_row(weight, row[:, None], within, inside)
    )
    x *= gate * tl.sigmoid(gate)
    emit(x, at, inside, head * rows + row, None, plain, codes, scales, heads.dtype.element_ty, POWER)


def gated_norm(heads: Tensor, gate: Tensor, weight: Tensor, eps: float, form: Form) -> Activation:
    rows, count, size = heads.shape
    if form != Form.PLAIN and size != GROUP:  # a head is not one quantisation group
        plain = gated_norm(heads, gate, weight, eps, Form.PLAIN).plain
        assert plain is not None
        return gate_heads(plain.view_as(heads), None, form)
    out = allocate(rows, count * size, heads, form)
    sizes = gate.stride(0), count * size, size, triton.next_power_of_2(size), TILE_ROWS
    grid = count, rows // TILE_ROWS
    _gated_norm[grid](heads, gate, weight, *out, rows, eps, *sizes, Form.POWER_OF_TWO in form)
    return out
