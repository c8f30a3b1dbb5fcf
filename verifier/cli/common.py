"""Options and output that every command shares."""

import json
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from verifier.errors import InvalidEvidence

Json = Annotated[bool, typer.Option("--json", help="Write JSON alone on stdout.")]
PROFILE_HELP = "A path, or a bundled Profile such as smollm2-135m, qwen3.5-4b-fp8-dynamic or qwen3.8-27b-fp8."
ProfileName = Annotated[str, typer.Option("--profile", metavar="PROFILE", help=PROFILE_HELP)]
OptionalProfile = Annotated[str | None, typer.Option("--profile", metavar="PROFILE", help=PROFILE_HELP)]
ModelDir = Annotated[Path | None, typer.Option("--model", metavar="DIR", help="A local copy of the model.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default CUDA, where there is one.")]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", envvar="VERIFIER_CONFIG", help="The node's settings. By default ./verifier.toml."
    ),
]
DEFAULT_PROFILE = "smollm2-135m"


def printable(text: object) -> str:
    """Escape whatever a terminal would act on, line breaks included."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(text))


def emit(document: object) -> None:
    """One line of JSON on stdout."""
    print(json.dumps(document, allow_nan=False), flush=True)


def error_document(error: Exception) -> dict[str, str]:
    return {"error": str(error)} | ({"check": error.check} if isinstance(error, InvalidEvidence) else {})


def note(message: object) -> None:
    """A line for the person watching, on stderr."""
    typer.echo(printable(message), err=True)


def wrapped(text: str, indent: int) -> str:
    """Text that starts at column `indent`, and on a terminal continues under it. No word is split."""
    room = shutil.get_terminal_size().columns - indent
    if not sys.stdout.isatty() or room < 20:
        return text
    lines = textwrap.wrap(text, room, break_long_words=False, break_on_hyphens=False)
    return f"\n{'':{indent}}".join(lines)


def show_table(*rows: tuple[object, ...], header: bool = True) -> None:
    """Aligned columns on stdout. Every cell stays text."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for number, (*first, last) in enumerate(cells):
        start = "".join(f"{cell:{width}}  " for cell, width in zip(first, widths, strict=False))
        typer.secho((start + wrapped(last, len(start))).rstrip(), bold=(header and number == 0) or None)
