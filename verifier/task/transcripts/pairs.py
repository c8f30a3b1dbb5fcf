"""Saved OpenAI-style request and response pairs, with the token ids that vLLM and SGLang can add."""

# ruff: noqa: RUF012 (pydantic copies these defaults)

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Annotated, Any

from pydantic import Field
from pydantic_core import from_json

from verifier.errors import BadInput
from verifier.files import read_json
from verifier.models.tokenizer import Tokenizer
from verifier.task.assessment.claim import Claim
from verifier.task.transcripts.transcript import Lenient, Many, TokenId, Transcript

# Request keys that restrict or bias the draws in ways that we cannot follow.
CONSTRAINTS = (
    *("logit_bias", "min_tokens", "allowed_token_ids", "bad_words", "use_beam_search", "structured_outputs"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema", "regex", "ebnf"),
)
MAX_CALL_STRINGS = 4096
_TOKEN_ID = re.compile(r"token_id:([0-9]{1,10})")
_Triple = tuple[float | None, TokenId, Any]  # SGLang's logprob, id and text


class _Candidate(Lenient):
    token: str
    logprob: float | None = None


class _Position(_Candidate):
    top_logprobs: Many[_Candidate] = []


class _Logprobs(Lenient):
    content: Many[_Position] = []  # of a chat; the other two are a completion's
    token_logprobs: Many[float | None] = []
    top_logprobs: Many[dict[str, float | None] | None] = []


class _MetaInfo(Lenient):
    output_token_logprobs: Many[_Triple] = []
    output_top_logprobs: Many[Many[_Triple] | None] = []


class _Function(Lenient):
    name: str
    arguments: Any = None


class _Call(Lenient):
    function: _Function


class _Message(Lenient):
    content: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: Many[_Call] = []


class _Choice(Lenient):
    text: str | None = None
    message: _Message = Field(default_factory=_Message)
    finish_reason: str | None = None
    prompt_token_ids: Many[TokenId] | None = None
    token_ids: Many[TokenId] | None = None
    logprobs: _Logprobs = Field(default_factory=_Logprobs)
    meta_info: _MetaInfo = Field(default_factory=_MetaInfo)


class _Response(Lenient):
    choices: Annotated[Many[_Choice], Field(min_length=1, max_length=1)]
    prompt_token_ids: Many[TokenId] | None = None


class _Pair(Lenient):
    request: dict[str, Any]
    response: _Response


def is_pair(line: dict[str, Any]) -> bool:
    return "response" in line and "generated_token_ids" not in line


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value


def _parsed_parts(message: _Message) -> Iterator[str]:
    yield from filter(None, (message.reasoning, message.reasoning_content))
    for call in message.tool_calls:
        arguments = call.function.arguments
        with suppress(ValueError):  # the model may have written broken JSON, which the server passes on
            arguments = from_json(arguments) if isinstance(arguments, str) else arguments
        yield from _strings([call.function.name, arguments])


class PairReader:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Both servers take what a request leaves out from the model's own file.
        config = read_json(tokenizer.folder / "generation_config.json", optional=True)
        names = "temperature", "top_p", "top_k", "repetition_penalty"
        self._defaults = {"temperature": 1.0} | {name: config[name] for name in names if name in config}

    @cached_property
    def _ids_by_text(self) -> dict[str, int | None]:
        """None for a text that several tokens share, such as the pieces of a character."""
        backend = self._tokenizer.backend
        texts = backend.decode_batch(
            [[id] for id in range(backend.get_vocab_size())], skip_special_tokens=False
        )
        ids: dict[str, int | None] = {}
        for id, text in enumerate(texts):
            ids[text] = None if text in ids else id
        return ids

    def _id(self, token: str) -> int | None:
        return int(match[1]) if (match := _TOKEN_ID.fullmatch(token)) else self._ids_by_text.get(token)

    def _rows(self, choice: _Choice) -> dict[str, Any]:
        meta, logprobs = choice.meta_info, choice.logprobs
        rows: list[list[tuple[int | None, float | None]]]
        if meta.output_token_logprobs:
            own = [logprob for logprob, _, _ in meta.output_token_logprobs]
            rows = [[(id, logprob) for logprob, id, _ in row or ()] for row in meta.output_top_logprobs]
        elif logprobs.content:
            own = [position.logprob for position in logprobs.content]
            rows = [[(self._id(c.token), c.logprob) for c in row.top_logprobs] for row in logprobs.content]
        else:
            own = logprobs.token_logprobs
            rows = [
                [(self._id(token), x) for token, x in (row or {}).items()] for row in logprobs.top_logprobs
            ]
        return {
            "logprobs": own,
            "top_ids": [[id for id, _ in row if id is not None] for row in rows],
            "top_logprobs": [[logprob for id, logprob in row if id is not None] for row in rows],
        }

    def claim(self, line: dict[str, Any], top_k: int) -> Claim:
        pair = _Pair.model_validate(line)
        request, (choice,) = pair.request, pair.response.choices
        if isinstance(extra := request.get("extra_body"), dict):  # as saved from the SDK's arguments
            request = request | extra
        request = {key: value for key, value in request.items() if value is not None}
        prompt_ids = choice.prompt_token_ids or pair.response.prompt_token_ids
        generated = choice.token_ids or [id for _, id, _ in choice.meta_info.output_token_logprobs]
        if prompt_ids is None or not (generated or choice.token_ids == []):
            raise BadInput(
                'the response carries no token ids; send "return_token_ids": true with the request'
            )
        limit = request.get(
            "max_completion_tokens", request.get("max_tokens", None if "messages" in request else 16)
        )
        settings = {
            name: request[name] for name in ("add_generation_prompt", "reasoning_effort") if name in request
        }
        transcript = Transcript.model_validate(
            request
            | self._rows(choice)
            | {
                "input_token_ids": prompt_ids,
                "generated_token_ids": generated,
                "sampling": self._defaults | request | {"max_tokens": limit},
                "text": choice.message.content if choice.text is None else choice.text,
                "finish_reason": choice.finish_reason,
            }
        )
        transcript.chat_template_kwargs = settings | transcript.chat_template_kwargs
        claim = transcript.claim(top_k, self._tokenizer.eos_token_ids)
        return replace(
            claim,
            parsed=tuple(islice(_parsed_parts(choice.message), MAX_CALL_STRINGS)),
            is_constrained=claim.is_constrained or any(map(request.get, CONSTRAINTS)),
            may_be_tempered=True,
        )
