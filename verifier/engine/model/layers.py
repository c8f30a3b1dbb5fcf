"""The layers, over the rows of several sequences laid end to end.

A norm or a gate is told the `form` that the next matmul wants, so that its kernel can also round to FP8.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from verifier.engine.model.attention import Attend
from verifier.engine.model.batch import Inputs
from verifier.engine.model.parts import Parts
from verifier_kernels.activation import Activation, Form
from verifier_kernels.operations import Operations


class Pass(NamedTuple):
    """What the layers of one forward pass share."""

    ops: Operations
    attend: Attend
    inputs: Inputs
    angles: Tensor  # [rows, 2, rotary / 2]
    kv: Tensor  # [attention layers, 2, rows, kv heads, head size], filled as the pass goes


class Layer:
    """stream += mixer(norm(stream)); stream += mlp(norm(stream)). Each sum is made by the norm after it."""

    def __init__(self, parts: Parts, index: int) -> None:
        prefix, shape = f"model.layers.{index}.", parts.shape
        among_its_kind = shape.recurrent[:index].count(shape.recurrent[index])
        self.eps, self.is_last = shape.eps, index == len(shape.recurrent) - 1
        self.mixer_norm = parts.norm(prefix + "input_layernorm", shape.hidden)
        self.mixer = (
            DeltaNet(parts, prefix + "linear_attn.", among_its_kind)
            if shape.recurrent[index]
            else Attention(parts, prefix + "self_attn.", among_its_kind)
        )
        self.mlp_norm = parts.norm(prefix + "post_attention_layernorm", shape.hidden)
        self.mlp = Mlp(parts, prefix + "mlp.")
        self.linears = [*self.mixer.linears, self.mlp.gate_up, self.mlp.down]
        self.matrices = tuple(matrix for linear in self.linears for matrix in linear.matrices)

    def forward(self, stream: Tensor, update: Tensor | None, run: Pass) -> tuple[Tensor, Tensor]:
        """The residual stream and the update that is still to be added to it, both [rows, hidden]."""
        stream, x = run.ops.add_norm(stream, update, self.mixer_norm, self.eps, self.mixer.form)
        update = self.mixer.forward(x, run)
        if self.is_last:  # no row looks at another from here on, so only the scored rows go on
            stream, update = (rows.index_select(0, run.inputs.scored) for rows in (stream, update))
        stream, x = run.ops.add_norm(stream, update, self.mlp_norm, self.eps, self.mlp.gate_up.form)
        return stream, self.mlp.forward(x, run)


class Mlp:
    def __init__(self, parts: Parts, prefix: str) -> None:
        hidden, width, bias = parts.shape.hidden, parts.shape.intermediate, parts.shape.mlp_bias
        self.gate_up = parts.linear(prefix, hidden, bias, gate_proj=width, up_proj=width)
        self.down = parts.linear(prefix, width, bias, down_proj=hidden)

    def forward(self, x: Activation, run: Pass) -> Tensor:
        """down(silu(gate(x)) * up(x))"""
        return self.down(run.ops.swiglu(self.gate_up(x), self.down.form))


class Attention:
    def __init__(self, parts: Parts, prefix: str, index: int) -> None:
        """`index` counts attention layers only."""
        shape = self.shape = parts.shape
        self.index, self.gated = index, shape.delta is not None
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        self.qkv = parts.linear(
            prefix, shape.hidden, shape.qkv_bias, q_proj=queries * (1 + self.gated), k_proj=keys, v_proj=keys
        )
        self.out = parts.linear(prefix, queries, shape.out_bias, o_proj=shape.hidden)
        self.norms = None
        if shape.head_norms:
            self.norms = torch.stack(
                [parts.norm(prefix + name, shape.head_size) for name in ("q_norm", "k_norm")]
            )
        self.linears = [self.qkv, self.out]

    @property
    def form(self) -> Form:
        return self.qkv.form

    def forward(self, x: Activation, run: Pass) -> Tensor:
        """out(softmax(rope(q) rope(k)ᵀ / √size) v * sigmoid(gate)). Only Qwen3.5 has the gate."""
        ops, shape, kv = run.ops, self.shape, run.kv[self.index]  # kv: [2, rows, kv heads, size]
        qkv = self.qkv(x)  # [rows, (heads + gates + 2 * kv heads) * size]
        q = ops.rotate(qkv, run.angles, self.norms, shape.eps, shape.heads, self.gated, kv)  # also fills kv
        run.inputs.batch.extend_histories(self.index, kv)
        y = run.attend(q, kv, run.inputs, self.index)  # [rows, heads, size], as q is
        return self.out(ops.gate_heads(y, qkv if self.gated else None, self.out.form))


class DeltaNet:
    def __init__(self, parts: Parts, prefix: str, index: int) -> None:
        """`index` counts DeltaNet layers only."""
        assert parts.shape.delta
        shape, hidden = parts.shape.delta, parts.shape.hidden
        self.shape, self.eps, self.index = shape, parts.shape.eps, index
        width, values, heads = sum(shape.widths), shape.widths[2], shape.value_heads
        self.qkvz = parts.linear(prefix, hidden, in_proj_qkv=width, in_proj_z=values)
        self.gates = parts.linear(prefix, hidden, in_proj_b=heads, in_proj_a=heads)
        self.out = parts.linear(prefix, values, out_proj=hidden)
        taps = parts.tensor(prefix + "conv1d.weight", width, 1, shape.taps)[:, 0].t()
        self.taps = [part.contiguous() for part in taps.split(shape.widths, 1)]
        self.rate = parts.tensor(prefix + "A_log", heads).exp()
        self.step_bias = parts.tensor(prefix + "dt_bias", heads)
        self.norm = parts.tensor(prefix + "norm.weight", shape.value_size)
        self.linears = [self.qkvz, self.gates, self.out]

    @property
    def form(self) -> Form:
        return self.qkvz.form | self.gates.form

    def forward(self, x: Activation, run: Pass) -> Tensor:
        """For each token, S *= exp(decay); S += kᵀ strength (v - k S); y = q S.

        The result is out(norm(y) * silu(z)).
        """
        ops, shape, batch, sequences = run.ops, self.shape, run.inputs.batch, run.inputs.sequences
        qkv, z = self.qkvz(x).split([sum(shape.widths), shape.widths[2]], 1)
        state, tail = batch.recall(self.index, qkv, shape.taps)  # S: [sequences, value heads, key, value]

        def convolve(part: int, size: int, unit: bool) -> Tensor:
            rows, before = qkv.split(shape.widths, 1)[part], tail.split(shape.widths, 2)[part]
            return ops.convolve(rows, self.taps[part], before, sequences, size, unit)

        q = convolve(0, shape.key_size, unit=True)  # [rows, key heads, key size]
        k = convolve(1, shape.key_size, unit=True)  # [rows, key heads, key size]
        v = convolve(2, shape.value_size, unit=False)  # [rows, value heads, value size]
        decay, strength = ops.delta_gates(self.gates(x), self.rate, self.step_bias)  # [rows, value heads]
        y, state = ops.delta_rule(q, k, v, decay, strength, state, sequences, batch.keeps_states)
        batch.remember(self.index, state, qkv, shape.taps)
        return self.out(ops.gated_norm(y, z, self.norm, self.eps, self.out.form))
