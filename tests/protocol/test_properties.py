"""The array code against slow, obvious versions, on random and hostile values."""

import math
from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.values import random_values
from verifier.errors import InvalidEvidence
from verifier.models.profiles import load_profile
from verifier.protocol.addresses import address_bytes, address_text
from verifier.protocol.comparison import compare
from verifier.protocol.framing import digest, flag, frame, hash_fields, repeated, tag, u32, u64
from verifier.protocol.judgment import Verdict, judge
from verifier.protocol.messages import builder_bitmap, named_builders
from verifier.protocol.summary import summarize
from verifier.protocol.trees import as_hashes, merkle_path, merkle_root, mmr_root, root_from_path
from verifier.protocol.values import Scope, to_fixed_point
from verifier.protocol.worker_values import decode_worker_values, encode_worker_values, worker_leaf_hashes

SCOPE = Scope(
    chain_id="test-1",
    task_id=b"t" * 32,
    task_hash=b"h" * 32,
    verify_round=1,
    operator=address_text(b"w" * 20),
)
TESTNET = load_profile("qwen3.8-27b-fp8").profile
seeds, counts, widths = st.integers(0, 2**32), st.integers(0, 40), st.integers(1, 20)


def plain_leaf(values, position):
    def i64(number):
        return int(number).to_bytes(8, signed=True)

    top = zip(values.top_ids[position].tolist(), values.top_logprob_fp[position], strict=True)
    return frame(
        *SCOPE.task_items(),
        address_bytes(SCOPE.operator),
        u32(position),
        u32(int(values.token_ids[position])),
        i64(values.logprob_fp[position]),
        u32(int(values.rank[position])),
        repeated([frame(u32(token), i64(logprob)) for token, logprob in top if values.finite[position]]),
        flag(values.missing[position]),
        flag(values.finite[position]),
    )


def plain_ratios(worker, verifier, position):
    p, q = (
        {t: math.exp(fp / 1e6) for t, fp in zip(v.top_ids[position], v.top_logprob_fp[position], strict=True)}
        for v in (worker, verifier)
    )
    js = 0
    for token in p | q:
        shares = p.get(token, 0) / sum(p.values()), q.get(token, 0) / sum(q.values())
        js += sum(0.5 * share * math.log(share / (0.5 * sum(shares))) for share in shares if share > 0)
    return [int(to_fixed_point(ratio)) for ratio in (len(p.keys() & q.keys()) / len(p | q), js)]


@given(st.floats(-1e4, 1e4, width=32))
def test_fixed_point_rounds_halves_away_from_zero(number):
    assert to_fixed_point(np.float32(number)) == Decimal(number * 1e6).quantize(1, ROUND_HALF_UP)
    assert to_fixed_point(np.float32(-0.0078125)) == -7813


@pytest.mark.parametrize(
    ("count", "top_k", "blank"), [(0, 3, 0), (1, 1, 0), (1500, 20, 0), (2500, 5, 0.4), (9, 2, 1)]
)
def test_worker_values_match_a_leaf_by_leaf_encoding(count, top_k, blank):
    values = random_values(count, np.arange(count), top_k, blank=blank, hostile=True)
    leaves = [plain_leaf(values, position) for position in range(count)]
    data = encode_worker_values(SCOPE, values)
    assert data == u32(count) + b"".join(leaves)
    expected = [hash_fields("TRUEOPEN_PREFILL_WORKER_VALUE_LEAF_V1", u32(1), leaf) for leaf in leaves]
    assert worker_leaf_hashes(SCOPE, values).tolist() == expected
    decoded = decode_worker_values(SCOPE, data, count, top_k).arrays()
    assert all(np.array_equal(decoded[name], array) for name, array in values.arrays().items())


@given(seeds, st.data())
def test_damaged_worker_values_are_refused_or_encode_back_the_same(seed, data):
    encoded = encode_worker_values(SCOPE, random_values(seed, np.arange(5), 3, blank=0.3))
    for _ in range(20):
        at, cut = data.draw(st.integers(0, len(encoded))), data.draw(st.sampled_from([1, 1, 1, 0, 8, 108]))
        damaged = encoded[:at] + data.draw(st.binary(min_size=min(cut, 1), max_size=2)) + encoded[at + cut :]
        try:
            decoded = decode_worker_values(SCOPE, damaged, 5, 3)
        except InvalidEvidence as refusal:
            assert refusal.check == "values-format"
        else:
            assert encode_worker_values(SCOPE, decoded) == damaged


