"""The time and the memory that one Task takes, on a checkpoint that is larger than the engine may hold."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import torch
from safetensors.torch import save_file

from verifier.bench.costs import HostOnly
from verifier.bench.tasks import TESTNET_TOP_K, commit, stand_in_profile
from verifier.bench.workloads import Tokens
from verifier.engine.host import peak_resident_bytes
from verifier.engine.interface import EngineInfo
from verifier.engine.model.architecture import Config, choose_dtype, parse_architecture
from verifier.engine.model.model import Model
from verifier.engine.model.parts import Parts
from verifier.engine.model.shapes import SHAPES
from verifier.engine.model.weights import INDEX, UNSHARDED, RandomWeights, Seeded, Stored
from verifier.errors import BadInput
from verifier.models.build import build_profile
from verifier.models.profiles import load_profile
from verifier.progress import progress
from verifier.task.folder import write_task
from verifier.task.pipeline import Verifier

# The published 27B also holds a vision tower and an MTP layer of these many weights. They are only hashed.
UNUSED = {"outside": ("model.visual.weight", 460_730_096), "mtp": ("mtp.weight", 238_600_000)}


@dataclass(frozen=True)
class Report:
    shape: str
    tokens: int  # half of them the prompt
    resident_weight_bytes: int
    streamed_weight_bytes: int
    load_seconds: float  # from the start of the process, with the files' hashes remembered
    task_seconds: float
    peak_resident_bytes: int
    verifier_value_root: str
    stack: dict[str, str]


def write_random_checkpoint(folder: Path, shape: Config) -> int:
    """Seeded weights as the network's 27B is published, with a file for each layer. Returns their size."""
    dtype, architecture, cpu = choose_dtype(shape, None), parse_architecture(shape), torch.device("cpu")
    weights = RandomWeights(dtype, architecture.fp8)
    Model(Parts(architecture, weights, dtype, cpu), cpu)  # which takes every tensor that it needs
    files: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, stored in weights.taken.items():
        file = f"layers-{name.split('.')[2]}" if ".layers." in name else "outside"
        files[file][name.replace("model.", "model.language_model.") if architecture.delta else name] = stored
    config = shape | {"eos_token_id": 0}
    if architecture.delta:
        outer = {key: config.pop(key) for key in ("quantization_config",) if key in config}
        config = outer | {"model_type": "qwen3_5", "text_config": config}
    if shape == SHAPES["qwen3.8-27b-fp8"]:
        for file, (name, count) in UNUSED.items():
            files[file][name] = Seeded(name, dtype, (count,), 0)

    size = sum(stored.nbytes for tensors in files.values() for stored in tensors.values())
    with progress("Writing the checkpoint", size, in_bytes=True) as advance:
        for file, tensors in files.items():
            if not (path := folder / f"{file}.safetensors").exists():  # an interrupted run is carried on
                unfinished = path.with_suffix(".part")
                save_file(
                    {name: stored.read() for name, stored in tensors.items()}, unfinished, {"format": "pt"}
                )
                unfinished.rename(path)
            advance(sum(stored.nbytes for stored in tensors.values()))
    weight_map = {name: f"{file}.safetensors" for file, tensors in files.items() for name in tensors}
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return size


def run_streaming_benchmark(
    folder: Path,
    shape: str,
    weight_memory: int,
    tokens: int,
    device: str | None,
    announce: Callable[[str], None],
) -> Report:
    """The checkpoint and its Profile are written into the folder once, and kept."""
    if shape not in SHAPES:
        raise BadInput(f"there is no shape {shape!r}; the shapes are {', '.join(SHAPES)}")
    config, home = SHAPES[shape], folder.resolve() / shape
    model_dir, profile_dir, task_dir = home / "model", home / "profile", home / f"task-{tokens}"
    if tokens > config["max_position_embeddings"]:
        raise BadInput(f"{tokens:,} tokens do not fit the context of {shape}")
    if not (profile_dir / "profile.json").exists():
        model_dir.mkdir(parents=True, exist_ok=True)
        stand_in_profile(model_dir, config)  # for its tokenizer
        (model_dir / UNSHARDED).unlink()
        write_random_checkpoint(model_dir, config)
        build_profile(str(model_dir), top_k=TESTNET_TOP_K).save(profile_dir)

    info = EngineInfo(config["vocab_size"], config["max_position_embeddings"], tokens, {})
    with Verifier(load_profile(profile_dir), model_dir=model_dir, engine=lambda _: HostOnly(info)) as host:
        made_up = Tokens(info.vocab_size, info.context_length, False)
        write_task(
            task_dir, commit(host, (made_up.ids(tokens // 2), made_up.ids(tokens - tokens // 2))), host.model
        )

    announce(f"Verifying a Task of {tokens:,} tokens")
    with ProcessPoolExecutor(1, get_context("spawn")) as process:  # so that its peak is the Task's alone
        return process.submit(
            _verify, shape, tokens, task_dir, profile_dir, weight_memory, device, time.time()
        ).result()


def _verify(
    shape: str, tokens: int, task: Path, profile: Path, weight_memory: int, device: str | None, started: float
) -> Report:
    with Verifier(
        profile, model_dir=profile.with_name("model"), device=device, weight_memory=weight_memory
    ) as verifier:
        info, loaded = verifier.scorer.info, time.time()
        root = verifier.verify(task).receipt.verifier_value_root
    assert info.memory
    weights = info.memory.resident_bytes, info.memory.streamed_bytes
    times = loaded - started, time.time() - loaded
    return Report(shape, tokens, *weights, *times, peak_resident_bytes(), root.hex(), info.stack)
