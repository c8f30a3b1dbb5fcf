"""Made-up logits, and what the seed test says of tokens drawn from them."""

import numpy as np
import torch

from verifier.engine.batching.sampling import to_draws, weigh
from verifier.engine.interface import Request
from verifier.task.assessment.bounds import Bounds, Fit
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.sampling import Drawn
from verifier.task.assessment.seed.finding import SeedTest
from verifier_kernels.operations import TWINS

VOCABULARY, PROMPT = 1500, np.arange(11, dtype=np.uint32)
FIT = Fit(weight_digest=bytes(32), top_k=16, false_rejection_rate=0.001, transcripts=50, prompts=20)
BOUNDS = Bounds(fit=FIT, flip_scale=0.09, seeds_replay=True)
# What the engines' own kernels were run on: a seed with both halves and the sign bit set.
RECORDED_SEED, RECORDED_TEMPERATURE, RECORDED_ROWS = -0x123456789ABCDEF1, 0.8, 40


def made_up_logits(rows, seed=0):
    """Some rows are all but decided, and some are open. `RandomState` never changes its stream."""
    random = np.random.RandomState(seed)
    return np.float32(random.standard_exponential((rows, VOCABULARY)) * random.uniform(1.3, 4, (rows, 1)))


def blurred(logits, noise, seed=1):
    """0.06 is another honest engine, 0.25 cheaper weights, and 1 another model."""
    return np.float32(logits + np.random.default_rng(seed).normal(0, noise, logits.shape))


def seed_test(logits, tokens, sampling, seed, bounds=BOUNDS, **options):
    tokens, logits = np.uint32(tokens), torch.from_numpy(logits)
    request = Request(PROMPT, tokens, 16, sampling=sampling)
    columns = weigh(
        TWINS, request, 0, logits, torch.from_numpy(np.int64(tokens)), *TWINS.rank_logits(logits, 16)[:2]
    )
    drawn = Drawn(sampling, None, to_draws(columns.numpy(), sampling), None, bounds)
    return SeedTest(drawn, Claim(PROMPT, tokens, sampling=sampling, seed=seed), VOCABULARY, **options)