@pytest.mark.parametrize(
    ("name", "place", "number", "cause"),
    [
        ("rank", 1, 4, "rank above"),
        ("top_ids", 1, 7, "repeats"),
        ("missing", 1, True, "both missing and finite"),
    ],
)
def test_illegal_leaf_is_refused_by_position(name, place, number, cause):
    values = random_values(0, np.arange(3), 3)
    values.arrays()[name][place] = number
    with pytest.raises(InvalidEvidence, match=f"position 1 .*{cause}"):
        decode_worker_values(SCOPE, encode_worker_values(SCOPE, values), 3, 3)


@given(seeds, counts, widths)
def test_ratios_match_the_reference_procedure(seed, count, top_k):
    worker, ours = (random_values(seed + side, np.arange(count), top_k, vocab_size=24) for side in (0, 1))
    leaves = compare(worker, ours, TESTNET.metrics)
    found = np.stack([leaves.jaccard_fp, leaves.union_js_fp], axis=1).tolist()
    assert found == [plain_ratios(worker, ours, position) for position in range(count)]


@pytest.mark.filterwarnings("error")
@given(seeds, counts, widths, st.sampled_from([0, 0.3, 1]))
def test_any_int64_values_give_a_result_that_the_chain_can_judge(seed, count, top_k, blank):
    worker = random_values(seed, np.arange(count), top_k, hostile=True, blank=blank)
    ours = random_values(seed + 1, np.arange(count), top_k)
    leaves = compare(worker, ours, TESTNET.metrics)
    exact = [abs(int(a) - int(b)) for a, b in zip(worker.logprob_fp, ours.logprob_fp, strict=True)]
    assert leaves.abs_diff_fp.tolist() == [d * f for d, f in zip(exact, worker.finite.tolist(), strict=True)]
    assert ((leaves.union_js_fp >= 0) & (leaves.union_js_fp <= 693_147)).all()
    summary = summarize(leaves, TESTNET.metrics)
    assert summary.leaf_count == count
    assert judge(summary, TESTNET.metrics, TESTNET.verification_thresholds) in Verdict


def test_undefined_js_counts_as_the_maximum():
    worker, ours = random_values(0, [1, 2], 4), random_values(0, [1, 2], 4)
    worker.top_logprob_fp[0], worker.top_logprob_fp[1, 0] = -800_000_000, 800_000_000
    assert compare(worker, ours, TESTNET.metrics).union_js_fp.tolist() == [693_147, 693_147]


@given(st.integers(1, 70))
def test_mmr_joins_perfect_subtrees_from_the_right(count):
    def root(nodes):
        if len(nodes) == 1:
            return nodes[0]
        half = 1 << (len(nodes) - 1).bit_length() - 1
        return digest(b"TRUEOPEN_MMR_NODE_V1" + tag("D") + root(nodes[:half]) + root(nodes[half:]))

    leaves = [digest(b"TRUEOPEN_MMR_LEAF_V1" + tag("D") + u64(i) + u64(1) + b"x") for i in range(count)]
    assert mmr_root("D", [b"x"] * count) == root(leaves)


@given(st.integers(1, 40), st.data())
def test_a_path_opens_its_own_leaf_and_place_only(count, data):
    digests = [digest(u32(number)) for number in range(count)]
    index, leaves = data.draw(st.integers(0, count - 1)), as_hashes(digests)
    path, root = merkle_path("D", leaves, index), merkle_root("D", leaves)
    opened = [
        place
        for place in range(-1, count + 1)
        if root_from_path("D", digests[index], place, count, path) == root
    ]
    assert opened == [index]
    assert root_from_path("D", bytes(32), index, count, path) != root


def test_builder_bitmap_counts_bits_from_the_low_end():
    assert builder_bitmap([0, 1, 2], 3) == b"\x07"
    assert builder_bitmap([1, 3, 8, 10], 11) == b"\x0a\x05"
    assert named_builders(b"\x0a\x05") == {1, 3, 8, 10}
    for places in ([], [3], [-1]):
        with pytest.raises(ValueError, match="at least one"):
            builder_bitmap(places, 3)
