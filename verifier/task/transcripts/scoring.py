"""From parsed lines to our scores, in order and in shared batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydantic import ValidationError

from verifier.engine.interface import Request, Scores, score_in_order
from verifier.errors import BadInput, EngineFault, InvalidEvidence
from verifier.protocol.comparison import compare
from verifier.protocol.profile import MetricSpec
from verifier.protocol.records import explain
from verifier.protocol.summary import MetricSummary, summarize
from verifier.protocol.values import Values
from verifier.task.assessment.assessor import Assessor, Examined
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.record import Assessment, Status, gravity
from verifier.task.claims import narrowed
from verifier.task.pipeline import Verifier
from verifier.task.scoring import Prefill
from verifier.task.transcripts.labels import Labels
from verifier.task.transcripts.names import with_names_from_our_list
from verifier.task.transcripts.pairs import Pair, is_transcript, pair_in, plain, with_batches_joined
from verifier.task.transcripts.reading import Line
from verifier.task.transcripts.readings import PairReader
from verifier.task.transcripts.transcript import Transcript


@dataclass(frozen=True, repr=False)
class Refused:
    labels: Labels
    reason: str

    def __str__(self) -> str:
        return f"{self.labels.place}: {self.reason}"


@dataclass(frozen=True, repr=False)
class Scored:
    labels: Labels
    examined: Examined
    scores: Scores | None
    ours: Values
    others: tuple["Scored", ...] = ()  # the same answer, under other servers' penalties

    @property
    def whole_rows(self) -> np.ndarray:
        """The rows that a Worker could have committed as they stand."""
        claim, listing = self.examined.claim, self.examined.claim.listing
        if not (listing and claim.values):
            return np.ones(len(claim.generated), bool)
        whole: np.ndarray = ~listing.silent & (listing.named.all(axis=1) | ~claim.values.finite)
        return whole

    def summary(self, spec: MetricSpec) -> MetricSummary | None:
        """Over as many listed tokens as were claimed. None where there is nothing to compare."""
        claimed, whole = self.examined.claim.values, self.whole_rows
        if claimed is None or not claimed.top_k or self.scores is None or not whole.any():
            return None
        claimed, ours = claimed.rows(whole), self.ours.rows(whole)
        if claimed.finite.any() and not (claimed.finite & ours.finite).any():
            return None
        return summarize(compare(claimed, narrowed(ours, claimed.top_k), spec), spec)

    def assessed(self, assessor: Assessor) -> tuple["Scored", Assessment]:
        """Under the reading that suits the provider best. What is pooled is the least of any reading."""
        judged = [(one, assessor.conclude(one.examined, one.scores)) for one in (self, *self.others)]
        best, assessment = min(
            judged,
            key=lambda pair: (
                gravity(pair[1].findings),
                sum(f.status != Status.PASS for f in pair[1].findings),
            ),
        )
        least = {
            name: min(found)
            for name in ("sampling_evidence", "variety_evidence")
            if (found := [x for _, other in judged if (x := getattr(other, name)) is not None])
        }
        exact = (other.exactness for _, other in judged if other.exactness and assessment.exactness)
        return best, assessment.replace(**least, exactness=min(exact, key=lambda x: x.evidence, default=None))


class _Reading(NamedTuple):
    labels: Labels
    examined: Examined
    prefill: Prefill
    is_last: bool  # of its answer


class TranscriptScorer:
    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._top_k = verifier.model.profile.required_top_k

    @cached_property
    def _pairs(self) -> PairReader:
        return PairReader(self._verifier.assessor, self._top_k, self._verifier.scorer.info)

    def score(self, lines: Iterable[object]) -> Iterator[Scored | Refused]:
        """Each item is a Line, or parsed JSON that may hold an SDK's objects. A bad one stops no other."""
        numbered = (line if isinstance(line, Line) else _as_line(n, line) for n, line in enumerate(lines, 1))
        work = (item for line in with_batches_joined(numbered) for item in self._prepare(line))
        readings: list[Scored | Refused] = []
        for item, future in score_in_order(lambda: self._verifier.scorer, work):
            if isinstance(item, Refused):
                yield item
                continue
            try:
                readings.append(_scored(item, future.result() if future else None))
            except (EngineFault, BadInput) as error:
                readings.append(Refused(item.labels, f"our engine could not score it: {error}"))
            if item.is_last:
                first, *others = [one for one in readings if isinstance(one, Scored)] or readings
                refused = (one for one in readings if isinstance(one, Refused))
                yield next(refused, None) or replace(first, others=tuple(others))  # type: ignore[arg-type]
                readings = []

    def _claims(self, source: Pair | Transcript) -> list[list[Claim]]:
        if isinstance(source, Pair):
            return self._pairs.claims(source)
        return [[source.claim(self._verifier.tokenizer, self._top_k, self._verifier.scorer.info.vocab_size)]]

    def _prepare(self, line: Line) -> Iterator[tuple[_Reading | Refused, Request | None]]:
        labels, content, verifier = Labels(line.number, line.file), line.content, self._verifier
        try:
            if not isinstance(content, dict):
                raise content if isinstance(content, BadInput) else BadInput("it is not a JSON object")
            labels = Labels.of(line, content, {}, {})
            source = Transcript.model_validate(content) if is_transcript(content) else pair_in(content)
            if isinstance(source, Pair):
                labels = Labels.of(line, content, source.response, source.request)
        except (BadInput, ValidationError) as error:
            yield Refused(labels, _reason(error)), None
            return
        # A problem with the model's own files is no line's fault, so it is raised from here.
        assessor, _ = verifier.assessor, verifier.scorer
        try:
            choices = [
                (claims, verifier.prefill(claims[0].prompt, claims[0].generated))
                for claims in self._claims(source)
            ]
        except (BadInput, ValidationError, InvalidEvidence) as error:
            yield Refused(labels, _reason(error)), None
            return
        for number, (claims, prefill) in enumerate(choices):
            own, examined = (
                replace(labels, choice=number) if len(choices) > 1 else labels,
                assessor.examine(claims[0]),
            )
            for claim in claims:
                reading = replace(examined, claim=replace(examined.claim, sampling=claim.sampling))
                yield (
                    _Reading(own, reading, prefill, claim is claims[-1]),
                    verifier.assessed_request(prefill, claim),
                )


def _as_line(number: int, item: object) -> Line:
    if isinstance(item, tuple) and len(item) == 2:
        item = {"request": item[0], "response": item[1]}
    try:
        return Line(number, item if isinstance(item, dict) and is_transcript(item) else plain(item))
    except BadInput as error:
        return Line(number, error)


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return explain(error)
    return error.reason if isinstance(error, InvalidEvidence) else str(error)


def _scored(reading: _Reading, scores: Scores | None) -> Scored:
    examined = reading.examined
    if scores:
        claim, scores = with_names_from_our_list(examined.claim, scores)
        examined = replace(examined, claim=claim)
    return Scored(reading.labels, examined, scores, reading.prefill.values(scores))
