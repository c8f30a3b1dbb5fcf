"""The engine as its callers see it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.checkpoints import save_tiny
from support.engines import assert_same_bits, ids, open_engine, request
from verifier.engine.batching.runner import PackedRunner
from verifier.engine.device import describe
from verifier.engine.interface import Request, Sampling
from verifier.engine.local import LocalEngine
from verifier.errors import BadInput, EngineFault


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), max_position_embeddings=200)


@pytest.fixture(scope="module")
def engine(folder):
    with open_engine(folder) as opened:
        yield opened


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"prompt": ids(0)}, "prompt is empty"),
        ({"output": np.array([300], np.uint32)}, "output holds a token id outside"),
        ({"prompt": np.array([-1])}, "prompt holds a token id outside"),
        ({"prompt": np.array([1.5])}, "not a 1-dimensional array of token ids"),
        ({"prompt": ids(197)}, "201 tokens do not fit"),
        ({"top_k": 301}, "top_k is 301"),
        ({"top_k": -1}, "top_k is -1"),
        ({"probe_ids": np.full((4, 2), 300, np.uint32)}, "probe list holds a token id outside"),
        ({"probe_ids": np.zeros((3, 2), np.uint32)}, "3 rows of probes"),
        ({"sampling": Sampling(float("nan"))}, "not a finite number"),
        ({"sampling": Sampling(repetition_penalty=0)}, "must be positive"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(engine, changes, cause):
    with pytest.raises(BadInput, match=cause):
        engine.submit(replace(request(3, 4), **changes)).result()


def test_the_longest_request_at_the_largest_k_and_the_last_id_is_scored(engine):
    scores = engine.submit(Request(ids(1), np.full(199, 299, np.uint32), 300)).result()
    np.testing.assert_allclose(np.exp(scores.top_logprob).sum(1), 1, rtol=1e-5)
    assert (np.take_along_axis(scores.top_ids, scores.rank[:, None] - 1, 1) == 299).all()


def test_an_empty_output_gives_empty_arrays_of_the_right_shapes(engine):
    scores = engine.submit(request(3, 0, probe_ids=np.empty((0, 7), np.uint32), sampling=Sampling())).result()
    assert (scores.top_ids.shape, scores.probe_logprob.shape, scores.draws.gap.shape) == (
        (0, 5),
        (0, 7),
        (0,),
    )


def test_requests_from_many_threads_each_get_their_own_answer(engine):
    requests = [request(1 + seed, 3 * seed + 1, seed) for seed in range(24)]
    with ThreadPoolExecutor(6) as pool:
        futures = list(pool.map(engine.submit, requests))
    for future, one in zip(futures, requests, strict=True):
        assert_same_bits(future.result(), engine.submit(one).result())


def test_after_a_device_error_every_pending_and_later_request_fails(folder):
    with open_engine(folder) as engine:
        all_queued = threading.Event()

        def launch(*_):
            all_queued.wait()
            raise torch.AcceleratorError("an illegal memory access was encountered")

        engine.runner.launch = launch
        futures = [engine.submit(request(3, 4, seed)) for seed in range(3)]
        all_queued.set()
        for future in futures:
            with pytest.raises(EngineFault, match="illegal memory access"):
                future.result()
        assert engine.broken and isinstance(engine.submit(request(1, 1)).exception(), EngineFault)


def test_a_request_goes_before_the_rest_of_the_warm_up(folder, monkeypatch):
    answered = threading.Event()

    def steps(runner, budget):
        while not answered.wait(0.01):
            yield

    monkeypatch.setattr(PackedRunner, "warm_up_steps", steps)
    with open_engine(folder) as engine:
        assert len(engine.submit(request(3, 4)).result().rank) == 4 and not engine.warm
        answered.set()
        engine.wait_warm()
        assert engine.warm


def test_closing_settles_every_future_and_refuses_more(folder):
    with open_engine(folder, batch_tokens=64) as engine:
        futures = [engine.submit(request(100, 100, seed)) for seed in range(40)]
    assert all(future.done() for future in futures) and not engine.broken
    with pytest.raises(EngineFault, match="closed"):
        engine.submit(request(1, 1)).result()


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"device": "tpu"}, "not a device"),
        ({"device": "meta"}, "does not run on meta"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"dtype": "int8"}, "dtype 'int8'"),
        ({"batch_tokens": 10}, "at least 64"),
        ({"prefix_cache_bytes": -1}, "negative"),
        ({"weight_memory": -1}, "weight_memory must not be negative"),
        ({"fp8_scales": "ue8m0"}, "stored or power-of-two"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cause(folder, settings, cause):
    with pytest.raises(BadInput, match=cause):
        open_engine(folder, **settings)


def test_an_unknown_shape_lists_the_known_ones():
    with pytest.raises(BadInput, match="qwen3-8b"):
        LocalEngine.with_random_weights("qwen9")


def test_a_device_describes_its_memory():
    info = describe("cpu")
    assert info.name and 0 < info.free_bytes <= info.total_bytes


@pytest.mark.parametrize(("cuda", "cause"), [("13.0", "version 580 or later"), (None, "built without CUDA")])
def test_a_gpu_that_torch_cannot_use_is_an_error_and_not_a_cpu(tmp_path, monkeypatch, cuda, cause):
    monkeypatch.setattr("verifier.engine.device.DEVICE_FILES", tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert describe().device == "cpu"
    (tmp_path / "nvidia0").touch()
    for name in None, "cuda":
        with pytest.raises(BadInput, match=cause):
            describe(name)
    assert describe("cpu").device == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert describe().device == "cpu"
