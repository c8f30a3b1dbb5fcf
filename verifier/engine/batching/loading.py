"""From a model folder, or a config and random weights, to a runner."""

import logging

import torch

from verifier.engine.batching.runner import PackedRunner, Runner
from verifier.engine.device import choose_device, describe, prepare
from verifier.engine.interface import EngineConfig
from verifier.engine.model.architecture import (
    Architecture,
    Config,
    Unsupported,
    choose_dtype,
    parse_architecture,
)
from verifier.engine.model.attention import Attend, BlockAttention
from verifier.engine.model.decoder import Decoder
from verifier.engine.model.flash import choose_flash
from verifier.engine.model.layers import Parts
from verifier.engine.model.weights import Checkpoint, RandomWeights
from verifier.errors import BadInput
from verifier.files import read_json
from verifier_kernels.operations import Operations

log = logging.getLogger(__name__)

CPU_CACHE_BYTES = 512 << 20


def load_runner(config: EngineConfig, random_shape: Config | None = None) -> Runner:
    device = choose_device(config.device)
    ops = prepare(device)
    settings = random_shape or read_json(config.model_dir / "config.json")
    try:
        dtype = choose_dtype(settings, config.dtype)
        shape = parse_architecture(settings)
    except Unsupported as reason:
        if random_shape:
            raise BadInput(f"random weights need our own decoder, which lacks {reason}") from None
        from verifier.engine.batching.fallback import TransformersRunner, load_model  # seconds to import

        log.warning("Running through transformers, which is slower: our decoder lacks %s", reason)
        return TransformersRunner(load_model(config.model_dir, settings, device, dtype), ops)
    except (AttributeError, TypeError, ValueError) as error:
        raise BadInput(f"config.json in {config.model_dir} has a value of the wrong type: {error}") from error
    weights = (
        RandomWeights(device, dtype, shape.block_fp8)
        if random_shape
        else Checkpoint(config.model_dir, device)
    )
    decoder = Decoder(Parts(shape, weights, dtype, ops, _attention(ops, shape, device, dtype)))
    cache_bytes = config.prefix_cache_bytes
    return PackedRunner(decoder, _default_cache_bytes(device) if cache_bytes is None else cache_bytes)


def _attention(ops: Operations, shape: Architecture, device: torch.device, dtype: torch.dtype) -> Attend:
    if (
        device.type == "cuda"
        and dtype != torch.float32
        and shape.head_size % 8 == 0
        and shape.head_size <= 256
    ):
        return choose_flash(ops, shape, device, dtype)
    native = device.type == "cpu" and dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
    return BlockAttention(native and not torch.cpu._is_amx_tile_supported())


def _default_cache_bytes(device: torch.device) -> int:
    """A quarter of what the weights left, which leaves room for the longest Task's keys and values."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    quarter = describe(device).free_bytes // 4
    return quarter if device.type == "cuda" else min(quarter, CPU_CACHE_BYTES)
