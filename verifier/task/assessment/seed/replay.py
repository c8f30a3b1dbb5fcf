"""What one sampler's noise says of the emitted tokens."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from verifier.protocol.layouts import Array

STRAYS = np.array([0.03, 0.3])  # the shares of tokens that need not replay, under the two bets that we make


@dataclass(frozen=True, repr=False)
class Replay:
    """Every array is [n]. Distances are in nats before temperature, like a greedy token's gap."""

    is_exact: Array  # our logits and this noise give the emitted token
    chance: Array  # that they would, were the noise unrelated to the tokens
    shortfall: Array  # how far our logits would have to be wrong, under the settings as ordered
    least_shortfall: Array  # the same, under whatever truncation suits the token best
    cost: float = 0.0  # nats of evidence spent on choosing among readings of the noise
    # Of a race alone, among the rivals that were surely kept:
    lead: Array | None = None  # of the winner over the runner-up
    third_place_luck: Array | None = None  # where two rivals win, the chance of noise as kind; else NaN

    def only(self, trusted: Array) -> Self:
        """With the other rows saying nothing either way."""
        if trusted.all():
            return self
        luck = self.third_place_luck
        return replace(
            self,
            is_exact=self.is_exact | ~trusted,
            chance=np.where(trusted, self.chance, 1),
            shortfall=self.shortfall * trusted,
            least_shortfall=self.least_shortfall * trusted,
            third_place_luck=None if luck is None else np.where(trusted, luck, np.nan),
        )

    def following(self, start: int = 0) -> float:
        """The log of an e-value against unrelated noise: by chance it reaches x once in e^x tries at most."""
        odds = self.is_exact[start:, None] / np.maximum(self.chance[start:, None], 1e-3)
        bets = np.log(STRAYS + (1 - STRAYS) * odds).sum(axis=0)
        return float(np.logaddexp.reduce(bets)) - math.log(len(STRAYS)) - self.cost

    def losers_following(self) -> float:
        """The same for tokens that lost to two rivals. A forger's were still lucky; a draft's were not."""
        if self.third_place_luck is None:
            return 0.0
        luck = self.third_place_luck[~np.isnan(self.third_place_luck)].clip(min=1e-6)
        return float(np.log(0.5 / np.sqrt(luck)).sum())
