"""The engine thread's work: keep the device busy, and settle each job's future exactly once."""

import logging
from bisect import insort
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from verifier.engine.batching.head import Reduced, join, to_scores
from verifier.engine.batching.job import Chunk, Job
from verifier.engine.batching.runner import Runner
from verifier.engine.device import is_out_of_memory
from verifier.engine.interface import Scores, settle
from verifier.engine.model.batch import round_up
from verifier.errors import EngineFault
from verifier_kernels.twins import BLOCK

log = logging.getLogger(__name__)

BATCHES_BEFORE_GROWING = 16  # after running out of memory


class Launched(NamedTuple):
    chunks: list[Chunk]
    attempts: list[int]
    reduced: list[list[Reduced]]
    finished: torch.cuda.Event | None


class Loop:
    def __init__(self, runner: Runner, batch_tokens: int) -> None:
        self.runner = runner
        self.jobs: list[Job] = []  # every unsettled job, the most urgent first
        self.computed_tokens = 0
        self._batch_tokens = self._budget = batch_tokens
        self._good_batches = 0
        self._running: Launched | None = None

    @property
    def idle(self) -> bool:
        return not self.jobs and not self._running

    def admit(self, job: Job) -> None:
        insort(self.jobs, job, key=lambda job: job.order)
        self.runner.cache.notice(job)

    def step(self) -> None:
        """Launch a batch, then settle the one before it.

        In that order, the device already has work when the callers wake and take the GIL to hash.
        """
        chunks = self.runner.plan(self._unlaunched(), self._budget)
        launched = self._launch(chunks) if chunks else None
        if launched and not launched.finished:  # a CPU has no queue to keep full
            self._collect(launched)
            launched = None
        previous, self._running = self._running, launched
        if previous:
            self._collect(previous)

    def fail_all(self, reason: str) -> None:
        for job in list(self.jobs):
            self._settle(job, EngineFault(reason))
        self._running = None

    def _unlaunched(self) -> Iterator[Job]:
        for job in list(self.jobs):
            if job.future.cancelled():
                self._settle(job, EngineFault("cancelled"))
            elif job.done < len(job.tokens):
                yield job

    def _launch(self, chunks: list[Chunk]) -> Launched | None:
        try:
            reduced = self.runner.launch(chunks, self._budget)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        else:
            self.computed_tokens += sum(chunk.stop - chunk.start for chunk in chunks)
            self._good_batches += 1
            if self._good_batches % BATCHES_BEFORE_GROWING == 0:
                self._budget = min(2 * self._budget, self._batch_tokens)
            return Launched(chunks, [chunk.job.attempt for chunk in chunks], reduced, self._mark())
        self._make_room(chunks)  # outside the handler, whose traceback holds the batch's tensors
        return None

    def _mark(self) -> torch.cuda.Event | None:
        if self.runner.device.type != "cuda":
            return None
        event = torch.cuda.Event()
        event.record()
        return event

    def _make_room(self, chunks: list[Chunk]) -> None:
        """Halve the batch. At the smallest size, put other jobs back to their start; only then give up."""
        self.runner.cache.clear()
        if self.runner.device.type == "cuda":
            torch.cuda.empty_cache()  # the driver and its libraries cannot use what torch keeps for later
        self._good_batches = 0
        urgent, tokens = chunks[0].job, min(self._budget, sum(chunk.stop - chunk.start for chunk in chunks))
        holders = [job for job in self.jobs if job.history is not None and job is not urgent]
        if self._budget > BLOCK:
            self._budget = max(BLOCK, round_up(tokens, BLOCK) // (2 * BLOCK) * BLOCK)
            log.warning("Out of memory; retrying with batches of %d tokens", self._budget)
        elif holders:
            holders[-1].restart()
        else:
            self._budget = self._batch_tokens
            # A neighbour that allocates a long history may be the cause.
            longest = max((chunk.job for chunk in chunks), key=lambda job: len(job.tokens))
            self._settle(
                longest, EngineFault(f"out of memory on a sequence of {longest.request.tokens} tokens")
            )

    def _collect(self, launched: Launched) -> None:
        if launched.finished:
            launched.finished.synchronize()
        outcomes: list[tuple[Job, Scores | EngineFault]] = []
        for chunk, attempt, reduced in zip(launched.chunks, launched.attempts, launched.reduced, strict=True):
            job = chunk.job
            if attempt != job.attempt:
                continue
            parts = [to_scores(rows, job.request) for rows in reduced]
            job.parts += parts
            if not all(
                np.isfinite(part.logprob).all() and np.isfinite(part.top_logprob).all() for part in parts
            ):
                # The fault may have begun in any block that this job wrote or read.
                self.runner.cache.clear()
                if job.reused:
                    job.restart()
                    job.may_reuse = False
                else:
                    outcomes.append((job, EngineFault("the model produced a NaN or an infinity")))
            elif chunk.stop == len(job.tokens):
                outcomes.append((job, join(job.parts)))
        for job, outcome in outcomes:
            self._settle(job, outcome)

    def _settle(self, job: Job, outcome: Scores | EngineFault) -> None:
        self.jobs.remove(job)
        job.restart()  # frees its memory, and disowns any chunk still on the device
        settle(job.future, outcome)
