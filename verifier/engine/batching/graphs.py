"""CUDA graphs for small batches, whose launches would take longer than their work."""

import threading
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from verifier.engine.device import stage, unstage
from verifier.engine.model.batch import Batch, Inputs, Segment, round_up
from verifier.engine.model.decoder import Decoder
from verifier.engine.model.trial import TrialFailed, attempt
from verifier_kernels.twins import BLOCK

MOST_ROWS = 512
SEGMENTS = 8
# A capture begins by waiting for the whole device, which CUDA forbids while another engine captures.
CAPTURING = threading.Lock()


class Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    buffer: Tensor  # the batch's arrays, at the address that the graph reads
    hidden: Tensor
    kv: Tensor


class Graphs:
    """One graph for each multiple of 64 rows. It runs whole sequences, each padded to whole blocks.

    Padding follows the real tokens, so they cannot see it, and every array has one size per graph.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._captured: dict[int, Captured] = {}

    def capture(self) -> Iterator[None]:
        """One graph a step. They only save time, so they are given up if one fails or changes a bit."""
        largest = min(MOST_ROWS, self._decoder.shape.context_length // BLOCK * BLOCK)
        for rows in range(largest, 0, -BLOCK):  # the largest first, so that the rest fit in its memory
            if not attempt("A CUDA graph", partial(self._add, rows)):
                self._captured.clear()
                return
            yield

    def _add(self, rows: int) -> bool:
        decoder = self._decoder
        batch = self._lay_out([Segment(np.zeros(rows, np.uint32), 0, range(rows))])
        buffer = stage(batch.arrays, pinned=False).to(decoder.device)
        graph, hidden, kv = self._record(batch.inputs(unstage(buffer, batch.arrays)))
        captured = Captured(graph, buffer, hidden, kv)

        # Other tokens, in other sequences, than it was captured with.
        lengths = (3, rows - 2 * BLOCK + 1) if rows > BLOCK else (5,)
        tokens = (np.arange(rows) % decoder.shape.vocab_size).astype(np.uint32)
        segments = [Segment(tokens[-length:], 0, range(length)) for length in lengths]
        launched, _ = decoder.forward(decoder.lay_out(segments).to(decoder.device))
        if not torch.equal(self._replay(captured, segments)[0][: sum(lengths)], launched[: sum(lengths)]):
            raise TrialFailed("a replay's result differs from a launch's")
        self._captured[rows] = captured
        return True

    @property
    def sizes(self) -> list[int]:
        return sorted(self._captured)

    def replay(self, segments: list[Segment]) -> tuple[Tensor, Tensor, list[slice]] | None:
        """The pass's results, valid until the next replay; or nothing, if no graph fits."""
        captured = self._captured.get(sum(round_up(len(segment.tokens), BLOCK) for segment in segments))
        stateful = any(segment.history is not None or segment.after for segment in segments)
        if not captured or stateful or len(segments) > SEGMENTS:
            return None
        return self._replay(captured, segments)

    def _replay(self, captured: Captured, segments: list[Segment]) -> tuple[Tensor, Tensor, list[slice]]:
        batch = self._lay_out(segments)
        captured.buffer.copy_(stage(batch.arrays, captured.buffer.is_cuda), non_blocking=True)
        captured.graph.replay()
        return captured.hidden, captured.kv, batch.rows

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """Torch's default is one for the whole process, on whichever device came first. Graphs captured on
        one stream also share a cuBLAS workspace, which another engine's graphs would take with them."""
        return torch.cuda.Stream(self._decoder.device)

    def _record(self, inputs: Inputs) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        self._decoder.forward(inputs)  # libraries choose and load their kernels outside the capture
        graph = torch.cuda.CUDAGraph()
        pool = next((captured.graph.pool() for captured in self._captured.values()), None)
        with (
            CAPTURING,
            torch.cuda.stream(self._stream),  # a capture that fails does not put the thread's stream back
            torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
        ):
            hidden, kv = self._decoder.forward(inputs)
        return graph, hidden, kv

    def _lay_out(self, segments: list[Segment]) -> Batch:
        padded = [
            replace(segment, tokens=np.pad(segment.tokens, (0, -len(segment.tokens) % BLOCK)))
            for segment in segments
        ]
        empty = [Segment(np.empty(0, np.uint32), 0, range(0))] * (SEGMENTS - len(segments))
        return self._decoder.lay_out(padded + empty, sum(len(segment.tokens) for segment in padded))
