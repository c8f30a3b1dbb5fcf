"""The layers' operations in plain PyTorch: the reference for the kernels, and the path where none applies.

Each works in float32 and rounds once. A row's bits must not depend on the other rows or the thread count,
which rules out torch's `sigmoid`, `silu` and `softplus`: they finish each thread's share with a scalar
formula that rounds differently from the vector one.
"""

from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from verifier_kernels.activation import Activation, Form, quantise

BLOCK = 64  # tokens that the delta rule takes at once; a sequence may be cut only at multiples of it


class Sequences(NamedTuple):
    """Where the packed sequences lie. Rows past the last bound are padding."""

    bounds: Sequence[int]  # [n + 1], on the host
    device_bounds: Tensor  # the same, int64
    blocks: Tensor  # [blocks, 2] int64: the sequence, and the block's number within it
    block_bounds: Tensor  # [n + 1] int64
    owner: Tensor  # [rows] int32: each row's sequence
    offset: Tensor  # [rows] int32: its place in that sequence


def _emit(x: Tensor, dtype: torch.dtype, form: Form) -> Activation:
    x = x.to(dtype)
    plain = x if Form.PLAIN in form else None
    return Activation(plain, *quantise(x, form)) if Form.QUANTISED in form else Activation(plain)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _inverse_sigmoid(x: Tensor) -> Tensor:
    """1 / sigmoid(x), in float32."""
    return _widened(x).neg_().exp_().add_(1)


def _normalised(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = _widened(x)
    mean_square = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1])
    return x.mul_(mean_square.add_(eps).rsqrt_()).mul_(weight)


def add_norm(
    stream: Tensor, update: Tensor | None, weight: Tensor, eps: float, form: Form
) -> tuple[Tensor, Activation]:
    """Add a layer's update to the residual stream. Returns the new stream and its RMS norm."""
    if update is not None:
        stream = stream + update
    return stream, _emit(_normalised(stream, weight, eps), stream.dtype, form)


@cache
def _silu_rounds_alike(dtype: torch.dtype) -> bool:
    """Whether the two formulas agree once rounded, which a 16-bit format lets us try for every input."""
    if dtype.itemsize != 2:
        return False
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).nan_to_num()
    strided = every.repeat_interleave(2)[::2]  # takes the scalar formula throughout
    return torch.equal(silu(strided), torch.cat([silu(part) for part in every.split(4096)]))


def swiglu(gate_up: Tensor, form: Form) -> Activation:
    gate, up = gate_up.chunk(2, 1)
    if gate.is_cpu and _silu_rounds_alike(gate.dtype):  # three times as fast, for one more rounding
        return _emit(silu(gate).mul_(up), gate.dtype, form)
    return _emit(gate / _inverse_sigmoid(gate) * up, gate.dtype, form)


def gate_heads(heads: Tensor, projected: Tensor | None, form: Form) -> Activation:
    """Flatten [rows, heads, size], under a sigmoid gate if there is one.

    In `projected`, each head's query is followed by its gate.
    """
    _, count, size = heads.shape
    if projected is None:
        return _emit(heads.flatten(1), heads.dtype, form)
    gate = projected[:, : 2 * count * size].unflatten(1, (count, 2, size))[:, :, 1]
    return _emit((heads / _inverse_sigmoid(gate)).flatten(1), heads.dtype, form)


def gated_norm(heads: Tensor, gate: Tensor, weight: Tensor, eps: float, form: Form) -> Activation:
    """The RMS norm of each of [rows, heads, size], times silu(gate [rows, heads * size])."""
    normalised = _normalised(heads, weight, eps).flatten(1)
    return _emit(normalised.mul_(gate / _inverse_sigmoid(gate)), heads.dtype, form)


def rotate(
    projected: Tensor, angles: Tensor, norms: Tensor | None, eps: float, heads: int, gated: bool, kv: Tensor
) -> Tensor:
    """Split queries, keys and values; norm and rotate the first two. Returns the queries, and fills `kv`.

    angles: [rows, 2, half], cosines then sines, for the first 2 * half columns of a head.
    norms: [2, size], the weights for queries then keys. kv: [2, rows, kv heads, size].
    """
    _, rows, kv_heads, size = kv.shape
    half = angles.shape[2]
    q, k, v = projected.view(rows, -1, size).split([heads * (1 + gated), kv_heads, kv_heads], 1)
    x = projected.new_empty(rows, heads + kv_heads, size, dtype=torch.float32)
    x[:, :heads], x[:, heads:] = q[:, :: 1 + gated], k
    if norms is not None:
        x = _normalised(x, torch.cat([norms[0].expand(heads, -1), norms[1].expand(kv_heads, -1)]), eps)
    cos, sin = angles.float()[:, None].unbind(2)
    first, second = x[..., :half], x[..., half : 2 * half]
    first_sin = first * sin
    first.mul_(cos).sub_(second * sin)
    second.mul_(cos).add_(first_sin)
    kv[0], kv[1] = x[:, heads:], v
    return x[:, :heads].to(kv.dtype).contiguous()


