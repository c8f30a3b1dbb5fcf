"""MetricSummaryV1: the ten numbers that the chain judges. Integer arithmetic only."""

import numpy as np

from verifier.protocol.comparison import Comparison
from verifier.protocol.framing import MAX_U32, frame, hash_fields, optional, u32
from verifier.protocol.layouts import Array
from verifier.protocol.profile import MetricSpec
from verifier.protocol.records import U32, Record
from verifier.protocol.values import SCALE


class MetricSummary(Record):
    finite_count: U32
    missing_compared_count: U32
    mean_abs_logprob_diff_fp_1e6: U32
    abs_logprob_diff_p95_fp_1e6: U32
    abs_logprob_diff_p99_fp_1e6: U32
    rank_delta_nonzero_rate_fp_1e6: U32
    topk_jaccard_mean_fp_1e6: U32 | None = None
    union_js_p99_fp_1e6: U32 | None = None
    compared_topk_count: U32
    compared_rank_count: U32

    @property
    def leaf_count(self) -> int:
        return self.finite_count + self.missing_compared_count

    def encode(self) -> bytes:
        ratios = self.topk_jaccard_mean_fp_1e6, self.union_js_p99_fp_1e6
        return frame(
            u32(self.finite_count),
            u32(self.missing_compared_count),
            u32(self.mean_abs_logprob_diff_fp_1e6),
            u32(self.abs_logprob_diff_p95_fp_1e6),
            u32(self.abs_logprob_diff_p99_fp_1e6),
            u32(self.rank_delta_nonzero_rate_fp_1e6),
            *(optional(None if ratio is None else u32(ratio)) for ratio in ratios),
            u32(self.compared_topk_count),
            u32(self.compared_rank_count),
        )

    def hash(self) -> bytes:
        return hash_fields("TRUEOPEN_METRIC_SUMMARY_V1", self.encode())


def _mean(numbers: Array) -> int:
    """Rounded half up. Summed as Python integers, which cannot overflow."""
    return int(2 * sum(numbers.tolist()) + len(numbers)) // (2 * len(numbers))


def _percentile(numbers: Array, percent: int) -> int:
    place = (percent * len(numbers) + 99) // 100 - 1
    return int(np.partition(numbers, place)[place])


def summarize(leaves: Comparison, spec: MetricSpec) -> MetricSummary:
    """As the reference does it, which the chain's judge refuses under some flags: see `require_judgeable`."""
    finite = leaves.finite
    count = int(finite.sum())
    if count:
        diffs = leaves.abs_diff_fp[finite]
        mean, p95, p99 = (
            min(x, MAX_U32) for x in (_mean(diffs), _percentile(diffs, 95), _percentile(diffs, 99))
        )
        rank_rate = _mean(SCALE * (leaves.rank_delta[finite] != 0))
        jaccard = None if leaves.jaccard_fp is None else _mean(leaves.jaccard_fp[finite])
        js = None if leaves.union_js_fp is None else _percentile(leaves.union_js_fp[finite], 99)
    else:
        # With leaves but nothing to compare, every metric takes its worst value.
        mean = p95 = p99 = MAX_U32 if len(leaves) else 0
        rank_rate = js = SCALE if len(leaves) else 0
        jaccard = 0
    if (spec.compare_topk_jaccard and jaccard is None) or (spec.compare_union_js and js is None):
        raise ValueError("the leaves lack a ratio that the Profile compares")
    return MetricSummary(
        finite_count=count,
        missing_compared_count=len(leaves) - count,
        mean_abs_logprob_diff_fp_1e6=mean,
        abs_logprob_diff_p95_fp_1e6=p95,
        abs_logprob_diff_p99_fp_1e6=p99,
        rank_delta_nonzero_rate_fp_1e6=rank_rate if spec.compare_rank_delta else 0,
        topk_jaccard_mean_fp_1e6=jaccard if spec.compare_topk_jaccard else None,
        union_js_p99_fp_1e6=js if spec.compare_union_js else None,
        compared_topk_count=count if spec.compare_topk_jaccard or spec.compare_union_js else 0,
        compared_rank_count=count if spec.compare_rank_delta else 0,
    )
