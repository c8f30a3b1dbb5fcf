"""The bets, against a sampler and a noisy Verifier written here in NumPy."""

import math

import numpy as np
import pytest

from verifier.engine.interface import Draws, Sampling, Scores
from verifier.task.assessment.bounds import Bounds, Limit
from verifier.task.assessment.sampling import MAX_PAYOUT, Drawn

VOCABULARY, TOP_K = 200, 16
BOUNDS = Bounds(model=Limit(review=0.06))
SETTINGS = [
    Sampling(1.0),
    Sampling(0.7),
    Sampling(0.2),
    Sampling(0.01),
    Sampling(2.0),
    Sampling(0.7, top_p=0.8),
    Sampling(1.0, top_k=3),
    Sampling(0.6, top_k=20, top_p=0.95),
    Sampling(1.0, presence_penalty=0.5),
    Sampling(0.05, presence_penalty=0.5),
]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def as_bf16(logits):
    return np.round(logits * 8) / 8  # its step between 16 and 32, which makes ties common


def sample(logits, sampling, random):
    ranked = -np.sort(-logits, axis=1)
    kept = logits >= ranked[:, (sampling.top_k or VOCABULARY) - 1, None]
    logprobs = log_softmax(np.where(kept, logits / sampling.temperature, -np.inf))
    order = np.argsort(-logprobs, axis=1)
    mass = np.take_along_axis(np.exp(logprobs), order, axis=1)
    np.put_along_axis(kept, order, mass.cumsum(axis=1) - mass < sampling.top_p, axis=1)
    return np.where(kept, logprobs + random.gumbel(size=logits.shape), -np.inf).argmax(axis=1)


def drawn(sampling, noise, count, seed=0):
    """The Worker's logits are ours plus noise: 0.08 is two honest engines, and 1.5 another model."""
    random, rows = np.random.default_rng(seed), np.arange(count)
    logits = random.exponential(size=(count, VOCABULARY)) * random.uniform(1, 5, (count, 1))
    tokens = sample(as_bf16(logits + random.normal(0, noise, logits.shape)), sampling, random)
    ours = as_bf16(logits)
    raw, tempered, own = log_softmax(ours), log_softmax(ours / sampling.temperature), ours[rows, tokens, None]
    mass, order = np.exp(tempered), np.argsort(-ours, axis=1)
    draws = Draws(
        logprob=np.float32(tempered[rows, tokens]),
        mass_below=np.float32((mass * (ours < own)).sum(axis=1)),
        mass_above=np.float32((mass * (ours > own)).sum(axis=1)),
        count_above=(ours > own).sum(axis=1),
        gap=np.float32(ours.max(axis=1) - own[:, 0]),
        top_k_mass=np.float32(np.take_along_axis(mass, order[:, : sampling.top_k or None], 1).sum(axis=1)),
        mass_before=np.float32((mass * (np.arange(VOCABULARY) < tokens[:, None])).sum(axis=1)),
        top_ids=order[:, :TOP_K],
        top_gap=np.float32(ours.max(axis=1)[:, None] - np.take_along_axis(ours, order[:, :TOP_K], 1)),
    )
    top = np.float32(np.take_along_axis(raw, order[:, :TOP_K], 1))
    scores = Scores(np.float32(raw[rows, tokens]), np.zeros(count), order[:, :TOP_K], top, draws=draws)
    return Drawn(sampling, scores, draws, None, BOUNDS)


@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
def test_honest_noise_earns_nothing_however_long_it_runs(sampling):
    honest = drawn(sampling, 0.08, 12_000)
    assert not honest.excluded().any()
    for payouts in (honest.too_unlikely(), honest.too_likely()):
        factors = np.exp(payouts)
        assert factors.mean() <= 1 + 3 * factors.std() / math.sqrt(len(factors)) + 1e-6
        assert payouts.cumsum().max() < math.log(200)


@pytest.mark.parametrize("sampling", SETTINGS, ids=str)
def test_another_models_tokens_are_caught_and_no_position_pays_much(sampling):
    forged = drawn(sampling, 1.5 * max(1, sampling.temperature), 1500)
    payouts = forged.too_unlikely()
    assert payouts.sum() > 10 or forged.excluded().mean() > 0.05
    assert payouts.max() <= MAX_PAYOUT
