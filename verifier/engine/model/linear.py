"""Projections. Their weights keep the form in which they are stored, and are widened as they are used."""

from collections.abc import Callable
from functools import reduce
from itertools import accumulate, pairwise
from operator import or_

import torch
from torch import Tensor

from verifier.engine.model.matmul import (
    Library,
    block_fp8,
    choose_library,
    choose_widening,
    runs_in_block_fp8,
    without_packing,
)
from verifier.engine.model.weights import Stored
from verifier_kernels.activation import GROUP, Activation, Form
from verifier_kernels.fp8 import round_again

CPU_TILE = 1 << 22  # weights in one matmul, so that they are still in the cache after they are widened


def tile_rows(outputs: int, inputs: int, device: torch.device) -> int:
    """How many outputs one matmul makes. It depends on the shape alone, since it may decide the bits."""
    return outputs if device.type == "cuda" else min(outputs, max(1, CPU_TILE // inputs // GROUP) * GROUP)


class Matrix:
    """Weights [outputs, inputs] of one dtype, made of stored tensors that lie one below another.

    It is usable after `choose_matmul`, once `weight` holds what `load` puts there.
    """

    weight: Tensor

    def __init__(
        self,
        sources: list[Stored],
        scales: Tensor | None = None,
        scale_rows: int = 1,
        bias: Tensor | None = None,
        power_of_two: bool = False,
    ) -> None:
        """FP8 has float32 `scales` [outputs / scale_rows, groups of inputs]."""
        self.sources, self.bias = sources, bias
        self.outputs, self.inputs = sum(source.shape[0] for source in sources), sources[0].shape[1]
        self.stored_dtype, self.nbytes = sources[0].dtype, sum(source.nbytes for source in sources)
        self.scales, self._scale_rows = scales, scale_rows
        self.in_blocks = scale_rows == GROUP
        self._stored_scales = (
            scales.clone() if power_of_two and self.in_blocks and scales is not None else None
        )
        self._tiles: list[slice] = []  # of the outputs
        self._libraries: dict[int, Library] = {}  # by a tile's size. With none, it runs in FP8.
        self._packed: list[Tensor] = []

    @property
    def form(self) -> Form:
        if self._libraries:
            return Form.PLAIN
        return Form.QUANTISED if self._stored_scales is None else Form.QUANTISED | Form.POWER_OF_TWO

    @property
    def methods(self) -> set[str]:
        suffix = "+widened-fp8" * (self.scales is not None)
        return {library.name + suffix for library in self._libraries.values()} or {"block-fp8"}

    def choose_matmul(self, rows: int, dtype: torch.dtype, device: torch.device) -> None:
        """For batches of up to `rows`."""
        self._dtype, self._rows = dtype, rows
        in_fp8 = self.in_blocks and self.bias is None and dtype == torch.bfloat16
        if in_fp8 and runs_in_block_fp8(self.outputs, self.inputs, rows, device):
            return
        if self.scales is not None:
            self._widen = choose_widening(dtype, device)
        bounds = [*range(0, self.outputs, tile_rows(self.outputs, self.inputs, device)), self.outputs]
        self._tiles = [slice(first, stop) for first, stop in pairwise(bounds)]
        for size in {stop - first for first, stop in pairwise(bounds)}:
            self._libraries[size] = choose_library(size, self.inputs, rows, dtype, device)

    def lay_into(self, raw: Tensor) -> None:
        self.weight = raw[: self.nbytes].view(self.stored_dtype).view(self.outputs, self.inputs)

    def load(self) -> None:
        parts = self.weight.split([source.shape[0] for source in self.sources])
        for source, part in zip(self.sources, parts, strict=True):
            source.read_into(part)
        if self._stored_scales is not None and self.scales is not None:
            self.scales.copy_(round_again(self.weight, self._stored_scales))

    def keep_packed(self) -> None:
        """Hold the weights in the library's own form instead. That saves time, and changes no bit."""
        self._packed = [self._pack(rows) for rows in self._tiles]
        del self.weight

    def leave_unpacked(self) -> None:
        """For weights that are streamed or widened. This too changes no bit."""
        if self.bias is None:
            self._libraries = {
                size: without_packing(library, size, self.inputs, self._rows)
                for size, library in self._libraries.items()
            }

    def forward(self, x: Activation, out: Tensor | None = None) -> Tensor:
        """[rows, inputs] to [rows, outputs]."""
        if not self._libraries:
            assert self.scales is not None
            product = block_fp8(x, self.weight, self.scales)
            return product if out is None else out.copy_(product)
        assert x.plain is not None
        operand = x.plain.to(self._library_for(self._tiles[0]).dtype)
        for index, rows in enumerate(self._tiles):
            weight = self._packed[index] if self._packed else self._pack(rows)
            bias = None if self.bias is None else self.bias[rows].to(operand.dtype)
            product = self._library_for(rows).multiply(operand, weight, bias)
            if out is None and len(self._tiles) == 1:
                return product.to(self._dtype)
            out = x.plain.new_empty(len(operand), self.outputs) if out is None else out
            out[:, rows] = product
        assert out is not None
        return out

    def _library_for(self, rows: slice) -> Library:
        return self._libraries[rows.stop - rows.start]

    def _pack(self, rows: slice) -> Tensor:
        library, stored = self._library_for(rows), self.weight[rows]
        if self.scales is None:
            return library.pack(stored.to(self._dtype).to(library.dtype))
        scales = self.scales[rows.start // self._scale_rows : -(-rows.stop // self._scale_rows)]
        wide = torch.empty_like(stored, dtype=library.dtype)
        self._widen(stored, scales.repeat_interleave(self._scale_rows, 0)[: len(stored)], wide)
        return library.pack(wide)


class Linear:
    """One or more projections of the same input, side by side, as few matmuls as their storage allows."""

    def __init__(self, matrices: list[Matrix], dtype: torch.dtype) -> None:
        self.matrices, self.inputs, self._dtype = matrices, matrices[0].inputs, dtype
        self._bounds = [0, *accumulate(matrix.outputs for matrix in matrices)]

    @property
    def form(self) -> Form:
        return reduce(or_, (matrix.form for matrix in self.matrices))

    def __call__(self, x: Activation, bring: Callable[[Matrix], None] | None = None) -> Tensor:
        """`bring` is called before each matrix is used."""
        out = None
        if len(self.matrices) > 1:
            like = next(tensor for tensor in x if tensor is not None)
            out = like.new_empty(len(like), self._bounds[-1], dtype=self._dtype)
        for matrix, (first, stop) in zip(self.matrices, pairwise(self._bounds), strict=True):
            if bring:
                bring(matrix)
            product = matrix.forward(x, None if out is None else out[:, first:stop])
        return product if out is None else out
