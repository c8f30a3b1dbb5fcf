"""A Task's bits depend on nothing but the Task, the device type and the software."""

import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.checkpoints import quantise_blocks, save_tiny
from support.engines import (
    RAW,
    WIDE_HYBRID,
    admit,
    assert_same_bits,
    finish,
    ids,
    request,
    score,
    warm_runner,
)
from verifier.engine.batching.loading import load_runner
from verifier.engine.batching.loop import Loop
from verifier.engine.interface import EngineConfig, Request, Sampling

SAMPLING = Sampling(0.8, 3, presence_penalty=0.5)
MODELS = [
    pytest.param(("cpu", "llama", "bfloat16"), id="llama-bf16"),
    pytest.param(("cpu", "qwen3", "bfloat16"), id="qwen3-bf16"),
    pytest.param(("cpu", "qwen3", "float32"), id="qwen3-fp32"),
    pytest.param(("cpu", "qwen3_5", "float32"), id="hybrid-fp32"),
    pytest.param(("cpu", "qwen3_5", "fp8"), id="hybrid-fp8"),
    pytest.param(("cuda", "qwen3", "bfloat16"), id="cuda-qwen3", marks=pytest.mark.gpu),
    pytest.param(("cuda", "qwen3_5", "fp8"), id="cuda-hybrid-fp8", marks=pytest.mark.gpu),
]


@pytest.fixture(scope="module", params=MODELS)
def config(request, tmp_path_factory):
    device, family, storage = request.param
    sizes = {"hidden_size": 128, "intermediate_size": 256} if storage == "fp8" else {"intermediate_size": 136}
    if (family, storage) == ("qwen3", "bfloat16"):
        sizes = {"vocab_size": 384}  # every one of the CPU's kernels takes this model
    sizes = WIDE_HYBRID if device == "cuda" else sizes
    dtype = "bfloat16" if storage == "fp8" else storage
    folder = save_tiny(tmp_path_factory.mktemp("model"), family, dtype=dtype, **sizes)
    return EngineConfig(quantise_blocks(folder) if storage == "fp8" else folder, device)


@pytest.fixture(scope="module")
def runner(config):
    return warm_runner(replace(config, batch_tokens=1024))


def test_neighbours_change_nothing(runner):
    lengths = 1, 2, 3, 10, 63, 64, 65, 300
    requests = [
        request(1 + length // 2, length - length // 2, top_k=length % 7 + 1, sampling=SAMPLING)
        for length in lengths
    ]
    alone = [score(runner, one)[0] for one in requests]
    for order in 1, -1:
        for packed, expected in zip(score(runner, *requests[::order]), alone[::order], strict=True):
            assert_same_bits(packed, expected)
    assert_same_bits(score(runner, requests[0], requests[3])[1], alone[3])


@pytest.mark.parametrize(("prompt", "output"), [(127, 3), (128, 3), (129, 4), (130, 9), (5, 125), (64, 400)])
def test_chunking_changes_nothing(runner, prompt, output):
    one = request(prompt, output, sampling=SAMPLING)
    [whole] = score(runner, one)
    for batch_tokens in 64, 128:
        assert_same_bits(score(runner, request(9, 2), one, batch_tokens=batch_tokens)[1], whole)


def test_a_warm_prefix_cache_changes_nothing(runner):
    first = request(500, 210)
    second = Request(np.concatenate([first.prompt, first.output, ids(30)]), ids(40), 5)
    [cold] = score(runner, second)
    score(runner, Request(first.prompt, first.output[:100], 5))
    score(
        runner, Request(np.concatenate([first.prompt, first.output[:100]]), first.output[100:], 5), cold=False
    )
    loop = Loop(runner, 4096)
    [warm] = admit(loop, second)
    finish(loop)
    assert loop.computed_tokens <= second.tokens - 1 - 576  # the earlier output is reused too
    assert_same_bits(warm.result(), cold)


def test_a_score_does_not_depend_on_the_tokens_after_it(runner):
    one = request(30, 150)
    [whole], [start] = score(runner, one), score(runner, replace(one, output=one.output[:41]))
    np.testing.assert_array_equal(start.top_logprob, whole.top_logprob[:41])


def test_probes_and_sampling_change_no_bit_of_the_raw_scores(runner):
    one = request(20, 90)
    [plain] = score(runner, one)
    for sampling in Sampling(0.5, 4), Sampling(1.5, 50, repetition_penalty=1.3):
        [assessed] = score(runner, replace(one, probe_ids=ids(270).reshape(90, 3), sampling=sampling))
        assert_same_bits(assessed, plain, RAW)


NEW_PROCESS = """
import pickle, sys, torch
from verifier.engine.local import LocalEngine
torch.set_num_threads(3)
config, requests = pickle.load(sys.stdin.buffer)
with LocalEngine(config) as engine:
    pickle.dump([engine.submit(one).result() for one in requests][-1], sys.stdout.buffer)
assert "transformers" not in sys.modules or config.device == "cuda"
"""


def test_a_new_process_with_other_threads_and_another_past_gives_the_same_bits(config, runner):
    one = request(333, 700, sampling=SAMPLING)
    sent = pickle.dumps((config, [request(3, 14), one]))
    done = subprocess.run([sys.executable, "-c", NEW_PROCESS], input=sent, stdout=subprocess.PIPE, check=True)
    assert_same_bits(pickle.loads(done.stdout), score(runner, one)[0])


@pytest.mark.gpu
def test_long_tasks_keep_their_bits_across_attention_tiles(tmp_path):
    folder = save_tiny(tmp_path, "qwen3", dtype="bfloat16", **WIDE_HYBRID)
    with torch.inference_mode():
        runner, exact = (load_runner(EngineConfig(folder, *how)) for how in (("cuda",), ("cpu", "float32")))
    one = request(6100, 300)
    [whole] = score(runner, one, batch_tokens=8192)
    assert_same_bits(score(runner, one, cold=False)[0], whole)
    assert_same_bits(score(runner, request(50, 50), one, batch_tokens=1472)[1], whole)
    assert np.abs(whole.logprob - score(exact, one)[0].logprob).mean() < 0.04  # about one bf16 step
    assert runner.stack["attention"] == "flash+cudnn" or torch.cuda.get_device_capability() != (9, 0)
