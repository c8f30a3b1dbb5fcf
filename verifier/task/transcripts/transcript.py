"""The transcript format, and the Claim that a transcript makes. docs/check.md lists the fields."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from verifier.engine.interface import Sampling
from verifier.models.prompts import Chat
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.generation import FinishReason
from verifier.protocol.values import Values
from verifier.task.assessment import servers
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.rules import Rules
from verifier.task.claims import claimed_rows

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**32)]
BAN = -1000.0  # stands for a bias of minus infinity
Penalty = Annotated[float, Field(ge=-100, le=100)]


class Lenient(BaseModel):
    """Other people's JSON: unknown keys are ignored, and null stands for an absent key."""

    model_config = ConfigDict(defer_build=True, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: object) -> object:
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )


class Settings(Lenient):
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] = 0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[dict[str, float], Field(max_length=1 << 18)] = {}
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    min_tokens: Annotated[int, Field(ge=0, lt=2**63)] = 0
    stop: Annotated[Many[Annotated[str, Field(max_length=1024)]], Field(max_length=64)] = []
    stop_token_ids: Annotated[Many[TokenId], Field(max_length=1024)] = []
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("max_tokens", mode="before")
    @classmethod
    def _no_limit(cls, limit: object) -> object:
        return None if limit in (-1, -2) else limit  # llama.cpp's

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _as_a_map(cls, bias: object) -> object:
        """llama.cpp also takes pairs, where false is a ban, and reports objects, where null is."""
        items = bias.items() if isinstance(bias, dict) else bias
        try:
            pairs = [(x["token"], x["bias"]) if isinstance(x, dict) else x for x in items]  # type: ignore[attr-defined]
            return {
                str(token): BAN if amount is False or amount is None else amount for token, amount in pairs
            }
        except (TypeError, ValueError, KeyError):
            return bias

    def for_engine(self, vocab_size: int) -> Sampling | None:
        if self.temperature is None:
            return None
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty
        bias = {int(id): max(BAN, min(x, -BAN)) for id, x in self.logit_bias.items() if _is_id(id) and x}
        return Sampling(
            self.temperature,
            max(self.top_k, 0),
            max(self.top_p, 1e-9),
            *penalties,
            min_p=self.min_p,
            logit_bias=tuple(sorted((id, x) for id, x in bias.items() if id < vocab_size)),
        )

    def claimed(self, rules: Rules) -> dict[str, Any]:
        """The fields of a Claim that the settings and the rules decide, but for `sampling`."""
        if not all(map(_is_id, self.logit_bias)):
            rules = replace(rules, unfollowed=(*rules.unfollowed, "logit_bias by text"))
        return {
            "from_server": True,
            "seed": None if self.seed in servers.RANDOM_SEEDS else self.seed,
            "max_tokens": self.max_tokens,
            "min_tokens": self.min_tokens,
            "stop_token_ids": tuple(self.stop_token_ids),
            "stop_sequences": tuple(self.stop),
            "ignores_eos": self.ignore_eos,
            "rules": rules,
            "is_constrained": rules.bends_draws,
        }


def _is_id(key: str) -> bool:
    return key.isascii() and key.isdigit() and len(key) < 10


def ending(
    stated: str | None, ids: Sequence[int], settings: Settings, end_ids: Sequence[int]
) -> FinishReason | None:
    stated, last = (stated or "").strip().lower(), set(ids[-1:])
    if stated not in servers.STOPS:
        return servers.FINISH_REASONS.get(stated) or FinishReason.__members__.get(stated.upper())
    if last & set(settings.stop_token_ids) - set(end_ids) or (
        settings.ignore_eos and last & set(settings.stop_token_ids)
    ):
        return FinishReason.STOP_TOKEN
    return FinishReason.STOP_SEQUENCE if settings.stop and not last & set(end_ids) else FinishReason.EOS_TOKEN


class Asked(Lenient):
    """The parts of a request that a chat is made of."""

    messages: Many[dict[str, Any]] | None = None
    tools: Many[dict[str, Any]] | None = None
    tool_choice: Any = None
    response_format: Any = None
    chat_template_kwargs: dict[str, Any] = {}

    def request(self) -> dict[str, Any]:
        """The chat, in the form of a Task's input."""
        keys = "messages", "tools", "tool_choice", "response_format"
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    def chat(self) -> Chat | None:
        return None if self.messages is None else Chat.of_request(self.request(), self.chat_template_kwargs)


class Transcript(Asked):
    input_token_ids: Many[TokenId]
    generated_token_ids: Many[TokenId]
    prompt: str | Many[TokenId] | None = None
    sampling: Settings = Field(default_factory=Settings)
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Many[float | None] = []
    top_ids: Many[Many[TokenId] | None] = []
    top_logprobs: Many[Many[float | None] | None] = []

    @model_validator(mode="after")
    def _one_row_a_token(self) -> Self:
        count = len(self.generated_token_ids)
        for name in ("logprobs", "top_ids", "top_logprobs"):
            if len(getattr(self, name)) not in (0, count):
                raise ValueError(
                    f"{count:,} generated tokens, but {len(getattr(self, name)):,} rows in {name}"
                )
        if [len(row or ()) for row in self.top_ids] != [len(row or ()) for row in self.top_logprobs]:
            raise ValueError("top_ids and top_logprobs differ in shape")
        return self

    def values(self, top_k: int) -> Values | None:
        """None when no logprob is claimed. The rows are narrower than K if no list reaches it."""
        if all(logprob is None for logprob in self.logprobs):
            return None
        return claimed_rows(self.generated_token_ids, self.logprobs, self.top_ids, self.top_logprobs, top_k)

    def ending(self, eos_token_ids: tuple[int, ...]) -> FinishReason | None:
        return ending(self.finish_reason, self.generated_token_ids, self.sampling, eos_token_ids)

    def claim(self, tokenizer: Tokenizer, top_k: int, vocab_size: int) -> Claim:
        return Claim(
            prompt=np.array(self.input_token_ids, np.uint32),
            generated=np.array(self.generated_token_ids, np.uint32),
            input=self.chat() or self.prompt,
            text=self.text,
            values=self.values(top_k),
            sampling=self.sampling.for_engine(vocab_size),
            finish_reason=self.ending(tokenizer.end_token_ids),
            **self.sampling.claimed(Rules.of(self.request())),
        )
