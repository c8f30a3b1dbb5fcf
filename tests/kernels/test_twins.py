import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from verifier.engine.model.selftest import cases, check, self_test
from verifier_kernels.activation import dequantise, quantise
from verifier_kernels.operations import TWINS

CPU = torch.device("cpu")


@given(st.integers(1, 700), st.integers(1, 40), st.integers(0, 99))
def test_ranking_is_a_stable_sort_of_the_whole_row(vocab_size, k, seed):
    k = min(k, vocab_size)
    logits = np.random.default_rng(seed).choice([-np.inf, -1, -0.0, 0.0, 0.5, 3], (3, vocab_size))
    logits[:, -1] = 0.5
    top, top_ids, log_total = TWINS.rank_logits(torch.tensor(logits, dtype=torch.bfloat16), k)
    np.testing.assert_array_equal(top_ids, np.argsort(-logits, 1, kind="stable")[:, :k])
    np.testing.assert_array_equal(top, -np.sort(-logits, 1)[:, :k])
    np.testing.assert_allclose(log_total + top[:, 0], np.logaddexp.reduce(logits, 1), atol=1e-5)


def test_quantising_keeps_three_bits_of_every_group_and_survives_zeros():
    x = (
        torch.randn(4, 3, 128, generator=torch.Generator().manual_seed(0))
        * torch.tensor([1e-3, 0, 1e4])[:, None]
    )
    codes, scales = quantise(x.flatten(1))
    assert codes.float().view_as(x).abs().amax(2).tolist() == [[448, 0, 448]] * 4
    error = (dequantise(codes, scales).view_as(x) - x).abs()
    assert (
        error <= x.abs() / 16 + scales.t()[..., None] / 1024
    ).all()  # the second term is e4m3's subnormals


def test_the_self_test_names_a_wrong_kernel_and_survives_a_broken_one():
    case = dict(cases(CPU, torch.bfloat16, False))["swiglu"]
    wrong = TWINS._replace(swiglu=lambda x, form: TWINS.swiglu(x.flip(1), form))
    assert check("swiglu", case, TWINS, torch.bfloat16).ok
    assert "differs from the twin's at [[0, " in check("swiglu", case, wrong, torch.bfloat16).detail
    assert check("swiglu", case, TWINS._replace(swiglu=None), torch.bfloat16)[:2] == ("swiglu", False)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_self_test_passes(device):
    results = self_test(device)
    assert results and [result for result in results if not result.ok] == []
