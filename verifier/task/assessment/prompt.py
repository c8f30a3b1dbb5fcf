"""Does the committed input, through the Profile's template and tokenizer, give the prompt's ids?"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from verifier.engine.interface import Ids
from verifier.errors import BadInput
from verifier.models.prompts import Chat, ChatTemplate
from verifier.models.tokenizer import Tokenizer
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.record import Finding, Status
from verifier.task.assessment.servers import ROLE_ALIASES, TEMPLATE_SETTINGS

# How servers hand a chat to the template: vLLM's way first.
_STYLES: tuple[dict[str, Any], ...] = (
    {},
    {"tools_as_given": True},
    {"joint": None},
    {"joint": ""},
    {"joint": " "},
)
_MARKUP, _WORD = re.compile(r"<[^<>\s]{1,40}>"), re.compile(r"\w+")


def _finding(
    status: Status, message: str, expected: list[int] | None = None, ids: Ids | None = None
) -> Finding:
    """The statistic counts the ids between the common beginning and the common end."""
    if expected is None or ids is None:
        return Finding(id="prompt", status=status, message=message)
    ours, shorter = np.array(expected, np.uint32), min(len(expected), len(ids))
    start = int(np.cumprod(ours[:shorter] == ids[:shorter]).sum())
    end = int(np.cumprod(ours[::-1][: shorter - start] == ids[::-1][: shorter - start]).sum())
    count = max(len(ours), len(ids)) - start - end
    positions = (start,) if count else ()
    return Finding(
        id="prompt", status=status, message=message, statistic=count, bound=0, worst_positions=positions
    )


def _cuts(ids: list[int], limit: int | None) -> list[list[int]]:
    """A tokenizer's own setting decides which end is kept."""
    return (
        [ids[-limit:], ids[:limit], ids[:1] + ids[len(ids) - limit + 1 :]]
        if limit and len(ids) > limit
        else [ids]
    )


