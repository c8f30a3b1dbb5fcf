"""llama.cpp's sampler: one number for each token, and a walk along the running sum of probabilities."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from verifier.protocol.layouts import Array
from verifier.task.assessment.seed.bits import twister
from verifier.task.assessment.seed.contest import Contest, Truncation
from verifier.task.assessment.seed.replay import STRAYS, Replay

SERVER_DEFAULTS = Truncation(top_k=40, top_p=0.95, min_p=0.05)
PATHS = 8  # readings of the stream that are followed at once
_Path = tuple[float, float, Any]  # its log weight, its cost, and its steps as nested pairs


def walk(contest: Contest, *, with_defaults: bool, skips: bool) -> Replay:
    """With `skips`, a position that has one candidate left draws nothing, as in some builds."""
    cut = contest.truncation
    if with_defaults:
        cut = Truncation(
            cut.top_k or SERVER_DEFAULTS.top_k,
            cut.top_p if cut.top_p < 1 else SERVER_DEFAULTS.top_p,
            cut.min_p or SERVER_DEFAULTS.min_p,
        )
    (low, high), as_ordered, widest, draws = _spans(contest, cut)
    words = twister(contest.seed).random_raw(2 * len(contest)).reshape(-1, 2)
    numbers, cost = (words[:, 0] + words[:, 1] * 2.0**32) / 2**64, 0.0
    if skips:
        places, cost = _likeliest_path(numbers, low, high, draws)
        numbers = np.where(places < 0, np.nan, numbers[places])

    def shortfall(span: Array) -> Array:
        """Logits that are wrong by x move the log-odds of any running sum by x / T at most."""
        below, above = _log_odds(span) - _log_odds(numbers)
        return np.asarray(contest.sampling.temperature * np.fmax(np.maximum(below, -above), 0))

    return Replay(
        is_exact=~((numbers < low) | (numbers > high)),
        chance=np.where(np.isnan(numbers), 1, high - low),
        shortfall=shortfall(as_ordered),
        least_shortfall=shortfall(widest),
        cost=cost,
    )


@lru_cache(maxsize=8)  # builds that skip and builds that do not share them
def _spans(contest: Contest, cut: Truncation) -> tuple[Array, Array, Array, Array]:
    """The token's span by our logits, within noise, and under any truncation; and the chance of a draw."""
    # llama.cpp truncates before temperature, and only top-k and top-p sort the tokens.
    sure, likely, possible = (contest.kept(cut, 1.0, side * contest.noise / 2) for side in (1, 0, -1))
    is_sorted = bool(cut.top_k) or cut.top_p < 1
    have_two = sum(kept[:, 1:].sum(axis=1) > 1 for kept in (sure, likely, possible))
    return (
        _span(contest, is_sorted, likely, likely, 0.0),
        _span(contest, is_sorted, sure, possible, contest.noise),
        _span(contest, is_sorted, contest.surely_kept, np.ones_like(sure), contest.noise),
        np.array([0, 0.25, 0.75, 1])[have_two],
    )


def _log_odds(share: Array) -> Array:
    share = share.clip(1e-6, 1 - 1e-6)  # float32 sums say nothing finer
    return np.asarray(np.log(share / (1 - share)))


def _span(contest: Contest, is_sorted: bool, sure: Array, possible: Array, doubt: float) -> Array:
    """[2, n]: the widest span of the running sum that the emitted token can have."""
    own, mass, behind = contest.mass[:, 0], contest.mass * contest.rivals, contest.gaps - contest.gaps[:, :1]
    if is_sorted:
        is_before, is_after, all_before = behind < -doubt, behind > doubt, contest.mass_above
        listed_before = (mass * (behind < 0)).sum(axis=1)
    else:
        is_before, all_before = contest.ids < contest.ids[:, :1], contest.mass_before
        is_after, listed_before = ~is_before, (mass * is_before).sum(axis=1)
    unlisted = (1 - own - mass.sum(axis=1)).clip(min=0)
    is_unknown = np.isnan(all_before)
    unlisted_before = np.where(is_unknown, unlisted / 2, (all_before - listed_before).clip(0, unlisted))
    # Unlisted tokens are kept if the last listed one is. Near a sorted list's end, they may lie either side.
    tails = unlisted_before, unlisted - unlisted_before
    is_among_them = (doubt > 0) & (is_unknown | (is_sorted & (behind[:, -1] <= doubt)))

    def least(side: Array, tail: Array) -> Array:
        return np.asarray((mass * (sure & side)).sum(axis=1) + tail * (sure[:, -1] & ~is_among_them))

    def most(other_side: Array, tail: Array) -> Array:
        tail = np.where(is_among_them, unlisted, tail)
        return np.asarray((mass * (possible & ~other_side)).sum(axis=1) + tail * possible[:, -1])

    before, after = least(is_before, tails[0]), least(is_after, tails[1])
    low = before / (before + own + most(is_before, tails[1]) + 1e-300)
    return np.stack([low, 1 - after / (after + own + most(is_after, tails[0]) + 1e-300)])


def _likeliest_path(numbers: Array, low: Array, high: Array, draws: Array) -> tuple[Array, float]:
    """Which number each position drew, or -1, and the nats that this choice costs."""
    paths: dict[int, _Path] = {0: (0.0, 0.0, None)}  # by the numbers used so far
    stream, stray = numbers.tolist(), float(STRAYS[-1])
    for start, stop, chance in zip(low.tolist(), high.tolist(), draws.tolist(), strict=True):
        longer: dict[int, _Path] = {}
        for used, (weight, cost, steps) in paths.items():
            odds = stray + (1 - stray) * (start <= stream[used] <= stop) / max(stop - start, 1e-3)
            for place, prior, payout in (used, chance, odds), (-1, 1 - chance, 1.0):
                if prior:
                    path = weight + math.log(prior * payout), cost - math.log(prior), (steps, place)
                    key = used + (place >= 0)
                    if key not in longer or path[0] > longer[key][0]:
                        longer[key] = path
        paths = dict(sorted(longer.items(), key=lambda item: -item[1][0])[:PATHS])
    _, cost, chain = next(iter(paths.values()))
    places = []
    while chain:
        chain, place = chain
        places.append(place)
    return np.array(places[::-1]), cost
