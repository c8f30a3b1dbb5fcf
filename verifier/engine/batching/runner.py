"""Turns planned chunks into work on the device."""

from collections.abc import Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor

from verifier.engine.batching.graphs import Graphs
from verifier.engine.batching.head import Reduced, reduce_chunks, slice_rows
from verifier.engine.batching.job import Chunk, Job
from verifier.engine.batching.prefix import PrefixCache
from verifier.engine.batching.scheduler import plan
from verifier.engine.batching.warmup import warm_up_jobs
from verifier.engine.device import software_stack
from verifier.engine.interface import MemoryPlan
from verifier.engine.model.architecture import Architecture
from verifier.engine.model.attention import NO_TILES
from verifier.engine.model.batch import Segment
from verifier.engine.model.decoder import Decoder
from verifier.engine.model.flash import FlashAttention
from verifier_kernels.twins import BLOCK

# A head of this many weights may be widened or fetched for each slice of rows, so its slices are kept tall.
LARGE_HEAD, LARGE_HEAD_ROWS = 1 << 26, 256


class Runner(Protocol):
    device: torch.device
    vocab_size: int
    context_length: int
    stack: dict[str, str]
    cache: PrefixCache
    memory: MemoryPlan

    def warm_up_steps(self, budget: int) -> Iterator[None]:
        """Compile and capture all that a request could need. Batches may run between the steps."""

    def plan(self, jobs: Iterable[Job], budget: int) -> list[Chunk]: ...

    def launch(self, chunks: list[Chunk], budget: int) -> list[list[Reduced]]:
        """Queue the work and advance the jobs. If it raises, no job has moved."""


def head_rows(shape: Architecture, device: torch.device) -> int:
    is_large = shape.vocab_size * shape.hidden >= LARGE_HEAD
    return max(LARGE_HEAD_ROWS * is_large, slice_rows(shape.vocab_size, device))


class PackedRunner:
    def __init__(self, decoder: Decoder, memory: MemoryPlan, replaced: list[str]) -> None:
        """`replaced` names the kernels that failed their trials."""
        self.decoder, self.device, self.memory = decoder, decoder.device, memory
        self.vocab_size, self.context_length = decoder.shape.vocab_size, decoder.shape.context_length
        matrices = [matrix for stage in decoder.model.stages for matrix in stage]
        methods = {method for matrix in matrices for method in matrix.methods}
        self.stack = software_stack(self.device, decoder.dtype) | {
            "decoder": "packed",
            "matmul": " ".join(sorted(methods)),
            "attention": decoder.attend.name,
        }
        if any(matrix.in_blocks for matrix in matrices):
            self.stack["fp8-scales"] = "power-of-two" if decoder.model.power_of_two else "stored"
        if replaced:
            self.stack["twins"] = " ".join(replaced)
        if self.device.type == "cpu" and any("slabs" in method for method in methods):
            self.stack["threads"] = str(torch.get_num_threads())  # this library shares sums among them
        recurrence = decoder.new_recurrence()
        self.cache = PrefixCache(
            memory.cache_bytes, decoder.new_history(BLOCK).nbytes, recurrence.nbytes if recurrence else 0
        )
        self.graphs, self._kv = Graphs(decoder), decoder.new_history(0)
        # A graph can neither wait for streamed weights nor follow a twin's loop over the sequences.
        self._captures = isinstance(decoder.attend, FlashAttention) and not (
            decoder.placement.streams or replaced
        )

    def warm_up_steps(self, budget: int) -> Iterator[None]:
        if self.device.type == "cpu":  # its trials have compiled all that it needs
            return
        if self._captures:
            yield from self.graphs.capture()  # first, because a capture empties the allocator's cache
        for _ in self.rehearse(budget):
            torch.cuda.current_stream().synchronize()  # not the device: another engine may be capturing
            yield

    def rehearse(self, budget: int) -> Iterator[None]:
        """Run every variant of every kernel, and one full batch so that the allocator holds its memory."""
        tile = self.decoder.attend.tile % NO_TILES
        for chunks in warm_up_jobs(self.vocab_size, self.memory.longest_task, budget, tile):
            self.launch(chunks, budget)
            yield
        self.cache.clear()

    def plan(self, jobs: Iterable[Job], budget: int) -> list[Chunk]:
        return plan(jobs, budget, self.cache)

    def launch(self, chunks: list[Chunk], budget: int) -> list[list[Reduced]]:
        decoder = self.decoder
        segments = [self._segment(chunk) for chunk in chunks]
        hidden, kv, rows = self.graphs.replay(segments) or self._forward(segments)
        step = min(budget, head_rows(decoder.shape, self.device))
        reduced = reduce_chunks(decoder.ops, chunks, hidden, decoder.logits, step)
        for chunk, segment, own in zip(chunks, segments, rows, strict=False):
            self.cache.store(chunk, kv[:, :, own], segment.after)
        for chunk, segment in zip(chunks, segments, strict=True):
            job, continues = chunk.job, chunk.stop < len(chunk.job.tokens)
            job.reused |= chunk.start > job.done
            job.done = chunk.stop
            job.history, job.recurrence = (segment.history, segment.after) if continues else (None, None)
        return reduced

    def _forward(self, segments: list[Segment]) -> tuple[Tensor, Tensor, list[slice]]:
        batch = self.decoder.lay_out(segments)
        rows, kv = len(batch.tokens), None
        if self.device.type == "cpu":  # where malloc would map so large a block afresh for every batch
            self._kv = self._kv if rows <= self._kv.shape[2] else self.decoder.new_history(rows)
            kv = self._kv[:, :, :rows]
        return *self.decoder.forward(batch.to(self.device), kv), batch.rows

    def _segment(self, chunk: Chunk) -> Segment:
        job, decoder = chunk.job, self.decoder
        continues = chunk.stop < len(job.tokens)
        history, before = job.history, job.recurrence
        if history is None and (continues or chunk.start or chunk.stop > decoder.attend.tile):
            history = decoder.new_history(len(job.tokens))
            if chunk.start:
                before = self.cache.restore(job, chunk.start, history)
        after = decoder.new_recurrence() if continues or chunk.save_state else None
        scored = range(chunk.scored.start - chunk.start, chunk.stop - chunk.start)
        return Segment(job.tokens[chunk.start : chunk.stop], chunk.start, scored, history, before, after)
