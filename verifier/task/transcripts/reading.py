"""JSON Lines, one line at a time; or indented JSON, or an array. Gzipped or not."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import IO

from pydantic_core import from_json

from verifier.errors import BadInput

MAX_LINE_LENGTH = 32 << 20  # characters: about 80,000 tokens at K = 20
MAX_DOCUMENT_LENGTH = 256 << 20  # characters of a file that is not JSON Lines, and so is read whole
_OPENS_A_DOCUMENT = re.compile(r"\[|\{(\s*$|.*[,{\[]\s*$)")
_BETWEEN_ITEMS = re.compile(r"[\s,\ufeff]*")


@dataclass(frozen=True, repr=False)
class Line:
    number: int  # from 1, counting blank lines. In an array or indented JSON, it counts items
    content: object  # parsed JSON, or the BadInput that says why not
    file: str | None = None  # where several files are read together


def _parse(text: str) -> object:
    if text.startswith(("```", "//", "/*", "#")):
        return BadInput("it is a comment or a Markdown fence, which JSON does not have")
    try:
        return from_json(text.encode(), cache_strings="keys")
    except UnicodeEncodeError:
        return BadInput("it is not UTF-8 text")
    except ValueError as error:
        return BadInput(f"it is not one whole JSON object: {str(error).replace('line 1 ', '')}")


def _items(text: str) -> Iterator[object]:
    """The values of a document, or of several in a row, with the arrays at the top level opened."""
    decoder, place, is_in_array = json.JSONDecoder(), 0, False
    while (place := _BETWEEN_ITEMS.match(text, place).end()) < len(text):  # type: ignore[union-attr]
        if text[place] == "[]"[is_in_array]:
            place, is_in_array = place + 1, not is_in_array
            continue
        try:
            start, place = place, decoder.raw_decode(text, place)[1]
        except (ValueError, RecursionError) as error:
            yield BadInput(f"it is not one whole JSON object, and nothing after it is read: {error}")
            return
        yield _parse(text[start:place])
    if is_in_array:
        yield BadInput("the JSON array is not closed, so the file may be cut short")


def _document(beginning: str, file: IO[str]) -> Iterator[Line]:
    text = beginning + file.read(MAX_DOCUMENT_LENGTH + 1 - len(beginning))
    if len(text) > MAX_DOCUMENT_LENGTH:
        limit = f"{MAX_DOCUMENT_LENGTH:,} characters"
        yield Line(1, BadInput(f"indented JSON or an array may have {limit}; write one object to a line"))
        return
    items = _items(text)
    first = next(items, None)
    if not isinstance(first, dict) and re.search(r"(?m)^\{.*\}\s*$", text):
        yield from _lines(
            io.StringIO(text), may_be_document=False
        )  # JSON Lines, of which the first is broken
    elif first is not None:
        yield from (Line(number, item) for number, item in enumerate(chain([first], items), 1))


def _lines(file: IO[str], *, may_be_document: bool = True) -> Iterator[Line]:
    number = 1
    try:
        while text := file.readline(MAX_LINE_LENGTH + 1):
            if may_be_document and (start := text.lstrip("\ufeff").lstrip()):
                may_be_document = False
                if "\0" in text:
                    yield Line(number, BadInput("it is not UTF-8 text; save the file as UTF-8"))
                    return
                if _OPENS_A_DOCUMENT.match(start):
                    yield from _document(text, file)
                    return
            if len(text) > MAX_LINE_LENGTH:
                while text and not text.endswith("\n"):
                    text = file.readline(1 << 20)
                yield Line(number, BadInput(f"it is longer than the limit of {MAX_LINE_LENGTH:,} characters"))
            elif text := text.lstrip("\ufeff").strip():  # files that were joined keep their BOMs
                yield Line(number, _parse(text))
            number += 1
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        yield Line(number, BadInput(f"the gzip stream is damaged from here on: {error}"))


def file_size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def _open(path: Path) -> io.BufferedReader:
    try:
        return open(sys.stdin.fileno(), "rb", closefd=False) if str(path) == "-" else path.open("rb")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def read_lines(path: Path, advance: Callable[[int], None] = lambda count: None) -> Iterator[Line]:
    """`-` is standard input. `advance` is told how many of the file's bytes were read."""
    with _open(path) as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
        read = 0
        for line in _lines(io.TextIOWrapper(stream, "utf-8-sig", "surrogateescape")):
            if raw.seekable():
                advance(raw.tell() - read)
                read = raw.tell()
            yield line


def read_files(paths: Sequence[Path], advance: Callable[[int], None] = lambda count: None) -> Iterator[Line]:
    """One after another. Where there are several, each line names its file."""
    for path in paths:
        if str(path) != "-" and (path.is_dir() or not path.exists()):
            _open(path).close()  # a name that is wrong is reported before any work is done
    for path in paths:
        lines = read_lines(path, advance)
        yield from (replace(line, file=str(path)) for line in lines) if len(paths) > 1 else lines
