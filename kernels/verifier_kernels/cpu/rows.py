"""The operations between a layer's matmuls, each in one pass over a row. Other widths go to the twins."""

import torch
from torch import Tensor

from verifier_kernels import twins
from verifier_kernels.activation import Activation, Form
from verifier_kernels.cpu.compiler import Kernel
from verifier_kernels.cpu.language import LANES, LOG2_E, Array, Program, Value, Variable, exp2

ROWS_AT_ONCE = 32


def _takes(form: Form, *widths: int) -> bool:
    return form == Form.PLAIN and not any(width % LANES for width in widths)


def _inverse_rms(p: Program, row: Array, width: int, eps: Value) -> Value:
    squares = Variable(p.vector(0))
    for column in p.range(width, LANES):
        x = row[column].load()
        squares.value = x.fma(x, squares.value)
    return p.value(1) / (squares.value.fold() / width + eps).sqrt()


@Kernel
def _add_norm(
    p: Program,
    row: Value,
    stream: Array,
    update: Array | None,
    weight: Array,
    eps: Value,
    total: Array,
    out: Array,
    width: int,
) -> None:
    if update:
        for column in p.range(width, LANES):
            total[row, column].store(stream[row, column].load() + update[row, column].load())
    scale = _inverse_rms(p, total[row], width, eps)
    for column in p.range(width, LANES):
        out[row, column].store(total[row, column].load() * scale * weight[column].load())


def add_norm(
    stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, form: Form
) -> tuple[Tensor, Activation]:
    rows, width = stream.shape
    if not _takes(form, width):
        return twins.add_norm(stream, update, weight, eps, form)
    total, out = stream if update is None else torch.empty_like(stream), torch.empty_like(stream)
    _add_norm(rows, stream, update, weight, float(eps), total, out, at_once=ROWS_AT_ONCE, width=width)
    return total, Activation(out)


@Kernel
def _swiglu(p: Program, row: Value, gate: Array, up: Array, out: Array, width: int) -> None:
    for column in p.range(width, LANES):
        x = gate[row, column].load()
        out[row, column].store(x / (exp2((x * -LOG2_E).at_most(128)) + 1) * up[row, column].load())


def swiglu(gate_up: Tensor, form: Form) -> Activation:
    gate, up = gate_up.chunk(2, 1)
    if not _takes(form, gate.shape[1]):
        return twins.swiglu(gate_up, form)
    out = gate.new_empty(gate.shape)
    _swiglu(len(out), gate, up, out, at_once=ROWS_AT_ONCE, width=out.shape[1])
    return Activation(out)


@Kernel
def _rotate(
    p: Program,
    row: Value,
    x: Array,
    angles: Array,
    norm: Array | None,
    eps: Value,
    out: Array,
    heads: Value,
    size: int,
    half: int,
) -> None:
    for head in p.range(heads):
        source, target = x[row, head], out[row, head]
        parts = [source[column].load() for column in range(0, size, LANES)]
        if norm:
            scale = _inverse_rms(p, source, size, eps)
            parts = [part * scale * norm[place * LANES].load() for place, part in enumerate(parts)]
        for place in range(half // LANES):
            cos, sin = (angles[row, kind, place * LANES].load() for kind in (0, 1))
            first, second = parts[place], parts[place + half // LANES]
            parts[place], parts[place + half // LANES] = (
                first * cos - second * sin,
                second * cos + first * sin,
            )
        for place, part in enumerate(parts):
            target[place * LANES].store(part)


def rotate(
    projected: Tensor, angles: Tensor, norms: Tensor | None, eps: float, heads: int, gated: bool, kv: Tensor
) -> Tensor:
    (_, rows, kv_heads, size), half = kv.shape, angles.shape[2]
    if not _takes(Form.PLAIN, size, half):
        return twins.rotate(projected, angles, norms, eps, heads, gated, kv)
    q, k, v = projected.view(rows, -1, size).split([heads * (1 + gated), kv_heads, kv_heads], 1)
    turned = projected.new_empty(rows, heads, size)
    for index, (x, out) in enumerate([(q[:, :: 1 + gated], turned), (k, kv[0])]):
        norm = None if norms is None else norms[index]
        _rotate(
            rows, x, angles, norm, float(eps), out, out.shape[1], at_once=ROWS_AT_ONCE, size=size, half=half
        )
    kv[1] = v
    return turned
