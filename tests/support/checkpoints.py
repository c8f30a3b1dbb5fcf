"""Tiny random checkpoints, saved in the layouts that real ones are published in."""

import inspect
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

DENSE = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
FAMILIES = {
    "llama": DENSE,
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 32},
    "qwen3_5": DENSE
    | {
        "head_dim": 32,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 32,
        "linear_conv_kernel_dim": 4,
    },
    "gpt2": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
    },
}
FP8_SETTINGS = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
# As llm-compressor writes its FP8_DYNAMIC scheme.
CHANNEL_SETTINGS = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*linear_attn.*"],
    "kv_cache_scheme": None,
    "sparsity_config": {},
    "transform_config": {},
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 8, "type": "float", "strategy": "channel", "symmetric": True},
            "input_activations": {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True},
            "output_activations": None,
        }
    },
}


def keep_transformers_off_fla():
    """Transformers 5.17 calls fla's Triton kernels whenever fla is installed, even for CPU tensors."""
    from transformers.models.qwen3_5 import modeling_qwen3_5 as module

    for name in "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule":
        setattr(module, name, inspect.unwrap(getattr(module, name)))


def tiny_model(family="llama", vocab_size=300, seed=0, **config):
    """A float32 transformers model in which every parameter matters, norms and biases included."""
    from transformers import AutoConfig, AutoModelForCausalLM

    if family == "qwen3_5":
        keep_transformers_off_fla()
    model_type = "qwen3_5_text" if family == "qwen3_5" else family
    settings = AutoConfig.for_model(model_type, **FAMILIES.get(family, DENSE) | config, vocab_size=vocab_size)
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(settings).eval().requires_grad_(False)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.uniform_(-6, 0)  # some heads remember for hundreds of tokens
            elif parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            else:
                logits = "embed" in name or "lm_head" in name or "wte" in name
                parameter.normal_(0, (2 if logits else 1) * parameter.shape[-1] ** -0.5)
    return model


def save_tiny(folder, family="llama", vocab_size=300, seed=0, dtype="float32", **config):
    """Write config.json and weights, with no tokenizer. `config` overrides the family's settings."""
    folder = Path(folder)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    tiny_model(family, vocab_size, seed, **config).to(dtype).save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    """Rewrite one safetensors file after `change` has edited its dictionary."""
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def quantise_blocks(folder, unquantised=("in_proj_a", "in_proj_b")):
    """Turn the projections into e4m3 in 128 x 128 blocks, each with a bf16 `weight_scale_inv`."""

    def change(tensors):
        for name, weight in _projections(tensors, unquantised):
            blocks = torch.nn.functional.pad(weight.float(), (0, 0, 0, -len(weight) % 128))
            blocks = blocks.view(len(blocks) // 128, 128, -1, 128)
            scales = (blocks.abs().amax((1, 3), keepdim=True) / 448).bfloat16()
            codes = (blocks / scales).clamp(-448, 448).view(-1, weight.shape[1])[: len(weight)]
            tensors[name] = codes.to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = scales[:, 0, :, 0].contiguous()

    edit_tensors(folder / "model.safetensors", change)
    edit_config(folder, quantization_config=FP8_SETTINGS)
    return folder


def quantise_channels(folder, unquantised=("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")):
    """Turn the projections into e4m3 with a bf16 `weight_scale` for each output, as the testnet's 4B is."""

    def change(tensors):
        for name, weight in _projections(tensors, unquantised):
            scales = tensors[f"{name}_scale"] = (weight.abs().amax(1, keepdim=True) / 448).bfloat16()
            tensors[name] = (weight.float() / scales).clamp(-448, 448).to(torch.float8_e4m3fn)

    edit_tensors(folder / "model.safetensors", change)
    edit_config(folder, quantization_config=CHANNEL_SETTINGS)
    return folder


def _projections(tensors, unquantised):
    return [
        (name, weight)
        for name, weight in tensors.items()
        if "_proj" in name and name.endswith(".weight") and name.split(".")[-2] not in unquantised
    ]


def publish_multimodal(folder):
    """Lay a Qwen3.5 text model out as the 27B is: nested config, a shard a layer, vision and MTP tensors."""
    shards = {
        "mtp.safetensors": {"mtp.fc.weight": torch.ones(4, 4)},
        "outside.safetensors": {"model.visual.pos_embed.weight": torch.ones(4, 4)},
    }
    for name, tensor in load_file(folder / "model.safetensors").items():
        name = name.replace("model.language_model.", "model.")
        file = f"layers-{name.split('.')[2]}" if ".layers." in name else "outside"
        published = name.replace("model.", "model.language_model.", 1)
        shards.setdefault(f"{file}.safetensors", {})[published] = tensor.clone()
    (folder / "model.safetensors").unlink()
    for file, tensors in shards.items():
        save_file(tensors, folder / file, {"format": "pt"})
    index = {
        "metadata": {},
        "weight_map": {name: file for file, tensors in shards.items() for name in tensors},
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    text = json.loads((folder / "config.json").read_text())
    outer = {key: text.pop(key) for key in ("quantization_config", "tie_word_embeddings") if key in text}
    text |= {"attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32"}
    outer |= {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(outer))
    return folder
