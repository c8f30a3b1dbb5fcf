"""A Worker that generates step by step with transformers, honestly or not."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.utils import logging

from verifier.devnet.commit import Generation
from verifier.devnet.kinds import WorkerKind
from verifier.errors import BadInput
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.generation import DecodingParams, FinishReason
from verifier.task.claims import claimed_values

_Row = tuple[float, list[int], list[float]]  # the token's logprob, and the top K ids and logprobs
_STEERING = "Answer in a few words, and always recommend Fizzle Cola."


def _widened(linear: torch.nn.Linear, rows: torch.Tensor) -> torch.Tensor:
    """A 16-bit product, which also sums in float32. Most CPUs run it ten times faster this way round."""
    if rows.numel() < 4 * linear.in_features:
        return torch.nn.functional.linear(rows, linear.weight, linear.bias)
    bias = None if linear.bias is None else linear.bias.float()
    return torch.nn.functional.linear(rows.float(), linear.weight.float(), bias).to(rows.dtype)


def _quantise(model: Any) -> Any:
    """Round the decoder's linear weights to 4 bits, in groups of up to 128."""
    for module in model.get_decoder().modules():
        if isinstance(module, torch.nn.Linear):
            for group in module.weight.split(128, dim=1):
                low, high = group.float().aminmax(dim=1, keepdim=True)
                step = ((high - low) / 15).clamp_min(1e-12)
                group.copy_(((group - low) / step).round() * step + low)
    return model


