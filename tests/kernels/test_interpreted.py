"""The CUDA path on Triton's interpreter, with stand-ins for the libraries that only a GPU has."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from support import kernels
from support.checkpoints import quantise_blocks, save_tiny
from support.engines import WIDE_HYBRID, assert_same_bits, ids, request, score
from verifier.engine.batching.loading import load_runner
from verifier.engine.interface import EngineConfig, Request, Sampling
from verifier.engine.model.selftest import small_cases

KERNELS = list(small_cases(with_fp8=True))


@pytest.fixture(scope="module")
def interpreted():
    with kernels.process(kernels.interpret) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_agrees_with_its_twin(interpreted, name, dtype):
    result = interpreted(kernels.check_kernel, name, dtype)
    assert result.ok, result.detail


def test_fp8_hybrid_on_the_kernels_agrees_with_the_cpu_path(interpreted, tmp_path):
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    settings = WIDE_HYBRID | layers | {"max_position_embeddings": 128}
    folder = quantise_blocks(save_tiny(tmp_path, "qwen3_5", dtype="bfloat16", **settings))
    probed = request(55, 16, probe_ids=ids(16 * 50).reshape(16, 50), sampling=Sampling(0.7, 3))
    stack, [_, ours] = interpreted(kernels.score_on_kernels, folder, [request(2, 2), probed], 64, 128)
    assert "block-fp8" in stack["matmul"] and stack["attention"] == "flash+cudnn"
    [exact] = score(load_runner(EngineConfig(folder, "cpu", "float32")), probed)
    # This matmul rounds its inputs to three bits, which the CPU's does not. A wrong scale is off by over 1.
    assert np.abs(ours.probe_logprob - exact.probe_logprob).mean() < 0.3
    assert np.abs(ours.draws.mass_above - exact.draws.mass_above).mean() < 0.04


def test_tiled_attention_is_right_and_keeps_its_bits_however_it_is_cut(interpreted, tmp_path):
    folder = save_tiny(tmp_path, "qwen3", dtype="bfloat16", max_position_embeddings=512)
    long = request(330, 130)
    runs = [
        ([long], 512, True),
        ([request(3, 7), long, request(140, 5)], 192, True),
        ([Request(long.prompt[:200], ids(9), 5)], 512, True),
        ([long], 512, False),
    ]
    ([whole], [_, packed, _], _, [resumed]), new_plans = interpreted(
        kernels.score_in_tiles, folder, 128, runs
    )
    assert_same_bits(packed, whole)
    assert_same_bits(resumed, whole)
    assert new_plans == 0
    [exact] = score(load_runner(EngineConfig(folder, "cpu", "float32")), long)
    assert np.abs(whole.logprob - exact.logprob).mean() < 0.03  # bf16 logits near 4 have steps of 0.03


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5"])
def test_a_graph_gives_the_same_bits_as_launching(interpreted, tmp_path, family):
    layers = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    }
    folder = save_tiny(
        tmp_path, family, dtype="bfloat16", num_hidden_layers=2, **layers if family == "qwen3_5" else {}
    )
    requests = [request(2, 3), replace(request(60, 11), top_k=9)]
    launched, replayed, replays = interpreted(kernels.score_with_and_without_graphs, folder, requests)
    assert replays == [192]
    for ours, theirs in zip(replayed, launched, strict=True):
        assert_same_bits(ours, theirs)


def test_graphs_that_change_the_result_are_not_used(interpreted, tmp_path):
    folder = save_tiny(tmp_path, dtype="bfloat16")
    [launched], [again], replays = interpreted(
        kernels.score_with_and_without_graphs, folder, [request(5, 9)], True
    )
    assert replays == []
    assert_same_bits(again, launched)