def merge_attention(out: Tensor, lse: Tensor, other: Tensor, other_lse: Tensor) -> Tensor:
    """Fold attention over further keys into `out` [rows, heads, size], and return the joint log-sum-exp.

    lse: [heads, rows]. The other pair may have extra rows at the end.
    """
    other, other_lse = other[: len(out)], other_lse[:, : len(out)]
    out.copy_(out + (other.float() - out) / _inverse_sigmoid(other_lse - lse).t()[..., None])
    return torch.logaddexp(lse, other_lse)


def convolve(
    x: Tensor, weight: Tensor, before: Tensor, sequences: Sequences, size: int, unit: bool
) -> Tensor:
    """silu of a causal convolution down each sequence, as [rows, heads, size], each of length 1 if `unit`.

    weight: [taps, width] float32. before: [n, taps - 1, width], the rows that precede each sequence.
    """
    total = x.new_zeros(x.shape, dtype=torch.float32)
    for index, (first, last) in enumerate(pairwise(sequences.bounds)):
        joined = torch.cat([before[index], x[first:last]]).float()
        for tap, factors in enumerate(weight):
            total[first:last] += joined[tap : tap + last - first] * factors
    heads = total.div_(_inverse_sigmoid(total)).view(len(x), -1, size)
    if unit:
        heads *= (heads * heads).sum(2, keepdim=True).add_(1e-6).rsqrt_()
    return heads.to(x.dtype)


def delta_gates(projected: Tensor, rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """From [rows, 2 * heads]: the log of each step's decay in float32, and the strength of its write."""
    strength, step = projected.chunk(2, 1)
    step = step.float() + bias
    softplus = step.clamp_min(0) + step.abs().neg_().exp_().log1p_()
    return softplus * -rate, _inverse_sigmoid(strength).reciprocal_().to(projected.dtype)


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    strength: Tensor,
    states: Tensor | None,
    sequences: Sequences,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    """The gated delta rule, from `states` [n, value heads, key size, value size] or from zeros.

    Returns the outputs, and each sequence's last state if `keep`.
    """
    heads, size = v.shape[1], k.shape[2]
    q, k = (x.repeat_interleave(heads // x.shape[1], 1) for x in (q, k))
    inputs = q, k, v, decay[..., None], strength[..., None]
    out, finals = torch.zeros_like(v), []
    for index, (first, last) in enumerate(pairwise(sequences.bounds)):
        state = decay.new_zeros(heads, size, v.shape[2]) if states is None else states[index]
        for row in range(first, last, BLOCK):
            rows = min(BLOCK, last - row)
            # Zeros neither decay nor write, and keep every matmul to one shape.
            padded = (pad(x[row : row + rows], (0, 0, 0, 0, 0, BLOCK - rows)) for x in inputs)
            read, state = _delta_block(state, *(_widened(x.transpose(0, 1)) for x in padded))
            out[row : row + rows] = read.transpose(0, 1)[:rows] * size**-0.5
        finals.append(state)
    return out, torch.stack(finals) if keep else None


def _delta_block(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, strength: Tensor
) -> tuple[Tensor, Tensor]:
    """64 steps of `S = exp(decay) S; S += k (strength (v - k S))`, as one triangular system per head."""
    since_start = decay.cumsum(1)
    between = (since_start - since_start.mT).clamp_max(0).exp().tril()  # [t, s]: what is left of s at t
    kept = since_start.exp()
    overlap = (k @ k.mT) * between * strength
    surprise = (v - (k @ state) * kept) * strength
    writes = torch.linalg.solve_triangular(overlap, surprise, upper=False, unitriangular=True).contiguous()
    read = (q @ state) * kept + ((q @ k.mT) * between) @ writes
    return read, state * kept[:, -1:] + (k * between[:, -1, :, None]).mT @ writes
