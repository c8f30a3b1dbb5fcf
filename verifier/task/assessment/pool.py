"""One Worker's record over many Tasks, which may be read after every one of them.

Each test is an e-process: for an honest Worker its expectation never exceeds 1, so by Ville's
inequality it ever reaches 1/a with probability at most a. A bet opens at every Task, the t-th with
1/(t(t+1)) of the stake. A long honest past therefore buys a Worker only 2 ln t nats of cover.
"""

import math
from typing import Self

import numpy as np
from pydantic import FiniteFloat

from verifier.protocol.records import Record
from verifier.task.assessment.bounds import MAX_REJECTION_RATE
from verifier.task.assessment.record import Assessment, Decision
from verifier.task.assessment.seed.exactness import Exactness

REVIEW_EVIDENCE, REJECT_EVIDENCE = math.log(50), math.log(200)
MAX_TASK_EVIDENCE = REJECT_EVIDENCE  # at half the stake, so that one Task never convicts
HONEST_REJECTION_RATE = 2 * MAX_REJECTION_RATE
RECENT_DRAWS = 128
VERSION = 2  # a record of version 1 has no `replays`, and starts them afresh
NO_STAKE = -1000.0  # stands for ln 0, which JSON cannot hold


def _bet(wealth: float, number: int, log_e_value: float) -> float:
    staked = float(np.logaddexp(wealth, -math.log(number * (number + 1))))
    return staked + min(log_e_value, MAX_TASK_EVIDENCE)


class Replays(Record):
    """How often a Worker's greedy and seeded tokens are the very ones that our logits give."""

    tasks: int = 0
    tokens: int = 0
    exact: int = 0
    evidence: FiniteFloat = NO_STAKE  # nats, that it is too seldom; never rejects
    conclusive_evidence: FiniteFloat = (
        NO_STAKE  # the same, from Tasks where no honest sampler explains a flip
    )
    recent_requests: tuple[str, ...] = ()

    def with_task(self, task: Exactness | None) -> Self:
        if task is None or task.request in self.recent_requests:
            return self
        number = self.tasks + 1
        return self.replace(
            tasks=number,
            tokens=self.tokens + task.tokens,
            exact=self.exact + task.exact,
            evidence=_bet(self.evidence, number, task.evidence),
            conclusive_evidence=_bet(self.conclusive_evidence, number, task.evidence * task.is_conclusive),
            recent_requests=(*self.recent_requests, task.request)[-RECENT_DRAWS:],
        )


class WorkerRecord(Record):
    """Start from `WorkerRecord()`. The caller adds each Task once."""

    version: int = VERSION
    approved: int = 0
    needs_review: int = 0
    rejected: int = 0
    sampled: int = 0
    sampling_evidence: FiniteFloat = NO_STAKE  # nats, that its sampled tokens are not the model's
    variety_evidence: FiniteFloat = NO_STAKE  # nats, that it samples colder than ordered; never rejects
    rejection_evidence: FiniteFloat = NO_STAKE  # nats, that its Tasks are rejected too often for chance
    recent_draws: tuple[str, ...] = ()  # a seed gives the same answer again, which is no new evidence
    replays: Replays = Replays()
    convicted: bool = False  # a test once reached its bound; later good conduct does not undo that

    @property
    def tasks(self) -> int:
        return self.approved + self.needs_review + self.rejected

    @property
    def evidence(self) -> float:
        pooled = self.sampling_evidence, self.variety_evidence, self.rejection_evidence, self.replays.evidence
        return max(*pooled, 0.0)

    @property
    def decision(self) -> Decision:
        if self.convicted:
            return Decision.REJECTED
        is_sound = self.evidence < REVIEW_EVIDENCE and 2 * self.approved > self.tasks
        return Decision.APPROVED if is_sound else Decision.NEEDS_REVIEW

    def with_task(self, assessment: Assessment) -> Self:
        decision = assessment.decision
        odds = 0.5 / (HONEST_REJECTION_RATE if decision == Decision.REJECTED else 1 - HONEST_REJECTION_RATE)
        rejections = _bet(self.rejection_evidence, self.tasks + 1, math.log(odds))
        sampled, sampling, variety = self.sampled, self.sampling_evidence, self.variety_evidence
        recent = self.recent_draws
        if assessment.sampling_evidence is not None and assessment.draw not in recent:
            recent = (*recent, assessment.draw)[-RECENT_DRAWS:] if assessment.draw else recent
            sampled += 1
            sampling = _bet(sampling, sampled, assessment.sampling_evidence)
            variety = _bet(variety, sampled, assessment.variety_evidence or 0.0)
        replays = self.replays.with_task(assessment.exactness)
        decisive = (
            max(rejections, sampling, replays.conclusive_evidence) if assessment.calibrated else rejections
        )
        return self.replace(
            **{decision.value: getattr(self, decision.value) + 1},
            version=VERSION,
            sampled=sampled,
            replays=replays,
            sampling_evidence=sampling,
            variety_evidence=variety,
            rejection_evidence=rejections,
            recent_draws=recent,
            convicted=self.convicted or decisive >= REJECT_EVIDENCE,
        )
