"""`verifier keys`: make, import and inspect keys. No secret is ever an argument, or printed."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from verifier.cli.common import Json, note
from verifier.cli.facts import present, read_address
from verifier.cli.passwords import PasswordFile, ask_password, ask_secret, unlock
from verifier.errors import BadInput

if TYPE_CHECKING:
    from verifier.protocol.signatures import SigningKey

app = typer.Typer(help="Make, import and inspect keys.", no_args_is_help=True)

KeyFile = Annotated[Path, typer.Argument(metavar="FILE", help="An encrypted keystore file.")]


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
        key = parse_secret(ask_secret("The private key") if text is None else text)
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
    nonce: Annotated[
        int | None,
        typer.Option(
            min=1, max=2**63, help="For a rotation: the current key's nonce, from `operator status`."
        ),
    ] = None,
    password_file: PasswordFile = None,
    as_json: Json = False,
) -> None:
    """Write a service key's proof, for `operator register` or `operator rotate-key`."""
    from verifier.network.keystore import KeyProof, RotationProof
    from verifier.stored import write_document

    operator = read_address(operator, "--operator")
    if out.exists():
        raise BadInput(f"{out} already exists; choose another file")
    key = unlock(path, password_file)
    if key.address == operator:
        note("warning: this is the operator's own key. Whoever takes the node could then move the bond.")
    proof = (
        RotationProof.of(key, chain_id, operator, nonce=nonce)
        if nonce
        else KeyProof.of(key, chain_id, operator)
    )
    write_document(proof, out, mode=0o644)
    facts = {"path": str(out), "chain_id": chain_id, "operator_address": operator}
    present({**facts, "service_address": key.address}, as_json)
