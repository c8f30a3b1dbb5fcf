"""Rotary positions: the angles that our decoder makes, and the context that a scaling gives any model."""

import math
from typing import Any

import torch
from torch import Tensor

from verifier.errors import BadInput

Rope = dict[str, Any]

ORIGINAL = "original_max_position_embeddings"
# The kinds that `angles` implements: the settings that each needs, and those that it lacks.
NEEDED = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", ORIGINAL),
    "yarn": ("factor",),
}
LACKED = "mscale", "mscale_all_dim"
# vLLM reads these and transformers does not, so neither of our paths has them. 1 changes nothing.
VLLM_ONLY = "attn_factor", "extrapolation_factor", "apply_yarn_scaling"


def stated_rope(text: dict[str, Any]) -> Rope:
    """The settings under either of their names, with the kind always as `rope_type`."""
    given = text.get("rope_scaling") or text.get("rope_parameters") or {}
    rope: Rope = {"rope_type": given.get("type", "default"), **given}
    if rope["rope_type"] == "dynamic" and not rope.get("alpha"):
        raise BadInput(
            "config.json asks for dynamic RoPE scaling, which vLLM and transformers compute differently, "
            "so no one result is right"
        )
    for key in VLLM_ONLY:
        if rope.get(key, 1) != 1:
            raise BadInput(f"config.json sets RoPE's {key} to {rope[key]!r}, which is not implemented")
    return rope


def is_implemented(rope: Rope) -> bool:
    needed = NEEDED.get(rope["rope_type"])
    by_layer_type = any(isinstance(value, dict) for value in rope.values())
    return (
        needed is not None
        and all(map(rope.get, needed))
        and not any(map(rope.get, LACKED))
        and not by_layer_type
    )


def scaled_context(rope: Rope, positions: int) -> int:
    """The longest sequence that a server accepts, given `max_position_embeddings`. This is vLLM's rule."""
    if rope["rope_type"] not in ("linear", "yarn"):
        return positions
    original = rope.get(ORIGINAL) or positions if rope["rope_type"] == "yarn" else positions
    return max(positions, int(original * (rope.get("factor") or 1)))


def angles(rope: Rope, rotary: int, positions: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[positions, 2, rotary / 2]: cosines then sines, rounded to the model's dtype as vLLM has them."""
    frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, rotary, 2).float() / rotary)
    kept, size = _share_kept(rope, frequencies), 1.0
    if kept is not None:
        frequencies = (1 - kept) * frequencies / rope["factor"] + kept * frequencies
    if rope["rope_type"] == "yarn":
        size = rope.get("attention_factor") or 1 + 0.1 * math.log(max(1, rope["factor"]))
    turns = torch.arange(positions, device=device).float()[:, None] * frequencies.to(device)
    return torch.stack([(size * turns.cos()).to(dtype), (size * turns.sin()).to(dtype)], 1)


def _share_kept(rope: Rope, frequencies: Tensor) -> Tensor | None:
    """For each frequency: 1 if the scaling leaves it alone, and 0 if it is slowed by the whole factor."""
    match rope["rope_type"]:
        case "linear":
            return torch.zeros_like(frequencies)
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept: Tensor = (rope[ORIGINAL] * frequencies / (2 * math.pi) - low) / (high - low)
            return kept.clamp(0, 1)
        case "yarn":
            # The ramp runs between the pairs that make these many turns within the original context.
            pairs = len(frequencies)
            first, last = (
                pairs * math.log(rope[ORIGINAL] / (2 * math.pi * turns), rope["rope_theta"])
                for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
            )
            if rope.get("truncate", True):
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * pairs - 1)
            return 1 - ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
    return None
