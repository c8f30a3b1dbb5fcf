"""Every metric, judgment and consensus case from TrueOpen's own tests."""

from contextlib import nullcontext

import numpy as np
import pytest

from support.shared import vectors
from support.values import values_from_rows
from verifier.errors import EngineFault, InvalidEvidence
from verifier.protocol.comparison import Comparison, compare, list_similarity
from verifier.protocol.generation import FinishReason, finish_reason_fits
from verifier.protocol.judgment import Verdict, Vote, close_round, judge, quorum
from verifier.protocol.profile import MetricSpec, Thresholds
from verifier.protocol.summary import MetricSummary, summarize
from verifier.protocol.values import Values, to_fixed_point

GROUPS = vectors("metric_cases")
COVERED = {"about", "conventions"}


def cases(group):
    COVERED.add(group)
    return pytest.mark.parametrize("case", GROUPS[group], ids=lambda case: case["name"])


def refused_if_upstream_refuses(case, error):
    return pytest.raises(error) if "error" in case else nullcontext()


def similarity(case):
    lists = [np.array(case["input"][side], float).reshape(1, -1, 2) for side in "ab"]
    jaccard, js = list_similarity(*(part for top in lists for part in (top[..., 0].astype(int), top[..., 1])))
    return jaccard[0], js[0]


def real_values(rows, top_k):
    tops = np.array([row.get("top_k") or [[0, 0]] * top_k for row in rows], float).reshape(-1, top_k, 2)
    columns = (np.array([row.get(key, 0) for row in rows], float) for key in ("token_id", "logprob", "rank"))
    missing = np.array([row.get("missing", False) for row in rows], bool)
    return Values.from_logprobs(*columns, tops[..., 0], tops[..., 1], missing)


def comparison(leaves, top_k):
    def column(key, dtype=np.int64):
        numbers = [leaf[key] for leaf in leaves]
        return None if None in numbers else np.array(numbers, dtype)

    keys = (
        "worker_logprob_fp",
        "verifier_logprob_fp",
        "worker_rank",
        "verifier_rank",
        "jaccard_fp",
        "union_js_fp",
    )
    flags = column("missing", bool), column("finite", bool)
    return Comparison(top_k, np.zeros(len(leaves)), *map(column, keys), *flags)


def assert_fields(record, expected):
    assert {key: getattr(record, key) for key in expected} == expected


@cases("fixed_point")
def test_fixed_point(case):
    assert to_fixed_point(case["input"]) == case["expected"]


@cases("jaccard")
def test_jaccard(case):
    assert similarity(case)[0] == case["expected"]


@cases("union_js")
def test_union_js(case):
    js = similarity(case)[1]
    assert np.isnan(js) if "error" in case else abs(js - case["expected"]) <= case["tolerance"]


@cases("compare_real_values")
def test_compare_real_values(case):
    given = case["input"]
    sides = [real_values(given[side], given["required_top_k"]) for side in ("worker", "verifier")]
    with refused_if_upstream_refuses(case, InvalidEvidence):
        # Two cases compare a shorter list than they hold, which no Profile may ask for.
        cut = given["spec"]["compared_top_k"]
        for values in sides:
            object.__setattr__(values, "top_ids", values.top_ids[:, :cut])
            object.__setattr__(values, "top_logprob_fp", values.top_logprob_fp[:, :cut])
        leaves = compare(*sides, MetricSpec(**given["spec"]))
        for position, expected in enumerate(case["expected"]):
            for key, value in expected.items():
                absent = key in ("jaccard_fp", "union_js_fp") and not leaves.finite[position]
                found = None if absent else getattr(leaves, key)[position]
                assert found is not None if value == "<present>" else found == value


@cases("value_leaves_to_summary")
def test_value_leaves_to_summary(case):
    given, keys = case["input"], ("token_id", "logprob_fp", "rank", "top_k", "missing", "finite")
    spec = MetricSpec(**given["spec"])
    sides = [
        values_from_rows([[r[key] for key in keys] for r in given[s]], 1) for s in ("worker", "verifier")
    ]
    with refused_if_upstream_refuses(case, EngineFault):
        summary = summarize(compare(*sides, spec), spec)
        assert summary.leaf_count == len(given["worker"])
        assert_fields(summary, case["expected"])


@cases("leaf_derived_fields")
def test_leaf_derived_fields(case):
    leaves = comparison([case["input"]["leaf"]], case["input"]["required_top_k"])
    assert {key: getattr(leaves, key)[0] for key in case["expected"]} == case["expected"]


@cases("summary")
def test_summary(case):
    given = case["input"]
    with refused_if_upstream_refuses(case, ValueError):
        summary = summarize(comparison(given["leaves"], given["required_top_k"]), MetricSpec(**given["spec"]))
        assert_fields(summary, case["expected"])
        assert summary.hash().hex() == case.get("metric_summary_hash", summary.hash().hex())


@cases("judgment")
def test_judgment(case):
    given = case["input"]
    arguments = (
        MetricSummary(**given["summary"]),
        MetricSpec(**given["spec"]),
        Thresholds(**given["thresholds"]),
    )
    with refused_if_upstream_refuses(case, InvalidEvidence):
        assert judge(*arguments) == case["expected"]


@cases("quorum")
def test_quorum(case):
    with refused_if_upstream_refuses(case, ValueError):
        assert quorum(case["input"]) == case["expected"]


@cases("consensus")
def test_consensus(case):
    votes = {s["index"]: Vote(Verdict(s["verdict"]), s["count"]) for s in case["input"]["samples"]}
    expected = {key: tuple(value) if key == "members" else value for key, value in case["expected"].items()}
    assert_fields(close_round(case["input"]["selected"], votes), expected)


@cases("finish_reason")
def test_finish_reason(case):
    given = case["input"]
    reason = FinishReason.__members__.get(given["reason"])
    settings = given["generated"], given["max_output_tokens"], given["stop_token_ids"]
    assert (reason is not None and finish_reason_fits(reason, *settings, eos_token_ids=[5])) == case[
        "expected"
    ]


def test_no_group_of_cases_is_left_out():
    assert set(GROUPS) == COVERED
