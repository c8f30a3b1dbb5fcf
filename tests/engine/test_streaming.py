"""Weights that do not stay on the device: the same bits, within the memory that was planned."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import wait
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.checkpoints import quantise_blocks, quantise_channels, save_tiny
from support.engines import DEVICES, WIDE_HYBRID, assert_same_bits, open_engine, request, score, warm_runner
from verifier import Verifier
from verifier.bench.streaming import run_streaming_benchmark, write_random_checkpoint
from verifier.engine.batching.loading import load_runner, plan_engine
from verifier.engine.host import host_memory
from verifier.engine.interface import EngineConfig
from verifier.engine.model.linear import Matrix
from verifier.engine.model.shapes import SHAPES
from verifier.errors import BadInput, EngineFault

SIZES = {"hidden_size": 128, "intermediate_size": 256}
DENSE = SIZES | {"num_hidden_layers": 5}
MODELS = {
    "dense": ("llama", DENSE, None, "stored"),
    "dense, tied": ("qwen2", DENSE | {"tie_word_embeddings": True}, None, "stored"),
    "hybrid": ("qwen3_5", SIZES, None, "stored"),
    "block FP8": ("qwen3_5", SIZES, quantise_blocks, "stored"),
    "block FP8, power of two": ("qwen3_5", SIZES, quantise_blocks, "power-of-two"),
    "channel FP8": ("qwen3_5", SIZES, quantise_channels, "stored"),
}
REQUESTS = request(100, 150), request(3, 9), request(70, 60)


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that a tiny head is streamed in several pieces."""
    monkeypatch.setattr("verifier.engine.model.linear.CPU_TILE", 1)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("dense"), vocab_size=3000, dtype="bfloat16", **DENSE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MODELS)
