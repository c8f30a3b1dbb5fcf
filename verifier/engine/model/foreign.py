"""A model of another family, as one of transformers' own classes. It opens no file and fetches no code."""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from types import EllipsisType
from typing import Any, Self

import torch
import transformers
from torch import Tensor

from verifier.engine.device import is_out_of_memory
from verifier.engine.interface import EngineConfig
from verifier.engine.model.architecture import Config, choose_dtype, well_typed
from verifier.engine.model.quantisation import parse_quantisation
from verifier.engine.model.rope import ORIGINAL, scaled_context, stated_rope
from verifier.engine.model.weights import STORED_DTYPES, Stored, stored_tensors
from verifier.errors import BadInput
from verifier.files import read_json
from verifier_kernels.activation import FP8, GROUP
from verifier_kernels.fp8 import round_again, widen

UNSTATED_CONTEXT = 2048
CONTEXT_KEYS = "max_position_embeddings", "max_seq_len", "seq_length"
DROPPED_KEYS = "auto_map", "quantization_config", "compression_config"
REFUSALS = AssertionError, AttributeError, ImportError, KeyError, RuntimeError, TypeError, ValueError


class Unread:
    """Stands for a tensor as a slice of a safetensors file does, which transformers reads as it goes.

    Tensors read beforehand would be held beside the copies that it makes when it merges experts.
    """

    def __init__(self, stored: Stored, read: Callable[[], Tensor] | None) -> None:
        """With nothing to read, it becomes a tensor that has a shape and no memory."""
        self._stored, self._read = stored, read

    def get_dtype(self) -> str:
        return next(name for name, dtype in STORED_DTYPES.items() if dtype == self._stored.dtype)

    def get_shape(self) -> list[int]:
        return list(self._stored.shape)

    def __getitem__(self, _: EllipsisType) -> Self:
        return self

    def to(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> Tensor:
        if self._read:
            return self._read().to(device, dtype)
        return torch.empty(self._stored.shape, dtype=dtype or self._stored.dtype, device="meta")


class ForeignModel:
    def __init__(self, config: EngineConfig) -> None:
        self._folder, self.fp8_scales = config.model_dir, config.fp8_scales
        stated = read_json(self._folder / "config.json")
        with well_typed():
            self.dtype, self.fp8 = choose_dtype(stated, config.dtype), parse_quantisation(stated)
        self._stored = stored_tensors(self._folder)
        own = [name for name in stated.get("architectures") or () if not hasattr(transformers, str(name))]
        if own and stated.get("auto_map"):
            raise BadInput(
                f"transformers cannot run {own[0]} without the model's own code, which is never run"
            )
        try:
            self._settings = transformers_config(stated)
            self._class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(self._settings)]
            self._text = self._settings.get_text_config()
            rope = stated_rope(self._text.to_dict())
            self.context_length, self.vocab_size = context_length(self._text), int(self._text.vocab_size)
        except Exception as error:  # a config's validators have no common base
            raise self._refusal(error) from error
        self.rope_switch: int | None = None
        if rope["rope_type"] in ("longrope", "su"):
            self.rope_switch = getattr(self._text, ORIGINAL, None) or rope.get(ORIGINAL)
        # Torch's fused attention has no cap on the scores, and transformers may use it all the same.
        self._eager = any("softcap" in key and "attn" in key and cap for key, cap in vars(self._text).items())

    @property
    def nbytes(self) -> int:
        return sum(math.prod(stored.shape) for stored in self._stored.values()) * self.dtype.itemsize

    def longest_sequence(self, room: int) -> int:
        """An estimate of how many tokens one call can take in so many bytes."""
        hidden = getattr(self._text, "hidden_size", 0) or 4096
        # A mask always, and with eager attention three copies of every head's scores.
        square = 4 + 12 * getattr(self._text, "num_attention_heads", 1) * self._eager
        lengths = range(1, self.context_length + 1)
        return bisect_right(
            lengths, room, key=lambda n: n * 32 * hidden * self.dtype.itemsize + n * n * square
        )

    def load(self, device: torch.device) -> Any:
        """On `meta`, no tensor is read."""
        settings = self._settings if self._class.config_class is type(self._settings) else self._text
        left = dict(self._stored)
        readers = {name: self._widener(left, name) for name, one in self._stored.items() if one.dtype == FP8}
        readers |= {name: stored.read for name, stored in left.items()}
        tensors = {
            name: Unread(self._stored[name], None if device.type == "meta" else read)
            for name, read in readers.items()
        }
        options = {"attn_implementation": "eager"} if self._eager else {}
        try:
            model, report = self._class.from_pretrained(
                None,
                config=settings,
                state_dict=tensors,
                dtype=self.dtype,
                output_loading_info=True,
                use_kernels=False,  # or recent versions may fetch compiled code from the hub
                **options,
            )
        except REFUSALS as error:
            if is_out_of_memory(error):
                raise
            raise self._refusal(error) from error
        for kind in "missing", "unexpected":
            if names := sorted(report[f"{kind}_keys"]):
                raise BadInput(f"the checkpoint has {len(names)} {kind} tensors, such as {names[0]}")
        if model.get_output_embeddings() is None:
            raise BadInput("this model has no head that gives logits")
        return model.eval().to(device)

    def _widener(self, left: dict[str, Stored], name: str) -> Callable[[], Tensor]:
        """For an FP8 tensor, which is widened for good. It and its scales are taken out of `left`."""
        stored, stem = left.pop(name), name.removesuffix("weight")
        if not self.fp8 or len(stored.shape) < 2:
            raise BadInput(f"{name} is stored as {stored.dtype}, which config.json does not explain")
        # Experts that are stored as one tensor have no `.weight` in their names.
        scale_name = name + self.fp8.scale_name.removeprefix("weight")
        if not (scales := left.pop(scale_name, None)):
            raise BadInput(f"the checkpoint lacks the tensor {scale_name}")
        left.pop(f"{stem}input_scale", None)
        *experts, outputs, inputs = stored.shape
        if scales.shape not in [(*experts, *shape) for shape in self.fp8.scale_shapes(name, outputs, inputs)]:
            raise BadInput(f"{scale_name} has shape {list(scales.shape)}, which config.json does not explain")
        return partial(self._widened, stored, scales)

    def _widened(self, stored: Stored, scales: Stored) -> Tensor:
        *experts, outputs, inputs = stored.shape
        wide, count = torch.empty(stored.shape, dtype=self.dtype), math.prod(experts)
        for codes, own, out in zip(
            stored.read().view(count, outputs, inputs),
            scales.read().float().view(count, -1),
            wide.view(count, outputs, inputs),
            strict=True,
        ):
            widen(codes, self._row_scales(codes, own), out)
        return wide

    def _row_scales(self, codes: Tensor, scales: Tensor) -> Tensor:
        if not (self.fp8 and self.fp8.in_blocks):
            return scales[:, None].expand(len(codes), 1)
        scales = scales.view(-1, codes.shape[1] // GROUP)
        if self.fp8_scales == "power-of-two":
            scales = round_again(codes, scales)
        return scales.repeat_interleave(GROUP, 0)[: len(codes)]

    def _refusal(self, error: Exception) -> BadInput:
        if isinstance(error, BadInput):
            return error
        return BadInput(
            f"transformers cannot run {self._folder} as a causal language model: {first_line(error)}"
        )


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]


def context_length(settings: Any) -> int:
    positions = next(filter(None, (getattr(settings, key, None) for key in CONTEXT_KEYS)), UNSTATED_CONTEXT)
    if settings.model_type.startswith("gemma3"):  # its figure is already scaled
        return int(positions)
    return scaled_context(stated_rope(settings.to_dict()), int(positions))


def transformers_config(config: Config) -> Any:
    if config.get("model_type") == "mistral" and config.get("layer_types"):
        config = config | {
            "model_type": "ministral"
        }  # as `from_pretrained` reads it: only this one obeys them
    return transformers.AutoConfig.for_model(**_without_code(config))


def _without_code(config: Config) -> Config:
    """Drop the keys that can name code to download. Quantisers do, and we widen FP8 ourselves."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in DROPPED_KEYS and "_implementation" not in key
    }
