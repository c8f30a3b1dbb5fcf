"""Our decoder against transformers, an independent FP8 reference, and vLLM's own prefill."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import scaled_dot_product_attention

from support.checkpoints import publish_multimodal, quantise_blocks, quantise_channels, save_tiny, tiny_model
from support.engines import DEVICES, WIDE_HYBRID, logprob_errors, open_engine, reference_logits, request
from support.shared import transcripts
from verifier.engine.interface import Request
from verifier.engine.model.attention import NO_TILES, BlockAttention
from verifier.engine.model.batch import Batch, Segment
from verifier.models.folder import verified_folder
from verifier.models.profiles import load_profile

LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e4,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
PACKED = {
    "llama": ("llama", {}),
    "llama, tied, with biases": (
        "llama",
        {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama 3 rope": ("llama", {"rope_parameters": LLAMA3, "head_dim": 24}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3.5": ("qwen3_5", {}),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 24}),
    "mistral, with a window that holds the context": ("mistral", {}),
    "linear rope": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}),
    "yarn": ("qwen3", {"rope_parameters": YARN}),
    "yarn, tuned": (
        "qwen2",
        {
            "rope_parameters": YARN
            | {"beta_fast": 8, "beta_slow": 2, "attention_factor": 1.3, "truncate": False}
        },
    ),
}
THROUGH_TRANSFORMERS = {
    "gpt2": ("gpt2", {}),
    "capped logits and attention": (
        "gemma2",
        {"head_dim": 16, "final_logit_softcapping": 3.0, "attn_logit_softcapping": 0.2},
    ),
    "gelu": ("llama", {"hidden_act": "gelu"}),
    "yarn with mscale": ("qwen3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.5}}),
    "mistral with a short window": ("mistral", {"sliding_window": 16}),
    "sliding window": ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}),
}


@pytest.mark.parametrize("name", PACKED | THROUGH_TRANSFORMERS)
def test_float32_logprobs_are_within_1e_4_of_transformers(tmp_path, name):
    family, config = (PACKED | THROUGH_TRANSFORMERS)[name]
    model = tiny_model(family, **config)
    model.set_attn_implementation("eager")
    with open_engine(save_tiny(tmp_path, family, **config), batch_tokens=128) as engine:
        assert (engine.info.stack["decoder"] == "packed") == (name in PACKED)
        for one in request(1, 1), request(70, 200):
            scores, logits = engine.submit(one).result(), reference_logits(model, one)
            assert logprob_errors(scores, logits, one).max() < 1e-4
            np.testing.assert_allclose(scores.top_logprob, logits.log_softmax(-1).topk(5).values, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", "float16"), ("qwen2", "bfloat16"), ("qwen3", "bfloat16"), ("qwen3_5", "bfloat16")],
)
def test_half_precision_stays_near_float32(tmp_path, family, dtype, device):
    config = WIDE_HYBRID if family == "qwen3_5" else {}
    model = tiny_model(family, **config).to(getattr(torch, dtype)).float()
    one = request(70, 130)
    with open_engine(save_tiny(tmp_path, family, dtype=dtype, **config), device) as engine:
        errors = logprob_errors(engine.submit(one).result(), reference_logits(model, one), one)
    assert errors.mean() < 0.04  # bf16 logits between 4 and 8 come in steps of 0.03


def test_attention_across_windows_is_plain_causal_attention_for_each_packed_sequence():
    lengths, generator = [700, 3, 257, 513], torch.Generator().manual_seed(0)
    q, kv = (torch.randn(*shape, 16, generator=generator) for shape in ((1473, 6), (2, 1473, 2)))
    q *= torch.tensor([1, 1, 5, 5, 40, 40])[:, None]  # so that in some rows one side of a window has it all
    segments = [Segment(np.zeros(length, np.uint32), 0, range(0)) for length in lengths]
    packed = BlockAttention()(q, kv, Batch(segments, 1, NO_TILES).to(q.device), 0)
    for actual, *own in zip(*(x.split(lengths) for x in (packed, q, *kv)), strict=True):
        operands = (x.double().transpose(0, 1) for x in own)
        expected = scaled_dot_product_attention(*operands, is_causal=True, enable_gqa=True)
        torch.testing.assert_close(actual, expected.transpose(0, 1).float(), atol=1e-4, rtol=0)


def test_a_hybrid_agrees_with_step_by_step_decoding(tmp_path):
    prompt = request(5, 0).prompt
    generated = tiny_model("qwen3_5").generate(
        torch.tensor(prompt.astype(np.int64))[None],
        max_new_tokens=70,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    one = Request(prompt, generated.sequences[0, 5:].numpy().astype(np.uint32), 5)
    with open_engine(publish_multimodal(save_tiny(tmp_path, "qwen3_5"))) as engine:
        scores = engine.submit(one).result()
    assert logprob_errors(scores, torch.cat(generated.logits), one).max() < 1e-4
    assert (scores.rank == 1).all()


def fp8_reference(folder, family, config, round_inputs=False):
    """Transformers over the dequantised weights, and with each block FP8 layer's input rounded if asked."""

    def rounded(_, arguments):
        groups = arguments[0].double().unflatten(-1, (-1, 128))
        scale = groups.abs().amax(-1, keepdim=True) / 448
        step = 2 ** ((groups / scale).abs().log2().floor().clamp_min(-6) - 3)  # e4m3 has three mantissa bits
        return ((groups / scale / step).round() * step * scale).flatten(-2).float()

    model = tiny_model(family, **config)
    tensors = {
        name.replace("language_model.", ""): x for name, x in load_file(folder / "model.safetensors").items()
    }
    for name, parameter in model.named_parameters():
        parameter.copy_(tensors[name].float())
        if (scales := tensors.get(f"{name}_scale_inv")) is not None:
            parameter *= torch.kron(scales.float(), torch.ones(128, 128))[: len(parameter)]
            if round_inputs:
                model.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(rounded)
        parameter *= tensors.get(f"{name}_scale", 1)
    return model


