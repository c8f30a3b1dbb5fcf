"""Transformers as a good engineer would call it, with the dtype and the batch size that are fastest here."""

import sys
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from verifier.bench.timing import best_seconds, now
from verifier.bench.workloads import Sequence
from verifier.engine.batching.head import slice_rows
from verifier.engine.device import describe, prepare
from verifier.engine.model.architecture import Config, choose_dtype

BATCH_TOKENS = {"cpu": (1, 1024, 2048, 4096), "cuda": (1, 4096, 8192, 16_384, 32_768)}  # 1 is a Task a call
LEAST_FILL = 0.9  # of a batch's longest Task, so that little of the batch is padding
LAYER_STEP = 4  # a hybrid's pattern repeats in fours. Settings are tried on this many layers.
MEMORY_SHARE = 0.25  # of what is free, for its weights, since our engine must fit beside it
DTYPE_TRIAL_TOKENS = 256


@dataclass
class Setup:
    dtype: str
    layers: int  # that it runs. If the model has more, their time is scaled up.
    model_layers: int
    batch_tokens: dict[str, int]  # by workload
    head_rows: int  # whose logits it holds at once


class Baseline:
    """On random, unquantised weights, with our allocator setting, and with no checks or hashing."""

    def __init__(self, config: Config, device: torch.device, top_k: int) -> None:
        """It changes settings of the whole process, so it is built in one of its own."""
        prepare(device)
        if device.type == "cpu":  # where transformers 5.17 would call fla's GPU kernels, if it found them
            sys.modules["fla"] = None  # type: ignore[assignment]
        else:
            from verifier_kernels.delta import pinned_rule

            pinned_rule()  # gives fla the settings that its autotuner would take a minute to find
            # It makes no promise of the same bits in any batch, so it keeps split-K.
            torch.backends.cuda.preferred_blas_library("cublas")
            torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = True
        from verifier.engine.model.foreign import transformers_config

        unquantised = {key: value for key, value in config.items() if key != "quantization_config"}
        self._settings = transformers_config(unquantised).get_text_config()
        self._device, self._top_k, self._own_dtype = device, top_k, choose_dtype(config, None)

    def tune(self, workloads: dict[str, list[Sequence]]) -> Setup:
        """Chooses its settings on a few layers, then builds the model."""
        device, total = self._device, self._settings.num_hidden_layers
        dtypes = {self._own_dtype, torch.float32} if device.type == "cpu" else {self._own_dtype}
        prompt, output = max(next(iter(workloads.values())), key=_length)
        sample = [[(prompt[: DTYPE_TRIAL_TOKENS // 2], output[: DTYPE_TRIAL_TOKENS // 2])]]
        short = min(
            (self._build(dtype, min(total, LAYER_STEP), device) for dtype in dtypes),
            key=lambda model: self._trial(model, sample),
        )
        sizes = {name: self._best_batch(short, sequences) for name, sequences in workloads.items()}
        dtype, head_rows = short.dtype, self._best_head_rows(short)
        del short
        torch.cuda.empty_cache()
        layers = self._layers_that_fit(dtype)
        self._model = self._build(dtype, layers, device)
        self._setup = Setup(str(dtype).removeprefix("torch."), layers, total, sizes, head_rows)
        for name, sequences in workloads.items():  # to warm up, and to hold its memory before we plan ours
            if device.type == "cuda" or name == min(workloads):
                self.seconds(name, batches(sequences, sizes[name])[0])
        return self._setup

    def seconds(self, workload: str, sequences: list[Sequence]) -> float:
        body = head = 0.0
        for batch in batches(sequences, self._setup.batch_tokens[workload]):
            start = now(self._device)
            hidden = hidden_states(self._model, batch)
            middle = now(self._device)
            score(self._model, batch, hidden, self._top_k, self._setup.head_rows)
            body, head = body + middle - start, head + now(self._device) - middle
        return body * self._setup.model_layers / self._setup.layers + head

    def _best_batch(self, model: Any, sequences: list[Sequence]) -> int:
        sizes = BATCH_TOKENS[self._device.type]
        sample = batches(sequences, sizes[-1])[0] if len(set(map(_length, sequences))) == 1 else sequences
        distinct = {tuple(map(len, batches(sample, size))): size for size in reversed(sizes)}.values()
        if len(distinct) == 1:
            return min(distinct)
        return min(distinct, key=lambda size: self._trial(model, batches(sample, size)))

    def _best_head_rows(self, model: Any) -> int:
        ours = slice_rows(self._settings.vocab_size, self._device)
        steps = ours // 4, ours // 2, ours, *([2 * ours] if self._device.type == "cpu" else [])
        batch = [(np.zeros(1, np.uint32), np.zeros(steps[-1], np.uint32))]
        width = model.get_output_embeddings().in_features
        hidden = torch.randn(1, steps[-1], width, dtype=model.dtype, device=self._device)
        run = partial(score, model, batch, hidden, self._top_k)
        return min(steps, key=lambda step: best_seconds(partial(run, step), self._device))

    def _trial(self, model: Any, work: list[list[Sequence]]) -> float:
        return best_seconds(lambda: [len(hidden_states(model, batch)) for batch in work], self._device)

    def _layers_that_fit(self, dtype: torch.dtype) -> int:
        room, total = MEMORY_SHARE * describe(self._device).free_bytes, self._settings.num_hidden_layers
        sized = partial(self._build, dtype, device=torch.device("meta"))
        counts: list[int] = [total, *range((total - 1) // LAYER_STEP * LAYER_STEP, 0, -LAYER_STEP)]
        return next((count for count in counts if sized(count).get_memory_footprint() <= room), counts[-1])

    def _build(self, dtype: torch.dtype, layers: int, device: torch.device) -> Any:
        from transformers import AutoModelForCausalLM

        settings = deepcopy(self._settings)
        if getattr(settings, "layer_types", None):
            settings.layer_types = settings.layer_types[:layers]
        settings.num_hidden_layers = layers
        with device:
            return AutoModelForCausalLM.from_config(settings, dtype=dtype).eval()


def _length(sequence: Sequence) -> int:
    return sum(map(len, sequence))


def batches(sequences: list[Sequence], tokens: int) -> list[list[Sequence]]:
    """Tasks of like length, the longest first."""
    groups: list[list[Sequence]] = []
    for sequence in sorted(sequences, key=_length, reverse=True):
        longest = _length(groups[-1][0]) if groups else tokens + 1
        if groups and longest * (len(groups[-1]) + 1) <= tokens and _length(sequence) >= LEAST_FILL * longest:
            groups[-1].append(sequence)
        else:
            groups.append([sequence])
    return groups


@torch.inference_mode()
def hidden_states(model: Any, batch: list[Sequence]) -> Tensor:
    """No token sees padding on its right, so there is no mask, which would slow attention down."""
    rows = [torch.from_numpy(np.concatenate(sequence)[:-1].astype(np.int64)) for sequence in batch]
    ids = pad_sequence(rows, batch_first=True).to(model.device)
    hidden: Tensor = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
    return hidden


@torch.inference_mode()
def score(model: Any, batch: list[Sequence], hidden: Tensor, top_k: int, step: int) -> list[Tensor]:
    """For the batch's output tokens, end to end: their logprobs, the K best logprobs, and those ids."""
    head, parts = model.get_output_embeddings(), []
    rows = torch.cat(
        [own[len(one[0]) - 1 : _length(one) - 1] for own, one in zip(hidden, batch, strict=True)]
    )
    targets = torch.from_numpy(np.concatenate([output for _, output in batch]).astype(np.int64))
    for some, ids in zip(rows.split(step), targets.to(rows.device).split(step), strict=True):
        logprobs = head(some).log_softmax(-1, dtype=torch.float32)
        parts.append((logprobs.gather(1, ids[:, None])[:, 0], *logprobs.topk(top_k)))
    return [torch.cat(column).cpu() for column in zip(*parts, strict=True)]
