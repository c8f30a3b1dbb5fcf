"""Judge a stream of transcripts with no chain: each line, then the rates and each Worker's record."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from verifier.engine.interface import EngineConfig, Scorer
from verifier.engine.remote.replica import local_engine
from verifier.errors import BadInput
from verifier.models.build import build_profile
from verifier.models.profiles import ModelProfile
from verifier.protocol.judgment import Verdict, judge
from verifier.task.assessment.assessor import Assessor
from verifier.task.assessment.pool import WorkerRecord
from verifier.task.assessment.record import Assessment, Decision, Grade
from verifier.task.pipeline import Verifier
from verifier.task.transcripts.scoring import Refused, Scored, TranscriptScorer

MAX_WORKERS = 10_000
REMEMBERED = 100_000  # at least this many of the latest Tasks are recognised when they come again
UNREPEATABLE = -30.0  # the log probability of an answer that chance does not give twice


class _Recent:
    """A set that forgets its older half when it is full."""

    def __init__(self) -> None:
        self._older: set[int] = set()
        self._newer: set[int] = set()

    def __contains__(self, key: int) -> bool:
        return key in self._newer or key in self._older

    def add(self, key: int) -> None:
        if len(self._newer) >= REMEMBERED:
            self._older, self._newer = self._newer, set()
        self._newer.add(key)


class Pools:
    """Each Worker's record, with each of its Tasks counted once."""

    def __init__(self) -> None:
        self.records: dict[str, WorkerRecord] = {}
        self.repeated = self.unpooled = 0
        self._answers, self._easy_requests = _Recent(), _Recent()

    def add(self, worker: str, scored: Scored, assessment: Assessment) -> None:
        if worker not in self.records and len(self.records) >= MAX_WORKERS:
            self.unpooled += 1
            return
        claim, draws = scored.examined.claim, scored.scores and scored.scores.draws
        request, answer = (hash((worker, claim.digest(with_answer=whole))) for whole in (False, True))
        if answer in self._answers:
            self.repeated += 1
            return
        self._answers.add(answer)
        # Honest answers to an easy request recur. Counting each distinct one once would favour the
        # rare ones and convict an honest Worker, so only the first answer is evidence about sampling.
        if request in self._easy_requests:
            assessment = assessment.replace(sampling_evidence=None)
        elif draws and draws.logprob.sum() > UNREPEATABLE:
            self._easy_requests.add(request)
        self.records[worker] = self.records.get(worker, WorkerRecord()).with_task(assessment)


def _rates(counts: Counter[Any], names: Iterable[str]) -> dict[str, float | None]:
    total = counts.total()
    return {str(name): round(counts[name] / total, 6) if total else None for name in names}


def _check(lines: Iterable[object], verifier: Verifier, *, with_verdict: bool) -> Iterator[dict[str, Any]]:
    profile, pools, bad_lines = verifier.model.profile, Pools(), 0
    tallies: dict[str, Counter[Any]] = {"verdicts": Counter(), "decisions": Counter(), "grades": Counter()}
    for item in TranscriptScorer(verifier).score(lines):
        labels = item.labels
        result = {"id": labels.id, "line": labels.line} | dict.fromkeys(
            ("verdict", "decision", "grade", "summary")
        )
        if isinstance(item, Refused):
            bad_lines += 1
            yield result | {"findings": [], "error": str(item)}
            continue
        assessment = verifier.assessor.conclude(item.examined, item.scores)
        summary, claimed, verdict = item.summary(profile.metrics), item.examined.claim.values, None
        if with_verdict and summary and claimed and claimed.top_k == profile.required_top_k:
            verdict = judge(summary, profile.metrics, profile.verification_thresholds)
            tallies["verdicts"][verdict] += 1
        tallies["decisions"][assessment.decision] += 1
        tallies["grades"][assessment.grade] += 1
        if labels.worker is not None:
            pools.add(labels.worker, item, assessment)
        yield (
            result
            | {"verdict": verdict and verdict.value, "summary": summary and summary.model_dump()}
            | assessment.model_dump(mode="json", include={"decision", "grade", "findings"})
        )
    kinds = {"verdicts": Verdict, "decisions": Decision, "grades": Grade}
    workers = {
        name: {
            "decision": record.decision.value,
            "tasks": record.tasks,
            "evidence": round(record.evidence, 3),
        }
        | record.model_dump(include={"approved", "needs_review", "rejected", "sampled"})
        for name, record in pools.records.items()
    }
    yield {
        "totals": {
            "checked": tallies["decisions"].total(),
            "bad_lines": bad_lines,
            **{key: {str(name): tallies[key][name] for name in names} for key, names in kinds.items()},
            "rates": _rates(tallies["verdicts"], Verdict) | _rates(tallies["decisions"], Decision),
            "workers": workers,
            "repeated": pools.repeated,
            "unpooled": pools.unpooled,
        }
    }


def stand_in_profile(model_dir: Path | str | None) -> ModelProfile:
    """For a model that has no Profile."""
    if not (model_dir and Path(model_dir).is_dir()):
        raise BadInput(
            f"there is no model folder at {model_dir}" if model_dir else "give a Profile or a model folder"
        )
    return build_profile(str(model_dir))


def check_transcripts(
    lines: Iterable[object],
    profile: Verifier | ModelProfile | Path | str | None = None,
    *,
    model_dir: Path | str | None = None,
    device: str | None = None,
    engine: Callable[[EngineConfig], Scorer] = local_engine,
) -> Iterator[dict[str, Any]]:
    """What `verifier check --json` prints: a result for each parsed line, in order, then `{"totals": ...}`.

    A Verifier given as `profile` stays open. With `model_dir` alone there are figures and no verdict.
    """
    model = stand_in_profile(model_dir) if profile is None else profile
    with (
        nullcontext(model)
        if isinstance(model, Verifier)
        else Verifier(model, model_dir=model_dir, device=device, engine=engine)
    ) as verifier:
        if profile is None:
            verifier.assessor = Assessor(verifier.tokenizer)  # the stand-in Profile's K binds nobody
        yield from _check(lines, verifier, with_verdict=profile is not None)
