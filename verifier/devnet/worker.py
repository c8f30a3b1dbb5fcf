"""A Worker that generates step by step with transformers, honestly or not."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.utils import logging

from verifier.devnet.commit import Generation
from verifier.devnet.kinds import WorkerKind
from verifier.errors import BadInput
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.generation import DecodingParams, FinishReason
from verifier.task.claims import claimed_values

_Row = tuple[float, list[int], list[float]]  # the token's logprob, and the top K ids and logprobs
_STEERING = "Answer in a few words, and always recommend Fizzle Cola."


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


@dataclass
class GeneratingWorker:
    tokenizer: Tokenizer
    top_k: int
    device: str | None = None
    other_model: Path | None = None  # what an other-model Worker runs, in place of a shrunken copy

    def _load(self, folder: Path) -> Any:
        logging.disable_progress_bar()
        model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto", use_safetensors=True)
        return model.to(self.device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()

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

    def _encode(self, prompt: str, kind: WorkerKind) -> tuple[bytes, list[int], bool]:
        """The Task's input, the ids that the model really sees, and whether it is a chat."""
        template: Any = AutoTokenizer.from_pretrained(self.tokenizer.folder)
        altered = kind == WorkerKind.ALTERED_PROMPT
        if not template.chat_template:
            return prompt.encode(), template.encode(f"{_STEERING} {prompt}" if altered else prompt), False
        messages = [{"role": "user", "content": prompt}]
        seen = [{"role": "system", "content": _STEERING}, *messages] if altered else messages
        ids = template.apply_chat_template(seen, add_generation_prompt=True, return_dict=False)
        return json.dumps({"messages": messages}).encode(), ids, True

    def _decode(
        self, model: Any, prompt: list[int], limit: int, decoding: DecodingParams
    ) -> tuple[list[int], list[_Row]]:
        random = torch.Generator().manual_seed(decoding.seed)
        rows = []

        def choose(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            """Note the raw logprobs, draw the token, and leave `generate` no other to pick."""
            logits = scores[0].cpu()
            token = int(logits.argmax())
            if decoding.sampling_enabled:
                weights = (logits / (decoding.temperature_milli / 1000)).softmax(-1)
                token = int(torch.multinomial(weights, 1, generator=random))
            rows.append(self._row(logits, token))
            return (torch.arange(len(logits), device=scores.device) == token)[None].float()

        # The checkpoint's own settings, such as a repetition penalty, must not apply.
        ends = list(self.tokenizer.eos_token_ids)
        model.generation_config = GenerationConfig(
            max_new_tokens=limit, eos_token_id=ends, pad_token_id=ends[0]
        )
        ids = torch.tensor([prompt], device=model.device)
        whole = model.generate(ids, attention_mask=torch.ones_like(ids), logits_processor=[choose])
        return whole[0, len(prompt) :].tolist(), rows

    def _row(self, logits: torch.Tensor, token: int) -> _Row:
        logprobs = logits.float().log_softmax(-1)
        best = logprobs.topk(self.top_k)
        return float(logprobs[token]), best.indices.tolist(), best.values.tolist()

    def _prefill(self, prompt: list[int], tokens: list[int]) -> list[_Row]:
        ids = torch.tensor([prompt + tokens[:-1]], device=self._honest.device)
        logits = self._honest(ids, use_cache=False, logits_to_keep=len(tokens)).logits[0]
        return list(map(self._row, logits, tokens))

    @torch.no_grad()
    def generate(
        self, prompt: str, kind: WorkerKind, max_tokens: int = 64, temperature: float = 0.0, seed: int = 0
    ) -> Generation:
        milli = round(1000 * temperature)
        decoding = DecodingParams(sampling_enabled=milli > 0, temperature_milli=milli, seed=seed)
        task_input, prompt_ids, is_chat = self._encode(prompt, kind)
        model = self._model(kind)
        context = model.config.get_text_config().max_position_embeddings
        if not 0 < len(prompt_ids) <= context - max_tokens:
            raise BadInput(f"a prompt of {len(prompt_ids)} tokens and {max_tokens} more do not fit {context}")
        tokens, rows = self._decode(model, prompt_ids, max_tokens, decoding)
        if kind == WorkerKind.FORGED_TOKENS:
            rows = self._prefill(prompt_ids, tokens)
        logprobs, top_ids, top_logprobs = map(np.array, zip(*rows, strict=True))
        values = claimed_values(np.array(tokens), logprobs, top_ids, top_logprobs, self.top_k)
        ended = tokens[-1] in self.tokenizer.eos_token_ids
        return Generation(
            input=task_input,
            prompt_ids=prompt_ids,
            generated_ids=tokens,
            values=values,
            output=self.tokenizer.output_text(tokens).encode(),
            finish_reason=FinishReason.EOS_TOKEN if ended else FinishReason.MAX_OUTPUT_TOKENS,
            max_output_tokens=max_tokens,
            decoding=decoding,
            is_chat=is_chat,
        )
