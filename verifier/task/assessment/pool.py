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
from verifier.task.assessment.record import Assessment, Decision

REVIEW_EVIDENCE, REJECT_EVIDENCE = math.log(100), math.log(10_000)
HONEST_REJECTION_RATE = 0.02  # the most that bounds may be fitted for
NO_STAKE = -1000.0  # stands for ln 0, which JSON cannot hold


def _bet(wealth: float, number: int, log_e_value: float) -> float:
    return float(np.logaddexp(wealth, -math.log(number * (number + 1)))) + log_e_value


class WorkerRecord(Record):
    """Start from `WorkerRecord()`. The caller adds each Task once."""

    version: int = 1
    approved: int = 0
    needs_review: int = 0
    rejected: int = 0
    sampled: int = 0
    sampling_evidence: FiniteFloat = NO_STAKE  # nats, that its sampled tokens are not the model's
    rejection_evidence: FiniteFloat = NO_STAKE  # nats, that its Tasks are rejected too often for chance
    convicted: bool = False  # a test once reached its bound; later good conduct does not undo that

    @property
    def tasks(self) -> int:
        return self.approved + self.needs_review + self.rejected

    @property
    def evidence(self) -> float:
        return max(self.sampling_evidence, self.rejection_evidence, 0.0)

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
        sampled, sampling = self.sampled, self.sampling_evidence
        if assessment.sampling_evidence is not None:
            sampled += 1
            sampling = _bet(sampling, sampled, assessment.sampling_evidence)
        decisive = max(rejections, sampling) if assessment.calibrated else rejections
        return self.replace(
            **{decision.value: getattr(self, decision.value) + 1},
            sampled=sampled,
            sampling_evidence=sampling,
            rejection_evidence=rejections,
            convicted=self.convicted or decisive >= REJECT_EVIDENCE,
        )
