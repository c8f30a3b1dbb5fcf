"""JSON Lines, gzipped or not, one line at a time."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from pydantic_core import from_json

from verifier.errors import BadInput

MAX_LINE_LENGTH = 32 << 20  # characters: about 80,000 tokens at K = 20


@dataclass(frozen=True, repr=False)
class Line:
    number: int  # from 1, counting blank lines
    content: object  # parsed JSON, or the BadInput that says why not


def _parse(text: str) -> object:
    try:
        return from_json(text.encode(), cache_strings="keys")
    except UnicodeEncodeError:
        return BadInput("it is not UTF-8 text")
    except ValueError as error:
        return BadInput(
            f"it is not one whole JSON object, as each line must be: {str(error).replace('line 1 ', '')}"
        )


def _lines(file: IO[str]) -> Iterator[Line]:
    number = 1
    try:
        while text := file.readline(MAX_LINE_LENGTH + 1):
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
