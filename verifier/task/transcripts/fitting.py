"""Bounds from honest transcripts: the protocol's, and the assessment's.

A false-rejection rate lies beyond what a few dozen transcripts can show, so each bound extrapolates
from the upper half of the honest values, and never falls below their own quantile.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from verifier.errors import BadInput
from verifier.models.profiles import ModelProfile
from verifier.protocol.framing import MAX_U32
from verifier.protocol.judgment import enabled_metrics
from verifier.protocol.layouts import Array
from verifier.protocol.profile import Thresholds
from verifier.protocol.summary import MetricSummary
from verifier.protocol.values import SCALE
from verifier.task.assessment.assessor import Assessor
from verifier.task.assessment.bounds import REJECTING_TESTS, Bounds, Fit, Limit
from verifier.task.assessment.logprobs import OPENING, ours_at, statistic
from verifier.task.assessment.record import Status
from verifier.task.assessment.sampling import is_greedy
from verifier.task.transcripts.scoring import Scored

MIN_PROMPTS = 6
REVIEWS_PER_REJECTION = 10  # a review costs less than a rejection, so its bound is fitted for a higher rate
# Over the fit, for prompts and engines unlike the sample's. `level` only guards what centring hides.
REVIEW_MARGINS = {"model": 1.15, "opening": 1.15, "level": 1.5, "spike": 1.25}
PASS_MARGIN = 1.5  # over the fit; a missed PASS costs the Worker its pay
REJECT_MARGIN = 1.5  # over the review bound; tails are heavier than a small sample shows
PROTOCOL_REJECT_MARGIN = 2.0  # over the PASS bound; a REJECT costs the Worker its bond
FLOOR = 0.005  # nats or a share; a sample from one deterministic engine may show no noise at all
# One tie moves these two by a whole step: the floors allow two ranks in six, and a swap in every list.
FLOORS = {"rank_delta_nonzero_rate": 0.34, "topk_jaccard_mean": 0.15}
# What they take in place of PASS_MARGIN. Most rank rates are zero, which no bell curve describes.
TAIL_MARGINS = {"rank_delta_nonzero_rate": 0.0, "topk_jaccard_mean": 1.0}
CLOSE = 1.0  # nats between two tokens that noise might reorder
FLIP_MARGIN = 1.6  # over the mean error of those gaps, since a record's bets run for a Worker's whole life


@dataclass(frozen=True, repr=False)
class Sample:
    """One transcript's figures, which do not depend on any bound."""

    scored: Scored
    prompt: bytes
    summary: MetricSummary | None
    statistics: dict[str, float]  # empty unless every position has a full row
    gap_errors: Array  # how far the Worker and we disagree on the lead of its best token, where that is close
    _replays: dict[float, bool | None] = field(default_factory=dict)  # by `logit_gap`, which few folds change

    @classmethod
    def of(cls, scored: Scored, model: ModelProfile) -> "Sample":
        examined, scores, claimed = scored.examined, scored.scores, scored.examined.claim.values
        prompt, errors = examined.claim.prompt.tobytes(), examined.errors(scores)
        if not (claimed and scores and errors and claimed.top_k == model.profile.required_top_k):
            return cls(scored, prompt, None, {}, np.zeros(0))
        summary = scored.summary(model.profile.metrics)
        if summary is None or len(errors.positions) < len(claimed):
            return cls(scored, prompt, summary, {}, np.zeros(0))
        ours, theirs = (
            -np.diff(ours_at(claimed, scores)[:, :2]),
            -np.diff(claimed.top_logprob_fp[:, :2] / SCALE),
        )
        figures = {name: statistic(name, series) for name, series in errors.series().items()}
        return cls(scored, prompt, summary, figures, np.abs(ours - theirs)[theirs < CLOSE])

    def replays(self, assessor: Assessor, bounds: Bounds) -> bool | None:
        """Whether a known sampler fits. None where there is no seed to replay."""
        claim = self.scored.examined.claim
        if claim.seed is None or not claim.sampling or is_greedy(claim.sampling):
            return None
        if bounds.logit_gap not in self._replays:
            expecting = bounds.replace(seeds_replay=True)
            seed = assessor.conclude(self.scored.examined, self.scored.scores, expecting).finding("seed")
            self._replays[bounds.logit_gap] = (
                None if seed.status == Status.UNCHECKED else seed.statistic is not None
            )
        return self._replays[bounds.logit_gap]

    @property
    def tokens(self) -> int:
        return len(self.scored.examined.claim.generated)

    @property
    def is_fittable(self) -> bool:
        return bool(self.statistics) and self.tokens >= OPENING


def _quantile(values: Sequence[float] | Array, rate: float) -> float:
    return float(np.quantile(values, 1 - rate, method="higher"))


