"""Driving an engine in a test, and what to compare it with."""

from concurrent.futures import Future
from dataclasses import fields

import numpy as np
import pytest
import torch

from verifier.engine.batching.job import new_job
from verifier.engine.batching.loading import load_runner
from verifier.engine.batching.loop import Loop
from verifier.engine.interface import Draws, EngineConfig, Request
from verifier.engine.local import LocalEngine

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
RAW = "logprob", "rank", "top_ids", "top_logprob"

# The 27B's head sizes, with widths that the block FP8 matmul takes.
WIDE_HYBRID = {
    "hidden_size": 512,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 8192,
}


def ids(count, seed=0, vocab_size=300):
    return np.random.default_rng([count, seed]).integers(vocab_size, size=count, dtype=np.uint32)


def request(prompt, output, seed=0, top_k=5, **settings):
    """Random tokens, given their counts."""
    tokens = ids(prompt + output, seed)
    return Request(tokens[:prompt], tokens[prompt:], top_k, **settings)


def open_engine(folder, device="cpu", **settings):
    return LocalEngine(EngineConfig(folder, device, **settings))


def warm_runner(config, random_shape=None):
    with torch.inference_mode():
        runner = load_runner(config, random_shape)
        list(runner.warm_up_steps(runner.memory.batch_tokens))
    return runner


def admit(loop, *requests):
    jobs = [new_job(one, Future(), len(loop.jobs) + index) for index, one in enumerate(requests)]
    for job in jobs:
        loop.admit(job)
    return [job.future for job in jobs]


@torch.inference_mode()
def finish(loop):
    while not loop.idle:
        loop.step()


def score(runner, *requests, batch_tokens=4096, cold=True):
    """Run the engine's loop in this thread, so that the test decides what shares a batch."""
    if cold:
        runner.cache.clear()
    loop = Loop(runner, batch_tokens)
    futures = admit(loop, *requests)
    finish(loop)
    return [future.result() for future in futures]


def reference_logits(model, one):
    tokens = torch.from_numpy(np.concatenate([one.prompt, one.output]).astype(np.int64))
    with torch.no_grad():
        return model(tokens[None], use_cache=False).logits[0, len(one.prompt) - 1 : -1].float()


def logprob_errors(scores, logits, one):
    """How far the emitted and the listed tokens' logprobs are from those of these logits."""
    wanted = np.column_stack([one.output, scores.top_ids]).astype(np.int64)
    expected = np.take_along_axis(logits.log_softmax(-1).numpy(), wanted, 1)
    return np.abs(np.column_stack([scores.logprob, scores.top_logprob]) - expected)


def assert_same_bits(actual, expected, names=None):
    for name in names or [field.name for field in fields(expected)]:
        ours, theirs = getattr(actual, name), getattr(expected, name)
        if isinstance(theirs, Draws):
            assert_same_bits(ours, theirs)
        elif theirs is not None:
            np.testing.assert_array_equal(ours.view(np.uint32), theirs.view(np.uint32), name, strict=True)
