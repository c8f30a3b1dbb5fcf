"""Each Triton kernel against its twin, on the device that will run it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from verifier.engine.device import choose_device, prepare
from verifier.engine.model.attention import NO_TILES
from verifier.engine.model.batch import Batch, Segment
from verifier_kernels.activation import Activation, Form, dequantise
from verifier_kernels.operations import TWINS, Operations

ROWS = 192
LENGTHS = 1, 2, 3, 65, 100  # of the packed sequences, which leave some rows of padding
# The largest error in a row, relative to the row's largest value. Two results may round to either side,
# and some are rounded twice, so the allowance is two steps of the format.
TOLERANCE = {torch.bfloat16: 2 * 2**-7, torch.float16: 2 * 2**-10, torch.float32: 1e-5}
FP8_TOLERANCE = 32 / 448 + 2**-7  # one step at the top of e4m3's range, and the rounding before it
DELTA_ROUNDINGS = 3  # fla rounds the solved system, the state and the writes to the model's dtype


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


Case = Callable[[Operations], Any]


def self_test(device: str | None = None) -> list[Check]:
    chosen = choose_device(device)
    ops = prepare(chosen)
    if ops is TWINS:
        return [
            Check("twins", True, "the CPU runs the PyTorch twins themselves, so no kernel needs comparing")
        ]
    with_fp8 = torch.cuda.get_device_capability(chosen) >= (8, 9)
    return [check(name, case, ops, torch.bfloat16) for name, case in cases(chosen, torch.bfloat16, with_fp8)]


def check(name: str, case: Case, ops: Operations, dtype: torch.dtype) -> Check:
    tolerance = TOLERANCE[dtype] * (DELTA_ROUNDINGS if name.startswith("delta_rule") else 1)
    try:
        pairs = list(zip(_tensors(case(ops), tolerance), _tensors(case(TWINS), tolerance), strict=True))
    except Exception as error:  # a compiler or driver can raise anything, and the report must go on
        return Check(name, False, f"{type(error).__name__}: {error}")
    worst = 0.0
    for index, ((actual, allowed), (expected, _)) in enumerate(pairs):
        scale = expected.double().abs().amax(-1, keepdim=True).clamp_min(1e-30)
        errors = (actual.double() - expected.double()).abs() / scale
        if wrong := (~(errors <= allowed)).nonzero()[:3].tolist():
            return Check(name, False, f"result {index} differs from the twin's at {wrong}")
        worst = max(worst, errors.max().item())
    return Check(name, True, f"largest relative error {worst:.1e}")


def _tensors(result: Any, tolerance: float) -> Iterator[tuple[Tensor, float]]:
    if isinstance(result, Tensor):
        yield result, tolerance if result.is_floating_point() else 0
    elif isinstance(result, Activation) and result.codes is not None and result.scales is not None:
        yield from _tensors((result.plain, result.scales), tolerance)
        yield dequantise(result.codes, result.scales), FP8_TOLERANCE
    elif result is not None:
        for part in result:
            yield from _tensors(part, tolerance)


def cases(device: torch.device, dtype: torch.dtype, with_fp8: bool) -> Iterator[tuple[str, Case]]:
    """Small inputs of awkward sizes. Every call makes the same ones afresh."""

    def normal(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        values = np.random.default_rng(shape).standard_normal(shape, np.float32)
        return torch.from_numpy(values).to(device, dtype)

    wide = partial(normal, dtype=torch.float32)
    segments = [Segment(np.zeros(length, np.uint32), 0, range(0)) for length in LENGTHS]
    sequences, real = Batch(segments, ROWS, NO_TILES).to(device).sequences, sum(LENGTHS)

    def add_norm(ops: Operations, size: int, form: Form) -> Any:
        stream, weight = normal(64, 3 * size), wide(3 * size)
        return [ops.add_norm(stream, update, weight, 1e-6, form) for update in (None, stream.flip(0))]

    def swiglu(ops: Operations, size: int, form: Form) -> Any:
        return ops.swiglu(4 * normal(64, 6 * size), form)

    def gate_heads(ops: Operations, size: int, form: Form) -> Any:
        return [ops.gate_heads(normal(64, 3, size), gates, form) for gates in (None, normal(64, 8 * size))]

    def gated_norm(ops: Operations, size: int, form: Form) -> Any:
        return ops.gated_norm(normal(64, 3, size), normal(64, 4 * size)[:, size:], wide(size), 1e-6, form)

    for producer in add_norm, swiglu, gate_heads, gated_norm:
        yield producer.__name__, partial(producer, size=72, form=Form.PLAIN)
        if with_fp8:
            yield f"{producer.__name__} to FP8", partial(producer, size=128, form=Form.PLAIN | Form.QUANTISED)

    def rotate(ops: Operations, size: int, half: int, gated: bool) -> Any:
        kv, norms = normal(2, 64, 2, size), wide(2, size) if gated else None
        projected = normal(64, (4 * (1 + gated) + 4) * size)
        return ops.rotate(projected, normal(64, 2, half), norms, 1e-6, 4, gated, kv), kv

    yield "rotate", partial(rotate, size=80, half=40, gated=False)
    yield "rotate, partial and normed", partial(rotate, size=256, half=32, gated=True)

    def merge_attention(ops: Operations) -> Any:
        out = normal(37, 3, 80)
        return ops.merge_attention(out, 9 * wide(3, 50)[:, 3:40], normal(64, 3, 80), 9 * wide(3, 64)), out

    def convolve(ops: Operations) -> Any:
        x, before = normal(ROWS, 256)[:, 64:], normal(len(LENGTHS), 3, 208)[..., 16:]
        return [ops.convolve(x, wide(4, 192), before, sequences, 96, unit)[:real] for unit in (False, True)]

    def delta_gates(ops: Operations) -> Any:
        decay, strength = ops.delta_gates(6 * normal(64, 12), wide(6).exp(), -wide(6))
        return decay[..., None], strength  # each decay on its own, since the small ones matter most

    def delta_rule(ops: Operations) -> Any:
        q, k = torch.nn.functional.normalize(wide(2, ROWS, 1, 128), dim=-1).to(dtype)
        gates = -0.05 * wide(ROWS, 2).abs(), normal(ROWS, 2).sigmoid()
        out, states = ops.delta_rule(
            q, k, normal(ROWS, 2, 128), *gates, wide(len(LENGTHS), 2, 128, 128), sequences, True
        )
        return out[:real], states

    def logits() -> Tensor:
        """Coarse enough to tie everywhere, with a ragged last group and some tokens ruled out."""
        x = (2 * normal(3, 4200)).round()
        x[1, 100:3000] = -torch.inf
        x[2, -1] = 20
        return x

    def rank_logits(ops: Operations) -> Any:
        return ops.rank_logits(logits(), 20)

    def weigh_logits(ops: Operations) -> Any:
        x = logits()
        sums = ops.weigh_logits(x, torch.full_like(x.argmax(1), 3007), x.amax(1).float(), 0.7)
        return sums[:, :4, None], sums[:, 4].int()

    for case in merge_attention, convolve, delta_gates, delta_rule, rank_logits, weigh_logits:
        yield case.__name__, case
