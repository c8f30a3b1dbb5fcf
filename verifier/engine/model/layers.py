"""The three kinds of layer, over packed rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from verifier.engine.model.architecture import Architecture
from verifier.engine.model.attention import Attend
from verifier.engine.model.batch import Inputs
from verifier.engine.model.linear import Linear, Matrix
from verifier.engine.model.weights import Weights
from verifier.errors import BadInput
from verifier_kernels.activation import FP8, GROUP, Activation
from verifier_kernels.operations import Operations

PLAIN_DTYPES = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class Parts:
    """What the layers are built from."""

    shape: Architecture
    weights: Weights
    dtype: torch.dtype
    ops: Operations
    attend: Attend

    def tensor(self, name: str, *shape: int) -> Tensor:
        return _unquantised(name, self.weights.take(name, *shape))

    def norm(self, name: str, width: int) -> Tensor:
        weight = self.tensor(f"{name}.weight", width).float()
        return weight + 1 if self.shape.delta else weight

    def linear(self, prefix: str, inputs: int, bias: bool = False, **outputs: int) -> Linear:
        matrices = [self._matrix(prefix + name, width, inputs, bias) for name, width in outputs.items()]
        return Linear(matrices, self.dtype)

    def _matrix(self, name: str, outputs: int, inputs: int, bias: bool) -> Matrix:
        weight = self.weights.take(f"{name}.weight", outputs, inputs)
        added = self.tensor(f"{name}.bias", outputs) if bias else None
        if weight.dtype != FP8 or not self.shape.block_fp8:
            return Matrix(_unquantised(name, weight), None, added)
        if inputs % GROUP:
            raise BadInput(f"{name} is FP8, but its {inputs} columns are not whole groups of {GROUP}")
        scales = self.tensor(f"{name}.weight_scale_inv", -(-outputs // GROUP), inputs // GROUP)
        return Matrix(weight, scales.float(), added)


def _unquantised(name: str, tensor: Tensor) -> Tensor:
    if tensor.dtype not in PLAIN_DTYPES:
        raise BadInput(f"{name} is stored as {tensor.dtype}, which config.json does not explain")
    return tensor


class Mlp:
    def __init__(self, parts: Parts, prefix: str) -> None:
        shape, self._ops = parts.shape, parts.ops
        width = shape.intermediate
        self._gate_up = parts.linear(prefix, shape.hidden, shape.mlp_bias, gate_proj=width, up_proj=width)
        self._down = parts.linear(prefix, width, shape.mlp_bias, down_proj=shape.hidden)
        self.form = self._gate_up.form
        self.linears = [self._gate_up, self._down]

    def __call__(self, x: Activation) -> Tensor:
        return self._down(self._ops.swiglu(self._gate_up(x), self._down.form))


class Attention:
    def __init__(self, parts: Parts, prefix: str, index: int) -> None:
        """`index` counts attention layers only."""
        shape = self._shape = parts.shape
        self._ops, self._attend, self._index = parts.ops, parts.attend, index
        self._gated = shape.delta is not None
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self._qkv = parts.linear(
            prefix, shape.hidden, shape.qkv_bias, q_proj=queries * (1 + self._gated), k_proj=keys, v_proj=keys
        )
        self._out = parts.linear(prefix, queries, shape.out_bias, o_proj=shape.hidden)
        self._norms = None
        if shape.head_norms:
            self._norms = torch.stack(
                [parts.norm(prefix + name, shape.head_size) for name in ("q_norm", "k_norm")]
            )
        self.form = self._qkv.form
        self.linears = [self._qkv, self._out]

    def __call__(self, x: Activation, inputs: Inputs, angles: Tensor, all_kv: Tensor) -> Tensor:
        shape, kv = self._shape, all_kv[self._index]
        projected = self._qkv(x)
        q = self._ops.rotate(projected, angles, self._norms, shape.eps, shape.heads, self._gated, kv)
        for segment, rows in zip(inputs.batch.segments, inputs.batch.rows, strict=True):
            if segment.history is not None:
                segment.history[self._index, :, segment.start : segment.stop] = kv[:, rows]
        heads = self._attend(q, kv, inputs, self._index)
        return self._out(self._ops.gate_heads(heads, projected if self._gated else None, self._out.form))


class DeltaNet:
    def __init__(self, parts: Parts, prefix: str, index: int) -> None:
        """`index` counts DeltaNet layers only."""
        assert parts.shape.delta
        shape, hidden = parts.shape.delta, parts.shape.hidden
        self._shape, self._eps, self._ops, self._index = shape, parts.shape.eps, parts.ops, index
        width, values, heads = sum(shape.widths), shape.widths[2], shape.value_heads
        self._qkvz = parts.linear(prefix, hidden, in_proj_qkv=width, in_proj_z=values)
        self._gates = parts.linear(prefix, hidden, in_proj_b=heads, in_proj_a=heads)
        self._out = parts.linear(prefix, values, out_proj=hidden)
        taps = parts.tensor(prefix + "conv1d.weight", width, 1, shape.taps)[:, 0].t().float()
        self._taps = [part.contiguous() for part in taps.split(shape.widths, 1)]
        self._rate = parts.tensor(prefix + "A_log", heads).float().exp()
        self._step_bias = parts.tensor(prefix + "dt_bias", heads).float()
        self._norm = parts.tensor(prefix + "norm.weight", shape.value_size).float()
        self.form = self._qkvz.form | self._gates.form
        self.linears = [self._qkvz, self._gates, self._out]

    def __call__(self, x: Activation, inputs: Inputs) -> Tensor:
        shape, ops, batch, layer = self._shape, self._ops, inputs.batch, self._index
        mixed, gate = self._qkvz(x).split([sum(shape.widths), shape.widths[2]], 1)
        states, tails = self._recall(inputs, mixed)
        q, k, v = (
            ops.convolve(part, taps, before, inputs.sequences, size, unit)
            for part, taps, before, size, unit in zip(
                mixed.split(shape.widths, 1),
                self._taps,
                tails.split(shape.widths, 2),
                (shape.key_size, shape.key_size, shape.value_size),
                (True, True, False),
                strict=True,
            )
        )
        decay, strength = ops.delta_gates(self._gates(x), self._rate, self._step_bias)
        keep = any(segment.after for segment in batch.segments)
        heads, states = ops.delta_rule(q, k, v, decay, strength, states, inputs.sequences, keep)
        for index, (segment, rows) in enumerate(zip(batch.segments, batch.rows, strict=True)):
            if segment.after:
                assert states is not None
                segment.after.states[layer] = states[index]
                segment.after.tails[layer] = mixed[rows.stop - shape.taps + 1 : rows.stop]
        return self._out(ops.gated_norm(heads, gate, self._norm, self._eps, self._out.form))

    def _recall(self, inputs: Inputs, mixed: Tensor) -> tuple[Tensor | None, Tensor]:
        """Each sequence's state and last inputs. One that begins here has zeros, never its neighbour's."""
        befores = [segment.before for segment in inputs.batch.segments]
        resumed = next(filter(None, befores), None)
        if resumed is None:
            return None, mixed.new_zeros(len(befores), self._shape.taps - 1, mixed.shape[1])
        no_state, no_tail = (torch.zeros_like(tensor[0]) for tensor in resumed)
        return (
            torch.stack([before.states[self._index] if before else no_state for before in befores]),
            torch.stack([before.tails[self._index] if before else no_tail for before in befores]),
        )
