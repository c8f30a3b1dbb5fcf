"""A folder that `profile build` accepts loads and is scored rightly. Any other is refused there."""

import json
import shutil
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import (
    CHANNEL_SETTINGS,
    edit_config,
    edit_tensors,
    quantise_blocks,
    quantise_channels,
    save_tiny,
    tiny_model,
)
from support.engines import ids, logprob_errors, reference_logits, request, score
from support.tasks import run_verifier
from verifier.devnet.tiny import write_tiny_model
from verifier.engine.batching.loading import check_folder, load_runner
from verifier.engine.interface import EngineConfig, Request
from verifier.errors import BadInput
from verifier.models.build import build_profile
from verifier_kernels.activation import FP8

WEIGHTS, EMBEDDING, HEAD = "model.safetensors", "model.embed_tokens.weight", "lm_head.weight"
# The second is an activation that our decoder lacks.
BOTH_PATHS = pytest.mark.parametrize("path", [{}, {"hidden_act": "gelu"}], ids=["packed", "transformers"])
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "hidden_size": 128}


def accepted(folder):
    check_folder(EngineConfig(folder))
    return load_runner(EngineConfig(folder, "cpu"))


def assert_scored_as(model, folder, one=None):
    one = one or request(9, 20)
    assert logprob_errors(score(accepted(folder), one)[0], reference_logits(model, one), one).max() < 1e-4


def assert_refused(folder, cause):
    for step in check_folder, load_runner:
        with pytest.raises(BadInput, match=cause):
            step(EngineConfig(folder, "cpu"))


@BOTH_PATHS
def test_a_stored_head_is_used_even_if_the_config_says_tied(tmp_path, path):
    edit_config(save_tiny(tmp_path, **path), tie_word_embeddings=True)
    assert_scored_as(tiny_model(**path), tmp_path)


@BOTH_PATHS
@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_tied_weights_may_be_stored_under_either_name_or_both(tmp_path, path, names):
    def rename(tensors):
        weight = tensors.pop(EMBEDDING)
        tensors.update({name: weight.clone() for name in names})

    edit_tensors(save_tiny(tmp_path, tie_word_embeddings=True, **path) / WEIGHTS, rename)
    assert_scored_as(tiny_model(tie_word_embeddings=True, **path), tmp_path)


@BOTH_PATHS
def test_an_untied_model_with_no_head_is_refused(tmp_path, path):
    edit_tensors(save_tiny(tmp_path, **path) / WEIGHTS, lambda tensors: tensors.pop(HEAD))
    assert_refused(tmp_path, HEAD)


@pytest.mark.parametrize("own_name", [WEIGHTS, "model-00001-of-00001.safetensors"])
def test_the_publishers_own_layout_beside_the_model_is_not_read(tmp_path, own_name):
    (save_tiny(tmp_path, "mistral") / WEIGHTS).rename(tmp_path / own_name)
    save_file({"layers.0.attention.wk.weight": torch.ones(4, 4)}, tmp_path / "consolidated.safetensors")
    assert_scored_as(tiny_model("mistral"), tmp_path)
    (tmp_path / own_name).unlink()
    assert_refused(tmp_path, "only consolidated.safetensors")


@BOTH_PATHS
@pytest.mark.parametrize(
    ("rope", "context"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 32}, 64),
        ({"rope_type": "linear", "factor": 2.0}, 128),
    ],
)
def test_a_rope_scaling_extends_the_context_as_it_does_in_a_server(tmp_path, path, rope, context):
    config = path | {"max_position_embeddings": 64, "rope_parameters": rope | {"rope_theta": 1e4}}
    assert accepted(save_tiny(tmp_path, "qwen2", **deepcopy(config))).context_length == context
    assert_scored_as(tiny_model("qwen2", **config), tmp_path, request(context - 20, 20))


@pytest.mark.parametrize("prompt", [10, 25, 32, 33])
def test_longrope_is_scored_as_it_was_generated_on_either_side_of_its_switch(tmp_path, prompt):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [*np.linspace(1, 30, 8)]}
    config = {"original_max_position_embeddings": 32, "rope_parameters": rope, "pad_token_id": 0}
    model, tokens = tiny_model("phi3", **deepcopy(config)), torch.tensor(ids(prompt + 14).astype(np.int64))
    with torch.no_grad():
        logits = torch.cat([model(tokens[None, :stop]).logits[:, -1] for stop in range(prompt, len(tokens))])
    one = Request(*np.split(tokens.numpy().astype(np.uint32), [prompt]), 5)
    assert (
        logprob_errors(score(accepted(save_tiny(tmp_path, "phi3", **config)), one)[0], logits, one).max()
        < 1e-4
    )


