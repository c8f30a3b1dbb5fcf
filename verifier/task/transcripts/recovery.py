"""The generated ids of an answer: as given, or from its logprobs' entries, or else from its text."""

import json
from dataclasses import dataclass, field

from verifier.errors import BadInput
from verifier.models.tokenizer import Tokenizer
from verifier.task.assessment import servers
from verifier.task.transcripts.answers import Answer, Row
from verifier.task.transcripts.names import Names, ends_inside_character

MAX_TAIL_BYTES = 16  # of the text before a stop string, that llama.cpp's entries may lack


@dataclass(repr=False)
class Output:
    """The four lists have an item for each token."""

    ids: list[int] = field(default_factory=list)
    rows: list[Row | None] = field(default_factory=list)
    guessed: list[bool] = field(default_factory=list)
    silent: list[bool] = field(default_factory=list)  # a known quirk explains why the token has no row
    is_given: bool = False  # the server listed the ids themselves
    is_invented: bool = False  # we made up the markup of reasoning or calls, or a broken character

    def add(self, id: int, row: Row | None = None, *, guessed: bool = False, silent: bool = False) -> None:
        self.ids.append(id)
        self.rows.append(row)
        self.guessed.append(guessed)
        self.silent.append(silent)

    def guess(self, ids: list[int]) -> None:
        for id in ids:
            self.add(id, guessed=True, silent=True)


def _given(ids: list[int], rows: list[Row], tokenizer: Tokenizer) -> Output:
    """The end token may have no row, and llama.cpp gives none inside a character."""
    output, place = Output(is_given=True), 0
    is_aligned = len(rows) == len(ids)
    for number, id in enumerate(ids):
        row = rows[place] if place < len(rows) else None
        if row and (is_aligned or row.emitted.id in (id, None)):
            output.add(id, row if row.emitted.id in (id, None) else None)
            place += 1
        else:
            is_whole = "\ufffd" not in tokenizer.vocabulary[id].decode(errors="replace")
            output.add(id, silent=not is_whole or (row is None and number >= len(ids) - 8))
    if rows and (place < len(rows) or (rows[0].emitted.id is None and len(ids) - len(rows) > 1)):
        raise BadInput(f"there are {len(ids):,} generated tokens, but {len(rows):,} rows of logprobs")
    return output


def _by_id(rows: list[Row], names: Names, tokenizer: Tokenizer, *, may_stop_early: bool) -> Output | None:
    """llama.cpp holds back a token that ends inside a character or may begin a stop string.

    Its bytes are added to the next entry that is sent. Its own entry may be empty, or absent.
    """
    output, vocabulary = Output(), tokenizer.vocabulary
    held = 0  # bytes of the tokens so far that no entry has shown
    for row in rows:
        id, shown = row.emitted.id, names.spelling(row.emitted)
        assert id is not None
        piece = vocabulary[id]
        if shown is not None and id not in vocabulary.special:
            if may_stop_early and row is rows[-1] and not shown.endswith(piece):
                break  # it completed the stop string, and we cannot know what came between
            held += len(piece) - len(shown)
            if held < 0 and shown.endswith(piece):
                if (ids := vocabulary.split(shown.removesuffix(piece)[held:])) is None:
                    return None
                output.guess(ids)
            held = max(held, 0)
        output.add(id, row)
    return output


