"""Judge a stream of transcripts with no chain: each line, then the rates and each provider's verdict."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verifier.engine.interface import EngineConfig, Scorer
from verifier.engine.remote.replica import local_engine
from verifier.errors import BadInput
from verifier.models.build import build_profile
from verifier.models.folder import download
from verifier.models.profiles import ModelProfile, bundled_names, load_profile
from verifier.protocol.judgment import Verdict, judge
from verifier.protocol.profile import REPO_ID
from verifier.protocol.summary import MetricSummary
from verifier.task.assessment.record import Assessment, Decision, Grade
from verifier.task.pipeline import Verifier
from verifier.task.transcripts.providers import Provider
from verifier.task.transcripts.reading import read_files
from verifier.task.transcripts.scoring import Refused, Scored, TranscriptScorer

MAX_WORKERS = 10_000
REMEMBERED = 100_000  # at least this many of the latest Tasks are recognised when they come again
HELD_BACK = 100_000  # bad lines at the start that wait, to see whether any line can be read
UNREPEATABLE = -30.0  # the log probability of an answer that chance does not give twice


class _Recent:
    """A set that forgets its older half when it is full."""

    def __init__(self) -> None:
        self._older: set[int] = set()
        self._newer: set[int] = set()

    def __contains__(self, key: int) -> bool:
        return key in self._newer or key in self._older

    def add(self, key: int) -> None:
        if len(self._newer) >= 2 * REMEMBERED:  # a Task has two keys
            self._older, self._newer = self._newer, set()
        self._newer.add(key)


class Pools:
    """Each provider's record, with each of its Tasks counted once."""

    def __init__(self) -> None:
        self.providers: dict[str, Provider] = {}
        self.workers: set[str] = set()  # the providers that a `worker` key named
        self.unpooled = 0
        self._answers, self._easy_requests = _Recent(), _Recent()

    def add(self, scored: Scored, assessment: Assessment) -> None:
        name = scored.labels.provider
        if name not in self.providers and len(self.providers) >= MAX_WORKERS:
            self.unpooled += 1
            return
        provider = self.providers.setdefault(name, Provider())
        if scored.labels.worker is not None:
            self.workers.add(name)
        claim, draws = scored.examined.claim, scored.scores and scored.scores.draws
        request, tokens = (hash((name, claim.digest(with_answer=whole))) for whole in (False, True))
        # The same tokens, delivered otherwise, are another answer.
        answer = hash((tokens, *(finding.status for finding in scored.examined.findings)))
        if answer in self._answers:
            provider.repeated += 1
            return
        is_redelivered = tokens in self._answers
        self._answers.add(answer)
        self._answers.add(tokens)
        # Honest answers to an easy request recur. Counting each distinct one once would favour the
        # rare ones and convict an honest Worker, so only the first answer is evidence about sampling.
        if request in self._easy_requests or is_redelivered:
            assessment = assessment.replace(sampling_evidence=None)
        elif draws and draws.logprob.sum() > UNREPEATABLE:
            self._easy_requests.add(request)
        provider.add(claim, assessment)


def _rates(counts: Counter[Any], names: Iterable[str]) -> dict[str, float | None]:
    total = counts.total()
    return {str(name): round(counts[name] / total, 6) if total else None for name in names}


