"""Causal attention in plain PyTorch, with the same bits however a sequence is cut."""

from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from verifier.engine.batch import Inputs
from verifier_kernels.twins import BLOCK


class Attend(Protocol):
    name: str
    tile: int  # a segment that reaches past this position needs a history

    def __call__(self, q: Tensor, kv: Tensor, inputs: Inputs, layer: int) -> Tensor:
        """q: [rows, heads, size]. kv: [2, rows, kv heads, size], already copied into the histories."""


class BlockAttention:
    """One call for each 64 positions, in float32. Its shapes depend on the position alone."""

    name = "blocks"
    tile = 1 << 30

    def __init__(self) -> None:
        self._mask = torch.empty(0, 0)

    def __call__(self, q: Tensor, kv: Tensor, inputs: Inputs, layer: int) -> Tensor:
        out = torch.zeros_like(q)
        for segment, rows in zip(inputs.batch.segments, inputs.batch.rows, strict=True):
            known = kv[:, rows] if segment.history is None else segment.history[layer, :, : segment.stop]
            padding = 0, 0, 0, 0, 0, -segment.stop % BLOCK
            keys, values = pad(known, padding).float().transpose(1, 2)[:, None]
            queries = pad(q[rows], padding).float().transpose(0, 1)[None]
            for offset in range(0, len(segment.tokens), BLOCK):
                seen = segment.start + offset + BLOCK
                block = scaled_dot_product_attention(
                    queries[:, :, offset : offset + BLOCK],
                    keys[:, :, :seen],
                    values[:, :, :seen],
                    self._causal(seen, q.device),
                    enable_gqa=True,
                )
                target = out[rows][offset : offset + BLOCK]
                target.copy_(block[0].transpose(0, 1)[: len(target)])
        return out

    def _causal(self, keys: int, device: torch.device) -> Tensor:
        if self._mask.shape[1] < keys:
            self._mask = torch.full((BLOCK, 2 * keys), -torch.inf, device=device).triu(2 * keys - BLOCK + 1)
        return self._mask[:, -keys:]
