"""A checkpoint as layers: every tensor is accounted for, and no matrix has been read."""

import torch

from verifier.engine.model.embedding import Embedding
from verifier.engine.model.layers import Layer
from verifier.engine.model.linear import Linear, Matrix, tile_rows
from verifier.engine.model.parts import Parts, Projection, unquantised

Stage = tuple[Matrix, ...]  # weights that are on the device together: a layer, or a piece of the head

EMBEDDING, HEAD = "model.embed_tokens", "lm_head"


class Model:
    def __init__(self, parts: Parts, device: torch.device) -> None:
        """`device` is where it is to run. To only plan its memory, `parts` may read to the CPU."""
        shape = self.shape = parts.shape
        self.dtype, self.device, self.power_of_two = parts.dtype, device, parts.power_of_two
        self.layers = [Layer(parts, index) for index in range(len(shape.recurrent))]
        self.norm = parts.norm("model.norm", shape.hidden)

        # Tied weights may be stored under either name. Two that are both stored are both used.
        stored = [name for name in (EMBEDDING, HEAD) if f"{name}.weight" in parts.weights]
        names = stored if shape.tied and stored else (EMBEDDING, HEAD)
        ends = [parts.projection(name, shape.vocab_size, shape.hidden) for name in names]
        self.tied = len(ends) == 1
        self.embedding = Embedding(unquantised(ends[0].weight), self.dtype)
        self.head = Linear([parts.matrix([piece]) for piece in self._cut(parts, ends[-1])], self.dtype)
        parts.weights.finish()
        self.small_bytes = parts.bytes_read

    @property
    def stages(self) -> list[Stage]:
        """In the order of their use."""
        return [layer.matrices for layer in self.layers] + [(piece,) for piece in self.head.matrices]

    def _cut(self, parts: Parts, head: Projection) -> list[Projection]:
        """Into whole tiles, about a layer's worth at a time, so that the head streams as layers do."""
        outputs, inputs = head.weight.shape
        tile = tile_rows(outputs, inputs, self.device)
        layer = max(stage_bytes(layer.matrices) for layer in self.layers)
        step, scale_rows = tile * max(1, layer // head.weight.rows(0, tile).nbytes), parts.scale_rows(head)
        return [
            Projection(
                head.weight.rows(first, first + step),
                None if head.scales is None else head.scales[first // scale_rows :][: -(-step // scale_rows)],
            )
            for first in range(0, outputs, step)
        ]


def aligned(size: int) -> int:
    """cuBLASLt picks its algorithm by the alignment of its operands, up to 256 bytes."""
    return size + -size % 256


def stage_bytes(stage: Stage) -> int:
    return sum(aligned(matrix.nbytes) for matrix in stage)
