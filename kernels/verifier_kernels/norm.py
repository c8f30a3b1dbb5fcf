"""The residual add, the RMS norm and the quantisation, in one pass over a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from verifier_kernels.activation import GROUP, Activation, Form
from verifier_kernels.emit import allocate, emit


@triton.jit(do_not_specialize=["rows"])
def _add_norm(
    stream, update, weight, summed, plain, codes, scales, rows, eps,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr, POWER: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    group = tl.arange(0, GROUPS)
    column = group[:, None] * 128 + tl.arange(0, 128)[None, :]
    at, inside = row * WIDTH + column, column < WIDTH
    x = tl.load(stream + at, inside, 0.0).to(tl.float32)
    if update is not None:
        rounded = (x + tl.load(update + at, inside, 0.0).to(tl.float32)).to(stream.dtype.element_ty)
        tl.store(summed + at, rounded, inside)
        x = rounded.to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * tl.load(weight + column, inside, 0.0)
    scale_at, scale_inside = group * rows + row, group * 128 < WIDTH
    emit(x, at, inside, scale_at, scale_inside, plain, codes, scales, stream.dtype.element_ty, POWER)


def add_norm(
    stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, form: Form
) -> tuple[Tensor, Activation]:
    rows, width = stream.shape
    summed = stream if update is None else torch.empty_like(stream)
    out = allocate(rows, width, stream, form)
    groups = triton.next_power_of_2(triton.cdiv(width, GROUP))
    power, warps = Form.POWER_OF_TWO in form, 8 if groups > 16 else 4
    _add_norm[(rows,)](stream, update, weight, summed, *out, rows, eps, width, groups, power, num_warps=warps)
    return summed, out