@pytest.mark.parametrize("quantise", [quantise_blocks, quantise_channels])
def test_an_fp8_mixture_of_experts_is_scored_as_its_dequantised_copy(tmp_path, quantise):
    from transformers import AutoModelForCausalLM

    plain = save_tiny(tmp_path / "plain", "qwen3_moe", head_dim=32, **EXPERTS)
    folder = quantise(shutil.copytree(plain, tmp_path / "fp8"))
    tensors = load_file(folder / WEIGHTS)
    for name in [name for name, tensor in tensors.items() if tensor.dtype == FP8]:
        scales = tensors.pop(f"{name}_scale" if quantise is quantise_channels else f"{name}_scale_inv")
        tensors[name] = tensors[name].float() * scales.float()  # no matrix here is larger than a block
    save_file(tensors, plain / WEIGHTS, {"format": "pt"})
    assert_scored_as(AutoModelForCausalLM.from_pretrained(plain), folder)


@BOTH_PATHS
def test_fp8_with_one_scale_a_matrix_and_static_inputs_is_scored(tmp_path, path):
    model = tiny_model(**path)

    def quantise(tensors):
        for name in [name for name in tensors if "_proj" in name]:
            scale = tensors[f"{name}_scale"] = tensors[name].abs().max() / 448
            tensors[name], tensors[name.replace("weight", "input_scale")] = (
                (tensors[name] / scale).to(FP8),
                2 * scale,
            )
            model.get_parameter(name).copy_(tensors[name].float() * scale)

    edit_tensors(save_tiny(tmp_path, **path) / WEIGHTS, quantise)
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "activation_scheme": "static"})
    assert_scored_as(model, tmp_path)


def compressed(**weights):
    settings = deepcopy(CHANNEL_SETTINGS)
    settings["config_groups"]["group_0"]["weights"] |= weights
    return settings


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("llama"))


@BOTH_PATHS
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, "quantised with 'awq'"),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64, 64]}},
            "weight_block_size",
        ),
        ({"quantization_config": compressed(type="int")}, "weights.type to 'int'"),
        ({"quantization_config": compressed(strategy="group")}, "weights.strategy to 'group'"),
        ({"quantization_config": compressed() | {"format": "pack-quantized"}}, "format to 'pack-quantized'"),
        ({"quantization_config": compressed() | {"kv_cache_scheme": {"num_bits": 8}}}, "kv_cache_scheme"),
        ({"quantization_config": "fp8"}, "wrong type"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "attn_factor": 0.9}}, "attn_factor"),
        ({"rope_parameters": {"rope_type": "linear", "factor": "two"}}, "wrong type|cannot run"),
        ({"rope_parameters": {"rope_type": "unheard-of"}}, "unheard-of"),
        ({"logit_scale": 0.5}, "logit_scale"),
        ({"architectures": ["OwnForCausalLM"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}, "own code"),
        ({"num_hidden_layers": 3}, r"model\.layers\.2\."),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\."),
        ({"intermediate_size": 64}, "config.json implies|cannot run"),
    ],
)
def test_what_cannot_be_scored_rightly_is_refused_with_its_cause(llama, tmp_path, path, changes, cause):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_config(folder, **path, **changes)
    assert_refused(folder, cause)


def test_an_adapter_beside_the_weights_is_refused(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "adapter_config.json").write_text("{}")
    assert_refused(folder, "merge it")


def test_a_model_that_looks_ahead_is_refused(tmp_path):
    assert_refused(save_tiny(tmp_path, "bert"), "not causal")


def test_a_model_too_large_for_this_host_is_still_matched_with_its_config(tmp_path, monkeypatch):
    monkeypatch.setattr("verifier.engine.device.host_memory", lambda: (1000, 1000))
    assert "checked but not run" in check_folder(EngineConfig(save_tiny(tmp_path, "gpt2")))[-1]
    edit_tensors(tmp_path / WEIGHTS, lambda tensors: tensors.pop("transformer.ln_f.bias"))
    with pytest.raises(BadInput, match="1 missing tensors"):
        check_folder(EngineConfig(tmp_path))


def test_a_tokenizer_that_cannot_be_read_is_refused(tmp_path):
    folder = write_tiny_model(tmp_path).model_dir
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(BadInput, match=r"tokenizer\.json"):
        build_profile(str(folder))


def test_the_command_names_the_cause_and_writes_nothing(tmp_path):
    folder = write_tiny_model(tmp_path / "model").model_dir
    edit_config(folder, quantization_config={"quant_method": "gptq"})
    done = run_verifier("profile", "build", folder, "--out", tmp_path / "profile", "--json")
    assert done.returncode == 2 and "gptq" in json.loads(done.stdout)["error"]
    assert not (tmp_path / "profile").exists()
