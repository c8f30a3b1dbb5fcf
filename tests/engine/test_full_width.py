"""Four layers of each real shape on a GPU. Libraries choose kernels by size, which a tiny model hides."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from support.engines import admit, assert_same_bits, finish, ids, request, score
from verifier.engine.batching.loading import load_runner
from verifier.engine.batching.loop import Loop
from verifier.engine.batching.runner import PackedRunner
from verifier.engine.interface import EngineConfig, Request, Sampling
from verifier.engine.model.decoder import Decoder
from verifier.engine.model.flash import FlashAttention
from verifier.engine.model.layers import Parts
from verifier.engine.model.shapes import SHAPES
from verifier.engine.model.weights import RandomWeights
from verifier_kernels.operations import TWINS

pytestmark = pytest.mark.gpu

BATCH = 8192
LONG = request(6100, 300, top_k=20)  # reaches the fourth attention tile


@pytest.fixture(scope="module", params=["qwen3-8b", "qwen3.8-27b-fp8"])
def warm_runner(request):
    with torch.inference_mode():
        runner = load_runner(EngineConfig(Path(), "cuda"), SHAPES[request.param] | {"num_hidden_layers": 4})
        runner.warm_up(BATCH)
    return runner


@pytest.fixture
def runner(warm_runner, monkeypatch):
    """Fails any test during which Triton compiles a kernel."""
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **about: compiled.append(about["repr"]))
    yield warm_runner
    assert compiled == []


def test_the_fast_paths_pass_their_trials(runner):
    assert runner.graphs.sizes == list(range(64, 513, 64))
    if torch.cuda.get_device_capability() == (9, 0):
        assert runner.stack["attention"] == "flash+cudnn"
        assert runner.stack["matmul"] == "block-fp8 " * runner.decoder.shape.block_fp8 + "cublaslt"


def test_the_kernels_agree_with_their_twins(runner):
    shape, ops = runner.decoder.shape, TWINS._replace(row_multiple=64)
    with torch.inference_mode():
        weights = RandomWeights(runner.device, torch.bfloat16, shape.block_fp8)
        twins = PackedRunner(Decoder(Parts(shape, weights, torch.bfloat16, ops, FlashAttention(ops))), 0)
    [ours], [expected] = (score(each, LONG, batch_tokens=BATCH) for each in (runner, twins))
    # bf16 noise tips FP8 roundings. Unrelated logits would differ by 0.8 on the 8B and 2 on the 27B.
    assert np.abs(ours.logprob - expected.logprob).mean() < (0.3 if shape.block_fp8 else 0.04)


def test_a_task_has_the_same_bits_alone_packed_and_chunked(runner):
    lengths = 1, 2, 3, 63, 64, 65, 190, 300, 700, 1500
    requests = [LONG, *(request(1 + length // 2, length - length // 2, top_k=20) for length in lengths)]
    alone = [score(runner, one, batch_tokens=BATCH)[0] for one in requests]
    for batch_tokens in BATCH, 1472, 64:
        packed = score(runner, *requests[::-1], batch_tokens=batch_tokens)
        for actual, expected in zip(packed[::-1], alone, strict=True):
            assert_same_bits(actual, expected)


def test_a_next_turn_has_the_same_bits_from_the_cache(runner):
    turn = Request(np.concatenate([LONG.prompt, LONG.output, ids(30)]), ids(40), 20)
    [cold] = score(runner, turn, batch_tokens=BATCH)
    score(runner, LONG)
    loop = Loop(runner, BATCH)
    [warm] = admit(loop, turn)
    finish(loop)
    assert loop.computed_tokens < 192
    assert_same_bits(warm.result(), cold)


def test_no_setting_compiles_a_kernel_or_waits_for_the_device(runner):
    samplings = Sampling(0), Sampling(1e-3, 1), Sampling(2, 150_000), Sampling(1, 20, 1, 2, -2, 0.1)
    requests = [
        replace(request(2100, 150, top_k, top_k), probe_ids=ids(150)[:, None], sampling=sampling)
        for top_k, sampling in zip((1, 16, 31, 32), samplings, strict=True)
    ]
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = score(runner, *requests, batch_tokens=BATCH) + score(runner, request(9, 9))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(np.isfinite(scores.draws.logprob).all() for scores in results[:4])


def test_the_heads_memory_does_not_grow_with_the_output(runner):
    peaks = []
    for output in BATCH // 2, BATCH - 1:
        runner.cache.clear()
        torch.cuda.reset_peak_memory_stats()
        score(runner, request(BATCH - output, output, top_k=32), batch_tokens=BATCH)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] - peaks[0] < 512 << 20  # the further logits would take 1.2 GB on the 8B, 2 GB on the 27B
