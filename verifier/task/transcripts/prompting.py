"""The prompt behind an answer: as the server gave it, or from our template and checked against `usage`."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from verifier.errors import BadInput
from verifier.models.prompts import Chat
from verifier.models.tokenizer import Tokenizer
from verifier.task.assessment.prompt import PromptTest
from verifier.task.transcripts.answers import Answer
from verifier.task.transcripts.asked import Input


class Prompt(NamedTuple):
    given: Input | None
    ids: list[int]
    is_sure: bool


def _begun_answer(given: Input | None) -> str:
    """The text of a last message that is the assistant's."""
    with suppress(
        BadInput, LookupError, TypeError, ValueError, AttributeError
    ):  # the messages may be any JSON
        if isinstance(given, Chat) and given.messages[-1].get("role") == "assistant":
            return given.texts()[-1]
    return ""


def _as_continued(given: Chat, answer: Answer, limit: int | None, test: PromptTest) -> Chat:
    """llama.cpp goes on with the assistant's last message, unasked."""
    continued, usage = replace(given, is_continued=True), answer.usage
    with suppress(BadInput):
        ids = next(test.candidates(continued, limit))
        if answer.prompt_ids is not None:
            return continued if ids == answer.prompt_ids else given
        if usage and usage.prompt:
            return continued if usage.fits_prompt(len(ids)) else given
        return continued if (answer.text or "").startswith(_begun_answer(given)) else given
    return given


def prompt_of(given: Input | None, answer: Answer, limit: int | None, test: PromptTest) -> Prompt:
    if isinstance(given, Chat) and _begun_answer(given) and not given.is_continued:
        given = _as_continued(given, answer, limit, test)
    if answer.prompt_ids is not None:
        return Prompt(given, answer.prompt_ids, True)
    if given is None:
        raise BadInput("the request has neither messages nor a prompt")
    usage = answer.usage if answer.usage and answer.usage.prompt else None
    if isinstance(given, list):
        ids = given[-limit:] if limit else given
        return Prompt(given, ids, not usage or usage.fits_prompt(len(ids)))
    first = next(others := test.candidates(given, limit))
    if not usage or usage.fits_prompt(len(first)):
        return Prompt(given, first, bool(usage) and not test.varies_by_server(given))
    return Prompt(given, next((ids for ids in others if usage.fits_prompt(len(ids))), first), False)


def without_echo(answer: Answer, prompt: Prompt, tokenizer: Tokenizer) -> Answer:
    """A completion echoes its prompt, with rows for it. A chat echoes the assistant's last message."""
    rows, ids, text, length = answer.rows, answer.token_ids, answer.text or "", len(prompt.ids)
    decode, echoes = tokenizer.backend.decode, [_begun_answer(prompt.given)]
    if not isinstance(prompt.given, Chat):
        echoes = [prompt.given] if isinstance(prompt.given, str) else []
        echoes += (decode(prompt.ids, skip_special_tokens=skip) for skip in (False, True))
        if rows and len(rows) >= length and rows[0].emitted.logprob is None:
            rows = rows[length:]
        if ids and ids[:length] == prompt.ids and len(ids) != len(rows):
            ids = ids[length:]
    # The text may lack the echo, and then begin with the same words by chance.
    spelled = "".join(row.emitted.text or "" for row in rows) if ids is None else decode(ids)
    echo = "" if text.strip() == spelled.strip() else next(filter(text.startswith, echoes), "")
    return replace(answer, text=answer.text and text.removeprefix(echo), rows=rows, token_ids=ids)
