"""Which tokens go into the next batch: earliest deadline first, within a budget."""

from collections.abc import Iterable

from verifier.engine.batching.job import Chunk, Job
from verifier.engine.batching.prefix import PrefixCache
from verifier_kernels.twins import BLOCK

MOST_CHUNKS = 64  # each can carry 150 MB of recurrent state


def plan(jobs: Iterable[Job], budget: int, cache: PrefixCache) -> list[Chunk]:
    """Fill one batch from jobs in order of urgency. A job that does not fit is cut at a multiple of 64."""
    chunks: list[Chunk] = []
    room = budget
    for job in jobs:
        start = job.done or cache.resume_point(job)
        if not job.done and any(cache.will_serve(job, start, chunk) for chunk in chunks):
            continue
        stop = len(job.tokens)
        if stop - start > room:
            if room < max(BLOCK, budget // 4):  # full enough, and a cut has a cost
                break
            stop = start + room // BLOCK * BLOCK
        cut = cache.next_cut(job, start, stop)
        chunks.append(Chunk(job, start, cut or stop, cut is not None))
        room -= chunks[-1].stop - start
        if len(chunks) == MOST_CHUNKS:
            break
    return chunks
