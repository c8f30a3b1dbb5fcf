"""Made-up batches that between them reach every compiled variant of the forward pass and the head."""

from collections.abc import Iterator
from concurrent.futures import Future

import numpy as np

from verifier.engine.batching.job import Chunk, Job, new_job
from verifier.engine.interface import Request, Sampling
from verifier_kernels.twins import BLOCK


def warm_up_jobs(vocab_size: int, context_length: int, budget: int, tile: int = 0) -> Iterator[list[Chunk]]:
    def job(length: int, sampling: Sampling | None = None) -> Job:
        ids = (np.arange(min(length + 1, context_length)) % vocab_size).astype(np.uint32)
        return new_job(Request(ids[:1], ids[1:], min(20, vocab_size), ids[1:, None], sampling), Future(), 0)

    def whole(job: Job) -> Chunk:
        return Chunk(job, 0, len(job.tokens))

    # The head's fast and slow paths. Torch also loads each of its own kernels when it is first used.
    penalised = Sampling(0.7, 40, 0.9, 0.5, 0.5, 1.1)
    yield [
        whole(job(8, sampling)) for sampling in (Sampling(0.7, 2), penalised, Sampling(presence_penalty=1))
    ]
    # The delta rule is compiled apart for a pass that saves a state, resumes from one, or does both.
    cut = job(3 * BLOCK)
    for start in range(0, len(cut.tokens), BLOCK):
        yield [Chunk(cut, start, min(start + BLOCK, len(cut.tokens)))]
    # A full batch, for the allocator; and far enough for attention to merge one run of keys, and two.
    long = job(max(budget, 3 * tile + 1), Sampling())
    for start in range(0, len(long.tokens), budget):
        yield [Chunk(long, start, min(start + budget, len(long.tokens)))]
