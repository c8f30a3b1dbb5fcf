"""The finding `seed`, and a Task's share of a Worker's record of exact replays."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from verifier.protocol.layouts import Array
from verifier.task.assessment.bounds import REJECTING_TESTS
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.record import Finding, Status
from verifier.task.assessment.sampling import Drawn, is_greedy
from verifier.task.assessment.seed.contest import Contest
from verifier.task.assessment.seed.exactness import Exactness, flip_evidence
from verifier.task.assessment.seed.samplers import SAMPLERS, Strays
from verifier.task.assessment.seed.search import FOLLOWS, Trial, search

MARKED_POSITIONS = 64
ANY_SEED = -1  # what llama.cpp and vLLM take for none


@dataclass(frozen=True, repr=False)
class SeedTest:
    drawn: Drawn
    claim: Claim
    vocab_size: int
    doubtful: Array | None = None  # rows that never count against the provider
    is_sure: bool = True  # of the tokens, and of every setting that moves the logits: no guess and no grammar

    @property
    def is_seeded(self) -> bool:
        return self.claim.seed not in (None, ANY_SEED) and not is_greedy(self.drawn.sampling)

    @cached_property
    def _trusted(self) -> Array:
        return np.ones(len(self.drawn.draws.gap), bool) if self.doubtful is None else ~self.doubtful

    @cached_property
    def best(self) -> Trial | None:
        """The sampler that explains the tokens, or failing that, one that they follow beyond chance."""
        drawn, claim = self.drawn, self.claim
        if claim.seed is None or not self.is_seeded:
            return None
        tokens, start = claim.generated[drawn.first :], len(claim.prompt) + drawn.first
        noise = drawn.bounds.logit_gap
        contest = Contest.of(claim.seed, drawn.sampling, tokens, drawn.draws, start, self.vocab_size, noise)
        return next(
            (trial for trial in search(contest, self._trusted) if trial.explains or trial.follows), None
        )

    def finding(self) -> Finding:
        bounds, best = self.drawn.bounds, self.best

        def plain(status: Status, message: str) -> Finding:
            return Finding(id="seed", status=status, message=message)

        if is_greedy(self.drawn.sampling):
            return plain(Status.PASS, "greedy decoding draws nothing")
        if not self.is_seeded:
            return plain(Status.UNCHECKED, "no seed was given")
        if not (self.is_sure or (best and best.explains)):
            return plain(Status.UNCHECKED, "the seed cannot be replayed through a grammar or a guess")
        if best:
            return self._judged(best)
        if bounds.seeds_replay:
            return plain(
                Status.REVIEW, "no known sampler gives these tokens from the seed, as honest ones did"
            )
        return plain(Status.UNCHECKED, "no known sampler gives these tokens from the seed")

    def _judged(self, trial: Trial) -> Finding:
        fit, replay, name = self.drawn.bounds.fit, trial.replay, trial.sampler.name
        most = 2 + len(replay.chance) // 100 if fit and self._knows_penalties(trial) else None
        status, message = Status.REVIEW, f"the tokens follow {name}, but our logits rule some of them out"
        if trial.explains:
            status = Status.PASS
            message = f"the tokens replay under {name}" if trial.follows else "the seed can give these tokens"
        elif fit and most and len(trial.ruled_out) > most:
            if trial.following_past_strays() >= math.log(
                len(SAMPLERS) * REJECTING_TESTS / fit.false_rejection_rate
            ):
                status = Status.FAIL
            else:
                most, message = (
                    None,
                    f"{message}; an honest engine may have left its noise, as speculation does",
                )
        missed = np.flatnonzero(~replay.is_exact) if trial.follows else trial.ruled_out
        marked = missed[np.argsort(-replay.shortfall[missed], kind="stable")[:MARKED_POSITIONS]]
        return Finding(
            id="seed",
            status=status,
            message=message,
            statistic=len(trial.ruled_out),
            bound=trial.allowance,
            reject_bound=most,
            worst_positions=tuple((marked + self.drawn.first).tolist()),
        )

    def _knows_penalties(self, trial: Trial) -> bool:
        return trial.sampler.has_vllm_penalties or not self.drawn.sampling.has_penalties

    def exactness(self) -> Exactness | None:
        """None unless each token's race is known, from first to last."""
        draws, trial, scale = self.drawn.draws, self.best, self.drawn.bounds.flip_scale
        if not self.is_sure or draws.top_gap.shape[1] < 2:
            return None
        if is_greedy(self.drawn.sampling):
            lead, is_flipped, is_conclusive = draws.top_gap[:, 1].astype(float), draws.gap > 0, True
        elif trial and trial.follows and trial.replay.lead is not None and self._knows_penalties(trial):
            lead, is_flipped = trial.replay.lead, trial.replay.least_shortfall > 0
            is_in_step = not len(trial.ruled_out) or trial.following_past_strays() >= FOLLOWS
            is_conclusive = trial.sampler.strays == Strays.FOR_GOOD and is_in_step
        else:
            return None
        lead, is_flipped = lead[self._trusted], is_flipped[self._trusted]
        # The same prompt and seed meet the same races again, however long the answer is.
        request = self.claim.prompt.tobytes() + str(self.is_seeded and self.claim.seed).encode()
        return Exactness(
            tokens=len(lead),
            exact=int((~is_flipped).sum()),
            evidence=round(flip_evidence(lead, is_flipped, scale), 6) if scale else 0.0,
            is_conclusive=is_conclusive,
            request=hashlib.sha256(request).hexdigest()[:8],
        )
