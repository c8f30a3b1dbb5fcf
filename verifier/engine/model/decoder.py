"""The packed decoder for Llama, Qwen2, Qwen3 and Qwen3.5."""

from typing import NamedTuple

import torch
from torch import Tensor

from verifier.engine.model.batch import Batch, Inputs, Recurrence, Segment
from verifier.engine.model.layers import Attention, DeltaNet, Mlp, Parts
from verifier.engine.model.linear import Linear, Matrix
from verifier_kernels.activation import Form


class Layer(NamedTuple):
    mixer_norm: Tensor
    mixer: Attention | DeltaNet
    mlp_norm: Tensor
    mlp: Mlp


class Decoder:
    def __init__(self, parts: Parts) -> None:
        shape = self.shape = parts.shape
        self.ops, self.attend, self.dtype = parts.ops, parts.attend, parts.dtype
        self._embedding = parts.tensor("model.embed_tokens.weight", shape.vocab_size, shape.hidden).to(
            self.dtype
        )
        self.device = self._embedding.device
        self._layers = [_layer(parts, index) for index in range(len(shape.recurrent))]
        self._norm = parts.norm("model.norm", shape.hidden)
        if shape.tied:
            self.head = Linear([Matrix(self._embedding)], self.dtype)
        else:
            self.head = parts.linear("", shape.hidden, lm_head=shape.vocab_size)
        parts.weights.finish(shape.tied)
        self._angles = shape.angles(self.device, self.dtype)
        self.linears = [
            linear for layer in self._layers for linear in layer.mixer.linears + layer.mlp.linears
        ]

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The scored rows' final hidden states, and every row's keys and values."""
        add_norm, eps = self.ops.add_norm, self.shape.eps
        stream, update = self._embedding.index_select(0, inputs.tokens), None
        angles = self._angles.index_select(0, inputs.positions)
        kv = self.new_history(len(stream))
        for layer in self._layers:
            stream, x = add_norm(stream, update, layer.mixer_norm, eps, layer.mixer.form)
            if isinstance(layer.mixer, Attention):
                update = layer.mixer(x, inputs, angles, kv)
            else:
                update = layer.mixer(x, inputs)
            if layer is self._layers[-1]:  # no row looks at another from here on
                stream, update = stream.index_select(0, inputs.scored), update.index_select(0, inputs.scored)
            stream, x = add_norm(stream, update, layer.mlp_norm, eps, layer.mlp.form)
            update = layer.mlp(x)
        hidden = add_norm(stream, update, self._norm, eps, Form.PLAIN)[1].plain
        assert hidden is not None
        return hidden, kv

    def logits(self, hidden: Tensor) -> Tensor:
        # A row is one ungated head, so this only quantises it, and only for an FP8 head.
        return self.head(self.ops.gate_heads(hidden[:, None], None, self.head.form))

    def lay_out(self, segments: list[Segment], scored_rows: int = 0) -> Batch:
        return Batch(segments, self.ops.row_multiple, self.attend.tile, scored_rows)

    def new_history(self, length: int) -> Tensor:
        shape = self.shape
        return self._embedding.new_empty(
            shape.recurrent.count(False), 2, length, shape.kv_heads, shape.head_size
        )

    def new_recurrence(self) -> Recurrence | None:
        shape, layers = self.shape.delta, self.shape.recurrent.count(True)
        if not shape or not layers:
            return None
        states = layers, shape.value_heads, shape.key_size, shape.value_size
        return Recurrence(
            self._embedding.new_empty(states, dtype=torch.float32),
            self._embedding.new_empty(layers, shape.taps - 1, sum(shape.widths)),
        )


def _layer(parts: Parts, index: int) -> Layer:
    prefix, kinds, hidden = f"model.layers.{index}.", parts.shape.recurrent, parts.shape.hidden
    among_its_kind = kinds[:index].count(kinds[index])
    return Layer(
        parts.norm(prefix + "input_layernorm", hidden),
        DeltaNet(parts, prefix + "linear_attn.", among_its_kind)
        if kinds[index]
        else Attention(parts, prefix + "self_attn.", among_its_kind),
        parts.norm(prefix + "post_attention_layernorm", hidden),
        Mlp(parts, prefix + "mlp."),
    )
