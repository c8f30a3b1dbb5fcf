"""Any other causal language model, through transformers, one Task a call."""

from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from verifier.engine.batching.head import Reduced, reduce_chunks, slice_rows
from verifier.engine.batching.job import Chunk, Job
from verifier.engine.batching.prefix import PrefixCache
from verifier.engine.batching.warmup import warm_up_jobs
from verifier.engine.device import is_out_of_memory, software_stack, upload
from verifier.engine.model.architecture import Config
from verifier.engine.model.weights import open_shards
from verifier.errors import BadInput
from verifier_kernels.operations import Operations

UNSTATED_CONTEXT = 2048
CONTEXT_KEYS = "max_position_embeddings", "max_seq_len", "seq_length"


class TransformersRunner:
    def __init__(self, model: Any, ops: Operations) -> None:
        self._model, self._ops = model.eval(), ops
        self._head = model.get_output_embeddings()
        self.device: torch.device = model.device
        self.vocab_size: int = min(len(self._head.weight), len(model.get_input_embeddings().weight))
        self.context_length = context_length(model.config.get_text_config())
        self.stack = software_stack(self.device, model.dtype) | {
            "decoder": f"transformers {transformers.__version__}"
        }
        if self.device.type == "cpu":  # its activations round differently where a thread's share ends
            self.stack["threads"] = str(torch.get_num_threads())
        self.cache = PrefixCache(0, 0, 0)

    def warm_up(self, budget: int) -> None:
        for chunk in next(warm_up_jobs(self.vocab_size, self.context_length, budget)):
            self.launch([chunk], budget)

    def plan(self, jobs: Iterable[Job], budget: int) -> list[Chunk]:
        return [Chunk(job, 0, len(job.tokens)) for job in islice(jobs, 1)]

    def launch(self, chunks: list[Chunk], budget: int) -> list[list[Reduced]]:
        [chunk] = chunks
        [tokens] = upload([chunk.job.tokens.astype(np.int64)[None]], self.device)
        hidden = self._call(tokens, None)[0][0, chunk.scored.start :]

        def project(rows: Tensor) -> Tensor:
            return self._call(tokens[:, :1], rows[None])[1][0].contiguous()

        # The slices do not shrink with the budget, because these matmuls' bits may depend on their size.
        reduced = reduce_chunks(self._ops, chunks, hidden, project, slice_rows(self.vocab_size, self.device))
        chunk.job.done = chunk.stop
        return reduced

    def _call(self, tokens: Tensor, head_input: Tensor | None) -> tuple[Tensor, Tensor]:
        """Run the model with its head fed something else. Returns what the head would have read, and logits.

        This keeps a long Task's logits out of memory, while the model's own code still caps or scales them.
        """
        seen = []

        def swap(_: object, arguments: tuple[Tensor, ...]) -> Tensor:
            seen.append(arguments[0])
            return arguments[0][:, :1] if head_input is None else head_input

        with self._head.register_forward_pre_hook(swap):
            logits = self._model(input_ids=tokens, use_cache=False).logits
        return seen[0], logits


def load_model(folder: Path, config: Config, device: torch.device, dtype: torch.dtype) -> Any:
    """Build one of transformers' own classes from tensors that we read, so that it opens no file itself."""
    tensors = {name: shard.get_tensor(name).clone() for name, shard in open_shards(folder).items()}
    try:
        settings = transformers_config(config)
        model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(settings)]
        if model_class.config_class is not type(settings):
            settings = settings.get_text_config()
        model, report = model_class.from_pretrained(
            None, config=settings, state_dict=tensors, dtype=dtype, output_loading_info=True
        )
    except (ImportError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        reason = str(error).partition("\n")[0][:200]
        raise BadInput(f"transformers cannot run {folder} as a causal language model: {reason}") from error
    for kind in "missing", "unexpected":
        if names := sorted(report[f"{kind}_keys"]):
            raise BadInput(f"the checkpoint has {len(names)} {kind} tensors, such as {names[0]}")
    return model.to(device)


def context_length(settings: Any) -> int:
    return int(next(filter(None, (getattr(settings, key, None) for key in CONTEXT_KEYS)), UNSTATED_CONTEXT))


def transformers_config(config: Config) -> Any:
    return transformers.AutoConfig.for_model(**_without_code(config))


def _without_code(config: Config) -> Config:
    """Drop the keys that can name code to download."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "auto_map" and "_implementation" not in key
    }
