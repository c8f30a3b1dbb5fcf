import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from verifier.engine.model.samples import Sample
from verifier.engine.model.selftest import check, self_test, small_cases
from verifier_kernels.activation import FP8, Form, dequantise, quantise
from verifier_kernels.fp8 import round_again, widen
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
    case, sample = small_cases(False)["swiglu"], Sample((5,), CPU, torch.bfloat16)
    wrong = TWINS._replace(swiglu=lambda x, form: TWINS.swiglu(x.flip(1), form))
    assert check("swiglu", case, TWINS, sample).ok
    assert "differs from the twin's at [[0, " in check("swiglu", case, wrong, sample).detail
    assert check("swiglu", case, TWINS._replace(swiglu=None), sample)[:2] == ("swiglu", False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_widening_gives_every_code_the_value_that_torch_does(dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 128)[:, :127].contiguous().view(FP8)  # all but NaN
    scales, wide = torch.tensor([[0.37], [3e-4]]), torch.empty(2, 127, dtype=dtype)
    widen(codes, scales, wide)
    assert torch.equal(wide, (codes.float() * scales).to(dtype))


@given(st.integers(1, 300), st.integers(0, 99))
def test_rounding_again_follows_vllms_rule_block_by_block(rows, seed):
    generator = torch.Generator().manual_seed(seed)
    codes = (64 * torch.randn(rows, 256, generator=generator)).clamp(-448, 448).to(FP8)
    scales = torch.rand(-(-rows // 128), 2, generator=generator) / 50
    scales[0, 0] *= seed % 2  # a block of zeros
    before = codes.float()
    again = round_again(codes, scales)
    for row, column in np.ndindex(*scales.shape):
        block = np.s_[128 * row : 128 * row + 128, 128 * column : 128 * column + 128]
        wide = before[block] * scales[row, column]
        scale = 2.0 ** math.ceil(math.log2(max(wide.abs().max().item(), 1e-4) / 448))
        assert again[row, column] == scale
        assert torch.equal(codes[block].float(), (wide / scale).to(FP8).float())


def test_an_activations_scale_can_be_rounded_up_to_a_power_of_two():
    x = torch.tensor([448.0, 449.0, 100.0]).repeat_interleave(128)[None]
    assert quantise(x, Form.QUANTISED | Form.POWER_OF_TWO)[1][:, 0].tolist() == [1, 2, 0.25]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_self_test_passes(device):
    results = self_test(device)
    assert results and [result for result in results if not result.ok] == []
