"""From a model folder, or a config and random weights, to a plan for its memory and to a runner."""

import logging
from dataclasses import replace
from typing import get_args

import torch

from verifier.engine.batching.runner import PackedRunner, Runner, head_rows
from verifier.engine.device import choose_device, describe, prepare
from verifier.engine.interface import BATCH_TOKENS, EngineConfig, Fp8Scales, MemoryPlan
from verifier.engine.model.architecture import (
    Config,
    Unsupported,
    choose_dtype,
    parse_architecture,
    well_typed,
)
from verifier.engine.model.attending import choose_attention
from verifier.engine.model.decoder import Decoder
from verifier.engine.model.memory import Limits, plan_memory
from verifier.engine.model.model import Model
from verifier.engine.model.parts import Parts
from verifier.engine.model.selftest import choose_kernels
from verifier.engine.model.weights import Checkpoint, RandomWeights
from verifier.engine.sizes import size_text
from verifier.errors import BadInput, EngineFault
from verifier.files import read_json
from verifier_kernels.twins import BLOCK

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


def load_runner(config: EngineConfig, random_shape: Config | None = None) -> Runner:
    device = _checked_device(config)
    ops = prepare(device)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # what an earlier engine in this process held is free
    try:
        model = _read_model(config, device, device, random_shape)
    except Unsupported as reason:
        if random_shape:
            raise BadInput(f"random weights need our own decoder, which lacks {reason}") from None
        from verifier.engine.batching.fallback import load_fallback  # seconds to import

        log.warning("Running through transformers, which is slower: our decoder lacks %s", reason)
        return load_fallback(config, _limits(config, device), ops)
    limits, scored_rows = _limits(config, device), head_rows(model.shape, device)
    placement, memory = plan_memory(model, config, limits, scored_rows)
    if not memory.longest_task:
        least = size_text(memory.resident_bytes + memory.working_bytes)
        raise EngineFault(
            f"the model does not fit in memory: {device} has {size_text(memory.free_bytes)} free, and even "
            f"with its weights streamed it needs over {least}. Lower batch_tokens, or the weight memory of "
            "any other model on this device"
        )
    log.info("Loading the model: %s", memory)

    # The trials come first, while the device has room for them. They decide the bits, so a smaller batch
    # than the usual one does not make them easier.
    rows = max(limits.batch_tokens, BATCH_TOKENS[device.type])
    for layer in model.layers:
        for matrix in layer.matrices:
            matrix.choose_matmul(rows, model.dtype, device)
    for matrix in model.head.matrices:
        matrix.choose_matmul(scored_rows, model.dtype, device)
    ops, replaced = choose_kernels(ops, model, rows)
    attend = choose_attention(ops, model.shape, device, model.dtype, rows)
    if device.type == "cuda":
        torch.cuda.empty_cache()
    return PackedRunner(Decoder(placement, ops, attend), memory, replaced)


def plan_engine(config: EngineConfig, *, idle: bool = False) -> MemoryPlan:
    """What a load would do, without reading the matrices. `idle` supposes that all the memory is free."""
    device = _checked_device(config)
    try:
        model = _read_model(config, device, CPU)
    except Unsupported:
        from verifier.engine.batching.fallback import Fallback

        return Fallback(config).plan(_limits(config, device, idle))
    return plan_memory(model, config, _limits(config, device, idle), head_rows(model.shape, device))[1]


def check_folder(config: EngineConfig) -> list[str]:
    """Raise BadInput unless the folder would load and be scored rightly. Returns remarks for its user."""
    try:
        _read_model(config, CPU, CPU)
    except Unsupported as reason:
        from verifier.engine.batching.fallback import Fallback

        slower = (
            f"It runs through transformers, more slowly and with no streaming: our decoder lacks {reason}."
        )
        return [slower, *Fallback(config).check(_limits(config, CPU))]
    return []


def _checked_device(config: EngineConfig) -> torch.device:
    if config.batch_tokens is not None and config.batch_tokens < BLOCK:
        raise BadInput(f"batch_tokens is {config.batch_tokens}, but must be at least {BLOCK}")
    for name in "prefix_cache_bytes", "weight_memory":
        if (getattr(config, name) or 0) < 0:
            raise BadInput(f"{name} must not be negative")
    if config.fp8_scales not in get_args(Fp8Scales):
        raise BadInput(f"fp8_scales is {config.fp8_scales!r}, but must be stored or power-of-two")
    return choose_device(config.device)


def _read_model(
    config: EngineConfig, device: torch.device, read_to: torch.device, random_shape: Config | None = None
) -> Model:
    settings = random_shape or read_json(config.model_dir / "config.json")
    with well_typed():
        dtype, shape = choose_dtype(settings, config.dtype), parse_architecture(settings)
    weights = RandomWeights(dtype, shape.fp8) if random_shape else Checkpoint(config.model_dir)
    return Model(Parts(shape, weights, dtype, read_to, config.fp8_scales == "power-of-two"), device)


def _limits(config: EngineConfig, device: torch.device, idle: bool = False) -> Limits:
    own, host = describe(device), describe(CPU)
    if idle:
        own, host = (replace(info, free_bytes=info.total_bytes) for info in (own, host))
    batch_tokens = (config.batch_tokens or BATCH_TOKENS[device.type]) // BLOCK * BLOCK
    return Limits(own, host.free_bytes, batch_tokens)
