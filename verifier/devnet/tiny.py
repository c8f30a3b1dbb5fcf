"""A tiny random model with a byte-level tokenizer, for soaks and tests. It needs no download."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from verifier.models.build import build_profile
from verifier.models.profiles import ModelProfile

VOCAB_SIZE, HIDDEN, MLP, LAYERS = 320, 64, 128, 2
_SPECIAL = "<|start|>", "<|end|>", "<|stop|>"  # ids 256 to 258; the head's other rows are padding
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def _weights(seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    matrices = {"model.embed_tokens": (VOCAB_SIZE, HIDDEN), "lm_head": (VOCAB_SIZE, HIDDEN)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        matrices |= {f"{layer}.self_attn.{name}_proj": (HIDDEN, HIDDEN) for name in "qkvo"}
        matrices |= {f"{layer}.mlp.{name}_proj": (MLP, HIDDEN) for name in ("gate", "up")}
        matrices[f"{layer}.mlp.down_proj"] = HIDDEN, MLP
        norms += f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"
    weights = {name: random.normal(0, 2 / shape[1] ** 0.5, shape) for name, shape in matrices.items()}
    weights |= {name: np.ones(HIDDEN) for name in norms}
    return {f"{name}.weight": weight.astype(np.float32) for name, weight in weights.items()}


def write_tiny_model(
    folder: Path, *, seed: int = 0, context_length: int = 2048, top_k: int = 8
) -> ModelProfile:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(_weights(seed), folder / "model.safetensors", metadata={"format": "pt"})
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(_SPECIAL))
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": VOCAB_SIZE,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "max_position_embeddings": context_length,
        "rms_norm_eps": 1e-6,
        "tie_word_embeddings": False,
    }
    tokenizer_config = {
        "tokenizer_class": "TokenizersBackend",
        "chat_template": _TEMPLATE,
        "eos_token": "<|end|>",
    }
    for name, content in (
        ("config.json", config),
        ("generation_config.json", {"eos_token_id": [257, 258]}),
        ("tokenizer_config.json", tokenizer_config),
    ):
        (folder / name).write_text(json.dumps(content))
    return build_profile(str(folder), top_k=top_k)
