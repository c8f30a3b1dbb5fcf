"""Any other causal language model, through transformers, one Task a call."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
import transformers
from torch import Tensor

from verifier.engine.batching.head import Reduced, reduce_chunks, slice_rows
from verifier.engine.batching.job import Chunk, Job
from verifier.engine.batching.prefix import PrefixCache
from verifier.engine.batching.warmup import warm_up_jobs
from verifier.engine.device import is_out_of_memory, software_stack, upload
from verifier.engine.interface import EngineConfig, MemoryPlan
from verifier.engine.model.foreign import ForeignModel, first_line
from verifier.engine.model.memory import Limits, usable_bytes
from verifier.engine.model.selftest import choose_head_kernels
from verifier.engine.sizes import size_text
from verifier.errors import BadInput, EngineFault
from verifier_kernels.operations import TWINS, Operations

TRIAL_TOKENS = 16


class TransformersRunner:
    def __init__(self, source: ForeignModel, memory: MemoryPlan, ops: Operations) -> None:
        self.memory, self.device = memory, torch.device(memory.device)
        self._ops, replaced = choose_head_kernels(ops, source.vocab_size, self.device, source.dtype)
        self._model, self._switch = source.load(self.device), source.rope_switch
        self._head = self._model.get_output_embeddings()
        self.vocab_size: int = min(len(self._head.weight), len(self._model.get_input_embeddings().weight))
        self.context_length = source.context_length
        self.stack = software_stack(self.device, source.dtype) | {
            "decoder": f"transformers {transformers.__version__}"
        }
        if replaced:
            self.stack["twins"] = " ".join(replaced)
        if source.fp8 and source.fp8.in_blocks:
            self.stack["fp8-scales"] = source.fp8_scales
        if self.device.type == "cpu":  # its activations round differently where a thread's share ends
            self.stack["threads"] = str(torch.get_num_threads())
        self.cache = PrefixCache(0, 0, 0)
        self._try_the_model()

    def warm_up_steps(self, budget: int) -> Iterator[None]:
        if self.device.type == "cuda":
            for chunk in next(warm_up_jobs(self.vocab_size, self.context_length, budget)):
                self.launch([chunk], budget)
                yield

    def plan(self, jobs: Iterable[Job], budget: int) -> list[Chunk]:
        return [Chunk(job, 0, len(job.tokens)) for job in islice(jobs, 1)]

    def launch(self, chunks: list[Chunk], budget: int) -> list[list[Reduced]]:
        [chunk] = chunks
        [tokens] = upload([chunk.job.tokens.astype(np.int64)[None]], self.device)
        hidden = self._hidden(tokens)
        if self._switch and chunk.scored.start < self._switch < chunk.stop:
            # LongRoPE turns every position differently once a sequence outgrows the original context.
            # These tokens were generated before it did.
            hidden = torch.cat([self._hidden(tokens[:, : self._switch]), hidden[self._switch :]])
        # The slices do not shrink with the budget, because these matmuls' bits may depend on their size.
        step = slice_rows(self.vocab_size, self.device)
        reduced = reduce_chunks(self._ops, chunks, hidden[chunk.scored.start :], self._logits, step)
        chunk.job.done = chunk.stop
        return reduced

    def _hidden(self, tokens: Tensor) -> Tensor:
        return self._call(tokens, None)[0][0]

    def _logits(self, hidden: Tensor) -> Tensor:
        return self._call(hidden.new_zeros(1, 1, dtype=torch.int64), hidden[None])[1][0].contiguous()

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

    @torch.inference_mode()
    def _try_the_model(self) -> None:
        """One pass gives what decoding would only if no row looks ahead, and if `_call` changes nothing."""
        count = min(TRIAL_TOKENS, self.context_length)
        tokens = (7 * torch.arange(count, device=self.device)[None] + 5) % self.vocab_size
        altered = torch.cat([tokens[:, : count // 2], (tokens[:, count // 2 :] + 1) % self.vocab_size], 1)
        try:
            plain = self._model(input_ids=tokens, use_cache=False).logits[0].float()
            ours, other = (self._logits(self._hidden(ids)).float() for ids in (tokens, altered))
        except Exception as error:  # the code of several hundred architectures can raise anything
            if is_out_of_memory(error):
                raise
            raise BadInput(
                f"transformers cannot run this model on text alone: {first_line(error)}"
            ) from error
        # A mixture of experts batches rows by their routing, so even a sound model's bits can move.
        allowed = (1e-4 if self._model.dtype == torch.float32 else 0.03) * plain.norm()
        if ours.shape != plain.shape or not (ours - plain).norm() <= allowed:
            raise BadInput("this model's logits are not finite, or do not come from its head alone")
        if not (ours - other)[: count // 2].norm() <= allowed:
            raise BadInput("this model is not causal: a token's logits depend on the tokens after it")


class Fallback:
    """A folder that transformers is to run, before its weights are read."""

    def __init__(self, config: EngineConfig) -> None:
        self._config, self.source = config, ForeignModel(config)

    def plan(self, limits: Limits) -> MemoryPlan:
        source, most = self.source, self._config.weight_memory
        if most is not None and most < source.nbytes:
            raise BadInput(
                f"the weights take {size_text(source.nbytes)}, which is more than the weight memory, and a "
                "model that runs through transformers cannot be streamed"
            )
        logits = 4 * source.vocab_size * slice_rows(source.vocab_size, torch.device(limits.device.device))
        longest = source.longest_sequence(usable_bytes(limits.device) - source.nbytes - logits)
        device, free = limits.device.device, limits.device.free_bytes
        return MemoryPlan(device, free, source.nbytes, 0, 0, logits, 0, limits.batch_tokens, longest)

    def check(self, limits: Limits) -> list[str]:
        """Load it and try it, or if it is too large for this host, match its tensors with its config."""
        notes = []
        if self.source.rope_switch:
            notes.append(
                f"It uses LongRoPE, and is scored as transformers generates: with the short factors up to "
                f"{self.source.rope_switch:,} tokens. A server that always uses the long ones will differ."
            )
        memory = self.plan(limits)
        if memory.longest_task >= min(TRIAL_TOKENS, self.source.context_length):
            TransformersRunner(self.source, memory, TWINS)
            return notes
        self.source.load(torch.device("meta"))
        return [*notes, "It does not fit in this host's memory, so its tensors were checked but not run."]


def load_fallback(config: EngineConfig, limits: Limits, ops: Operations) -> TransformersRunner:
    fallback = Fallback(config)
    memory = fallback.plan(limits)
    if not memory.longest_task:
        raise EngineFault(
            f"the model does not fit in memory: its weights take {size_text(memory.resident_bytes)}, "
            f"{memory.device} has {size_text(memory.free_bytes)} free, and transformers cannot stream them"
        )
    return TransformersRunner(fallback.source, memory, ops)
