"""A server's answer, out of whichever shape it was saved in. Nothing here needs the model."""

# ruff: noqa: RUF012 (pydantic copies these defaults)

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from math import inf, log
from typing import Annotated, Any, NamedTuple

from pydantic import Field, field_validator
from pydantic_core import from_json

from verifier.errors import BadInput
from verifier.task.assessment.claim import Call, Message, Usage
from verifier.task.transcripts.transcript import Lenient, Many, TokenId

MAX_CHOICES, MAX_CALLS = 128, 128
_TOKEN_ID = re.compile(r"token_id:([0-9]{1,9})")
_Count = Annotated[int, Field(ge=0, lt=2**32)]
_Triple = tuple[float | None, TokenId, Any]  # SGLang's logprob, id and text


class Entry(NamedTuple):
    """A token and its logprob. A server names it by any of its id, its bytes and its text."""

    logprob: float | None
    id: int | None = None
    data: bytes | None = None
    text: str | None = None

    @classmethod
    def named(
        cls, text: str | None, logprob: float | None, id: int | None = None, data: bytes | None = None
    ) -> "Entry":
        if text and (match := _TOKEN_ID.fullmatch(text)):
            return cls(logprob, int(match[1]))
        return cls(logprob, id, data, text)


class Row(NamedTuple):
    emitted: Entry
    listed: list[Entry]


@dataclass(frozen=True, repr=False)
class Answer:
    """One choice of one response."""

    text: str | None
    message: Message | None = None  # None for a completion, which no server parses
    finish_reason: str | None = None
    prompt_ids: list[int] | None = None
    token_ids: list[int] | None = None
    rows: list[Row] = field(default_factory=list)
    usage: Usage | None = None  # of the whole response
    index: int = 0
    fingerprint: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # those that the server says it used