class Checker:
    """Judges lines as they come, and can give the totals at any moment."""

    def __init__(self, verifier: Verifier, *, with_verdict: bool = True) -> None:
        """`with_verdict` is False for a stand-in Profile, whose thresholds and K bind nobody."""
        self.verifier, self.pools = verifier, Pools()
        self.observers: list[Callable[[Scored, dict[str, Any]], None]] = []  # each is told of every result
        self._scorer, self._with_verdict, self._bad_lines = TranscriptScorer(verifier), with_verdict, 0
        self._tallies: dict[str, Counter[Any]] = {
            key: Counter() for key in ("verdicts", "decisions", "grades")
        }

    def check(self, lines: Iterable[object]) -> Iterator[dict[str, Any]]:
        for item in self._scorer.score(lines):
            labels = item.labels
            result = {"id": labels.id, "line": labels.line}
            result |= {key: x for key in ("file", "choice") if (x := getattr(labels, key)) is not None}
            if isinstance(item, Refused):
                self._bad_lines += 1
                nothing = dict.fromkeys(("verdict", "decision", "grade", "summary"))
                yield result | nothing | {"findings": [], "error": str(item)}
            else:
                yield self._judge(item, result | {"provider": labels.provider})

    def _verdict(self, scored: Scored, summary: MetricSummary | None) -> Verdict | None:
        """The protocol's verdict is for what a Worker could commit: K raw logprobs at every token."""
        profile, claim = self.verifier.model.profile, scored.examined.claim
        if not (
            self._with_verdict and summary and claim.values and claim.values.top_k == profile.required_top_k
        ):
            return None
        is_whole = scored.whole_rows[: len(claim.emitted)].all()
        if not (is_whole and self.verifier.assessor.reads_as_raw(scored.examined, scored.scores)):
            return None
        verdict = judge(summary, profile.metrics, profile.verification_thresholds)
        return None if claim.is_guess and verdict != Verdict.PASS else verdict

    def _judge(self, item: Scored, result: dict[str, Any]) -> dict[str, Any]:
        profile, assessor = self.verifier.model.profile, self.verifier.assessor
        scored, assessment = item.assessed(assessor)
        summary = scored.summary(profile.metrics)
        if verdict := self._verdict(scored, summary):
            self._tallies["verdicts"][verdict] += 1
        self._tallies["decisions"][assessment.decision] += 1
        self._tallies["grades"][assessment.grade] += 1
        self.pools.add(item, assessment)
        result |= {"verdict": verdict and verdict.value, "summary": summary and summary.model_dump()}
        result |= assessment.model_dump(mode="json", include={"decision", "grade", "findings"})
        for observer in self.observers:
            observer(scored, result)
        return result

    def totals(self) -> dict[str, Any]:
        tallies, providers = self._tallies, self.pools.providers
        kinds = {"verdicts": Verdict, "decisions": Decision, "grades": Grade}
        workers = {
            name: {
                "decision": x.decision.value,
                "tasks": x.record.tasks,
                "evidence": round(x.record.evidence, 3),
            }
            | x.record.model_dump(include={"approved", "needs_review", "rejected", "sampled"})
            for name, x in providers.items()
            if name in self.pools.workers
        }
        return {
            "providers": {name: x.describe(self.verifier.assessor.bounds) for name, x in providers.items()},
            "checked": tallies["decisions"].total(),
            "bad_lines": self._bad_lines,
            **{key: {str(name): tallies[key][name] for name in names} for key, names in kinds.items()},
            "rates": _rates(tallies["verdicts"], Verdict) | _rates(tallies["decisions"], Decision),
            "workers": workers,
            "repeated": sum(providers[name].repeated for name in workers),
            "unpooled": self.pools.unpooled,
        }

    def check_files(
        self, paths: Sequence[Path], advance: Callable[[int], None] = lambda count: None
    ) -> Iterator[dict[str, Any]]:
        """Raises one BadInput, in place of an error for each line, if nothing at all can be judged."""
        results, held = self.check(read_files(paths, advance)), []
        for result in results:
            held.append(result)
            if "error" not in result or len(held) > HELD_BACK:
                yield from held
                yield from results
                return
        names = " and ".join("standard input" if str(path) == "-" else str(path) for path in paths)
        if not held:
            raise BadInput(f"there are no transcripts in {names}")
        others = f" None of the {len(held):,} lines can be judged." if len(held) > 1 else ""
        raise BadInput(f"cannot check {names}: {held[0]['error']}.{others}")


@dataclass(frozen=True, repr=False)
class Checked:
    """What `Verifier.check` gives. The dictionaries are those of `verifier check --json`."""

    results: list[dict[str, Any]]
    totals: dict[str, Any]

    @property
    def providers(self) -> dict[str, dict[str, Any]]:
        return dict(self.totals["providers"])

    @property
    def decision(self) -> Decision:
        return worst_decision(self.totals)

    @classmethod
    def of(cls, verifier: Verifier, source: Path | str | dict[str, Any] | Iterable[object]) -> "Checked":
        checker = Checker(verifier)
        if isinstance(source, Path | str):
            return cls(list(checker.check_files([Path(source)])), checker.totals())
        return cls(list(checker.check([source] if isinstance(source, dict) else source)), checker.totals())


def worst_decision(totals: dict[str, Any]) -> Decision:
    """Of all the providers. Where there is none, nothing was approved."""
    decisions = (Decision(provider["decision"]) for provider in totals["providers"].values())
    return max(decisions, key=list(Decision).index, default=Decision.NEEDS_REVIEW)


def chosen_model(
    profile: ModelProfile | Path | str | None, model: Path | str | None
) -> tuple[ModelProfile, Path | None, bool]:
    """The Profile, the model's folder if one is named, and whether the Profile is only a stand-in.

    `model` is a folder, or a name on the Hugging Face Hub. A bundled model's name selects its Profile.
    """
    folder = Path(model).expanduser() if model else None
    name = str(model) if folder and not folder.is_dir() else None
    if name and (name.startswith(".") or not REPO_ID.fullmatch(name)):
        raise BadInput(f"there is no model folder at {name}, and it is no Hub name of the form owner/name")
    if profile is None and name:
        bundled = (one for one in map(load_profile, bundled_names()) if one.name.lower() == name.lower())
        profile = next(bundled, None)
    if profile is None:
        if not model:
            raise BadInput("give a Profile or a model folder")
        return build_profile(str(model)), None if name else folder, True
    chosen = profile if isinstance(profile, ModelProfile) else load_profile(profile)
    if name:  # a mirror's files are hashed against the manifest like any others
        folder = None if name.lower() == chosen.name.lower() else download(name, None)
    return chosen, folder, False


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
    with ExitStack() as stack:
        verifier, is_stand_in = profile, False
        if not isinstance(verifier, Verifier):
            model, folder, is_stand_in = chosen_model(verifier, model_dir)
            verifier = stack.enter_context(Verifier(model, model_dir=folder, device=device, engine=engine))
        checker = Checker(verifier, with_verdict=not is_stand_in)
        yield from checker.check(lines)
        yield {"totals": checker.totals()}
