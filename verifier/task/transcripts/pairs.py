"""Find the request and the response in what people keep: SDK logs, batch files, or messages and text."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from verifier.errors import BadInput
from verifier.task.assessment.servers import SYNONYMS
from verifier.task.transcripts.reading import Line
from verifier.task.transcripts.streams import is_event_stream, joined

MAX_UNJOINED = 100_000  # halves of a batch that wait for the other; a batch has at most 50,000 requests
TEXT_KEYS = "text", "completion", "output", "answer"
_NO_REQUEST = 'it is a response without its request; save both, as {"request": ..., "response": ...}'


@dataclass(frozen=True, repr=False)
class Pair:
    request: dict[str, Any]  # flat, without nulls, and with each setting under its usual name
    response: dict[str, Any]  # whole, although it may have been streamed


def plain(value: Any, depth: int = 0) -> Any:
    """An SDK's objects as JSON. A stream is read to its end, and a mark for "not given" becomes null."""
    if value is None or isinstance(value, str | int | float):
        return value
    if depth > 200:
        raise BadInput("it is nested more than 200 deep")
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True, warnings=False)
    if isinstance(value, Mapping):
        return {str(key): plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, type) and hasattr(value, "model_json_schema"):  # as given to the SDK's `parse`
        return {"type": "json_schema", "json_schema": {"schema": value.model_json_schema()}}
    if hasattr(value, "tolist"):
        return value.tolist()
    return [plain(item, depth + 1) for item in value] if isinstance(value, Iterable) else None


def is_transcript(content: dict[str, Any]) -> bool:
    """Whether it is in our own format, with the ids given. Anything else is read as a pair."""
    has_input = content.get("messages") is not None or content.get("prompt") is not None
    if content.get("generated_token_ids") is not None:
        return content.get("input_token_ids") is not None or not has_input
    return False


def _opened(value: Any) -> Any:
    """Out of a JSON string, and out of a batch's or an HTTP log's envelope."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            parsed = from_json(value)
            first = parsed[0] if isinstance(parsed, list) and parsed else parsed
            if isinstance(first, dict) and first.keys() & {
                "choices",
                "messages",
                "prompt",
                "body",
                "tokens_predicted",
            }:
                value = parsed
    return _opened(value["body"]) if isinstance(value, dict) and value.get("body") else value


def flat_request(request: dict[str, Any]) -> dict[str, Any]:
    for key in ("extra_body", "sampling"):  # the SDK's arguments, and a transcript's
        if isinstance(request.get(key), dict):
            request = request | request[key]
    request = {key: value for key, value in request.items() if value is not None}
    return request | {name: request[key] for name, keys in SYNONYMS.items() for key in keys if key in request}


def _written(text: Any, request: dict[str, Any], line: dict[str, Any]) -> dict[str, Any]:
    """The response that an answer's text, or its message, would have come in."""
    message = text if isinstance(text, dict) else {"content": text}
    choice = {"message": message} if "messages" in request and text is not None else {"text": text}
    choice |= {
        "finish_reason": line.get("finish_reason"),
        "token_ids": line.get("generated_token_ids"),
        "prompt_token_ids": line.get("input_token_ids"),
    }
    if isinstance(line.get("logprobs"), dict):
        choice["logprobs"] = line["logprobs"]
    elif line.get("generated_token_ids") and isinstance(line.get("logprobs"), list):
        with suppress(TypeError):  # whatever else is wrong with the lists is reported when they are validated
            tops = zip(line.get("top_logprobs") or (), line.get("top_ids") or (), strict=False)
            choice["meta_info"] = {
                "output_token_logprobs": [
                    (*x, None) for x in zip(line["logprobs"], choice["token_ids"], strict=False)
                ],
                "output_top_logprobs": [
                    [(*x, None) for x in zip(a or (), b or (), strict=False)] for a, b in tops
                ],
            }
    return {"choices": [choice], "usage": line.get("usage")}


def _response(value: Any, line: dict[str, Any], request: dict[str, Any]) -> dict[str, Any]:
    response = _opened(value)
    if isinstance(response, list) or (isinstance(response, str) and is_event_stream(response)):
        response = joined(response)
    if isinstance(response, str) or (
        isinstance(response, dict) and response.get("role") == "assistant" and "usage" not in response
    ):
        return _written(response, request, line)
    if not isinstance(response, dict):
        raise BadInput("its response is neither an object, a list of chunks nor a text")
    if response.get("error") and not response.get("choices"):
        raise BadInput("its response is an error, which holds no answer")
    if "choices" not in response and not isinstance(response.get("content"), str):
        raise BadInput(
            "its response has no choices; only chat completions, completions and llama.cpp's own are read"
        )
    return response


def pair_in(line: dict[str, Any]) -> Pair:
    """Raises BadInput, which says what the line lacks."""
    given = next((line[key] for key in ("response", "chunks") if line.get(key) is not None), None)
    request = _opened(line["request"] if line.get("request") is not None else line)
    if not isinstance(request, dict):
        raise BadInput("its request is not a JSON object")
    request = flat_request(request)
    has_input = "messages" in request or "prompt" in request
    if line.get("request") is None and not has_input and "input_token_ids" not in line:
        if given is not None and "custom_id" in line:
            raise BadInput("it is a batch's output, without the request; give the batch's input file as well")
        if given is not None or "choices" in line or "tokens_predicted" in line:
            raise BadInput(_NO_REQUEST)
        raise BadInput("it has neither a request and a response, nor messages and text, nor token ids")
    if given is not None:
        return Pair(request, _response(given, line, request))
    if "choices" in line:
        return Pair(request, line)
    text, messages = (
        next((line[key] for key in TEXT_KEYS if line.get(key) is not None), None),
        line.get("messages"),
    )
    last = messages[-1] if isinstance(messages, list) and len(messages) > 1 else None
    ends_in_an_answer = isinstance(last, dict) and last.get("role") == "assistant"
    if text is None and ends_in_an_answer and not line.get("generated_token_ids"):
        text, request = last, request | {"messages": request["messages"][:-1]}
    if text is None and not line.get("generated_token_ids"):
        if "custom_id" in line and not line.get("error"):
            raise BadInput(
                "it is a batch's input, without the response; give the batch's output file as well"
            )
        raise BadInput("it is a request without its answer: it has no response, text or generated_token_ids")
    return Pair(request, _written(text, request, line))


def _half(content: object) -> tuple[str, bool] | None:
    """A batch line's `custom_id`, and whether it is the output."""
    if not isinstance(content, dict) or not isinstance(key := content.get("custom_id"), str):
        return None
    is_input, is_output = "body" in content or "request" in content, "response" in content
    return (key, is_output) if is_input != is_output and "messages" not in content else None


def with_batches_joined(lines: Iterable[Line]) -> Iterator[Line]:
    """A batch's input and output meet by `custom_id`, in any order. A half that stays alone comes last."""
    waiting: dict[tuple[str, bool], Line] = {}
    for line in lines:
        if not (half := _half(line.content)):
            yield line
        elif other := waiting.pop((half[0], not half[1]), None):
            asked, answered = (other, line) if half[1] else (line, other)
            assert isinstance(asked.content, dict) and isinstance(answered.content, dict)
            request = asked.content.get("request", asked.content)
            yield Line(answered.number, answered.content | {"request": request}, answered.file)
        else:
            if displaced := waiting.pop(half, None):
                yield displaced
            waiting[half] = line
            if len(waiting) > MAX_UNJOINED:
                yield waiting.pop(next(iter(waiting)))
    yield from waiting.values()
