"""Where a model's tensors come from: safetensors files, or a seed. Nothing is read until it is asked for."""

import json
import math
import os
import re
import weakref
import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from verifier.engine.model.quantisation import Fp8
from verifier.errors import BadInput, EngineFault
from verifier.files import read_json
from verifier_kernels.activation import FP8, GROUP

INDEX, UNSHARDED = "model.safetensors.index.json", "model.safetensors"
# The vision tower, the multi-token-prediction layer, and a buffer that old checkpoints saved.
SKIPPED = re.compile(r"(model\.)?(visual|mtp)\..*|.*\.rotary_emb\.inv_freq")
STORED_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": FP8,
    "F8_E5M2": torch.float8_e5m2,
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
}
PINNED_CHUNK = 64 << 20  # a power of two, since torch rounds pinned allocations up to one


@dataclass(frozen=True)
class Stored(ABC):
    """A tensor, or some of its rows, that has not been read."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    offset: int  # of its first byte

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def rows(self, first: int, stop: int) -> Self:
        offset = self.offset + first * (self.nbytes // self.shape[0])
        return replace(self, shape=(min(stop, self.shape[0]) - first, *self.shape[1:]), offset=offset)

    def read(self, device: torch.device | None = None) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device=device)
        self.read_into(tensor)
        return tensor

    @abstractmethod
    def read_into(self, tensor: Tensor) -> None:
        """Fill a contiguous tensor of this dtype and shape, on any device."""

    def pick_into(self, tensor: Tensor, indices: list[int]) -> None:
        """Fill a contiguous tensor on the host with these rows."""
        for index, row in zip(indices, tensor, strict=True):
            self.rows(index, index + 1).read_into(row)


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def take(self, name: str, *shapes: tuple[int, ...]) -> Stored:
        """The tensor of this name, which must have one of these shapes."""

    def finish(self) -> None:
        """Refuse a checkpoint that holds tensors which nothing took."""


class Shard:
    """An open safetensors file.

    It is read rather than mapped. Mapped pages count as the process's memory, and a file that is cut short
    under its map kills the process.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with safe_open(path, "numpy"):  # checks the header, but does not say where the tensors lie
                self._descriptor = os.open(path, os.O_RDONLY)
        except (OSError, SafetensorError) as error:
            raise BadInput(f"cannot read {path}: {error}") from error
        weakref.finalize(self, os.close, self._descriptor)
        self._opened_as = self._identity()

    def tensors(self) -> dict[str, Stored]:
        length = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        header = json.loads(os.pread(self._descriptor, length, 8))
        header.pop("__metadata__", None)
        found: dict[str, Stored] = {}
        for name, entry in header.items():
            if entry["dtype"] not in STORED_DTYPES:
                raise BadInput(f"{name} is stored as {entry['dtype']}, which is not implemented")
            offset = 8 + length + entry["data_offsets"][0]
            found[name] = InFile(name, STORED_DTYPES[entry["dtype"]], tuple(entry["shape"]), offset, self)
        return found

    def read_into(self, raw: Tensor, *offsets: int) -> None:
        """Fill bytes on the host, an equal part from each offset.

        Weights are read for as long as they are streamed, so each read checks that the file is unchanged.
        """
        whole, size, missing = raw.numpy().data, len(raw) // len(offsets), 0
        for index, offset in enumerate(offsets):
            left = whole[index * size : (index + 1) * size]
            while left.nbytes and (count := os.preadv(self._descriptor, [left], offset)):
                left, offset = left[count:], offset + count
            missing += left.nbytes
        if missing or self._identity() != self._opened_as:
            raise EngineFault(f"{self._path} has changed since it was checked against the manifest")

    def _identity(self) -> tuple[int, ...]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True)
class InFile(Stored):
    shard: Shard

    def read_into(self, tensor: Tensor) -> None:
        raw = tensor.view(-1).view(torch.uint8)
        if raw.is_cpu:
            self.shard.read_into(raw, self.offset)
            return
        for index, part in enumerate(raw.split(PINNED_CHUNK)):  # one crosses the bus while the next is read
            staged = torch.empty(len(part), dtype=torch.uint8, pin_memory=True)
            self.shard.read_into(staged, self.offset + index * PINNED_CHUNK)
            part.copy_(staged, non_blocking=True)

    def pick_into(self, tensor: Tensor, indices: list[int]) -> None:
        size = self.nbytes // self.shape[0]
        self.shard.read_into(
            tensor.view(-1).view(torch.uint8), *(self.offset + row * size for row in indices)
        )


