"""The packed decoder for Llama, Mistral, Qwen2, Qwen3 and Qwen3.5."""

import torch
from torch import Tensor

from verifier.engine.model.attention import Attend
from verifier.engine.model.batch import Batch, Inputs, Recurrence, Segment
from verifier.engine.model.layers import Pass
from verifier.engine.model.placement import Placement
from verifier.engine.model.rope import angles
from verifier_kernels.activation import Form
from verifier_kernels.operations import Operations


class Decoder:
    def __init__(self, placement: Placement, ops: Operations, attend: Attend) -> None:
        """Loads the weights. Each matrix must have chosen its matmul."""
        model = self.model = placement.model
        shape = self.shape = model.shape
        self.placement, self.ops, self.attend = placement, ops, attend
        self.device, self.dtype, self.head = model.device, model.dtype, model.head
        self.linears = [linear for layer in model.layers for linear in layer.linears]
        self._angles = angles(shape.rope, shape.rotary, shape.context_length, self.device, self.dtype)
        self.streamer = placement.carry_out()

    def forward(self, inputs: Inputs, kv: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The scored rows' final hidden states [scored, hidden], and every row's keys and values in `kv`."""
        model = self.model
        stream, update = model.embedding.forward(inputs), None  # [rows, hidden]
        turned = self._angles.index_select(0, inputs.positions)
        run = Pass(self.ops, self.attend, inputs, turned, self.new_history(len(stream)) if kv is None else kv)
        for layer in model.layers:
            self.streamer.bring(layer.matrices[0])
            stream, update = layer.forward(stream, update, run)
        _, hidden = self.ops.add_norm(stream, update, model.norm, self.shape.eps, Form.PLAIN)
        assert hidden.plain is not None
        return hidden.plain, run.kv

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, vocabulary]."""
        # A row is one ungated head, so this only quantises it, and only for an FP8 head.
        return self.head(self.ops.gate_heads(hidden[:, None], None, self.head.form), self.streamer.bring)

    def lay_out(self, segments: list[Segment], scored_rows: int = 0) -> Batch:
        return Batch(segments, self.ops.row_multiple, self.attend.tile, scored_rows)

    def new_history(self, length: int) -> Tensor:
        shape = self.shape
        return self._angles.new_empty(
            shape.recurrent.count(False), 2, length, shape.kv_heads, shape.head_size
        )

    def new_recurrence(self) -> Recurrence | None:
        shape, layers = self.shape.delta, self.shape.recurrent.count(True)
        if not shape or not layers:
            return None
        states = layers, shape.value_heads, shape.key_size, shape.value_size
        return Recurrence(
            self._angles.new_empty(states, dtype=torch.float32),
            self._angles.new_empty(layers, shape.taps - 1, sum(shape.widths)),
        )
