"""The gated delta rule: our kernel for its gates, and fla-core's for the rule, held to one launch setting."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.torch_version import TorchVersion
from triton.runtime.autotuner import Autotuner

from verifier_kernels import twins
from verifier_kernels.emit import TILE_ROWS

Setting = tuple[dict[str, int], int, int]  # block sizes, warps, stages

RECURRENCE = "common.chunk_delta_h.chunk_gated_delta_rule_fwd_kernel_h_blockdim64"
# The fastest on an H100 for the 27B shape. Left to itself, the autotuner takes a minute and picks by timing,
# so that two processes give different bits.
PINNED: dict[str, Setting] = {
    "utils.cumsum.chunk_local_cumsum_scalar_kernel": ({}, 1, 3),
    "gated_delta_rule.chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_intra_sub_chunk": ({"BK": 64}, 1, 2),
    "gated_delta_rule.chunk_fwd_intra.chunk_gated_delta_rule_fwd_kernel_inter_solve": (
        {"BK": 64, "BV": 64},
        2,
        3,
    ),
    RECURRENCE: ({"BV": 64}, 4, 2),
    "common.chunk_o.chunk_fwd_kernel_o": ({"BK": 64, "BV": 64}, 4, 3),
}


@triton.jit
def _gates(
    projected, rate, bias, decay, strength, HEADS: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    head = tl.arange(0, SPAN)[None, :]
    source, at, inside = projected + row * (2 * HEADS) + head, row * HEADS + head, head < HEADS
    written = tl.sigmoid(tl.load(source, inside, 0.0).to(tl.float32))
    tl.store(strength + at, written.to(strength.dtype.element_ty), inside)
    step = tl.load(source + HEADS, inside, 0.0).to(tl.float32) + tl.load(bias + head, inside, 0.0)
    small = tl.exp(-tl.abs(step))
    # log(1 + small), by its series where the sum would round away the slow heads' decay.
    tail = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    tl.store(decay + at, -(tl.maximum(step, 0.0) + tail) * tl.load(rate + head, inside, 0.0), inside)


def delta_gates(projected: Tensor, rate: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    rows, heads = len(projected), len(rate)
    decay, strength = rate.new_empty(rows, heads), projected.new_empty(rows, heads)
    span = triton.next_power_of_2(heads)
    _gates[(rows // TILE_ROWS,)](projected, rate, bias, decay, strength, heads, span, TILE_ROWS)
    return decay, strength


def launch_settings(major: int, triton_version: str) -> dict[str, Setting]:
    """For a GPU of this major compute capability."""
    if major >= 10 and TorchVersion(triton_version) < "3.8":
        # On Blackwell, these versions' code for the recurrence races above two warps (triton issue 10590).
        blocks, _, stages = PINNED[RECURRENCE]
        return PINNED | {RECURRENCE: (blocks, 2, stages)}
    return PINNED


@cache
def pinned_rule() -> Callable[..., Any]:
    major = torch.cuda.get_device_capability()[0] if torch.cuda.is_available() else 0
    for path, (blocks, warps, stages) in launch_settings(major, triton.__version__).items():
        module, _, name = path.rpartition(".")
        tuner = getattr(import_module(f"fla.ops.{module}"), name)
        while not isinstance(tuner, Autotuner):
            tuner = tuner.fn
        tuner.configs = [triton.Config(blocks, num_warps=warps, num_stages=stages)]
    # One level below the public function, which reads the sequences' bounds back from the device.
    rule: Callable[..., Any] = import_module("fla.ops.gated_delta_rule.chunk_fwd").chunk_gated_delta_rule_fwd
    return rule


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    decay: Tensor,
    strength: Tensor,
    states: Tensor | None,
    sequences: twins.Sequences,
    keep: bool,
) -> tuple[Tensor, Tensor | None]:
    if q.dtype == torch.float32:  # fla would multiply in TF32
        return twins.delta_rule(q, k, v, decay, strength, states, sequences, keep)
    _, out, _, finals, *_ = pinned_rule()(
        q=q[None],
        k=k[None],
        v=v[None],
        g=decay[None],
        beta=strength[None],
        scale=q.shape[2] ** -0.5,
        initial_state=states,
        output_final_state=keep,
        cu_seqlens=sequences.device_bounds,
        chunk_indices=sequences.blocks,
        chunk_offsets=sequences.block_bounds,
    )
    return out[0], finals