@pytest.mark.parametrize(
    ("family", "quantise", "unquantised"),
    [
        ("qwen3_5", quantise_blocks, ("in_proj_a", "in_proj_b")),
        ("qwen3_5", quantise_blocks, ("in_proj_z", "k_proj")),
        ("qwen2", quantise_blocks, ()),
        ("qwen3_5", quantise_channels, ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")),
        ("mistral", quantise_channels, ("up_proj",)),
    ],
)
def test_widened_fp8_is_within_1e_4_of_the_dequantised_model(
    tmp_path, monkeypatch, family, quantise, unquantised
):
    monkeypatch.setattr("verifier.engine.model.linear.CPU_TILE", 1)  # so that matrices take several tiles
    config = {"hidden_size": 128, "intermediate_size": 256}
    folder = quantise(save_tiny(tmp_path, family, **config), unquantised)
    model, one = fp8_reference(folder, family, config), request(30, 70)
    with open_engine(publish_multimodal(folder) if family == "qwen3_5" else folder) as engine:
        assert engine.info.stack["decoder"] == "packed"
        assert logprob_errors(engine.submit(one).result(), reference_logits(model, one), one).max() < 1e-4


@pytest.mark.parametrize("activation", ["silu", "gelu"], ids=["packed", "transformers"])
def test_power_of_two_scales_round_the_weights_again_and_are_named_in_the_stack(tmp_path, activation):
    config = {"hidden_size": 128, "intermediate_size": 256, "hidden_act": activation}
    folder, one = quantise_blocks(save_tiny(tmp_path, **config)), request(30, 70)
    model = fp8_reference(folder, "llama", config)
    for name, weight in model.named_parameters():
        for block in (part for rows in weight.split(128) for part in rows.split(128, -1) if "_proj" in name):
            scale = 2 ** (block.abs().max() / 448).log2().ceil()
            block.copy_((block / scale).to(torch.float8_e4m3fn).float() * scale)
    errors = {}
    for scales in "stored", "power-of-two":
        with open_engine(folder, fp8_scales=scales) as engine:
            scores = engine.submit(one).result()
            errors[engine.info.stack["fp8-scales"]] = logprob_errors(
                scores, reference_logits(model, one), one
            ).max()
    assert errors["power-of-two"] < 1e-4 < 1e-2 < errors["stored"]


@pytest.mark.gpu
def test_the_fp8_matmul_agrees_with_the_dequantised_reference(tmp_path):
    folder = quantise_blocks(save_tiny(tmp_path, "qwen3_5", dtype="bfloat16", **WIDE_HYBRID))
    model, one = fp8_reference(folder, "qwen3_5", WIDE_HYBRID, True), request(70, 130)
    with open_engine(folder, "cuda") as engine:
        errors = logprob_errors(engine.submit(one).result(), reference_logits(model, one), one)
        assert "block-fp8" in engine.info.stack["matmul"] or torch.cuda.get_device_capability() != (9, 0)
    assert errors.mean() < 0.3  # bf16 noise tips many FP8 roundings


def test_smollm2_is_within_0_03_of_vllms_own_prefill():
    honest = [transcript for transcript in transcripts() if transcript.get("peer_prefill")]
    with open_engine(verified_folder(load_profile("smollm2-135m"))) as engine:
        futures = [
            engine.submit(
                Request(
                    *(np.array(t[key], np.uint32) for key in ("input_token_ids", "generated_token_ids")), 16
                )
            )
            for t in honest
        ]
        ours = np.concatenate([future.result().logprob for future in futures])
    theirs = np.concatenate([transcript["peer_prefill"]["logprobs"] for transcript in honest])
    assert len(ours) > 2000 and np.abs(ours - theirs).mean() <= 0.03