def upper_bound(values: Sequence[float], prompts: int, rate: float) -> float:
    """What a new prompt's value exceeds at this rate, if square roots are normal above their median.

    Transcripts of one prompt are alike, so the prompts count as the sample: few of them widen the
    bound as Student's t does.
    """
    roots = np.sqrt(values)
    centre = float(np.median(roots))
    spread = math.sqrt(2 * np.mean((roots - centre).clip(min=0) ** 2))
    z = NormalDist().inv_cdf(1 - rate)
    t = z * (1 + (z * z + 1) / (4 * (prompts - 1))) * math.sqrt(1 + 1 / prompts)
    return max((centre + t * spread) ** 2, _quantile(values, rate), FLOOR)


def _prompt_count(samples: Sequence[Sample]) -> int:
    return len({sample.prompt for sample in samples})


def require_enough(honest: Sequence[Sample], top_k: int) -> None:
    """One more than a fit needs, so that a prompt can be held out."""
    if (prompts := _prompt_count([sample for sample in honest if sample.is_fittable])) <= MIN_PROMPTS:
        raise BadInput(
            f"calibration needs honest transcripts of {MIN_PROMPTS + 1} prompts or more, each with at least "
            f"{OPENING} tokens and the top {top_k} logprobs throughout; there are {prompts}"
        )


def _flip_scale(samples: Sequence[Sample]) -> float | None:
    """From the noisier half of the transcripts, so that an engine like ours does not hide one unlike it."""
    errors = sorted((sample.gap_errors for sample in samples if len(sample.gap_errors)), key=np.mean)
    if not errors:
        return None
    # A logistic variable's mean distance from zero is 2 ln 2 times its scale.
    return round(max(FLIP_MARGIN * np.concatenate(errors[len(errors) // 2 :]).mean() / math.log(4), FLOOR), 4)


def _do_seeds_replay(honest: Sequence[Sample], assessor: Assessor, bounds: Bounds) -> bool:
    tried = [sample for sample in honest if sample.replays(assessor, bounds) is not None]
    is_enough = _prompt_count([sample for sample in tried if sample.tokens >= OPENING]) >= MIN_PROMPTS
    return is_enough and all(sample.replays(assessor, bounds) for sample in tried)


def fit_bounds(honest: Sequence[Sample], model: ModelProfile, rate: float, assessor: Assessor) -> Bounds:
    samples = [sample for sample in honest if sample.is_fittable]
    prompts, limits = _prompt_count(samples), {}
    for name, margin in REVIEW_MARGINS.items():
        values = [sample.statistics[name] for sample in samples]
        review = margin * upper_bound(values, prompts, REVIEWS_PER_REJECTION * rate)
        reject = max(upper_bound(values, prompts, rate / REJECTING_TESTS), REJECT_MARGIN * review)
        if name == "spike":  # a maximum grows with the output's length, so it takes the wider bound
            limits[name] = Limit(review=round(reject, 4))
        else:
            limits[name] = Limit(review=round(review, 4), reject=round(reject, 4))
    gap_errors = np.concatenate([np.zeros(1), *(sample.gap_errors for sample in samples)])
    gap = max(1.1 * _quantile(gap_errors, rate), 4 * limits["model"].review)
    fit = Fit(
        weight_digest=model.manifest.artifacts.model_weight_digest,
        top_k=model.profile.required_top_k,
        false_rejection_rate=rate,
        transcripts=len(samples),
        prompts=prompts,
    )
    noise = {"logit_gap": round(gap, 4), "flip_scale": _flip_scale(samples)}
    bounds = Bounds.model_validate({"fit": fit, **noise, **limits})
    return bounds.replace(seeds_replay=_do_seeds_replay(honest, assessor, bounds))


def fit_thresholds(honest: Sequence[Sample], model: ModelProfile, rate: float) -> Thresholds:
    """The two counts stay as they are, and outputs too short to PASS take no part."""
    thresholds = model.profile.verification_thresholds
    shortest = min(thresholds.pass_min_finite_count, OPENING)
    samples = [sample for sample in honest if sample.statistics and sample.tokens >= shortest]
    changes = {}
    for metric in enabled_metrics(model.profile.metrics):
        values = [getattr(sample.summary, metric.field) / SCALE for sample in samples]
        errors = [1 - value for value in values] if metric.higher_is_better else values
        tail = TAIL_MARGINS.get(metric.name, PASS_MARGIN) * upper_bound(errors, _prompt_count(samples), rate)
        bound = max(tail, 1.25 * _quantile(errors, rate), FLOORS.get(metric.name, 0))
        ceiling = SCALE if metric.is_rate else MAX_U32
        passing, rejecting = (math.ceil(1000 * x) * 1000 for x in (bound, PROTOCOL_REJECT_MARGIN * bound))
        pair = min(passing, ceiling - 1), min(rejecting, ceiling)
        for name, value in zip((metric.pass_field, metric.reject_field), pair, strict=True):
            changes[name] = SCALE - value if metric.higher_is_better else value
    return thresholds.replace(**changes)
