"""Choosing a device, setting it up for repeatable results, and moving arrays to it."""

import ctypes
import os
import platform
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from verifier.errors import BadInput
from verifier.files import cache_dir
from verifier_kernels.operations import TWINS, Operations, fused

ALIGNMENT = 16  # bytes. Triton compiles a kernel again for a pointer that is aligned differently.


@dataclass(frozen=True)
class DeviceInfo:
    device: str  # "cpu" or "cuda:0"
    name: str
    total_bytes: int
    free_bytes: int


def choose_device(name: str | torch.device | None) -> torch.device:
    try:
        device = torch.device(str(name or ("cuda" if torch.cuda.is_available() else "cpu")).lower())
    except RuntimeError as error:
        raise BadInput(f"{name!r} is not a device; use cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise BadInput(f"the engine does not run on {device.type}; use cpu, cuda or cuda:N")
    index, count = device.index or 0, torch.cuda.device_count()
    if index >= count:
        raise BadInput(
            f"there is no device cuda:{index}: torch {torch.__version__} sees {count} CUDA devices"
        )
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise BadInput(f"{torch.cuda.get_device_name(index)} is too old: the kernels need Ampere or newer")
    return torch.device("cuda", index)


def describe(device: str | torch.device | None = None) -> DeviceInfo:
    chosen = choose_device(device)
    if chosen.type == "cuda":
        free, total = torch.cuda.mem_get_info(chosen)
        return DeviceInfo(str(chosen), torch.cuda.get_device_name(chosen), total, free)
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = _proc_field("meminfo", "MemAvailable")
    name = _proc_field("cpuinfo", "model name") or platform.machine()
    return DeviceInfo("cpu", name, total, int(available.split()[0]) * 1024 if available else total)


def _proc_field(file: str, key: str) -> str | None:
    path = Path("/proc", file)
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(key)), None)


def prepare(device: torch.device) -> Operations:
    """Make the device this thread's own, and return the operations that run on it."""
    if device.type == "cpu":
        _keep_freed_memory()
        return TWINS
    torch.cuda.set_device(device)
    use_kernel_cache()
    # With split-K, a row's bits depend on how many rows there are. Only cuBLASLt can rule it out.
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
    return fused()


def use_kernel_cache() -> None:
    os.environ.setdefault("TRITON_CACHE_DIR", str(cache_dir() / "triton"))


def _keep_freed_memory() -> None:
    """glibc returns each large temporary to the kernel, and faulting in the next costs 8% of a pass."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        for setting, mebibytes in (trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32):
            ctypes.CDLL(None).mallopt(setting, mebibytes << 20)


def software_stack(device: torch.device, dtype: torch.dtype) -> dict[str, str]:
    stack = {
        "device": device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "torch": str(torch.__version__),
    }
    if device.type == "cpu":
        return stack | {"processor": describe(device).name, "isa": torch.backends.cpu.get_cpu_capability()}
    return stack | {
        "processor": torch.cuda.get_device_name(device),
        "cuda": str(torch.version.cuda),
        "cudnn": str(torch.backends.cudnn.version()),
        "triton": version("triton"),
        "fla-core": version("fla-core"),
    }


def is_out_of_memory(error: BaseException) -> bool:
    named = ("can't allocate memory", "out of memory", "_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        text in str(error) for text in named
    )


def stage(arrays: list[NDArray[Any]], pinned: bool) -> Tensor:
    """The arrays' bytes in one buffer, so that they travel in one copy that does not wait for the device."""
    offsets = _offsets(arrays)
    buffer = torch.empty(offsets[-1], dtype=torch.uint8, pin_memory=pinned)
    raw = buffer.numpy()
    for array, offset in zip(arrays, offsets, strict=False):
        raw[offset : offset + array.nbytes] = array.ravel().view(np.uint8)
    return buffer


def unstage(buffer: Tensor, arrays: list[NDArray[Any]]) -> list[Tensor]:
    return [
        buffer[offset : offset + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, offset in zip(arrays, _offsets(arrays), strict=False)
    ]


def upload(arrays: list[NDArray[Any]], device: torch.device) -> list[Tensor]:
    return unstage(stage(arrays, device.type == "cuda").to(device, non_blocking=True), arrays)


def _offsets(arrays: list[NDArray[Any]]) -> list[int]:
    return [0, *accumulate(array.nbytes + -array.nbytes % ALIGNMENT for array in arrays)]
