"""Fit a Profile's bounds, and measure them on prompts that the fit did not see."""

import hashlib
import json
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from random import Random
from typing import Any

from verifier.errors import BadInput
from verifier.files import write_file
from verifier.models.profiles import ModelProfile
from verifier.protocol.judgment import Verdict, judge
from verifier.stored import write_document
from verifier.task.assessment.assessor import Assessor
from verifier.task.assessment.bounds import BOUNDS_FILE, DEFAULT_REJECTION_RATE, MAX_REJECTION_RATE, Bounds
from verifier.task.assessment.logprobs import OPENING
from verifier.task.assessment.pool import WorkerRecord
from verifier.task.assessment.record import Assessment, Decision
from verifier.task.pipeline import Verifier
from verifier.task.transcripts.fitting import Sample, fit_bounds, fit_thresholds, require_enough
from verifier.task.transcripts.plot import calibration_plot
from verifier.task.transcripts.scoring import Refused, TranscriptScorer

REPORT_FILE, PLOT_FILE = "calibration.json", "calibration.svg"
MAX_FOLDS, MAX_CLASSES = 20, 64
POOLED_TASKS, POOLED_DRAWS = 8, 200


@dataclass(frozen=True, repr=False)
class HeldOut:
    """A transcript, judged under bounds that were fitted without its prompt."""

    sample: Sample
    verdict: Verdict | None
    assessment: Assessment


def _kind(sample: Sample) -> str:
    return sample.scored.labels.kind or "honest"


def _is_honest(sample: Sample) -> bool:
    return _kind(sample).partition("/")[0].strip().lower() == "honest"


def share(count: int, total: int) -> dict[str, Any]:
    """With Wilson's 95% interval."""
    rate, weight = count / total, 1.96**2 / total
    centre, reach = rate + weight / 2, math.sqrt(weight * (rate * (1 - rate) + weight / 4))
    low, high = ((centre + sign * reach) / (1 + weight) for sign in (-1, 1))
    return {"count": count, "rate": round(rate, 4), "interval": [abs(round(low, 4)), round(high, 4)]}


def _pooled_rejections(assessments: Sequence[Assessment]) -> float | None:
    """The share of Workers that are rejected, when each is a random draw of these sampled Tasks."""
    sampled = [assessment for assessment in assessments if assessment.sampling_evidence is not None]
    if len(sampled) < POOLED_TASKS:
        return None
    random = Random(0)
    draws = (random.sample(sampled, POOLED_TASKS) for _ in range(POOLED_DRAWS))
    records = (reduce(WorkerRecord.with_task, tasks, WorkerRecord()) for tasks in draws)
    return sum(record.decision == Decision.REJECTED for record in records) / POOLED_DRAWS


def _class_report(results: Sequence[HeldOut]) -> dict[str, Any]:
    counts = Counter(str(label) for r in results for label in (r.verdict, r.assessment.decision))
    return {
        "honest": _is_honest(results[0].sample),
        "transcripts": len(results),
        **{str(name): share(counts[name], len(results)) for name in (*Verdict, *Decision)},
        "not_approved": share(len(results) - counts[Decision.APPROVED], len(results)),
        "pooled_rejected": _pooled_rejections([result.assessment for result in results]),
    }


