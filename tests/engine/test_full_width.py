"""Four layers of each real shape on a GPU. Libraries choose kernels by size, which a tiny model hides."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from support.engines import admit, assert_same_bits, finish, ids, request, score, warm_runner
from verifier.engine.batching import loading
from verifier.engine.batching.loop import Loop
from verifier.engine.interface import EngineConfig, Request, Sampling
from verifier.engine.model.flash import FlashAttention
from verifier.engine.model.shapes import SHAPES
from verifier_kernels.operations import TWINS

pytestmark = pytest.mark.gpu

BATCH = 8192
LONG = request(6100, 300, top_k=20)  # reaches the fourth attention tile


@pytest.fixture(scope="module", params=["qwen3-8b", "qwen3.8-27b-fp8"])
def loaded(request):
    shape = SHAPES[request.param] | {"num_hidden_layers": 4}
    return shape, warm_runner(EngineConfig(Path(), "cuda"), shape)


@pytest.fixture
def runner(loaded, monkeypatch):
    """Fails any test during which Triton compiles a kernel."""
    compiled = []
    monkeypatch.setattr("triton.knobs.runtime.jit_cache_hook", lambda **about: compiled.append(about["repr"]))
    yield loaded[1]
    assert compiled == []


def test_the_fast_paths_pass_their_trials(runner):
    assert runner.graphs.sizes == list(range(64, 513, 64))
    assert "twins" not in runner.stack and "slabs" not in runner.stack["matmul"]
    if torch.cuda.get_device_capability() == (9, 0):
        assert runner.stack["attention"] == "flash+cudnn"
        assert runner.stack["matmul"] == "block-fp8 " * bool(runner.decoder.shape.fp8) + "cublaslt"


def test_the_kernels_agree_with_their_twins(loaded, monkeypatch):
    (shape, runner), ops = loaded, TWINS._replace(row_multiple=64)
    monkeypatch.setattr(loading, "choose_kernels", lambda *_: (ops, []))
    monkeypatch.setattr(loading, "choose_attention", lambda *_: FlashAttention(ops))
    with torch.inference_mode():
        twins = loading.load_runner(EngineConfig(Path(), "cuda"), shape)
    [ours], [expected] = (score(each, LONG, batch_tokens=BATCH) for each in (runner, twins))
    # bf16 noise tips FP8 roundings. Unrelated logits would differ by 0.8 on the 8B and 2 on the 27B.
    assert np.abs(ours.logprob - expected.logprob).mean() < (0.3 if runner.decoder.shape.fp8 else 0.04)


def test_streaming_changes_no_bit(loaded):
    shape, resident = loaded
    streamed = warm_runner(EngineConfig(Path(), "cuda", weight_memory=0), shape)
    requests = [LONG, *(request(500, 500, seed, top_k=20) for seed in range(16))]
    ours, expected = (score(each, *requests, batch_tokens=BATCH) for each in (streamed, resident))
    assert streamed.memory.host_bytes
    for actual, wanted in zip(ours, expected, strict=True):
        assert_same_bits(actual, wanted)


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
