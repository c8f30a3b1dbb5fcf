"""What a request demands of the answer's form, and whether the answer obeys."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic_core import from_json

from verifier.task.assessment import servers

MAX_SCHEMA_STEPS = 200_000  # keywords evaluated. A schema is a program, and a stranger may have written it
MAX_UNIQUE_ITEMS = 512  # their comparison is quadratic
PATTERN_SECONDS = 1.0


class Undecided(Exception):
    """The rule is malformed, or too costly to apply."""


def _at(request: dict[str, Any], path: str) -> Any:
    value: Any = request
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _first(request: dict[str, Any], *paths: str) -> Any:
    return next((value for path in paths if (value := _at(request, path)) is not None), None)


def _all_of(kind: type, values: object) -> tuple[Any, ...]:
    return tuple(value for value in values if isinstance(value, kind)) if isinstance(values, list) else ()


@dataclass(frozen=True, repr=False)
class Rules:
    schema: Any = None  # a JSON schema for the text, or its source
    pattern: str | None = None
    choices: tuple[str, ...] = ()
    needs_call: bool = False
    forbids_calls: bool = False
    tool_name: str | None = None  # of the one tool that must be called
    tool_schemas: dict[str, Any] = field(default_factory=dict)  # of the tools whose arguments are forced
    allowed_ids: tuple[int, ...] = ()
    bad_words: tuple[str, ...] = ()
    unfollowed: tuple[str, ...] = ()  # the names of settings that we cannot follow

    @classmethod
    def of(cls, request: dict[str, Any]) -> Self:
        """The request may hold any JSON."""
        unfollowed = [key for key, off in servers.UNFOLLOWED.items() if (x := _at(request, key)) and x != off]
        schema = _first(request, *servers.SCHEMA_KEYS)
        kind = _at(request, "response_format.type")
        if kind in ("json_object", "json_schema") or _at(request, "structured_outputs.json_object"):
            schema = _first(request, "response_format.json_schema.schema", "response_format.schema")
            schema = {"type": "object"} if schema is None else schema
        elif kind != "text" and request.get("response_format"):
            unfollowed.append("response_format")
        choice = _first(request, "tool_choice", "function_call")
        mode = _first(request, "tool_choice.allowed_tools.mode", "tool_choice.mode") or choice
        name = _first(request, "tool_choice.function.name", "tool_choice.name", "function_call.name")
        pattern = _first(request, *servers.PATTERN_KEYS)
        needs_call = mode not in (None, "auto", "none")
        tools = (_at(tool, "function") for tool in _all_of(dict, request.get("tools")))
        forced = (tool for tool in tools if _at(tool, "parameters") and (needs_call or tool.get("strict")))
        return cls(
            schema=schema,
            pattern=str(pattern) if pattern else None,
            choices=_all_of(str, _first(request, *servers.CHOICE_KEYS)),
            needs_call=needs_call,
            tool_schemas={str(tool.get("name")): tool["parameters"] for tool in forced},
            forbids_calls=choice == "none",
            tool_name=name if isinstance(name, str) else None,
            allowed_ids=_all_of(int, request.get("allowed_token_ids")),
            bad_words=_all_of(str, request.get("bad_words")),
            unfollowed=tuple(unfollowed),
        )

    @property
    def bends_draws(self) -> bool:
        """Whether the server masks tokens in a way that our engine does not reproduce."""
        masks = self.pattern, self.choices, self.needs_call, self.allowed_ids, self.bad_words, self.unfollowed
        return self.schema is not None or any(masks) or bool(self.tool_schemas)


def matches(pattern: str, text: str, *, is_cut: bool = False, anywhere: bool = False) -> bool:
    import regex  # unlike `re`, it can time out and match the beginning of a text

    try:
        find = regex.search if anywhere else regex.fullmatch
        return find(pattern, text, partial=is_cut, timeout=PATTERN_SECONDS) is not None
    except Exception:  # a timeout, or a pattern in another dialect
        raise Undecided from None


def _bounded_validator(schema: Any) -> Any:
    """It fetches no reference, and gives up on a schema that takes too many steps."""
    from time import monotonic

    from jsonschema import Draft202012Validator, ValidationError, validators
    from referencing import Registry

    base = validators.validator_for(schema, Draft202012Validator)
    steps, deadline = iter(range(MAX_SCHEMA_STEPS)), monotonic() + 2 * PATTERN_SECONDS

    def pattern(_: object, source: str, value: object, __: object) -> Iterator[Exception]:
        if monotonic() > deadline:
            raise Undecided
        if isinstance(value, str) and not matches(source, value, anywhere=True):
            yield ValidationError("pattern")

    def counted(name: str, keyword: Callable[..., Any]) -> Callable[..., Any]:
        def call(validator: object, setting: object, value: object, parent: object) -> Any:
            is_long = name == "uniqueItems" and isinstance(value, list) and len(value) > MAX_UNIQUE_ITEMS
            if next(steps, None) is None or is_long:
                raise Undecided
            return keyword(validator, setting, value, parent)

        return call

    keywords = {
        name: counted(name, keyword) for name, keyword in (base.VALIDATORS | {"pattern": pattern}).items()
    }
    if isinstance(schema, dict):
        schema = {key: value for key, value in schema.items() if key != "$schema"}
    # The library would apply the first with `re`, and meet the second with its own unbounded validator.
    if any(key in json.dumps(schema) for key in ('"patternProperties"', '"$schema"', "json-schema.org")):
        raise Undecided
    return validators.extend(base, keywords)(schema, registry=Registry())


def fits_schema(schema: Any, text: str, *, is_cut: bool) -> bool:
    """A text that the token limit cut need only begin as JSON does."""
    try:
        value = from_json(
            text or "{", allow_inf_nan=False, allow_partial="trailing-strings" if is_cut else False
        )
    except ValueError:
        return False
    try:
        return is_cut or _bounded_validator(
            from_json(schema) if isinstance(schema, str) else schema
        ).is_valid(value)
    except Exception:  # whatever a malformed schema makes the library raise
        raise Undecided from None