@dataclass(frozen=True, repr=False)
class Calibration:
    earlier: ModelProfile
    earlier_bounds: Bounds
    model: ModelProfile
    bounds: Bounds
    held_out: list[HeldOut]
    stack: dict[str, str]

    def classes(self) -> dict[str, list[HeldOut]]:
        """Outputs of 16 tokens or more, by what the Worker really did, the honest first."""
        classes = defaultdict(list)
        for result in sorted(self.held_out, key=lambda r: (not _is_honest(r.sample), _kind(r.sample))):
            if result.sample.tokens >= OPENING:
                classes[_kind(result.sample)].append(result)
        return classes

    def report(self) -> dict[str, Any]:
        def bounds(model: ModelProfile, assessment: Bounds) -> dict[str, Any]:
            thresholds = model.profile.verification_thresholds
            return {"thresholds": thresholds.model_dump(), "assessment": assessment.model_dump(mode="json")}

        return {
            "format": "verifier-calibration",
            "version": 1,
            "model": self.model.name,
            "stack": self.stack,
            **bounds(self.model, self.bounds),
            "earlier": bounds(self.earlier, self.earlier_bounds),
            "classes": {name: _class_report(results) for name, results in self.classes().items()},
        }

    def save(self, folder: Path) -> None:
        require_new_folder(folder)
        report = self.report()
        figures = {
            name: [result.sample.statistics["model"] for result in results if result.sample.statistics]
            for name, results in self.classes().items()
        }
        plot = calibration_plot(self.model.name, report["classes"], figures, self.bounds.model)
        write_file(folder / REPORT_FILE, json.dumps(report, indent=2).encode() + b"\n", mode=0o644)
        write_file(folder / PLOT_FILE, plot, mode=0o644)
        write_document(self.bounds, folder / BOUNDS_FILE, mode=0o644)
        self.model.save(folder)


def require_new_folder(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(
            f"{folder} is not an empty folder; calibration never replaces a Profile, so choose another"
        )


def _cross_validate(
    samples: list[Sample], fit: Callable[[list[Sample]], tuple[ModelProfile, Bounds]], assessor: Assessor
) -> Iterator[HeldOut]:
    # Prompts that can be fitted are dealt out first, so that no fold holds most of them.
    fitted = {sample.prompt for sample in samples if _is_honest(sample) and sample.is_fittable}
    prompts = sorted({s.prompt for s in samples}, key=lambda p: (p not in fitted, hashlib.sha256(p).digest()))
    fold_of = {prompt: number % MAX_FOLDS for number, prompt in enumerate(prompts)}
    fits = [
        fit([sample for sample in samples if _is_honest(sample) and fold_of[sample.prompt] != fold])
        for fold in range(min(MAX_FOLDS, len(prompts)))
    ]
    for sample in samples:
        model, bounds = fits[fold_of[sample.prompt]]
        profile, scored = model.profile, sample.scored
        summary = sample.summary
        verdict = judge(summary, profile.metrics, profile.verification_thresholds) if summary else None
        yield HeldOut(sample, verdict, assessor.conclude(scored.examined, scored.scores, bounds))


def calibrate(
    lines: Iterable[object],
    verifier: Verifier,
    *,
    rate: float = DEFAULT_REJECTION_RATE,
    keep_thresholds: bool = False,
    on_bad_line: Callable[[str], None] | None = None,
) -> Calibration:
    """Lines whose `class` is absent or "honest" are fitted. The others only measure detection.

    A bad line raises BadInput, unless `on_bad_line` takes its message.
    """
    if not 1e-9 <= rate <= MAX_REJECTION_RATE:
        raise BadInput(f"the false-rejection rate is {rate}; it must be from 1e-9 to {MAX_REJECTION_RATE}")
    earlier, samples = verifier.model, []
    for item in TranscriptScorer(verifier).score(lines):
        if not isinstance(item, Refused):
            samples.append(Sample.of(item, earlier))
        elif on_bad_line:
            on_bad_line(str(item))
        else:
            raise BadInput(str(item))
    if (classes := len(set(map(_kind, samples)))) > MAX_CLASSES:
        raise BadInput(f"the lines name {classes:,} classes and variants; the limit is {MAX_CLASSES}")
    honest = list(filter(_is_honest, samples))
    if samples and not honest:
        raise BadInput(
            f'only lines whose `class` is "honest" or absent are fitted, and all {len(samples):,} name '
            f"another, such as {_kind(samples[0])!r}"
        )
    require_enough(honest, earlier.profile.required_top_k)

    def fit(honest: list[Sample]) -> tuple[ModelProfile, Bounds]:
        model = earlier if keep_thresholds else earlier.with_thresholds(fit_thresholds(honest, earlier, rate))
        return model, fit_bounds(honest, earlier, rate, verifier.assessor)

    held_out = list(_cross_validate(samples, fit, verifier.assessor))
    return Calibration(earlier, verifier.assessor.bounds, *fit(honest), held_out, verifier.scorer.info.stack)
