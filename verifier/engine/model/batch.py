"""Parts of several sequences, laid end to end for one forward pass."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verifier.engine.device import upload
from verifier.engine.interface import Ids
from verifier_kernels.twins import BLOCK, Sequences


class Recurrence(NamedTuple):
    """All that the DeltaNet layers remember of a prefix. Never changed once a pass has filled it."""

    states: Tensor  # [layers, value heads, key size, value size] float32
    tails: Tensor  # [layers, taps - 1, width]: the convolution's last inputs

    @property
    def nbytes(self) -> int:
        return self.states.nbytes + self.tails.nbytes


@dataclass(frozen=True)
class Segment:
    """Consecutive tokens of one sequence."""

    tokens: Ids
    start: int  # the position of the first, a multiple of 64
    scored: range  # which of them feed the head
    history: Tensor | None = None  # [layers, 2, length, kv heads, size]: read before `start`, filled after
    before: Recurrence | None = None
    after: Recurrence | None = None  # filled by the pass

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class Piece(NamedTuple):
    """The part of a segment that lies within one tile of positions."""

    segment: Segment
    rows: slice
    tile_start: int
    stop: int


class Batch:
    def __init__(self, segments: list[Segment], row_multiple: int, tile: int, scored_rows: int = 0) -> None:
        """Lay the segments out on the host. `scored_rows` pads the head's rows to a graph's fixed size."""
        self.segments = segments
        lengths = [len(segment.tokens) for segment in segments]
        self.bounds = [0, *accumulate(lengths)]
        self.rows = [slice(first, last) for first, last in pairwise(self.bounds)]
        self.pieces = [
            piece
            for segment, row in zip(segments, self.bounds, strict=False)
            for piece in _pieces(segment, row, tile)
        ]
        self.longest_piece = max(piece.stop - piece.tile_start for piece in self.pieces)
        blocks = [-(-length // BLOCK) for length in lengths]
        owner = np.repeat(np.arange(len(segments)), lengths)
        offset = np.arange(self.bounds[-1]) - np.take(self.bounds, owner)
        scored = np.concatenate(
            [
                np.arange(row + segment.scored.start, row + segment.scored.stop)
                for segment, row in zip(segments, self.bounds, strict=False)
            ]
        )

        def padded(values: NDArray[Any], least: int = 1) -> NDArray[np.int32]:
            result = np.zeros(round_up(max(len(values), least), row_multiple), np.int32)
            result[: len(values)] = values
            return result

        self.tokens = padded(np.concatenate([segment.tokens for segment in segments]))
        self.arrays: list[NDArray[Any]] = [
            self.tokens,
            padded(offset + np.take([segment.start for segment in segments], owner)),
            padded(scored, max(1, scored_rows)),
            np.array([0, *(piece.rows.stop for piece in self.pieces)], np.int32),
            np.array([0, *accumulate(piece.stop - piece.tile_start for piece in self.pieces)], np.int32),
            np.array(self.bounds, np.int64),
            np.array(
                [(index, block) for index, count in enumerate(blocks) for block in range(count)], np.int64
            ),
            np.array([0, *accumulate(blocks)], np.int64),
            padded(owner),
            padded(offset),
        ]

    @property
    def keeps_states(self) -> bool:
        return any(segment.after for segment in self.segments)

    def extend_histories(self, layer: int, kv: Tensor) -> None:
        """kv: [2, rows, kv heads, size]."""
        for segment, rows in zip(self.segments, self.rows, strict=True):
            if segment.history is not None:
                segment.history[layer, :, segment.start : segment.stop] = kv[:, rows]

    def recall(self, layer: int, qkv: Tensor, taps: int) -> tuple[Tensor | None, Tensor]:
        """Each sequence's state and last inputs. One that begins here has zeros, never its neighbour's."""
        befores = [segment.before for segment in self.segments]
        resumed = next(filter(None, befores), None)
        if resumed is None:
            return None, qkv.new_zeros(len(befores), taps - 1, qkv.shape[1])
        no_state, no_tail = (torch.zeros_like(tensor[0]) for tensor in resumed)
        return (
            torch.stack([before.states[layer] if before else no_state for before in befores]),
            torch.stack([before.tails[layer] if before else no_tail for before in befores]),
        )

    def remember(self, layer: int, states: Tensor | None, qkv: Tensor, taps: int) -> None:
        """The same, for the sequences that will be resumed."""
        for index, (segment, rows) in enumerate(zip(self.segments, self.rows, strict=True)):
            if segment.after:
                assert states is not None
                segment.after.states[layer] = states[index]
                segment.after.tails[layer] = qkv[rows.stop - taps + 1 : rows.stop]

    def to(self, device: torch.device) -> "Inputs":
        return self.inputs(upload(self.arrays, device))

    def inputs(self, tensors: list[Tensor]) -> "Inputs":
        tokens, positions, scored, query_bounds, key_bounds, *rest = tensors
        return Inputs(
            self, tokens, positions, scored, query_bounds, key_bounds, Sequences(self.bounds, *rest)
        )


class Inputs(NamedTuple):
    """A batch on the device. Padding rows belong to no sequence, and nothing reads what becomes of them."""

    batch: Batch
    tokens: Tensor  # [rows]
    positions: Tensor  # [rows]
    scored: Tensor  # the rows that feed the head, padded
    query_bounds: Tensor  # [pieces + 1]
    key_bounds: Tensor  # [pieces + 1]: each piece's keys run from the start of its tile
    sequences: Sequences


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _pieces(segment: Segment, row: int, tile: int) -> list[Piece]:
    shift = row - segment.start
    pieces = []
    # An empty segment, which pads a graph, still has one piece.
    for tile_start in range(segment.start // tile * tile, max(segment.stop, 1), tile):
        start, stop = max(tile_start, segment.start), min(tile_start + tile, segment.stop)
        pieces.append(Piece(segment, slice(start + shift, stop + shift), tile_start, stop))
    return pieces
