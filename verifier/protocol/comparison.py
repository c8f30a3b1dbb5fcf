"""The per-position comparison of a Worker's values with a Verifier's.

It is total: whatever int64 values a Worker committed, every position gets a legal result. The
reference aborts on some of them, after it has committed, and is jailed for not revealing.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from verifier.errors import EngineFault, require
from verifier.protocol.layouts import Array
from verifier.protocol.profile import MetricSpec
from verifier.protocol.values import SCALE, Values, to_fixed_point

MAX_JS = float(np.log(2))
_BLOCK_ENTRIES = 1 << 14  # keeps the temporaries in the CPU's cache


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """The numbers of each metric leaf, as [n] arrays. They are zero where a leaf is not finite."""

    top_k: int
    token_ids: NDArray[np.uint32]
    worker_logprob_fp: NDArray[np.int64]
    verifier_logprob_fp: NDArray[np.int64]
    worker_rank: NDArray[np.uint32]
    verifier_rank: NDArray[np.uint32]
    jaccard_fp: NDArray[np.int64] | None  # None when the Profile turns it off
    union_js_fp: NDArray[np.int64] | None
    missing: NDArray[np.bool_]
    finite: NDArray[np.bool_]
    saturated: bool = False  # as in receipts of version 1, whose differences stop at the largest int64

    def __len__(self) -> int:
        return len(self.token_ids)

    @property
    def abs_diff_fp(self) -> NDArray[np.uint64]:
        """Exact: the difference of two int64 values always fits, and the chain can check it."""
        larger = np.maximum(self.worker_logprob_fp, self.verifier_logprob_fp).astype(np.uint64)
        smaller = np.minimum(self.worker_logprob_fp, self.verifier_logprob_fp).astype(np.uint64)
        return (larger - smaller).clip(max=2**63 - 1) if self.saturated else larger - smaller

    @property
    def rank_delta(self) -> NDArray[np.int64]:
        worker, verifier = (
            np.where(rank == 0, self.top_k + 1, rank).astype(np.int64)
            for rank in (self.worker_rank, self.verifier_rank)
        )
        return verifier - worker


def shared_tokens(first_ids: Array, second_ids: Array) -> tuple[Array, Array, Array]:
    """For each token that both [n, K] lists hold: its row, and its column in each."""
    width = first_ids.shape[1]
    keys = np.concatenate([first_ids, second_ids], axis=1, dtype=np.int64) << 16
    keys |= np.arange(keys.shape[1])
    keys.sort(axis=1)  # a shared token is now two neighbours, the first list's leading
    ids = keys >> 16
    row, place = np.nonzero(ids[:, 1:] == ids[:, :-1])
    return row, keys[row, place] & 0xFFFF, (keys[row, place + 1] & 0xFFFF) - width


def list_similarity(a_ids: Array, a_logprob: Array, b_ids: Array, b_logprob: Array) -> tuple[Array, Array]:
    """Jaccard, and Jensen-Shannon over the union, of lists of distinct tokens. JS is NaN where undefined."""
    count = len(a_ids)
    row, a_column, b_column = shared_tokens(a_ids, b_ids)
    shared = np.bincount(row, minlength=count)
    union = a_ids.shape[1] + b_ids.shape[1] - shared
    js = np.zeros(count)
    with np.errstate(all="ignore"):
        a_weight, b_weight = np.exp(a_logprob), np.exp(b_logprob)
        a_sum, b_sum = a_weight.sum(axis=1), b_weight.sum(axis=1)
        p, q = a_weight / a_sum[:, None], b_weight / b_sum[:, None]
        both = p[row, a_column] + q[row, b_column]
        for side, column in ((p, a_column), (q, b_column)):
            twice_mean = side.copy()
            twice_mean[row, column] = both
            js += np.where(side > 0, 0.5 * side * np.log(2 * side / twice_mean), 0).sum(axis=1)
        defined = (a_sum > 0) & (b_sum > 0) & np.isfinite(a_sum) & np.isfinite(b_sum)
        return np.where(union > 0, shared / union, 1.0), np.where(defined, js, np.nan)


def _ratios(worker: Values, verifier: Values, finite: Array) -> tuple[Array, Array]:
    jaccard, js = np.zeros(len(finite)), np.zeros(len(finite))
    positions = np.flatnonzero(finite)
    step = _BLOCK_ENTRIES // worker.top_k
    for start in range(0, len(positions), step):
        rows = positions[start : start + step]
        jaccard[rows], js[rows] = list_similarity(
            worker.top_ids[rows],
            worker.top_logprob_fp[rows] / SCALE,
            verifier.top_ids[rows],
            verifier.top_logprob_fp[rows] / SCALE,
        )
    return to_fixed_point(jaccard), to_fixed_point(np.where(np.isnan(js), MAX_JS, js))


def require_same_tokens(values: Values, token_ids: Array) -> None:
    require(
        len(values) == len(token_ids), "values-tokens", f"{len(token_ids)} tokens but {len(values)} leaves"
    )
    differs = np.flatnonzero(values.token_ids != token_ids)
    require(
        not len(differs), "values-tokens", f"leaves {differs[:3]} name tokens that were not generated there"
    )


def compare(worker: Values | None, verifier: Values, spec: MetricSpec) -> Comparison:
    """With no Worker values, every position is missing."""
    if worker is None:
        worker = Values.all_missing(verifier.token_ids, verifier.top_k)
    require_same_tokens(worker, verifier.token_ids)
    finite = worker.finite & verifier.finite
    if worker.finite.any() and not finite.any():
        raise EngineFault("we have no value at any position where the Worker has one")
    ranked = finite & spec.compare_rank_delta
    jaccard, js = _ratios(worker, verifier, finite)
    return Comparison(
        top_k=verifier.top_k,
        token_ids=verifier.token_ids,
        worker_logprob_fp=worker.logprob_fp * finite,
        verifier_logprob_fp=verifier.logprob_fp * finite,
        worker_rank=worker.rank * ranked,
        verifier_rank=verifier.rank * ranked,
        jaccard_fp=jaccard if spec.compare_topk_jaccard else None,
        union_js_fp=js if spec.compare_union_js else None,
        missing=worker.missing | verifier.missing,
        finite=finite,
    )
