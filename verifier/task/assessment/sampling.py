"""Were the tokens drawn from this model under the Task's settings?

A sampled Task is tested by betting. Each position pays a factor whose expectation is at most 1 if
the token was drawn honestly, so their product is an e-value, and so is the product over Tasks.
"""

import math
from dataclasses import dataclass

import numpy as np

from verifier.engine.interface import GREEDY_BELOW, Draws, Sampling, Scores
from verifier.protocol.layouts import Array
from verifier.protocol.values import SCALE, Values
from verifier.task.assessment.bounds import REJECTING_TESTS, Bounds
from verifier.task.assessment.claim import Leeway
from verifier.task.assessment.record import Finding, Status, graded, worst

FLATTENING = 0.15  # the bet: to this model, another model's tokens look drawn from p ** 0.85
MAX_PAYOUT = 2.0  # nats, at one position
REVIEW_EVIDENCE, VARIETY_EVIDENCE = math.log(5), math.log(50)
NEVER_DRAWN = 1e-7  # a tail this thin counts as excluded under any settings
# Bets on a quantile that is uniform under honest sampling: each stake pays if it falls below its edge.
EDGES, TAIL_STAKES = np.array([0.3, 0.1, 0.03, 0.01]), np.array([0.04, 0.03, 0.02, 0.02])
HEAD_EDGES, HEAD_STAKES = np.array([0.9, 0.7, 0.5]), np.array([0.3, 0.15, 0.05])


def is_frozen(sampling: Sampling) -> bool:
    """The engine then describes the draws at temperature 1."""
    return sampling.temperature < GREEDY_BELOW


def is_greedy(sampling: Sampling) -> bool:
    return is_frozen(sampling) or sampling.top_k == 1


def _bet_on_quantile(low: Array, width: Array, edges: Array, stakes: Array) -> Array:
    """The log payout, averaged over the span of quantiles that the token and its ties cover."""
    share_below = ((edges - low[:, None]) / np.maximum(width, 1e-300)[:, None]).clip(0, 1)
    payout: Array = np.log(1 - stakes.sum() + share_below @ (stakes / edges))
    return payout


