"""A buyer's one answer about a provider, from all of that provider's assessments."""

import statistics
from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from verifier.task.assessment.bounds import Bounds
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.logprobs import MIN_WIDTH
from verifier.task.assessment.pool import REVIEW_EVIDENCE, WorkerRecord
from verifier.task.assessment.record import Assessment, Decision, Status

# In nats: between 4-bit copies of SmolLM2-135M and its larger sibling. docs/probe.md has the measurements.
ANOTHER_MODEL_ERROR = 0.75
MAX_ERRORS, MAX_MESSAGES, SHOWN_REASONS = 1000, 32, 4
LOGPROB_TESTS, TOKEN_TESTS = ("model", "opening", "level"), ("sampling", "excluded", "seed")
TOPICS = dict.fromkeys((*LOGPROB_TESTS, "spike", "claims"), "model") | dict.fromkeys(TOKEN_TESTS, "sampling")
CONDUCT_TESTS = "text", "prompt", "length", "request", "usage"  # no noise explains these


class Conclusion(StrEnum):
    THIS_MODEL = "this_model"
    CHEAPER_COPY = "cheaper_copy"
    ANOTHER_MODEL = "another_model"
    ALTERED = "altered"
    NOT_ENOUGH_EVIDENCE = "not_enough_evidence"


HEADLINES = {
    Conclusion.THIS_MODEL: "serves this model",
    Conclusion.CHEAPER_COPY: "serves a cheaper copy of this model",
    Conclusion.ANOTHER_MODEL: "serves another model",
    Conclusion.ALTERED: "does not deliver this model's answers to your requests",
    Conclusion.NOT_ENOUGH_EVIDENCE: "not enough evidence",
}
ADVICE = {
    "logprobs": f'Ask for logprobs, with "logprobs": true and "top_logprobs": {MIN_WIDTH} or more.',
    "usage": "Save each whole response, with its usage, so that tokens recovered from text can be confirmed.",
    "ids": 'Ask for token ids, with "return_token_ids": true: usage does not bear out our guess.',
    "request": "Save each request and response whole, with the temperature, the limit and the finish reason.",
    "grammar": "Add answers without a schema, a forced tool or another constraint.",
    "seed": "If the server ignores seeds, or draws in a way of its own, leave the seed out of your requests.",
    "bounds": "Fit bounds to this model with `verifier profile calibrate`. Until then, none can reject.",
    "precision": "Ask which precision it runs: 8-bit weights look like this, and so may an unusual engine.",
    "ask": "Send the provider a report (--report), and ask about the findings above.",
    "more": "Check more answers, or let `verifier probe` ask for them.",
}