def _by_name(rows: list[Row], names: Names, tokenizer: Tokenizer, text: bytes) -> Output | None:
    """Each entry's name, or where that is unclear, the token that the text goes on with."""
    output, vocabulary = Output(), tokenizer.vocabulary
    place = 0  # in the text, while it agrees with the entries
    for number, row in enumerate(rows):
        inside = ends_inside_character(b"".join(vocabulary[id] for id in output.ids[-3:]))
        options, data = names.candidates(row.emitted, inside_character=inside), names.spelling(row.emitted)
        is_last = number == len(rows) - 1
        if len(options) == 1:
            (id,) = options
            output.add(id, row)
        elif data and not options:  # several tokens in one entry, whose logprobs belong to the last
            if (ids := vocabulary.split(data)) is None:
                return None
            output.guess(ids[:-1])
            output.add(id := ids[-1], row, guessed=True)
            place += len(data) - len(vocabulary[id])
        elif fits := [x for x in options if vocabulary[x] and text.startswith(vocabulary[x], place)]:
            output.add(id := max(fits, key=lambda x: (len(vocabulary[x]), -x)), row, guessed=len(fits) > 1)
        elif is_last and (ends := [x for x in tokenizer.end_token_ids if x in options]):
            output.add(id := ends[0], row if len(ends) == 1 else None, guessed=len(ends) > 1, silent=True)
        elif not number and data and options:  # the server trimmed the text's first space
            output.add(id := min(options), None, guessed=True, silent=True)
        elif is_last:  # the limit fell inside a character
            return output
        else:
            return None
        place += len(vocabulary[id].lstrip() if not place and not text[:1].isspace() else vocabulary[id])
    return output


def _as_written(answer: Answer, prompt_end: str, tokenizer: Tokenizer) -> str:
    """The text with reasoning and tool calls put back, as most models write them."""
    text, message = answer.text or "", answer.message
    if message and message.reasoning:
        known = (marks for marks in servers.REASONING_MARKS if marks[1] in tokenizer.vocabulary.markup)
        opening, closing = next(known, servers.REASONING_MARKS[0])
        opening = "" if prompt_end.rstrip().endswith(opening) else opening + "\n"
        reasoning = opening + message.reasoning.strip()
        text = f"{reasoning}\n{closing}\n\n{text.lstrip()}" if text or message.calls else reasoning
    for call in message.calls if message else ():
        written = json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
        text += (
            "\n" if text.strip() and not text.endswith("\n") else ""
        ) + f"<tool_call>\n{written}\n</tool_call>"
    return text


def _from_text(answer: Answer, prompt: list[int], tokenizer: Tokenizer) -> Output:
    message, context = answer.message, prompt[-8:]
    before = tokenizer.decode(context)
    text = _as_written(answer, before, tokenizer)
    output = Output(is_invented=bool(message and (message.reasoning or message.calls)) or "\ufffd" in text)
    # A SentencePiece tokenizer puts a space before a text that stands alone, so a line break goes first.
    lead = [] if tokenizer.vocabulary.is_byte_level else tokenizer.encode("\n")
    ids = tokenizer.encode("\n" + text) if lead else []
    output.guess(ids[len(lead) :] if lead and ids[: len(lead)] == lead else tokenizer.encode(text))
    return output


def _with_tail(output: Output, text: str, tokenizer: Tokenizer) -> None:
    """llama.cpp drops the entry of a token that holds a stop string, although the text has its beginning."""
    shown, whole = tokenizer.backend.decode(output.ids).encode(), text.encode()
    if whole.startswith(shown) and whole[len(shown) :].strip() and len(whole) - len(shown) <= MAX_TAIL_BYTES:
        output.guess(tokenizer.vocabulary.split(whole[len(shown) :]) or [])


def recover(
    answer: Answer, names: Names, prompt: list[int], tokenizer: Tokenizer, *, may_stop_early: bool
) -> Output:
    """`may_stop_early` says that one of the request's stop strings may have ended it."""
    rows, text = answer.rows, answer.text or ""
    if answer.token_ids is not None:
        return _given(answer.token_ids, rows, tokenizer)
    output = None
    if rows and all(row.emitted.id is not None for row in rows):
        output = _by_id(rows, names, tokenizer, may_stop_early=may_stop_early)
    elif rows and all(row.emitted[1:] != (None, None, None) for row in rows):
        output = _by_name(rows, names, tokenizer, text.encode())
    if output is None:
        if answer.text is None:
            raise BadInput("the response has neither text nor token ids")
        return _from_text(answer, prompt, tokenizer)
    if may_stop_early and not {*output.ids[-1:]} & {*tokenizer.end_token_ids}:
        _with_tail(output, text, tokenizer)
    if answer.message and (answer.message.reasoning.strip() or answer.message.calls):
        # Some servers give entries for the content alone, and the model saw more than those.
        output.is_invented = len(tokenizer.backend.decode(output.ids).strip()) <= len(text.strip())
    return output
