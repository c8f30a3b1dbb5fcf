"""Put a streamed response together again."""

from typing import Any

from pydantic_core import from_json

from verifier.errors import BadInput

# What comes in pieces. Of anything else, the last value that is not null stands.
_TEXTS = frozenset(("content", "refusal", "reasoning", "reasoning_content", "text", "arguments"))
_LISTS = frozenset(
    (
        *("content", "token_ids", "tokens", "token_logprobs", "top_logprobs", "completion_probabilities"),
        *("output_token_logprobs", "output_top_logprobs"),
    )
)
_INDEXED = frozenset(("choices", "tool_calls"))


class _Text(list[str]):
    pass


class _Indexed(dict[int, dict[str, Any]]):
    pass


def _add(whole: dict[str, Any], chunk: dict[str, Any]) -> None:
    for key, value in chunk.items():
        key = "message" if key == "delta" else key
        so_far = whole.get(key)
        if isinstance(value, str) and key in _TEXTS:
            whole[key] = so_far = so_far if isinstance(so_far, _Text) else _Text()
            so_far.append(value)
        elif isinstance(value, list) and key in _INDEXED:
            whole[key] = so_far = so_far if isinstance(so_far, _Indexed) else _Indexed()
            for item in value:
                if not isinstance(item, dict) or not isinstance(index := item.get("index") or 0, int):
                    raise BadInput(f"a streamed chunk's {key} are not objects with an index")
                _add(so_far.setdefault(index, {}), item)
        elif isinstance(value, list) and key in _LISTS:
            whole[key] = so_far = so_far if type(so_far) is list else []
            so_far.extend(value)
        elif isinstance(value, dict):
            whole[key] = so_far = so_far if type(so_far) is dict else {}
            _add(so_far, value)
        elif value is not None and (value != "" or so_far is None):
            whole[key] = value


def _finished(value: Any) -> Any:
    if isinstance(value, _Text):
        return "".join(value)
    if isinstance(value, _Indexed):
        return [_finished(item) for _, item in sorted(value.items())]
    return {key: _finished(item) for key, item in value.items()} if isinstance(value, dict) else value


def is_event_stream(text: str) -> bool:
    return text.lstrip().startswith(("data:", "event:", ":")) and "data:" in text


def joined(chunks: list[Any] | str) -> dict[str, Any]:
    """From parsed chunks, or from server-sent events as they came."""
    lines = chunks.split("\n") if isinstance(chunks, str) else chunks
    whole: dict[str, Any] = {}
    for chunk in lines:
        if isinstance(chunk, str):
            data = chunk.strip().removeprefix("data:").strip()
            if not data.startswith("{"):
                continue
            try:
                chunk = from_json(data)
            except ValueError as error:
                raise BadInput(f"a streamed chunk is not JSON: {error}") from None
        if not isinstance(chunk, dict):
            raise BadInput("the response is a list, but not of streamed chunks")
        _add(whole, chunk)
    if not whole:
        raise BadInput("the response is a stream with no chunks")
    finished: dict[str, Any] = _finished(whole)
    return finished
