"""Tensors by name, from safetensors files or at random."""

import re
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from verifier.errors import BadInput
from verifier.files import read_json
from verifier_kernels.activation import FP8

INDEX = "model.safetensors.index.json"
# The vision tower, the multi-token-prediction layer, and a buffer that old checkpoints saved.
SKIPPED = re.compile(r"(model\.)?(visual|mtp)\..*|.*\.rotary_emb\.inv_freq")


class Weights(Protocol):
    def take(self, name: str, *shape: int) -> Tensor:
        """The tensor on the device, in its stored dtype."""

    def finish(self, tied: bool) -> None:
        """Refuse a checkpoint that holds tensors which nothing took."""


def open_shards(folder: Path, device: str = "cpu") -> dict[str, Any]:
    """The open file that holds each tensor. With an index, only the files that it names are read."""
    if (folder / INDEX).exists():
        listed = read_json(folder / INDEX).get("weight_map")
        if not isinstance(listed, dict):
            raise BadInput(f"{folder / INDEX} has no weight_map")
        names = sorted({str(name) for name in listed.values()})
    else:
        names = sorted(path.name for path in folder.glob("*.safetensors"))
    if not names:
        raise BadInput(f"{folder} holds no safetensors weights; pickled weights are never loaded")
    shards: dict[str, Any] = {}
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts or not name.endswith(".safetensors"):
            raise BadInput(f"{INDEX} names {name!r}, which is not a safetensors file in the model's folder")
        try:
            shard = safe_open(folder / name, "pt", device)
        except (OSError, SafetensorError) as error:
            raise BadInput(f"cannot read {folder / name}: {error}") from error
        tensors = shard.keys()
        if repeated := shards.keys() & tensors:
            raise BadInput(f"{name} repeats the tensor {min(repeated)}")
        shards |= dict.fromkeys(tensors, shard)
    return shards


class Checkpoint:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self._left = {
            name.replace("model.language_model.", "model.", 1): (name, shard)
            for name, shard in open_shards(folder, str(device)).items()
            if not SKIPPED.fullmatch(name)
        }

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._left:
            raise BadInput(f"the checkpoint lacks the tensor {name}")
        stored, shard = self._left.pop(name)
        tensor: Tensor = shard.get_tensor(stored)
        if tensor.shape != shape:
            raise BadInput(f"{stored} has shape {list(tensor.shape)}, but config.json implies {list(shape)}")
        # On CPU the tensor may be a view of the file, which could change after it was hashed.
        return tensor.clone() if tensor.is_cpu else tensor

    def finish(self, tied: bool) -> None:
        unexplained = sorted(self._left.keys() - ({"lm_head.weight"} if tied else set()))
        if unexplained:
            raise BadInput(
                f"the checkpoint holds {len(unexplained)} unexplained tensors, such as {unexplained[0]}"
            )


class RandomWeights:
    """Seeded weights of any shape, scaled so that activations keep an ordinary size."""

    def __init__(self, device: torch.device, dtype: torch.dtype, block_fp8: bool) -> None:
        self._device, self._dtype, self._block_fp8 = device, dtype, block_fp8
        self._generator = torch.Generator(device).manual_seed(0)

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = torch.empty(shape, device=self._device, dtype=self._dtype)
        if name.endswith("weight_scale_inv"):
            return tensor.fill_((128 * shape[1]) ** -0.5 / 64)
        if len(shape) == 1:
            return tensor.uniform_(0.5, 1, generator=self._generator)
        if self._block_fp8 and name.endswith(("_proj.weight", "_qkv.weight", "_z.weight")):
            return tensor.normal_(0, 64, generator=self._generator).clamp_(-448, 448).to(FP8)
        limit = (3 / shape[-1]) ** 0.5
        return tensor.uniform_(-limit, limit, generator=self._generator)

    def finish(self, tied: bool) -> None:
        """Nothing is made until it is taken."""
