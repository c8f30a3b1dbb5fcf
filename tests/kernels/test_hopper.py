"""Every kernel that a model launches, compiled for an H100 with no GPU."""

import pytest

from support import kernels
from support.checkpoints import quantise_blocks, save_tiny
from support.engines import WIDE_HYBRID, ids, request
from verifier.engine.interface import Request, Sampling

SHARED_MEMORY = 227 * 1024
OURS = {"_add_norm", "_swiglu", "_gate_heads", "_gated_norm", "_rotate", "_merge", "_convolve", "_gates"}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    settings = WIDE_HYBRID | {"max_position_embeddings": 1024}
    folder = quantise_blocks(
        save_tiny(tmp_path_factory.mktemp("fp8"), "qwen3_5", 301, dtype="bfloat16", **settings)
    )
    samplings = None, Sampling(0), Sampling(1, 1), Sampling(1.3, 64), Sampling(2, repetition_penalty=1.2)
    requests = [
        request(prompt, output, top_k=top_k, sampling=sampling)
        for (prompt, output), top_k, sampling in zip(
            [(1, 1), (17, 3), (64, 65), (601, 40), (5, 16)], (1, 16, 20, 31, 32), samplings, strict=True
        )
    ]
    requests.append(Request(ids(66), ids(1), 64, ids(7)[None]))
    with kernels.process(kernels.target_hopper) as pool:
        return pool.submit(kernels.compile_for_hopper, folder, 64, requests).result()


def test_every_kernel_compiles_and_fits_in_shared_memory(compiled):
    warm, _ = compiled
    names = {name for name, _, _ in warm}
    assert OURS | {"_scan", "_select", "_weigh", "chunk_fwd_kernel_o"} <= names
    assert max(shared for _, shared, _ in warm) <= SHARED_MEMORY


def test_no_new_length_k_or_temperature_compiles_after_warm_up(compiled):
    _, late = compiled
    assert [name for name, _, _ in late] == []


def test_the_layers_kernels_read_sixteen_bytes_at_a_time(compiled):
    warm, _ = compiled
    narrow = {name for name, _, ptx in warm if name in OURS and "ld.global.v4" not in ptx}
    assert narrow <= {"_gates"}  # its rows are a few values wide