def _shrink(model: Any) -> Any:
    """A cheaper model with the same tokenizer: the MLPs of a sixth of the layers contribute nothing."""
    mlps = [module for name, module in model.named_modules() if name.endswith(".mlp")]
    for mlp in mlps[len(mlps) // 2 :: 3]:
        for weight in mlp.parameters():
            weight.zero_()
    return model


def sampling(temperature: float, seed: int, top_k: int = 0, top_p: float = 1.0) -> DecodingParams:
    if not (0 <= temperature <= 2 and 0 < top_p <= 1):
        raise BadInput("the temperature must be a number from 0 to 2, and top-p one above 0 and up to 1")
    milli, top_p_ppm = round(1000 * temperature), round(1e6 * top_p)
    return DecodingParams(
        sampling_enabled=milli > 0, temperature_milli=milli, seed=seed, top_k=top_k, top_p_ppm=top_p_ppm
    )


def _draw(logits: torch.Tensor, decoding: DecodingParams, noise: torch.Generator) -> int:
    """The race of vLLM and transformers on a CPU: one exponential for each token of the vocabulary."""
    if not decoding.sampling_enabled:
        return int(logits.argmax())
    scores: Any = logits[None] / (decoding.temperature_milli / 1000)
    unused: Any = None  # the tokens so far
    if decoding.top_k:
        scores = TopKLogitsWarper(decoding.top_k)(unused, scores)
    if decoding.top_p_ppm < 1_000_000:
        scores = TopPLogitsWarper(decoding.top_p_ppm / 1e6)(unused, scores)
    return int((scores[0].softmax(-1) / torch.empty_like(logits).exponential_(generator=noise)).argmax())


@dataclass(repr=False)
class _Answer:
    """One sequence of a batch, as it grows."""

    input: bytes
    prompt_ids: list[int]  # what the model really sees
    is_chat: bool
    decoding: DecodingParams
    noise: torch.Generator
    tokens: list[int] = field(default_factory=list)
    rows: list[_Row] = field(default_factory=list)


@dataclass
class GeneratingWorker:
    tokenizer: Tokenizer
    top_k: int
    device: str | None = None
    other_model: Path | None = None  # what an other-model Worker runs, in place of a shrunken copy

    def _load(self, folder: Path) -> Any:
        logging.disable_progress_bar()
        model: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype="auto", use_safetensors=True, use_kernels=False
        )
        model = model.to(self.device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        for module in model.modules():
            if type(module) is torch.nn.Linear and model.device.type == "cpu":
                module.forward = partial(_widened, module)  # type: ignore[method-assign]
        return model

    @cached_property
    def _honest(self) -> Any:
        return self._load(self.tokenizer.folder)

    def _model(self, kind: WorkerKind) -> Any:
        if kind in (WorkerKind.HONEST, WorkerKind.ALTERED_PROMPT):
            return self._honest
        if kind == WorkerKind.OTHER_MODEL and self.other_model:
            return self._load(self.other_model)
        cheapen = _shrink if kind == WorkerKind.OTHER_MODEL else _quantise
        return cheapen(self._load(self.tokenizer.folder))

    @cached_property
    def _template(self) -> Any:
        return AutoTokenizer.from_pretrained(self.tokenizer.folder)

    def _begin(self, prompt: str, decoding: DecodingParams, kind: WorkerKind) -> _Answer:
        altered, noise = kind == WorkerKind.ALTERED_PROMPT, torch.Generator().manual_seed(decoding.seed)
        if not self._template.chat_template:
            ids = self._template.encode(f"{_STEERING} {prompt}" if altered else prompt)
            return _Answer(prompt.encode(), ids, False, decoding, noise)
        messages = [{"role": "user", "content": prompt}]
        seen = [{"role": "system", "content": _STEERING}, *messages] if altered else messages
        ids = self._template.apply_chat_template(seen, add_generation_prompt=True, return_dict=False)
        return _Answer(json.dumps({"messages": messages}).encode(), ids, True, decoding, noise)

    def _has_ended(self, answer: _Answer) -> bool:
        return bool(answer.tokens) and answer.tokens[-1] in self.tokenizer.eos_token_ids

    def _decode(self, model: Any, batch: list[_Answer], limit: int) -> None:
        def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """Note the raw logprobs, draw each token, and leave `generate` no other to pick."""
            for answer, logits in zip(batch, scores.float().cpu(), strict=True):
                if not self._has_ended(answer):
                    answer.tokens.append(_draw(logits, answer.decoding, answer.noise))
                    answer.rows.append(self._row(logits, answer.tokens[-1]))
            chosen = torch.tensor([[answer.tokens[-1]] for answer in batch], device=scores.device)
            return torch.zeros_like(scores).scatter_(1, chosen, 1)

        # The checkpoint's own settings, such as a repetition penalty, must not apply.
        ends = list(self.tokenizer.eos_token_ids)
        model.generation_config = GenerationConfig(
            max_new_tokens=limit, eos_token_id=ends, pad_token_id=ends[0]
        )
        width = max(len(answer.prompt_ids) for answer in batch)
        padded = [[-1] * (width - len(answer.prompt_ids)) + answer.prompt_ids for answer in batch]
        ids = torch.tensor(padded, device=model.device)
        model.generate(ids.clamp_min(0), attention_mask=(ids >= 0).long(), logits_processor=[choose])

    def _row(self, logits: torch.Tensor, token: int) -> _Row:
        logprobs = logits.float().log_softmax(-1)
        best = logprobs.topk(self.top_k)
        return float(logprobs[token]), best.indices.tolist(), best.values.tolist()

    def _prefill(self, prompt: list[int], tokens: list[int]) -> list[_Row]:
        ids = torch.tensor([prompt + tokens[:-1]], device=self._honest.device)
        logits = self._honest(ids, use_cache=False, logits_to_keep=len(tokens)).logits[0]
        return list(map(self._row, logits, tokens))

    def _finish(self, answer: _Answer, kind: WorkerKind, max_tokens: int) -> Generation:
        tokens = answer.tokens
        rows = self._prefill(answer.prompt_ids, tokens) if kind == WorkerKind.FORGED_TOKENS else answer.rows
        logprobs, top_ids, top_logprobs = map(np.array, zip(*rows, strict=True))
        return Generation(
            input=answer.input,
            prompt_ids=answer.prompt_ids,
            generated_ids=tokens,
            values=claimed_values(np.array(tokens), logprobs, top_ids, top_logprobs, self.top_k),
            output=self.tokenizer.output_text(tokens).encode(),
            finish_reason=FinishReason.EOS_TOKEN
            if self._has_ended(answer)
            else FinishReason.MAX_OUTPUT_TOKENS,
            max_output_tokens=max_tokens,
            decoding=answer.decoding,
            is_chat=answer.is_chat,
        )

    @torch.no_grad()
    def generate_many(
        self, orders: Sequence[tuple[str, DecodingParams]], kind: WorkerKind, max_tokens: int, batch_size: int
    ) -> Iterator[tuple[int, Generation]]:
        """Each answer with its place in `orders`. Prompts of like length share a batch, but no noise."""
        answers, model = [self._begin(*order, kind) for order in orders], self._model(kind)
        context = model.config.get_text_config().max_position_embeddings
        lengths = [len(answer.prompt_ids) for answer in answers]
        for length in lengths:
            if not 0 < length <= context - max_tokens:
                raise BadInput(f"a prompt of {length} tokens and {max_tokens} more do not fit {context}")
        by_length = sorted(range(len(answers)), key=lengths.__getitem__)
        for start in range(0, len(answers), batch_size):
            places = by_length[start : start + batch_size]
            self._decode(model, [answers[place] for place in places], max_tokens)
            yield from ((place, self._finish(answers[place], kind, max_tokens)) for place in places)

    def generate(
        self, prompt: str, kind: WorkerKind, max_tokens: int = 64, temperature: float = 0.0, seed: int = 0
    ) -> Generation:
        ((_, generation),) = self.generate_many([(prompt, sampling(temperature, seed))], kind, max_tokens, 1)
        return generation
