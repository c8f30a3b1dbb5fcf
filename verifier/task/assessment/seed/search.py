"""Which sampler, if any, drew the tokens."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from verifier.protocol.layouts import Array
from verifier.task.assessment.seed.contest import Contest
from verifier.task.assessment.seed.replay import Replay
from verifier.task.assessment.seed.samplers import SAMPLERS, Sampler, Strays

FOLLOWS = math.log(len(SAMPLERS) / 0.01)  # unrelated tokens reach this under some sampler once in 100 tries
LOOKS = np.array([8.0, 20.0, 60.0])  # nats of surprise in the openings on which a sampler may be given up
HOPELESS = -3.0  # three misses with nothing to offset them, which even a forger seldom begins with
TOKENS_FOR_A_STRAY = 1000  # the noise bound is a quantile, so a long honest answer passes it now and then


@dataclass(frozen=True, repr=False)
class Trial:
    sampler: Sampler
    replay: Replay
    noise: float

    @cached_property
    def following(self) -> float:
        return self.replay.following()

    @cached_property
    def ruled_out(self) -> Array:
        """The positions that no truncation excuses."""
        return np.flatnonzero(self.replay.least_shortfall > self.noise)

    @property
    def follows(self) -> bool:
        return self.following >= FOLLOWS

    @property
    def allowance(self) -> int:
        return len(self.replay.chance) // TOKENS_FOR_A_STRAY

    @property
    def explains(self) -> bool:
        """A truncation that was not ordered is believed only of tokens that follow the noise."""
        strays = len(self.ruled_out) if self.follows else (self.replay.shortfall > self.noise).sum()
        return bool(strays <= self.allowance)

    @property
    def is_hopeless(self) -> bool:
        return self.following < HOPELESS and len(self.ruled_out) > 0

    def following_past_strays(self) -> float:
        """Evidence that the ruled-out tokens are not a sampler's honest way of leaving its noise."""
        if self.sampler.strays == Strays.UNKNOWN or not len(self.ruled_out):
            return -math.inf
        afterwards = self.replay.following(self.ruled_out[0] + 1)
        if self.sampler.strays == Strays.FOR_GOOD:
            return afterwards
        return min(afterwards, self.replay.losers_following())


def search(contest: Contest, trusted: Array) -> list[Trial]:
    """The samplers that were worth trying on the whole answer, the best first."""
    surprise = (-np.log(contest.mass[:, 0].clip(min=0.05))).cumsum()
    counts = np.searchsorted(surprise, LOOKS) + 1
    openings = [contest.opening(count) for count in counts if 2 * count <= len(contest)]
    trials = []
    for sampler in SAMPLERS:
        for part in (*openings, contest):
            trial = Trial(sampler, sampler.replay(part).only(trusted[: len(part)]), contest.noise)
            if part is not contest and trial.is_hopeless:
                break
        else:
            trials.append(trial)
            if trial.explains and (trial.follows or surprise[-1] < FOLLOWS):
                break
    return sorted(trials, key=lambda trial: (trial.explains, trial.following), reverse=True)