class PromptTest:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer.folder)

    def __call__(self, given: Chat | str | list[int], ids: Ids, limit: int | None = None) -> Finding:
        """`limit` is the length that the request cuts the prompt to."""
        if isinstance(given, list):
            same = ids.tolist() in _cuts(given, limit)
            message = f"the prompt's ids are {'' if same else 'not '}those of the request"
            return _finding(Status.PASS if same else Status.FAIL, message, None if same else given, ids)
        try:
            text = given if isinstance(given, str) else self._template.render(given)
        except BadInput as error:
            assert isinstance(given, Chat)
            if not (text := next((x for form, x in self._served_forms(given) if form is not given), "")):
                return _finding(Status.UNCHECKED, str(error))
        expected = self._encode(text, None if limit else ids, is_raw=isinstance(given, str))
        if expected is not None and ids.tolist() in _cuts(expected, limit):
            return self._matched(given, ids)
        if isinstance(given, Chat):
            for form, other in self._served_forms(given):
                same_ids = None if other == text else self._encode(other, None if limit else ids)
                if same_ids is not None and ids.tolist() in _cuts(same_ids, limit):
                    return self._matched(form, ids)
        if limit and len(ids) >= limit - 1:
            return _finding(Status.REVIEW, "the prompt is cut, but not as we would cut it", expected, ids)
        return _finding(*self._explain(given, text, self._tokenizer.decode(ids)), expected, ids)

    def of_claim(self, claim: Claim) -> Finding:
        assert claim.input is not None
        found, usage, recovery = (
            self(claim.input, claim.prompt, claim.prompt_limit),
            claim.usage,
            claim.recovery,
        )
        if not recovery.is_prompt_ours:
            return found
        if usage and usage.prompt is not None and not usage.fits_prompt(len(claim.prompt)):
            return _finding(
                Status.REVIEW,
                f"the server counts {usage.prompt:,} prompt tokens and we count {len(claim.prompt):,}: "
                "it adds or drops text, or has another template or tokenizer",
            )
        if found.status != Status.PASS:
            return found
        counted = usage is not None and usage.prompt is not None
        return _finding(
            Status.PASS,
            "the input gives as many tokens as the server counts"
            if counted
            else "the server says nothing of its prompt, so the one that the input gives was scored",
        )

    def candidates(self, given: Chat | str, limit: int | None) -> Iterator[list[int]]:
        """The prompts that an honest server might have made, the likeliest first. Raises BadInput."""
        if isinstance(given, str):
            for is_raw in (True, False):
                yield _cuts(self._tokenizer.encode(given, add_special_tokens=is_raw), limit)[0]
            return
        texts = chain(self._as_served(given), self._under_other_settings(given))
        if not (first := next(texts, None)):
            first = self._template.render(given)
        for text in chain([first], texts):
            yield _cuts(self._tokenizer.encode(text), limit)[0]
        yield _cuts(self._tokenizer.encode(first, add_special_tokens=True), limit)[0]

    @property
    def has_template(self) -> bool:
        return self._template.mentions("")

    def varies_by_server(self, given: Chat | str) -> bool:
        """Whether prompts of one length may still differ, in how they write tools or the date."""
        variables = self._template.variables
        return isinstance(given, Chat) and (
            (given.uses_tools and "tools" in variables) or "strftime_now" in variables
        )

    def _matched(self, given: Chat | str, ids: Ids) -> Finding:
        if isinstance(given, Chat) and self._drops_a_message(given):
            return _finding(Status.REVIEW, "the chat template drops a message, so the model never saw it")
        return _finding(Status.PASS, "the input gives exactly the prompt's ids", ids.tolist(), ids)

    def _drops_a_message(self, chat: Chat) -> bool:
        """Each text is swapped for a mark, since a template may rewrite a text that it keeps."""
        marks = {n: f"message{n}mark" for n, text in enumerate(chat.texts()) if text.strip()}
        messages = [m | {"content": marks[n]} if n in marks else m for n, m in enumerate(chat.messages)]
        text = next(self._renderings(replace(chat, messages=messages), [{}, {"joint": None}]), None)
        return text is not None and not set(re.findall(r"message\d+mark", text)) >= set(marks.values())

    def _encode(self, text: str, ids: Ids | None, *, is_raw: bool = False) -> list[int] | None:
        """None for a text far too long to match. A template writes its own BOS; a raw prompt gets one."""
        is_long = ids is not None and len(text) > 4096 + 8 * len(ids)
        if ids is not None and is_long and len(text) > 4096 + 2 * len(self._tokenizer.decode(ids)):
            return None
        return self._tokenizer.encode(text, add_special_tokens=is_raw)

    def _renderings(self, chat: Chat, styles: Sequence[dict[str, Any]]) -> Iterator[str]:
        for style in styles:
            with suppress(BadInput):
                yield self._template.render(chat, **style)

    def _served_forms(self, chat: Chat) -> Iterator[tuple[Chat, str]]:
        """Each way in which a server may hand the chat to the template, with its text."""
        forms = [chat]
        with suppress(AttributeError, TypeError):  # the messages may be any JSON
            if (renamed := chat.with_roles(ROLE_ALIASES)).messages != chat.messages:
                forms = (
                    [chat, renamed] if any(map(self._template.mentions, ROLE_ALIASES)) else [renamed, chat]
                )
        for form in forms:
            for text in self._renderings(form, _STYLES):
                yield form, text

    def _as_served(self, chat: Chat) -> Iterator[str]:
        return (text for _, text in self._served_forms(chat))

    def _under_other_settings(self, chat: Chat) -> Iterator[str]:
        for name in sorted(TEMPLATE_SETTINGS.keys() & self._template.variables):
            for value in TEMPLATE_SETTINGS[name]:
                yield from self._renderings(replace(chat, settings=chat.settings | {name: value}), [{}])

    def _explain(self, given: Chat | str, text: str, seen: str) -> tuple[Status, str]:
        """The protocol pins no server setting, so only changed words are proof."""
        if seen == text:
            return Status.REVIEW, "the prompt has the input's text, but split into other tokens"
        if isinstance(given, str) and ("\ufffd" in given or '"messages"' in given):
            return Status.REVIEW, "the input is not valid UTF-8 or JSON, so servers differ on it"
        others = list(self._under_other_settings(given)) if isinstance(given, Chat) else []
        forms = list(self._as_served(given)) if isinstance(given, Chat) else []
        if seen in others:
            return Status.REVIEW, "the prompt is the input under another thinking mode"
        if not self._holds(seen, [given] if isinstance(given, str) else given.instructions(), text):
            return Status.FAIL, "the prompt lacks text that the input holds"
        if isinstance(given, Chat) and (given.uses_tools or "strftime_now" in self._template.variables):
            return Status.REVIEW, "servers differ in how they write tools or dates into a prompt"
        words = _words(seen)
        if all(words - _words(rendering) for rendering in (text, *others, *forms)):
            return Status.FAIL, "the prompt holds words that neither the input nor the template does"
        return Status.REVIEW, "the prompt differs only in markup, spacing or the template's own text"

    def _holds(self, seen: str, parts: list[str], rendered: str) -> bool:
        """Whether each part that our own rendering keeps is in the prompt, in order."""
        if sum(map(len, parts)) > 4096 + 2 * len(seen) and len(rendered) > 4096 + 2 * len(seen):
            return False
        seen, rendered, place, own_place = plain(seen), plain(rendered), 0, 0
        for part in map(plain, parts):
            if (own_place := rendered.find(part, own_place)) < 0:
                break
            if (place := seen.find(part, place)) < 0:
                return False
            place, own_place = place + len(part), own_place + len(part)
        return True


def plain(text: str) -> str:
    """Without what gateways and tokenizers may change: white space and the Unicode form."""
    return "".join(unicodedata.normalize("NFKC", text).split())


def _words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(_MARKUP.sub(" ", unicodedata.normalize("NFKC", text))))