def weight_files(folder: Path) -> list[str]:
    """Those that the index names; with no index, the one that transformers would read; otherwise all."""
    if (folder / "adapter_config.json").exists():
        raise BadInput(f"{folder} holds an adapter, which only some servers apply; merge it into the weights")
    if (folder / INDEX).exists():
        listed = read_json(folder / INDEX).get("weight_map")
        if not isinstance(listed, dict):
            raise BadInput(f"{folder / INDEX} has no weight_map")
        names = sorted({str(name) for name in listed.values()})
    elif (folder / UNSHARDED).exists():
        names = [UNSHARDED]
    else:
        found = sorted(path.name for path in folder.glob("*.safetensors"))
        names = [name for name in found if not name.startswith("consolidated")]
        if found and not names:
            raise BadInput(f"{folder} holds only {found[0]}, which is not in the Hugging Face layout")
    if not names:
        raise BadInput(f"{folder} holds no safetensors weights; pickled weights are never loaded")
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or not name.endswith(".safetensors"):
            raise BadInput(f"{INDEX} names {name!r}, which is not a safetensors file in the model's folder")
    return names


def stored_tensors(folder: Path) -> dict[str, Stored]:
    found: dict[str, Stored] = {}
    for name in weight_files(folder):
        tensors = Shard(folder / name).tensors()
        if repeated := found.keys() & tensors.keys():
            raise BadInput(f"{name} repeats the tensor {min(repeated)}")
        found |= tensors
    return found


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self._left = {
            name.replace("model.language_model.", "model.", 1): stored
            for name, stored in stored_tensors(folder).items()
            if not SKIPPED.fullmatch(name)
        }

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shapes: tuple[int, ...]) -> Stored:
        if name not in self._left:
            raise BadInput(f"the checkpoint lacks the tensor {name}")
        stored = self._left.pop(name)
        if stored.shape not in shapes:
            raise BadInput(
                f"{stored.name} has shape {list(stored.shape)}, but config.json implies {list(shapes[0])}"
            )
        return stored

    def finish(self) -> None:
        if self._left:
            raise BadInput(
                f"the checkpoint holds {len(self._left)} unexplained tensors, such as {min(self._left)}"
            )


@dataclass(frozen=True)
class Seeded(Stored):
    """Values drawn evenly between two bounds. FP8 codes are drawn as bits, which is much faster."""

    low: float = 0
    high: float = 0

    def read_into(self, tensor: Tensor) -> None:
        generator = torch.Generator(tensor.device).manual_seed(zlib.crc32(self.name.encode()) + self.offset)
        if self.dtype != FP8:
            tensor.uniform_(self.low, self.high, generator=generator)
            return
        words = (
            tensor.view(-1).view(torch.uint8).view(torch.int64).random_(-(2**63), None, generator=generator)
        )
        words.bitwise_and_(~0x0808080808080808)  # an even exponent, which rules out NaN


class RandomWeights:
    """Seeded weights of any shape, scaled so that activations keep an ordinary size."""

    CODE_SIZE = 68  # the root mean square of the FP8 codes that are drawn

    def __init__(self, dtype: torch.dtype, fp8: Fp8 | None) -> None:
        self._dtype, self._fp8 = dtype, fp8
        self.taken: dict[str, Stored] = {}

    def __contains__(self, name: str) -> bool:
        return name.endswith("embed_tokens.weight")

    def take(self, name: str, *shapes: tuple[int, ...]) -> Stored:
        shape, dtype = shapes[0], self._dtype
        if self._fp8 and name.endswith(self._fp8.scale_name):
            size = self.taken[name.removesuffix(self._fp8.scale_name) + "weight"].shape[1] ** -0.5
            low, high = 0.9 * size / self.CODE_SIZE, 1.1 * size / self.CODE_SIZE
        elif len(shape) == 1:
            low, high = 0.5, 1
        else:
            low, high = -((3 / shape[-1]) ** 0.5), (3 / shape[-1]) ** 0.5
            if self._fp8 and name.endswith(("_proj.weight", "_qkv.weight", "_z.weight")):
                dtype = FP8 if shape[1] % GROUP == 0 else dtype
        self.taken[name] = Seeded(name, dtype, shape, 0, low, high)
        return self.taken[name]

    def finish(self) -> None:
        """Nothing is made until it is taken."""
