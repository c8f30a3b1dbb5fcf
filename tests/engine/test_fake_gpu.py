"""The CUDA branches at the 27B's real widths with no GPU: they run, their kernels compile, and they fit."""

import pytest

from support import fake_gpu, kernels
from support.checkpoints import quantise_channels, save_tiny
from support.engines import WIDE_HYBRID, ids, request
from verifier.engine.interface import Request, Sampling
from verifier.engine.model.shapes import SHAPES

FULL = SHAPES["qwen3.8-27b-fp8"]
TWO_LAYERS = FULL | {"num_hidden_layers": 2, "full_attention_interval": 2}
LAYERS_KERNELS = {"_add_norm", "_swiglu", "_gate_heads", "_gated_norm", "_rotate", "_merge", "_convolve"}
SAMPLINGS = None, Sampling(0), Sampling(1, 1), Sampling(1.3, 64), Sampling(2, 40, repetition_penalty=1.2)
REQUESTS = [
    request(prompt, output, top_k=top_k, sampling=sampling)
    for (prompt, output), top_k, sampling in zip(
        [(1, 1), (17, 3), (64, 65), (6001, 40), (5, 16)], (1, 16, 20, 31, 32), SAMPLINGS, strict=True
    )
] + [Request(ids(66), ids(1), 64, ids(7)[None])]


@pytest.fixture(scope="module")
def on_gpu():
    with kernels.process(fake_gpu.start) as pool:
        yield lambda function, *arguments, **settings: pool.submit(function, *arguments, **settings).result()


@pytest.fixture(scope="module")
def hopper(on_gpu):
    return on_gpu(fake_gpu.serve, 90, TWO_LAYERS, REQUESTS)


def test_hopper_takes_every_fast_path(hopper):
    assert (hopper.stack["matmul"], hopper.stack["attention"]) == ("block-fp8 cublaslt", "flash+cudnn")
    assert hopper.graphs == list(range(64, 513, 64)) and hopper.kernels > LAYERS_KERNELS


def test_after_the_warm_up_no_request_compiles_a_kernel_or_waits_for_the_device(hopper):
    assert (hopper.compiled_late, hopper.waits) == ([], 0)


def test_another_card_widens_fp8_and_streams_it_from_the_host(on_gpu):
    served = on_gpu(fake_gpu.serve, 89, TWO_LAYERS, REQUESTS, weight_memory=0, fp8_scales="power-of-two")
    assert served.stack["matmul"] == "cublaslt cublaslt+widened-fp8"
    assert served.memory.host_bytes > 750e6 and not served.memory.file_bytes
    assert (served.graphs, served.compiled_late, served.waits) == ([], [], 0)


def test_a_host_with_no_memory_to_spare_streams_from_the_files(on_gpu, tmp_path):
    folder = quantise_channels(save_tiny(tmp_path, "qwen3_5", dtype="bfloat16", **WIDE_HYBRID))
    served = on_gpu(fake_gpu.serve, 120, folder, REQUESTS[:3], host_bytes=0, weight_memory=0)
    assert served.memory.file_bytes and not served.memory.host_bytes


def test_doctors_self_test_runs(on_gpu):
    checks = on_gpu(fake_gpu.self_test, 90)
    assert len(checks) > 20 and [check for check in checks if not check.ok] == []


@pytest.mark.parametrize("architecture", fake_gpu.SHARED_MEMORY)
def test_every_kernel_compiles_and_fits_in_shared_memory(on_gpu, hopper, architecture):
    compiled = on_gpu(fake_gpu.compile_kernels, architecture, TWO_LAYERS, fp8_scales="power-of-two")
    assert compiled.keys() == hopper.kernels
    assert max(shared for shared, _, _ in compiled.values()) <= fake_gpu.SHARED_MEMORY[architecture]
    narrow = {name for name in LAYERS_KERNELS if "ld.global.v4" not in compiled[name][2]}
    assert not narrow, "these do not read sixteen bytes at a time"


@pytest.mark.parametrize(
    ("major", "triton", "warps"), [(9, "3.7.1", 4), (10, "3.7.1", 2), (12, "3.6.0", 2), (10, "3.10.0", 4)]
)
def test_the_recurrence_avoids_the_setting_that_races_on_blackwell(major, triton, warps):
    from verifier_kernels import delta

    assert delta.launch_settings(major, triton)[delta.RECURRENCE][1] == warps


@pytest.mark.parametrize(
    ("architecture", "gigabytes", "is_streamed", "least_task"),
    [(89, 24, True, 60_000), (89, 48, False, 150_000), (90, 80, False, 262_144)],
)
def test_the_27b_stays_within_a_card_on_the_longest_task_that_its_plan_allows(
    on_gpu, architecture, gigabytes, is_streamed, least_task
):
    plan, peak = on_gpu(fake_gpu.fill_memory, architecture, gigabytes * 10**9, FULL)
    assert 29e9 < plan.weight_bytes < 30e9  # FP8 stays FP8
    assert bool(plan.streamed_bytes) == is_streamed and plan.longest_task >= least_task
    assert plan.resident_bytes + 65_536 * plan.longest_task < peak < (gigabytes - 2) * 1e9
