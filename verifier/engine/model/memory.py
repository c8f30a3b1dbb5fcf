"""Sharing a device's memory between weights, one batch's work, the prefix cache and the longest Task."""

from typing import NamedTuple

from verifier.engine.device import DeviceInfo
from verifier.engine.interface import EngineConfig, MemoryPlan
from verifier.engine.model.architecture import Architecture
from verifier.engine.model.linear import tile_rows
from verifier.engine.model.model import Model
from verifier.engine.model.placement import Placement, place
from verifier_kernels.twins import BLOCK

# What no tensor accounts for: libraries, workspaces, CUDA graphs and gaps in the allocator.
RESERVED_BYTES = {"cpu": 256 << 20, "cuda": 1 << 30}
USABLE_SHARE = {"cpu": 0.9, "cuda": 0.97}
HOST_SHARE = 0.7  # of a GPU's host, for weights. Pinned memory can never be taken back.
CPU_CACHE_BYTES = 512 << 20
# By default, weights leave room for a Task of the second length, or for a quarter of the memory if that is
# less. But they are not streamed at all if the whole model leaves room for the first.
LEAST_TASK, ROOMY_TASK = 16_384, 65_536


class Limits(NamedTuple):
    device: DeviceInfo
    host_free_bytes: int
    batch_tokens: int


def usable_bytes(device: DeviceInfo) -> int:
    kind = device.device.partition(":")[0]
    return max(0, int(USABLE_SHARE[kind] * device.free_bytes) - RESERVED_BYTES[kind])


def plan_memory(
    model: Model, config: EngineConfig, limits: Limits, head_rows: int
) -> tuple[Placement, MemoryPlan]:
    """`head_rows` is how many rows have their logits held at once."""
    on_cpu, context = model.device.type == "cpu", model.shape.context_length
    work, token = _working_bytes(model, limits.batch_tokens, head_rows), _token_bytes(model)
    room = usable_bytes(limits.device) - work - (config.prefix_cache_bytes or 0) * on_cpu
    host = int(HOST_SHARE * limits.host_free_bytes)

    if config.weight_memory is not None:
        placement = place(
            model, min(config.weight_memory, room - token * min(context, limits.batch_tokens)), host
        )
    else:
        placement = place(model, room - token * min(context, LEAST_TASK), host)
        if placement.streams:
            for_tasks = max(
                token * min(context, LEAST_TASK), min(token * min(context, ROOMY_TASK), room // 4)
            )
            placement = place(model, room - for_tasks, host)

    spare = max(0, room - placement.device_bytes)
    cache = config.prefix_cache_bytes
    if cache is None:
        cache = min(spare // 4, CPU_CACHE_BYTES) if on_cpu else spare // 4
        # A GPU that runs out of memory says so, and the cache is then emptied. A CPU's process is killed.
        spare -= cache * on_cpu
    return placement, MemoryPlan(
        device=limits.device.device,
        free_bytes=limits.device.free_bytes,
        resident_bytes=placement.bytes_in("device"),
        host_bytes=placement.bytes_in("host"),
        file_bytes=placement.bytes_in("file"),
        working_bytes=work + placement.slot_bytes,
        cache_bytes=cache,
        batch_tokens=limits.batch_tokens,
        longest_task=min(context, spare // token),
    )


def _kv_bytes(shape: Architecture, size: int) -> int:
    """Of one token in one attention layer."""
    return 2 * shape.kv_heads * shape.head_size * size


def _token_bytes(model: Model) -> int:
    """What each token of a long Task holds: its keys and values, and one layer's copies of them."""
    shape = model.shape
    kv = _kv_bytes(shape, model.dtype.itemsize)
    if model.device.type == "cuda":
        return kv * (shape.recurrent.count(False) + 1)
    return kv * (shape.recurrent.count(False) + 4) + 2 * 4 * BLOCK * shape.heads  # and a block's scores


def _working_bytes(model: Model, rows: int, head_rows: int) -> int:
    """An upper estimate of what one batch needs beside the weights and the Tasks' histories."""
    shape, size, on_cpu = model.shape, model.dtype.itemsize, model.device.type == "cpu"
    copy = size + 4 * on_cpu  # the twins and a CPU's matmuls work on float32 copies
    widest = max(3 * shape.intermediate, 6 * (shape.heads + shape.kv_heads) * shape.head_size)
    states = 0
    if delta := shape.delta:
        state = delta.value_heads * delta.key_size * delta.value_size
        widest = max(widest, 2 * sum(delta.widths) + 6 * delta.widths[2] + 2 * state // BLOCK)
        states = 4 * 4 * state * shape.recurrent.count(True)  # before and after, for two Tasks that are cut
    row = (6 * shape.hidden + widest) * copy + shape.recurrent.count(False) * _kv_bytes(shape, size)
    logits = head_rows * shape.vocab_size * size
    widened = max(
        tile_rows(matrix.outputs, matrix.inputs, model.device)
        * matrix.inputs
        * (12 if on_cpu else size * (matrix.stored_dtype != model.dtype))
        for stage in model.stages
        for matrix in stage
    )
    angles = shape.context_length * shape.rotary * size
    return rows * row + logits + states + widened + angles
