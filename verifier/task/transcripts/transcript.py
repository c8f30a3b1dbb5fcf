"""The transcript format, and the Claim that a transcript makes. docs/check.md lists the fields."""

from typing import Annotated, Any, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, StrictInt, field_validator, model_validator

from verifier.engine.interface import Sampling
from verifier.models.prompts import Chat
from verifier.protocol.generation import FinishReason
from verifier.protocol.values import Values
from verifier.task.assessment.claim import Claim
from verifier.task.claims import claimed_rows

T = TypeVar("T")
Many = Annotated[list[T], Field(fail_fast=True)]
TokenId = Annotated[StrictInt, Field(ge=0, lt=2**32)]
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
    top_p: Annotated[float, Field(ge=1e-9, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**32)] = 0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    max_tokens: Annotated[int, Field(ge=1, lt=2**63)] | None = None
    stop: Annotated[Many[Annotated[str, Field(max_length=1024)]], Field(max_length=64)] = []
    stop_token_ids: Annotated[Many[TokenId], Field(max_length=1024)] = []
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def for_engine(self) -> Sampling | None:
        if self.temperature is None:
            return None
        penalties = self.presence_penalty, self.frequency_penalty, self.repetition_penalty
        return Sampling(self.temperature, max(self.top_k, 0), self.top_p, *penalties)


class Transcript(Lenient):
    input_token_ids: Many[TokenId]
    generated_token_ids: Many[TokenId]
    messages: Many[dict[str, Any]] | None = None
    tools: Many[dict[str, Any]] | None = None
    tool_choice: Any = None
    response_format: Any = None
    chat_template_kwargs: dict[str, Any] = {}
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
        stated, last = (self.finish_reason or "").strip().upper(), self.generated_token_ids[-1:]
        if stated not in ("STOP", "TOOL_CALLS"):
            names = {"LENGTH": FinishReason.MAX_OUTPUT_TOKENS, "ABORT": FinishReason.USER_STOP}
            return (names | dict(FinishReason.__members__)).get(stated)
        if set(last) & set(eos_token_ids):
            return FinishReason.EOS_TOKEN
        if set(last) & set(self.sampling.stop_token_ids):
            return FinishReason.STOP_TOKEN
        return FinishReason.STOP_SEQUENCE if self.sampling.stop else FinishReason.EOS_TOKEN

    def request(self) -> dict[str, Any]:
        """The chat, in the form of a Task's input."""
        keys = "messages", "tools", "tool_choice", "response_format"
        return {key: value for key in keys if (value := getattr(self, key)) is not None}

    def claim(self, top_k: int, eos_token_ids: tuple[int, ...]) -> Claim:
        chat = None if self.messages is None else Chat.of_request(self.request(), self.chat_template_kwargs)
        return Claim(
            prompt=np.array(self.input_token_ids, np.uint32),
            generated=np.array(self.generated_token_ids, np.uint32),
            input=chat or self.prompt,
            text=self.text,
            from_server=True,
            values=self.values(top_k),
            sampling=self.sampling.for_engine(),
            seed=self.sampling.seed,
            finish_reason=self.ending(eos_token_ids),
            max_tokens=self.sampling.max_tokens,
            stop_token_ids=tuple(self.sampling.stop_token_ids),
            stop_sequences=tuple(self.sampling.stop),
            ignores_eos=self.sampling.ignore_eos,
            is_constrained=bool(chat and chat.is_constrained),
        )
