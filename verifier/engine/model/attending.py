"""The choice of attention for a device, by trial."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from verifier.engine.model.architecture import Architecture
from verifier.engine.model.attention import NO_TILES, Attend, BlockAttention, CompiledAttention
from verifier.engine.model.batch import Batch
from verifier.engine.model.flash import FlashAttention, choose_flash
from verifier.engine.model.samples import CPU_TRIAL_ROWS, Sample
from verifier.engine.model.trial import TrialFailed, attempt, require_close
from verifier.errors import EngineFault
from verifier_kernels.operations import Operations
from verifier_kernels.twins import BLOCK


def choose_attention(
    ops: Operations, shape: Architecture, device: torch.device, dtype: torch.dtype, rows: int
) -> Attend:
    """The fastest that is right, and whose bits depend neither on the batch nor on where a Task is cut."""

    def passes(attend: Attend, rows: int) -> bool:
        trial = partial(_try, attend, shape, *Sample.pair(rows, device, dtype))
        return bool(attempt(f"The {attend.name} attention", trial))

    if device.type == "cpu":
        native = dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        is_faster = native and shape.head_size % 32 == 0 and not torch.cpu._is_amx_tile_supported()
        return (
            CompiledAttention()
            if is_faster and passes(CompiledAttention(), CPU_TRIAL_ROWS)
            else BlockAttention()
        )
    takes_it = dtype != torch.float32 and shape.head_size % 8 == 0 and shape.head_size <= 256
    if takes_it and passes(FlashAttention(ops), rows):
        return choose_flash(ops, shape, device, dtype)
    if passes(BlockAttention(), rows):
        return BlockAttention()
    raise EngineFault(f"no attention gives repeatable results on {device}")


def _try(attend: Attend, shape: Architecture, whole: Sample, part: Sample) -> bool:
    def operands(sample: Sample) -> tuple[Tensor, Tensor]:
        kv = [sample.rows(shape.kv_heads, shape.head_size, seed=seed) for seed in (1, 2)]
        return sample.rows(shape.heads, shape.head_size), torch.stack(kv)

    q, kv = operands(part)
    alone = attend(q, kv, part.inputs, 0)[: part.real]
    require_close(alone, BlockAttention()(q, kv, part.inputs, 0)[: part.real], "plain attention")
    if not torch.equal(attend(*operands(whole), whole.inputs, 0)[: whole.real][-part.real :], alone):
        raise TrialFailed("a row's result depends on the other rows of its batch")

    last, rows = part.inputs.batch.segments[-1], part.inputs.batch.rows[-1]
    rest = replace(last, tokens=last.tokens[BLOCK:], start=BLOCK, history=kv[None, :, rows].clone())
    rows = slice(rows.start + BLOCK, rows.stop)
    resumed = attend(q[rows].clone(), kv[:, rows].clone(), Batch([rest], 1, NO_TILES).to(q.device), 0)
    if not torch.equal(resumed, alone[rows]):
        raise TrialFailed("its result depends on where a sequence is cut")
    return True
