"""From a Task's input to the prompt that a server gives the model.

Templates are rendered as transformers renders them, without the seconds that importing it costs.
"""

import json
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, Self

from jinja2 import Template, TemplateError, meta
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from pydantic_core import from_json

from verifier.errors import BadInput
from verifier.files import read_json
from verifier.models.tokenizer import named_tokens

MAX_MESSAGES = 4096


@dataclass(frozen=True, repr=False)
class Chat:
    """The parts of a request that reach the template. They may hold any JSON."""

    messages: Any
    tools: Any = None
    settings: dict[str, Any] = field(default_factory=dict)  # the template's other variables
    form: dict[str, Any] = field(default_factory=dict)  # `response_format` and `tool_choice`
    is_continued: bool = False  # the model goes on with the last message

    @classmethod
    def of_request(cls, request: dict[str, Any], settings: dict[str, Any] | None = None) -> Self:
        form: dict[str, Any] = {
            key: request[key] for key in ("response_format", "tool_choice") if key in request
        }
        return cls(request["messages"], request.get("tools"), settings or {}, form)

    # These are for a chat that has rendered, which vouches for its shape.

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any(message.get("tool_calls") for message in self.messages)

    def with_roles(self, renamed: dict[str, str]) -> Self:
        roles = (str(message.get("role")) for message in self.messages)
        messages = zip(self.messages, roles, strict=True)
        return replace(
            self, messages=[m | {"role": renamed[role]} if role in renamed else m for m, role in messages]
        )

    def texts(self) -> list[str]:
        return [_served_message(message)["content"] for message in self.messages]

    def instructions(self) -> list[str]:
        """The text of every message but the assistant's, whose reasoning a template may drop."""
        messages = zip(self.messages, self.texts(), strict=True)
        return [text for message, text in messages if message.get("role") != "assistant"]


def parse_input(data: bytes) -> Chat | str:
    """A JSON object with `messages` is a chat, and anything else a raw prompt. A Worker drops other keys."""
    text = data.decode(errors="replace")
    try:
        request = from_json(text) if text.lstrip().startswith("{") else {}
    except ValueError:
        return text
    return Chat.of_request(request) if "messages" in request else text


def _served_message(message: dict[str, Any], joint: str | None = "\n") -> dict[str, Any]:
    message = {key: value for key, value in message.items() if value is not None}
    content = message.get("content", "")
    if not isinstance(content, str):
        if any(part["type"] != "text" for part in content):
            raise BadInput("the input holds more than text")
        content = content if joint is None else joint.join(part["text"] for part in content)
    message["content"] = content
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [call | {"function": _parsed_call(call["function"])} for call in calls]
    return message


def _parsed_call(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function.get("arguments") or {}
    return function | {"arguments": from_json(arguments) if isinstance(arguments, str) else arguments}


def _served_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """vLLM passes tools through its own schema, which fixes the keys and their order."""
    keys = "name", "description", "parameters"
    return {"type": "function", "function": {key: tool["function"].get(key) for key in keys}}


def _up_to_the_end_of(message: str, rendered: str) -> str:
    """The message keeps its trailing space only if the template does."""
    start = rendered.rindex(message.strip())
    return rendered[:start] + (
        message.lstrip() if rendered.startswith(message.lstrip(), start) else message.strip()
    )


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _environment() -> ImmutableSandboxedEnvironment:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    return jinja


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        config_file, template_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        config = read_json(config_file, optional=True)
        source = template_file.read_text("utf-8") if template_file.exists() else config.get("chat_template")
        named: list[Any] = source if isinstance(source, list) else [{"name": "default", "template": source}]
        self._sources: dict[str, str] = {item["name"]: item["template"] for item in named if item["template"]}
        self._special_tokens = named_tokens(folder)

    @cached_property
    def _templates(self) -> dict[str, Template]:
        return {name: _environment().from_string(source) for name, source in self._sources.items()}

    @cached_property
    def variables(self) -> set[str]:
        """What the template reads from outside, such as `enable_thinking` or `strftime_now`."""
        jinja = _environment()
        jinja.globals.clear()
        return set().union(*(meta.find_undeclared_variables(jinja.parse(s)) for s in self._sources.values()))

    def mentions(self, word: str) -> bool:
        return any(word in source for source in self._sources.values())

    def render(self, chat: Chat, *, joint: str | None = "\n", tools_as_given: bool = False) -> str:
        """By default as vLLM does. Raises BadInput, which quotes nothing of the input.

        `joint` goes between the parts of a message's content. With None, the template gets the parts.
        """
        if "default" not in self._sources:
            raise BadInput("the model has no chat template")
        if not isinstance(chat.messages, list) or not 0 < len(chat.messages) <= MAX_MESSAGES:
            raise BadInput(f"the input does not hold a list of 1 to {MAX_MESSAGES:,} messages")
        try:
            tools = chat.tools if tools_as_given or not chat.tools else list(map(_served_tool, chat.tools))
            template = self._templates["tool_use" if tools and "tool_use" in self._sources else "default"]
            text = template.render(
                {"add_generation_prompt": not chat.is_continued, "documents": None}
                | self._special_tokens
                | chat.settings,
                messages=[_served_message(message, joint) for message in chat.messages],
                tools=tools or None,
            )
            return _up_to_the_end_of(chat.texts()[-1], text) if chat.is_continued else text
        except BadInput:
            raise
        except Exception as error:  # a template is a program, and any JSON is its input
            raise BadInput(f"the chat template cannot render the input ({type(error).__name__})") from None
