"""Asking for passwords and unlocking keys. No secret is ever an argument."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from verifier.errors import BadInput

if TYPE_CHECKING:
    from verifier.protocol.signatures import SigningKey

PasswordFile = Annotated[
    Path | None,
    typer.Option(help="Holds the password. Otherwise VERIFIER_KEY_PASSWORD, a prompt, or a line of stdin."),
]


def ask_secret(label: str, *, twice: bool = False) -> str:
    if sys.stdin.isatty():
        return str(typer.prompt(label, hide_input=True, confirmation_prompt=twice, err=True))
    try:
        line = sys.stdin.buffer.readline(4096).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput("stdin is not UTF-8 text") from None
    if not line:
        raise BadInput(f"{label} is missing: there is no terminal to ask on, and stdin has ended")
    return line.rstrip("\r\n")


def ask_password(path: Path, password_file: Path | None, *, twice: bool = False) -> str:
    from verifier.network.keystore import stored_password

    stored = stored_password(password_file)
    return ask_secret(f"The password for {path}", twice=twice) if stored is None else stored


def unlock(path: Path, password_file: Path | None) -> "SigningKey":
    from verifier.network.keystore import load_key, read_keystore

    read_keystore(path)  # so that a wrong path is refused before a password is typed
    return load_key(path, ask_password(path, password_file))
