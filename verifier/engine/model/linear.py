"""Matmuls whose rows do not depend on one another, in the model's dtype or in block FP8."""

from collections.abc import Callable
from functools import cache, reduce
from operator import or_
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from verifier_kernels.activation import FP8, GROUP, Activation, Form, dequantise, quantise

SLAB = 256  # rows a call, where a library's result depends on the row count
# Row counts that are compared with the same rows among 1,024.
TRIAL_ROWS = {"cpu": (16, 48, 64, 208, 512), "cuda": (64, 128, 192, 512)}
CPU_TRIAL_WEIGHTS = 1 << 20

Multiply = Callable[[Tensor], Tensor]


class Matrix(NamedTuple):
    weight: Tensor  # [out, in]
    scales: Tensor | None = None  # [out / 128, in / 128] float32, when the weight is e4m3
    bias: Tensor | None = None


class Linear:
    """One or more projections of the same input, side by side, as few matmuls as their storage allows."""

    def __init__(self, matrices: list[Matrix], dtype: torch.dtype) -> None:
        self.inputs = matrices[0].weight.shape[1]
        self._parts: list[Dense | BlockFp8]
        if all(map(_runs_in_fp8, matrices)) and dtype == torch.bfloat16:
            self._parts = [BlockFp8(matrices)]
        elif len({matrix.scales is None for matrix in matrices}) == 1:
            self._parts = [Dense(matrices, dtype)]
        else:
            self._parts = [part for matrix in matrices for part in Linear([matrix], dtype)._parts]
        self.form = reduce(or_, (part.form for part in self._parts))
        self.methods = {part.method for part in self._parts}

    def __call__(self, x: Activation) -> Tensor:
        outputs = [part(x) for part in self._parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)


class BlockFp8:
    form = Form.QUANTISED
    method = "block-fp8"

    def __init__(self, matrices: list[Matrix]) -> None:
        self._weight = torch.cat([matrix.weight.view(torch.uint8) for matrix in matrices]).view(FP8).t()
        self._scales = torch.cat([matrix.scales for matrix in matrices if matrix.scales is not None]).t()

    def __call__(self, x: Activation) -> Tensor:
        assert x.codes is not None and x.scales is not None
        return torch._scaled_mm(x.codes, self._weight, x.scales.t(), self._scales, out_dtype=torch.bfloat16)


class Dense:
    """A matmul in the model's dtype. Given FP8 matrices, it rounds its input as the FP8 matmul would."""

    form = Form.PLAIN

    def __init__(self, matrices: list[Matrix], dtype: torch.dtype) -> None:
        weights = [_dequantised(matrix).to(dtype) for matrix in matrices]
        weight = weights[0] if len(weights) == 1 else torch.cat(weights)
        biases = [matrix.bias.to(dtype) for matrix in matrices if matrix.bias is not None]
        self._multiply, self.method = _multiplier(weight, torch.cat(biases) if biases else None)
        self._rounds_input = matrices[0].scales is not None
        self._in_slabs = not rows_are_independent(*weight.shape, dtype, weight.device)
        self.method += "+emulated-fp8" * self._rounds_input + "+slabs" * self._in_slabs

    def __call__(self, activation: Activation) -> Tensor:
        x = activation.plain
        assert x is not None
        if self._rounds_input:
            x = dequantise(*quantise(x)).to(x.dtype)
        if not self._in_slabs:
            return self._multiply(x)
        slabs = pad(x, (0, 0, 0, -len(x) % SLAB)).split(SLAB)
        return torch.cat([self._multiply(slab) for slab in slabs])[: len(x)]


def _dequantised(matrix: Matrix) -> Tensor:
    if matrix.scales is None:
        return matrix.weight
    return dequantise(matrix.weight, matrix.scales.repeat_interleave(GROUP, 0)[: len(matrix.weight)].t())


def _multiplier(weight: Tensor, bias: Tensor | None) -> tuple[Multiply, str]:
    if not weight.is_cpu:
        if bias is None:
            return lambda x: linear(x, weight), "cublaslt"
        # A fused bias takes another route through cuBLASLt, where split-K is not ruled out.
        return lambda x: linear(x, weight).add_(bias), "cublaslt"
    native = weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    dtype = torch.bfloat16 if native else torch.float32
    stored, added = weight.to(dtype), None if bias is None else bias.to(dtype)
    if not torch.backends.mkldnn.is_available():
        return lambda x: linear(x.to(dtype), stored, added).to(x.dtype), "blas"
    # Packed once into oneDNN's layout. In float32 it is also twice as fast as MKL on AMD cores.
    packed, multiply = (
        torch.ops.mkldnn._reorder_linear_weight(stored, SLAB),
        torch.ops.mkldnn._linear_pointwise,
    )
    name = "onednn-bf16" if native else "onednn-fp32"
    return lambda x: multiply.default(x.to(dtype), packed, added, "none", [], "").to(x.dtype), name


@cache
def rows_are_independent(outputs: int, inputs: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Try this machine's library: some share a small matmul's sums among threads, which changes the bits."""
    generator = torch.Generator(device).manual_seed(0)
    if device.type == "cpu":  # wide matrices are slow to try, and the narrow ones are those that get split
        outputs = min(outputs, max(64, CPU_TRIAL_WEIGHTS // inputs))
    x, weight = (
        torch.randn(rows, inputs, generator=generator, device=device, dtype=dtype) for rows in (1024, outputs)
    )
    multiply, _ = _multiplier(weight, None)
    whole = multiply(x)
    return all(
        torch.equal(multiply(x[5 : 5 + rows].clone()), whole[5 : 5 + rows])
        for rows in TRIAL_ROWS[device.type]
    )


def _runs_in_fp8(matrix: Matrix) -> bool:
    outputs, inputs = matrix.weight.shape
    # cuBLASLt reads weight scales in runs of four.
    whole_blocks = outputs % GROUP == 0 and inputs % (4 * GROUP) == 0
    plain = matrix.scales is not None and matrix.bias is None
    return plain and whole_blocks and has_block_fp8(matrix.weight.device)


@cache
def has_block_fp8(device: torch.device) -> bool:
    """Hopper has it from CUDA 12.9. Asking torch to do one is surer than a table of versions."""
    if device.type != "cuda":
        return False
    ones = torch.ones(512, 512, device=device)
    try:
        product = BlockFp8([Matrix(ones.to(FP8), ones[:4, :4].contiguous())])(
            Activation(None, *quantise(ones[:64]))
        )
    except (RuntimeError, ValueError):
        return False
    return bool((product == 512).all())
