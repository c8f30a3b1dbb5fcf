"""What a kernel hands to the matmul that follows it."""

from enum import Flag
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 128  # columns that share an FP8 scale
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0


class Form(Flag):
    """The forms in which the following matmuls want their input."""

    PLAIN = 1
    QUANTISED = 2
    POWER_OF_TWO = 4  # beside QUANTISED: each scale is rounded up to one


class Activation(NamedTuple):
    plain: Tensor | None  # [rows, width] in the model's dtype
    codes: Tensor | None = None  # [rows, width] e4m3
    scales: Tensor | None = None  # [width / 128, rows] float32


def up_to_power_of_two(x: Tensor) -> Tensor:
    """For positive, normal float32 values: any bit of the mantissa carries into the exponent."""
    return (x.view(torch.int32) + 0x007FFFFF).bitwise_and_(0x7F800000).view(torch.float32)


def quantise(x: Tensor, form: Form = Form.QUANTISED) -> tuple[Tensor, Tensor]:
    """vLLM's rule: each group of a row is scaled so that its largest magnitude is 448."""
    groups = x.float().unflatten(1, (-1, GROUP))
    scales = groups.abs().amax(2, keepdim=True).clamp_min(1e-10) / FP8_MAX
    if Form.POWER_OF_TWO in form:
        scales = up_to_power_of_two(scales)
    return (groups / scales).clamp(-FP8_MAX, FP8_MAX).flatten(1).to(FP8), scales[..., 0].t().contiguous()


def dequantise(codes: Tensor, scales: Tensor) -> Tensor:
    return (codes.float().view(len(codes), -1, GROUP) * scales.t()[..., None]).flatten(1)
