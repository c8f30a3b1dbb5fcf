"""Ties, probes and draws, against a plain float64 statement of each rule."""

from concurrent.futures import Future

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.checkpoints import edit_tensors, save_tiny
from support.engines import DEVICES, assert_same_bits, ids, request, score
from verifier.engine.batching import sampling as sampling_module
from verifier.engine.batching.head import join, reduce_chunks, to_scores
from verifier.engine.batching.job import Chunk, new_job
from verifier.engine.batching.loading import load_runner
from verifier.engine.device import choose_device, prepare
from verifier.engine.interface import EngineConfig, Request, Sampling


def scores_of(logits, one, device):
    """Put given logits through the head, in slices of 64 rows."""
    device = choose_device(device)
    job = new_job(one, Future(), 0)
    [parts] = reduce_chunks(
        prepare(device), [Chunk(job, 0, len(job.tokens))], logits.to(device), lambda x: x, 64
    )
    if device.type == "cuda":
        torch.cuda.synchronize()
    return join([to_scores(part, one) for part in parts])


def coarse_logits(rows, vocab_size=300):
    return torch.tensor(np.random.default_rng(0).normal(0, 3, (rows, vocab_size)).round()).bfloat16()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("top_k", [0, 1, 2, 20, 300])
def test_ties_go_to_the_emitted_token_and_then_the_lowest_id(device, top_k):
    logits = coarse_logits(150)
    values = logits.double().numpy()
    output = np.argsort(-values, 1, kind="stable")[np.arange(150), np.arange(150) % 30].astype(np.uint32)
    probes = ids(450).reshape(150, 3)
    scores = scores_of(logits, Request(ids(4), output, top_k, probes), device)
    logprobs = logits.double().log_softmax(1).numpy()
    for row, emitted in enumerate(output):
        best = sorted(range(300), key=lambda token: (-values[row, token], token != emitted, token))[:top_k]
        assert scores.top_ids[row].tolist() == best
        assert scores.rank[row] == (best.index(emitted) + 1 if emitted in best else 0)
        ours = [scores.logprob[row], *scores.top_logprob[row], *scores.probe_logprob[row]]
        np.testing.assert_allclose(ours, logprobs[row, [emitted, *best, *probes[row]]], atol=1e-5)
        assert not scores.rank[row] or scores.top_logprob[row, scores.rank[row] - 1] == scores.logprob[row]


def expected_draw(logits, one, row):
    settings, earlier, x = one.sampling, one.output[:row], logits.copy()
    for token, bias in settings.logit_bias:
        x[token] += bias
    seen = list({*one.prompt, *earlier} if settings.repetition_in_prompt else {*earlier})
    if settings.penalty_window:
        earlier = np.concatenate([one.prompt, earlier])[-settings.penalty_window :]
        seen = list({*earlier})
    x[seen] = np.where(
        x[seen] > 0, x[seen] / settings.repetition_penalty, x[seen] * settings.repetition_penalty
    )
    counts = np.bincount(earlier, minlength=len(x))
    x -= settings.frequency_penalty * counts + settings.presence_penalty * (counts > 0)
    own, scaled = x[one.output[row]], (x - x.max()) / (settings.temperature or 1)
    logprobs = scaled - np.logaddexp.reduce(scaled)
    p = np.exp(logprobs)
    kept = np.sort(p)[::-1][: settings.top_k or None].sum()
    best, masses = np.argsort(-x, kind="stable")[: one.top_k], (p[x < own].sum(), p[x > own].sum())
    before, gaps = p[: one.output[row]].sum(), x.max() - x
    return (
        logprobs[one.output[row]],
        *masses,
        (x > own).sum(),
        x.max() - own,
        kept,
        before,
        *best,
        *gaps[best],
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(),
        Sampling(0),
        Sampling(0.25, 3, 0.5),
        Sampling(2, 40),
        Sampling(0.001, 1000),
        Sampling(0.7, 4, presence_penalty=1.5, frequency_penalty=-0.25),
        Sampling(0, repetition_penalty=2),
        Sampling(1.2, 40, 0.9, -0.5, 0.5, 0.5),
        Sampling(0, repetition_penalty=2, repetition_in_prompt=False),
        Sampling(0.5, 0, 1, 1, 0.25, 2, penalty_window=8),
        Sampling(0.5, 0, 1, 1, 0.25, 2, penalty_window=64),
        Sampling(1, logit_bias=((3, 4.0), (299, -20.0))),
        Sampling(1, repetition_penalty=2, logit_bias=((3, 4.0),)),
    ],
)
def test_draws_follow_the_servers_samplers_and_keep_tiny_masses(device, sampling, monkeypatch):
    monkeypatch.setattr(sampling_module, "SLOW_PATH_LOGITS", 300 * 50)
    logits = coarse_logits(140)
    output = ids(140, vocab_size=25)  # few enough to repeat
    output[:2] = logits[0].argmin(), logits[1].argmax()
    one = Request(ids(30), output, 5, sampling=sampling)
    actual = np.column_stack(list(vars(scores_of(logits, one, device).draws).values()))
    expected = np.array([expected_draw(logits[row].double().numpy(), one, row) for row in range(140)])
    np.testing.assert_allclose(actual[:, 0], expected[:, 0], rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(actual[:, 1:], expected[:, 1:], rtol=1e-4, atol=1e-36)


def test_repeated_head_rows_tie_the_same_way_alone_and_among_eight(tmp_path):
    folder = save_tiny(tmp_path, dtype="bfloat16")
    edit_tensors(
        folder / "model.safetensors", lambda t: t["lm_head.weight"][150:].copy_(t["lm_head.weight"][:150])
    )
    runner, requests = load_runner(EngineConfig(folder, "cpu")), [request(5, 20, seed) for seed in range(8)]
    [alone] = score(runner, requests[3])
    assert (alone.top_logprob[:, 0] == alone.top_logprob[:, 1]).all()
    assert_same_bits(score(runner, *requests)[3], alone)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize(("family", "longer"), [("qwen3_5", 1500), ("gpt2", 400)])
def test_the_heads_memory_does_not_grow_with_the_output(tmp_path, family, longer):
    width = {"n_embd": 8} if family == "gpt2" else {"hidden_size": 8}
    runner = load_runner(EngineConfig(save_tiny(tmp_path, family, 248_320, **width), "cpu"))
    sizes = []
    for length in 100, longer:
        with LargestTensor() as largest:
            [scores] = score(runner, request(4, length, top_k=32))
        assert scores.top_ids.shape == (length, 32)
        sizes.append(largest.size)
    assert sizes[0] == sizes[1] <= 64 * 248_320 * 4
