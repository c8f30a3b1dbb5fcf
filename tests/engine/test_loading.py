"""What a model folder may hold, and what stops a load."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from support.checkpoints import edit_config, edit_tensors, publish_multimodal, quantise_blocks, save_tiny
from support.engines import assert_same_bits, open_engine, request
from verifier.engine.interface import EngineConfig
from verifier.engine.model.architecture import parse_architecture
from verifier.engine.model.foreign import ForeignModel
from verifier.engine.model.shapes import SHAPES
from verifier.errors import BadInput

UP = "model.language_model.layers.0.mlp.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("fp8"), "qwen3_5", hidden_size=128, intermediate_size=128)
    return publish_multimodal(quantise_blocks(folder))


@pytest.fixture
def published(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def answer(folder):
    with open_engine(folder) as engine:
        return engine.submit(request(4, 9)).result()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: t.pop(f"{UP}_scale_inv"), "lacks the tensor .*up_proj.weight_scale_inv"),
        (lambda t: t.pop(UP), "lacks the tensor .*up_proj.weight"),
        (
            lambda t: t.update({f"{UP}_zero_point": torch.ones(1)}),
            "1 unexplained tensors, such as .*zero_point",
        ),
        (lambda t: t.update({UP: t[UP].bfloat16()}), "unexplained tensors, such as .*weight_scale_inv"),
        (lambda t: t.update({UP: t[UP].view(torch.int8)}), "stored as torch.int8"),
        (lambda t: t.update({f"{UP}_scale_inv": torch.ones(128, 1)}), r"has shape \[128, 1\]"),
        (lambda t: t.update({"lm_head.weight": torch.ones(1)}), "repeats the tensor lm_head.weight"),
    ],
)
def test_a_missing_or_unexplained_tensor_stops_the_load(published, change, cause):
    edit_tensors(published / "layers-0.safetensors", change)
    with pytest.raises(BadInput, match=cause):
        open_engine(published)


def test_only_the_files_that_the_index_names_are_read(original, published):
    save_file({"lm_head.weight": torch.zeros(300, 128)}, published / "model.safetensors")
    assert_same_bits(answer(published), answer(original))


@pytest.mark.parametrize("name", ["../outside.safetensors", "pytorch_model.bin", "absent.safetensors"])
def test_an_index_may_name_only_safetensors_files_in_its_folder(published, name):
    (published / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"x": name}}))
    with pytest.raises(BadInput, match=name):
        open_engine(published)


def test_a_truncated_shard_is_named(published):
    shard = published / "layers-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(BadInput, match=r"cannot read .*layers-1"):
        open_engine(published)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_pickled_weights_are_never_loaded(tmp_path, family):
    (save_tiny(tmp_path, family) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(BadInput, match="no safetensors weights"):
        open_engine(tmp_path)


def test_a_models_own_code_is_never_run(tmp_path):
    (save_tiny(tmp_path) / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(
        tmp_path, model_type="custom", auto_map={"AutoConfig": "custom.A", "AutoModelForCausalLM": "custom.B"}
    )
    with pytest.raises(BadInput, match="transformers cannot run"):
        open_engine(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_transformers_may_not_swap_in_kernels_from_the_hub(tmp_path):
    model = ForeignModel(EngineConfig(save_tiny(tmp_path, "gpt2"))).load(torch.device("cpu"))
    assert not model.use_kernels


def test_transformers_may_not_make_up_a_missing_tensor(tmp_path):
    edit_tensors(save_tiny(tmp_path, "gpt2") / "model.safetensors", lambda t: t.pop("transformer.ln_f.bias"))
    with pytest.raises(BadInput, match="1 missing tensors"):
        open_engine(tmp_path)


def test_an_option_that_neither_path_implements_is_refused(published):
    config = json.loads((published / "config.json").read_text())
    edit_config(published, text_config=config["text_config"] | {"output_gate_type": "sigmoid"})
    with pytest.raises(BadInput, match="output_gate_type"):
        open_engine(published)


def test_a_nested_config_can_go_through_transformers(tmp_path):
    folder = publish_multimodal(save_tiny(tmp_path, "qwen3_5", hidden_act="gelu"))
    assert len(answer(folder).rank) == 9


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "cannot read"),
        ("[]", "JSON object"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "text_config": 3}', "wrong type"),
    ],
)
def test_a_malformed_config_is_named(tmp_path, content, cause):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(BadInput, match=cause):
        open_engine(tmp_path)


def test_a_config_with_a_bom_and_an_older_rope_layout_reads_the_same(tmp_path):
    folder = save_tiny(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    expected, config = answer(folder), json.loads((folder / "config.json").read_text())
    config |= {"rope_theta": config.pop("rope_parameters")["rope_theta"], "rope_scaling": None}
    (folder / "config.json").write_text(json.dumps(config, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert_same_bits(answer(folder), expected)


def test_the_27b_shape_is_three_recurrent_layers_to_each_attention_layer():
    shape = parse_architecture(SHAPES["qwen3.8-27b-fp8"])
    assert shape.recurrent == (True, True, True, False) * 16
    assert (shape.rotary, shape.fp8.in_blocks, sum(shape.delta.widths)) == (64, True, 10_240)