class _Candidate(Lenient):
    token: str | None = None
    logprob: float | None = None
    prob: float | None = None  # llama.cpp's, after sampling
    id: TokenId | None = None
    data: Many[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")

    def entry(self) -> Entry:
        logprob = self.logprob if self.prob is None else log(self.prob) if self.prob > 0 else -inf
        return Entry.named(self.token, logprob, self.id, None if self.data is None else bytes(self.data))


class _Position(_Candidate):
    top_logprobs: Many[_Candidate] = []
    top_probs: Many[_Candidate] = []

    def row(self) -> Row:
        return Row(self.entry(), [candidate.entry() for candidate in self.top_logprobs or self.top_probs])


class _Logprobs(Lenient):
    content: Many[_Position] = []  # of a chat; the others are a completion's
    tokens: Many[str | None] = []
    token_ids: Many[TokenId] = []
    token_logprobs: Many[float | None] = []
    top_logprobs: Many[dict[str, float | None] | None] = []

    def rows(self) -> list[Row]:
        if self.content:
            return [position.row() for position in self.content]
        count = len(self.token_logprobs)
        if any(len(column) not in (0, count) for column in (self.tokens, self.token_ids, self.top_logprobs)):
            raise BadInput("the response's tokens, token_logprobs and top_logprobs differ in length")
        columns = (column or [None] * count for column in (self.tokens, self.token_ids, self.top_logprobs))
        return [
            Row(Entry.named(text, logprob, id), [Entry.named(*item) for item in (top or {}).items()])
            for logprob, text, id, top in zip(self.token_logprobs, *columns, strict=True)
        ]


class _MetaInfo(Lenient):
    output_token_logprobs: Many[_Triple] = []
    output_top_logprobs: Many[Many[_Triple] | None] = []

    def rows(self) -> list[Row]:
        tops = self.output_top_logprobs or [None] * len(self.output_token_logprobs)
        if len(tops) != len(self.output_token_logprobs):
            raise BadInput("the response's output_token_logprobs and output_top_logprobs differ in length")
        return [
            Row(Entry(*own[:2]), [Entry(*triple[:2]) for triple in top or ()])
            for own, top in zip(self.output_token_logprobs, tops, strict=True)
        ]


class _Function(Lenient):
    name: str
    arguments: Any = {}

    def call(self) -> Call:
        with suppress(ValueError):  # the model may have written broken JSON, which the server passes on
            if isinstance(self.arguments, str):
                return Call(self.name, from_json(self.arguments or "{}"))
        return Call(self.name, self.arguments)


class _Call(Lenient):
    function: _Function


class _Message(Lenient):
    content: str = ""
    refusal: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Annotated[Many[_Call], Field(max_length=MAX_CALLS)] = []
    function_call: _Function | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if isinstance(content, list) and all(
            isinstance(x, dict) and isinstance(x.get("text"), str) for x in content
        ):
            return "".join(part["text"] for part in content)
        return content

    def beside_the_text(self) -> Message:
        functions = [call.function for call in self.tool_calls] or filter(None, [self.function_call])
        # vLLM sends the reasoning under both names. Two that differ were both delivered.
        reasoning = "".join(dict.fromkeys((self.reasoning, self.reasoning_content)))
        return Message(reasoning, tuple(function.call() for function in functions))


class _Choice(Lenient):
    index: _Count | None = None
    text: str | None = None
    message: _Message | None = None
    finish_reason: str | None = None
    prompt_token_ids: Many[TokenId] | None = None
    token_ids: Many[TokenId] | None = None
    logprobs: _Logprobs = Field(default_factory=_Logprobs)
    meta_info: _MetaInfo = Field(default_factory=_MetaInfo)


class _Usage(Lenient):
    prompt_tokens: _Count | None = None
    completion_tokens: _Count | None = None
    total_tokens: _Count = 0


class _Timings(Lenient):
    """llama.cpp's, which a stream has even without `usage`."""

    cache_n: int | None = None
    prompt_n: _Count = 0
    predicted_n: _Count | None = None


class _Response(Lenient):
    choices: Annotated[Many[_Choice], Field(min_length=1, max_length=MAX_CHOICES)]
    prompt_token_ids: Many[TokenId] | None = None
    usage: _Usage = Field(default_factory=_Usage)
    timings: _Timings = Field(default_factory=_Timings)
    system_fingerprint: str | None = None

    def billed(self) -> Usage | None:
        prompt, generated, timings = self.usage.prompt_tokens, self.usage.completion_tokens, self.timings
        if prompt and generated:
            generated = max(generated, self.usage.total_tokens - prompt)
        if not (prompt or generated):  # gateways write zeros where they know nothing
            prompt = (
                None if timings.cache_n is None or timings.cache_n < 0 else timings.cache_n + timings.prompt_n
            )
            generated = timings.predicted_n if len(self.choices) == 1 else None
        return Usage(prompt or None, generated, len(self.choices)) if prompt or generated else None

    def answers(self) -> Iterator[Answer]:
        for place, choice in enumerate(self.choices):
            message, rows = choice.message, choice.meta_info.rows()
            yield Answer(
                text=choice.text if message is None else message.content + message.refusal,
                message=message.beside_the_text() if message else None,
                finish_reason=choice.finish_reason,
                prompt_ids=choice.prompt_token_ids or self.prompt_token_ids,
                token_ids=[row.emitted.id or 0 for row in rows] or choice.token_ids,
                rows=rows or choice.logprobs.rows(),
                usage=self.billed(),
                index=place if choice.index is None else choice.index,
                fingerprint=self.system_fingerprint,
            )


class _Native(Lenient):
    """What llama.cpp's own /completion gives."""

    content: str
    tokens: Many[TokenId] = []
    completion_probabilities: Many[_Position] = []
    tokens_evaluated: _Count | None = None
    tokens_predicted: _Count | None = None
    stop_type: str | None = None
    generation_settings: dict[str, Any] = {}

    def answer(self) -> Answer:
        return Answer(
            text=self.content,
            finish_reason=self.stop_type,
            token_ids=self.tokens or None,
            rows=[position.row() for position in self.completion_probabilities],
            usage=Usage(self.tokens_evaluated, self.tokens_predicted),
            settings=self.generation_settings,
        )


def answers_in(response: dict[str, Any]) -> list[Answer]:
    """Raises ValidationError, with places that begin inside the response."""
    if "choices" not in response and "content" in response and "role" not in response:
        answer = _Native.model_validate(response).answer()
        # Its stream leaves out the ids of tokens that end inside a character, just as its rows do.
        is_whole = not answer.usage or answer.usage.generated in (None, len(answer.token_ids or ()))
        return [answer if is_whole or not answer.rows else replace(answer, token_ids=None)]
    return list(_Response.model_validate(response).answers())
