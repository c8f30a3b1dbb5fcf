"""At each position, the emitted token and the listed tokens that it had to beat.

Leaving a rival out can only excuse a token, so our K best are enough, and no row of logits leaves the device.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from verifier.engine.interface import Draws, Ids, Sampling
from verifier.protocol.layouts import Array


class Truncation(NamedTuple):
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True, repr=False, eq=False)
class Contest:
    """Column 0 of the [n, 1 + K] arrays is the emitted token. The others are our K best, after penalties."""

    seed: int  # 64 bits, unsigned
    sampling: Sampling
    vocab_size: int
    noise: float  # how far honest engines disagree on a gap
    positions: Array  # [n]: in the whole sequence, of the token that each draw follows
    ids: Array  # [n, 1 + K]
    gaps: Array  # [n, 1 + K]: nats behind the best logit, before temperature
    mass: Array  # [n, 1 + K]: probability after temperature, before truncation
    mass_before: Array  # [n]: of all ids below the emitted one; NaN where the engine cannot tell
    mass_above: Array  # [n]: of all likelier tokens
    surely_kept: Array  # [n, 1 + K]: by any truncation that allows the whole answer

    @classmethod
    def of(
        cls,
        seed: int,
        sampling: Sampling,
        tokens: Ids,
        draws: Draws,
        start: int,
        vocab_size: int,
        noise: float,
    ) -> Self:
        """`start` is the position of the first of `tokens`."""
        gaps = np.column_stack([draws.gap, draws.top_gap]).astype(float)
        best = draws.logprob + gaps[:, 0] / sampling.temperature
        mass = np.exp((best[:, None] - gaps / sampling.temperature).clip(max=0))
        return cls(
            seed % 2**64,
            sampling,
            vocab_size,
            noise,
            np.arange(start - 1, start - 1 + len(tokens)),
            np.column_stack([tokens, draws.top_ids]).astype(np.int64),
            gaps,
            mass,
            draws.mass_before.astype(float),
            draws.mass_above.astype(float),
            _surely_kept(gaps, mass, noise / 2),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def opening(self, count: int) -> Self:
        arrays: dict[str, Any] = {
            f.name: value[:count]
            for f in fields(self)
            if isinstance(value := getattr(self, f.name), np.ndarray)
        }
        return replace(self, **arrays)

    @property
    def truncation(self) -> Truncation:
        return Truncation(self.sampling.top_k, self.sampling.top_p, self.sampling.min_p)

    @cached_property
    def rivals(self) -> Array:
        return np.asarray(self.ids != self.ids[:, :1])

    @cached_property
    def kept_as_ordered(self) -> Array:
        """Kept beyond doubt under vLLM's rules, also by a Worker that adds a top-k of the Profile's K."""
        top_k, top_p, min_p = self.truncation
        ordered = Truncation(min(top_k or self.vocab_size, self.ids.shape[1] - 1), top_p, min_p)
        return np.asarray(self.kept(ordered, self.sampling.temperature, self.noise / 2) | self.surely_kept)

    def kept(self, truncation: Truncation, temperature: float, handicap: float = 0.0) -> Array:
        """Who survives a truncation at this temperature, each in turn set back by `handicap` nats."""
        top_k, top_p, min_p = truncation
        weights = np.exp(-self.gaps / temperature)
        if temperature == self.sampling.temperature and not 0 < top_k < self.ids.shape[1]:
            shares = self.mass
        else:  # the list stands in for what top-k leaves
            shares = weights / weights[:, 1 : 1 + top_k if top_k else None].sum(axis=1, keepdims=True)
        gaps = self.gaps + handicap
        with np.errstate(divide="ignore"):
            kept = gaps <= -temperature * np.log(min_p)
        if top_k:
            kept &= _sum_ahead(self.gaps, np.ones_like(gaps), handicap) < top_k
        if top_p < 1:
            kept &= _sum_ahead(self.gaps, shares, handicap) < top_p
        return np.asarray(kept)


def _sum_ahead(gaps: Array, amounts: Array, handicap: float) -> Array:
    """For each contender, the sum of `amounts` over the listed ones that lead it once it is set back."""
    rows, listed = np.arange(len(gaps))[:, None], gaps.shape[1] - 1
    # One search for all rows: each is sorted, and lifted above the one before it.
    lifted = gaps.clip(max=1000) + 4000 * rows
    ahead = np.searchsorted(lifted[:, 1:].ravel(), lifted + handicap) - listed * rows
    running = np.column_stack([np.zeros(len(gaps)), amounts[:, 1:].cumsum(axis=1)])
    itself = amounts * (handicap > 0) * (gaps <= gaps[:, -1:])
    return np.asarray(running[rows, ahead] - itself)


def _surely_kept(gaps: Array, mass: Array, doubt: float) -> Array:
    """A server may truncate more than it was asked to, but no deeper than the tokens that it emitted.

    So a rival was kept if it is likelier than the emitted token, or if some token of the answer lay deeper by
    each measure that engines cut by: its gap, its rank, and the mass ahead after and before temperature.
    """
    raw = np.exp(-gaps)
    is_inside = gaps + doubt <= gaps[:, 0].max() - doubt
    for amounts in np.ones_like(gaps), mass, raw / raw[:, 1:].sum(axis=1, keepdims=True):
        is_inside &= _sum_ahead(gaps, amounts, doubt) <= _sum_ahead(gaps, amounts, -doubt)[:, 0].max()
    return np.asarray((is_inside & (gaps + doubt < gaps[:, -1:])) | (gaps + doubt < gaps[:, :1]))
