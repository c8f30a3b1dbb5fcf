"""A fast path that is wrong, or whose rows depend on their batch, is replaced and logged, or refused."""

from dataclasses import replace

import pytest
import torch

from support.checkpoints import save_tiny
from support.engines import DEVICES, assert_same_bits, request, score
from support.kernels import attend
from verifier.engine.batching import loading
from verifier.engine.interface import EngineConfig
from verifier.engine.model import attending, flash, matmul, selftest
from verifier.engine.model.attention import CompiledAttention
from verifier.engine.model.matmul import Library
from verifier.errors import EngineFault
from verifier_kernels.activation import dequantise
from verifier_kernels.operations import TWINS

CPU = torch.device("cpu")
SHAPE = replace(selftest.AWKWARD, context_length=128)


def choose(monkeypatch, device, multiply, rows=2048):
    monkeypatch.setattr(matmul, "libraries", lambda *_: [Library("tried", torch.float32, multiply)])
    return matmul.choose_library.__wrapped__(24, 40, rows, torch.float32, torch.device(device))


def exact(x, weight):
    return (x.double() @ weight.double().t()).float()


@pytest.mark.parametrize("device", DEVICES)
def test_a_library_whose_bits_change_only_in_a_full_batch_is_given_fixed_slabs(monkeypatch, device):
    def multiply(x, weight, _):
        return exact(x, weight) + 1e-4 * (len(x) > 1024)

    assert choose(monkeypatch, device, multiply, rows=1024).name == "tried"
    library = choose(monkeypatch, device, multiply)
    x, weight = torch.rand(2048, 40, device=device), torch.rand(24, 40, device=device)
    assert library.name == "tried+slabs"
    assert torch.equal(library.multiply(x[16:80], weight, None), library.multiply(x, weight, None)[16:80])


def test_a_library_that_is_wrong_is_refused(monkeypatch):
    with pytest.raises(EngineFault, match="no library multiplies a 24 x 40 matrix"):
        choose(monkeypatch, "cpu", lambda x, weight, _: 1.1 * exact(x, weight))


def raising(error):
    def fail(*_):
        raise error

    return fail


def fp8_passes(monkeypatch, spoil):
    def block_fp8(x, weight, scales):
        wide = weight.float() * torch.kron(scales, torch.ones(128, 128))
        return spoil(exact(dequantise(x.codes, x.scales), wide))

    monkeypatch.setattr(matmul, "has_block_fp8", lambda _: True)
    monkeypatch.setattr(matmul, "block_fp8", block_fp8)
    return matmul.runs_in_block_fp8.__wrapped__(128, 512, 256, CPU)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda product: product, None),
        (lambda product: product * 2, "differs from that of plain float32"),
        (lambda product: product + 1e-3 * len(product) / 256, "among 16 differs from its result among 256"),
        (raising(RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")), "CUBLAS_STATUS_NOT_SUPPORTED"),
    ],
)
def test_the_fp8_matmul_is_never_given_up_in_silence(monkeypatch, caplog, spoil, cause):
    assert fp8_passes(monkeypatch, spoil) == (cause is None)
    assert cause in caplog.text if cause else not caplog.text


def test_running_out_of_memory_in_a_trial_does_not_choose_the_bits(monkeypatch):
    with pytest.raises(torch.OutOfMemoryError):
        fp8_passes(monkeypatch, raising(torch.OutOfMemoryError()))


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return EngineConfig(save_tiny(tmp_path_factory.mktemp("model"), "qwen3_5"), "cpu")


def forgetful_rule(q, k, v, decay, strength, states, sequences, keep):
    out, last = TWINS.delta_rule(q, k, v, decay, strength, states, sequences, keep)
    return out, last * (1 + 1e-6) if keep else None


SPOILT = {
    "swiglu": (lambda x, form: TWINS.swiglu(x.flip(1), form), "differs from the twin's"),
    "delta_gates": (
        lambda x, *rest: TWINS.delta_gates(x * (1 + 1e-7 * (len(x) > 350)), *rest),
        "depends on the other rows",
    ),
    "delta_rule": (forgetful_rule, "where a sequence is cut"),
    "rotate": (raising(RuntimeError("ptxas failed")), "ptxas failed"),
}


def test_kernels_that_fail_are_replaced_by_their_twins_logged_and_named_in_the_stack(
    hybrid, monkeypatch, caplog
):
    [expected] = score(loading.load_runner(hybrid), request(20, 70))
    kernels = TWINS._replace(**{name: kernel for name, (kernel, _) in SPOILT.items()})
    monkeypatch.setattr(loading, "prepare", lambda _: kernels)
    runner = loading.load_runner(hybrid)
    assert set(runner.stack["twins"].split()) == SPOILT.keys()
    for name, (_, cause) in SPOILT.items():
        assert any(f"The {name} kernel" in line and cause in line for line in caplog.messages)
    assert_same_bits(score(runner, request(20, 70))[0], expected)


def test_the_heads_kernels_are_also_tried_for_a_model_that_transformers_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "prepare", lambda _: TWINS._replace(rank_logits=raising(RuntimeError())))
    runner = loading.load_runner(EngineConfig(save_tiny(tmp_path, "gpt2"), "cpu"))
    assert runner.stack["twins"] == "rank_logits" and len(score(runner, request(3, 4))[0].rank) == 4


def test_the_engine_refuses_to_serve_if_the_twin_fails_too(hybrid, monkeypatch):
    spoilt = TWINS._replace(delta_gates=SPOILT["delta_gates"][0])
    monkeypatch.setattr(loading, "prepare", lambda _: TWINS._replace(delta_gates=raising(RuntimeError())))
    monkeypatch.setattr(selftest, "TWINS", spoilt)
    with pytest.raises(EngineFault, match="neither the delta_gates kernel nor its twin"):
        loading.load_runner(hybrid)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda out, inputs: out, None),
        (lambda out, inputs: out.roll(1, 1), "differs from that of plain attention"),
        (lambda out, inputs: out * (1 + 0.01 * (len(out) > 350)), "depends on the other rows"),
        (
            lambda out, inputs: out * (1 + 0.01 * bool(inputs.batch.segments[0].start)),
            "where a sequence is cut",
        ),
    ],
)
def test_a_fast_attention_that_fails_gives_way_to_the_plain_one(monkeypatch, caplog, spoil, cause):
    class Fast(CompiledAttention):
        def __call__(self, q, kv, inputs, layer):
            return spoil(super().__call__(q, kv, inputs, layer), inputs)

    monkeypatch.setattr(attending, "CompiledAttention", Fast)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    chosen = attending.choose_attention(TWINS, replace(SHAPE, head_size=32), CPU, torch.bfloat16, 2048)
    assert chosen.name == ("blocks-fp32" if cause else "compiled-bf16") and (cause or "") in caplog.text


@pytest.mark.parametrize(("drift", "name"), [(0, "flash+cudnn"), (1e-5, "flash")])
def test_cudnn_is_not_used_if_a_query_depends_on_its_row(monkeypatch, drift, name):
    def cudnn(q, k, v):
        out, lse = attend(q, k, v, causal=False)
        return out, lse + drift * torch.arange(len(q))

    monkeypatch.setattr(flash, "flash", lambda q, k, v, *_: attend(q, k, v, causal=True))
    monkeypatch.setattr(flash, "cudnn", cudnn)
    assert flash.choose_flash(TWINS, SHAPE, CPU, torch.bfloat16, 32).name == name
