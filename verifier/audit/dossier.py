"""Everything that an audit found. This is the JSON twin, from which the Markdown and HTML are drawn."""

from datetime import datetime
from typing import Literal, Self

from verifier.audit.rows import Check, RowStatus
from verifier.protocol.judgment import Verdict, enabled_metrics
from verifier.protocol.profile import Profile
from verifier.protocol.records import Hash, Record
from verifier.protocol.summary import MetricSummary
from verifier.stored import Document
from verifier.task.assessment.record import Assessment
from verifier.task.receipt import ModelIdentity


class Moment(Record):
    step: str
    time: datetime | None = None
    height: int | None = None


class Reading(Record):
    """One metric against its bounds, in millionths."""

    name: str
    label: str
    value: int
    pass_bound: int
    reject_bound: int
    verdict: Verdict


class Scorecard(Record):
    """One Verifier's summary against the Profile."""

    verify_round: int
    verifier_address: str
    summary: MetricSummary
    min_finite_count: int
    max_missing_count: int
    readings: tuple[Reading, ...]

    @property
    def counts(self) -> str:
        summary = self.summary
        return (
            f"{summary.finite_count:,} tokens compared and {summary.missing_compared_count:,} missing. "
            f"A PASS needs at least {self.min_finite_count:,} and at most {self.max_missing_count:,}."
        )

    @classmethod
    def of(cls, verify_round: int, address: str, summary: MetricSummary, profile: Profile) -> Self:
        thresholds, readings = profile.verification_thresholds, []
        for metric in enabled_metrics(profile.metrics):
            if (value := getattr(summary, metric.field)) is not None:
                pass_bound, reject_bound = metric.bounds(thresholds)
                readings.append(
                    Reading(
                        name=metric.field,
                        label=metric.label,
                        value=value,
                        pass_bound=pass_bound,
                        reject_bound=reject_bound,
                        verdict=metric.verdict(value, thresholds),
                    )
                )
        return cls(
            verify_round=verify_round,
            verifier_address=address,
            summary=summary,
            min_finite_count=thresholds.pass_min_finite_count,
            max_missing_count=thresholds.pass_max_missing_compared_count,
            readings=tuple(readings),
        )


class Seat(Record):
    """A selected Verifier, and the vote that its summary amounts to."""

    verifier_address: str
    committed: bool
    revealed: bool
    reported: bool = False  # the data as unavailable
    compared_nothing: bool = False
    verdict: Verdict | None = None
    in_cluster: bool = False

    @property
    def conduct(self) -> str:
        if self.revealed:
            return (self.verdict or "revealed") + ", with nothing compared" * self.compared_nothing
        return "no reveal" if self.committed else "reported the data" if self.reported else "no commit"


class RoundReport(Record):
    verify_round: int
    verdict: str | None  # recomputed; None while the round is open or a vote is unknown
    chain_verdict: str | None
    verifiers: tuple[Seat, ...]


class Headline(Record):
    tone: Literal["bad", "doubt", "good"]
    title: str
    text: str
    details: tuple[str, ...] = ()


class Text(Record):
    """Private. The strings are absent without the tokenizer, and the prompt without the Task folder."""

    prompt_ids: tuple[int, ...] | None = None
    prompt: str | None = None
    prompt_tokens: tuple[str, ...] | None = None  # only where a finding points into the prompt
    output_ids: tuple[int, ...] | None = None
    output_tokens: tuple[str, ...] | None = None


class Dossier(Document):
    format: str = "verifier-dossier"
    version: int = 2  # 2 added headlines, uncompared, prompt_tokens, and who reported or compared nothing
    subject: Literal["receipt", "opening", "task"]
    ok: bool  # no row failed, and under --strict none was unavailable
    verdict: str | None  # as the receipt or the chain states it
    headlines: tuple[Headline, ...] = ()  # gravest first
    uncompared: str | None = None  # why nothing was compared, if the verdict rests on no value
    task_id: Hash
    chain_id: str | None = None
    worker_address: str | None = None
    verifier_address: str | None = None
    verify_round: int | None = None
    placeholder: bool = False
    tokens: int | None = None
    model: ModelIdentity | None = None
    stack: dict[str, str] | None = None
    timeline: tuple[Moment, ...] = ()
    checks: tuple[Check, ...]
    metrics: tuple[Scorecard, ...] = ()
    rounds: tuple[RoundReport, ...] = ()
    assessment: Assessment | None = None
    proves: tuple[str, ...]
    does_not_prove: tuple[str, ...]
    abs_diff_fp: list[int | None] | None = None  # by position; None where nothing was compared
    text: Text | None = None

    @property
    def standing(self) -> RowStatus:
        """The audit as a whole."""
        statuses = {check.status for check in self.checks}
        return next(
            (status for status in (RowStatus.FAIL, RowStatus.UNAVAILABLE) if status in statuses),
            RowStatus.PASS,
        )

    @property
    def outcome(self) -> str:
        return {RowStatus.PASS: "holds", RowStatus.FAIL: "FAILED", RowStatus.UNAVAILABLE: "is incomplete"}[
            self.standing
        ]
