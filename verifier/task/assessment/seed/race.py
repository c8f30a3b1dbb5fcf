"""Samplers that give every token noise of its own, and emit the best logit plus noise.

Each function gives a number in [0, 1] for every contender. Higher is luckier, and NaN is unknown.
"""

from functools import lru_cache

import numpy as np

from verifier.protocol.layouts import Array
from verifier.task.assessment.seed.bits import LOW, murmur, philox, twister
from verifier.task.assessment.seed.contest import Contest
from verifier.task.assessment.seed.replay import Replay

FEWEST_CUDA_THREADS = 80 * 1536  # an A10G's. Higher ids draw noise that depends on the GPU's size


def torch_cpu(contest: Contest) -> Array:
    """`exponential_` on a CPU generator: two words for each token of the vocabulary, in order."""
    wanted = contest.ids + contest.vocab_size * np.arange(len(contest))[:, None]
    places, inverse = np.unique(wanted, return_inverse=True)
    draw, words = twister(contest.seed).random_raw, np.empty((len(places), 2), np.uint64)
    for index, passed_over in enumerate((np.diff(places, prepend=-1) - 1).tolist()):
        draw(2 * passed_over, output=False)
        words[index] = draw(2)
    high, low = words.T[:, inverse.reshape(wanted.shape)]
    return np.asarray(1 - ((high << 32 | low) & (2**53 - 1)) / 2**53)


def torch_cuda(contest: Contest) -> Array:
    """`exponential_` on a CUDA generator: a Philox stream for each id, and a step of it for each position."""
    word, _ = philox(contest.seed, np.arange(len(contest))[:, None], contest.ids)
    return np.where(contest.ids < FEWEST_CUDA_THREADS, (word + 0.5) / 2**32, np.nan)


@lru_cache(maxsize=4)  # three samplers share them
def _triton_words(contest: Contest) -> tuple[Array, Array]:
    return philox(philox(contest.seed, contest.positions[:, None])[0], contest.ids)


def vllm_philox(contest: Contest) -> Array:
    """Triton's `rand` folds a signed word onto its positive half."""
    word, _ = _triton_words(contest)
    return np.asarray(np.minimum(word, LOW - word) / 2**31)


def vllm_philox_64(contest: Contest) -> Array:
    low, high = _triton_words(contest)
    return np.asarray((high + low / 2**32) / 2**32)


def vllm_philox_flipped(contest: Contest) -> Array:
    return 1 - vllm_philox(contest)


def sglang_murmur(contest: Contest, columns: Array | None = None) -> Array:
    columns = contest.ids if columns is None else columns
    return (murmur(contest.seed & LOW, contest.seed >> 32, contest.positions[:, None], columns) + 0.5) / 2**32


def vllm_murmur(contest: Contest) -> Array:
    return 1 - sglang_murmur(contest)


def sglang_primes(contest: Contest, columns: Array | None = None) -> Array:
    columns = contest.ids if columns is None else columns
    step = (contest.seed * 19349663 % 2**24) ^ (contest.positions[:, None] * 73856093 % 2**24)
    return np.asarray(((step * 8589934591) ^ (columns * 479001599)) % 2**24 / 2**24)


def race(contest: Contest, luck: Array) -> Replay:
    luck = luck.clip(1e-12, 1 - 1e-12)
    scores = -contest.gaps - contest.sampling.temperature * np.log(-np.log(luck))
    # Where the emitted token's own noise is unknown, it runs alone.
    known = contest.rivals & ~np.isnan(luck) & ~np.isnan(luck[:, :1])
    ordered, sure = known & contest.kept_as_ordered, known & contest.surely_kept
    ahead = np.nan_to_num(scores - scores[:, :1])
    shortfall = np.where(ordered, ahead, 0).max(axis=1)
    second, first = np.sort(np.where(sure, ahead, -np.inf), axis=1)[:, -2:].T
    own = contest.mass[:, 0] + 1e-300
    return Replay(
        is_exact=shortfall <= 0,
        chance=own / (own + (contest.mass * ordered).sum(axis=1)),
        shortfall=shortfall,
        least_shortfall=first.clip(min=0),
        lead=np.where(first > 0, first - second.clip(min=0), -first),
        third_place_luck=np.where(second > 0, 1 - luck[:, 0], np.nan),
    )


def race_by_rank(contest: Contest, luck: Array) -> Replay:
    """`luck` is [n, K], by rank. Noise may give a token any rank whose logit is near its own."""
    listed, kept, sure = contest.gaps[:, 1:], contest.kept_as_ordered[:, 1:], contest.surely_kept[:, 1:]
    apart = np.abs(listed - contest.gaps[:, :1])
    scores = -listed - contest.sampling.temperature * np.log(-np.log(luck.clip(1e-12, 1 - 1e-12)))
    may_be_unlisted = contest.gaps[:, 0] + contest.noise >= listed[:, -1]

    def shortfall(rivals: Array) -> Array:
        behind = np.where(rivals, scores, -np.inf).max(axis=1, keepdims=True) - scores
        return np.where(may_be_unlisted, 0, np.maximum(apart, behind).min(axis=1))

    is_own = apart == 0  # among ties any rank will do
    field, mass = kept | is_own, contest.mass[:, 1:] + 1e-300
    winner = np.where(field, scores, -np.inf).argmax(axis=1)
    is_exact = is_own[np.arange(len(winner)), winner] | may_be_unlisted
    chance = (mass * is_own).sum(axis=1) / (mass * field).sum(axis=1).clip(min=1e-300)
    return Replay(is_exact, np.where(may_be_unlisted, 1, chance), shortfall(kept), shortfall(sure))