def test_the_bits_are_the_same_however_much_is_resident(tmp_path, monkeypatch, name, device):
    family, sizes, quantise, scales = MODELS[name]
    sizes = WIDE_HYBRID if (family, device) == ("qwen3_5", "cuda") else sizes
    folder = save_tiny(tmp_path, family, 3000, dtype="bfloat16", **sizes)
    config = EngineConfig(
        quantise(folder) if quantise else folder, device, batch_tokens=128, fp8_scales=scales
    )
    resident, size = warm_runner(config), (folder / "model.safetensors").stat().st_size
    expected, kept = score(resident, *REQUESTS, batch_tokens=128), []
    for weight_memory, host_share in (size + 50_000, 0.5), (size * 3 // 4, 0.5), (0, 0.5), (0, 0):
        monkeypatch.setattr("verifier.engine.model.memory.HOST_SHARE", host_share)
        runner = warm_runner(replace(config, weight_memory=weight_memory))
        for ours, theirs in zip(score(runner, *REQUESTS, batch_tokens=128), expected, strict=True):
            assert_same_bits(ours, theirs)
        assert runner.stack == resident.stack
        kept.append(runner.memory.resident_bytes)
    assert not resident.memory.streamed_bytes and kept[0] > kept[1] >= kept[2]


@settings(max_examples=15)
@given(st.integers(0, 4_000_000))
def test_weights_stay_within_the_weight_memory_and_two_stages_are_the_least(dense, weight_memory):
    config = EngineConfig(dense, "cpu", weight_memory=weight_memory)
    runner = load_runner(config)
    model = runner.decoder.model
    tensors = [model.embedding.table] + [
        tensor for stage in model.stages for matrix in stage for tensor in matrix._packed or [matrix.weight]
    ]
    held = {
        id(tensor) if tensor.is_mkldnn else tensor.untyped_storage().data_ptr(): (
            tensor.numel() * tensor.itemsize if tensor.is_mkldnn else tensor.untyped_storage().nbytes()
        )
        for tensor in tensors
        if tensor is not None
    }
    layer = sum(matrix.nbytes for matrix in model.layers[0].matrices)
    assert sum(held.values()) <= max(weight_memory, 2 * layer)
    assert runner.memory.resident_bytes == plan_engine(config).resident_bytes


def test_the_next_layer_is_read_while_one_is_at_work(dense, monkeypatch):
    runner = load_runner(EngineConfig(dense, "cpu", weight_memory=0))
    layers, load = runner.decoder.model.layers, Matrix.load
    read, overlapped = threading.Event(), []

    def noting(matrix):
        load(matrix)
        if matrix is layers[3].matrices[-1]:
            read.set()

    def waiting(*arguments, forward=layers[2].forward):
        overlapped.append(read.wait(30))
        return forward(*arguments)

    monkeypatch.setattr(Matrix, "load", noting)
    layers[2].forward = waiting
    score(runner, request(5, 5))
    assert overlapped == [True]


def test_requests_that_come_together_share_one_pass_over_streamed_weights(dense, monkeypatch):
    monkeypatch.setattr("verifier.engine.local.LINGER_SECONDS", 600)  # a full batch must end the wait
    with open_engine(dense, "cpu", weight_memory=0, batch_tokens=128) as engine:
        launch, batches = engine.runner.launch, []
        engine.runner.launch = lambda chunks, budget: batches.append(len(chunks)) or launch(chunks, budget)
        first = engine.submit(request(30, 35))
        assert not wait([first], 0.1).done
        assert not wait([first, engine.submit(request(35, 30))], 60).not_done
    assert batches == [2]


def test_a_batch_that_runs_out_of_memory_halfway_is_right_when_it_is_tried_again(dense):
    runner = load_runner(EngineConfig(dense, "cpu", weight_memory=0))
    [expected], layers = score(runner, REQUESTS[0]), runner.decoder.model.layers

    def fail_once(owner, name):
        def failing(*_):
            delattr(owner, name)
            raise MemoryError

        setattr(owner, name, failing)

    fail_once(layers[1], "forward")
    fail_once(layers[3].matrices[1], "load")
    assert_same_bits(score(runner, REQUESTS[0])[0], expected)


@pytest.mark.parametrize("change", ["overwritten", "cut short"])
def test_a_streamed_file_that_changes_is_a_fault_and_never_a_score(dense, tmp_path, change):
    path = shutil.copytree(dense, tmp_path / "model") / "model.safetensors"
    with open_engine(path.parent) as resident, open_engine(path.parent, weight_memory=0) as streamed:
        expected, before = streamed.submit(REQUESTS[0]).result(), path.stat()
        with path.open("r+b") as file:
            file.seek(-4000, os.SEEK_END)
            file.write(bytes(4000)) if change == "overwritten" else file.truncate()
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(EngineFault, match="has changed since it was checked"):
            streamed.submit(REQUESTS[0]).result()
        assert streamed.broken
        assert_same_bits(resident.submit(REQUESTS[0]).result(), expected)


PEAK = """
import pathlib, sys, numpy as np
from verifier.engine.host import peak_resident_bytes as peak
from verifier.engine.interface import EngineConfig, Request
from verifier.engine.local import LocalEngine
from verifier.engine.model import placement
placement.MOST_WIDENED_BYTES = 0
for name, weight_memory in ("small", 0), ("large", 0), ("large", None):
    config = EngineConfig(pathlib.Path(sys.argv[1], name), "cpu", weight_memory=weight_memory)
    with LocalEngine(config) as engine:
        engine.submit(Request(np.arange(3, dtype=np.uint32), np.arange(3, dtype=np.uint32), 5)).result()
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_model_is_held_once_when_resident_and_not_at_all_when_streamed(tmp_path):
    shape = SHAPES["smollm2-135m"] | {"num_hidden_layers": 60, "vocab_size": 512}
    for name in "large", "small":
        (tmp_path / name).mkdir()
    size = write_random_checkpoint(tmp_path / "large", shape)
    write_random_checkpoint(tmp_path / "small", shape | {"num_hidden_layers": 2})  # for the libraries' share
    done = subprocess.run([sys.executable, "-c", PEAK, tmp_path], stdout=subprocess.PIPE, check=True)
    small, streamed, resident = map(int, done.stdout.split())
    assert streamed - small < 0.5 * size < resident - small < 1.5 * size


def test_the_benchmark_verifies_a_task_on_a_checkpoint_in_the_published_layout(tmp_path, monkeypatch):
    shape = SHAPES["qwen3.8-27b-fp8"] | WIDE_HYBRID | {"num_hidden_layers": 4, "vocab_size": 500}
    monkeypatch.setitem(SHAPES, "small", shape)
    report = run_streaming_benchmark(tmp_path, "small", 0, 20, "cpu", lambda _: None)
    assert report.streamed_weight_bytes > 50 * report.resident_weight_bytes
    monkeypatch.undo()
    with Verifier(tmp_path / "small/profile", device="cpu") as resident:
        receipt = resident.verify(tmp_path / "small/task-20").receipt
    assert receipt.verifier_value_root.hex() == report.verifier_value_root
    assert receipt.stack["fp8-scales"] == "stored" and receipt.summary.finite_count == 10


def test_by_default_what_does_not_fit_is_streamed_and_what_cannot_run_is_refused(dense, monkeypatch):
    def plan_with(free):
        monkeypatch.setattr("verifier.engine.device.host_memory", lambda: (1 << 40, free))
        return plan_engine(EngineConfig(dense, "cpu"))

    plans = [plan_with(free) for free in range(400 << 20, 280 << 20, -1 << 20)]
    assert not plans[0].streamed_bytes and plans[0].longest_task == 2048
    assert any(plan.streamed_bytes and plan.longest_task > 1000 for plan in plans)
    assert not plans[-1].longest_task and plan_engine(EngineConfig(dense, "cpu"), idle=True).longest_task
    with pytest.raises(EngineFault, match="does not fit in memory: cpu has 294"):
        open_engine(dense)


def test_a_model_that_runs_through_transformers_says_that_it_cannot_be_streamed(tmp_path):
    with pytest.raises(BadInput, match="cannot be streamed"):
        open_engine(save_tiny(tmp_path, "gpt2"), weight_memory=1000)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "8000", "a/memory.current": "5000"}),
        ("0::/seen/only/outside", {"memory.max": "9000", "memory.high": "8000", "memory.current": "5000"}),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": "8000", "memory/a/memory.usage_in_bytes": "5000"}),
    ],
)
def test_a_containers_limit_bounds_the_memory_and_its_cached_files_count_as_free(tmp_path, line, files):
    usage = next(name for name, text in files.items() if text == "5000")
    statistics = "".join(
        f"{prefix}{age}_file 1000\n" for prefix in ("", "total_") for age in ("active", "inactive")
    )
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in files.items()} | {
        f"sys/fs/cgroup/{usage.rpartition('memory.')[0]}memory.stat": statistics,
        "proc/self/cgroup": f"1:cpu:/\n{line}\n",
        "proc/meminfo": "MemAvailable:   1000000 kB\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == (8000, 5000)
