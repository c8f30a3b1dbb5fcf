"""The chain's value-contradiction rules: they convict each listed fault, and never our own reveals."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.values import random_values
from verifier.devnet.commit import Generation, commit_task
from verifier.errors import InvalidEvidence
from verifier.models.profiles import load_profile
from verifier.protocol.addresses import address_text
from verifier.protocol.generation import FinishReason
from verifier.protocol.judgment import Verdict
from verifier.protocol.metric_tree import Binding, metric_leaf_hashes, metric_root
from verifier.protocol.result import build_result
from verifier.protocol.value_evidence import CommittedLeaves, ContradictionKind, judge_evidence
from verifier.protocol.values import Values, verifier_value_root

PROFILE = load_profile("smollm2-135m").profile
K, VERIFIER = PROFILE.required_top_k, address_text(bytes(range(20)))
WORKER_INVALID, MISMATCH = ContradictionKind.WORKER_VALUES_INVALID, ContradictionKind.VERIFIER_VALUE_MISMATCH


def consistent(seed, count=5, **options):
    """Each emitted token is the second of its list."""
    values = random_values(seed, np.full(count, 100), K, **options)
    values.top_logprob_fp[:] = np.sort(values.top_logprob_fp)[:, ::-1]
    values.top_ids[values.finite, 1], values.rank[:] = 100, 2 * values.finite
    values.logprob_fp[:] = values.top_logprob_fp[:, 1]
    return values


def facts_of(worker):
    generation = Generation(b"", [1], worker.token_ids, worker, b"", FinishReason.USER_STOP, 99)
    return commit_task(generation, PROFILE).facts


def revealed(worker, ours, *, compared=True, alter=None):
    facts = facts_of(worker)
    root = verifier_value_root(facts.verifier_scope(VERIFIER), ours)
    result = build_result(facts, PROFILE, VERIFIER, ours, root, worker if compared else None)
    reveal, leaves = result.reveal(b"s" * 32, 1, 9), alter and alter(result.comparison)
    if leaves:
        hashes = metric_leaf_hashes(Binding.of(facts, PROFILE), leaves, root)
        reveal = reveal.replace(metric_root=metric_root(hashes))
    return CommittedLeaves.of_reveal(facts, PROFILE, worker, reveal, ours, leaves), result


def judged(leaves, positions):
    found = judge_evidence(leaves.evidence(positions), leaves.facts, PROFILE, leaves.reveal)
    return [(item.kind, item.position) for item in found]


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(0, 9), st.sampled_from([0, 0.4, 1]), st.booleans())
def test_no_reveal_of_ours_can_be_faulted(seed, count, blank, compared):
    worker = consistent(seed, count, hostile=True, blank=blank)
    assert revealed(worker, consistent(seed + 1, count), compared=compared)[0].contradictions() == []


@pytest.mark.parametrize(
    "ours", [consistent(1), Values.all_missing([100] * 5, K)], ids=["scored", "unscored"]
)
def test_the_last_resort_is_legal_and_reads_as_reject(ours):
    leaves, result = revealed(consistent(0), ours, compared=False)
    assert (result.summary.finite_count, result.summary.missing_compared_count) == (0, 5)
    assert (result.verdict, leaves.contradictions()) == (Verdict.REJECT, [])


def test_a_saturated_difference_is_provable_and_the_exact_one_is_not():
    worker, ours = consistent(0), consistent(1)
    worker.logprob_fp[3] = worker.top_logprob_fp[3, :2] = 2**63 - 1
    leaves, _ = revealed(worker, ours, alter=lambda comparison: replace(comparison, saturated=True))
    assert judged(leaves, [0, 3]) == [(MISMATCH, 3)]
    with pytest.raises(InvalidEvidence, match="no position shows"):
        judged(revealed(worker, ours)[0], [0, 3])


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("missing", True, "both missing and finite"),
        ("rank", K + 1, "above K"),
        ("rank", 0, "not the emitted token's place"),
        ("rank", 3, "not the emitted token's place"),
        ("token_ids", 101, "not the emitted token's place"),
        ("finite", False, "not finite, yet holds"),
        ("logprob_fp", 7, "another logprob"),
        ("top_ids", 100, "twice"),
        ("top_logprob_fp", np.arange(K), "out of order"),
    ],
)
def test_a_worker_is_faulted(name, value, reason):
    worker = consistent(0)
    getattr(worker, name)[4] = value
    leaves = CommittedLeaves.of_worker(facts_of(worker), PROFILE, worker)
    (found,) = leaves.contradictions()
    assert reason in found.reason
    assert judged(leaves, [4]) == [(WORKER_INVALID, 4)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("worker_logprob_fp", 1),
        ("verifier_logprob_fp", 1),
        ("worker_rank", 0),
        ("verifier_rank", 1),
        ("missing", True),
        ("finite", False),
    ],
)
def test_a_verifier_is_faulted_for_a_metric_leaf_that_does_not_follow(name, value):
    def alter(comparison):
        getattr(comparison, name)[2] = value
        return comparison

    assert judged(revealed(consistent(0), consistent(1), alter=alter)[0], [2]) == [(MISMATCH, 2)]


def test_an_invalid_worker_leaf_faults_the_worker_alone():
    worker, ours = consistent(0), consistent(1)
    worker.rank[1], ours.rank[1], ours.rank[2] = 5, K + 1, K + 1
    assert judged(revealed(worker, ours)[0], [1, 2]) == [(WORKER_INVALID, 1), (MISMATCH, 2)]


def test_evidence_that_is_not_proved_is_refused():
    ours = consistent(1)
    ours.rank[:] = K + 1
    leaves, _ = revealed(consistent(0), ours)
    sound = leaves.evidence([1, 2])
    first, second = sound.positions
    for changes, reason in (
        ({"positions": (second, first)}, "do not ascend"),
        ({"positions": (replace(first, position=0),)}, "not proved"),
        ({"positions": (replace(first, leaves=first.leaves[:1]),)}, "not proved"),
        ({"positions": (first,) * 65}, "more than 64"),
        ({"worker_values_encoded_size_bytes": 1}, "does not open"),
        ({"target_operator_address": leaves.facts.worker_address}, "no such leaves"),
        ({"verify_round": 2}, "another Task or round"),
    ):
        unsound = replace(sound, **changes)
        with pytest.raises(InvalidEvidence, match=reason):
            judge_evidence(unsound, leaves.facts, PROFILE, leaves.reveal)
    assert sound.digest("chain") != leaves.evidence([1]).digest("chain")
