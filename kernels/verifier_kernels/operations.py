"""One set of operations, chosen by device. The twins' docstrings say what each one computes."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from verifier_kernels import head_twins, twins
from verifier_kernels.activation import Activation


class Operations(NamedTuple):
    row_multiple: int  # a batch's rows are padded to a multiple of this
    add_norm: Callable[..., tuple[Tensor, Activation]]
    swiglu: Callable[..., Activation]
    gate_heads: Callable[..., Activation]
    gated_norm: Callable[..., Activation]
    rotate: Callable[..., Tensor]
    merge_attention: Callable[..., Tensor]
    convolve: Callable[..., Tensor]
    delta_gates: Callable[..., tuple[Tensor, Tensor]]
    delta_rule: Callable[..., tuple[Tensor, Tensor | None]]
    rank_logits: Callable[..., tuple[Tensor, Tensor, Tensor]]
    weigh_logits: Callable[..., Tensor]


TWINS = Operations(
    16,  # matmul libraries switch algorithm below this
    twins.add_norm,
    twins.swiglu,
    twins.gate_heads,
    twins.gated_norm,
    twins.rotate,
    twins.merge_attention,
    twins.convolve,
    twins.delta_gates,
    twins.delta_rule,
    head_twins.rank_logits,
    head_twins.weigh_logits,
)


def fused() -> Operations:
    """The Triton kernels. Only this imports Triton, which not every platform has."""
    from verifier_kernels import convolution, delta, gating, head, merge, norm, rope

    return Operations(
        64,  # the block FP8 matmul gives other bits below this
        norm.add_norm,
        gating.swiglu,
        gating.gate_heads,
        gating.gated_norm,
        rope.rotate,
        merge.merge_attention,
        convolution.convolve,
        delta.delta_gates,
        delta.delta_rule,
        head.rank_logits,
        head.weigh_logits,
    )


def compiled() -> Operations:
    """For a bfloat16 model on an x86 CPU. The import is late, since a GPU needs no LLVM."""
    from verifier_kernels.cpu import head, rows

    return TWINS._replace(
        add_norm=rows.add_norm,
        swiglu=rows.swiglu,
        rotate=rows.rotate,
        rank_logits=head.rank_logits,
        weigh_logits=head.weigh_logits,
    )
