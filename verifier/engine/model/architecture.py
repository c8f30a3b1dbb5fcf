"""A checkpoint's config.json, read without transformers, for the families that our decoder implements."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from verifier.engine.model.quantisation import Fp8, parse_quantisation
from verifier.engine.model.rope import ORIGINAL, Rope, angles, is_implemented, scaled_context, stated_rope
from verifier.errors import BadInput

Config = dict[str, Any]

FAMILIES = {"llama", "mistral", "qwen2", "qwen3", "qwen3_5", "qwen3_5_text"}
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
IMPLEMENTED_ANYWHERE: dict[str, dict[str, tuple[object, ...]]] = {
    "llama": {"logit_scale": (1, None)},
    "mistral": {"logit_scale": (1, None), "llama_4_scaling": (None,)},
    "qwen3_5": {"attn_output_gate": (True,), "output_gate_type": ("silu", "swish", None)},
}
MISTRAL_WINDOW = 4096  # where its config.json is silent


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
    rope: Rope
    recurrent: tuple[bool, ...]  # per layer: Gated DeltaNet rather than attention
    delta: DeltaShape | None  # Qwen3.5, which also gates its attention and stores norm weights less one
    head_norms: bool
    qkv_bias: bool
    out_bias: bool
    mlp_bias: bool
    tied: bool  # one matrix may stand for both the embedding and the head
    fp8: Fp8 | None


@contextmanager
def well_typed() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise BadInput(f"config.json has a value of the wrong type: {error}") from error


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
    if not _is_stock(config, family):
        raise Unsupported("the code that auto_map names")
    for key, allowed in IMPLEMENTED_ANYWHERE.get(family.removesuffix("_text"), {}).items():
        if text.get(key, allowed[0]) not in allowed:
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
    rotary = int(head_size * rope["partial_rotary_factor"])
    if rotary % 2 or not angles(rope, rotary, 2, torch.device("cpu"), torch.float32).isfinite().all():
        raise BadInput(f"config.json's RoPE settings give no angles for {rotary} columns of a head")
    context = scaled_context(rope, _size(text, "max_position_embeddings"))
    if family == "mistral" and (text.get("sliding_window", MISTRAL_WINDOW) or context) < context:
        raise Unsupported("a sliding window that is shorter than the context")
    bias = family not in ("mistral", "qwen2") and bool(text.get("attention_bias"))
    return Architecture(
        vocab_size=_size(text, "vocab_size"),
        context_length=context,
        hidden=hidden,
        intermediate=_size(text, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=float(text.get("rms_norm_eps", 1e-6)),
        rotary=rotary,
        rope=rope,
        recurrent=_recurrent_layers(text, hybrid),
        delta=_delta_shape(text) if hybrid else None,
        head_norms=head_norms,
        qkv_bias=bias or family == "qwen2",
        out_bias=bias,
        mlp_bias=family == "llama" and bool(text.get("mlp_bias")),
        tied=any(level.get("tie_word_embeddings") for level in (config, text)),
        fp8=parse_quantisation(config),
    )


def _is_stock(config: Config, family: str) -> bool:
    """A model with code of its own may keep its parent's `model_type`, but it has another class."""
    names = config.get("architectures") or [] if config.get("auto_map") else []
    return all(name.lower().startswith(family.removesuffix("_text") + "for") for name in names)


def _size(text: Config, key: str, default: int | None = None) -> int:
    value = default if text.get(key) is None else text[key]
    if value is None:
        raise Unsupported(f"a default for {key}")
    if not isinstance(value, int) or value < 1:
        raise BadInput(f"config.json sets {key} to {value!r}, which is not a positive integer")
    return value


def _rope(text: Config, hybrid: bool) -> Rope:
    rope = {
        "rope_theta": text.get("rope_theta", 10_000.0),
        "partial_rotary_factor": text.get("partial_rotary_factor") or (0.25 if hybrid else 1.0),
        ORIGINAL: _size(text, "max_position_embeddings"),
        **stated_rope(text),
    }
    if text.get(ORIGINAL, rope[ORIGINAL]) != rope[ORIGINAL] and rope["rope_type"] != "default":
        raise Unsupported(f"{ORIGINAL} outside RoPE's own settings")
    if not is_implemented(rope):
        raise Unsupported(f"these settings of rope_type {rope['rope_type']!r}")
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
    shape = DeltaShape(*(_size(text, f"linear_{key}") for key in keys))
    if shape.value_heads % shape.key_heads:
        raise BadInput(f"config.json has {shape.value_heads} value heads, which its key heads do not divide")
    return shape
