"""An assessment, and the rule that turns its findings into a grade and a decision."""

from collections.abc import Iterable
from enum import StrEnum
from typing import Any, Self

import numpy as np
from pydantic import FiniteFloat

from verifier.protocol.layouts import Array
from verifier.protocol.records import Items, Record
from verifier.task.assessment.seed.exactness import Exactness

SHOWN_POSITIONS = 3


class Grade(StrEnum):
    """What has been established. Each grade includes those below it."""

    E0 = "E0"  # nothing
    E1 = "E1"  # text, prompt and tokens are bound together
    E2 = "E2"  # the tokens fit the sampling settings
    E3 = "E3"  # the claimed logprobs match the model
    E4 = "E4"  # all of it is under a Worker's signed commitment


class Decision(StrEnum):
    APPROVED = "approved"
    NEEDS_REVIEW = "needs_review"
    REJECTED = "rejected"


class Status(StrEnum):
    PASS = "pass"
    REVIEW = "review"
    FAIL = "fail"
    UNCHECKED = "unchecked"  # the evidence for this test is absent


class Finding(Record):
    """It holds no text and no token id, so it may be logged and published."""

    id: str
    status: Status
    message: str
    statistic: FiniteFloat | None = None
    bound: FiniteFloat | None = None  # the most that passes
    reject_bound: FiniteFloat | None = None  # None where the statistic cannot reject
    worst_positions: Items[int] = ()  # from 0: in the prompt for `prompt`, else in the output


def gravity(findings: Iterable[Finding]) -> int:
    """Orders the outcomes of several readings by their worst finding, the mildest first."""
    return max(({Status.REVIEW: 1, Status.FAIL: 2}.get(finding.status, 0) for finding in findings), default=0)


def worst(series: Array) -> Array:
    """The places of the few largest positive numbers, largest first."""
    places = np.argsort(-series, kind="stable")[:SHOWN_POSITIONS]
    positive: Array = places[series[places] > 0]
    return positive


def few(positions: Array) -> tuple[int, ...]:
    return tuple(positions[:SHOWN_POSITIONS].tolist())


def graded(
    name: str,
    statistic: float,
    bound: float,
    reject_bound: float | None,
    positions: Array,
    *,
    passes: str,
    otherwise: str,
) -> Finding:
    status = Status.PASS if statistic <= bound else Status.REVIEW
    return Finding(
        id=name,
        status=Status.FAIL if reject_bound is not None and statistic > reject_bound else status,
        message=passes if status == Status.PASS else otherwise,
        statistic=round(statistic, 6),
        bound=round(bound, 6),
        reject_bound=None if reject_bound is None else round(reject_bound, 6),
        worst_positions=few(positions),
    )


# The findings that each grade adds to those of the grade below it.
REQUIRED = {
    Grade.E1: ("text", "prompt"),
    Grade.E2: ("length", "request", "sampling", "excluded", "variety"),
    Grade.E3: ("claims", "model", "opening", "level", "spike"),
    Grade.E4: ("commitment",),
}


class Assessment(Record):
    """Advice to the operator. It never changes the vote."""

    grade: Grade
    decision: Decision
    findings: Items[Finding]
    calibrated: bool = False  # whether the bounds were fitted to this model
    # A sampled Task's log e-values, for the Worker's record.
    sampling_evidence: FiniteFloat | None = None
    variety_evidence: FiniteFloat | None = None
    draw: str | None = None  # a short digest of the seeded request and its answer
    exactness: Exactness | None = None

    @classmethod
    def of(cls, findings: Iterable[Finding], **rest: Any) -> Self:
        findings = tuple(findings)
        passed = {finding.id for finding in findings if finding.status == Status.PASS}
        statuses = {finding.status for finding in findings}
        grade = Grade.E0
        for higher, required in REQUIRED.items():
            if not passed.issuperset(required):
                break
            grade = higher
        if Status.FAIL in statuses:
            decision = Decision.REJECTED
        elif grade >= Grade.E3 and Status.REVIEW not in statuses:
            decision = Decision.APPROVED
        else:
            decision = Decision.NEEDS_REVIEW
        return cls(grade=grade, decision=decision, findings=findings, **rest)

    def finding(self, name: str) -> Finding:
        return {finding.id: finding for finding in self.findings}[name]

    @property
    def concerns(self) -> list[Finding]:
        """The findings that stand between this Task and approval, gravest first."""
        order = Status.FAIL, Status.REVIEW, Status.UNCHECKED
        return [f for status in order for f in self.findings if f.status == status and f.id != "commitment"]
