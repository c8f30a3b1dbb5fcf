"""`verifier keys`: make, import and inspect keys. No secret is ever an argument, or printed."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from verifier.cli.common import Json, emit, note, show_table
from verifier.errors import BadInput

if TYPE_CHECKING:
    from verifier.protocol.signatures import SigningKey

app = typer.Typer(help="Make, import and inspect keys.", no_args_is_help=True)

KeyFile = Annotated[Path, typer.Argument(metavar="FILE", help="An encrypted keystore file.")]
PasswordFile = Annotated[
    Path | None,
    typer.Option(help="Holds the password. Otherwise VERIFIER_KEY_PASSWORD, a prompt, or a line of stdin."),
]


def _ask_secret(label: str, *, twice: bool = False) -> str:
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
    return _ask_secret(f"The password for {path}", twice=twice) if stored is None else stored


def unlock(path: Path, password_file: Path | None) -> "SigningKey":
    from verifier.network.keystore import load_key, read_keystore

    read_keystore(path)  # so that a wrong path is refused before a password is typed
    return load_key(path, ask_password(path, password_file))


def present(facts: dict[str, object], as_json: bool) -> None:
    if as_json:
        emit(facts)
    else:
        show_table(*((name.replace("_", " "), value) for name, value in facts.items()), header=False)


def _show(path: Path, key: "SigningKey", as_json: bool) -> None:
    present({"path": str(path), "address": key.address, "public_key": key.public_key.hex()}, as_json)


@app.command()
def new(path: KeyFile, password_file: PasswordFile = None, as_json: Json = False) -> None:
    """Make a random key."""
    from verifier.network.keystore import require_unused, save_key
    from verifier.protocol.signatures import SigningKey

    require_unused(path)
    key = SigningKey()
    save_key(path, key, ask_password(path, password_file, twice=True))
    note("Back up this file and its password. Nothing else can restore the key.")
    _show(path, key, as_json)


@app.command("import")
def import_key(
    path: KeyFile,
    source: Annotated[
        Path | None,
        typer.Option("--from", help="A keystore, or a file of 64 hex digits. Otherwise a prompt or stdin."),
    ] = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Store a key that you already have. A keystore keeps its password."""
    from verifier.files import read_bounded
    from verifier.network.keystore import MAX_FILE_BYTES, load_key, parse_secret, require_unused, save_key

    require_unused(path)
    text = read_bounded(source, MAX_FILE_BYTES).decode("utf-8-sig", "replace") if source else None
    if source and text and text.lstrip().startswith("{"):
        password = ask_password(source, password_file)
        key = load_key(source, password)
    else:
        key = parse_secret(_ask_secret("The private key") if text is None else text)
        password = ask_password(path, password_file, twice=True)
    save_key(path, key, password)
    _show(path, key, as_json)


@app.command()
def show(path: KeyFile, password_file: PasswordFile = None, as_json: Json = False) -> None:
    """Unlock a key, and show its address and public key."""
    _show(path, unlock(path, password_file), as_json)


@app.command()
def prove(
    path: KeyFile,
    operator: Annotated[str, typer.Option(metavar="ADDRESS", help="The operator that this key will serve.")],
    chain_id: Annotated[str, typer.Option(help="The chain to register on.")],
    out: Annotated[Path, typer.Option(help="The proof file to create. It holds no secret.")],
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Write the service key's proof, which `operator register` needs in place of the key."""
    from verifier.network.keystore import KeyProof
    from verifier.protocol.addresses import address_bytes
    from verifier.stored import write_document

    try:
        address_bytes(operator)
    except ValueError as error:
        raise BadInput(f"--operator: {error}") from None
    if out.exists():
        raise BadInput(f"{out} already exists; choose another file")
    key = unlock(path, password_file)
    if key.address == operator:
        note("warning: this is the operator's own key. Whoever takes the node could then move the bond.")
    write_document(KeyProof.of(key, chain_id, operator), out, mode=0o644)
    facts = {"path": str(out), "chain_id": chain_id, "operator_address": operator}
    present({**facts, "service_address": key.address}, as_json)
