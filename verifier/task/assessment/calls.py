"""Find a delivered tool call in the model's own text, argument for argument."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from verifier.task.assessment import servers
from verifier.task.assessment.claim import Call

MAX_TRIES = 256  # places where JSON might begin, for one call
_DECODER = json.JSONDecoder(strict=False)
_TAG = r"<[^<>\s]{1,40}>"
_CALL_MARK = re.compile(r"(?i)<[^<>\s]{0,20}(tool.?call|function|python_tag)|\[TOOL_CALLS\]")
Span = tuple[int, int]


def _same(written: Any, delivered: Any) -> bool:
    """As JSON values, for which true is not 1."""
    if isinstance(written, dict) and isinstance(delivered, dict):
        return written.keys() == delivered.keys() and all(
            _same(x, delivered[key]) for key, x in written.items()
        )
    if isinstance(written, list) and isinstance(delivered, list):
        return len(written) == len(delivered) and all(map(_same, written, delivered))
    return isinstance(written, bool) == isinstance(delivered, bool) and bool(written == delivered)


def _objects(text: str, start: int) -> Iterator[tuple[Span, dict[str, Any]]]:
    for _ in range(MAX_TRIES):
        if (start := text.find("{", start)) < 0:
            return
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            start += 1
        else:
            yield (start, end), value
            start = end


def _as_json(call: Call, text: str, start: int, *, is_forced: bool) -> Iterator[Span]:
    """One object with the name and the arguments, or the name and then the arguments."""
    name = rf"(?:<function=|functions\.|(?<![\w.-])){re.escape(call.name)}(?::\d+|>)?"
    header = re.compile(rf"{name}(?:\s|{_TAG}|\[ARGS\]|```json)*$")
    for (begin, end), value in _objects(text, start):
        rest = {key: item for key, item in value.items() if key not in ("name", "type", "id")}
        forms = [{key: call.arguments} for key in servers.ARGUMENT_KEYS] + [{}] * (call.arguments == {})
        if value.get("name") == call.name and any(_same(rest, form) for form in forms):
            yield begin, end
        if _same(value, call.arguments):
            if named := header.search(text, max(start, begin - len(call.name) - 128), begin):
                yield named.start(), end
            elif is_forced:  # the request gave the name, so the model wrote only the arguments
                yield begin, end


def _is_spelled(written: str, delivered: Any) -> bool:
    """Tags carry no types, so the server takes them from the tool's schema."""
    if isinstance(delivered, str):
        return written.strip() == delivered.strip()
    try:
        literal = {"True": "true", "False": "false", "None": "null"}.get(written.strip(), written)
        return _same(_DECODER.decode(literal), delivered)
    except (ValueError, RecursionError):
        return False


def _as_tags(call: Call, text: str, start: int) -> Iterator[Span]:
    for whole, argument in servers.TAGGED_CALLS:
        # Each pattern ends with its closing tag. Where none follows, every opening would scan to the end.
        last = text.rfind("</" + whole.rpartition("</")[2])
        for match in islice(
            re.compile(whole, re.S).finditer(text, start, text.find(">", last) + 1), MAX_TRIES
        ):
            if last < 0 or match[1] != call.name or match[2].count("<") > 16 * MAX_TRIES:
                continue
            written = dict(re.findall(argument, match[2], re.S))
            if (
                isinstance(call.arguments, dict)
                and written.keys() == call.arguments.keys()
                and all(_is_spelled(value, call.arguments[key]) for key, value in written.items())
                and not re.sub(argument, "", match[2], flags=re.S).strip()
            ):
                yield match.span()


def _without_marks(text: str, marks: Sequence[str], *, at_start: bool, at_end: bool) -> str:
    """Without what stands between a call and the text beside it."""
    while at_start and (mark := next(filter((text := text.lstrip()).startswith, (*marks, *",;]")), None)):
        text = text.removeprefix(mark)
    while at_end and (mark := next(filter((text := text.rstrip()).endswith, (*marks, "[")), None)):
        text = text.removesuffix(mark)
    return text


def around_calls(text: str, calls: Sequence[Call], markup: Iterable[str], forced: str | None) -> str | None:
    """The text that is left beside the calls. None unless every call is written there, in order."""
    tags = (tag for tag in re.findall(_TAG, text) if re.search("(?i)call|tool|function", tag))
    marks = sorted(
        {*tags, *servers.CALL_MARKS, *(mark for mark in markup if mark in text)}, key=len, reverse=True
    )
    rest, place = [], 0
    for call in calls:
        found = _as_json(call, text, place, is_forced=call.name == forced), _as_tags(call, text, place)
        if not (span := min(filter(None, (next(spans, None) for spans in found)), default=None)):
            return None
        rest.append(_without_marks(text[place : span[0]], marks, at_start=place > 0, at_end=True))
        place = span[1]
    return " ".join([*rest, _without_marks(text[place:], marks, at_start=True, at_end=False)])


def has_call_markup(text: str) -> bool:
    return bool(_CALL_MARK.search(text))


def may_hold_a_call(text: str) -> bool:
    """For a text that no server has parsed."""
    return has_call_markup(text) or next(_objects(text, 0), None) is not None
