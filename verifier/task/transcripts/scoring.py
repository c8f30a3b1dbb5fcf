"""From parsed lines to our scores, in order and in shared batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from verifier.engine.interface import Request, Scores, score_in_order
from verifier.errors import BadInput, EngineFault, InvalidEvidence
from verifier.protocol.comparison import compare
from verifier.protocol.profile import MetricSpec
from verifier.protocol.records import explain
from verifier.protocol.summary import MetricSummary, summarize
from verifier.task.assessment.assessor import Examined
from verifier.task.assessment.claim import Claim
from verifier.task.checks import check_scorable
from verifier.task.claims import narrowed
from verifier.task.pipeline import Verifier
from verifier.task.scoring import own_values, scoring_request
from verifier.task.transcripts.pairs import PairReader, is_pair
from verifier.task.transcripts.reading import Line
from verifier.task.transcripts.transcript import Transcript

MAX_LABEL_LENGTH = 512


@dataclass(frozen=True)
class Labels:
    """What a line calls itself. None of it plays a part in judging the line."""

    line: int
    id: str | int | None = None
    worker: str | None = None
    kind: str | None = None  # `class` and `variant`: what the Worker really did, which calibration reports by

    @classmethod
    def of(cls, number: int, content: dict[str, Any]) -> "Labels":
        response = content.get("response")
        id = content.get("id", response.get("id") if isinstance(response, dict) else None)
        for key, label in (("id", id), ("worker", content.get("worker"))):
            if label is not None and not _is_label(label):
                raise BadInput(
                    f"{key} is neither a whole number nor a string of up to {MAX_LABEL_LENGTH} characters"
                )
        worker, kind = content.get("worker"), content.get("class")
        parts = [str(part) for part in (kind, content.get("variant")) if _is_label(part)]
        return cls(
            number, id, None if worker is None else str(worker), "/".join(parts) if _is_label(kind) else None
        )


def _is_label(value: object) -> bool:
    return (
        len(value) <= MAX_LABEL_LENGTH
        if isinstance(value, str)
        else isinstance(value, int) and abs(value) < 2**64
    )


@dataclass(frozen=True, repr=False)
class Refused:
    labels: Labels
    reason: str

    def __str__(self) -> str:
        return f"line {self.labels.line}: {self.reason}"


@dataclass(frozen=True, repr=False)
class Scored:
    labels: Labels
    examined: Examined
    scores: Scores | None

    def summary(self, spec: MetricSpec) -> MetricSummary | None:
        """Over as many listed tokens as were claimed. None where there is nothing to compare."""
        claimed = self.examined.claim.values
        if claimed is None or not claimed.top_k or self.scores is None:
            return None
        ours = own_values(claimed.token_ids, self.scores, self.scores.top_ids.shape[1])
        if claimed.finite.any() and not (claimed.finite & ours.finite).any():
            return None
        return summarize(compare(claimed, narrowed(ours, claimed.top_k), spec), spec)


class TranscriptScorer:
    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier
        self._top_k = verifier.model.profile.required_top_k

    @cached_property
    def _pairs(self) -> PairReader:
        return PairReader(self._verifier.tokenizer)

    def score(self, lines: Iterable[object]) -> Iterator[Scored | Refused]:
        """Each item is parsed JSON, or a Line. One that fails stops no other."""
        numbered = (line if isinstance(line, Line) else Line(n, line) for n, line in enumerate(lines, 1))
        for item, future in score_in_order(lambda: self._verifier.scorer, map(self._prepare, numbered)):
            if isinstance(item, Refused):
                yield item
                continue
            labels, examined = item
            try:
                yield Scored(labels, examined, future.result() if future else None)
            except (EngineFault, BadInput) as error:
                yield Refused(labels, f"our engine could not score it: {error}")

    def _claim(self, content: dict[str, Any]) -> Claim | str:
        eos_token_ids = self._verifier.model.manifest.output_decoding.eos_token_ids
        pairs = self._pairs if is_pair(content) else None
        try:
            if pairs:
                return pairs.claim(content, self._top_k)
            return Transcript.model_validate(content).claim(self._top_k, eos_token_ids)
        except ValidationError as error:
            return explain(error)
        except BadInput as error:
            return str(error)

    def _prepare(self, line: Line) -> tuple[tuple[Labels, Examined] | Refused, Request | None]:
        content = line.content
        if not isinstance(content, dict):
            reason = (
                content if isinstance(content, BadInput) else "it is not a JSON object; give one to a line"
            )
            return Refused(Labels(line.number), str(reason)), None
        try:
            labels = Labels.of(line.number, content)
        except BadInput as error:
            return Refused(Labels(line.number), str(error)), None
        if isinstance(claim := self._claim(content), str):
            return Refused(labels, claim), None
        # A problem with the model's own files is no line's fault, so it is raised from here.
        assessor, info = self._verifier.assessor, self._verifier.scorer.info
        try:
            check_scorable(claim.prompt, claim.generated, info.vocab_size, info.context_length)
        except InvalidEvidence as error:
            return Refused(labels, error.reason), None
        request = scoring_request(claim.prompt, claim.generated, self._top_k)
        return (labels, assessor.examine(claim)), assessor.claim_request(request, claim, info.vocab_size)
