"""Does the committed input, through the Profile's template and tokenizer, give the prompt's ids?"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from verifier.engine.interface import Ids
from verifier.errors import BadInput
from verifier.models.prompts import Chat, ChatTemplate
from verifier.models.tokenizer import Tokenizer
from verifier.task.assessment.record import Finding, Status

# Template variables that a server's operator may set for every request.
SERVER_SETTINGS = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "preserve_thinking": (False, True),
    "reasoning_effort": ("low", "medium", "high"),
}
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


class PromptTest:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer.folder)

    def __call__(self, given: Chat | str | list[int], ids: Ids) -> Finding:
        if isinstance(given, list):
            same = given == ids.tolist()
            message = f"the prompt's ids are {'' if same else 'not '}those of the request"
            return _finding(Status.PASS if same else Status.FAIL, message, given, ids)
        try:
            text = given if isinstance(given, str) else self._template.render(given)
        except BadInput as error:
            return _finding(Status.UNCHECKED, str(error))
        expected = self._encode(text, ids, is_raw=isinstance(given, str))
        if expected == ids.tolist():
            return _finding(Status.PASS, "the input gives exactly the prompt's ids", expected, ids)
        if isinstance(given, Chat):
            for other in self._renderings(given, [{"tools_as_given": True}, {"as_parts": True}]):
                if other != text and (same_ids := self._encode(other, ids)) == ids.tolist():
                    return _finding(Status.PASS, "the input gives exactly the prompt's ids", same_ids, ids)
        return _finding(*self._explain(given, text, self._tokenizer.decode(ids)), expected, ids)

    def _encode(self, text: str, ids: Ids, *, is_raw: bool = False) -> list[int] | None:
        """None for a text far too long to match. A template writes its own BOS; a raw prompt gets one."""
        if len(text) > 4096 + 8 * len(ids) and len(text) > 4096 + 2 * len(self._tokenizer.decode(ids)):
            return None
        (encoding,) = self._tokenizer.backend.encode_batch_fast([text], add_special_tokens=is_raw)
        return list(encoding.ids)

    def _renderings(self, chat: Chat, styles: list[dict[str, bool]]) -> Iterator[str]:
        for style in styles:
            with suppress(BadInput):
                yield self._template.render(chat, **style)

    def _under_other_settings(self, chat: Chat) -> Iterator[str]:
        for name in SERVER_SETTINGS.keys() & self._template.variables:
            for value in SERVER_SETTINGS[name]:
                yield from self._renderings(replace(chat, settings=chat.settings | {name: value}), [{}])

    def _explain(self, given: Chat | str, text: str, seen: str) -> tuple[Status, str]:
        """The protocol pins no server setting, so only changed words are proof."""
        if seen == text:
            return Status.REVIEW, "the prompt has the input's text, but split into other tokens"
        if isinstance(given, str) and ("\ufffd" in given or '"messages"' in given):
            return Status.REVIEW, "the input is not valid UTF-8 or JSON, so servers differ on it"
        others = list(self._under_other_settings(given)) if isinstance(given, Chat) else []
        if seen in others:
            return Status.REVIEW, "the prompt is the input under another thinking mode"
        if not self._holds(seen, [given] if isinstance(given, str) else given.instructions(), text):
            return Status.FAIL, "the prompt lacks text that the input holds"
        if isinstance(given, Chat) and (given.uses_tools or "strftime_now" in self._template.variables):
            return Status.REVIEW, "servers differ in how they write tools or dates into a prompt"
        words = _words(seen)
        if all(words - _words(rendering) for rendering in (text, *others)):
            return Status.FAIL, "the prompt holds words that neither the input nor the template does"
        return Status.REVIEW, "the prompt differs only in markup, spacing or the template's own text"

    def _holds(self, seen: str, parts: list[str], rendered: str) -> bool:
        """Whether each part that our own rendering keeps is in the prompt, in order."""
        if sum(map(len, parts)) > 4096 + 2 * len(seen) and len(rendered) > 4096 + 2 * len(seen):
            return False
        seen, rendered, place, own_place = _plain(seen), _plain(rendered), 0, 0
        for part in map(_plain, parts):
            if (own_place := rendered.find(part, own_place)) < 0:
                break
            if (place := seen.find(part, place)) < 0:
                return False
            place, own_place = place + len(part), own_place + len(part)
        return True


def _plain(text: str) -> str:
    """Without what gateways and tokenizers may change: white space and the Unicode form."""
    return "".join(unicodedata.normalize("NFKC", text).split())


def _words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(_MARKUP.sub(" ", unicodedata.normalize("NFKC", text))))