@dataclass(frozen=True, repr=False)
class Drawn:
    """The scored tokens under their settings. `claimed` has the same rows, from output position `first`."""

    sampling: Sampling
    scores: Scores
    draws: Draws
    claimed: Values | None
    bounds: Bounds
    first: int = 0
    leeway: Leeway | None = None
    defaults: tuple[Sampling, ...] = ()  # the settings, with truncations that the sampler may add unasked
    doubtful: Array | None = None  # rows that never count against the provider

    def _trusted(self, series: Array) -> Array:
        """Flags, gaps or log payouts, with nothing against the provider in a doubtful row."""
        if self.doubtful is None:
            return series
        return np.where(self.doubtful, np.minimum(series, series.dtype.type(0)), series)

    @property
    def gaps(self) -> Array:
        return self._trusted(self.draws.gap)

    @property
    def _may_cut_first(self) -> bool:
        """llama.cpp truncates before it applies the temperature, which below 1 keeps more tokens."""
        return self.leeway is not None and self.sampling.temperature < 1

    @property
    def _drift(self) -> float:
        """In nats after temperature. Noise has no sign, so it moves an expectation by its square."""
        return (1.5 * self.bounds.model.review / self.sampling.temperature) ** 2

    @property
    def _kept_mass(self) -> Array:
        """The least that top-k, and then top-p over what that leaves, can keep after temperature."""
        return np.multiply(
            self.draws.top_k_mass, 1 if self._may_cut_first else self.sampling.top_p, dtype=float
        )

    def _listed_mass(self, truncation: Sampling, temperature: float) -> Array:
        """The least that a truncation keeps, from our list alone. It is applied at `temperature`."""
        draws, own, width = self.draws, self.sampling.temperature, self.draws.top_gap.shape[1]
        gaps = draws.top_gap.astype(float)
        weights = np.exp(-gaps / temperature) * (np.arange(width) < (truncation.top_k or width))
        is_kept = (weights >= max(truncation.min_p, 1e-300)) & (
            weights.cumsum(axis=1) - weights < truncation.top_p * weights.sum(axis=1, keepdims=True)
        )
        listed: Array = (np.exp((draws.logprob + draws.gap / own)[:, None] - gaps / own) * is_kept).sum(
            axis=1
        )
        return listed

    def _least_kept(self) -> Array:
        """The least mass that the sampler draws from, under any defaults and order that it may have."""
        sampling = self.sampling
        kept = np.multiply(self.draws.top_k_mass, sampling.top_p, dtype=float)
        for truncation in (sampling, *self.defaults):
            if truncation.min_p or (truncation.top_k, truncation.top_p) != (sampling.top_k, sampling.top_p):
                kept = np.minimum(kept, self._listed_mass(truncation, sampling.temperature))
            if self.leeway and sampling.temperature > 1 and (truncation.min_p or truncation.top_p < 1):
                kept = np.minimum(kept, self._listed_mass(truncation, 1.0))
        return kept

    def _widest_gap(self) -> Array:
        """[n, 1]. Past this, min-p or a top-p before temperature rules a token out, whatever the noise."""
        sampling, noise = self.sampling, self.bounds.logit_gap
        scale = 1.0 if self._may_cut_first else sampling.temperature
        widest = noise - scale * math.log(sampling.min_p) if sampling.min_p else math.inf
        if not self._may_cut_first or sampling.top_p == 1 or sampling.moves_logits:
            return np.full((len(self.draws.gap), 1), widest)
        top = self.scores.top_logprob.astype(float)
        mass, gaps = np.exp(top), top[:, :1] - top
        lifted = (1 - mass.cumsum(axis=1) + 5 * mass) * math.exp(noise)  # as in `_is_cut`
        kept = sampling.top_p * (
            mass[:, : sampling.top_k].sum(axis=1, keepdims=True) if sampling.top_k else 1
        )
        is_cut = (lifted < 1 - np.where(sampling.top_k > top.shape[1], sampling.top_p, kept)) & (gaps > noise)
        least: Array = np.minimum(np.where(is_cut, gaps - 1e-4, np.inf).min(axis=1, keepdims=True), widest)
        return least

    def _tail(self) -> Array:
        """The mass of the emitted token and all that are no likelier. float32 loses a thin 1 - above."""
        from_above = 1 - self.draws.mass_above.astype(float)
        from_below = self.draws.mass_below + np.exp(self.draws.logprob.astype(float))
        return np.asarray(np.where(from_above > 1e-4, np.maximum(from_above, from_below), from_below))

    def _is_cut(self, tail: Array, logprob: Array, gap: Array, cut_mass: Array) -> Array:
        """Outside the kept set even if noise favoured the token, and lifted it over four near ties."""
        lift = self.bounds.logit_gap / self.sampling.temperature
        lifted = np.logaddexp(np.log(np.maximum(tail, 1e-300)), logprob + math.log(4)) + lift
        lifted = np.where(tail > 1e-300, lifted, logprob + lift + 20)  # 20 nats outweigh any vocabulary
        is_cut: Array = (lifted < np.log(np.maximum(cut_mass, NEVER_DRAWN))) & (gap > self.bounds.logit_gap)
        return is_cut

    def _is_below_top_k(self, raw_logprob: Array) -> Array:
        """For [n, W] raw logprobs, where our list reaches the k-th token and no penalty reorders it."""
        top, top_k = self.scores.top_logprob, self.sampling.top_k
        if self.sampling.moves_logits or not 0 < top_k <= top.shape[1]:
            return np.zeros(raw_logprob.shape, bool)
        is_below: Array = top[:, top_k - 1, None] - raw_logprob > self.bounds.logit_gap
        return is_below

    def excluded(self) -> Array:
        draws = self.draws
        if is_greedy(self.sampling):
            return self.gaps > self.bounds.logit_gap
        is_cut = self._is_cut(self._tail(), draws.logprob, draws.gap, 1 - self._kept_mass)
        is_past = self._is_below_top_k(self.scores.logprob[:, None]) | (
            draws.gap[:, None] > self._widest_gap()
        )
        return self._trusted(is_cut | is_past[:, 0])

    def disowned(self) -> Array:
        """Where the Worker's own list says that the settings exclude its token. No noise excuses that."""
        claimed, allowed = self.claimed, 1 if is_greedy(self.sampling) else self.sampling.top_k
        if claimed is None or self.sampling.moves_logits or not allowed:
            return np.zeros(len(self.draws.gap), bool)
        better = claimed.top_logprob_fp / SCALE > claimed.logprob_fp[:, None] / SCALE + 1e-4
        return self._trusted(claimed.finite & (better.sum(axis=1) >= allowed))

    def too_unlikely(self) -> Array:
        """Log payouts of a likelihood ratio against a flatter distribution. Our list's tail is one token."""
        draws, top = self.draws, self.scores.top_logprob.astype(float)
        if self.sampling.moves_logits:  # our list is then not the sampler's, but the quantile is known
            low, tail, lift = draws.mass_below.astype(float), self._tail(), math.exp(min(self._drift, 50))
            low, tail = (mass * lift / (1 - mass.clip(max=1) + mass * lift) for mass in (low, tail))
            payouts = _bet_on_quantile(low, tail - low, EDGES, TAIL_STAKES)
            is_far = draws.gap > self.bounds.logit_gap
            return self._trusted(np.where(is_far, payouts, payouts.clip(max=MAX_PAYOUT / 4)))
        temperature, gaps = self.sampling.temperature, top[:, :1] - top
        logprobs = (draws.logprob + draws.gap / temperature)[:, None] - gaps / temperature
        mass = np.exp(logprobs)
        tails = 1 - mass.cumsum(axis=1) + mass
        mass[:, -1] = tails[:, -1].clip(min=0)
        mass[self._is_cut(tails, logprobs, gaps, 1 - self._kept_mass[:, None])] = 0
        mass[self._is_below_top_k(top) | (gaps > self._widest_gap())] = 0
        payouts = np.exp((FLATTENING * gaps / temperature).clip(max=MAX_PAYOUT))
        fair_price = (mass * payouts).sum(axis=1) / mass.sum(axis=1)
        emitted = (np.minimum(draws.gap, gaps[:, -1]) / temperature - self._drift).clip(min=0)
        return self._trusted((FLATTENING * emitted).clip(max=MAX_PAYOUT) - np.log(fair_price))

    def too_likely(self) -> Array:
        """Log payouts of a bet that the Worker ran colder than ordered, or cut off more of the tail."""
        if self.leeway and not self.leeway.states_temperature:
            return np.zeros(len(self.draws.gap))
        kept, above = self._least_kept(), self.draws.mass_above.astype(float)
        width = self._tail() - self.draws.mass_below
        return self._trusted(_bet_on_quantile(above / kept, width / kept, HEAD_EDGES, HEAD_STAKES))


