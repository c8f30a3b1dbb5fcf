"""The chain's judgment: one summary's verdict, and a round's outcome."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from verifier.errors import require
from verifier.protocol.profile import MetricSpec, Thresholds
from verifier.protocol.summary import MetricSummary
from verifier.protocol.values import SCALE


class Verdict(StrEnum):
    PASS = "PASS"
    REJECT = "REJECT"
    INCONCLUSIVE = "INCONCLUSIVE"


@dataclass(frozen=True)
class Metric:
    """A judged field of the summary, with the names of its switch and its two bounds."""

    label: str
    name: str
    switch: str
    is_rate: bool = False
    higher_is_better: bool = False

    @property
    def field(self) -> str:
        return f"{self.name}_fp_1e6"

    @property
    def pass_field(self) -> str:
        return f"pass_{self.name}_{'min' if self.higher_is_better else 'max'}"

    @property
    def reject_field(self) -> str:
        return f"reject_{self.name}_{'max' if self.higher_is_better else 'min'}"

    def bounds(self, thresholds: Thresholds) -> tuple[int, int]:
        return getattr(thresholds, self.pass_field), getattr(thresholds, self.reject_field)

    def verdict(self, value: int, thresholds: Thresholds) -> Verdict:
        sign = -1 if self.higher_is_better else 1
        pass_bound, reject_bound = self.bounds(thresholds)
        if sign * value >= sign * reject_bound:
            return Verdict.REJECT
        return Verdict.PASS if sign * value <= sign * pass_bound else Verdict.INCONCLUSIVE


METRICS = (
    Metric("mean logprob difference", "mean_abs_logprob_diff", "compare_logprob_diff"),
    Metric("p95 logprob difference", "abs_logprob_diff_p95", "compare_logprob_diff"),
    Metric("p99 logprob difference", "abs_logprob_diff_p99", "compare_logprob_diff"),
    Metric("rank difference rate", "rank_delta_nonzero_rate", "compare_rank_delta", is_rate=True),
    Metric("top-k Jaccard mean", "topk_jaccard_mean", "compare_topk_jaccard", True, higher_is_better=True),
    Metric("union JS p99", "union_js_p99", "compare_union_js", is_rate=True),
)


def enabled_metrics(spec: MetricSpec) -> list[Metric]:
    return [metric for metric in METRICS if getattr(spec, metric.switch)]


def _require_ordered_bounds(spec: MetricSpec, thresholds: Thresholds) -> None:
    for metric in enabled_metrics(spec):
        bounds = metric.bounds(thresholds)
        beyond = metric.verdict(bounds[0], thresholds) == Verdict.PASS
        require(beyond, "thresholds", f"{metric.reject_field} is not strictly beyond {metric.pass_field}")
        require(
            not metric.is_rate or max(bounds) <= SCALE, "thresholds", f"a bound on {metric.name} exceeds 1"
        )


def require_judgeable(spec: MetricSpec, thresholds: Thresholds) -> None:
    """Refuse settings under which the chain would give no verdict on a summary built the reference's way."""
    _require_ordered_bounds(spec, thresholds)
    require(spec.compare_logprob_diff, "profile-support", "compare_logprob_diff is off")
    js_alone = spec.compare_union_js and not spec.compare_topk_jaccard
    require(not js_alone, "profile-support", "compare_union_js is on without compare_topk_jaccard")


def judge(summary: MetricSummary, spec: MetricSpec, thresholds: Thresholds) -> Verdict:
    _require_ordered_bounds(spec, thresholds)
    stray_ranks = summary.compared_rank_count and not spec.compare_rank_delta
    stray_lists = summary.compared_topk_count and not spec.compare_topk_jaccard
    require(not (stray_ranks or stray_lists), "summary", "a disabled metric has a count")
    verdicts = set()
    for metric in METRICS:
        value = getattr(summary, metric.field)
        if getattr(spec, metric.switch):
            require(value is not None, "summary", f"{metric.field} is absent")
            require(not metric.is_rate or value <= SCALE, "summary", f"{metric.field} exceeds 1")
            verdicts.add(metric.verdict(value, thresholds))
        else:
            unset = 0 if MetricSummary.model_fields[metric.field].is_required() else None
            require(value == unset, "summary", f"{metric.field} is filled, but disabled")
    if Verdict.REJECT in verdicts:
        return Verdict.REJECT
    complete = (
        summary.finite_count >= thresholds.pass_min_finite_count
        and summary.missing_compared_count <= thresholds.pass_max_missing_compared_count
    )
    return Verdict.PASS if complete and Verdict.INCONCLUSIVE not in verdicts else Verdict.INCONCLUSIVE


@dataclass(frozen=True)
class Vote:
    verdict: Verdict
    count: int  # work units: the summary's leaf count


@dataclass(frozen=True)
class RoundOutcome:
    verdict: str
    failure_class: str
    count: int = 0
    members: tuple[int, ...] = ()  # the winning cluster, as places in the list of selected Verifiers


def quorum(selected: int) -> int:
    """Two thirds, rounded up."""
    if selected < 1:
        raise ValueError("a round has at least one Verifier")
    return (2 * selected + 2) // 3


def close_round(selected: int, votes: Mapping[int, Vote]) -> RoundOutcome:
    """The two gates: a quorum must reveal, and a quorum must share a verdict and a count."""
    needed = quorum(selected)
    if len(votes) < needed:
        return RoundOutcome("VERIFY_FAILED", "INSUFFICIENT_VERIFIER")
    clusters = defaultdict(list)
    for index, vote in sorted(votes.items()):
        clusters[vote].append(index)
    for vote, members in clusters.items():
        if len(members) >= needed and vote.verdict == Verdict.PASS:
            return RoundOutcome("PASS", "NONE", vote.count, tuple(members))
        if len(members) >= needed and vote.verdict == Verdict.REJECT:
            return RoundOutcome("FAIL", "METRIC_THRESHOLD_BREACH", vote.count, tuple(members))
    return RoundOutcome("NO_CONSENSUS", "OBJECTIVE_FAULT")
