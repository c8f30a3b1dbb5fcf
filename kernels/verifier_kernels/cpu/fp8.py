"""Widening FP8 weights in one pass, to the same bits as the twin."""

import torch
from llvmlite import ir
from torch import Tensor

from verifier_kernels import fp8
from verifier_kernels.cpu.compiler import Kernel
from verifier_kernels.cpu.language import FLOAT, LANES, SHORT, Array, Program, Value


@Kernel
def _widen(
    p: Program, row: Value, codes: Array, scales: Array, out: Array, groups: Value, size: Value
) -> None:
    for group in p.range(groups):
        scale = scales[row, group].item() * 256
        for column in p.range((group + 1) * size, LANES, start=group * size):
            bits = (codes[row, column].load().cast("sext", SHORT) << 7) & ~0x4000  # as the twin explains
            out[row, column].store(bits.cast("bitcast", ir.HalfType()).cast("fpext", FLOAT) * scale)


def widen(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    (rows, width), groups = codes.shape, scales.shape[1]
    if width % (groups * LANES):
        return fp8.widen(codes, scales, out)
    assert out.shape == codes.shape and len(scales) == rows
    return _widen(rows, codes.view(torch.int8), scales, out, groups, width // groups, at_once=16)
