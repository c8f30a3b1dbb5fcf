"""Which weights stay on the device, and putting them there."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from verifier.engine.model.linear import Matrix
from verifier.engine.model.matmul import libraries
from verifier.engine.model.model import Model, Stage, stage_bytes
from verifier.engine.model.streaming import Streamer, slot_sizes
from verifier.engine.model.weights import PINNED_CHUNK

Place = Literal["device", "host", "file"]

# A CPU without bf16 arithmetic widens weights for every batch. A model keeps them wide if this is enough.
MOST_WIDENED_BYTES = 1 << 30


@dataclass(frozen=True)
class Placement:
    model: Model
    layers: list[Place]
    head: Place
    embedding: Place
    widened: bool = False  # see MOST_WIDENED_BYTES

    @cached_property
    def _places(self) -> list[tuple[Stage, Place]]:
        places = self.layers + [self.head] * len(self.model.head.matrices)
        return list(zip(self.model.stages, places, strict=True))

    def stages(self, *places: Place) -> list[Stage]:
        return [stage for stage, place in self._places if place in places]

    @property
    def streams(self) -> bool:
        return {*self.layers, self.head, self.embedding} != {"device"}

    @property
    def slot_bytes(self) -> int:
        return sum(slot_sizes(self.stages("host", "file")))

    @property
    def device_bytes(self) -> int:
        return self.bytes_in("device") + self.slot_bytes

    def bytes_in(self, place: Place) -> int:
        matrices = [matrix for stage in self.stages(place) for matrix in stage]
        shared = self.model.tied and self.head == place and (place != "device" or self._shares_the_head)
        total = self.model.embedding.stored.nbytes if self.embedding == place and not shared else 0
        if place != "device":
            return total + sum(matrix.nbytes for matrix in matrices)
        return total + self.model.small_bytes + sum(self._packed_bytes(one) or one.nbytes for one in matrices)

    def carry_out(self) -> Streamer:
        """Read the weights into their places, a matrix at a time, so that the model is never held twice."""
        model, table = self.model, self.model.embedding.stored
        if self.embedding != "file":
            model.embedding.table = table.read(model.device if self.embedding == "device" else None)
        own = [matrix for stage in self.stages("device") for matrix in stage]
        if self._shares_the_head:
            assert model.embedding.table is not None
            pieces = model.head.matrices
            for piece, rows in zip(pieces, model.embedding.table.split(pieces[0].outputs), strict=True):
                piece.weight = rows
            own = own[: -len(pieces)]
        for matrix in own:
            matrix.lay_into(torch.empty(matrix.nbytes, dtype=torch.uint8, device=model.device))
            matrix.load()
            if self._packed_bytes(matrix):
                matrix.keep_packed()
        for stage, place in self._places:
            for matrix in stage:
                if place != "device" or not self._packed_bytes(matrix):
                    matrix.leave_unpacked()
        return Streamer(model.stages, self.stages("host", "file"), self.stages("host"), model.device)

    @property
    def _shares_the_head(self) -> bool:
        together = self.model.tied and self.head == self.embedding == "device"
        return together and not self._packed_bytes(self.model.head.matrices[0])

    @cached_property
    def _operand_size(self) -> int:
        return libraries(self.model.device, self.model.dtype)[0].dtype.itemsize

    def _packed_bytes(self, matrix: Matrix) -> int:
        """Its size in a CPU library's own form, or 0 if it stays as it is stored. FP8 always does."""
        size = matrix.outputs * matrix.inputs * self._operand_size
        may_pack = self.model.device.type == "cpu" and matrix.scales is None
        return size if may_pack and (self.widened or size <= matrix.nbytes) else 0


def place(model: Model, device_bytes: int, host_bytes: int = 0) -> Placement:
    """Keep what fits in `device_bytes`, the two slots included, and then what fits in a GPU's host.

    The head is kept first, because a batch may use it several times, and the embedding last. A GPU always
    keeps the head, which it multiplies whole.
    """
    count, on_gpu = len(model.layers), model.device.type == "cuda"
    everything: list[Place] = ["device"] * count
    for widened, limit in (True, min(device_bytes, MOST_WIDENED_BYTES)), (False, device_bytes):
        if (whole := Placement(model, everything, "device", "device", widened)).device_bytes <= limit:
            return whole

    def keeping(layers: int, head: Place) -> Placement:
        # Spread evenly, so that resident layers give the next streamed one time to arrive.
        kept = [(index + 1) * layers // count > index * layers // count for index in range(count)]
        embedding: Place = "device" if model.tied and on_gpu else "file"  # there it is the head
        return Placement(model, ["device" if stays else "file" for stays in kept], head, embedding)

    heads: list[Place] = ["device"] if on_gpu else ["device", "file"]
    options = (keeping(layers, head) for head in heads for layers in range(count, -1, -1))
    chosen = next((one for one in options if one.device_bytes <= device_bytes), keeping(0, heads[-1]))
    return _with_host(chosen, host_bytes) if on_gpu else chosen


def _with_host(chosen: Placement, room: int) -> Placement:
    """Layers go first, since every batch reads all of each."""
    model, layers = chosen.model, list(chosen.layers)
    for index, layer in enumerate(model.layers):
        size = stage_bytes(layer.matrices)
        pinned = size + min(size, -size % PINNED_CHUNK)  # its last chunk is rounded up
        if layers[index] == "file" and pinned <= room:
            layers[index], room = "host", room - pinned
    fits = chosen.embedding == "file" and model.embedding.stored.nbytes <= room
    return Placement(model, layers, chosen.head, "host" if fits else chosen.embedding)
