"""A checkpoint's config.json, read without transformers, for the families that our decoder implements."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verifier.errors import BadInput

Config = dict[str, Any]

FAMILIES = {"llama", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text"}
DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

# Options that change the forward pass, with the values that our decoder implements. Absent is allowed.
IMPLEMENTED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "is_causal": (True,),
    "per_layer_config": (None, {}),
    "rope_interleaved": (False,),
    "use_sliding_window": (False, None),
}
# The same for options that vLLM honours and transformers ignores, so that neither of our paths has them.
IMPLEMENTED_ANYWHERE: dict[str, tuple[object, ...]] = {
    "attn_output_gate": (True,),
    "output_gate_type": ("silu", "swish", None),
}
LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class Unsupported(Exception):
    """The config asks for something that our decoder does not implement. Transformers runs it instead."""


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def widths(self) -> list[int]:
        """Of the convolved queries, keys and values."""
        keys = self.key_heads * self.key_size
        return [keys, keys, self.value_heads * self.value_size]


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    context_length: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    rotary: int  # the columns of a head that RoPE turns
    rope: Config
    recurrent: tuple[bool, ...]  # per layer: Gated DeltaNet rather than attention
    delta: DeltaShape | None  # Qwen3.5, which also gates its attention and stores norm weights less one
    head_norms: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied: bool
    block_fp8: bool

    def angles(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """[context, 2, rotary / 2]: cosines then sines, rounded to the model's dtype as vLLM has them."""
        frequencies = 1 / self.rope["rope_theta"] ** (torch.arange(0, self.rotary, 2).float() / self.rotary)
        if self.rope["rope_type"] == "llama3":
            factor, low, high, original = (self.rope[key] for key in LLAMA3_ROPE)
            kept = ((original * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            frequencies = (1 - kept) * frequencies / factor + kept * frequencies
        turns = torch.arange(self.context_length, device=device).float()[:, None] * frequencies.to(device)
        return torch.stack([turns.cos(), turns.sin()], 1).to(dtype)


def choose_dtype(config: Config, asked: str | None) -> torch.dtype:
    levels = [config, config.get("text_config") or {}]
    stated = [level[key] for level in levels for key in ("dtype", "torch_dtype") if level.get(key)]
    name = str(asked or next(iter(stated), "float32")).lower()
    if name not in DTYPES:
        raise BadInput(f"dtype {name!r} is not one of {', '.join(DTYPES)}")
    return DTYPES[name]


def parse_architecture(config: Config) -> Architecture:
    family = config.get("model_type")
    if family not in FAMILIES:
        raise Unsupported(f"model_type {family!r}")
    text = config.get("text_config") or config
    hybrid = family.startswith("qwen3_5")
    for key, allowed in IMPLEMENTED_ANYWHERE.items():
        if hybrid and text.get(key, allowed[0]) not in allowed:
            raise BadInput(f"config.json sets {key} to {text[key]!r}, which is not implemented")
    for key, allowed in IMPLEMENTED.items():
        if text.get(key, allowed[0]) not in allowed:
            raise Unsupported(f"{key} = {text[key]!r}")

    hidden, heads = _size(text, "hidden_size"), _size(text, "num_attention_heads")
    head_norms = family.startswith("qwen3")
    head_size = _size(text, "head_dim", None if head_norms else hidden // heads)
    kv_heads = _size(text, "num_key_value_heads", heads if family == "llama" else None)
    if heads % kv_heads:
        raise BadInput(f"config.json has {heads} query heads, which {kv_heads} key heads do not divide")
    rope = _rope(text, hybrid)
    bias = family != "qwen2" and bool(text.get("attention_bias"))
    return Architecture(
        vocab_size=_size(text, "vocab_size"),
        context_length=_size(text, "max_position_embeddings"),
        hidden=hidden,
        intermediate=_size(text, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=float(text.get("rms_norm_eps", 1e-6)),
        rotary=int(head_size * rope["partial_rotary_factor"]),
        rope=rope,
        recurrent=_recurrent_layers(text, hybrid),
        delta=_delta_shape(text) if hybrid else None,
        head_norms=head_norms,
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        mlp_bias=family == "llama" and bool(text.get("mlp_bias")),
        tied=bool(config.get("tie_word_embeddings", text.get("tie_word_embeddings"))),
        block_fp8=_block_fp8(config.get("quantization_config") or text.get("quantization_config")),
    )


def _size(text: Config, key: str, default: int | None = None) -> int:
    value = default if text.get(key) is None else text[key]
    if value is None:
        raise Unsupported(f"a default for {key}")
    if not isinstance(value, int) or value < 1:
        raise BadInput(f"config.json sets {key} to {value!r}, which is not a positive integer")
    return value


def _rope(text: Config, hybrid: bool) -> Config:
    given = text.get("rope_scaling") or text.get("rope_parameters") or {}
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": text.get("rope_theta", 10_000.0),
        "partial_rotary_factor": text.get("partial_rotary_factor") or (0.25 if hybrid else 1.0),
        **given,
    }
    scaled_as_llama3 = rope["rope_type"] == "llama3" and all(key in rope for key in LLAMA3_ROPE)
    if rope["rope_type"] != "default" and not scaled_as_llama3:
        raise Unsupported(f"rope_type {rope['rope_type']!r}")
    if any(isinstance(value, dict) for value in given.values()):
        raise Unsupported("RoPE settings by layer type")
    if rope["partial_rotary_factor"] != 1 and not hybrid:
        raise Unsupported("partial_rotary_factor")
    return rope


def _recurrent_layers(text: Config, hybrid: bool) -> tuple[bool, ...]:
    count = _size(text, "num_hidden_layers")
    interval = _size(text, "full_attention_interval", 4) if hybrid else 1
    kinds = text.get("layer_types") or [
        "linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(count)
    ]
    if len(kinds) != count:
        raise BadInput(f"config.json has {count} layers but {len(kinds)} layer_types")
    if others := set(kinds) - {"full_attention", "linear_attention" if hybrid else None}:
        raise Unsupported(f"layer_types {sorted(others)}")
    return tuple(kind == "linear_attention" for kind in kinds)


def _delta_shape(text: Config) -> DeltaShape:
    keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    return DeltaShape(*(_size(text, f"linear_{key}") for key in keys))


def _block_fp8(settings: Config | None) -> bool:
    if not settings:
        return False
    stated = (
        settings.get("quant_method"),
        settings.get("weight_block_size"),
        settings.get("activation_scheme", "dynamic"),
        settings.get("fmt", "e4m3"),
        settings.get("scale_fmt") or "float",
    )
    if stated != ("fp8", [128, 128], "dynamic", "e4m3", "float"):
        raise Unsupported(f"quantization_config {stated}")
    return True
