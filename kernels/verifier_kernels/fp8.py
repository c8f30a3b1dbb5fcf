"""FP8 weights: widening them for a matmul that cannot read them, and rounding them again."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from verifier_kernels.activation import FP8, FP8_MAX, GROUP, up_to_power_of_two

ROUNDED_AT_ONCE = 1 << 22  # weights


def widen(codes: Tensor, scales: Tensor, out: Tensor) -> None:
    """Fill `out` [rows, width] with e4m3 `codes` times float32 `scales` [rows, groups], rounded once."""
    rows, groups = scales.shape
    if not codes.is_cpu:  # every e4m3 value is exact in a 16-bit format, and the product is made in float32
        out.copy_(codes).view(rows, groups, -1).mul_(scales[..., None])
        return
    # Torch casts FP8 one value at a time on a CPU, which is six times slower than this. With its sign at
    # bit 15 and the rest from bit 13 down, a code is the float16 of 1/256 of its value, subnormal or not.
    # The code for NaN, which no working model holds, comes out as 480.
    halves = codes.view(torch.int8).to(torch.int16).mul_(128).bitwise_and_(~0x4000).view(torch.float16)
    wide = out.copy_(halves) if out.dtype == torch.float32 else halves.float()
    wide.view(rows, groups, -1).mul_(256 * scales[..., None])
    if wide is not out:
        out.copy_(wide)


def round_again(codes: Tensor, scales: Tensor) -> Tensor:
    """Requantise 128 x 128 blocks in place, as vLLM does for DeepGEMM. Returns the new scales.

    Each is the least power of two that brings its block within e4m3's range.
    """
    width, result = codes.shape[1], torch.empty_like(scales)
    step = max(1, ROUNDED_AT_ONCE // (GROUP * width))
    for part, old, new in zip(codes.split(step * GROUP), scales.split(step), result.split(step), strict=True):
        rows = len(part)
        wide = part.new_empty(rows, width, dtype=torch.float32)
        widen(part, old.repeat_interleave(GROUP, 0)[:rows], wide)
        blocks = (pad(wide, (0, 0, 0, -rows % GROUP)) if rows % GROUP else wide).view(
            len(old), GROUP, -1, GROUP
        )
        new.copy_(up_to_power_of_two(blocks.abs().amax(3).amax(1).clamp_min(1e-4) / FP8_MAX))
        part.copy_(blocks.div_(new[:, None, :, None]).view(-1, width)[:rows].to(FP8))
    return result
