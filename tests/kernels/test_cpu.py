"""The CPU's kernels, as compiled for this processor and for one with narrower registers and no bfloat16."""

import sys
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention, silu

from verifier.engine.model import selftest
from verifier.engine.model.attention import NO_TILES, CompiledAttention
from verifier.engine.model.batch import Batch, Segment
from verifier.engine.model.samples import Sample
from verifier_kernels import fp8
from verifier_kernels.activation import FP8, Form
from verifier_kernels.cpu import compiler, head, rows, store
from verifier_kernels.cpu.compiler import host
from verifier_kernels.cpu.fp8 import widen
from verifier_kernels.operations import TWINS, compiled

CPU = torch.device("cpu")
CASES = selftest.small_cases(with_fp8=False)
EVERY_VALUE = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


@pytest.fixture(scope="module", autouse=True, params=["host", "without AVX-512"])
def target(request):
    name, features = compiler.host()
    if request.param != "host":
        name, features = "generic", features.replace("+avx512", "-avx512")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "host", lambda: compiler.Target(name, features))
        yield


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


def attend(q, kv, lengths, start=0):
    history = kv[None] if start else None
    segments = [Segment(np.zeros(length, np.uint32), start, range(0), history) for length in lengths]
    return CompiledAttention()(q[start:], kv[:, start:], Batch(segments, 1, NO_TILES).to(CPU), 0)


@pytest.mark.parametrize("label", CASES)
def test_each_kernel_agrees_with_its_twin_and_with_itself_in_a_larger_batch(label):
    whole, part = Sample.pair(384, CPU, torch.bfloat16)
    result = selftest.check(label, CASES[label], compiled(), part, whole)
    assert result.ok, result.detail


def test_swiglu_is_rounded_once_for_every_gate():
    gate = EVERY_VALUE[EVERY_VALUE.isfinite()].view(-1, 256)
    actual = rows.swiglu(torch.cat([gate, torch.ones_like(gate)], 1), Form.PLAIN).plain
    torch.testing.assert_close(actual.double(), silu(gate.double()), rtol=2**-8 + 1e-4, atol=1e-36)


@given(
    st.integers(1, 5),
    st.integers(1, 128),
    st.sampled_from([torch.bfloat16, torch.float32]),
    st.integers(0, 99),
)
def test_ranking_is_a_stable_sort_of_the_whole_row(groups, k, dtype, seed):
    logits = np.random.default_rng(seed).choice([-np.inf, -1, -0.0, 0.0, 0.5, 3], (3, 128 * groups))
    logits[0], logits[1], logits[:, -1] = -np.inf, np.sort(logits[1]), 0.5
    top, top_ids, log_total = head.rank_logits(torch.tensor(logits, dtype=dtype), k)
    np.testing.assert_array_equal(top_ids, np.argsort(-logits, 1, kind="stable")[:, :k])
    np.testing.assert_array_equal(top, -np.sort(-logits, 1)[:, :k])
    np.testing.assert_allclose(log_total + top[:, 0], np.logaddexp.reduce(logits, 1), atol=1e-5)


def test_a_long_tail_is_not_lost_beside_the_best_logit():
    logits = torch.full((1, 248_320), -18.0).bfloat16()
    logits[0, 0] = 0
    assert head.rank_logits(logits, 1)[2].item() == pytest.approx(
        logits.double().logsumexp(1).item(), abs=2e-7
    )


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [0, 77, 127])
def test_a_nan_or_an_infinity_is_never_turned_into_a_number(poison, place):
    x, qkv = normal(1, 128), normal(3, 70, 1, 128)
    x[0, place] = poison
    assert not head.rank_logits(x, 4)[2].isfinite().any()
    assert not rows.swiglu(x, Form.PLAIN).plain.isfinite().all()
    assert not rows.add_norm(x, x, torch.ones(128), 1e-6, Form.PLAIN)[1].plain.isfinite().all()
    for part in range(3):
        spoilt = qkv.clone()
        spoilt[0, 69, 0, place], spoilt[part, 69 if part == 0 else 5, 0, place] = 1, poison
        assert not attend(spoilt[0], spoilt[1:], [70])[69].isfinite().all()


