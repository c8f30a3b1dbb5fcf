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

from verifier.engine.host import host_memory, processor_name
from verifier.errors import BadInput
from verifier.files import cache_dir
from verifier_kernels.cpu import store
from verifier_kernels.operations import TWINS, Operations, fused

ALIGNMENT = 16  # bytes. Triton compiles a kernel again for a pointer that is aligned differently.
DEVICE_FILES = Path("/dev")
LEAST_DRIVER = {"12": "version 525 or later", "13": "version 580 or later"}  # by CUDA's major version


@dataclass(frozen=True)
class DeviceInfo:
    device: str  # "cpu" or "cuda:0"
    name: str
    total_bytes: int
    free_bytes: int


def choose_device(name: str | torch.device | None) -> torch.device:
    """With no name, a GPU if the host has one. One that torch cannot use is an error, and not a CPU."""
    if not name and not torch.cuda.is_available() and _has_nvidia_card():
        raise BadInput(
            f"this host has an NVIDIA GPU, but {_why_no_cuda()}. To use the CPU, set the device to cpu"
        )
    try:
        device = torch.device(str(name or ("cuda" if torch.cuda.is_available() else "cpu")).lower())
    except RuntimeError as error:
        raise BadInput(f"{name!r} is not a device; use cpu, cuda or cuda:N") from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise BadInput(f"the engine does not run on {device.type}; use cpu, cuda or cuda:N")
    # The count comes from the driver's management library, which also sees cards that torch cannot use.
    index, count = device.index or 0, torch.cuda.device_count() * torch.cuda.is_available()
    if index >= count:
        reason = f"torch sees {count} CUDA devices" if count else _why_no_cuda()
        raise BadInput(f"there is no device cuda:{index}: {reason}")
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise BadInput(f"{torch.cuda.get_device_name(index)} is too old: the kernels need Ampere or newer")
    return torch.device("cuda", index)


def _has_nvidia_card() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(DEVICE_FILES.glob("nvidia[0-9]*"))


def _why_no_cuda() -> str:
    if not torch.version.cuda:
        return f"torch {torch.__version__} is built without CUDA"
    driver = LEAST_DRIVER.get(torch.version.cuda.partition(".")[0], "its own time")
    return (
        f"torch {torch.__version__} cannot start CUDA {torch.version.cuda}, which needs an NVIDIA driver of "
        f"{driver}; see `nvidia-smi`, and update the driver or install a torch built for an older CUDA"
    )


def describe(device: str | torch.device | None = None) -> DeviceInfo:
    chosen = choose_device(device)
    if chosen.type == "cuda":
        free, total = torch.cuda.mem_get_info(chosen)
        return DeviceInfo(str(chosen), torch.cuda.get_device_name(chosen), total, free)
    return DeviceInfo("cpu", processor_name(), *host_memory())


def prepare(device: torch.device) -> Operations:
    """Make the device this thread's own, and return the operations that run on it."""
    if device.type == "cpu":
        _keep_freed_memory()
        store.folder = cache_dir() / "cpu-kernels"
        return TWINS
    torch.cuda.set_device(device)
    use_kernel_cache()
    # With split-K, a row's bits depend on how many rows there are. Only cuBLASLt can rule it out.
    torch.backends.cuda.preferred_blas_library("cublaslt")
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = (False, False)
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = (False, False)
    return fused()


def has_cpu_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    is_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and dtype == torch.bfloat16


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
        "arithmetic": "2",  # raise it in any release that may move a value's bits, or an honest replay fails
        "device": device.type,
        "dtype": str(dtype).removeprefix("torch."),
        "torch": str(torch.__version__),
    }
    if device.type == "cpu":
        return stack | {"processor": processor_name(), "isa": torch.backends.cpu.get_cpu_capability()}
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