def _excluded_finding(drawn: Drawn, *, may_reject: bool) -> Finding:
    wrong = np.flatnonzero(drawn.excluded() | drawn.disowned())
    return graded(
        "excluded",
        len(wrong),
        0,
        2 + len(drawn.draws.gap) // 100 if may_reject else None,
        wrong[worst(drawn.draws.gap[wrong])] + drawn.first,
        passes="the settings allow every token",
        otherwise="some tokens could not have been chosen under the settings",
    )


def sampling_findings(drawn: Drawn, *, may_reject: bool) -> list[Finding]:
    excluded, gaps, fit = _excluded_finding(drawn, may_reject=may_reject), drawn.gaps, drawn.bounds.fit
    if is_greedy(drawn.sampling):
        greedy = graded(
            "sampling",
            float(gaps.max()),
            drawn.bounds.logit_gap,
            None,
            worst(gaps) + drawn.first,
            passes="every token is the model's best, or within noise of it",
            otherwise="a token falls short of the model's best by more than noise",
        )
        return [
            greedy,
            excluded,
            Finding(id="variety", status=Status.PASS, message="greedy decoding has none"),
        ]
    unlikely, likely = drawn.too_unlikely(), drawn.too_likely()
    sampled = graded(
        "sampling",
        float(unlikely.sum()),
        REVIEW_EVIDENCE,
        math.log(REJECTING_TESTS / fit.false_rejection_rate) if fit and may_reject else None,
        worst(unlikely) + drawn.first,
        passes="the tokens are as likely as draws from this model would be",
        otherwise="the tokens are less likely than draws from this model would be",
    )
    variety = graded(
        "variety",
        float(likely.sum()),
        VARIETY_EVIDENCE,
        None,
        worst(likely) + drawn.first,
        passes="the tokens vary as the temperature implies",
        otherwise="the tokens keep to the likeliest more than the settings imply",
    )
    return [sampled, excluded, variety]