def test_rounding_keeps_a_nan_whose_low_bits_are_all_set():
    weight = torch.tensor([0x7FFFFFFF, -1] * 8, dtype=torch.int32).view(torch.float32)
    assert rows.add_norm(normal(1, 16), None, weight, 1e-6, Form.PLAIN)[1].plain.isnan().all()


def test_a_processor_that_would_crash_is_refused(monkeypatch):
    features = compiler.binding.FeatureMap(sse2=True, avx2=True, fma=True, f16c=False)
    monkeypatch.setattr(compiler.binding, "get_host_cpu_features", lambda: features)
    with pytest.raises(OSError, match="F16C"):
        host.__wrapped__()


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(6, 2, 32), (6, 1, 96), (6, 6, 256)])
def test_attention_is_plain_causal_attention_for_each_packed_sequence(heads, kv_heads, size):
    lengths = [200, 1, 64, 65, 3]
    q, kv = normal(sum(lengths), heads, size), normal(2, sum(lengths), kv_heads, size, seed=1)
    q *= torch.tensor([1, 1, 5, 5, 40, 40])[:, None]  # so that in some rows one tile has it all
    q[..., 0] = kv[0, ..., 0] = 128  # as a key bias does, this adds thousands to every score
    for actual, *own in zip(*(x.split(lengths) for x in (attend(q, kv, lengths), q, *kv)), strict=True):
        operands = (x.double().transpose(0, 1) for x in own)
        expected = scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True).transpose(0, 1)
        torch.testing.assert_close(actual.double(), expected, atol=2**-7, rtol=2**-7)  # two roundings


def test_attention_has_the_same_bits_wherever_a_sequence_is_cut_and_on_any_threads():
    q, kv, threads = normal(230, 4, 32), normal(2, 230, 2, 32, seed=1), torch.get_num_threads()
    whole = attend(q, kv, [230])
    torch.set_num_threads(threads + 2)
    try:
        parts = [
            attend(q[:stop], kv[:, :stop], [stop - start], start)
            for start, stop in pairwise([0, 64, 192, 230])
        ]
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(torch.cat(parts), whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("groups", [1, 2, 32])
def test_widening_gives_every_code_the_twins_bits(dtype, groups):
    codes, scales = (
        torch.arange(256, dtype=torch.uint8).repeat(50, 1).view(FP8),
        normal(50, groups).float() / 7,
    )
    actual, expected = torch.empty(2, 50, 256, dtype=dtype)
    widen(codes, scales, actual)
    fp8.widen(codes, scales, expected)
    assert torch.equal(actual, expected)


def test_a_stored_kernel_is_reused_unless_it_is_damaged_and_a_failing_disk_stops_nothing(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(store, "folder", tmp_path)
    assert [store.kept(name, lambda code=code: code) for name, code in [("a", b"1"), ("a", b"2")]] == [
        b"1"
    ] * 2
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    assert (store.kept("a", lambda: b"3"), store.kept("b", lambda: b"4")) == (b"3", b"4")
    monkeypatch.setattr(store, "folder", path / "not a folder")
    assert store.kept("a", lambda: b"5") == b"5"


def test_without_the_compiler_the_twins_run_and_the_log_and_the_stack_say_so(monkeypatch, caplog):
    monkeypatch.setattr(selftest, "has_cpu_kernels", lambda *_: True)
    assert selftest.choose_head_kernels(TWINS, 1280, CPU, torch.bfloat16) == (compiled(), [])
    monkeypatch.setitem(sys.modules, "verifier_kernels.cpu", None)
    assert selftest.choose_head_kernels(TWINS, 1280, CPU, torch.bfloat16) == (TWINS, ["all"])
    assert "The CPU's compiler failed its trial" in caplog.text