def _lacks(claim: Claim, assessment: Assessment) -> str | None:
    """The key in ADVICE of what would most help this answer."""
    unchecked = {finding.id for finding in assessment.findings if finding.status == Status.UNCHECKED}
    if claim.values is None or claim.values.top_k < MIN_WIDTH:
        return "logprobs"
    if claim.is_guess:
        return "ids" if claim.usage else "usage"
    if claim.is_constrained:
        return "grammar"
    if any(f.id == "seed" and f.status == Status.REVIEW and f.statistic is None for f in assessment.findings):
        return "seed"
    return "request" if unchecked & {"text", "prompt", "length", "sampling"} else None


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@dataclass(repr=False)
class Provider:
    """It holds no text and no token id."""

    record: WorkerRecord = field(default_factory=WorkerRecord)
    tokens: int = 0
    repeated: int = 0
    errors: list[float] = field(default_factory=list)  # the top-K error of the first answers that have one
    concerns: Counter[tuple[Status, str, str]] = field(
        default_factory=Counter
    )  # by status, finding and message
    faults: Counter[Conclusion] = field(default_factory=Counter)  # what each rejected answer points to
    misconduct: int = 0  # answers that were altered, overbilled or not as ordered
    width: int = 0  # of the widest list of logprobs
    lacks: Counter[str] = field(default_factory=Counter)

    def add(self, claim: Claim, assessment: Assessment) -> None:
        self.record = self.record.with_task(assessment)
        self.tokens += len(claim.emitted)
        found = {finding.id: finding for finding in assessment.findings}
        failed = {name for name, finding in found.items() if finding.status == Status.FAIL}
        error = found["model"].statistic if claim.values is not None and claim.values.top_k > 1 else None
        if error is not None and len(self.errors) < MAX_ERRORS:
            self.errors.append(error)
        self.width = max(self.width, claim.values.top_k if claim.values else 0)
        for finding in assessment.concerns:
            key = finding.status, finding.id, finding.message
            self.concerns[
                key if key in self.concerns or len(self.concerns) < MAX_MESSAGES else (*key[:2], "")
            ] += 1
        doubted = {name for name, finding in found.items() if finding.status == Status.REVIEW}
        self.misconduct += bool(failed.intersection(CONDUCT_TESTS) or doubted & {"text", "request", "usage"})
        if claim.recovery.is_foreign or failed >= {"text", "prompt"}:  # the ids mean other words to it
            self.faults[Conclusion.ANOTHER_MODEL] += 1
        elif failed & {"text", "prompt"} or (
            failed and error is not None and not failed & set(LOGPROB_TESTS)
        ):
            self.faults[Conclusion.ALTERED] += 1
        elif failed:
            self.faults[Conclusion.CHEAPER_COPY] += 1  # or another model, which only all the errors can say
        if assessment.decision == Decision.NEEDS_REVIEW and (lack := _lacks(claim, assessment)):
            self.lacks[lack] += 1
            self.lacks["usage"] += lack == "logprobs" and claim.is_guess and not claim.usage

    @property
    def decision(self) -> Decision:
        """A record forgives a few statistical misses. One altered answer withholds approval."""
        is_withheld = self.record.decision == Decision.APPROVED and self.misconduct
        return Decision.NEEDS_REVIEW if is_withheld else self.record.decision

    @property
    def error(self) -> float | None:
        return round(statistics.median(self.errors), 4) if self.errors else None

    def conclusion(self, bounds: Bounds) -> Conclusion:
        if self.decision != Decision.REJECTED:
            return (
                Conclusion.THIS_MODEL
                if self.decision == Decision.APPROVED
                else Conclusion.NOT_ENOUGH_EVIDENCE
            )
        if self.faults:
            ((fault, _),) = self.faults.most_common(1)
        else:  # only the tokens convict, pooled
            is_forged = self.error is not None and self.error <= bounds.model.review
            fault = Conclusion.ALTERED if is_forged else Conclusion.CHEAPER_COPY
        # Centring takes one degree of freedom from a list, so a narrow list shows less of the same error.
        is_near = self.error is not None and self.error < ANOTHER_MODEL_ERROR * (1 - 1 / self.width) ** 0.5
        return Conclusion.ANOTHER_MODEL if fault == Conclusion.CHEAPER_COPY and not is_near else fault

    @property
    def _is_blind(self) -> bool:
        """Whether we can see that the weights differ, but not by how much."""
        return self.error is None and not self.faults[Conclusion.ANOTHER_MODEL]

    def _reasons(self, bounds: Bounds) -> list[str]:
        record, conclusion, reasons = self.record, self.conclusion(bounds), []
        reasons.append(
            f"Of {_count(record.tasks, 'answer')} with {_count(self.tokens, 'token')}: "
            f"{record.approved:,} approved, {record.needs_review:,} for review, {record.rejected:,} rejected."
        )
        if (error := self.error) is not None:
            whose = "Honest servers" if bounds.fit else "For a small bf16 model, honest servers"
            reasons.append(
                f"Its logprobs differ from this model's by {error:.3f} nats, at the median. "
                f"{whose} stay below {bounds.model.review:.3f}."
            )
        if (replays := record.replays).evidence >= REVIEW_EVIDENCE:
            reasons.append(
                f"Only {replays.exact:,} of {replays.tokens:,} greedy or seeded tokens are the very ones "
                "that this model gives, which is too few for honest noise."
            )
        if conclusion == Conclusion.ANOTHER_MODEL and self._is_blind:
            reasons.append("Without lists of logprobs, a quantised copy cannot be told from another model.")
        if conclusion == Conclusion.ALTERED and any(map(self._has, TOKEN_TESTS)) and not self._has("prompt"):
            reasons.append(
                "Its logprobs fit and its tokens do not: it ignores your settings, or forges the logprobs."
            )
        if record.decision == Decision.REJECTED and not self.faults:
            reasons.append(
                "No answer is rejected alone, but together their tokens are not this model's draws."
            )
        shown: set[str] = set()
        ranks = {Status.FAIL: 0, Status.REVIEW: 1, Status.UNCHECKED: 2}
        for (status, name, message), count in sorted(
            self.concerns.items(), key=lambda x: (ranks[x[0][0]], -x[1])
        ):
            topic = TOPICS.get(name, name)
            is_moot = status == Status.UNCHECKED and (
                self.decision != Decision.NEEDS_REVIEW or name == "seed"
            )
            if message and topic not in shown and len(shown) < SHOWN_REASONS and not is_moot:
                shown.add(topic)
                reasons.append(f"In {_count(count, 'answer')}, {message} ({name}: {status}).")
        return reasons

    def _has(self, name: str) -> bool:
        return any(status != Status.UNCHECKED and id == name for status, id, _ in self.concerns)

    def _advice(self, bounds: Bounds) -> list[str]:
        if self.decision != Decision.NEEDS_REVIEW:
            return []
        keys = [key for key, count in self.lacks.most_common() if 4 * count > self.record.needs_review]
        is_off = self.error is not None and self.error > bounds.model.review
        if not bounds.fit and (is_off or any(map(self._has, TOKEN_TESTS))):
            keys.append("bounds")
        elif is_off and not keys and not self.record.rejected:
            keys.append("precision")
        if self.misconduct:
            keys.append("ask")
        return [ADVICE[key] for key in (keys if keys and not self.faults else [*keys, "more"])]

    def describe(self, bounds: Bounds) -> dict[str, Any]:
        conclusion = self.conclusion(bounds)
        is_either = conclusion == Conclusion.ANOTHER_MODEL and self._is_blind
        return {
            "decision": self.decision.value,
            "conclusion": conclusion.value,
            "headline": HEADLINES[conclusion] + (", or a cheaper copy" if is_either else ""),
            "reasons": self._reasons(bounds),
            "advice": self._advice(bounds),
            "answers": self.record.tasks,
            **self.record.model_dump(include={"approved", "needs_review", "rejected"}),
            "repeated": self.repeated,
            "tokens": self.tokens,
            "error": self.error,
            "evidence": round(self.record.evidence, 3),
        }
