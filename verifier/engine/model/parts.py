"""From a checkpoint's tensors to what layers are built of. Small tensors are read, and matrices are not."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from verifier.engine.model.architecture import Architecture
from verifier.engine.model.linear import Linear, Matrix
from verifier.engine.model.weights import Stored, Weights
from verifier.errors import BadInput
from verifier_kernels.activation import FP8, GROUP

PLAIN_DTYPES = torch.bfloat16, torch.float16, torch.float32


class Projection(NamedTuple):
    weight: Stored  # [outputs, inputs]
    scales: Tensor | None = None  # [outputs / 128, inputs / 128] or [outputs, 1], where it is FP8
    bias: Tensor | None = None


@dataclass
class Parts:
    shape: Architecture
    weights: Weights
    dtype: torch.dtype
    device: torch.device
    power_of_two: bool = False
    bytes_read: int = 0  # as float32, in which nearly all small tensors are held

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._read(self.weights.take(name, shape))

    def norm(self, name: str, width: int) -> Tensor:
        weight = self.tensor(f"{name}.weight", width)
        return weight + 1 if self.shape.delta else weight

    def linear(self, prefix: str, inputs: int, bias: bool = False, **outputs: int) -> Linear:
        runs: list[list[Projection]] = []
        for name, width in outputs.items():
            projection = self.projection(prefix + name, width, inputs, bias)
            if runs and self._can_follow(runs[-1][-1], projection):
                runs[-1].append(projection)
            else:
                runs.append([projection])
        return Linear([self.matrix(run) for run in runs], self.dtype)

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        weight, fp8 = self.weights.take(f"{name}.weight", (outputs, inputs)), self.shape.fp8
        added = self.tensor(f"{name}.bias", outputs).to(self.dtype) if bias else None
        if weight.dtype != FP8 or not fp8:
            return Projection(unquantised(weight), None, added)
        if fp8.static_inputs:
            self.weights.take(f"{name}.input_scale", (1,), ())
        shapes = fp8.scale_shapes(name, outputs, inputs)
        scales = self._read(self.weights.take(f"{name}.{fp8.scale_name}", *shapes))
        return Projection(weight, scales if fp8.in_blocks else scales.view(-1, 1).expand(outputs, 1), added)

    def matrix(self, run: list[Projection]) -> Matrix:
        scales, bias = (
            torch.cat(tensors) if tensors[0] is not None else None
            for tensors in list(zip(*run, strict=True))[1:]
        )
        return Matrix([one.weight for one in run], scales, self.scale_rows(run[0]), bias, self.power_of_two)

    def scale_rows(self, projection: Projection) -> int:
        """How many outputs share a row of scales."""
        return GROUP if projection.scales is not None and self.shape.fp8 and self.shape.fp8.in_blocks else 1

    def _can_follow(self, above: Projection, below: Projection) -> bool:
        return (
            above.weight.dtype == below.weight.dtype and above.weight.shape[0] % self.scale_rows(above) == 0
        )

    def _read(self, stored: Stored) -> Tensor:
        tensor = unquantised(stored).read(self.device).float()
        self.bytes_read += tensor.nbytes
        return tensor


def unquantised(stored: Stored) -> Stored:
    if stored.dtype not in PLAIN_DTYPES:
        raise BadInput(f"{stored.name} is stored as {stored.dtype}, which config.json does not explain")
    return stored
