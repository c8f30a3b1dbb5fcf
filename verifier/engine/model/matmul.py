"""The libraries that multiply by a weight, and the trial that picks one for each shape on this machine."""

import logging
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from verifier.engine.device import has_cpu_kernels
from verifier.engine.model.trial import TrialFailed, attempt, require_close
from verifier.errors import EngineFault
from verifier_kernels.activation import FP8, GROUP, Activation, dequantise, quantise
from verifier_kernels.fp8 import widen

log = logging.getLogger(__name__)

SLAB = 256  # rows a call, where a library's result depends on the row count
COMPARED_ROWS = 16  # with plain float32 arithmetic


class Library(NamedTuple):
    name: str
    dtype: torch.dtype  # of its operands
    multiply: Callable[[Tensor, Tensor, Tensor | None], Tensor]  # x, a packed weight, a bias
    pack: Callable[[Tensor], Tensor] = lambda weight: weight


def _cublaslt(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # A fused bias takes another route through cuBLASLt, where split-K is not ruled out.
    return linear(x, weight) if bias is None else linear(x, weight).add_(bias)


def _onednn(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, packed, bias, "none", [], "")
    return product


def _pack_for_onednn(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, SLAB)
    return packed


def _in_slabs(library: Library, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    slabs = pad(x, (0, 0, 0, -len(x) % SLAB)).split(SLAB)
    return torch.cat([library.multiply(slab, weight, bias) for slab in slabs])[: len(x)]


def libraries(device: torch.device, dtype: torch.dtype) -> list[Library]:
    """For a model of this dtype, the fastest first. The order never depends on a timing."""
    if device.type == "cuda":
        return [Library("cublaslt", dtype, _cublaslt)]
    blas = Library("blas-fp32", torch.float32, linear)
    if not torch.backends.mkldnn.is_available():
        return [blas]
    if dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported():
        return [Library("onednn-bf16", dtype, _onednn, _pack_for_onednn)]
    onednn = Library("onednn-fp32", torch.float32, _onednn, _pack_for_onednn)
    # With AVX-512, oneDNN is twice as fast as MKL on AMD cores. Without, MKL is faster and needs no packing.
    return [blas, onednn] if torch.backends.cpu.get_cpu_capability() == "AVX2" else [onednn]


def block_fp8(x: Activation, weight: Tensor, scales: Tensor) -> Tensor:
    """e4m3 by e4m3. weight: [out, in]. scales: [out / 128, in / 128] float32."""
    assert x.codes is not None and x.scales is not None
    return torch._scaled_mm(x.codes, weight.t(), x.scales.t(), scales.t(), out_dtype=torch.bfloat16)


def row_counts(device: torch.device, most: int) -> Iterator[int]:
    """Batch sizes below the largest, at which a library may change its algorithm."""
    if device.type == "cpu":  # where a trial is slow, and only a small matmul has its sums shared out
        counts = [16, 48, 64, 208, 512]
    else:
        counts = [*range(64, 512, 64)]
        counts += [
            (512 << power) * part // 8 for power in range(most.bit_length()) for part in (8, 9, 12, 15)
        ]
    return (count for count in counts if count < most)


def _require_independent_rows(multiply: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Returns the product. Some libraries share a small matmul's sums among threads, which changes bits."""
    whole = multiply(x)
    for rows in row_counts(x.device, len(x)):
        if not torch.equal(multiply(x[5 : 5 + rows].clone()), whole[5 : 5 + rows]):
            raise TrialFailed(f"a row's result among {rows} differs from its result among {len(x)}")
    return whole


def _normal(rows: int, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator(device).manual_seed(rows)
    return torch.randn(rows, width, generator=generator, device=device, dtype=dtype)


def _require_product(actual: Tensor, x: Tensor, weight: Tensor) -> None:
    """Checks the last rows and a spread of columns, which bounds the memory that float32 takes."""
    columns = slice(None, None, 1 + len(weight) // 2048)
    expected = x[-COMPARED_ROWS:].float() @ weight[columns].float().t()
    require_close(actual[-COMPARED_ROWS:, columns], expected, "plain float32 arithmetic")


@cache
def choose_library(outputs: int, inputs: int, rows: int, dtype: torch.dtype, device: torch.device) -> Library:
    """The first that is right for this shape, and gives a row the same bits in any batch up to `rows`."""
    candidates = libraries(device, dtype)
    last = candidates[-1]
    x, weight = (_normal(count, inputs, last.dtype, device) for count in (rows, outputs))

    def trial(library: Library) -> Library:
        packed = library.pack(weight)
        _require_product(_require_independent_rows(lambda x: library.multiply(x, packed, None), x), x, weight)
        return library

    for library in *candidates, last._replace(name=f"{last.name}+slabs", multiply=partial(_in_slabs, last)):
        # On a CPU this is routine, and every library is a sound one.
        level = logging.INFO if device.type == "cpu" else logging.WARNING
        if attempt(f"The {library.name} matmul of {outputs} x {inputs}", partial(trial, library), level):
            return library
    raise EngineFault(f"no library multiplies a {outputs} x {inputs} matrix repeatably on {device}")


@cache
def without_packing(library: Library, outputs: int, inputs: int, rows: int) -> Library:
    """For a weight that comes afresh for every batch. Packing it for one use costs a tenth of its matmul.

    Torch's own call takes it as it lies, and is used if it gives the very bits that `library` does.
    """
    if library.name != "onednn-bf16":
        return library

    def trial() -> Library:
        x, weight = (_normal(count, inputs, library.dtype, torch.device("cpu")) for count in (rows, outputs))
        product = _require_independent_rows(lambda x: linear(x, weight), x)
        if not torch.equal(product, library.multiply(x, library.pack(weight), None)):
            raise TrialFailed("its bits differ from those of packed weights")
        return Library(library.name, library.dtype, linear)

    return attempt(f"The unpacked matmul of {outputs} x {inputs}", trial, logging.INFO) or library


@cache
def choose_widening(dtype: torch.dtype, device: torch.device) -> Callable[[Tensor, Tensor, Tensor], None]:
    """For a model of this dtype. A CPU's kernel must give every code the bits that its twin does."""

    def trial() -> Callable[[Tensor, Tensor, Tensor], None]:
        from verifier_kernels.cpu import fp8

        codes = torch.arange(256, dtype=torch.uint8).repeat(64, 2).view(FP8)
        scales = _normal(len(codes), 2, torch.float32, device).exp()
        for library in libraries(device, dtype):
            actual, expected = torch.empty(2, *codes.shape, dtype=library.dtype)
            fp8.widen(codes, scales, actual)
            widen(codes, scales, expected)
            if not torch.equal(actual, expected):
                raise TrialFailed("its result differs from the twin's")
        return fp8.widen

    return (has_cpu_kernels(device, dtype) and attempt("The widening kernel", trial)) or widen


def has_block_fp8(device: torch.device) -> bool:
    """Torch has this matmul for Hopper alone."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@cache
def runs_in_block_fp8(outputs: int, inputs: int, rows: int, device: torch.device) -> bool:
    # cuBLASLt reads weight scales in runs of four.
    if outputs % GROUP or inputs % (4 * GROUP) or not has_block_fp8(device):
        return False

    def trial() -> bool:
        x = _normal(rows, inputs, torch.bfloat16, device)
        wide = _normal(outputs, inputs, torch.bfloat16, device)
        codes = wide.to(FP8)
        scales = _normal(outputs // GROUP, inputs // GROUP, torch.float32, device).exp()
        product = _require_independent_rows(
            lambda x: block_fp8(Activation(None, *quantise(x)), codes, scales), x
        )
        widen(codes, scales.repeat_interleave(GROUP, 0), wide)
        _require_product(product, dequantise(*quantise(x[-COMPARED_ROWS:])), wide)
        return True

    return bool(attempt(f"The block FP8 matmul of {outputs} x {inputs}", trial))
