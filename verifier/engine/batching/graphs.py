"""CUDA graphs for small batches, whose launches would take longer than their work."""

import logging
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from verifier.engine.device import stage, unstage
from verifier.engine.model.batch import Batch, Inputs, Segment, round_up
from verifier.engine.model.decoder import Decoder
from verifier_kernels.twins import BLOCK

log = logging.getLogger(__name__)

MOST_ROWS = 512
SEGMENTS = 8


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

    def capture(self) -> None:
        """Graphs only save time, so they are given up if they fail or if they change a bit."""
        try:
            self._capture_all()
            self._compare_with_launching()
        except RuntimeError as error:
            log.warning("Small batches will be slower, because CUDA graphs failed their trial: %s", error)
            self._captured.clear()

    def _compare_with_launching(self) -> None:
        decoder = self._decoder
        tokens = (np.arange(BLOCK + 1) % decoder.shape.vocab_size).astype(np.uint32)
        segments = [Segment(tokens[-3:], 0, range(3)), Segment(tokens, 0, range(len(tokens)))]
        if replayed := self.replay(segments):
            launched, _ = decoder.forward(decoder.lay_out(segments).to(decoder.device))
            if not torch.equal(replayed[0][: BLOCK + 4], launched[: BLOCK + 4]):
                raise RuntimeError("a replay's result differs from a launch's")

    def _capture_all(self) -> None:
        device = self._decoder.device
        largest = min(MOST_ROWS, self._decoder.shape.context_length // BLOCK * BLOCK)
        for rows in range(largest, 0, -BLOCK):  # the largest first, so that the rest fit in its memory
            batch = self._lay_out([Segment(np.zeros(rows, np.uint32), 0, range(rows))])
            buffer = stage(batch.arrays, pinned=False).to(device)
            graph, hidden, kv = self._record(batch.inputs(unstage(buffer, batch.arrays)))
            self._captured[rows] = Captured(graph, buffer, hidden, kv)

    @property
    def sizes(self) -> list[int]:
        return sorted(self._captured)

    def replay(self, segments: list[Segment]) -> tuple[Tensor, Tensor, list[slice]] | None:
        """The pass's results, valid until the next replay; or nothing, if no graph fits."""
        captured = self._captured.get(sum(round_up(len(segment.tokens), BLOCK) for segment in segments))
        stateful = any(segment.history is not None or segment.after for segment in segments)
        if not captured or stateful or len(segments) > SEGMENTS:
            return None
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
        with torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"):
            hidden, kv = self._decoder.forward(inputs)
        return graph, hidden, kv

    def _lay_out(self, segments: list[Segment]) -> Batch:
        padded = [
            replace(segment, tokens=np.pad(segment.tokens, (0, -len(segment.tokens) % BLOCK)))
            for segment in segments
        ]
        empty = [Segment(np.empty(0, np.uint32), 0, range(0))] * (SEGMENTS - len(segments))
        return self._decoder.lay_out(padded + empty, sum(len(segment.tokens) for segment in padded))
