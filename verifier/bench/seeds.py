"""What replaying a seed costs, on answers that were really sampled from logits shaped like a chat's."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from statistics import median

import numpy as np
import torch
from torch import Tensor

from verifier.bench.workloads import Sequence
from verifier.engine.batching.head import join, reduce_chunks, to_scores
from verifier.engine.batching.job import Chunk, new_job
from verifier.engine.interface import Request, Sampling
from verifier.task.assessment.bounds import Bounds
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.sampling import Drawn
from verifier.task.assessment.seed.bits import murmur
from verifier.task.assessment.seed.finding import SeedTest
from verifier_kernels.operations import TWINS

SAMPLING = Sampling(temperature=0.7)
# How fast a row's logits fall with the log of the rank. These give about the entropy of SmolLM2's answers.
FLATTEST, STEEPEST = 1.05, 6.0


@dataclass
class Replayed:
    ms: float  # for one Task of chat, on one core
    share: float  # of chat's time
    sampler: str | None  # that the replay found, for most of the Tasks


def _unknown_noise(seed: int, positions: range, vocab_size: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).exponential(size=(len(positions), vocab_size)))


def _hashed_noise(seed: int, positions: range, vocab_size: int) -> Tensor:
    """SGLang's, which the search reaches only after vLLM's."""
    words = np.stack([murmur(seed, 0, position, np.arange(vocab_size)) for position in positions])
    return torch.from_numpy(-np.log((words + 0.5) / 2**32))


def _torch_noise(seed: int, positions: range, vocab_size: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.stack([torch.empty(vocab_size).exponential_(generator=generator) for _ in positions])


# The token with the least noise for its probability is emitted.
NOISES: dict[str, Callable[[int, range, int], Tensor]] = {
    "unknown": _unknown_noise,
    "hashed": _hashed_noise,
    "torch-cpu": _torch_noise,
}


def chat_logits(rows: int, vocab_size: int, seed: int) -> Tensor:
    """Zipf's law, from rows that are all but forced to rows with many good tokens."""
    random = np.random.default_rng(seed)
    falls = np.log1p(random.permutation(vocab_size), dtype=np.float32)
    slopes = np.exp(random.uniform(np.log(FLATTEST), np.log(STEEPEST), rows))
    logits = [20 - float(slope) * np.roll(falls, random.integers(vocab_size)) for slope in slopes]
    return torch.from_numpy(np.stack(logits)).bfloat16()


def replay_costs(
    tasks: list[Sequence], task_seconds: float, vocab_size: int, top_k: int, bounds: Bounds
) -> dict[str, Replayed]:
    """Of the Tasks, only the prompts and the outputs' lengths are used."""
    costs = {}
    for name, noise in NOISES.items():
        times, found = [], []
        for seed, (prompt, output) in enumerate(tasks, 1):
            logits = chat_logits(len(output), vocab_size, seed)
            positions = range(len(prompt) - 1, len(prompt) - 1 + len(output))
            race = logits.float() / SAMPLING.temperature - noise(seed, positions, vocab_size).log()
            request = Request(prompt, race.argmax(1).numpy().astype(np.uint32), top_k, sampling=SAMPLING)
            test = _seed_test(request, logits, seed, bounds)
            start = time.thread_time()
            test.finding(), test.exactness()
            times.append(time.thread_time() - start)
            found.append(test.best.sampler.name if test.best else None)
        costs[name] = Replayed(1e3 * median(times), median(times) / task_seconds, max(found, key=found.count))
    return costs


@torch.inference_mode()
def _seed_test(request: Request, logits: Tensor, seed: int, bounds: Bounds) -> SeedTest:
    job = new_job(request, Future(), 0)
    [parts] = reduce_chunks(TWINS, [Chunk(job, 0, len(job.tokens))], logits, lambda x: x, len(logits))
    scores = join([to_scores(part, request) for part in parts])
    assert scores.draws
    claim = Claim(request.prompt, request.output, sampling=SAMPLING, seed=seed)
    return SeedTest(Drawn(SAMPLING, scores, scores.draws, None, bounds), claim, logits.shape[1])
